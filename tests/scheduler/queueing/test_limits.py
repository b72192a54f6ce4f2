import pytest

from rayflow.core import timers
from rayflow.model.dag_spec import FixedLength
from rayflow.model.protocol.cluster import NodeInfo
from rayflow.model.resources import ResourceRequest
from rayflow.operations import pools
from rayflow.operations.dags import catalog
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD, succeed
from tests.scheduler.harness import day, every


def mapped(task_id, count, **fields):
    return task(task_id, expansion=FixedLength(count), **fields)


def test_urgent_tasks_waiting_on_a_full_pool_do_not_delay_an_idle_pool(scheduler):
    scheduler.set_pool("full", 1)
    scheduler.set_pool("idle", 1)
    scheduler.behaviour["urgent"] = HOLD
    scheduler.deploy("busy", mapped("urgent", 1001, pool="full", priority_weight=100))
    scheduler.deploy("calm", task("humble", pool="idle"))
    busy = scheduler.trigger("busy")
    assert scheduler.state(scheduler.trigger("calm")) == "success"
    assert scheduler.started() == ["urgent[0]", "humble"]
    assert scheduler.why(busy, "urgent", 7) == (
        f"It waits for the pool 'full', where 1 of 1 slots are taken, held by busy.urgent[0] ({busy.run_id}). "
        "6 more are ahead of it."
    )


def test_pool_slots_are_counted_and_a_resize_takes_effect(scheduler):
    scheduler.set_pool("shared", 5)
    scheduler.behaviour["item"] = HOLD
    scheduler.deploy("d", mapped("item", 5, pool="shared", pool_slots=2), task("huge", pool="shared", pool_slots=9))
    run = scheduler.trigger("d")
    assert len(scheduler.held()) == 2
    assert "needs 9 of the slots of the pool 'shared', which has only 5" in scheduler.why(run, "huge")
    scheduler.restart()
    scheduler.set_pool("shared", 6)
    assert len(scheduler.held()) == 3


def test_a_task_waits_for_its_pool_to_exist(scheduler):
    scheduler.deploy("d", task("a", pool="later"))
    run = scheduler.trigger("d")
    assert "pool 'later' does not exist" in scheduler.why(run, "a")
    scheduler.set_pool("later", 1)
    assert scheduler.state(run) == "success"


@pytest.mark.parametrize(
    "header, fields, expected",
    [
        ({"max_active_tasks": 3}, {}, 6),
        ({"max_active_tasks": 3, "airflow_version": 2}, {}, 3),
        ({}, {"max_active_tis_per_dag": 3}, 3),
        ({}, {"max_active_tis_per_dagrun": 2}, 4),
        ({"max_active_runs": 1}, {}, 5),
    ],
)
def test_each_limit_holds_over_two_runs(scheduler, header, fields, expected):
    scheduler.behaviour["item"] = HOLD
    scheduler.deploy("d", mapped("item", 5, **fields), **header)
    both = scheduler.trigger("d"), scheduler.trigger("d")
    assert len(scheduler.held()) == expected
    while held := scheduler.held():
        assert len(held) <= expected
        scheduler.end(held[0].name)
    assert [scheduler.state(run) for run in both] == ["success"] * 2


@pytest.mark.settings(core__parallelism=1)
def test_tasks_start_by_priority_under_their_weight_rule(scheduler):
    scheduler.deploy(
        "d",
        task("light", priority_weight=2, weight_rule="absolute"),
        task("head"),
        task("tail", "head", priority_weight=5),
        task("heavy", priority_weight=9),
    )
    scheduler.trigger("d")
    assert scheduler.started() == ["heavy", "head", "tail", "light"]


def test_a_large_request_is_not_starved_by_small_ones(scheduler):
    scheduler.behaviour["small"] = HOLD
    scheduler.deploy("many", mapped("small", 50, request=ResourceRequest(num_cpus=1)))
    scheduler.deploy("one", task("large", request=ResourceRequest(num_cpus=4), priority_weight=2))
    scheduler.trigger("many")
    large = scheduler.trigger("one")
    assert "It waits for 4 CPU to be free, held by many.small[0]" in scheduler.why(large, "large")
    for index in range(4):
        scheduler.end(f"small[{index}]")
    assert scheduler.started()[4] == "large"


def test_pausing_holds_back_tasks_and_runs(scheduler):
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", task("a"), task("b", "a"))
    first = scheduler.trigger("d")
    scheduler.do(catalog.set_paused, "d", True)
    second = scheduler.trigger("d")
    scheduler.end("a")
    assert (scheduler.started(), scheduler.state(second)) == (["a"], "queued")
    assert scheduler.why(first, "b") == "The DAG 'd' is paused."
    scheduler.do(catalog.set_paused, "d", False)
    assert (scheduler.state(first), scheduler.state(second)) == ("success", "running")


def test_a_long_catch_up_takes_turns_with_other_dags(scheduler):
    scheduler.deploy("old", task("a", is_empty=True), schedule=every("@hourly", start=day(-3650)))
    scheduler.deploy("new", task("b", is_empty=True), schedule=every("@daily", start=day(9)))
    for _ in range(3):
        scheduler.step()
    assert [run.state for run in scheduler.runs("new")] == ["success"]
    assert 0 < len(scheduler.runs("old")) < 50


def test_time_limits_of_ended_runs_are_not_kept_until_they_fall_due(scheduler, monkeypatch):
    monkeypatch.setattr(timers, "FEW_TIMERS", 0)
    scheduler.restart()
    scheduler.behaviour["slow"] = HOLD
    scheduler.deploy("slow", task("slow"), dagrun_timeout=3600)
    scheduler.deploy("quick", task("quick"), dagrun_timeout=3600)
    slow = scheduler.trigger("slow")
    assert {scheduler.state(scheduler.trigger("quick")) for _ in range(10)} == {"success"}
    assert len(scheduler.leader._runs._timers._heap) <= 4
    scheduler.advance(hours=2)
    assert scheduler.state(slow) == "failed"


def test_a_pool_and_a_new_leader_count_gpu_memory_as_the_share_that_it_got(scheduler):
    scheduler.executor.nodes = [NodeInfo("node-80", {"CPU": 4, "GPU": 2}, gpu_memory=80 * 2**30)]
    scheduler.restart()
    scheduler.set_pool("gpus", 1, counts_gpus=True)
    scheduler.behaviour |= {"pooled": HOLD, "other": HOLD}
    request = ResourceRequest(gpu_memory=20 * 2**30)
    scheduler.deploy("d", mapped("pooled", 9, pool="gpus", request=request))
    scheduler.trigger("d")
    assert [row.gpus for row in scheduler.rows("attempt")] == [0.25] * 4
    with scheduler.database.read() as conn:
        assert pools.show_pool(conn, "gpus").occupied_slots == 1
    scheduler.restart()
    scheduler.held()[0].end(succeed())
    scheduler.settle()
    assert len(scheduler.held()) == 4
    scheduler.deploy("e", mapped("other", 9, request=request))
    scheduler.trigger("e")
    assert len(scheduler.held()) == 8
