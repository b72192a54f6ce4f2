"""Which of the nodes that have room a worker goes to."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import packing
from rayflow.core.cluster import matching
from rayflow.core.cluster.capacity import Capacity, need_of
from rayflow.core.cluster.node_selection import NodeSelector, room_on
from rayflow.core.cluster.packing.workload import HALF_LIFE, Workload
from rayflow.core.cluster.workers import NodeKey, NodeState, Worker
from rayflow.model.protocol.cluster import ACCELERATOR_LABEL
from rayflow.model.resources import ResourceRequest
from tests.core.cluster.test_placement import asking, cluster, node, start

GIB = 2**30


def card(name, kind, gpus=1, gib=None, **fields):
    return node(name, gpus=gpus, labels={ACCELERATOR_LABEL: kind}, gpu_memory=gib and gib * GIB, **fields)


def where(workers):
    return [worker.node_id for worker in workers]


def teach(placement, sched_class, count=20):
    for _ in range(count):
        for worker in start(placement, sched_class):
            placement.remove(worker)


def selector_of(*infos):
    nodes = {NodeKey("ray", info.id): NodeState(info, Capacity(info)) for info in infos}
    selector = NodeSelector(nodes)
    selector.on_nodes_listed()
    return selector, list(nodes.values())


def test_a_request_with_many_cpus_goes_where_it_strands_no_gpu():
    placement = cluster(node("lean", cpus=16, gpus=2), node("rich", cpus=64, gpus=2))
    teach(placement, asking(num_gpus=1, num_cpus=8))
    assert where(start(placement, asking(num_gpus=1, num_cpus=16))) == ["rich"]
    assert where(start(placement, asking(num_cpus=12))) == ["rich"]


def test_a_fraction_leaves_a_gap_that_the_usual_request_fills():
    placement = cluster(node("a", gpus=2))
    start(placement, asking(num_gpus=0.6))
    start(placement, asking(num_gpus=0.5))
    teach(placement, asking(num_gpus=0.4))
    # The fullest device that fits would be left with 0.3, which nothing asks for.
    start(placement, asking(num_gpus=0.1))
    assert len(start(placement, asking(num_gpus=0.4), 2)) == 2


def test_work_that_takes_any_card_leaves_the_one_in_demand_and_follows_a_change():
    placement, anywhere = cluster(card("a", "A100"), card("h", "H100")), asking(num_gpus=1)
    for wanted, count, other in (("A100", HALF_LIFE, "h"), ("H100", HALF_LIFE * 9 // 10, "a")):
        teach(placement, asking(num_gpus=1, accelerator_type=wanted), count)
        (worker,) = start(placement, anywhere)
        assert worker.node_id == other
        placement.remove(worker)


def test_what_is_kept_of_a_workload_does_not_grow_with_the_number_of_different_requests():
    workload, chance = Workload(), random.Random(1)
    for _ in range(3000):
        request = ResourceRequest(chance.uniform(1, 8), chance.uniform(0.1, 1), chance.randrange(GIB, 8 * GIB))
        workload.add(need_of(request, None), 1)
    assert max(map(len, (workload.cpus, workload.memory, workload.shares))) < 120


def test_accelerators_are_taken_in_order_of_preference():
    placement = cluster(card("t", "T4"), card("a", "A100"), card("h", "H100"))
    assert where(start(placement, asking(num_gpus=1, accelerator_type=("H100", "A100")), 3)) == ["h", "a"]


@pytest.mark.parametrize(("ranks", "expected"), [(2, {"h"}), (4, {"a"}), (5, {"h", "a"})])
def test_a_gang_mixes_accelerators_only_if_none_of_them_holds_it(ranks, expected):
    placement = cluster(card("a", "A100", gpus=4), card("h", "H100", gpus=2))
    gang = start(placement, asking(num_gpus=1, num_workers=ranks, accelerator_type=("H100", "A100")))
    assert set(where(gang)) == expected
    assert len(gang) == ranks


def test_a_gang_takes_the_fullest_node_that_holds_it_or_else_the_fewest():
    placement = cluster(node("small", gpus=1), node("large", gpus=8), node("medium", gpus=4))
    assert set(where(start(placement, asking(num_gpus=1, num_workers=2)))) == {"medium"}
    assert Counter(where(start(placement, asking(num_gpus=1, num_workers=10)))) == {"large": 8, "medium": 2}


def test_suspect_nodes_and_those_that_others_use_come_last():
    selector, nodes = selector_of(node("suspect", gpus=1), node("used", gpus=1, available={}), node("free", gpus=2))
    nodes[0].is_suspect, one, order = True, asking(num_gpus=1), []
    for (slot,) in selector.places(one, lambda _: True):
        slot.node.free.take(one.request, slot.devices)
        order.append(slot.node.info.id)
    assert order == ["free", "free", "used", "suspect"]


def test_a_device_that_rayflow_has_leased_is_filled_though_ray_counts_it_as_taken():
    placement, half = cluster(node("a", gpus=1), node("b", gpus=1)), asking(num_gpus=0.5)
    assert where(start(placement, half)) == ["a"]
    placement.set_nodes("ray", [node("a", gpus=1, available={}), node("b", gpus=1, available={"GPU": 1})])
    assert where(start(placement, half)) == ["a"]


def test_a_decision_asks_about_one_node_of_many():
    selector, _ = selector_of(*(node(str(cpus), cpus, gpus=2) for cpus in range(1, 300)))
    asked = []
    next(selector.places(asking(num_gpus=1, num_cpus=1), lambda one: not asked.append(one)))
    assert len(asked) == 1


def test_the_only_usable_node_is_found_among_more_than_are_scored():
    selector, nodes = selector_of(*(node(str(cpus), cpus, gpus=2) for cpus in range(1, 80)))
    for only in nodes[::7]:
        (slot,) = next(selector.places(asking(num_gpus=1), lambda one: one is only))  # noqa: B023
        assert slot.node is only


def test_a_node_whose_labels_change_is_matched_anew():
    placement, zoned = cluster(node("a", gpus=1)), asking(num_gpus=1, label_selector=(("zone", "b"),))
    assert start(placement, zoned) == []
    placement.set_nodes("ray", [node("a", gpus=1, labels={"zone": "b"})])
    assert where(start(placement, zoned)) == ["a"]


def test_a_card_that_is_measured_late_is_shared_anew_once_its_shares_are_given_back():
    placement, part = cluster(card("a", "A100")), asking(gpu_memory=20 * GIB)
    (first,) = start(placement, part, 4)
    placement.set_nodes("ray", [card("a", "A100", gib=80)])
    assert start(placement, part) == []
    placement.remove(first)
    placement.set_nodes("ray", [card("a", "A100", gib=80)])
    assert [worker.gpus for worker in start(placement, part, 5)] == [0.25] * 4


REQUESTS = [
    *(asking(num_gpus=gpus, num_cpus=1) for gpus in (0, 0.333, 0.334, 0.667, 1, 2)),
    asking(gpu_memory=11 * GIB),
    asking(gpu_memory=20 * GIB, accelerator_type=("A10", "A100")),
    asking(num_gpus=0.5, label_selector=((ACCELERATOR_LABEL, "!A10"),)),
    asking(gpu_memory=8 * GIB, num_workers=3),
    asking(num_gpus=1, num_workers=2, placement_strategy="STRICT_SPREAD"),
]


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(REQUESTS) | st.integers(-3, 9), min_size=10, max_size=30))
def test_a_request_is_refused_only_if_no_node_has_room(steps):
    selector, nodes = selector_of(node("cpu", 1), card("a", "A100", 2, 40), card("b", "A10", 2, 24), card("c", "T4"))
    taken = []
    for step in steps:
        if not isinstance(step, int):
            room = [room_on(one, step) for one in nodes if matching.suits(one.info, step)]
            slots = next(selector.places(step, lambda _: True), [])
            assert bool(slots) == bool(matching.ranks_per_node(step.request, room))
            for one, devices in slots:
                assert matching.suits(one.info, step)
                assert one.free.fits(step.request)
                taken.append((one, step.request, one.free.take(step.request, devices)))
                selector.on_worker_added(step)
        elif step < 0:
            nodes[step].free.stop_withholding(now=1)
            nodes[step + 1].free.withhold((0,), until=0)
        elif step < len(taken):
            one, request, devices = taken.pop(step)
            one.free.give_back(request, devices)


@pytest.fixture
def trace(tmp_path):
    nodes, pods = tmp_path / "nodes.csv", tmp_path / "pods.csv"
    nodes.write_text("sn,cpu_milli,memory_mib,gpu,model\na,8000,1024,2,T4\nb,8000,1024,2,G2\n")
    pods.write_text("name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\np,1000,1,1,400,T4|P100\n")
    return str(nodes), str(pods)


def test_the_benchmark_ends_with_the_percentage_that_was_allocated(trace, capsys):
    packing.main([*trace, "--seeds", "2"])
    assert capsys.readouterr().out.split()[-1] == "40.00"


def test_the_benchmark_names_what_a_file_lacks(trace, capsys):
    with pytest.raises(SystemExit):
        packing.main(trace[::-1])
    assert "pods.csv lacks the columns sn, gpu, model" in capsys.readouterr().err


def test_the_benchmark_notices_an_overdrawn_device():
    workers = [Worker(name, asking(num_gpus=0.6), "a", (0,)) for name in "xy"]
    with pytest.raises(AssertionError, match="GPU 0 of a is overdrawn"):
        packing.allocated_gpus([node("a", gpus=2)], workers)
