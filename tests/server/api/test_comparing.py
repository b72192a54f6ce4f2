import csv
import io
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import func, select

from rayflow import Client
from rayflow.model.errors import InvalidError, NotFoundError
from rayflow.model.protocol.work import Metric
from rayflow.model.records import artifact_path
from rayflow.model.rows import ChildRow, ChildTaskRow
from rayflow.operations.maintenance import storage_gc
from rayflow.operations.maintenance.history import HistoryCleaner
from rayflow.settings import load_settings
from rayflow.storage.files import Storage
from rayflow.storage.spills import spill, spilled_name
from rayflow.store.db import dialects, schema
from rayflow.store.runs import dag_runs, metrics
from tests.server.history import end_run
from tests.server.trials import add_trials

FILE = "0" * 32 + ".html"
pytestmark = pytest.mark.parametrize(
    "site", ["postgres", pytest.param("sqlite", marks=pytest.mark.slow)], indirect=True
)


@pytest.fixture(scope="module")
def client(site):
    site.add_dag("sweep", "params={'depth': 1, 'model': {'width': 2}, 'token': Param('abcdef', format='password')}")
    first = site.trigger("sweep", dag_run_id="first", tags=["a", "b", "a"])
    trials = [({"lr": 0.1, "opt": "adam"}, {"loss": [9, 3]}), ({"lr": 1, "opt": "=1+1"}, {"loss": [1, None]})]
    add_trials(site.database, first, "fit", [*trials, ({"lr": 10}, {})])
    second = site.trigger("sweep", dag_run_id="second", tags=["a"], conf={"depth": 5})
    add_trials(site.database, second, "search.fit", [({"lr": "auto", "depth": 6}, {"loss": [-2], "f1": [0.5]})])
    with Client(site.url, token=site.http.headers["Authorization"].split()[1]) as client:
        yield client


def test_a_row_has_the_params_of_its_run_under_its_own(client):
    assert client.compare("sweep", limit=1) == [
        {"run_id": "second", "task_id": "search.fit", "map_index": 0, "user": "admin", "tags": ["a"]}
        | {"params.depth": 6, "params.model.width": 2, "params.token": "***", "params.lr": "auto"}
        | {"metrics.f1": 0.5, "metrics.loss": -2}
    ]


@pytest.mark.parametrize(
    "filters, rates",
    [
        ({}, ["auto", 0.1, 1]),
        ({"tags": ["a", "b"]}, [0.1, 1]),
        ({"runs": ["second"]}, ["auto"]),
        ({"runs": []}, []),
        ({"task": "fit", "user": "admin"}, [0.1, 1]),
        ({"user": "ann", "where": "loss < 1"}, []),
        ({"order_by": "-loss"}, [0.1, "auto", 1]),
        ({"order_by": "params.lr"}, [0.1, 1, "auto"]),
        ({"where": "lr<=1 AND opt != adam"}, [1]),
        ({"where": ["metrics.loss > -3", "tags = b"]}, [0.1]),
        ({"where": "opt = '=1+1'"}, [1]),
        ({"where": "loss = null"}, [1]),
        ({"where": "opt ~ DA"}, [0.1]),
        ({"where": "auto"}, ["auto"]),
    ],
)
def test_rows_are_filtered_and_sorted(client, filters, rates):
    assert [row["params.lr"] for row in client.compare("sweep", **filters)] == rates


@pytest.mark.parametrize(
    "filters, error, message",
    [
        ({"where": "los < 1"}, InvalidError, "Did you mean 'loss'"),
        ({"where": "loss <"}, InvalidError, "is not a condition"),
        ({"where": "loss < low"}, InvalidError, "compared with a number"),
        ({"order_by": "__class__"}, InvalidError, "No trial has"),
        ({"runs": "third"}, NotFoundError, "There is no run 'third'"),
    ],
)
def test_a_wrong_filter_is_refused(client, filters, error, message):
    with pytest.raises(error, match=message):
        client.compare("sweep", **filters)


def test_a_run_in_place_of_its_dags_id_is_refused(client):
    with pytest.raises(InvalidError, match=r"must be a string, not .*first"):
        client.compare(client.attach("sweep", "first"))


def test_in_csv_text_stays_text_and_numbers_stay_numbers(client, site):
    rows = list(csv.DictReader(io.StringIO(site.http.get("/dags/sweep/compare?format=csv").text)))
    assert [(row["params.opt"], row["metrics.loss"]) for row in rows] == [("", "-2.0"), ("adam", "3.0"), ("'=1+1", "")]


