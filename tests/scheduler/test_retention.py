"""Retention beside the real leader. The present is noon on day 10, and history is kept for 30 days."""

import os
from datetime import UTC, datetime

import pytest
from sqlalchemy import insert

from rayflow.model.assets import AssetSpec, AssetUpdate, EventSource
from rayflow.operations.backfills import creation
from rayflow.operations.dags import catalog
from rayflow.operations.maintenance import history
from rayflow.scheduler.retention import Retention
from rayflow.storage.files import Storage
from rayflow.store import retention
from rayflow.store.assets import asset_events
from rayflow.store.db import schema
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD, fail, succeed
from tests.scheduler.harness import day, every

LARGE_TABLES = ("task_instance", "attempt", "xcom", "metric")


def apply_retention(scheduler, after_days=31):
    scheduler.advance(days=after_days)
    Retention(scheduler.database, scheduler.settings, 30).apply()
    scheduler.settle()


def days_kept(scheduler):
    return [run.logical_date.day for run in scheduler.runs("d")]


def by_day(scheduler, **outcomes):
    scheduler.behaviour["a"] = lambda one: outcomes.get(f"on_{one.run.logical_date.day}", succeed())


def test_old_runs_go_with_their_rows_and_files_and_the_rest_stays(scheduler):
    cached, passed_on, unused = (f"values/1/{digit * 32}" for digit in "123")
    scheduler.deploy("d", task("a"))
    scheduler.behaviour["a"] = succeed([cached, passed_on, unused])
    old = scheduler.trigger("d")
    scheduler.advance(days=2)
    scheduler.behaviour["a"] = succeed(passed_on)
    kept = scheduler.trigger("d")
    logs = [f"logs/0/{attempt.id}.log" for attempt in scheduler.rows("attempt")]
    gone = [unused, logs[0], f"checkpoints/{old.id}/a/-1/1.tar"]
    needed = ["cache/entries/a.json", cached, passed_on, logs[1], f"checkpoints/{kept.id}/a/-1/1.tar"]
    storage = Storage(scheduler.settings.storage_url)
    for name in gone + needed:
        storage.write(name, [cached.encode()])
        os.utime(storage.local_path(name), (0, 0))

    apply_retention(scheduler, after_days=29)
    assert {row.run for table in ("task_instance", "attempt", "xcom") for row in scheduler.rows(table)} == {kept.id}
    assert [run.id for run in scheduler.runs("d")] == [kept.id]
    assert list(filter(storage.exists, [*gone, f"checkpoints/{old.id}", *needed])) == needed


