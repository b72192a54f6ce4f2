"""Sending a running attempt's metrics every second. The few that are left when it ends travel with its outcome."""

import threading
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache

from rayflow.model.errors import RayflowError
from rayflow.model.protocol.work import CONTINUES, CurveEnd, Metric
from rayflow.sdk.logs import attempt_log as log
from rayflow.worker.reporting.send_buffer import SendBuffer

BATCH_SIZE = 5000
MOST_CARRIED = 500


class MetricBuffer:
    """Holds one attempt's metrics. Its thread starts with the first, so an attempt that has none pays nothing."""

    def __init__(
        self,
        send: Callable[[list[Metric]], None],
        steps_of: Callable[[int | None], dict[str, int]],
        may_have_waited: bool,
    ) -> None:
        """`steps_of` gives the next steps of an earlier attempt's curves or, for None, of those from before a wait."""
        self._steps_of, self._may_have_waited = cache(steps_of), may_have_waited
        # The attempt whose checkpoint it has loaded, and the next steps as of that.
        self._resumed: tuple[int, dict[str, int]] | None = None
        self._leading: frozenset[str] | None = None
        self._points = SendBuffer(send, BATCH_SIZE)
        self._next_steps: dict[str, int] = {}
        self._lock = threading.Lock()
        self._has_lost_some = False

    def add(self, metric: Metric) -> None:
        first_step = self._first_step(metric.name) if metric.step < 0 and metric.name not in self._next_steps else 0
        with self._lock:
            if metric.step < 0:
                metric.step = self._next_steps.get(metric.name, first_step)
            self._next_steps[metric.name] = metric.step + 1
        try:
            self._points.put((metric.name, metric.step), metric)
        except RayflowError as error:
            self._note_loss(error)

    def _note_loss(self, error: RayflowError) -> None:
        """Log that metrics were lost. The task's work is worth more than its curves, so it goes on."""
        if not self._has_lost_some:
            self._has_lost_some = True
            log.warning("Some metrics are lost. %s", error)

    def _first_step(self, name: str) -> int:
        if self._resumed is None:
            return self._steps_of(None).get(name, 0) if self._may_have_waited else 0
        attempt_id, saved = self._resumed
        step = saved.get(name, 0)
        # In a loop that saves and then logs, the first point after the checkpoint is for work that is not repeated.
        was_logged_after_saving = name not in (self._leading or ()) and self._steps_of(attempt_id).get(name, 0) > step
        return step + 1 if was_logged_after_saving else step

    def end(self) -> CurveEnd:
        """Where the curves have got to, for a checkpoint."""
        with self._lock:
            if self._leading is None:
                self._leading = frozenset(self._next_steps)
            steps = (self._resumed[1] if self._resumed else {}) | self._next_steps
            return CurveEnd(steps, self._leading, self._points.unsent())

    def continue_from(self, attempt_id: int, end: CurveEnd) -> None:
        # Logging a point again would cut off all that the earlier attempt logged after it.
        lost = [one for one in end.unsent if one.step >= self._steps_of(attempt_id).get(one.name, 0)]
        with self._lock:
            self._resumed, self._leading = (attempt_id, end.next_steps), end.leading
            for name in end.next_steps:
                self._next_steps.pop(name, None)
        newer = {(one.name, one.step) for one in self._points.unsent()}
        for metric in (*lost, Metric(CONTINUES, attempt_id, None, datetime.now(UTC))):
            if (key := (metric.name, metric.step)) not in newer:
                self._points.put(key, metric)

    def close(self) -> tuple[Metric, ...]:
        """Return the points for the outcome to carry, once the rest are stored."""
        try:
            self._points.drain_to(MOST_CARRIED)
        except RayflowError as error:
            self._note_loss(error)
        self._points.close()
        return tuple(self._points.unsent()[:MOST_CARRIED])
