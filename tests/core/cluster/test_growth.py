"""For how much the cluster is asked to grow."""

import itertools

import pytest

from rayflow.core.cluster.growth import WINDOW_SECONDS, Growth
from rayflow.core.cluster.placement import Placement
from rayflow.model.protocol.cluster import NodeInfo, SchedulingClass, WorkerReady
from rayflow.model.resources import Replicas, ResourceRequest

PLAIN = SchedulingClass("ray")


def asking(**request):
    return SchedulingClass("ray", ResourceRequest(**request))


class Cluster:
    def __init__(self, **nodes):
        self.placement = Placement(map(str, itertools.count()))
        self.placement.set_nodes("ray", [NodeInfo(name, resources) for name, resources in nodes.items()])
        self._growth = Growth(self.placement)

    def shortages(self, sched_class, waiting, now=0, workers_start=True):
        for worker in (plan := self.placement.plan([(sched_class, waiting)], now)).start:
            worker.ready = WorkerReady() if workers_start else None
        return list(self._growth.shortages(plan, now))


def test_what_reserves_something_is_short_at_once_by_all_that_does_not_fit():
    assert [one.count for one in Cluster(a={"GPU": 2}).shortages(asking(num_gpus=1), 500)] == [498]


def test_an_actor_asks_for_no_more_than_its_replicas():
    actor = asking(num_gpus=1, replicas=Replicas("model-1", 3))
    assert [one.count for one in Cluster(head={}).shortages(actor, 500)] == [3]


def test_a_gang_may_use_the_room_that_there_is():
    [shortage] = Cluster(a={"GPU": 1}).shortages(asking(num_gpus=1, num_workers=2), 1)
    assert (shortage.count, shortage.nodes_with_room) == (1, {"a"})


def test_a_backlog_is_not_judged_while_its_first_workers_start():
    cluster = Cluster(a={"CPU": 4})
    for window in (1, 2, 3):
        assert cluster.shortages(PLAIN, 1200, window * WINDOW_SECONDS, workers_start=False) == []


def test_a_worker_behind_other_users_work_asks_for_a_node_and_moves_to_it():
    cluster, one = Cluster(), asking(num_cpus=1)
    taken = NodeInfo("taken", {"CPU": 2}, available={"CPU": 1})
    cluster.placement.set_nodes("ray", [taken])
    assert cluster.shortages(one, 2, workers_start=False) == []
    assert [shortage.count for shortage in cluster.shortages(one, 2, 10, workers_start=False)] == [1]
    cluster.placement.set_nodes("ray", [taken, NodeInfo("new", {"CPU": 2}, available={"CPU": 2})])
    assert cluster.shortages(one, 2, 11, workers_start=False) == []
    assert sorted(worker.node_id for worker in cluster.placement.workers_of(one)) == ["new", "taken"]


def test_a_worker_that_others_have_overtaken_asks_for_a_node_later():
    cluster, one = Cluster(), asking(num_cpus=1)
    cluster.placement.set_nodes("ray", [NodeInfo("a", {"CPU": 1}, available={"CPU": 1})])
    cluster.shortages(one, 1, workers_start=False)
    cluster.placement.set_nodes("ray", [NodeInfo("a", {"CPU": 1}, available={})])
    assert [len(cluster.shortages(one, 1, now, workers_start=False)) for now in (10, 30)] == [0, 1]


def test_a_large_map_of_unknown_pace_starts_from_no_nodes_with_one():
    assert [one.count for one in Cluster(head={}).shortages(PLAIN, 100_000)] == [1]


@pytest.mark.parametrize(("taken", "wanted"), [(5000, []), (50, [12]), (0, [16])], ids=["quick", "slow", "stuck"])
def test_a_backlog_that_asks_for_nothing_is_judged_by_its_pace(taken, wanted):
    cluster = Cluster(a={"CPU": 4})
    assert cluster.shortages(PLAIN, 1200, WINDOW_SECONDS) == []
    cluster.placement.taken[PLAIN] += taken
    # At the slow pace, four workers need 120 s, which is four times too long.
    assert [one.count for one in cluster.shortages(PLAIN, 1200, 2 * WINDOW_SECONDS)] == wanted
