"""The processor's loop, over every bundle and the questions that other components ask."""

import logging
import math
import shutil
import signal
import time
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue

from rayflow.bundles.configured import Origin, configured_bundles
from rayflow.bundles.snapshots.checkouts import Checkouts
from rayflow.bundles.snapshots.content_cache import ContentCache
from rayflow.model.api.selection import Selection
from rayflow.model.bundles import DAG_FOLDER, DEPLOYED, SUBMITTED, split_key
from rayflow.model.protocol.planning import Inquiry
from rayflow.operations.maintenance.storage_gc import claim_storage
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.processor.bundle_sync import RETRY_SECONDS, Keeper
from rayflow.processor.parse_queue import PATIENCE_SECONDS
from rayflow.processor.parsing.launcher import Launcher
from rayflow.processor.parsing.parse import Parse
from rayflow.processor.rpc_handler import Desk
from rayflow.processor.sources.bundles import Bundle, Repository, Source, Upload, scratch_folder
from rayflow.processor.sources.git import GitMirror
from rayflow.settings import Settings
from rayflow.storage.files import Storage
from rayflow.store.db.database import OUTAGES, Database, open_database
from rayflow.store.definitions import dag_files, uploads

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 10
# While parses are running, their results are saved together at this pace.
SAVE_SECONDS = 0.1


class Nudge(Enum):
    SERVE = auto()
    LOOKED = auto()
    STOP = auto()


# A bundle's name says that it may have changed.
Event = Parse | Nudge | str


