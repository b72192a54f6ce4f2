"""No pass takes on more than its budget, and what the scheduler keeps has a bound."""

import gc
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from sqlalchemy import text

from rayflow.core import budget
from rayflow.core.changes import Changes
from rayflow.core.runs.kept_values import LARGEST_KEPT, MOST_KEPT
from rayflow.model.assets import AssetGroup, AssetSpec, AssetUpdate, EventSource
from rayflow.model.dag_spec import FixedLength, ValueRef
from rayflow.model.states import RunState
from rayflow.operations.backfills import creation
from rayflow.operations.backfills.creation import BackfillRequest
from rayflow.operations.dags import catalog
from rayflow.operations.maintenance import deletion
from rayflow.operations.runs import clear_and_mark
from rayflow.operations.runs.scopes import Scope
from rayflow.store.assets import asset_events
from rayflow.store.coordination import outbox
from rayflow.store.db import dialects
from rayflow.store.runs import live, xcoms
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD, fail, succeed
from tests.scheduler.harness import DAY_1, day, every

ROWS, SIZE = 40, 300


@pytest.fixture
def passes(scheduler, monkeypatch):
    """How many task instances each pass has read and written."""
    monkeypatch.setattr(budget, "ROWS", ROWS)
    monkeypatch.setattr(budget, "FEW_ROWS", 1)
    counts, current, step, read, save = [], [], scheduler.step, live.instance_rows, live.save

    def counted_step():
        current.clear()
        step()
        counts.append(sum(current))

    def counted_read(conn, ids):
        current.append(sum(map(len, (rows := read(conn, ids)).values())))
        return rows

    monkeypatch.setattr(scheduler, "step", counted_step)
    monkeypatch.setattr(live, "instance_rows", counted_read)
    monkeypatch.setattr(
        live, "save", lambda conn, changes: (current.append(len(changes.instances)), save(conn, changes))
    )
    scheduler.deploy("small", task("x"), task("y", "x"))
    return counts


def trigger_quietly(scheduler, dag_id):
    run = scheduler.launch(dag_id)
    scheduler.settle(with_large_steps=False)
    return run


def waiting_map(size, *upstream, **fields):
    return task("wide", *upstream, expansion=FixedLength(size), pool="missing", **fields)


def test_a_large_expansion_appears_at_once_and_holds_up_no_other_run(scheduler, passes):
    scheduler.deploy("d", waiting_map(SIZE))
    run = trigger_quietly(scheduler, "d")
    assert scheduler.state(trigger_quietly(scheduler, "small")) == "success"
    assert scheduler.states(run) == {"wide": None}
    scheduler.settle()
    assert list(scheduler.states(run).values()) == ["scheduled"] * SIZE
    assert max(passes) <= 2 * ROWS


@pytest.mark.parametrize("change", ["clear", "time_out", "fail_fast"])
def test_a_change_to_a_whole_large_map_is_made_beside_the_passes(scheduler, passes, change):
    scheduler.behaviour["first"] = HOLD
    scheduler.deploy("d", task("first"), waiting_map(SIZE), dagrun_timeout=60, fail_fast=True)
    run = scheduler.trigger("d")
    if change == "clear":
        scheduler.clear(run, "wide")
    elif change == "time_out":
        scheduler.advance(seconds=61)
    else:
        scheduler.end("first", fail())
    states = [state for name, state in scheduler.states(run).items() if name != "first"]
    assert states == ["scheduled" if change == "clear" else "skipped"] * SIZE
    assert max(passes) <= 2 * ROWS


def test_a_large_step_is_void_if_its_run_is_changed_meanwhile(scheduler, passes):
    scheduler.deploy("d", waiting_map(SIZE))
    run = trigger_quietly(scheduler, "d")
    scheduler.do(clear_and_mark.mark_run, "d", run.run_id, RunState.FAILED, "ann")
    assert (scheduler.state(run), scheduler.states(run)) == ("failed", {"wide": "skipped"})


def test_many_runs_that_start_together_are_spread_over_passes(scheduler, passes):
    scheduler.deploy("d", waiting_map(8), *(task(f"t{n}", "wide") for n in range(5)), max_active_runs=50, paused=True)
    for number in range(30):
        scheduler.launch("d", run_id=f"r{number}")
    scheduler.do(catalog.set_paused, "d", False)
    assert len(scheduler.rows("task_instance", state="scheduled")) == 30 * 8
    assert max(passes) <= 3 * ROWS


def test_a_long_backfill_is_heard_of_after_other_changes(scheduler, monkeypatch):
    monkeypatch.setattr(outbox, "KEYS_IN_A_ROW", 10)
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", task("a"), schedule=every("@hourly", start=day(100)))
    scheduler.deploy("small", task("x", is_empty=True))
    creation.create(scheduler.database, BackfillRequest("d", day(1), day(9)), "ann")
    run = scheduler.launch("small")
    scheduler.step(), scheduler.step()
    assert scheduler.state(run) == "success"
    assert len(scheduler.leader._runs._heads) <= 20


