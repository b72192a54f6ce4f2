operator: airflow.providers.standard.operators.bash.BashOperator
bash_command: echo {{ ti.xcom_pull('pull') }} and sent
trigger_rule: all_done
queue: mail
