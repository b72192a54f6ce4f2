"""Waking the requests that wait for runs to finish."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rayflow.store.coordination import outbox
from rayflow.store.db.database import OUTAGES, Database
from rayflow.store.runs import dag_runs

MOST_REPORTS_A_SECOND = 200


class RunWaiter:
    """Wakes the requests that wait for runs to finish. One query for each notification serves them all."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: dict[asyncio.Event, tuple[int, asyncio.AbstractEventLoop]] = {}
        self._lock = threading.Lock()
        self._is_watching = False

    @contextmanager
    def watch(self, run: int) -> Iterator[asyncio.Event]:
        """Give an event that is set when a run may have finished. Read its state after entering, to miss nothing."""
        event = asyncio.Event()
        with self._lock:
            self._waiting[event] = (run, asyncio.get_running_loop())
            if not self._is_watching:
                self._is_watching = True
                self._database.watch(outbox.RUNS_CHANNEL, self._wake)
        try:
            yield event
        finally:
            with self._lock:
                del self._waiting[event]

    def shortest_interval(self) -> float:
        """Return the least time between two reports of one request, so that all together make a bounded number."""
        return len(self._waiting) / MOST_REPORTS_A_SECOND

    def _wake(self) -> None:
        with self._lock:
            waiting = dict(self._waiting)
        if not waiting:
            return
        # In an outage, every request looks for itself.
        runs = {run for run, _ in waiting.values()}
        with suppress(*OUTAGES), self._database.read() as conn:
            runs = set(dag_runs.finished_among(conn, runs))
        for event, (run, loop) in waiting.items():
            if run in runs and not loop.is_closed():
                loop.call_soon_threadsafe(event.set)
