"""Placement by itself: where workers go, and when they end."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayflow.core.cluster.placement import IDLE_SECONDS, RESERVING_IDLE_SECONDS, WARM_WORKERS, Placement
from rayflow.model.protocol.cluster import NodeInfo, SchedulingClass, WorkerReady
from rayflow.model.resources import Replicas, ResourceRequest

PLAIN = SchedulingClass("ray")


def asking(**request):
    return SchedulingClass("ray", ResourceRequest(**request))


def node(name, cpus=4, gpus=0, **fields):
    return NodeInfo(name, {"CPU": cpus, "GPU": gpus}, **fields)


def cluster(*nodes):
    placement = Placement(map(str, itertools.count()))
    placement.set_nodes("ray", nodes)
    return placement


def start(placement, sched_class, count=1, now=0):
    """Workers that have started, and are busy."""
    workers = placement.plan([(sched_class, count)], now).start
    for worker in workers:
        worker.ready = WorkerReady()
    return workers


def test_cpu_work_leaves_the_gpu_nodes_for_last():
    placement = cluster(node("gpu", gpus=2), node("cpu"))
    assert [worker.node_id for worker in start(placement, asking(num_cpus=2), 3)] == ["cpu", "cpu", "gpu"]


def test_fractions_fill_one_gpu_and_leave_the_other_whole():
    placement = cluster(node("a", gpus=2))
    halves = start(placement, asking(num_gpus=0.5), 2)
    (whole,) = start(placement, asking(num_gpus=1))
    assert [worker.devices for worker in (*halves, whole)] == [(0,), (0,), (1,)]


def test_workers_that_are_starting_count_against_the_demand():
    placement, one = cluster(node("a")), asking(num_cpus=1)
    assert len(placement.plan([(one, 2)], 0).start) == 2
    assert len(placement.plan([(one, 3)], 0).start) == 1


def test_what_does_not_fit_now_is_unmet_and_what_never_will_says_why():
    placement, two, huge = cluster(node("a", gpus=2)), asking(num_gpus=2), asking(num_gpus=8)
    plan = placement.plan([(huge, 1), (two, 3)], 0)
    assert (len(plan.start), plan.unmet) == (1, {huge: 1, two: 2})
    assert plan.impossible == {huge: "No node has 8 GPU. The most is 2 GPU."}


@pytest.mark.parametrize(
    ("strategy", "ranks", "expected"),
    [
        ("PACK", 2, {"a": 2}),
        ("PACK", 3, {"a": 2, "b": 1}),
        ("SPREAD", 2, {"a": 1, "b": 1}),
        ("STRICT_PACK", 3, {}),
        ("STRICT_SPREAD", 3, {}),
        ("PACK", 5, {}),
    ],
)
def test_a_gang_is_placed_whole_by_its_strategy_or_not_at_all(strategy, ranks, expected):
    placement = cluster(node("a", gpus=2), node("b", gpus=2))
    gang = start(placement, asking(num_gpus=1, num_workers=ranks, placement_strategy=strategy))
    assert Counter(worker.node_id for worker in gang) == expected


def test_a_node_is_reserved_for_a_large_request_so_that_small_ones_cannot_starve_it():
    placement, small, large = cluster(node("a", gpus=2)), asking(num_gpus=1), asking(num_gpus=2)
    first, second = start(placement, small, 2)
    demand = [(large, 1), (small, 5)]
    placement.plan(demand, 0)
    assert not placement.set_idle(first, 0)
    placement.remove(first)
    assert placement.plan(demand, 0).start == []
    assert len(start(placement, asking(num_cpus=1))) == 1
    placement.remove(second)
    assert [worker.sched_class for worker in placement.plan(demand, 0).start] == [large]


def test_a_reservation_ends_with_the_demand_for_it():
    placement, small = cluster(node("a", gpus=2)), asking(num_gpus=1)
    start(placement, small)
    assert placement.plan([(asking(num_gpus=2), 1), (small, 1)], 0).start == []
    assert len(placement.plan([(small, 1)], 0).start) == 1


def test_idle_workers_make_way_only_if_that_is_enough_and_a_replica_goes_last():
    placement = cluster(node("a", gpus=3))
    (replica,) = start(placement, asking(num_gpus=1, replicas=Replicas("Model")))
    idle, _ = start(placement, asking(num_gpus=1), 2)
    for worker in (replica, idle):
        placement.set_idle(worker, 0)
    assert placement.plan([(asking(num_gpus=3), 1)], 0).end == []
    plan = placement.plan([(asking(num_gpus=1, num_cpus=1), 1)], 0)
    assert (plan.end, plan.start[0].devices) == ([idle], idle.devices)


def test_an_actor_gets_no_more_replicas_than_it_allows():
    placement, actor = cluster(node("a")), asking(replicas=Replicas("Model", count=2))
    assert (len(start(placement, actor, 9)), start(placement, actor, 9)) == (2, [])


def test_plain_workers_outnumber_the_cores_only_while_they_wait():
    placement = cluster(node("a", cpus=2))
    workers = [worker for worker in start(placement, PLAIN, 9) if worker.sched_class == PLAIN]
    assert (len(workers), start(placement, PLAIN, 9)) == (2, [])
    workers[0].is_blocked = True
    assert [worker.sched_class for worker in start(placement, PLAIN, 9)] == [PLAIN]


def test_an_idle_worker_gives_its_resources_back_soon_and_some_plain_ones_stay_warm():
    placement = cluster(node("a"))
    plain, (reserving,) = start(placement, PLAIN, 4), start(placement, asking(num_cpus=1))
    for worker in (*plain, reserving):
        placement.set_idle(worker, 0)
    assert placement.plan([], RESERVING_IDLE_SECONDS + 1).end == [reserving]
    placement.plan([], IDLE_SECONDS + 1)
    assert len(placement.workers_of(PLAIN)) == WARM_WORKERS


def test_a_draining_node_gets_no_work_and_a_lost_one_gives_up_its_workers():
    placement, one = cluster(node("a"), node("b")), asking(num_cpus=1)
    (on_a,) = start(placement, one)
    placement.set_nodes("ray", [node("a", is_draining=True), node("b")])
    assert not placement.set_idle(on_a, 0)
    assert start(placement, one)[0].node_id == "b"
    assert placement.set_nodes("ray", [node("b")]) == [on_a]


CLASSES = [asking(num_cpus=3), asking(num_gpus=0.4), asking(num_gpus=1, num_cpus=1), asking(num_gpus=2)]
CLASSES.append(asking(num_gpus=0.5, num_cpus=1, num_workers=3))
DEMANDS = st.dictionaries(st.sampled_from(CLASSES), st.integers(1, 4))


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(DEMANDS, st.sets(st.integers(0, 9))), max_size=8))
def test_no_node_or_device_is_ever_overdrawn(rounds):
    placement, alive = cluster(node("a", gpus=2), node("b", gpus=1)), []
    for demand, to_free in rounds:
        plan = placement.plan(demand.items(), 0)
        alive = [worker for worker in alive + plan.start if worker not in plan.end]
        load = Counter()
        for worker in alive:
            worker.ready, request = WorkerReady(), worker.sched_class.request
            assert len(worker.devices) == (request.num_gpus and max(int(request.num_gpus), 1))
            load[worker.node_id, "CPU"] += request.num_cpus / 4
            load.update({(worker.node_id, device): min(request.num_gpus, 1) for device in worker.devices})
        assert max(load.values(), default=0) <= 1
        for worker in [worker for number, worker in enumerate(alive) if number in to_free and not worker.gang]:
            if not placement.set_idle(worker, 0):
                placement.remove(worker)
                alive.remove(worker)
