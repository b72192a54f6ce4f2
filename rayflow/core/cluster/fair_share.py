"""The order in which the demand for workers is met: by share between teams, and by priority and in turns within one."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rayflow.core.cluster.quotas import BORROWING, WITHIN_SHARE, Standing
from rayflow.core.cluster.registry import WorkerRegistry
from rayflow.core.cluster.reservations import Reservations
from rayflow.core.cluster.team_usage import TeamName
from rayflow.model.protocol.cluster import SchedulingClass

Place = tuple[int, int, int]


class QueueHead(NamedTuple):
    """The first of the task instances that wait for a scheduling class."""

    weight: int = 0
    name: str = "other work"


HeadOf = Callable[[SchedulingClass], QueueHead]


def no_head(sched_class: SchedulingClass) -> QueueHead:
    return QueueHead()


@dataclass(slots=True, eq=False)
class Want:
    """The workers, or gangs, that one scheduling class lacks."""

    sched_class: SchedulingClass
    count: int
    head: QueueHead = QueueHead()  # noqa: RUF009
    # No more of it can be met in this plan.
    is_stuck: bool = False

    @property
    def is_open(self) -> bool:
        return self.count > 0 and not self.is_stuck


def standing_of(registry: WorkerRegistry, sched_class: SchedulingClass) -> Standing:
    """Its team's, for the type of GPU on which that is best."""
    team, asks = sched_class.tenant.team, registry.asks_of(sched_class).values()
    return min((registry.quotas.standing(team, ask) for ask in asks), default=(BORROWING, 0))


def place_in_team(registry: WorkerRegistry, want: Want) -> Place:
    tenant = want.sched_class.tenant
    return -tenant.priority, -want.head.weight, registry.quotas.usage.by_user[tenant.team, tenant.user]


def is_larger(registry: WorkerRegistry, one: SchedulingClass, other: SchedulingClass) -> bool:
    first, second = (registry.selector.most_gpus_for(each) * each.request.processes for each in (one, other))
    return first > second


class FairOrder:
    """Yields each want with how many workers to start for it, until none is open.

    GPUs go one worker at a time, since each changes who is next. Other wants keep their places in the list.
    """

    def __init__(self, registry: WorkerRegistry, reservations: Reservations, wants: list[Want]) -> None:
        self._registry, self._reservations, self._wants = registry, reservations, wants
        self._holders = [want for want in wants if want.sched_class in reservations.holders]
        self._teams: dict[TeamName, list[tuple[Place, int]]] = defaultdict(list)
        for index, want in enumerate(wants):
            if want.sched_class.request.uses_gpus:
                heapq.heappush(self._heap_of(want), (place_in_team(registry, want), index))

    def __iter__(self) -> Iterator[tuple[Want, int]]:
        while (best := self._best()) and best[0][0] == WITHIN_SHARE:
            yield self._or_a_holder(self._wants[best[1]]), 1
        for want in self._wants:
            if not want.sched_class.request.uses_gpus:
                if want.is_open:
                    yield want, want.count
                continue
            while best := self._best():
                yield self._or_a_holder(next_up := self._wants[best[1]]), 1
                if not next_up.is_open:
                    break

    def _or_a_holder(self, want: Want) -> Want:
        """A large request stays ahead of the smaller ones that its nodes were held against.

        Their teams and users hold less as those nodes empty, so they would pass it just as it could start.
        """
        self._holders = [one for one in self._holders if one.is_open and one.sched_class in self._reservations.holders]
        return next((one for one in self._holders if self._stays_ahead(one, want)), want)

    def _stays_ahead(self, holder: Want, want: Want) -> bool:
        """Not of a better right to a share, nor of what its own team has put before it."""
        registry, passing = self._registry, self._reservations.holders[holder.sched_class]
        if want.sched_class in passing or not is_larger(registry, holder.sched_class, want.sched_class):
            return False
        if standing_of(registry, want.sched_class)[0] < standing_of(registry, holder.sched_class)[0]:
            return False
        index = self._first(self._heap_of(holder))
        if index is None or (first := self._wants[index]) is holder:
            return True
        is_more_urgent = place_in_team(registry, first)[:2] < place_in_team(registry, holder)[:2]
        return not (is_more_urgent or first.sched_class in passing)

    def _heap_of(self, want: Want) -> list[tuple[Place, int]]:
        return self._teams[want.sched_class.tenant.team if self._registry.quotas.teams else None]

    def _best(self) -> tuple[Standing, int] | None:
        firsts = [index for heap in self._teams.values() if (index := self._first(heap)) is not None]
        return min(((standing_of(self._registry, self._wants[one].sched_class), one) for one in firsts), default=None)

    def _first(self, heap: list[tuple[Place, int]]) -> int | None:
        while heap:
            place, index = heap[0]
            if not (want := self._wants[index]).is_open:
                heapq.heappop(heap)
            elif (current := place_in_team(self._registry, want)) != place:
                heapq.heapreplace(heap, (current, index))
            else:
                return index
        return None
