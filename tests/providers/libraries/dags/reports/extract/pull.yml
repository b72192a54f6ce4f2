operator: airflow.providers.standard.operators.bash.BashOperator
bash_command: echo pulled
retries: 5
pool: default_pool
pool_slots: 2
priority_weight: 9
