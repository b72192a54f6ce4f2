"""Tasks that wait: for a true reason, and for no longer than it holds."""

from concurrent.futures import Future

import msgspec

from rayflow.model.api.cluster_view import ClusterView
from rayflow.model.dag_spec import FixedLength
from rayflow.model.errors import WorkerError
from rayflow.model.protocol.cluster import NodeInfo
from rayflow.model.resources import Replicas, ResourceRequest
from rayflow.model.states import Cause, TaskState
from rayflow.operations.dags import catalog
from rayflow.operations.monitoring.cluster import CLUSTER_QUESTION
from rayflow.operations.runs import clear_and_mark
from rayflow.operations.runs.scopes import Scope
from rayflow.scheduler.workers import demand
from tests.core.harness import task
from tests.deployment import eventually
from tests.scheduler.fake_executor import HOLD, fail

GPU = ResourceRequest(num_gpus=1)


def queue(scheduler):
    view = msgspec.json.decode(scheduler.answer(CLUSTER_QUESTION), type=ClusterView)
    return {one.first.task_id: one.reason for one in view.queue}


def test_a_paused_dags_many_tasks_do_not_strand_anothers(scheduler):
    scheduler.behaviour["hog"] = HOLD
    scheduler.deploy("hog", task("hog", request=ResourceRequest(num_gpus=2)))
    scheduler.deploy("many", *(task(f"t{number}", request=GPU, priority_weight=5) for number in range(300)))
    scheduler.deploy("other", task("other", request=GPU))
    *_, other = map(scheduler.trigger, ("hog", "many", "other"))
    scheduler.do(catalog.set_paused, "many", True)
    assert queue(scheduler)["t0"] == "The DAG 'many' is paused."
    scheduler.end("hog")
    assert scheduler.state(other) == "success"


def test_a_wait_for_a_gpu_names_those_who_hold_one_and_only_one_task_is_next(scheduler):
    scheduler.behaviour |= {"a_cpu": HOLD, "z_gpu": HOLD}
    cpus = task("a_cpu", request=ResourceRequest(num_cpus=0.5), expansion=FixedLength(4))
    scheduler.deploy("busy", cpus, task("z_gpu", request=ResourceRequest(num_gpus=2)))
    first = task("first", request=ResourceRequest(num_cpus=1, num_gpus=1), priority_weight=2)
    scheduler.deploy("d", first, task("second", request=ResourceRequest(num_gpus=0.5)))
    busy, _ = map(scheduler.trigger, ("busy", "d"))
    assert queue(scheduler) == {
        "first": f"It waits for 1 GPU to be free, held by busy.z_gpu ({busy.run_id}). It is next.",
        "second": f"It waits for 0.5 GPU to be free, held by busy.z_gpu ({busy.run_id}). "
        "What is free is reserved for a more urgent request. 1 more are ahead of it.",
    }


def test_a_wait_for_a_replica_says_so(scheduler):
    scheduler.behaviour["score"] = HOLD
    request = ResourceRequest(num_gpus=1, replicas=Replicas("Scorer-0"))
    scheduler.deploy("d", task("score", request=request, expansion=FixedLength(2)))
    run = scheduler.trigger("d")
    expected = f"It waits for a replica of Scorer, which has at most 1, held by d.score[0] ({run.run_id}). It is next."
    assert scheduler.why(run, "score", 1) == expected


def test_a_missing_pool_is_called_missing_in_the_queue(scheduler):
    scheduler.deploy("d", task("a", pool="later"))
    scheduler.trigger("d")
    assert queue(scheduler)["a"].startswith("Its pool 'later' does not exist.")


def test_a_pool_that_begins_to_count_gpus_counts_those_that_run_and_wait(scheduler):
    scheduler.behaviour["item"] = HOLD
    scheduler.set_pool("team", 1)
    scheduler.deploy("d", task("item", pool="team", request=ResourceRequest(num_gpus=0.25), expansion=FixedLength(6)))
    run = scheduler.trigger("d")
    scheduler.set_pool("team", 1, counts_gpus=True)
    assert len(scheduler.held()) == 4
    assert "where 1 of 1 GPUs are taken" in scheduler.why(run, "item", 4)


def test_no_node_has_it_is_taken_back_when_one_joins(scheduler):
    scheduler.behaviour["item"] = HOLD
    scheduler.deploy("d", task("item", request=ResourceRequest(num_gpus=4), expansion=FixedLength(2)))
    run = scheduler.trigger("d")
    assert scheduler.why(run, "item", 1).startswith("No node has 4 GPU")
    scheduler.leader.manager.placement.set_nodes("RayExecutor", [NodeInfo("big", {"CPU": 4, "GPU": 4})])
    scheduler.executor.nodes = [NodeInfo("big", {"CPU": 4, "GPU": 4})]
    scheduler.settle()
    assert scheduler.why(run, "item", 1).startswith("It waits for 4 GPU to be free, held by d.item[0]")


def test_a_task_fails_when_the_workers_of_its_runtime_env_keep_dying(scheduler, monkeypatch):
    def die(node, spec):
        (started := Future()).set_exception(WorkerError("it crashed", Cause.WORKER_DIED))
        return started

    monkeypatch.setattr(demand, "RETRY_START_SECONDS", 0.01)
    monkeypatch.setattr(scheduler.executor, "start_worker", die)
    scheduler.deploy("d", task("a", request=ResourceRequest(runtime_env='{"image_uri": "broken"}')))
    run = scheduler.trigger("d")
    eventually(lambda: scheduler.settle() or scheduler.state(run) == "failed")
    assert scheduler.rows("task_instance")[0].reason.endswith("it crashed")


def test_a_gang_that_is_still_stopping_is_named_as_holding_its_slot(scheduler):
    scheduler.set_pool("one", 1)
    scheduler.behaviour["gang"], scheduler.executor.obeys_stops = HOLD, False
    scheduler.deploy("d", task("gang", pool="one", request=ResourceRequest(num_workers=2)))
    scheduler.deploy("other", task("next", pool="one"))
    run, other = scheduler.trigger("d"), scheduler.trigger("other")
    with scheduler.database.write() as conn:
        clear_and_mark.mark(conn, Scope("d", run.run_id, tasks=[("gang", None)]), TaskState.FAILED, "ann")
    scheduler.step()
    scheduler.held()[0].end(fail(cause=Cause.STOPPED))
    scheduler.step()
    assert "held by d.gang" in scheduler.why(other, "next")
