"""Which queued runs start. Each backfill has a line of its own, and each DAG one for all its other runs."""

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
    limit: int = 0
    is_limit_known: bool = False
    is_backwards: bool = False
    running: set[int] = field(default_factory=set)
    due: set[int] = field(default_factory=set)
    not_due: set[int] = field(default_factory=set)
    # A heap, which may hold runs that have left `due`.
    order: list[tuple[float, int]] = field(default_factory=list)


def run_queue_of(row: RunRow | RunHead) -> RunQueueKey:
    return row.backfill_id or row.dag_id


class RunQueues:
    def __init__(self) -> None:
        self._lines: dict[RunQueueKey, RunQueue] = defaultdict(RunQueue)
        self._not_due: dict[int, RunHead] = {}
        self._timers: list[tuple[datetime, int]] = []
        self._changed: dict[RunQueueKey, None] = {}

    def knows(self, key: RunQueueKey) -> bool:
        return key in self._lines and self._lines[key].is_limit_known

    def set_limit(self, key: RunQueueKey, limit: int, *, is_backwards: bool = False) -> None:
        line = self._lines[key]
        line.limit, line.is_limit_known, line.is_backwards = limit, True, is_backwards
        self._changed[key] = None

    def has_turn(self, row: RunRow | RunHead) -> bool:
        """Whether a queued run may start now. Its DAG may have been paused since it was given its turn."""
        line = self._lines[run_queue_of(row)]
        return row.state is RunState.QUEUED and row.id in line.running and len(line.running) <= line.limit

    def active(self, key: RunQueueKey) -> int:
        return len(self._lines[key].running) + len(self._lines[key].due)

    def is_waiting_with(self, run_id: int, other: RunRow) -> bool:
        """Whether a run lacks nothing but a turn in the other's line."""
        line = self._lines[run_queue_of(other)]
        return run_id in line.due and line.limit > 0

    def track(self, row: RunHead, now: datetime) -> None:
        """Note a run's current state."""
        self.forget(row)
        line = self._lines[run_queue_of(row)]
        if row.state is RunState.RUNNING:
            line.running.add(row.id)
        elif row.state is RunState.QUEUED and row.run_after > now:
            self._not_due[row.id] = row
            line.not_due.add(row.id)
            heapq.heappush(self._timers, (row.run_after, row.id))
        elif row.state is RunState.QUEUED:
            line.due.add(row.id)
            date = (row.logical_date or row.run_after).timestamp()
            heapq.heappush(line.order, (-date if line.is_backwards else date, row.id))

    def forget(self, row: RunRow | RunHead) -> None:
        line = self._lines[run_queue_of(row)]
        line.running.discard(row.id)
        line.due.discard(row.id)
        line.not_due.discard(row.id)
        self._not_due.pop(row.id, None)
        self._changed[run_queue_of(row)] = None

    def next_wake(self, now: datetime) -> datetime | None:
        return now if self._changed else self._timers[0][0] if self._timers else None

    def take_startable(self, now: datetime) -> Iterator[int]:
        while self._timers and self._timers[0][0] <= now:
            if row := self._not_due.get(heapq.heappop(self._timers)[1]):
                self.track(row, now)
        changed, self._changed = self._changed, {}
        for key in changed:
            line = self._lines[key]
            while line.order and len(line.running) < line.limit:
                if (run_id := heapq.heappop(line.order)[1]) in line.due:
                    line.due.remove(run_id)
                    line.running.add(run_id)
                    yield run_id
            if not line.due:
                line.order.clear()
                # A backfill's limit is read again when one of its runs is heard of.
                if not (line.running or line.not_due) and (isinstance(key, int) or not line.limit):
                    del self._lines[key]