def test_a_large_run_goes_in_small_steps_any_of_which_can_be_the_last(scheduler, monkeypatch):
    def rows_left():
        return sum(len(scheduler.rows(table)) for table in LARGE_TABLES)

    def stop(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(history, "ROWS_IN_A_STEP", 10)
    scheduler.behaviour |= {f"a{number}": succeed(number) for number in range(15)}
    scheduler.deploy("d", *(task(f"a{number}") for number in range(15)))
    scheduler.trigger("d")
    point = {"attempt": scheduler.rows("attempt")[0].id, "name": "loss", "at": datetime.now(UTC)}
    with scheduler.database.write() as conn:
        conn.execute(insert(schema.metric), [point | {"step": step} for step in range(35)])
    scheduler.advance(days=31)

    counts = [rows_left()]
    while counts[-1]:
        with pytest.raises(KeyboardInterrupt):
            history.HistoryCleaner(scheduler.database, stop).delete_runs(day(11))
        assert not scheduler.runs("d") and 0 <= counts[-1] - rows_left() < 20 and len(counts) < 20
        counts.append(rows_left())
        scheduler.settle()
    assert counts[0] == 80


def test_a_run_that_is_cleared_just_before_its_turn_stays(scheduler, monkeypatch):
    scheduler.deploy("d", task("a"))
    _, second = scheduler.trigger("d"), scheduler.trigger("d")
    cleaner = history.HistoryCleaner(scheduler.database)
    found = list(cleaner._old_runs(day(11), ()))
    monkeypatch.setattr(cleaner, "_old_runs", lambda *_: found)
    scheduler.behaviour["a"] = HOLD
    scheduler.clear(second)
    assert cleaner.delete_runs(day(11)) == 1
    scheduler.end("a")
    assert [(run.id, run.state) for run in scheduler.runs("d")] == [(second.id, "success")]


def test_the_last_scheduled_run_and_the_last_good_one_stay_and_no_date_is_run_again(scheduler):
    by_day(scheduler, on_4=fail(), on_5=fail())
    scheduler.deploy("d", task("a"), schedule=every("@daily", end=day(5)))
    scheduler.settle()
    apply_retention(scheduler)
    scheduler.restart()
    scheduler.settle()
    assert (days_kept(scheduler), len(scheduler.started())) == ([3, 5], 5)


def test_a_run_that_waits_for_a_failed_one_goes_on_waiting(scheduler):
    by_day(scheduler, on_3=fail())
    scheduler.deploy("d", task("a", depends_on_past=True), schedule=every(None, catchup=False))
    for number in (1, 2, 3, 4):
        waiting = scheduler.trigger("d", logical_date=day(number))
    apply_retention(scheduler)
    assert (days_kept(scheduler), scheduler.states(waiting)) == ([2, 3, 4], {"a": None})


def test_a_backfilled_date_stays_until_catch_up_has_passed_it(scheduler):
    scheduler.deploy("d", task("a"), schedule=every("@daily", end=day(3)), paused=True)
    creation.create(scheduler.database, creation.BackfillRequest("d", day(2), day(2)), "ann")
    scheduler.settle()
    apply_retention(scheduler)
    scheduler.do(catalog.set_paused, "d", False)
    assert [attempt.run.logical_date.day for attempt in scheduler.executor.started] == [2, 1, 3]
    apply_retention(scheduler, after_days=0)
    assert days_kept(scheduler) == [1, 3]


def test_an_unfinished_backfill_keeps_its_runs(scheduler):
    by_day(scheduler, on_4=HOLD)
    scheduler.deploy("d", task("a"), schedule=every("@daily", start=day(200)))
    creation.create(scheduler.database, creation.BackfillRequest("d", day(1), day(4)), "ann")
    scheduler.settle()
    apply_retention(scheduler)
    assert days_kept(scheduler) == [1, 2, 3, 4]
    scheduler.end("a")
    apply_retention(scheduler)
    assert scheduler.runs("d") == scheduler.rows("backfill") == []


def test_an_event_and_its_source_stay_while_the_run_that_they_started_is_unfinished(scheduler):
    asset = AssetSpec("table", "s3://table")
    scheduler.behaviour["read"] = HOLD
    scheduler.deploy("source", task("write"))
    scheduler.deploy("d", task("read"), schedule=every(None, assets=asset))
    update = AssetUpdate(asset), EventSource("source", scheduler.trigger("source").run_id, "write")
    scheduler.do(asset_events.record, [update], datetime.now(UTC))
    apply_retention(scheduler)
    assert (len(scheduler.runs("source")), len(scheduler.rows("asset_event"))) == (1, 1)
    scheduler.end("read")
    apply_retention(scheduler)
    assert scheduler.rows("dag_run") == scheduler.rows("asset_event") == []


def test_a_version_stays_while_it_is_the_latest_or_a_kept_run_has_it(scheduler):
    for name in "abcd":
        scheduler.deploy("d", task(name))
        scheduler.behaviour["b"] = HOLD
        if name in "ab":
            scheduler.trigger("d")
    apply_retention(scheduler)
    assert [version.number for version in scheduler.rows("dag_version")] == [2, 4]


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
def test_a_run_that_another_cleaner_is_working_on_is_left_to_that_one(scheduler):
    """Rows that the other deletes first would not be counted, so this one could think that none are left."""
    scheduler.deploy("d", task("a"))
    run = scheduler.trigger("d")
    scheduler.do(retention.delete_runs, [run.id])
    with scheduler.database.write() as other:
        assert retention.claim_remains(other, 1) == [run.id]
        history.HistoryCleaner(scheduler.database).delete_remains()
        assert len(scheduler.rows("task_instance")) == len(scheduler.rows("deleted_run")) == 1
    history.HistoryCleaner(scheduler.database).delete_remains()
    assert scheduler.rows("task_instance") == scheduler.rows("deleted_run") == []
