import pytest
from msgspec.structs import replace

from rayflow.model.dag_spec import FixedLength
from rayflow.model.errors import NotFoundError, WorkerError
from rayflow.model.protocol.cluster import DeathReason, NodeInfo
from rayflow.model.resources import ExecutionPolicy, ResourceRequest
from rayflow.model.states import Cause
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD, fail, succeed

GIB = 2**30


def test_lost_nodes_have_a_budget_of_their_own_and_then_spend_retries(scheduler):
    scheduler.behaviour["a"] = fail(cause=Cause.NODE_LOST)
    scheduler.deploy("d", task("a", retries=1, retry_delay=0, policy=ExecutionPolicy(max_reruns=2)))
    assert scheduler.state(scheduler.trigger("d")) == "failed"
    assert [row.try_number for row in scheduler.rows("attempt")] == [1, 1, 1, 2]


def test_a_bystander_runs_again_at_no_cost_and_ever_later_until_its_budget_is_spent(scheduler):
    scheduler.behaviour["a"] = fail(cause=Cause.EVICTED)
    scheduler.deploy(
        "d", task("a", request=ResourceRequest(memory=GIB), policy=ExecutionPolicy(max_memory=4 * GIB, max_reruns=3))
    )
    run = scheduler.trigger("d")
    assert len(scheduler.started()) == 2 and "ran out of memory" in scheduler.why(run, "a")
    scheduler.advance(seconds=3)
    assert len(scheduler.started()) == 3
    scheduler.advance(seconds=5)
    assert scheduler.state(run) == "failed"
    assert [(row.try_number, row.memory) for row in scheduler.rows("attempt")] == [(1, GIB)] * 4


def test_a_worker_that_rays_monitor_kills_costs_its_attempt_no_retry(scheduler):
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", task("a"))
    scheduler.trigger("d")
    (attempt,) = scheduler.held()
    attempt.worker.is_alive = False
    attempt.worker.replies.pop().set_exception(WorkerError("Ray killed it", Cause.OUT_OF_MEMORY))
    scheduler.settle()
    assert [(row.try_number, row.cause) for row in scheduler.rows("attempt")] == [(1, "evicted"), (1, None)]


@pytest.mark.parametrize(
    "meanwhile, cause, memory",
    [("nothing", "out_of_memory", 2 * GIB), ("relief", "node_lost", GIB), ("notice", "preempted", GIB)],
)
def test_a_node_that_is_lost_as_an_attempt_fills_it_ran_out_of_memory(scheduler, meanwhile, cause, memory):
    scheduler.behaviour["a"] = scheduler.behaviour["bystander"] = HOLD
    options = {"request": ResourceRequest(memory=GIB), "policy": ExecutionPolicy(max_memory=4 * GIB)}
    scheduler.deploy("d", task("a", **options), task("bystander", **options))
    scheduler.trigger("d")
    (worker,) = (one.worker for one in scheduler.held() if one.name == "a")
    worker.suspicion = DeathReason(Cause.OUT_OF_MEMORY, "It filled its node.")
    scheduler.settle()
    if meanwhile == "relief":
        worker.suspicion = None
    worker_node = scheduler.batches.in_flight[worker.spec.id].node
    worker_node.has_notice = meanwhile == "notice"
    scheduler.settle()
    for one in scheduler.held():
        one.worker.is_alive = False
    scheduler.executor.nodes = [NodeInfo("its successor", {"CPU": 4, "memory": 16 * GIB})]
    scheduler.executor.workers.clear()
    scheduler.leader.manager._next_survey = 0
    scheduler.settle()
    found = {name: scheduler.rows("attempt", task_id=name) for name in ("a", "bystander")}
    assert [(row.cause, row.memory) for row in found["a"]] == [(cause, GIB), (None, memory)]
    assert found["bystander"][0].cause == ("preempted" if meanwhile == "notice" else "node_lost")


