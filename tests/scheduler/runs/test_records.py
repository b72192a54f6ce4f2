"""Callbacks and GPU time, through lost nodes, downtime and deletion."""

import pytest

from rayflow.model.protocol.callbacks import DagCallback
from rayflow.model.protocol.cluster import NodeInfo
from rayflow.model.protocol.work import Usage
from rayflow.model.resources import ResourceRequest
from rayflow.model.states import Cause, RunState
from rayflow.operations.maintenance import deletion
from rayflow.operations.monitoring import usage
from rayflow.operations.runs import clear_and_mark
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD, fail, succeed


@pytest.fixture
def calling_back(scheduler):
    """A failed run whose callback is running."""
    scheduler.behaviour["a"], scheduler.executor.of_callbacks = fail(), HOLD
    scheduler.deploy("d", task("a"), notifies_on_failure=True)
    return scheduler.trigger("d")


def gpu_hours(scheduler, by="dag"):
    with scheduler.database.read() as conn:
        return {total.name: round(total.gpu_hours, 1) for total in usage.gpu_totals(conn, by, None, None)}


def test_a_callback_whose_node_is_lost_is_called_again(scheduler, calling_back):
    scheduler.end(None, fail(cause=Cause.NODE_LOST, error="The node was lost."))
    (again,) = scheduler.held()
    assert again.order.callback == DagCallback(RunState.FAILED, "task_failure")
    scheduler.end(None, fail())
    assert not scheduler.held()


def test_marking_its_run_stops_a_callback(scheduler, calling_back):
    scheduler.do(clear_and_mark.mark_run, "d", calling_back.run_id, RunState.FAILED, "ann")
    assert not scheduler.held() and not scheduler.rows("attempt", end_date=None)


def test_deleting_its_run_stops_a_callback(scheduler, calling_back):
    scheduler.do(deletion.delete_run, "d", calling_back.run_id)
    assert not scheduler.held()


def test_gpu_hours_outlast_their_run_and_stay_with_whoever_used_them(scheduler):
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", task("a", request=ResourceRequest(num_gpus=2), owner="vision"), task("b"))
    run = scheduler.trigger("d")
    started = scheduler.rows("attempt", task_id="a")[0].start_date
    scheduler.advance(hours=3)
    (attempt,) = scheduler.held()
    attempt.end(succeed(started_at=started))
    scheduler.settle()
    scheduler.deploy("d", task("a", owner="speech"), task("b"))
    scheduler.clear(run, "b")
    assert gpu_hours(scheduler, "owner") == {"vision": 6}
    scheduler.do(deletion.delete_dag, "d")
    assert (gpu_hours(scheduler), gpu_hours(scheduler, "owner")) == ({"d": 6}, {"vision": 6})


def test_gpu_hours_and_their_idle_part_are_totalled_by_team_and_user_also_once_the_run_is_deleted(scheduler):
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", task("a", request=ResourceRequest(num_gpus=1)))
    scheduler.trigger_for("d", "vision", user="bo")
    scheduler.trigger_for("d", None, user="")
    scheduler.settle()
    started = scheduler.rows("attempt")[0].start_date
    scheduler.advance(hours=4)
    for attempt in scheduler.held():
        attempt.end(succeed(started_at=started, usage=Usage(0, 0, gpu_utilization=0.25)))
    scheduler.settle()

    def check():
        assert gpu_hours(scheduler, "team") == {"vision": 4, "(no team)": 4}
        assert gpu_hours(scheduler, "user") == {"bo": 4, "(no user)": 4}
        with scheduler.database.read() as conn:
            assert [round(total.idle_gpu_hours, 1) for total in usage.gpu_totals(conn, "team", None, None)] == [3, 3]

    check()
    scheduler.do(deletion.delete_dag, "d")
    check()


def test_downtime_is_not_charged_as_gpu_hours(scheduler):
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", task("a", request=ResourceRequest(num_gpus=1)))
    scheduler.trigger("d")
    scheduler.leader._next_renewal = 0
    scheduler.advance(hours=1)
    scheduler.held()[0].worker.is_alive = False
    scheduler.executor.workers.clear()
    scheduler.clock.shift(48 * 3600)
    assert gpu_hours(scheduler) == {"d": 1}
    scheduler.executor.nodes = [NodeInfo("after the restart", {"CPU": 4, "GPU": 2})]
    scheduler.restart()
    scheduler.settle()
    assert (scheduler.rows("attempt")[0].cause, gpu_hours(scheduler)) == ("node_lost", {"d": 1})
