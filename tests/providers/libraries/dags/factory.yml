default:
  default_args:
    owner: data
    start_date: 2024-01-01
    retries: 1

factory:
  schedule: "30 2 * * *"
  max_active_runs: 2
  tags: [yaml]
  task_groups:
    - group_name: sums
      dependencies: [start]
  tasks:
    - task_id: start
      operator: airflow.providers.standard.operators.bash.BashOperator
      bash_command: echo {{ dag.dag_id }}
      retries: 4
      execution_timeout: {__type__: datetime.timedelta, minutes: 5}
      outlets:
        - {__type__: airflow.sdk.Asset, uri: "file:///started"}
    - task_id: numbers
      decorator: airflow.sdk.task
      python_callable: steps.numbers
    - task_id: double
      decorator: airflow.sdk.task
      python_callable: steps.double
      expand:
        number: +numbers
    - task_id: total
      decorator: airflow.sdk.task
      python_callable: steps.total
      values: +double
      trigger_rule: none_failed
      task_group_name: sums
