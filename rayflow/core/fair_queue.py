"""The order in which waiting work is served: a DAG's own tasks by weight and age, and DAGs in turns."""

import heapq
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rayflow.core.run import Run
from rayflow.model.cluster import Shape
from rayflow.model.rows import AttemptRow, InstanceRow

if TYPE_CHECKING:
    from rayflow.core.gates import Gate, Tolls

# Lower goes first. No two lanes have the same rank.
Rank = tuple[float, ...]
Place = tuple[int, int, float, Rank]
LaneKey = tuple[str, int | None, bool] | int


@dataclass(eq=False)
class Share:
    """What takes turns: a backfill's runs, or all the other runs of a DAG."""

    # On a clock that each turn moves on by what it costs, as in self-clocked fair queueing.
    last_turn: float
    queues: set["FairQueue"] = field(default_factory=set)


@dataclass(eq=False)
class Usage:
    """A share's attempts of one shape in one pool. What it holds elsewhere must not count against it here."""

    share: Share
    in_flight: int = 0


@dataclass(slots=True, eq=False)
class Lane:
    run: Run
    # A task id with the shape of these instances of it, or the id of a callback's order.
    key: LaneKey
    shape: Shape
    usage: Usage
    # The first counts against other DAGs, and the second within its own.
    priority: int
    rank: Rank
    tolls: "Tolls"
    # What a turn for one of its items is expected to cost.
    seconds: float
    items: deque[InstanceRow | AttemptRow] = field(default_factory=deque)
    queue: "FairQueue | None" = None

    @property
    def closed_gate(self) -> "Gate | None":
        """The limit that holds it back, if any does."""
        for gate, slots in self.tolls.items():
            if gate.room < slots:
                return gate
        return None

    @property
    def place(self) -> Place:
        """Among the best lanes of all shares."""
        return -self.priority, self.usage.in_flight, self.usage.share.last_turn + self.seconds, self.rank


class FairQueue:
    """The heaps hold no lanes, so one that is removed takes its run along at once."""

    def __init__(self) -> None:
        self._lanes: dict[Share, dict[Rank, Lane]] = {}
        self._ranks: dict[Share, list[Rank]] = {}
        # Each share's entry in the heap of turns. Its true place may have become a later one, never an earlier.
        self._places: dict[Share, Place] = {}
        self._turns: list[tuple[Place, Share]] = []

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def __iter__(self) -> Iterator[Lane]:
        """In no particular order."""
        return (lane for lanes in self._lanes.values() for lane in lanes.values())

    def push(self, lane: Lane) -> None:
        share, lane.queue = lane.usage.share, self
        self._lanes.setdefault(share, {})[lane.rank] = lane
        heapq.heappush(self._ranks.setdefault(share, []), lane.rank)
        share.queues.add(self)
        self.reconsider(share)

    def remove(self, lane: Lane) -> None:
        share, lane.queue = lane.usage.share, None
        lanes = self._lanes[share]
        del lanes[lane.rank]
        if lanes:
            if len(self._ranks[share]) > 2 * len(lanes):
                self._ranks[share] = sorted(lanes)
            self.reconsider(share)
        else:
            del self._lanes[share], self._ranks[share], self._places[share]
            share.queues.remove(self)

    def pop(self) -> Lane:
        self.remove(lane := self.first())
        return lane

    def first(self) -> Lane:
        while True:
            place, share = self._turns[0]
            if self._places.get(share) != place:
                heapq.heappop(self._turns)
            elif (lane := self._best_of(share)).place != place:
                self._places[share] = lane.place
                heapq.heapreplace(self._turns, (lane.place, share))
            else:
                return lane

    def first_without_attempts(self) -> Lane | None:
        if not (first := self.first()).usage.in_flight:
            return first
        idle = (lane for lane in map(self._best_of, self._lanes) if not lane.usage.in_flight)
        return min(idle, key=lambda lane: lane.place, default=None)

    def reconsider(self, share: Share) -> None:
        """To be called whenever its place may have become an earlier one."""
        place = self._best_of(share).place
        if share not in self._places or place < self._places[share]:
            self._places[share] = place
            heapq.heappush(self._turns, (place, share))
            if len(self._turns) > 2 * len(self._places):
                self._turns = sorted((place, share) for share, place in self._places.items())

    def _best_of(self, share: Share) -> Lane:
        lanes, ranks = self._lanes[share], self._ranks[share]
        while ranks[0] not in lanes:
            heapq.heappop(ranks)
        return lanes[ranks[0]]