class Processor:
    def __init__(self, settings: Settings, database: Database, launcher: Launcher) -> None:
        self._settings = settings
        self._database = database
        self._launcher = launcher
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._secrets_store = SecretsStore(database, settings)
        self._keepers = {
            name: self._keep(name, self._open(name, origin)) for name, origin in configured_bundles(settings).items()
        }
        copies = scratch_folder(settings) / SUBMITTED
        shutil.rmtree(copies, ignore_errors=True)  # In a container, an earlier processor had the same pid.
        contents = ContentCache(Storage(settings.storage_url), copies / "contents")
        self._desk = Desk(database, Checkouts(copies, contents), self._start, partial(self._events.put, Nudge.SERVE))
        self._serve_at = self._beat_at = self._save_not_before = 0.0
        self._is_cut_off = self._has_tidied = False

    def stop(self) -> None:
        self._events.put(Nudge.STOP)

    def run(self) -> None:
        self._database.watch("processor", lambda: self._events.put(Nudge.SERVE))
        try:
            while True:
                if time.monotonic() >= self._serve_at:
                    self._serve()
                for keeper in self._keepers.values():
                    keeper.tend()
                    others = (other for other in self._keepers.values() if other is not keeper)
                    keeper.start_parses(self._start, [parse for other in others for parse in other.running.values()])
                if time.monotonic() >= self._save_at():
                    self._save()
                for event in self._wait():
                    if event is Nudge.STOP:
                        return
                    self._handle(event)
        finally:
            for keeper in self._keepers.values():
                keeper.close()
            self._desk.close()
            shutil.rmtree(scratch_folder(self._settings), ignore_errors=True)

    def _keep(self, name: str, source: Bundle) -> Keeper:
        return Keeper(self._settings, self._database, name, source, partial(self._events.put, Nudge.LOOKED))

    def _open(self, name: str, origin: Origin) -> Bundle:
        on_change = partial(self._events.put, name)
        if not origin.is_git:
            return Source(self._settings, on_change, name, origin)
        mirror = GitMirror(
            origin, scratch_folder(self._settings) / ".git-bundles" / name, self._secrets_store, on_change
        )
        return Repository(self._settings, name, origin, mirror)

    def _handle(self, event: Event) -> None:
        if isinstance(event, str):
            self._keepers[event].look_at = 0
        elif event is Nudge.SERVE:
            self._serve_at = 0
        elif isinstance(event, Nudge):
            pass  # The loop tends every bundle.
        elif event in self._desk.running:
            self._desk.finish(event)
            self._serve_at = 0
        else:
            for keeper in self._keepers.values():
                keeper.finish(event)

    def _wait(self) -> list[Event]:
        now, keepers = time.monotonic(), self._keepers.values()
        # A file that is due and has not started is waiting for a turn, which time alone may free.
        parse_at = max(min(keeper.backlog.next_due() for keeper in keepers), now + PATIENCE_SECONDS / 4)
        wake_at = min(*(keeper.next_look for keeper in keepers), self._serve_at, self._save_at(), parse_at)
        try:
            first = self._events.get(timeout=max(wake_at - now, 0))
        except Empty:
            return []
        return [first, *(self._events.get() for _ in range(self._events.qsize()))]

    def _start(self, root: Path, file: str, inquiry: Inquiry | None = None) -> Parse:
        parse = Parse(root, file, self._settings, self._secrets_store, self._database, inquiry)
        parse.start(self._launcher, self._events.put)
        return parse

    def _serve(self) -> None:
        self._serve_at = time.monotonic() + RETRY_SECONDS
        with suppress(*OUTAGES):
            for bundle, file in map(split_key, self._desk.serve()):
                keeper = self._keepers.get(bundle)
                # If a parse that is under way gives too short a forecast, the scheduler asks again.
                if (
                    keeper
                    and keeper.ledger.revision
                    and file in keeper.ledger.revision.dag_files - keeper.running.keys()
                ):
                    keeper.backlog.add_changed([file])
            self._follow_uploads()
            if not self._desk.is_full:
                self._serve_at = math.inf

    def _follow_uploads(self) -> None:
        with self._database.read() as conn:
            uploaded = {row.name: row.snapshot_id for row in uploads.table.page(conn, Selection()).rows}
        for name in uploaded.keys() - self._keepers.keys():
            self._keepers[name] = self._keep(name, Upload(self._settings, name))
        for name, keeper in list(self._keepers.items()):
            if isinstance(keeper.source, Upload) and name not in uploaded:
                self._keepers.pop(name).close()
                self._has_tidied = False
            elif isinstance(keeper.source, Upload) and keeper.source.snapshot_id != uploaded[name]:
                keeper.source.snapshot_id, keeper.look_at = uploaded[name], 0
        if not self._has_tidied:
            with self._database.write() as conn:
                for gone in dag_files.bundles_with_files(conn) - {*self._keepers, SUBMITTED, DEPLOYED}:
                    dag_files.keep_only_files(conn, gone, ())
            self._has_tidied = True

    def _save_at(self) -> float:
        has_news = any(keeper.ledger.has_news for keeper in self._keepers.values())
        return max(self._save_not_before, 0 if has_news else self._beat_at)

    def _save(self) -> None:
        try:
            # Any save is also a heartbeat.
            for keeper in [one for one in self._keepers.values() if one.ledger.has_news] or [self._keepers[DAG_FOLDER]]:
                keeper.ledger.save()
        except OUTAGES as error:
            if not self._is_cut_off:
                log.warning("Cannot write to the database, and will keep trying: %s", str(error.orig).strip())
            self._is_cut_off, self._save_not_before = True, time.monotonic() + RETRY_SECONDS
        else:
            is_busy = any(keeper.running for keeper in self._keepers.values())
            self._is_cut_off, self._beat_at = False, time.monotonic() + HEARTBEAT_SECONDS
            is_behind = any(keeper.ledger.is_behind for keeper in self._keepers.values())
            self._save_not_before = time.monotonic() + (SAVE_SECONDS if is_busy and not is_behind else 0)


def main(settings: Settings) -> None:
    # First, so that the forker warms up while the database is opened.
    launcher = Launcher()
    try:
        claim_storage(database := open_database(settings), settings)
        processor = Processor(settings, database, launcher)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: processor.stop())
        log.info("Reading DAGs from %s", settings.bundle_folders["dags"])
        processor.run()
    finally:
        launcher.close()
