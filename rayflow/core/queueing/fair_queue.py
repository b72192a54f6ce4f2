"""The order in which waiting work is served: a DAG's tasks by weight and age, and files and their DAGs in turns."""

import heapq
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

from rayflow.core.runs.run import Run
from rayflow.model.protocol.cluster import SchedulingClass
from rayflow.model.rows import AttemptRow, InstanceRow

if TYPE_CHECKING:
    from rayflow.core.queueing.limits import ConcurrencyLimit, SlotCosts

# Lower goes first. No two ready queues have the same rank.
Rank = tuple[float, ...]
Place = tuple[int, int, float, Rank]
ReadyKey = tuple[str, int | None, bool] | int


T = TypeVar("T")


@dataclass(eq=False)
class FileShare:
    """The DAGs of one file. They get one turn between them, or a file that generates thousands would get them all."""

    # On a clock that each turn moves on by what it costs, as in self-clocked fair queueing.
    last_turn: float
    # The clock of its own shares' turns.
    clock: float = 0
    # How many of its usages have attempts in flight.
    busy: Counter[SchedulingClass] = field(default_factory=Counter)


@dataclass(eq=False)
class Share:
    """What takes turns within a file: a backfill's runs, or all the other runs of a DAG."""

    file: FileShare
    last_turn: float
    queues: set["FairQueue"] = field(default_factory=set)


@dataclass(eq=False)
class Usage:
    """A share's attempts of one scheduling class in one pool. What it holds elsewhere must not count against it here."""

    share: Share
    sched_class: SchedulingClass
    in_flight: int = 0

    def add(self) -> None:
        if not self.in_flight:
            self.share.file.busy[self.sched_class] += 1
        self.in_flight += 1

    def remove(self) -> None:
        self.in_flight -= 1
        if not self.in_flight:
            self.share.file.busy -= Counter([self.sched_class])


@dataclass(slots=True, eq=False)
class ReadyQueue:
    run: Run
    # A task id with the scheduling class of these instances of it, or the id of a callback's order.
    key: ReadyKey
    sched_class: SchedulingClass
    usage: Usage
    # The first counts against other DAGs, and the second within its own.
    priority: int
    rank: Rank
    costs: "SlotCosts"
    # What a turn for one of its items is expected to cost.
    seconds: float
    items: deque[InstanceRow | AttemptRow] = field(default_factory=deque)
    queue: "FairQueue | None" = None

    @property
    def closed_limit(self) -> "ConcurrencyLimit | None":
        """The limit that holds it back, if any does."""
        for limit, slots in self.costs.items():
            if limit.room < slots:
                return limit
        return None

    @property
    def place_in_file(self) -> Place:
        """Among the best ready queues of its file's shares."""
        return -self.priority, self.usage.in_flight, self.usage.share.last_turn + self.seconds, self.rank

    @property
    def place(self) -> Place:
        """Among the best ready queues of all files."""
        return -self.priority, self.usage.in_flight, self.usage.share.file.last_turn + self.seconds, self.rank


class _LazyHeap(Generic[T]):
    """An item's place may become a later one without notice."""

    def __init__(self) -> None:
        self.places: dict[T, Place] = {}
        self._heap: list[tuple[Place, T]] = []

    def put(self, item: T, place: Place) -> None:
        if item not in self.places or place < self.places[item]:
            self.places[item] = place
            heapq.heappush(self._heap, (place, item))
            if len(self._heap) > 2 * len(self.places):
                self._heap = sorted((place, item) for item, place in self.places.items())

    def first(self, place_of: Callable[[T], Place]) -> T:
        while True:
            place, item = self._heap[0]
            if self.places.get(item) != place:
                heapq.heappop(self._heap)
            elif (current := place_of(item)) != place:
                self.places[item] = current
                heapq.heapreplace(self._heap, (current, item))
            else:
                return item


class FairQueue:
    """The heaps hold no ready queues, so one that is removed takes its run along at once."""

    def __init__(self) -> None:
        self._ready_queues: dict[Share, dict[Rank, ReadyQueue]] = {}
        self._ranks: dict[Share, list[Rank]] = {}
        self._shares: dict[FileShare, _LazyHeap[Share]] = {}
        self._files: _LazyHeap[FileShare] = _LazyHeap()

    def __bool__(self) -> bool:
        return bool(self._ready_queues)

    def __iter__(self) -> Iterator[ReadyQueue]:
        """In no particular order."""
        return (ready_queue for ready_queues in self._ready_queues.values() for ready_queue in ready_queues.values())

    def push(self, ready_queue: ReadyQueue) -> None:
        share, ready_queue.queue = ready_queue.usage.share, self
        self._ready_queues.setdefault(share, {})[ready_queue.rank] = ready_queue
        heapq.heappush(self._ranks.setdefault(share, []), ready_queue.rank)
        if share.file not in self._shares:
            self._shares[share.file] = _LazyHeap()
        share.queues.add(self)
        self.reconsider(share)

    def remove(self, ready_queue: ReadyQueue) -> None:
        share, ready_queue.queue = ready_queue.usage.share, None
        ready_queues, shares = self._ready_queues[share], self._shares[share.file]
        del ready_queues[ready_queue.rank]
        if ready_queues:
            if len(self._ranks[share]) > 2 * len(ready_queues):
                self._ranks[share] = sorted(ready_queues)
            self.reconsider(share)
            return
        del self._ready_queues[share], self._ranks[share], shares.places[share]
        share.queues.remove(self)
        if shares.places:
            self._files.put(share.file, self._best_in(share.file).place)
        else:
            del self._shares[share.file], self._files.places[share.file]

    def pop(self) -> ReadyQueue:
        self.remove(ready_queue := self.first())
        return ready_queue

    def first(self) -> ReadyQueue:
        return self._best_in(self._files.first(lambda file: self._best_in(file).place))

    def first_without_attempts(self, sched_class: SchedulingClass, crowd: int) -> ReadyQueue | None:
        """A file is left out if `crowd` of its DAGs wait here, or as many have attempts of that scheduling class."""

        def is_crowded(file: FileShare) -> bool:
            return max(file.busy[sched_class], len(self._shares[file].places)) >= crowd

        if not ((first := self.first()).usage.in_flight or is_crowded(first.usage.share.file)):
            return first
        idle = []
        for file in itertools.filterfalse(is_crowded, self._shares):
            if (best := self._best_in(file)).usage.in_flight:
                idle += [
                    ready_queue
                    for ready_queue in map(self._best_of, self._shares[file].places)
                    if not ready_queue.usage.in_flight
                ]
            else:
                idle.append(best)
        return min(idle, key=lambda ready_queue: ready_queue.place, default=None)

    def reconsider(self, share: Share) -> None:
        """To be called whenever its place may have become an earlier one."""
        self._shares[share.file].put(share, self._best_of(share).place_in_file)
        self._files.put(share.file, self._best_in(share.file).place)

    def _best_in(self, file: FileShare) -> ReadyQueue:
        return self._best_of(self._shares[file].first(lambda share: self._best_of(share).place_in_file))

    def _best_of(self, share: Share) -> ReadyQueue:
        ready_queues, ranks = self._ready_queues[share], self._ranks[share]
        while ranks[0] not in ready_queues:
            heapq.heappop(ranks)
        return ready_queues[ranks[0]]
