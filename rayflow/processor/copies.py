"""The copies of shipped code that parses run in. Threads make and reset them, since that can be slow."""

from collections.abc import Callable, Container
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from rayflow.bundles.snapshots.checkouts import Checkout, Checkouts


class Copies:
    def __init__(self, checkouts: Checkouts, wake: Callable[[], None], threads: int) -> None:
        self._checkouts, self._wake = checkouts, wake
        self._threads = ThreadPoolExecutor(threads, "copy")
        # By snapshot. The making of its copy, or else its reset. No other snapshot may be given that copy meanwhile.
        self._jobs: dict[str, Future[Any]] = {}
        # Those in whose copies code has run since they were last reset.
        self._used: set[str] = set()
        # Those that were asked for since `drop_unwanted`.
        self._wanted: set[str] = set()

    def take(self, snapshot_id: str) -> Path | None:
        """Return a snapshot's copy, or None until it is ready. Raise whatever kept it from being made."""
        self._wanted.add(snapshot_id)
        job = self._jobs.get(snapshot_id)
        if job and not job.done():
            return None
        if job and job.exception():
            del self._jobs[snapshot_id]
        if job and isinstance(made := job.result(), Checkout):
            self._used.add(snapshot_id)
            return made.path
        self._begin(snapshot_id, lambda: self._checkouts.get(snapshot_id, self._jobs))
        return None

    def release_all_but(self, running: Container[str]) -> None:
        for snapshot_id in [one for one in self._used if one not in running]:
            self._used.remove(snapshot_id)
            self._begin(snapshot_id, partial(self._checkouts.reset, snapshot_id))

    def drop_unwanted(self) -> None:
        for snapshot_id in self._jobs.keys() - self._used - self._wanted:
            if self._jobs[snapshot_id].done():
                del self._jobs[snapshot_id]
        self._wanted.clear()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _begin(self, snapshot_id: str, work: Callable[[], object]) -> None:
        # The entry comes first, so that a thread which is already at work cannot give the copy away.
        self._jobs[snapshot_id] = Future()
        self._jobs[snapshot_id] = job = self._threads.submit(work)
        job.add_done_callback(lambda _: self._wake())
