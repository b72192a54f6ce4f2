"""The queries that Airflow 2 files put to its database, answered through the execution API."""

import pytest

SOURCE = """
import json
from airflow import DAG
from airflow.decorators import task
from airflow.models import DagModel, DagRun, TaskInstance
from airflow.utils.session import NEW_SESSION, provide_session
from airflow.utils.state import DagRunState

with DAG("queried", schedule=None):
    @task
    def load(dag_run):
        assert dag_run.conf["rows"]
        return dag_run.conf["rows"]
    load()

with DAG("querying", schedule=None) as querying:
    @task
    def mark(logical_date):
        return logical_date.day

    @task
    @provide_session
    def ask(dag, dag_run, logical_date, session=NEW_SESSION):
        runs = DagRun.find(dag_id="queried", session=session)
        (good,) = DagRun.find("queried", state=DagRunState.SUCCESS, execution_end_date=logical_date)
        (ti,) = good.get_task_instances(session=session)
        previous = dag_run.get_previous_dagrun()
        earlier = previous and TaskInstance(dag.get_task("mark"), previous.logical_date)
        other = DagModel.get_dagmodel("queried").get_last_dagrun(include_externally_triggered=True)
        found = {
            "runs": [(run.logical_date.day, run.state, run.conf, run.external_trigger) for run in runs],
            "value": (ti.task_id, ti.state, ti.xcom_pull("load")),
            "last": dag.get_last_dagrun(include_externally_triggered=True) == dag_run and not dag.get_last_dagrun(),
            "other": other.logical_date.day,
            "anywhere": dag_run in DagRun.find(state="running"),
            "paused": dag.get_is_paused(),
            "earlier": earlier and (earlier.current_state(), earlier.xcom_pull("mark")),
        }
        return json.loads(json.dumps(found))

    @task
    @provide_session
    def query(session=None):
        session.query(DagRun).all()

    mark(), ask(), query()
"""


@pytest.mark.slow
def test_a_task_reads_other_runs_and_is_refused_the_orm(rayflow):
    def run(dag_id, day, **body):
        rayflow.unpause(dag_id)
        (made := rayflow.trigger(dag_id, logical_date=f"2024-01-0{day}T00:00:00Z", **body)).wait()
        return made

    rayflow.write("../airflow_2/queried_querying.py", SOURCE)
    run("queried", 3, conf={"rows": 0})
    run("queried", 2, conf={"rows": 7})
    run("querying", 4)
    last = run("querying", 5)
    assert last.value("ask") == {
        "runs": [[2, "success", {"rows": 7}, True], [3, "failed", {"rows": 0}, True]],
        "value": ["load", "success", 7],
        "last": True,
        "other": 3,
        "anywhere": True,
        "paused": False,
        "earlier": ["success", 4],
    }, last.log("ask")
    assert "session.query: DAG code cannot reach Rayflow's database" in last.log("query")