@pytest.mark.slow
def test_the_command_prints_a_table_or_csv(client, site):
    def compare(*options):
        command = [sys.executable, "-m", "rayflow", "runs", "compare", "sweep", "--sort", "-loss", *options]
        return subprocess.run(command, env=site.environ, capture_output=True, text=True, check=True).stdout

    heading, best = compare("--limit", "1").splitlines()
    assert (heading.split()[-1], best.split()[-1], "params.model.width" in heading) == ("metrics.loss", "3", True)
    rows = csv.DictReader(io.StringIO(compare("--tag", "b", "-o", "csv")))
    assert [row["params.opt"] for row in rows] == ["adam", "'=1+1"]


def test_the_last_value_is_that_of_the_highest_step_in_whatever_order_points_come(client, site):
    site.add_dag("order")
    (attempt,) = add_trials(site.database, site.trigger("order"), "fit", [({}, {})])
    seen = []
    for step, value in ((5, 1), (2, 2), (5, 3), (6, 4)):
        with site.database.write() as conn:
            metrics.save(conn, attempt, [Metric("loss", step, value, datetime.now(UTC))])
        seen += [row["metrics.loss"] for row in client.compare("order")]
    assert seen == [1, 1, 3, 4]


@pytest.mark.parametrize("by_retention", [False, True])
def test_what_a_hit_shows_stays_until_the_last_run_that_shows_it_is_deleted(client, site, by_retention, monkeypatch):
    monkeypatch.setattr(storage_gc, "GRACE", timedelta(0))
    site.add_dag(dag_id := f"reuse_{by_retention}")
    runs, settings = [site.trigger(dag_id) for _ in range(3)], load_settings(site.environ)
    records = f'{{"artifacts": {{"page": {{"kind": "html", "file": "{FILE}", "size": 3}}}}}}'
    argument = spill(storage := Storage(settings.storage_url), "[1, 2]")
    (origin,) = add_trials(site.database, runs[0], "fit", [({}, {"loss": [4]})], records=records, inputs=argument)
    (hit,) = add_trials(site.database, runs[1], "fit", [({}, {})], reused=origin)
    add_trials(site.database, runs[2], "fit", [({}, {})], reused=hit)
    storage.write(file := artifact_path(origin, FILE), [b"<p>"])
    for run in runs:
        assert client.compare(dag_id)[0]["metrics.loss"] == 4
        page = site.http.get(f"{runs[2].path}/taskInstances/fit/artifact?name=page&map_index=0")
        assert (page.text, page.headers["content-security-policy"][:8]) == ("<p>", "sandbox;")
        end_run(site, run)
        if by_retention:
            assert HistoryCleaner(site.database).delete_runs(datetime.now(UTC), [dag_id]) == 1
        else:
            site.call("DELETE", run.path)
        storage_gc.StorageCollector(site.database, settings, dry_run=False).collect(None)
        assert not storage.exists(spilled_name(argument))
    with site.database.read() as conn:
        for column in (schema.attempt.c.id, schema.metric.c.attempt, schema.curve.c.attempt):
            assert conn.scalar(select(func.count()).where(column >= origin)) == 0
    assert not storage.exists(file)


def test_a_child_task_keeps_its_arguments_in_storage_until_its_run_is_deleted(site, monkeypatch):
    monkeypatch.setattr(storage_gc, "GRACE", timedelta(0))
    site.add_dag("family")
    run, settings = site.trigger("family"), load_settings(site.environ)
    reference = spill(storage := Storage(settings.storage_url), "[1, 2]")
    with site.database.write() as conn:
        key = dag_runs.get_run(conn, "family", run.run_id).id, "only.child"
        call = ChildRow(*key, 0, "only", -1, "key", "{}", reference)
        dialects.upsert(
            conn,
            (schema.child_task, [ChildTaskRow(*key, '{"task_id": "only.child", "operator": ""}')]),
            (schema.child_instance, [call]),
        )
    storage_gc.StorageCollector(site.database, settings, dry_run=False).collect(None)
    assert storage.exists(spilled_name(reference))
    site.call("DELETE", run.path)
    storage_gc.StorageCollector(site.database, settings, dry_run=False).collect(None)
    with site.database.read() as conn:
        assert (conn.execute(select(schema.child_task)).all(), storage.exists(spilled_name(reference))) == ([], False)
