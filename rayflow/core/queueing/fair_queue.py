"""The order in which waiting work is served: a DAG's tasks by weight and age, and files and their DAGs in turns."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from rayflow.core.queueing.ready_queue import FileShare, Place, Rank, ReadyQueue, Share
from rayflow.model.protocol.cluster import SchedulingClass

T = TypeVar("T")


class _LazyHeap(Generic[T]):
    """A priority queue in which an item's place may become a later one without notice."""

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
    """Orders ready queues in three levels: the files, each file's shares, and each share's ready queues by rank.

    The heaps hold no ready queues, so one that is removed no longer keeps its run in memory.
    """

    def __init__(self) -> None:
        self._ready_queues: dict[Share, dict[Rank, ReadyQueue]] = {}
        self._ranks: dict[Share, list[Rank]] = {}
        self._shares: dict[FileShare, _LazyHeap[Share]] = {}
        self._files: _LazyHeap[FileShare] = _LazyHeap()

    def __bool__(self) -> bool:
        return bool(self._ready_queues)

    def __iter__(self) -> Iterator[ReadyQueue]:
        """Yield the ready queues in no particular order."""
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
        """The best ready queue of a DAG that has no attempts in flight.

        A file is left out if `crowd` of its DAGs wait here, or as many have attempts of that scheduling class.
        """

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
        """Sort a share in again. To be called whenever its place may have become an earlier one."""
        self._shares[share.file].put(share, self._best_of(share).place_in_file)
        self._files.put(share.file, self._best_in(share.file).place)

    def _best_in(self, file: FileShare) -> ReadyQueue:
        return self._best_of(self._shares[file].first(lambda share: self._best_of(share).place_in_file))

    def _best_of(self, share: Share) -> ReadyQueue:
        ready_queues, ranks = self._ready_queues[share], self._ranks[share]
        while ranks[0] not in ready_queues:
            heapq.heappop(ranks)
        return ready_queues[ranks[0]]
