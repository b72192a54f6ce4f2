"""The order in which waiting work is served: a DAG's tasks by weight and age, and the accounts above them in turns."""

import heapq
import itertools
import math
from collections.abc import Iterator

from rayflow.core.queueing.accounts import Account, Level
from rayflow.core.queueing.ready_queue import Place, Rank, ReadyQueue
from rayflow.model.protocol.cluster import SchedulingClass

_numbers = itertools.count()


class _Branch:
    """The accounts below one that have work here. A place may become a later one without notice."""

    __slots__ = ("heap", "places")

    def __init__(self) -> None:
        self.places: dict[Account, Place] = {}
        self.heap: list[tuple[Place, Account]] = []

    def put_first(self, account: Account) -> None:
        """Give it a place before all real ones, from which it is sorted in when that matters."""
        if account not in self.places or self.places[account][0] != -math.inf:
            self.places[account] = place = (-math.inf, next(_numbers))
            heapq.heappush(self.heap, (place, account))
            if len(self.heap) > 2 * len(self.places):
                self.heap = sorted((place, one) for one, place in self.places.items())


class FairQueue:
    """Orders ready queues by the tree of their accounts, and each DAG's by rank.

    The heaps hold no ready queues, so one that is removed no longer keeps its run in memory.
    """

    def __init__(self) -> None:
        self._ready_queues: dict[Account, dict[Rank, ReadyQueue]] = {}
        self._ranks: dict[Account, list[Rank]] = {}
        # The root's comes first.
        self._branches: dict[Account, _Branch] = {}

    def __bool__(self) -> bool:
        return bool(self._ready_queues)

    def __iter__(self) -> Iterator[ReadyQueue]:
        """Yield the ready queues in no particular order."""
        return (ready_queue for ready_queues in self._ready_queues.values() for ready_queue in ready_queues.values())

    def push(self, ready_queue: ReadyQueue) -> None:
        dag, ready_queue.queue = ready_queue.usage.account, self
        if dag not in self._ready_queues:
            self._ready_queues[dag], self._ranks[dag] = {}, []
            dag.queues.add(self)
            for account in dag.above:
                if account not in self._branches:
                    self._branches[account] = _Branch()
                    account.queues.add(self)
        self._ready_queues[dag][ready_queue.rank] = ready_queue
        heapq.heappush(self._ranks[dag], ready_queue.rank)
        self.reconsider(dag)

    def remove(self, ready_queue: ReadyQueue) -> None:
        account, ready_queue.queue = ready_queue.usage.account, None
        ready_queues = self._ready_queues[account]
        del ready_queues[ready_queue.rank]
        if ready_queues:
            if len(self._ranks[account]) > 2 * len(ready_queues):
                self._ranks[account] = sorted(ready_queues)
            self.reconsider(account)
            return
        del self._ready_queues[account], self._ranks[account]
        account.queues.remove(self)
        for parent in reversed(account.above):
            del self._branches[parent].places[account]
            if self._branches[parent].places:
                self.reconsider(parent)
                return
            del self._branches[parent]
            parent.queues.remove(self)
            account = parent

    def pop(self) -> ReadyQueue:
        self.remove(ready_queue := self.first())
        return ready_queue

    def first(self) -> ReadyQueue:
        return self._best_in(next(iter(self._branches)))

    def first_without_attempts(self, sched_class: SchedulingClass, crowd: int) -> ReadyQueue | None:
        """The best ready queue of a DAG that has no attempts in flight.

        A file is left out if `crowd` of its DAGs wait here, or as many have attempts of that scheduling class.
        """

        def is_crowded(file: Account) -> bool:
            return max(file.busy[sched_class], len(self._branches[file].places)) >= crowd

        if not ((first := self.first()).usage.in_flight or is_crowded(first.usage.file)):
            return first
        files = (account for account in self._branches if account.level is Level.FILE and not is_crowded(account))
        idle = []
        for file in files:
            if (best := self._best_in(file)).usage.in_flight:
                idle += [one for one in map(self._best_in, self._branches[file].places) if not one.usage.in_flight]
            else:
                idle.append(best)
        return min(idle, key=lambda ready_queue: ready_queue.place_among(Level.FILE), default=None)

    def reconsider(self, account: Account) -> None:
        """Sort an account in again. To be called whenever its place may have become an earlier one."""
        for parent in reversed(account.above):
            self._branches[parent].put_first(account)
            account = parent

    def _best_in(self, account: Account) -> ReadyQueue:
        if account.level is Level.DAG:
            ready_queues, ranks = self._ready_queues[account], self._ranks[account]
            while ranks[0] not in ready_queues:
                heapq.heappop(ranks)
            return ready_queues[ranks[0]]
        places, heap = self._branches[account].places, self._branches[account].heap
        if len(places) == 1:
            return self._best_in(next(iter(places)))
        while True:
            place, first = heap[0]
            if places.get(first) != place:
                heapq.heappop(heap)
            elif (current := (best := self._best_in(first)).place_among(first.level)) != place:
                places[first] = current
                heapq.heapreplace(heap, (current, first))
            else:
                return best
