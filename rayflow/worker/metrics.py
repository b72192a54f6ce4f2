"""Sending a running attempt's metrics every second. What is left when it ends travels with its outcome."""

import itertools
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache

from rayflow.model.errors import RayflowError
from rayflow.model.work import CONTINUES, CurveEnd, Metric

SEND_SECONDS = 1
LARGEST_BATCH = 20_000


class MetricBuffer:
    """One attempt's. Its thread starts with the first metric, so an attempt that has none pays nothing."""

    def __init__(
        self,
        send: Callable[[list[Metric]], None],
        steps_of: Callable[[int | None], dict[str, int]],
        may_have_waited: bool,
    ) -> None:
        """`steps_of` gives the next steps of an earlier attempt's curves or, for None, of those from before a wait."""
        self._send, self._steps_of, self._may_have_waited = send, cache(steps_of), may_have_waited
        # The attempt whose checkpoint it has loaded, and the next steps as of that.
        self._resumed: tuple[int, dict[str, int]] | None = None
        self._leading: frozenset[str] | None = None
        self._unsent: dict[tuple[str, int], Metric] = {}
        self._next_steps: dict[str, int] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_sending, name="metrics", daemon=True).start()

    def add(self, metric: Metric) -> None:
        first_step = self._first_step(metric.name) if metric.step < 0 and metric.name not in self._next_steps else 0
        with self._lock:
            if metric.step < 0:
                metric.step = self._next_steps.get(metric.name, first_step)
            self._next_steps[metric.name] = metric.step + 1
            self._unsent[metric.name, metric.step] = metric

    def _first_step(self, name: str) -> int:
        if self._resumed is None:
            return self._steps_of(None).get(name, 0) if self._may_have_waited else 0
        attempt_id, saved = self._resumed
        step = saved.get(name, 0)
        # In a loop that saves and then logs, the first point after the checkpoint is for work that is not repeated.
        return step + (name not in (self._leading or ()) and self._steps_of(attempt_id).get(name, 0) > step)

    def end(self) -> CurveEnd:
        """For a checkpoint."""
        with self._lock:
            if self._leading is None:
                self._leading = frozenset(self._next_steps)
            steps = (self._resumed[1] if self._resumed else {}) | self._next_steps
            return CurveEnd(steps, self._leading, list(self._unsent.values()))

    def continue_from(self, attempt_id: int, end: CurveEnd) -> None:
        # Logging a point again would cut off all that the earlier attempt logged after it.
        lost = [one for one in end.unsent if one.step >= self._steps_of(attempt_id).get(one.name, 0)]
        with self._lock:
            self._resumed, self._leading = (attempt_id, end.next_steps), end.leading
            for name in end.next_steps:
                self._next_steps.pop(name, None)
            for metric in (*lost, Metric(CONTINUES, attempt_id, None, datetime.now(UTC))):
                self._unsent.setdefault((metric.name, metric.step), metric)

    def close(self) -> tuple[Metric, ...]:
        with self._lock:
            self._closed.set()
            return tuple(self._unsent.values())

    def _keep_sending(self) -> None:
        with suppress(RayflowError):  # The attempt is over, or the server has been away for long.
            while True:
                self._closed.wait(0 if len(self._unsent) > LARGEST_BATCH else SEND_SECONDS)
                with self._lock:
                    if self._closed.is_set():
                        return
                    batch = list(itertools.islice(self._unsent.items(), LARGEST_BATCH))
                if batch:
                    self._send([metric for _, metric in batch])
                with self._lock:
                    for key, metric in batch:
                        if self._unsent[key] is metric:
                            del self._unsent[key]
