import pytest

from rayflow.model.dag_spec import ParamSpec
from rayflow.model.errors import ConflictError, InvalidError
from rayflow.model.states import RunType
from rayflow.operations.backfills import control, creation
from rayflow.operations.backfills.creation import BackfillRequest
from rayflow.operations.dags import catalog
from rayflow.operations.runs import clear_and_mark
from rayflow.operations.runs.scopes import Scope
from rayflow.store.coordination import outbox
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD, fail, succeed
from tests.scheduler.harness import day, every

# The present is noon on day 10, so this makes no runs of its own.
LATER = every("@daily", start=day(20))


def backfill(scheduler, first, last, **options):
    number = creation.create(scheduler.database, BackfillRequest("d", day(first), day(last), **options), "ann")
    scheduler.settle()
    return number


def shown(scheduler, number):
    with scheduler.database.read() as conn:
        return control.show(conn, number)


def days(attempts):
    return [attempt.run.logical_date.day for attempt in attempts]


def fail_on(*numbers):
    return lambda one: fail() if one.run.logical_date.day in numbers and one.order.try_number == 1 else succeed()


@pytest.mark.parametrize("backwards, expected", [(False, [5, 6, 7, 8, 9]), (True, [9, 8, 7, 6, 5])])
def test_a_backfill_runs_each_date_that_is_due_in_order_even_on_a_paused_dag(
    scheduler, backwards, expected, monkeypatch
):
    monkeypatch.setattr(outbox, "KEYS_IN_A_ROW", 2)
    scheduler.deploy("d", task("a"), schedule=LATER, paused=True)
    number = backfill(scheduler, 5, 15, max_active_runs=1, backwards=backwards, conf={"why": "late"})
    assert days(scheduler.executor.started) == expected
    assert {(run.run_type, run.state, run.conf) for run in scheduler.runs("d")} == {
        ("backfill", "success", '{"why":"late"}')
    }
    assert shown(scheduler, number).completed_at == max(run.end_date for run in scheduler.runs("d"))


def test_a_backfill_has_a_limit_of_its_own_and_holds_up_no_other_run(scheduler):
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", task("a"), schedule=LATER, max_active_runs=1)
    backfill(scheduler, 1, 5, max_active_runs=2)
    scheduler.trigger("d", logical_date=day(9))
    assert days(scheduler.held()) == [1, 2, 9]
    assert "backfill 1 has max_active_runs=2" in scheduler.why(scheduler.runs("d")[2], "a")
    with pytest.raises(ConflictError, match="Backfill 1"):
        backfill(scheduler, 6, 7)


@pytest.mark.parametrize("reprocess, expected", [("none", [4]), ("failed", [2, 4]), ("completed", [1, 2, 4])])
def test_the_reprocess_rule_says_which_finished_runs_run_again(scheduler, reprocess, expected):
    scheduler.behaviour["a"] = lambda one: HOLD if one.run.logical_date == day(3) else fail_on(2)(one)
    scheduler.deploy("d", task("a"), schedule=LATER)
    for number in (1, 2, 3):
        scheduler.trigger("d", logical_date=day(number), conf={"own": 1})
    dates, left = creation.preview(scheduler.database, BackfillRequest("d", day(1), day(4), reprocess=reprocess))
    assert [(date.logical_date.day, date.is_rerun) for date in dates] == [(number, number < 4) for number in expected]
    result = shown(scheduler, backfill(scheduler, 1, 4, reprocess=reprocess, max_active_runs=1))
    assert days(scheduler.executor.started[3:]) == expected
    assert (result.progress.success, result.left_alone, left.unfinished) == (len(expected), left, 1)
    assert [run.conf for run in scheduler.runs("d")] == ['{"own":1}'] * 3 + ["{}"]
    assert [run.logical_date.day for run in scheduler.runs("d") if run.run_type == "backfill"] == expected


@pytest.mark.parametrize("operation, key", [(control.set_paused, 1), (catalog.set_paused, "d")])
def test_pausing_a_backfill_or_its_dag_starts_no_more_of_its_runs(scheduler, operation, key):
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", task("a"), schedule=LATER)
    backfill(scheduler, 1, 3, max_active_runs=1)
    scheduler.do(operation, key, True)
    scheduler.end("a")
    scheduler.restart()
    scheduler.settle()
    assert [run.state for run in scheduler.runs("d")] == ["success", "queued", "queued"]
    scheduler.do(operation, key, False)
    assert days(scheduler.held()) == [2]


