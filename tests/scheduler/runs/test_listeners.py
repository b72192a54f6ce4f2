"""The calls that the scheduler orders for listeners."""

import pytest

from rayflow.model.dag_spec import Extensions
from rayflow.model.states import Cause, RunState
from rayflow.operations.runs import clear_and_mark
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD, fail, succeed

HOOKS = ("on_dag_run_running", "on_dag_run_success", "on_dag_run_failed", "on_task_instance_failed")


def called(scheduler):
    return [attempt.order.callback.hook for attempt in scheduler.executor.started if attempt.order.callback]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_runs_end_is_told_only_once_its_start_has_been(scheduler, restarts):
    scheduler.executor.of_callbacks = HOLD
    scheduler.deploy("d", task("a"), extensions=Extensions(hooks=HOOKS))
    run = scheduler.trigger("d")
    if restarts:
        scheduler.restart()
    scheduler.held()[0].end(fail(cause=Cause.NODE_LOST))
    scheduler.settle()
    assert (scheduler.state(run), called(scheduler)) == ("success", ["on_dag_run_running"] * 2)
    scheduler.executor.of_callbacks = succeed()
    scheduler.held()[0].end(succeed())
    scheduler.settle()
    assert called(scheduler)[2:] == ["on_dag_run_success"]


def test_a_mark_is_told_for_the_run_and_for_the_task_that_it_stops(scheduler):
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", task("a"), task("b", "a"), extensions=Extensions(hooks=(*HOOKS, "on_task_instance_skipped")))
    run = scheduler.trigger("d")
    scheduler.do(clear_and_mark.mark_run, "d", run.run_id, RunState.FAILED, "ann")
    assert sorted(called(scheduler)) == ["on_dag_run_failed", "on_dag_run_running", "on_task_instance_failed"]


def test_a_hook_that_no_listener_has_costs_no_callback(scheduler):
    scheduler.deploy("d", task("a"), extensions=Extensions(hooks=("on_dag_run_failed",)))
    assert (scheduler.state(scheduler.trigger("d")), called(scheduler)) == ("success", [])
