"""What a task reports in bulk goes round the scheduler, and readers see no difference."""

import pytest
from sqlalchemy import func, select

from rayflow.client.rest import Client
from rayflow.client.runs import Run
from rayflow.store.db.database import Database
from rayflow.store.db.schema import dag_run, xcom
from tests.deployment import PASSWORD

pytestmark = pytest.mark.parametrize("rayflow", ["LocalExecutor"], indirect=True)


def longest_row(rayflow, run):
    url = rayflow.environ.get("RAYFLOW__DATABASE__SQL_ALCHEMY_CONN") or f"sqlite:///{rayflow.home}/rayflow.db"
    database = Database(url)
    query = select(func.max(func.length(xcom.c.data))).where(xcom.c.run == dag_run.c.id, dag_run.c.run_id == run.run_id)
    with database.read() as conn:
        longest = conn.scalar(query)
    database.close()
    return longest


def test_mid_size_values_are_not_in_reports_and_read_as_before(rayflow, start):
    run = start("""
        @task
        def make(number):
            return [str(number) * 25_000, "x" * 25_000]

        listed = make.override(task_id="listed")(7)
        task(lambda text: len(text), task_id="length").expand(text=listed)
        task(lambda pairs: [pair[0][0] for pair in pairs], task_id="collect")(make.expand(number=[1, 2]))
        task(lambda: {"password": "hunter2-hunter2", "rest": "y" * 50_000}, task_id="secret")() >> task(
            lambda ti: len(ti.xcom_pull("secret")["password"]), task_id="reader"
        )()
    """)
    assert run.wait() == "success"
    assert longest_row(rayflow, run) < 200
    assert (run.value("length", map_index=1), run.value("collect"), run.value("reader")) == (25_000, ["1", "2"], 15)
    assert run.value("listed") == ["7" * 25_000, "x" * 25_000]
    assert run.value("secret") == {"password": "***", "rest": "y" * 50_000}
    assert not [file for file in rayflow.home.glob("**/values/*/*") if b"hunter2" in file.read_bytes()]
    page = rayflow.http.get(f"{rayflow.url}/dags/{run.dag_id}/runs/{run.run_id}/tasks/listed?tab=values")
    assert "7" * 10_000 in page.text
    with Client(rayflow.url, password=PASSWORD) as client:
        whole = Run(client, client.run(run.dag_id, run.run_id))
        assert whole.result("make") == [[digit * 25_000, "x" * 25_000] for digit in "12"]
        assert whole.result("secret")["password"] == "hunter2-hunter2"


def test_many_keys_and_points_are_stored_before_the_next_task_starts(start):
    run = start("""
        @task
        def push(ti):
            for step in range(3000):
                log_metric("loss", step)
            for key in range(600):
                ti.xcom_push(str(key), [key])
            return [1, 2]

        @task
        def read(number, ti):
            return number + ti.xcom_pull("push", key="599")[0]

        read.expand(number=push())
    """)
    assert run.wait() == "success"
    assert run.value("read", map_index=1) == 601
    assert run.get("/taskInstances/push/xcomEntries")["total_entries"] == 601
    assert run.get("/taskInstances/push/metrics")["metrics"][0]["values"] == list(range(3000))
