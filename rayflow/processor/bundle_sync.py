"""Keeping the stored DAGs of one bundle in step with it: scan it, parse what a change affects, and save."""

import logging
import math
import random
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from rayflow.processor.parse_queue import ParseQueue
from rayflow.processor.parse_results import ParseResults
from rayflow.processor.parsing.parse import Parse
from rayflow.processor.sources.bundles import Bundle, Revision
from rayflow.settings import Settings
from rayflow.store.db.database import Database

log = logging.getLogger(__name__)

RETRY_SECONDS = 1
# Network file systems report no changes, so a folder is also scanned this often.
SCAN_SECONDS = 5
# Files that seem to depend on their code alone are parsed in turn, about this many in each min_file_process_interval.
SELF_CONTAINED_PER_INTERVAL = 100


class BundleSync:
    """Scans one bundle, queues and starts the parses of its files, and collects their results."""

    def __init__(
        self,
        settings: Settings,
        database: Database,
        name: str,
        source: Bundle,
        team: str | None,
        wake: Callable[[], None],
    ) -> None:
        self._settings, self._name, self.source = settings, name, source
        self.team = team
        self.results = ParseResults(
            database, name, paused_at_creation=settings.core.dags_are_paused_at_creation, team=team
        )
        self.queue = ParseQueue(settings.dag_processor.parsing_processes or settings.dag_processor.parsing_workers)
        self.running: dict[str, Parse] = {}
        # Taking a snapshot and copying it can take minutes, which no other bundle or file is to wait for.
        self._thread, self._wake = ThreadPoolExecutor(1, "snapshot"), wake
        self._scanning: Future[Revision | None] | None = None
        self.scan_at = 0.0

    def refuse(self, reason: str) -> None:
        """Make the bundle's DAGs stale and read none of its files. It must not have been scanned yet."""
        log.warning("%s", reason)
        self.results.read_error, self.results.is_refused = reason, True

    @property
    def next_scan(self) -> float:
        return math.inf if self._scanning or self.results.is_refused else self.scan_at

    def poll_scan(self) -> None:
        """Take in the scan that has ended, and begin another if it is due."""
        if self._scanning and self._scanning.done():
            scanned, self._scanning = self._scanning, None
            self._take_in(scanned)
        if time.monotonic() >= self.next_scan:
            self.scan_at, self._scanning = math.inf, self._thread.submit(self.source.scan)
            self._scanning.add_done_callback(lambda _: self._wake())

    def _take_in(self, scanned: Future[Revision | None]) -> None:
        try:
            revision, read_error, pause = scanned.result(), self.source.read_error, SCAN_SECONDS
        except Exception as error:  # Each kind of storage has errors of its own.
            revision, read_error, pause = None, f"Cannot take a snapshot: {error}", RETRY_SECONDS
        if read_error and read_error != self.results.read_error:
            log.warning("The bundle %s: %s", self._name, read_error)
        self.scan_at, self.results.read_error = min(self.scan_at, time.monotonic() + pause), read_error
        if revision is None:
            return
        previous = self.results.revision
        if revision == previous:
            return
        change = revision.change_from(previous)
        outdated = self.results.advance(revision, change)
        gone = previous.dag_files - revision.dag_files if previous else frozenset()
        for file, parse in list(self.running.items()):
            parse.missed.append(change)
            if file in outdated or file in gone or parse.reads.affected_by(change):
                self.running.pop(file).release()
                outdated.add(file)
        for file in gone:
            self.queue.discard(file)
        # Files that were themselves edited go last, which puts them first in line.
        self.queue.add_changed(outdated - gone - change.paths)
        self.queue.add_changed(revision.dag_files & change.paths)
        self._thread.submit(self.source.keep_only, [revision.root, *(parse.root for parse in self.running.values())])

    def start_parses(self, start: Callable[[Path, str, str | None], Parse], elsewhere: Collection[Parse]) -> None:
        """Start the parses that are due and have room. Those of other bundles, `elsewhere`, count against the same
        limit.
        """
        revision = self.results.revision
        while revision and (file := self.queue.take([*elsewhere, *self.running.values()], time.monotonic())):
            self.running[file] = start(revision.root, file, self.team)

    def close(self) -> None:
        for parse in self.running.values():
            parse.release()
        self._thread.shutdown()
        self.source.close()

    def finish(self, parse: Parse) -> None:
        if self.running.get(parse.file) is not parse:
            return
        self.running.pop(parse.file).release()
        if any(map(parse.reads.affected_by, parse.missed)):
            self.queue.add_changed([parse.file])
        elif parse.result is None:
            self.queue.add_routine(parse.file, time.monotonic() + RETRY_SECONDS)
        elif self.results.is_saving_in_parts(parse.file):
            # To begin again at each routine parse could keep its last DAGs from ever being saved.
            self.queue.add_routine(parse.file, time.monotonic() + self._interval_after(parse))
        else:
            self.results.add(parse.file, parse.result, parse.reads)
            self.queue.add_routine(parse.file, time.monotonic() + self._interval_after(parse))

    def _interval_after(self, parse: Parse) -> float:
        interval = self._settings.dag_processor.min_file_process_interval
        if (
            parse.reads.store
            or parse.reads.outside
            or (parse.result and (parse.result.error or parse.result.forecasts))
            or not self.results.revision
        ):
            return interval
        rounds = max(1, len(self.results.revision.dag_files) / SELF_CONTAINED_PER_INTERVAL)
        # At random, so that files that were first parsed together do not all come back together.
        return interval * random.uniform(1, 2 * rounds - 1)
