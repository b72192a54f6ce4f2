"""What DAG code sees of its attempt: `context`, `ti`, `dag_run`, asset events, state stores, macros and `conf`."""
