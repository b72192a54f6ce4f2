"""Providers' own secrets backend, XCom backend and listener, set in an airflow.cfg."""

import json
from pathlib import Path
from types import SimpleNamespace

import boto3
import pytest

from tests.deployment import Deployment, eventually
from tests.providers.servers import SECRET, s3_server

DAG = """
from airflow.providers.amazon.aws.hooks.s3 import S3Hook
from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from airflow.sdk import DAG, Asset, Label, TaskGroup, Variable, task

with DAG("orders", tags=["sales"]):
    with TaskGroup("sql"):
        copy = SQLExecuteQueryOperator(
            task_id="copy",
            conn_id="warehouse",
            sql=["CREATE TABLE orders (id int)", "CREATE TABLE totals AS SELECT id FROM orders"],
        )

    @task(outlets=[Asset("s3://lake/numbers")])
    def numbers():
        return ["long" * 50, "short"]

    @task
    def measure(text):
        (hook := S3Hook("lake")).create_bucket("lake")
        hook.load_string(text, text[:4], "lake")
        return len(text)

    measure.expand(text=numbers())

    @task
    def fails(run):
        raise ValueError(f"With {Variable.get('api_key')} in {run}")

    copy >> Label("then") >> fails("{{ macros.OpenLineageProviderPlugin.lineage_job_name(ti) }}")

with DAG("after", schedule=[Asset("s3://lake/numbers")]):
    pass
"""
CFG = """
[core]
dags_are_paused_at_creation = False
dagbag_import_timeout = 150
xcom_backend = airflow.providers.common.io.xcom.backend.XComObjectStorageBackend
[common.io]
xcom_objectstorage_path = file://{folder}/xcoms
xcom_objectstorage_threshold = 100
[secrets]
backend = airflow.providers.amazon.aws.secrets.secrets_manager.SecretsManagerBackend
backend_kwargs = {aws}
[openlineage]
namespace = tests
transport = {{"type": "file", "log_file_path": "events.jsonl", "append": true}}
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory, postgres):
    folder = tmp_path_factory.mktemp("settings")
    deployment = Deployment(folder, core__executor="LocalExecutor", dag_processor__min_file_process_interval=3600)
    (folder / "dags/orders.py").write_text(DAG)
    deployment.environ |= {"AIRFLOW_CONFIG": str(folder / "airflow.cfg"), "HOME": str(folder)}
    deployment.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    database = postgres.new_database().partition("@/")[2].partition("?")[0]
    warehouse = {"conn_type": "postgres", "host": str(postgres.folder), "user": "rayflow", "database": database}
    with s3_server() as url:
        aws = {
            "endpoint_url": url,
            "region_name": "us-east-1",
            "aws_access_key_id": "a",
            "aws_secret_access_key": "b" * 9,
        }
        manager = boto3.client("secretsmanager", **aws)
        manager.create_secret(Name="airflow/connections/warehouse", SecretString=json.dumps(warehouse))
        lake = {"conn_type": "aws", "extra": aws}
        manager.create_secret(Name="airflow/connections/lake", SecretString=json.dumps(lake))
        manager.create_secret(Name="airflow/variables/api_key", SecretString=SECRET)
        (folder / "airflow.cfg").write_text(CFG.format(folder=folder, aws=json.dumps(aws)))
        with deployment:
            deployment.await_dag("orders")
            run = deployment.trigger("orders")
            assert run.wait() == "failed"
            yield SimpleNamespace(run=run, folder=folder, output=deployment.output())
    assert not deployment.processes()


def events(site, job):
    """The job's events by their type, once it has ended."""

    def ended():
        lines = (site.folder / "events.jsonl").read_text().splitlines()
        found = {event["eventType"]: event for event in map(json.loads, lines) if event["job"]["name"] == job}
        return len(found) == 2 and found

    return eventually(ended, 30)


def test_secrets_come_from_aws_and_are_masked(site):
    assert site.run.states()["sql.copy"] == "success", site.run.log("sql.copy")
    assert "With *** in orders.fails" in site.run.log("fails")


def test_a_large_value_goes_to_object_storage_and_is_mapped_over(site):
    assert json.loads(Path(site.run.value("numbers").removeprefix("file://")).read_text()) == ["long" * 50, "short"]
    assert [site.run.value("measure", map_index=index) for index in (0, 1)] == [200, 5]
    assert "XComObjectStorageBackend are never called: purge" in site.output


def test_openlineage_tells_of_tasks_with_what_they_read_and_write(site):
    copy, numbers = events(site, "orders.sql.copy")["COMPLETE"], events(site, "orders.numbers")["COMPLETE"]
    assert "totals" in [table["name"].rpartition(".")[2] for table in copy["outputs"]]
    assert [table["name"].rpartition(".")[2] for table in copy["inputs"]] == ["orders"]
    assert [(one["namespace"], one["name"]) for one in numbers["outputs"]] == [("s3://lake", "numbers")]
    assert [one["namespace"] for one in events(site, "orders.measure")["COMPLETE"]["outputs"]] == ["s3://lake"]
    assert events(site, "orders.fails")["FAIL"]["run"]["facets"]["errorMessage"]["message"].startswith("With ***")
    assert SECRET not in (site.folder / "events.jsonl").read_text()
    assert "WARNING" not in site.run.log("numbers") + site.run.log("sql.copy")


def test_openlineage_tells_of_runs_as_the_parents_of_their_tasks(site):
    run, task = events(site, "orders"), events(site, "orders.fails")["START"]
    assert (
        task["run"]["facets"]["parent"]["run"]["runId"] == run["START"]["run"]["runId"] == run["FAIL"]["run"]["runId"]
    )
    assert run["START"]["job"]["facets"]["airflow"]["tasks"]["sql.copy"]["downstream_task_ids"] == ["fails"]
    assert run["FAIL"]["run"]["facets"]["airflowState"]["tasksState"]["fails"] == "failed"
    assert list(events(site, "after")) == ["START", "COMPLETE"]
