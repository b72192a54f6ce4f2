import os
from datetime import datetime
from pathlib import Path

from airflow.sdk import DAG, task
from cosmos import DbtDag, DbtTaskGroup, ProfileConfig, ProjectConfig, RenderConfig

DBT = Path(__file__).parent / "dbt"
PROFILE = ProfileConfig("shop", "test", profiles_yml_filepath=DBT / "profiles.yml")

whole = DbtDag(
    dag_id="dbt_dag",
    project_config=ProjectConfig(DBT / "shop"),
    profile_config=PROFILE,
    render_config=RenderConfig(select=["+totals"], test_behavior="after_all"),
    schedule="0 3 * * *",
    start_date=datetime(2024, 1, 1),
    catchup=True,
    max_active_tasks=1,
    default_args={"retries": 2, "owner": "data"},
    operator_args={"pool": "dbt", "priority_weight": 3},
    tags=["dbt"],
)

with DAG("dbt_group", params={"least": 10}):

    @task
    def read():
        import duckdb

        with duckdb.connect(os.environ["WAREHOUSE"]) as warehouse:
            return [name for (name,) in warehouse.sql("select customer from best").fetchall()]

    arguments = {"vars": {"least": "{{ params.least }}"}}
    (
        DbtTaskGroup(
            "shop", project_config=ProjectConfig(DBT / "shop"), profile_config=PROFILE, operator_args=arguments
        )
        >> read()
    )
