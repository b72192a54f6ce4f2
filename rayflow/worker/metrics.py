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

    def __init__(self, send: Callable[[list[Metric]], None], steps_before: Callable[[], dict[str, int]]) -> None:
        """`steps_before` gives the next steps of the curves that its try had when it last began to wait."""
        self._send = send
        self._steps_before = cache(steps_before)
        self._unsent: dict[tuple[str, int], Metric] = {}
        self._next_steps: dict[str, int] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_sending, name="metrics", daemon=True).start()

    def add(self, metric: Metric) -> None:
        is_first = metric.step < 0 and metric.name not in self._next_steps
        first_step = self._steps_before().get(metric.name, 0) if is_first else 0
        with self._lock:
            if metric.step < 0:
                metric.step = self._next_steps.get(metric.name, first_step)
            self._next_steps[metric.name] = metric.step + 1
            self._unsent[metric.name, metric.step] = metric

    def end(self) -> CurveEnd:
        with self._lock:
            return CurveEnd(dict(self._next_steps), list(self._unsent.values()))

    def continue_from(self, attempt_id: int, end: CurveEnd) -> None:
        with self._lock:
            self._next_steps |= end.next_steps
            for metric in (*end.unsent, Metric(CONTINUES, attempt_id, None, datetime.now(UTC))):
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
