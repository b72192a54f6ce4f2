from datetime import UTC, datetime

import pytest

from rayflow.model.assets import AssetGroup, AssetRef, AssetSpec, AssetUpdate, EventSource
from rayflow.operations.dags import catalog
from rayflow.store.assets import asset_events
from rayflow.store.definitions import dags
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD
from tests.scheduler.harness import day, every

A, B, C = (AssetSpec(name, f"s3://{name}") for name in "abc")


def consume(scheduler, condition, schedule=None, **header):
    scheduler.deploy("d", task("t"), schedule=every(schedule, day(9), assets=condition), **header)
    scheduler.settle()


def update(scheduler, asset, *aliases):
    scheduler.do(asset_events.record, [(AssetUpdate(asset, aliases=aliases), EventSource())], datetime.now(UTC))


def events_by_run(scheduler):
    return [[row.event_id for row in scheduler.rows("run_event", run=run.id)] for run in scheduler.runs("d")]


@pytest.mark.parametrize(
    "condition, expected",
    [
        (AssetGroup("all", (A, B)), [[1, 2, 4]]),
        (AssetGroup("any", (B, C)), [[3], [4]]),
        (AssetGroup("any", (AssetGroup("all", (A, B)), C)), [[1, 2, 3]]),
        (AssetGroup("all", (A, AssetGroup("any", (B, C)))), [[1, 2, 3]]),
        (AssetGroup("all", (AssetRef("name", "a"), AssetRef("uri", "s3://b"))), [[1, 2, 4]]),
    ],
)
def test_a_run_starts_when_its_condition_is_met_and_takes_all_queued_events(scheduler, condition, expected):
    consume(scheduler, condition)
    for asset in (A, A, C, B):
        update(scheduler, asset)
    assert events_by_run(scheduler) == expected


def test_runs_that_are_due_by_time_or_by_events_are_their_dags_teams(scheduler):
    consume(scheduler, A, "@daily")
    before = len(scheduler.runs("d"))
    (dag,) = scheduler.rows("dag")
    scheduler.do(dags.activate, "d", dag.file, dag.version_id, "vision")
    update(scheduler, A)
    scheduler.advance(days=1)
    runs = sorted(scheduler.rows("dag_run"), key=lambda run: run.id)
    assert [run.team for run in runs[:before]] == [None] * before
    assert [(run.run_type, run.team) for run in runs[before:]] == [
        ("asset_triggered", "vision"),
        ("scheduled", "vision"),
    ]


def test_an_alias_is_updated_only_by_events_that_come_through_it(scheduler):
    consume(scheduler, AssetRef("alias", "latest"))
    update(scheduler, A)
    update(scheduler, B, "latest")
    assert events_by_run(scheduler) == [[2]]


def test_asset_or_time_gives_runs_of_both_kinds(scheduler):
    consume(scheduler, A, "@daily")
    update(scheduler, A)
    scheduler.advance(hours=12)
    assert [run.run_type for run in scheduler.rows("dag_run")] == ["scheduled", "asset_triggered", "scheduled"]


def test_a_paused_consumer_misses_events_and_keeps_those_it_had(scheduler):
    consume(scheduler, AssetGroup("all", (A, B)))
    update(scheduler, A)
    scheduler.do(catalog.set_paused, "d", True)
    update(scheduler, B)
    scheduler.do(catalog.set_paused, "d", False)
    assert events_by_run(scheduler) == []
    update(scheduler, B)
    assert events_by_run(scheduler) == [[1, 3]]


def test_events_that_come_while_the_dag_is_full_share_its_next_run(scheduler):
    scheduler.behaviour["t"] = HOLD
    consume(scheduler, A, max_active_runs=1)
    for _ in range(3):
        update(scheduler, A)
    scheduler.restart()
    scheduler.end("t")
    assert events_by_run(scheduler) == [[1], [2, 3]]


def test_a_new_schedule_drops_the_queued_events_that_it_does_not_refer_to(scheduler):
    consume(scheduler, AssetGroup("all", (A, B, C)))
    update(scheduler, A)
    update(scheduler, B)
    consume(scheduler, AssetGroup("all", (B, C)))
    update(scheduler, C)
    assert events_by_run(scheduler) == [[2, 3]]


def test_a_dag_that_only_names_an_asset_keeps_what_its_producer_says_of_it(scheduler):
    scheduler.deploy("maker", task("t", outlets=(AssetSpec("a", "s3://a", "model", {"team": "x"}),)))
    consume(scheduler, AssetSpec("a", "a"))
    assert [(row.uri, row.group, row.extra) for row in scheduler.rows("asset")] == [("s3://a", "model", '{"team":"x"}')]
