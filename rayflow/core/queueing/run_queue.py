"""Which queued runs start. Each backfill has a queue of its own, and each DAG one for all its other runs."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime

from rayflow.model.rows import RunHead, RunRow
from rayflow.model.states import RunState

# A DAG's id or a backfill's.
RunQueueKey = str | int


@dataclass(eq=False)
class RunQueue:
    """The runs that count against one `max_active_runs`."""

    limit: int = 0
    is_limit_known: bool = False
    is_backwards: bool = False
    running: set[int] = field(default_factory=set)
    due: set[int] = field(default_factory=set)
    not_due: set[int] = field(default_factory=set)
    # A heap, which may hold runs that have left `due`.
    order: list[tuple[int, float, int]] = field(default_factory=list)


def run_queue_of(row: RunRow | RunHead) -> RunQueueKey:
    return row.backfill_id or row.dag_id


class RunQueues:
    """Gives queued runs a slot to start in, by priority and then oldest first, as their `max_active_runs` allows."""

    def __init__(self) -> None:
        self._queues: dict[RunQueueKey, RunQueue] = defaultdict(RunQueue)
        self._not_due: dict[int, RunHead] = {}
        self._timers: list[tuple[datetime, int]] = []
        self._changed: dict[RunQueueKey, None] = {}

    def knows(self, key: RunQueueKey) -> bool:
        return key in self._queues and self._queues[key].is_limit_known

    def set_limit(self, key: RunQueueKey, limit: int, *, is_backwards: bool = False) -> None:
        queue = self._queues[key]
        queue.limit, queue.is_limit_known, queue.is_backwards = limit, True, is_backwards
        self._changed[key] = None

    def may_start(self, row: RunRow | RunHead) -> bool:
        """Whether a queued run may start now. Its DAG may have been paused since it was given its slot."""
        queue = self._queues[run_queue_of(row)]
        return row.state is RunState.QUEUED and row.id in queue.running and len(queue.running) <= queue.limit

    def active(self, key: RunQueueKey) -> int:
        return len(self._queues[key].running) + len(self._queues[key].due)

    def is_waiting_with(self, run_id: int, other: RunRow) -> bool:
        """Whether a run lacks nothing but a slot in the other's queue."""
        queue = self._queues[run_queue_of(other)]
        return run_id in queue.due and queue.limit > 0

    def track(self, row: RunHead, now: datetime) -> None:
        """Note a run's current state."""
        self.forget(row)
        queue = self._queues[run_queue_of(row)]
        if row.state is RunState.RUNNING:
            queue.running.add(row.id)
        elif row.state is RunState.QUEUED and row.run_after > now:
            self._not_due[row.id] = row
            queue.not_due.add(row.id)
            heapq.heappush(self._timers, (row.run_after, row.id))
        elif row.state is RunState.QUEUED:
            queue.due.add(row.id)
            date = (row.logical_date or row.run_after).timestamp()
            heapq.heappush(queue.order, (-row.priority, -date if queue.is_backwards else date, row.id))

    def forget(self, row: RunRow | RunHead) -> None:
        queue = self._queues[run_queue_of(row)]
        queue.running.discard(row.id)
        queue.due.discard(row.id)
        queue.not_due.discard(row.id)
        self._not_due.pop(row.id, None)
        self._changed[run_queue_of(row)] = None

    def next_wake(self, now: datetime) -> datetime | None:
        if self._changed:
            return now
        return self._timers[0][0] if self._timers else None

    def take_startable(self, now: datetime) -> Iterator[int]:
        while self._timers and self._timers[0][0] <= now:
            if row := self._not_due.get(heapq.heappop(self._timers)[1]):
                self.track(row, now)
        changed, self._changed = self._changed, {}
        for key in changed:
            queue = self._queues[key]
            while queue.order and len(queue.running) < queue.limit:
                if (run_id := heapq.heappop(queue.order)[-1]) in queue.due:
                    queue.due.remove(run_id)
                    queue.running.add(run_id)
                    yield run_id
            if not queue.due:
                queue.order.clear()
                # A backfill's limit is read again when one of its runs is heard of.
                if not (queue.running or queue.not_due) and (isinstance(key, int) or not queue.limit):
                    del self._queues[key]