def test_a_run_with_many_events_is_made_beside_the_passes(scheduler, passes):
    asset = AssetSpec("table", "table")
    scheduler.deploy("d", task("a"), schedule=every(None, assets=asset))
    updates = [(AssetUpdate(asset), EventSource())] * SIZE
    with scheduler.database.write() as conn:
        asset_events.record(conn, updates, DAY_1)
    scheduler.settle(with_large_steps=False)
    assert not scheduler.runs("d")
    scheduler.advance(seconds=1), scheduler.advance(seconds=1)
    assert ([run.state for run in scheduler.runs("d")], len(scheduler.rows("run_event"))) == (["success"], SIZE)


def test_many_events_that_are_not_enough_hold_up_no_timed_run(scheduler, passes):
    one, other = AssetSpec("one", "one"), AssetSpec("other", "other")
    scheduler.deploy("d", task("a"), schedule=every("@daily", start=day(10), assets=AssetGroup("all", (one, other))))
    scheduler.do(asset_events.record, [(AssetUpdate(one), EventSource())] * SIZE, DAY_1)
    scheduler.advance(days=2)
    assert [run.run_type for run in scheduler.runs("d")] == ["scheduled"] * 2


def test_an_edit_of_many_runs_holds_only_a_few_in_memory(scheduler, passes, monkeypatch):
    scheduler.deploy("d", *(task(f"t{n}", is_empty=True) for n in range(10)))
    for number in range(1, 21):
        scheduler.trigger("d", logical_date=day(number))
    saved, save = [], live.save
    monkeypatch.setattr(live, "save", lambda conn, changes: (saved.append(len(changes.instances)), save(conn, changes)))
    with scheduler.database.write() as conn:
        assert len(clear_and_mark.clear(conn, Scope("d"))) == sum(saved) == 200
    assert max(saved) <= ROWS + 10


def test_dropping_an_instances_values_reads_no_others(database):
    if not dialects.is_postgres(database.engine):
        pytest.skip("It counts the pages that Postgres reads")
    pages = text("SELECT pg_stat_get_xact_blocks_fetched('xcom_pkey'::regclass) + "
                 "pg_stat_get_xact_blocks_fetched('xcom'::regclass)")  # fmt: skip
    with database.write() as conn:
        conn.execute(text("INSERT INTO xcom SELECT 1, 'a', 'k', n, '1', NULL, now() FROM generate_series(0, 49999) n"))
        before = conn.scalar(pages)
        live.save(conn, Changes(DAY_1, iter(()), deleted_values=[(1, "a", 7), (1, "a", 49_000)]))
        assert conn.scalar(pages) - before < 20
        assert conn.scalar(text("SELECT count(*) FROM xcom")) == 49_998


def test_collecting_a_map_that_postgres_has_no_statistics_of_reads_each_row_a_few_times(database):
    if not dialects.is_postgres(database.engine):
        pytest.skip("It counts the rows that Postgres reads")
    count, indexes = 6000, "FROM generate_series(0, 5999) n"
    with database.write() as conn:
        for table in ("xcom", "task_instance"):
            conn.execute(text(f"ALTER TABLE {table} SET (autovacuum_enabled = off)"))
        conn.execute(text(f"INSERT INTO xcom SELECT 1, 'a', 'k', n, '1', NULL, now() {indexes}"))
        columns = "run, task_id, map_index, state, try_number, max_tries, clears, reruns"
        conn.execute(text(f"INSERT INTO task_instance ({columns}) SELECT 1, 'a', n, 'success', 1, 0, 0, 0 {indexes}"))
        reader = SimpleNamespace(read=lambda: nullcontext(conn))
        assert sum(map(len, xcoms.value_pages(reader, 1, "a", "k", None))) == count
        assert conn.scalar(text("SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables")) < 10 * count


def test_a_run_keeps_only_so_many_values_in_memory(scheduler):
    value, count = "x" * (LARGEST_KEPT - 2), MOST_KEPT // LARGEST_KEPT + 5
    scheduler.behaviour |= {"a": succeed(value), "b": HOLD}
    scheduler.deploy("d", task("a", expansion=FixedLength(count)), task("b", "a", inputs=(ValueRef("a"),)))
    run = scheduler.trigger("d")
    for _ in range(2):
        kept = scheduler.leader._runs.loaded[run.id].task_runs["a"].values["return_value"]
        assert len(kept) == count
        assert sum(len(data or "") for data, _ in kept._entries.values()) <= MOST_KEPT
        scheduler.restart()


def test_nothing_is_kept_of_a_run_that_ends_at_a_missing_pool_or_of_a_deleted_dag(scheduler):
    scheduler.deploy("d", waiting_map(3))
    run, leader = scheduler.trigger("d"), scheduler.leader
    in_memory = weakref.ref(leader._runs.loaded[run.id])
    scheduler.do(clear_and_mark.mark_run, "d", run.run_id, RunState.FAILED, "ann")
    gc.collect()
    assert (in_memory(), list(leader._admission.limits._pools)) == (None, [])
    scheduler.do(deletion.delete_dag, "d")
    assert not (leader._runs.run_creator.knows("d") or leader._runs._run_queues._queues)
