"""What DAG files define: the files, their DAGs, each DAG's versions and its schedule."""
