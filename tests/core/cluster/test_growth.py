"""For how much the cluster is asked to grow."""

import itertools

import pytest

from rayflow.core.cluster.growth import WINDOW_SECONDS, Growth
from rayflow.core.cluster.placement import LARGEST_POOL, Placement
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

    def shortages(self, sched_class, waiting, now=0):
        for worker in (plan := self.placement.plan([(sched_class, waiting)], now)).start:
            worker.ready = WorkerReady()
        return list(self._growth.shortages(plan, now))


def test_what_reserves_something_is_short_at_once_by_all_that_does_not_fit():
    assert [one.count for one in Cluster(a={"GPU": 2}).shortages(asking(num_gpus=1), 500)] == [498]


def test_an_actor_asks_for_no_more_than_its_replicas():
    actor = asking(num_gpus=1, replicas=Replicas("model-1", 3))
    assert [one.count for one in Cluster(head={}).shortages(actor, 500)] == [3]


def test_a_gang_may_use_the_room_that_there_is():
    [shortage] = Cluster(a={"GPU": 1}).shortages(asking(num_gpus=1, num_workers=2), 1)
    assert (shortage.count, shortage.nodes_with_room) == (1, {"a"})


def test_a_large_map_of_unknown_pace_starts_from_no_nodes_with_a_few():
    assert [one.count for one in Cluster(head={}).shortages(PLAIN, 100_000)] == [LARGEST_POOL]


@pytest.mark.parametrize(("taken", "wanted"), [(5000, []), (50, [12]), (0, [1200])], ids=["quick", "slow", "stuck"])
def test_a_backlog_that_asks_for_nothing_is_judged_by_its_pace(taken, wanted):
    cluster = Cluster(a={"CPU": 4})
    assert cluster.shortages(PLAIN, 1200, WINDOW_SECONDS) == []
    cluster.placement.taken[PLAIN] += taken
    # At the slow pace, four workers need 120 s, which is four times too long.
    assert [one.count for one in cluster.shortages(PLAIN, 1200, 2 * WINDOW_SECONDS)] == wanted