def test_a_cancelled_backfill_lets_running_runs_end_and_can_be_taken_up_again(scheduler):
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", task("a"), schedule=LATER)
    number = backfill(scheduler, 1, 3, max_active_runs=1)
    scheduler.do(control.cancel, number, "ann")
    assert shown(scheduler, number).completed_at is None
    scheduler.end("a")
    assert [run.state for run in scheduler.runs("d")] == ["success", "failed", "failed"]
    with pytest.raises(ConflictError, match="already finished"):
        scheduler.do(control.set_paused, number, False)
    as_it_ended = shown(scheduler, number)
    backfill(scheduler, 1, 3, reprocess="failed")
    assert (days(scheduler.held()), shown(scheduler, number)) == ([2, 3], as_it_ended)


def test_a_cleared_range_of_scheduled_and_backfill_runs_reruns_in_date_order(scheduler):
    scheduler.deploy("d", task("a"), schedule=every("0 0 4,5,8 * *", start=day(4)), max_active_runs=1)
    scheduler.settle()
    scheduler.deploy("d", task("a"), schedule=every("@daily", start=day(8)), max_active_runs=1)
    scheduler.settle()
    backfill(scheduler, 2, 9, backwards=True)
    assert "".join(run.run_type[0] for run in scheduler.runs("d")) == "bbssbbss"
    scheduler.behaviour["a"] = HOLD
    scheduler.do(clear_and_mark.clear, Scope("d", start_date=day(2), end_date=day(9)))
    for number in range(2, 10):
        assert days(scheduler.held()) == [number]
        scheduler.end("a")


def test_with_depends_on_past_a_failed_date_blocks_the_backfill_until_it_succeeds(scheduler):
    outcomes = iter([fail(), HOLD, succeed(), succeed()])
    scheduler.behaviour["a"] = lambda _: next(outcomes)
    scheduler.deploy("d", task("a", depends_on_past=True), schedule=LATER)
    number = backfill(scheduler, 1, 3)
    assert "'a' is failed in backfill__2024-01-01" in shown(scheduler, number).blocked_by
    scheduler.clear(scheduler.runs("d")[0])
    assert days(scheduler.executor.started) == [1, 1]
    assert (shown(scheduler, number).blocked_by, shown(scheduler, number).progress.cleared) == (None, 1)
    scheduler.end("a")
    assert (days(scheduler.executor.started), shown(scheduler, number).progress.success) == ([1, 1, 2, 3], 3)


def test_a_backfill_that_could_only_wait_for_a_failed_run_is_refused(scheduler):
    scheduler.behaviour["a"] = fail()
    scheduler.deploy("d", task("a", depends_on_past=True), schedule=LATER)
    scheduler.trigger("d", logical_date=day(1))
    with pytest.raises(InvalidError, match="reprocess behavior to failed"):
        backfill(scheduler, 1, 2)


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    "header, arguments, cause",
    [
        ({}, {"first": 3, "last": 2}, "earlier date first"),
        ({}, {"first": 10, "last": 12}, "no run due"),
        ({}, {"backwards": True}, "'a' has depends_on_past"),
        ({"schedule": every(None)}, {}, "no recurring schedule"),
        ({"schedule": every("* * * * *")}, {"first": -3000}, "more than 100,000 runs"),
        ({"allowed_run_types": (RunType.SCHEDULED,)}, {}, "allows no backfill runs"),
        ({"params": {"n": ParamSpec({"type": "integer"}, default=1)}}, {"conf": {"n": "x"}}, "param 'n'"),
    ],
)
def test_a_backfill_that_cannot_work_is_refused_with_its_cause(scheduler, header, arguments, cause):
    scheduler.deploy("d", task("a", depends_on_past=True), **{"schedule": LATER} | header)
    with pytest.raises(InvalidError, match=cause):
        backfill(scheduler, **{"first": 1, "last": 2} | arguments)
    assert scheduler.rows("backfill") == scheduler.rows("dag_run") == []


def test_a_sparse_schedule_is_not_taken_for_too_long_a_backfill(scheduler):
    scheduler.deploy("d", task("a"), schedule=every("* 0 1 1 *"), paused=True)
    assert len(creation.preview(scheduler.database, BackfillRequest("d", day(-14609), day(0)))[0]) == 40 * 60
