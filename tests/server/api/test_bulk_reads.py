"""Bulk data is read a page at a time, and comes out whole."""

import json
from contextlib import closing, contextmanager
from datetime import UTC, datetime

import pytest
from sqlalchemy import event

from rayflow.client.execution_api import ExecutionApi
from rayflow.model.access import NO_TEAM
from rayflow.model.api.selection import Condition, Selection
from rayflow.model.assets import AssetRef
from rayflow.model.protocol.task_queries import EventFilter, RunFilter
from rayflow.model.protocol.tokens import attempt_token
from rayflow.model.protocol.work import Metric, Pushed
from rayflow.model.rows import InstanceRow, XComRow
from rayflow.operations.monitoring import curves
from rayflow.server.ui.charts import plot_of
from rayflow.store.assets import asset_events
from rayflow.store.db import dialects, paging, schema
from rayflow.store.db.installation import get_installation
from rayflow.store.db.paging import PAGE_BYTES, PAGE_ROWS
from rayflow.store.runs import dag_runs, metrics, task_instances, xcoms
from tests.server.history import add_try, end_run

NOW = datetime.now(UTC)


@pytest.fixture(scope="module", autouse=True)
def dag(site):
    site.add_dag("bulk", body="EmptyOperator(task_id='only', outlets=[Asset('big')])")


@pytest.fixture
def run(site):
    run = site.trigger("bulk")
    with site.database.read() as conn:
        run.row = dag_runs.get_run(conn, "bulk", run.run_id).id
    return run


@pytest.fixture
def api(site, run):
    api = ExecutionApi(f"{site.url}/execution", outage_seconds=5)
    api.attempt = add_try(site, run, "only", "running")
    with site.database.read() as conn:
        api.token = attempt_token(get_installation(conn).signing_key, api.attempt)
    return api


def test_values_are_read_in_pages_of_bounded_bytes(site, run, api):
    texts = {index: json.dumps(str(index) * 25_000) for index in range(60)}
    with site.database.write() as conn:
        xcoms.put(conn, *(XComRow(run.row, "map", "return_value", i, text, None, NOW) for i, text in texts.items()))
        xcoms.put(conn, XComRow(run.row, "map", "later", 59, "1", None, datetime.now(UTC)))
    pages = list(xcoms.value_pages(site.database, run.row, "map", "return_value", None))
    assert len(pages) == 3
    assert max(sum(map(len, page.values())) for page in pages) <= PAGE_BYTES
    assert list(api.pull("bulk", run.run_id, "map", "return_value", None).items()) == list(texts.items())
    assert api.pull("bulk", run.run_id, "map", "", None) == texts | {59: "1"}
    end_run(site, run)
    reply = site.http.get(f"{run.path}/wait", params={"result": ["absent", "map"]}).json()
    assert reply == {"state": "success", "results": {"map": list(map(json.loads, texts.values()))}}


def test_task_instances_are_read_in_pages(site, run, api):
    with site.database.write() as conn:
        rows = [InstanceRow(run.row, "map", index, None, 0, 0) for index in range(PAGE_ROWS + 5)]
        dialects.upsert(conn, (schema.task_instance, rows))
    wanted = RunFilter("bulk", run_ids=[run.run_id])
    assert list(map(len, task_instances.state_pages(site.database, wanted, NO_TEAM, ["map"]))) == [PAGE_ROWS, 5]
    assert [one.map_index for one in api.task_instances("bulk", run.run_id)] == [*range(PAGE_ROWS + 5), -1]


def test_asset_events_are_read_in_pages_of_bounded_bytes(site, api):
    asset_id = site.get("/assets")["assets"][0]["id"]
    body = {"asset_id": asset_id, "extra": {"text": "x" * 400_000}}
    ids = [site.call("POST", "/assets/events", body)["id"] for _ in range(4)]
    wanted = EventFilter(AssetRef("name", "big"), ascending=False, limit=3)
    assert list(map(len, asset_events.event_pages(site.database, wanted))) == [2, 1]
    assert [one.id for one in api.asset_events(wanted)] == ids[:0:-1]


def test_a_page_of_a_list_has_a_bound_in_bytes(site, monkeypatch):
    monkeypatch.setattr(paging, "LIST_BYTES", 2500)
    ids = [site.trigger("bulk", dag_run_id=f"long_{n}", conf={"text": "x" * 1000}).run_id for n in range(5)]
    with site.database.read() as conn:
        rows, total = dag_runs.list_runs(conn, Selection([Condition("run_id", "in", ids)], ["-id"], limit=50))
    assert ([row.run_id for row in rows], total) == (ids[:1:-1], 5)


@contextmanager
def counting_points(database):
    """How many the database sends."""
    counts = []

    def count(conn, cursor, statement, parameters, *_):
        if statement.startswith("SELECT") and "FROM metric" in statement:
            with closing(cursor.connection.cursor()) as again:
                again.execute(statement, parameters)
                counts.append(len(again.fetchall()))

    with database.read() as conn:
        engine = conn.engine
    event.listen(engine, "before_cursor_execute", count)
    yield counts
    event.remove(engine, "before_cursor_execute", count)


def test_a_long_curve_streams_whole_and_is_plotted_from_few_points(site, run, api):
    values = [900.0 if step == 4321 else float(step % 7) for step in range(2 * PAGE_ROWS + 10)]
    with site.database.write() as conn:
        metrics.save(conn, api.attempt, [Metric("loss", step, value, NOW) for step, value in enumerate(values)])
    (series,) = run.get("/taskInstances/only/metrics")["metrics"]
    assert (series["steps"], series["values"]) == (list(range(len(values))), values)
    with counting_points(site.database) as counts:
        with site.database.read() as conn:
            found = curves.find(conn, "bulk", run.run_id, "only", None)
        (line,) = plot_of(site.database, found).curves
    assert (line.least, line.greatest, line.last) == (0, 900, values[-1])
    assert 0 < sum(counts) < 1000
    assert api.next_metric_steps(None) == {"loss": len(values)}


def test_an_attempt_that_was_replaced_stores_no_values(site, run, api):
    api.push_values([Pushed("early", "1")])
    add_try(site, run, "only", "running", number=2)
    api.push_values([Pushed("early", "2"), Pushed("late", "3")])
    assert [one["key"] for one in run.get("/taskInstances/only/xcomEntries")["xcom_entries"]] == ["early"]
    assert run.value("only", "early") == 1
