"""An Airflow DAG whose file Rayflow is not given."""

from datetime import UTC, datetime

from releases import DAG, EmptyOperator

with DAG("retired", schedule="@once", start_date=datetime(2024, 1, 1, tzinfo=UTC)):
    EmptyOperator(task_id="first") >> EmptyOperator(task_id="second")
