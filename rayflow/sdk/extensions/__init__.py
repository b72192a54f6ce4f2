"""What an installation adds to every DAG through Airflow's hooks: cluster policies and listeners."""