@pytest.mark.parametrize("cause", [Cause.OUT_OF_MEMORY, Cause.NODE_LOST])
def test_an_installation_that_died_as_an_attempt_filled_its_container_says_so_when_it_is_back(scheduler, cause):
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", task("a"))
    scheduler.trigger("d")
    worker = scheduler.held()[0].worker
    worker.is_alive, inspect = False, worker.inspect
    worker.inspect = lambda query: replace(inspect(query), predates_agent=True)
    worker.suspicion = DeathReason(cause, "It filled its node.") if cause is Cause.OUT_OF_MEMORY else None
    scheduler.restart()
    scheduler.settle()
    assert scheduler.rows("attempt")[0].cause == cause


def test_memory_is_doubled_up_to_its_ceiling_for_the_instance_that_ran_out(scheduler):
    scheduler.behaviour["a"] = lambda one: succeed() if one.order.map_index else fail(cause=Cause.OUT_OF_MEMORY)
    spec = task(
        "a", expansion=FixedLength(2), request=ResourceRequest(memory=GIB), policy=ExecutionPolicy(max_memory=5 * GIB)
    )
    scheduler.deploy("d", spec)
    assert scheduler.state(scheduler.trigger("d")) == "failed"
    asked = [(row.map_index, row.try_number, row.memory / GIB) for row in scheduler.rows("attempt")]
    assert sorted(asked) == [(0, 1, 1), (0, 1, 2), (0, 1, 4), (0, 1, 5), (1, 1, 1)]


@pytest.mark.parametrize("causes", [(Cause.OUT_OF_MEMORY, Cause.NODE_LOST), (Cause.EVICTED, Cause.OUT_OF_MEMORY)])
def test_a_gang_gets_more_memory_if_one_rank_ran_out_and_took_another_with_it(scheduler, causes):
    scheduler.behaviour["a"], scheduler.executor.obeys_stops = HOLD, False
    request = ResourceRequest(memory=GIB, num_workers=2)
    scheduler.deploy("d", task("a", request=request, policy=ExecutionPolicy(max_memory=4 * GIB)))
    scheduler.trigger("d")
    for rank, cause in zip(scheduler.held(), causes, strict=True):
        rank.end(fail(cause=cause))
    scheduler.behaviour["a"] = succeed()
    scheduler.settle()
    assert [row.memory / GIB for row in scheduler.rows("attempt")] == [1, 1, 2, 2]


def test_a_gang_that_lost_a_node_is_not_blamed_on_the_rank_that_noticed_first(scheduler):
    scheduler.behaviour["a"], scheduler.executor.obeys_stops = HOLD, False
    scheduler.deploy("d", task("a", request=ResourceRequest(num_cpus=1, num_workers=2)))
    run = scheduler.trigger("d")
    first, second = scheduler.held()
    first.end(fail())
    scheduler.settle()
    scheduler.restart()
    second.end(fail(cause=Cause.NODE_LOST))
    scheduler.settle()
    assert [(one.order.try_number, one.order.rank.rank) for one in scheduler.held()] == [(1, 0), (1, 1)]
    scheduler.held()[0].end(succeed(7))
    scheduler.settle()
    assert scheduler.states(run) == {"a": "running"}
    scheduler.held()[0].end(succeed(8))
    scheduler.settle()
    assert (scheduler.state(run), [row.data for row in scheduler.rows("xcom")]) == ("success", ["7"])


def test_a_gang_waits_for_all_its_gpus_and_small_tasks_do_not_starve_it(scheduler):
    scheduler.behaviour["small"] = HOLD
    scheduler.deploy("many", task("small", expansion=FixedLength(9), request=ResourceRequest(num_gpus=1)))
    scheduler.deploy("one", task("gang", request=ResourceRequest(num_gpus=1, num_workers=2), priority_weight=2))
    scheduler.trigger("many")
    scheduler.trigger("one")
    scheduler.end("small[0]")
    assert len(scheduler.started()) == 2
    scheduler.end("small[1]")
    assert scheduler.started()[2:4] == ["gang", "gang"]


def test_fractions_are_counted_for_each_device(scheduler):
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", task("a", expansion=FixedLength(3), request=ResourceRequest(num_gpus=0.6)))
    scheduler.trigger("d")
    assert sorted(one.worker.spec.devices for one in scheduler.held()) == [(0,), (1,)]


