"""What a DAG file declares: DAGs, tasks, groups, dependencies, params, assets and templates."""
