"""Airflow DAGs with schedules. Airflow runs them up to LAST_DAY, and Rayflow is given a later one."""

import os
from datetime import timedelta

import pendulum
from releases import DAG, EmptyOperator, ExternalTaskSensor, Variable, task

FIRST = pendulum.datetime(2024, 3, 29, tz="Europe/Paris")
LAST = FIRST.add(days=int(os.environ["LAST_DAY"]), hours=12)

with DAG("daily", schedule="0 6 * * *", start_date=FIRST, end_date=LAST, catchup=True, max_active_runs=1, tags=["a"]):

    @task(depends_on_past=True)
    def count(ti=None, prev_data_interval_end_success=None):
        earlier = ti.xcom_pull(task_ids="count", key="days", include_prior_dates=True)
        ti.xcom_push("days", (max(earlier) if hasattr(earlier, "__len__") else earlier or 0) + 1)
        print("counting in", Variable.get("region"))
        return prev_data_interval_end_success.isoformat() if prev_data_interval_end_success else None

    count() >> EmptyOperator(task_id="done")

with DAG("every_ten_hours", schedule=timedelta(hours=10), start_date=FIRST, end_date=LAST, catchup=True):
    EmptyOperator(task_id="first") >> EmptyOperator(task_id="second")

with DAG("once", schedule="@once", start_date=FIRST):
    EmptyOperator(task_id="only")

with DAG("lately", schedule="@yearly", start_date=FIRST.subtract(years=5), catchup=False):
    EmptyOperator(task_id="only")

with DAG("backfilled", schedule="@daily", start_date=pendulum.datetime(2024, 1, 1), catchup=False):
    EmptyOperator(task_id="only")

with DAG("watcher", schedule=None, start_date=FIRST):
    ExternalTaskSensor(
        task_id="wait",
        external_dag_id="daily",
        external_task_id="count",
        execution_date_fn=lambda _: FIRST.add(hours=6),
        poke_interval=1,
        timeout=20,
    )