def test_a_pool_can_be_a_quota_of_gpus(scheduler):
    scheduler.set_pool("team", 1, counts_gpus=True)
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy(
        "d",
        task("a", expansion=FixedLength(20), request=ResourceRequest(num_gpus=0.1), pool="team"),
        task("cpu", pool="team"),
    )
    run = scheduler.trigger("d")
    assert (len(scheduler.held()), scheduler.states(run)["cpu"]) == (10, "success")
    assert "1 of 1 GPUs are taken" in scheduler.why(run, "a", 10)


@pytest.mark.parametrize(
    "fields, reason",
    [
        ({"queue": "night"}, "No node has the label queue=night."),
        ({"request": ResourceRequest(memory=64 * GIB)}, "No node has 64 GiB of memory. The most is 16 GiB of memory."),
        ({"request": ResourceRequest(memory=2048 * GIB)}, "No node has 2,048 GiB of memory."),
        (
            {"request": ResourceRequest(num_gpus=1, label_selector=(("zone", "b"),))},
            "No node with the label zone=b has 1 GPU.",
        ),
        ({"request": ResourceRequest(resources=(("tape", 1),))}, "No node has 1 tape."),
        ({"request": ResourceRequest(num_gpus=1, num_workers=3)}, "can hold 2 ranks in all"),
    ],
)
def test_an_impossible_request_names_what_is_missing(scheduler, fields, reason):
    scheduler.executor.nodes.append(NodeInfo("other", {"CPU": 1}, {"zone": "b"}))
    scheduler.restart()
    scheduler.deploy("d", task("a", priority_weight=9, **fields), task("b", request=ResourceRequest(num_gpus=1)))
    run = scheduler.trigger("d")
    assert reason in scheduler.why(run, "a")
    assert scheduler.started() == ["b"]


def test_a_request_that_was_mended_in_the_file_points_to_clearing(scheduler):
    scheduler.deploy("d", task("a", request=ResourceRequest(num_gpus=8)))
    run = scheduler.trigger("d")
    assert "Clear the task" not in scheduler.why(run, "a")
    scheduler.deploy("d", task("a"))
    assert "Clear the task" in scheduler.why(run, "a")
    scheduler.clear(run, "a")
    assert scheduler.state(run) == "success"


def test_a_task_that_was_not_run_names_the_failures_that_began_it(scheduler):
    scheduler.behaviour |= {"root": fail(), "aside": fail()}
    scheduler.deploy("d", task("root"), task("aside"), task("fine"), task("b", "root"), task("c", "b", "fine"))
    assert scheduler.why(scheduler.trigger("d"), "c") == "It was not run, since 'root' failed."


def test_a_mistyped_dag_id_gets_a_suggestion(scheduler):
    scheduler.deploy("training", task("a"))
    with pytest.raises(NotFoundError, match="Did you mean 'training'"):
        scheduler.trigger("traning")
    with pytest.raises(NotFoundError, match=r"no DAG 'trams'$"):
        scheduler.trigger("trams")


def test_an_attempt_that_its_worker_hands_back_rests_and_then_runs_at_no_cost(scheduler, monkeypatch):
    monkeypatch.setattr("rayflow.scheduler.workers.batch_tracker.HANDED_BACK_SECONDS", 3600)
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", task("a"))
    run = scheduler.trigger("d")
    (first,), scheduler.behaviour["a"] = scheduler.held(), succeed()
    first.worker.return_unstarted(handed_back=[first.order.attempt_id])
    scheduler.settle()
    assert len(scheduler.started()) == 1
    resting = scheduler.batches._handed_back
    resting.append((0, resting.pop()[1]))
    scheduler.settle()
    assert scheduler.state(run) == "success" and len(scheduler.rows("attempt")) == 1


def test_a_retry_waits_for_the_queue_that_a_policy_has_chosen(scheduler):
    scheduler.executor.nodes.append(NodeInfo("other", {"CPU": 1}, {}))
    scheduler.restart()
    scheduler.behaviour["a"] = HOLD
    scheduler.deploy("d", task("a", retries=1, retry_delay=0, retry_queues=("night",)))
    run = scheduler.trigger("d")
    scheduler.held()[0].end(fail())
    scheduler.settle()
    assert "No node has the label queue=night." in scheduler.why(run, "a")
