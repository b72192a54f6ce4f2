"""astronomer-cosmos with dbt, dag-factory and gusty, beside what Airflow 3.3.2 serializes from the same files."""

import json
import os
import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest

from rayflow.model.protocol.planning import NextRuns
from rayflow.store.db.database import Database
from rayflow.store.definitions import dags, versions
from rayflow.timetables.planner import Planner
from tests.deployment import Deployment
from tests.providers.libraries.record import ENVIRONMENT, HERE, SAME_IN_A_DAG, SAME_IN_A_TASK, fields

EXPECTED = json.loads((HERE / "expected.json").read_text())


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    shutil.copytree(HERE / "dags", folder / "dags")
    settings = {"core__dagbag_import_timeout": 150, "dag_processor__min_file_process_interval": 3600}
    deployment = Deployment(folder, core__executor="LocalExecutor", scheduler__use_job_schedule=False, **settings)
    deployment.environ |= ENVIRONMENT | {"WAREHOUSE": str(folder / "shop.duckdb"), "TMPDIR": str(folder)}
    deployment.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with deployment:
        yield deployment


def describe_task(task):
    return fields(task, f"{SAME_IN_A_TASK} operator retry_delay execution_timeout") | {
        "upstream": list(task.upstream),
        "group": task.group_id,
        "is_mapped": task.expansion is not None,
        "outlets": [getattr(outlet, "name", None) or outlet.value for outlet in task.outlets],
        "template_fields": sorted(task.template_fields),
    }


def describe_dag(spec):
    header, schedule = spec.header, spec.header.schedule
    first = schedule.catchup and Planner(header).answer(NextRuns(None, 1))[0]
    return fields(header, SAME_IN_A_DAG) | {
        "timetable": [schedule.timetable.kind, schedule.summary],
        "catchup": schedule.catchup,
        "first_run": first and [moment.isoformat() for moment in (*first.interval, first.run_after)],
        "tags": list(header.tags),
        "tasks": {task.task_id: describe_task(task) for task in spec.tasks},
    }


@pytest.mark.parametrize("dag_id", EXPECTED)
def test_the_serialized_dag_is_airflows(site, dag_id):
    site.await_dag(dag_id)
    with closing(Database(f"sqlite:///{site.home / 'rayflow.db'}")) as database, database.read() as conn:
        spec = versions.get_spec(conn, dags.launchable(conn, dag_id).version_id)
    assert describe_dag(spec) == EXPECTED[dag_id]


@pytest.mark.parametrize(
    ("dag_id", "task_id", "value"),
    [("factory", "sums.total", 12), ("reports", "send", "pulled and sent"), ("dbt_group", "read", ["a"])],
)
def test_it_runs(site, dag_id, task_id, value):
    site.unpause(dag_id)
    run = site.trigger(dag_id)
    assert run.wait() == "success", [run.log(name) for name, state in run.states().items() if state == "failed"]
    assert run.value(task_id) == value
