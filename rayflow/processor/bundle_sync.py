"""Keeping the stored DAGs of one bundle in step with it: look, parse what a change affects, and save."""

import logging
import math
import random
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from rayflow.processor.parse_queue import Backlog
from rayflow.processor.parse_results import Ledger
from rayflow.processor.parsing.parse import Parse
from rayflow.processor.sources.bundles import Bundle, Revision
from rayflow.settings import Settings
from rayflow.store.db.database import Database

log = logging.getLogger(__name__)

RETRY_SECONDS = 1
# Network file systems report no changes, so a folder is also looked at this often.
LOOK_SECONDS = 5
# Files that seem to depend on their code alone take turns, about this many in each min_file_process_interval.
SELF_CONTAINED_PER_INTERVAL = 100


class Keeper:
    def __init__(
        self, settings: Settings, database: Database, name: str, source: Bundle, wake: Callable[[], None]
    ) -> None:
        self._settings, self._name, self.source = settings, name, source
        self.ledger = Ledger(database, name, paused_at_creation=settings.core.dags_are_paused_at_creation)
        self.backlog = Backlog(settings.dag_processor.parsing_processes or settings.dag_processor.parsing_workers)
        self.running: dict[str, Parse] = {}
        # Taking a snapshot and copying it can take minutes, which no other bundle or file is to wait for.
        self._thread, self._wake = ThreadPoolExecutor(1, "snapshot"), wake
        self._looking: Future[Revision | None] | None = None
        self.look_at = 0.0

    @property
    def next_look(self) -> float:
        return math.inf if self._looking else self.look_at

    def tend(self) -> None:
        """Take in the look that has ended, and begin another if it is due."""
        if self._looking and self._looking.done():
            looked, self._looking = self._looking, None
            self._take_in(looked)
        if time.monotonic() >= self.next_look:
            self.look_at, self._looking = math.inf, self._thread.submit(self.source.look)
            self._looking.add_done_callback(lambda _: self._wake())

    def _take_in(self, looked: Future[Revision | None]) -> None:
        try:
            revision, trouble, pause = looked.result(), self.source.trouble, LOOK_SECONDS
        except Exception as error:  # Each kind of storage has errors of its own.
            revision, trouble, pause = None, f"Cannot take a snapshot: {error}", RETRY_SECONDS
        if trouble and trouble != self.ledger.trouble:
            log.warning("The bundle %s: %s", self._name, trouble)
        self.look_at, self.ledger.trouble = min(self.look_at, time.monotonic() + pause), trouble
        if revision is None:
            return
        previous = self.ledger.revision
        if revision == previous:
            return
        change = revision.change_from(previous)
        outdated = self.ledger.advance(revision, change)
        gone = previous.dag_files - revision.dag_files if previous else frozenset()
        for file, parse in list(self.running.items()):
            parse.missed.append(change)
            if file in outdated or file in gone or parse.reads.affected_by(change):
                self.running.pop(file).release()
                outdated.add(file)
        for file in gone:
            self.backlog.discard(file)
        # Files that were themselves edited go last, which puts them first in line.
        self.backlog.add_changed(outdated - gone - change.paths)
        self.backlog.add_changed(revision.dag_files & change.paths)
        self._thread.submit(self.source.keep_only, [revision.root, *(parse.root for parse in self.running.values())])

    def start_parses(self, start: Callable[[Path, str], Parse], elsewhere: Collection[Parse]) -> None:
        """The parses of other bundles count against the same limit."""
        revision = self.ledger.revision
        while revision and (file := self.backlog.take([*elsewhere, *self.running.values()], time.monotonic())):
            self.running[file] = start(revision.root, file)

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
            self.backlog.add_changed([parse.file])
        elif parse.result is None:
            self.backlog.add_routine(parse.file, time.monotonic() + RETRY_SECONDS)
        elif self.ledger.is_saving_in_parts(parse.file):
            # To begin again at each routine parse could keep its last DAGs from ever being saved.
            self.backlog.add_routine(parse.file, time.monotonic() + self._rest_after(parse))
        else:
            self.ledger.add(parse.file, parse.result, parse.reads)
            self.backlog.add_routine(parse.file, time.monotonic() + self._rest_after(parse))

    def _rest_after(self, parse: Parse) -> float:
        interval = self._settings.dag_processor.min_file_process_interval
        if (
            parse.reads.store
            or parse.reads.outside
            or (parse.result and (parse.result.error or parse.result.forecasts))
            or not self.ledger.revision
        ):
            return interval
        turns = max(1, len(self.ledger.revision.dag_files) / SELF_CONTAINED_PER_INTERVAL)
        # At random, so that files that were first parsed together do not all come back together.
        return interval * random.uniform(1, 2 * turns - 1)
