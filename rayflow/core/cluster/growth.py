"""For how much of the demand that does not fit the cluster should grow."""

import math
from collections.abc import Iterator

from rayflow.core.cluster.placement import Placement
from rayflow.core.cluster.plan import Plan
from rayflow.core.cluster.workers import NodeState
from rayflow.model.protocol.cluster import SchedulingClass, Shortage

# Over how long a backlog's pace is measured.
WINDOW_SECONDS = 5
# No node would come in time for a backlog that is worked off within this.
HORIZON_SECONDS = 30
# Of its workers. A few slow attempts at a map's start say little of the rest.
MOST_GROWTH = 4


class Growth:
    """A request that reserves something is short as soon as it does not fit. One that reserves nothing always fits
    sooner or later, so its backlog is judged by how fast it moves.
    """

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._window_began = 0.0
        # The scheduling classes that have had a backlog throughout this window.
        self._lasting: set[SchedulingClass] = set()
        # How many more workers the last window showed each to need.
        self._wanted: dict[SchedulingClass, int] = {}

    def shortages(self, plan: Plan, now: float) -> Iterator[Shortage]:
        """To be called several times in each window."""
        self._measure(plan, now)
        for sched_class, count in plan.unmet.items():
            request, nodes = sched_class.request, self._placement.nodes_for(sched_class)
            if request.shares_cores and not request.replicas:
                if sched_class in plan.impossible or not any(node.is_open for node in nodes):
                    # Nothing is known of its pace, and it may be thousands of tasks of a millisecond.
                    count = min(count, 1)
                else:
                    count, nodes = min(count, self._wanted.get(sched_class, 0)), []
            if count:
                with_room = (node.info.id for node in nodes if request.may_span_nodes and _has_room(node, sched_class))
                yield Shortage(sched_class, count, frozenset(with_room))

    def _measure(self, plan: Plan, now: float) -> None:
        unmet = plan.unmet
        self._lasting = {one for one in self._lasting if one in unmet and not self._has_yet_to_begin(one, plan)}
        self._wanted = {sched_class: count for sched_class, count in self._wanted.items() if sched_class in unmet}
        if (seconds := now - self._window_began) < WINDOW_SECONDS:
            return
        for sched_class in self._lasting:
            workers = max(len(self._placement.workers_of(sched_class)) / sched_class.request.processes, 1)
            taken = self._placement.taken[sched_class]
            seconds_left = unmet[sched_class] / taken * seconds if taken else math.inf
            growth = min(seconds_left / HORIZON_SECONDS - 1, MOST_GROWTH)
            self._wanted[sched_class] = max(math.ceil(workers * growth), 0)
        self._placement.taken.clear()
        self._window_began, self._lasting = now, set(unmet)

    def _has_yet_to_begin(self, sched_class: SchedulingClass, plan: Plan) -> bool:
        workers = self._placement.workers_of(sched_class)
        is_starting = bool(workers) and all(one.is_starting and not one.is_behind_others for one in workers)
        return is_starting or sched_class in plan.impossible


def _has_room(node: NodeState, sched_class: SchedulingClass) -> bool:
    """Whether a rank fits, on a node where Ray counts the same as Rayflow. Elsewhere it would find more room."""
    if any(worker.is_starting or worker.sched_class.request.lend != "nothing" for worker in node.workers):
        return False
    return node.is_open and not node.reserved_against(sched_class) and bool(node.free.fits(sched_class.request))
