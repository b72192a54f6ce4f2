from datetime import UTC, datetime, timedelta

from rayflow.model.dag_spec import DeadlineSpec
from rayflow.model.deferral import Deferral, Fired, Resumption, TriggerSpec
from rayflow.model.protocol.callbacks import DeadlineCallback
from rayflow.model.states import TaskState
from rayflow.operations.dags import catalog
from rayflow.store.runs import waits
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD, fail, succeed
from tests.scheduler.harness import day, every


def dates(scheduler, dag_id="d"):
    return [run.logical_date.day for run in scheduler.runs(dag_id)]


def test_a_run_is_created_once_when_its_interval_ends(scheduler):
    scheduler.deploy("d", task("a"), schedule=every("@daily", start=day(8), end=day(11)))
    scheduler.advance(hours=11, minutes=59)
    assert dates(scheduler) == [8, 9]
    scheduler.restart()
    scheduler.advance(minutes=1)
    assert dates(scheduler) == [8, 9, 10]
    scheduler.advance(days=5)
    assert dates(scheduler) == [8, 9, 10, 11]


def test_without_catch_up_a_pause_leaves_only_the_latest_run(scheduler):
    scheduler.deploy("d", task("a"), schedule=every("@daily", catchup=False))
    scheduler.settle()
    scheduler.do(catalog.set_paused, "d", True)
    scheduler.advance(days=5)
    scheduler.do(catalog.set_paused, "d", False)
    assert dates(scheduler) == [9, 14]


def test_a_dag_of_an_undecided_airflow_release_has_no_runs_until_that_is_decided(scheduler):
    scheduler.deploy("d", task("a"), schedule=every("@daily", catchup=False), undecided="Which Airflow?")
    scheduler.settle()
    assert dates(scheduler) == [] and scheduler.rows("dag")[0].next_run_after is None
    scheduler.deploy("d", task("a"), schedule=every("@daily", catchup=False))
    scheduler.settle()
    assert dates(scheduler) == [9]


def test_a_failed_task_is_not_retried_until_its_delay_has_passed(scheduler):
    scheduler.behaviour["a"] = lambda attempt: fail() if attempt.order.try_number == 1 else succeed()
    scheduler.deploy("d", task("a", retries=1, retry_delay=300))
    run = scheduler.trigger("d")
    scheduler.restart()
    scheduler.advance(seconds=290)
    assert "Try 1 failed, and the next is due at 2024-01-10 12:05" in scheduler.why(run, "a")
    scheduler.advance(seconds=10)
    assert scheduler.state(run) == "success"


def test_a_dag_is_paused_after_too_many_failures_in_a_row(scheduler):
    scheduler.behaviour["a"] = lambda attempt: succeed() if attempt.run.logical_date == day(2) else fail()
    scheduler.deploy("d", task("a"), schedule=every("@daily"), max_active_runs=1, max_consecutive_failed_dag_runs=2)
    scheduler.settle()
    assert [run.state for run in scheduler.runs("d")] == ["failed", "success", "failed", "failed"]
    assert scheduler.rows("dag")[0].is_paused


def test_a_rescheduled_sensor_keeps_its_try_and_a_retry_keeps_its_first_start(scheduler):
    later = {"state": TaskState.UP_FOR_RESCHEDULE, "due_at": datetime.now(UTC) + timedelta(minutes=1)}
    outcomes = iter([later, fail(), succeed()])
    scheduler.behaviour["a"] = lambda _: next(outcomes)
    scheduler.deploy("d", task("a", retries=1, retry_delay=0))
    run = scheduler.trigger("d")
    assert scheduler.states(run) == {"a": "up_for_reschedule"}
    scheduler.advance(minutes=1)
    first, second, third = scheduler.executor.started
    assert [one.order.try_number for one in (first, second, third)] == [1, 1, 2]
    assert second.order.first_started_at == third.order.first_started_at == first.outcome.started_at
    assert (second.order.try_started_at, third.order.try_started_at) == (first.outcome.started_at, None)


def defer_once(**fields):
    deferral = Deferral(Resumption("wake", "{}"), TriggerSpec("my.Trigger", '{"password": "hunter2"}'))
    return lambda one: (
        succeed() if one.order.resumption else {"state": TaskState.DEFERRED, "deferral": deferral} | fields
    )


def test_a_deferred_task_resumes_once_with_the_first_event(scheduler):
    scheduler.behaviour["a"] = defer_once()
    scheduler.deploy("d", task("a"))
    run = scheduler.trigger("d")
    (wait,) = scheduler.rows("task_trigger")
    assert "hunter2" not in wait.kwargs
    assert "trigger my.Trigger. No triggerer has taken it up" in scheduler.why(run, "a")
    scheduler.do(lambda conn: [waits.fire(conn, {wait.id: Fired(event)}) for event in ("1", "2")])
    scheduler.do(waits.fire, {wait.id: Fired("3")})
    assert [one.order.resumption for one in scheduler.executor.started] == [None, Resumption("wake", "{}", Fired("1"))]
    assert (scheduler.state(run), scheduler.rows("task_trigger")) == ("success", [])


def test_a_deferral_times_out_and_frees_a_pool_that_counts_it(scheduler):
    scheduler.set_pool("strict", 1, include_deferred=True)
    scheduler.behaviour["a"] = defer_once(due_at=datetime.now(UTC) + timedelta(minutes=1))
    scheduler.deploy("d", task("a", pool="strict", priority_weight=2), task("b", pool="strict"))
    scheduler.trigger("d")
    scheduler.restart()
    scheduler.settle()
    assert scheduler.started() == ["a"]
    scheduler.advance(minutes=1)
    assert scheduler.started() == ["a", "a", "b"]
    assert scheduler.executor.started[1].order.resumption.fired.timed_out


def alerts(scheduler):
    requests = ((one.run.id, one.order.callback) for one in scheduler.executor.started)
    return [(run_id, request.number) for run_id, request in requests if isinstance(request, DeadlineCallback)]


def test_only_success_calls_off_a_deadline(scheduler):
    outcomes = iter([succeed(), fail(), HOLD])
    scheduler.behaviour["a"] = lambda _: next(outcomes)
    deadlines = (DeadlineSpec("queued_at", 600), DeadlineSpec("queued_at", 60))
    scheduler.deploy("d", task("a"), deadlines=deadlines, max_active_runs=1)
    _, *late = (scheduler.trigger("d") for _ in range(4))
    assert [scheduler.state(run) for run in late] == ["failed", "running", "queued"]
    scheduler.advance(seconds=61)
    assert sorted(alerts(scheduler)) == [(run.id, 1) for run in late]
    scheduler.restart()
    scheduler.advance(seconds=600)
    assert sorted(alerts(scheduler)) == [(run.id, number) for run in late for number in (0, 1)]
