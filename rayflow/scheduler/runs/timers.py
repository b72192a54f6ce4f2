"""When to look at a run, or at one of its task instances, again."""

import heapq
import itertools
from collections.abc import Container, Iterable, Iterator
from datetime import datetime

from rayflow.model.rows import InstanceRow

FEW_TIMERS = 1000

Timer = tuple[datetime, int, InstanceRow | None]


class Timers:
    def __init__(self) -> None:
        self._heap: list[tuple[datetime, int, int, InstanceRow | None]] = []
        self._order = itertools.count()
        self._most = FEW_TIMERS

    @property
    def next_moment(self) -> datetime | None:
        return self._heap[0][0] if self._heap else None

    def add(self, timers: Iterable[Timer]) -> None:
        for moment, run_id, instance in timers:
            heapq.heappush(self._heap, (moment, next(self._order), run_id, instance))

    def take_due(self, now: datetime) -> Iterator[Timer]:
        while self._heap and self._heap[0][0] <= now:
            moment, _, run_id, instance = heapq.heappop(self._heap)
            yield moment, run_id, instance

    def keep_only(self, live_runs: Container[int]) -> None:
        """Now and then. A time limit of a week would otherwise keep a week's task instances in memory."""
        if len(self._heap) > self._most:
            self._heap = [timer for timer in self._heap if timer[2] in live_runs]
            heapq.heapify(self._heap)
            self._most = 2 * len(self._heap) + FEW_TIMERS
