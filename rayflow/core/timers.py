"""When to look at a run, or at one of its task instances, again."""

import heapq
import itertools
from collections.abc import Container, Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from rayflow.model.rows import InstanceRow

FEW_TIMERS = 1000


class Timer(NamedTuple):
    due_at: datetime
    run_id: int
    # None for the run's own time limit or deadline.
    instance: InstanceRow | None = None


class Timers:
    """Hands out timers as they fall due. None is ever cancelled: whoever takes one checks that it still holds."""

    def __init__(self) -> None:
        self._heap: list[tuple[datetime, int, Timer]] = []
        self._order = itertools.count()
        self._most = FEW_TIMERS

    @property
    def next_moment(self) -> datetime | None:
        return self._heap[0][0] if self._heap else None

    def add(self, timers: Iterable[Timer]) -> None:
        for timer in timers:
            heapq.heappush(self._heap, (timer.due_at, next(self._order), timer))

    def take_due(self, now: datetime) -> Iterator[Timer]:
        while self._heap and self._heap[0][0] <= now:
            yield heapq.heappop(self._heap)[2]

    def keep_only(self, live_runs: Container[int]) -> None:
        """Drop the timers of other runs, now and then. A week's time limit would otherwise keep a week's instances."""
        if len(self._heap) > self._most:
            self._heap = [entry for entry in self._heap if entry[2].run_id in live_runs]
            heapq.heapify(self._heap)
            self._most = 2 * len(self._heap) + FEW_TIMERS
