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
class Line:
    """The runs that count against one `max_active_runs`."""

    running: set[int] = field(default_factory=set)
    due: set[int] = field(default_factory=set)
    # A heap, which may hold runs that have left `due`.
    order: list[tuple[int, float, int]] = field(default_factory=list)


@dataclass(eq=False)
class RunQueue:
    """A DAG's or a backfill's runs."""

    limit: int = 0
    is_limit_known: bool = False
    is_backwards: bool = False
    # Teams that submit DAGs of one name each have a line, or one could keep another from its share.
    is_by_team: bool = False
    lines: dict[str | None, Line] = field(default_factory=lambda: defaultdict(Line))
    not_due: set[int] = field(default_factory=set)

    def line_of(self, row: RunRow | RunHead) -> Line:
        return self.lines[row.team if self.is_by_team else None]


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

    def set_limit(self, key: RunQueueKey, limit: int, *, is_backwards: bool = False, is_by_team: bool = False) -> None:
        queue = self._queues[key]
        queue.is_by_team = is_by_team
        queue.limit, queue.is_limit_known, queue.is_backwards = limit, True, is_backwards
        self._changed[key] = None

    def may_start(self, row: RunRow | RunHead) -> bool:
        """Whether a queued run may start now. Its DAG may have been paused since it was given its slot."""
        queue = self._queues[run_queue_of(row)]
        running = queue.line_of(row).running
        return row.state is RunState.QUEUED and row.id in running and len(running) <= queue.limit

    def active(self, key: RunQueueKey) -> int:
        return sum(len(line.running) + len(line.due) for line in self._queues[key].lines.values())

    def is_waiting_with(self, run_id: int, other: RunRow) -> bool:
        """Whether a run lacks nothing but a slot in the other's queue."""
        queue = self._queues[run_queue_of(other)]
        return run_id in queue.line_of(other).due and queue.limit > 0

    def track(self, row: RunHead, now: datetime) -> None:
        """Note a run's current state."""
        self.forget(row)
        queue = self._queues[run_queue_of(row)]
        if row.state is RunState.RUNNING:
            queue.line_of(row).running.add(row.id)
        elif row.state is RunState.QUEUED and row.run_after > now:
            self._not_due[row.id] = row
            queue.not_due.add(row.id)
            heapq.heappush(self._timers, (row.run_after, row.id))
        elif row.state is RunState.QUEUED:
            (line := queue.line_of(row)).due.add(row.id)
            date = (row.logical_date or row.run_after).timestamp()
            heapq.heappush(line.order, (-row.priority, -date if queue.is_backwards else date, row.id))

    def forget(self, row: RunRow | RunHead) -> None:
        queue = self._queues[run_queue_of(row)]
        for line in queue.lines.values():
            line.running.discard(row.id)
            line.due.discard(row.id)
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
            for team, line in list(queue.lines.items()):
                while line.order and len(line.running) < queue.limit:
                    if (run_id := heapq.heappop(line.order)[-1]) in line.due:
                        line.due.remove(run_id)
                        line.running.add(run_id)
                        yield run_id
                if not line.due:
                    line.order.clear()
                    if not line.running:
                        del queue.lines[team]
            # A backfill's limit is read again when one of its runs is heard of.
            if not (queue.lines or queue.not_due) and (isinstance(key, int) or not queue.limit):
                del self._queues[key]
