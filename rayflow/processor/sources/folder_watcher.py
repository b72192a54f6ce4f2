"""Noticing that the DAG folder may have changed."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

import watchfiles

from rayflow.bundles.listing.folders import Listing, is_junk

log = logging.getLogger(__name__)
logging.getLogger("watchfiles").setLevel(logging.WARNING)

QUIET_MS = 50
LONGEST_BURST_MS = 300
RETRY_SECONDS = 1


@dataclass(frozen=True)
class _Places:
    folders: frozenset[str]
    points: frozenset[str]

    def matters(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return path in self.points or path in self.folders or (folder in self.folders and not is_junk(name))


class FolderWatcher:
    """Watches each folder by itself, not whole trees, so that links are followed and environments cost nothing."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._places: _Places | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="watch-folders", daemon=True)

    def follow(self, listing: Listing) -> None:
        is_first = self._places is None
        self._places = _Places(frozenset(map(str, listing.folders)), frozenset(map(str, listing.points)))
        if is_first:
            self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        warned = False
        while self._places and not self._stopped.is_set():
            try:
                self._watch(self._places)
            except (OSError, RuntimeError) as error:
                if not warned and not isinstance(error, FileNotFoundError):
                    log.warning("Cannot watch the DAG folder, so it is checked every second: %s", error)
                    warned = True
                self._on_change()
                self._stopped.wait(RETRY_SECONDS)

    def _watch(self, places: _Places) -> None:
        """Report changes until the watches have to be set up again."""
        batches = watchfiles.watch(
            *places.folders | {point.rpartition("/")[0] or "/" for point in places.points},
            watch_filter=None,
            recursive=False,
            step=QUIET_MS,
            debounce=LONGEST_BURST_MS,
            rust_timeout=LONGEST_BURST_MS,
            yield_on_timeout=True,
            stop_event=self._stopped,
            ignore_permission_denied=True,
        )
        for number, batch in enumerate(batches):
            paths = {path for _, path in batch}
            # The first scan covers what happened before the watches were in place.
            if number == 0 or any(map(places.matters, paths)):
                self._on_change()
            # A folder that was replaced has the same path and needs a new watch.
            if self._places != places or paths & places.folders:
                return
