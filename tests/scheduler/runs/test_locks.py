"""A lock that someone else holds delays only the run or the DAG whose row it is."""

from contextlib import contextmanager

import pytest
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from rayflow.model.dag_spec import FixedLength
from rayflow.operations.runs import clear_and_mark
from rayflow.operations.runs.scopes import Scope
from rayflow.store.db import dialects
from rayflow.store.db.database import Database
from tests.core.harness import task
from tests.deployment import eventually
from tests.scheduler.fake_executor import HOLD, succeed
from tests.scheduler.harness import day, every


@pytest.fixture
def database_url(postgres):
    """SQLite has one lock for everything."""
    return postgres.new_database()


@contextmanager
def locked(scheduler, rows):
    with scheduler.database.write() as conn:
        dialects.limit_idle_transactions(conn, 0, only_this_one=True)
        assert conn.execute(text(f"SELECT 1 FROM {rows} FOR UPDATE")).all()
        yield


def pass_until(scheduler, is_done):
    for _ in range(12):
        scheduler.step()
        if is_done():
            return True
    return False


def start_other(scheduler):
    scheduler.deploy("other", task("x"), task("y", "x"), schedule=every("@once"))


def has_other_ended(scheduler):
    return [run.state for run in scheduler.runs("other")] == ["success"]


@pytest.mark.parametrize("rows", ["dag_run", "task_instance", "attempt"])
@pytest.mark.parametrize("crashes", [False, True])
def test_other_runs_go_on_and_the_locked_one_loses_no_outcome(scheduler, rows, crashes):
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", task("a"), task("b", "a"))
    run = scheduler.trigger("d")
    with locked(scheduler, rows):
        (attempt,) = scheduler.held()
        attempt.end(succeed())
        start_other(scheduler)
        assert pass_until(scheduler, lambda: has_other_ended(scheduler))
        assert (scheduler.states(run)["a"], attempt.worker.attempt) == ("running", attempt)
        if crashes:
            scheduler.restart()
            scheduler.step()
    scheduler.settle()
    assert (scheduler.state(run), sorted(scheduler.started())) == ("success", ["a", "b", "x", "y"])


def test_a_locked_run_keeps_its_slots_and_says_why_it_waits(scheduler):
    scheduler.set_pool("two", 2)
    scheduler.behaviour |= {"a": HOLD, "x": HOLD}
    scheduler.deploy("d", task("a", pool="two", expansion=FixedLength(3)))
    scheduler.deploy("other", task("x", pool="two", expansion=FixedLength(3)))
    run = scheduler.trigger("d")
    with locked(scheduler, "dag_run"):
        scheduler.end("a[0]")
        scheduler.trigger("other")
        assert [attempt.name for attempt in scheduler.held()] == ["a[1]", "x[0]"]
        assert scheduler.why(run, "a", 2) == "Another client of the database holds a lock on its run."


def test_a_lock_on_a_dag_delays_only_its_own_scheduled_runs(scheduler):
    scheduler.deploy("d", task("a"), schedule=every("@daily", start=day(8)))
    with locked(scheduler, "dag"):
        start_other(scheduler)
        assert pass_until(scheduler, lambda: has_other_ended(scheduler))
        assert not scheduler.runs("d")
    scheduler.advance(seconds=1)
    assert [(run.logical_date, run.state) for run in scheduler.runs("d")] == [(day(8), "success"), (day(9), "success")]


def test_no_run_takes_the_turn_of_one_that_is_cleared_as_it_ends(scheduler):
    scheduler.behaviour["slow"] = HOLD
    scheduler.deploy("d", task("quick"), task("slow"), max_active_runs=1)
    first, second = (scheduler.trigger("d", logical_date=day(number)) for number in (1, 2))
    with scheduler.database.write() as conn:
        clear_and_mark.clear(conn, Scope("d", first.run_id, tasks=[("quick", None)]))
        scheduler.end("slow")
        assert (scheduler.state(first), scheduler.state(second)) == ("running", "queued")
    scheduler.settle()
    assert [one.run.id for one in scheduler.executor.started] == [first.id] * 3 + [second.id] * 2


def test_a_transaction_that_its_client_leaves_idle_is_ended(database, database_url, monkeypatch):
    monkeypatch.setattr(dialects, "IDLE_SECONDS", 0.1)
    frozen, free = Database(database_url), text("SELECT name FROM pool FOR UPDATE SKIP LOCKED")
    with pytest.raises(DBAPIError), frozen.write() as conn, database.read() as other:
        assert conn.execute(free).all()
        eventually(lambda: other.execute(free).all())
    frozen.close()
