"""The processor's loop, over every bundle and the requests of other components."""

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
from rayflow.bundles.extension_files import extended
from rayflow.bundles.snapshots.checkouts import Checkouts
from rayflow.bundles.snapshots.content_cache import ContentCache
from rayflow.model.access import Reach
from rayflow.model.api.selection import Selection
from rayflow.model.bundles import DAG_FOLDER, DEPLOYED, SUBMITTED, split_key
from rayflow.model.protocol.planning import ProcessorRequest
from rayflow.operations.maintenance.storage_gc import claim_storage
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.operations.teams import no_such_team
from rayflow.processor.bundle_sync import RETRY_SECONDS, BundleSync
from rayflow.processor.parse_queue import SLOW_PARSE_SECONDS
from rayflow.processor.parsing.launcher import Launcher
from rayflow.processor.parsing.parse import Parse
from rayflow.processor.rpc_handler import RpcHandler
from rayflow.processor.sources.bundles import Bundle, LocalFolder, Repository, Upload, scratch_folder
from rayflow.processor.sources.git import GitMirror
from rayflow.settings import Settings
from rayflow.storage.files import Storage
from rayflow.store import teams
from rayflow.store.db.database import OUTAGES, Database, open_database
from rayflow.store.definitions import dag_files, uploads

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 10
# While parses are running, their results are saved together at this pace.
SAVE_SECONDS = 0.1


class Wakeup(Enum):
    SERVE = auto()
    SCANNED = auto()
    STOP = auto()


# A bundle's name says that it may have changed.
Event = Parse | Wakeup | str


class Processor:
    def __init__(self, settings: Settings, database: Database, launcher: Launcher) -> None:
        self._settings = settings
        self._database = database
        self._launcher = launcher
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._secrets_store = SecretsStore(database, settings)
        self._configured = configured_bundles(settings)
        with database.read() as conn:
            known = {team.name for team in teams.all_teams(conn)}
        self._syncs = {name: self._configured_sync(name, known) for name in self._configured}
        copies = scratch_folder(settings) / SUBMITTED
        shutil.rmtree(copies, ignore_errors=True)  # In a container, an earlier processor had the same pid.
        contents = ContentCache(storage := Storage(settings.storage_url), copies / "contents")
        self._rpc = RpcHandler(
            database,
            Checkouts(copies, contents),
            self._start,
            partial(self._events.put, Wakeup.SERVE),
            partial(extended, settings, storage),
        )
        self._serve_at = self._beat_at = self._save_not_before = 0.0
        self._is_database_down = self._has_removed_old_bundles = False

    def stop(self) -> None:
        self._events.put(Wakeup.STOP)

    def run(self) -> None:
        self._database.watch("processor", lambda: self._events.put(Wakeup.SERVE))
        try:
            while True:
                if time.monotonic() >= self._serve_at:
                    self._serve()
                for sync in self._syncs.values():
                    sync.poll_scan()
                    others = (other for other in self._syncs.values() if other is not sync)
                    sync.start_parses(self._start, [parse for other in others for parse in other.running.values()])
                if time.monotonic() >= self._save_at():
                    self._save()
                for event in self._wait():
                    if event is Wakeup.STOP:
                        return
                    self._handle(event)
        finally:
            for sync in self._syncs.values():
                sync.close()
            self._rpc.close()
            shutil.rmtree(scratch_folder(self._settings), ignore_errors=True)

    def _new_sync(self, name: str, source: Bundle, team: str | None) -> BundleSync:
        wake = partial(self._events.put, Wakeup.SCANNED)
        return BundleSync(self._settings, self._database, name, source, team, wake)

    def _configured_sync(self, name: str, known_teams: set[str]) -> BundleSync:
        origin = self._configured[name]
        sync = self._new_sync(name, self._open(name, origin), origin.team)
        if origin.team is not None and origin.team not in known_teams:
            sync.refuse(f"The bundle {name!r} is not read, because of its team_name. {no_such_team(origin.team)}")
        return sync

    def _open(self, name: str, origin: Origin) -> Bundle:
        on_change = partial(self._events.put, name)
        if not origin.is_git:
            return LocalFolder(self._settings, self._database, name, origin, on_change)
        folder = scratch_folder(self._settings) / ".git-bundles" / name
        mirror = GitMirror(origin, folder, self._secrets_store.within(Reach(origin.team)), on_change)
        return Repository(self._settings, self._database, name, origin, mirror)

    def _handle(self, event: Event) -> None:
        if isinstance(event, str):
            self._syncs[event].scan_at = 0
        elif event is Wakeup.SERVE:
            self._serve_at = 0
        elif isinstance(event, Wakeup):
            pass  # The loop polls every bundle's scan.
        elif event in self._rpc.running:
            self._rpc.finish(event)
            self._serve_at = 0
        else:
            for sync in self._syncs.values():
                sync.finish(event)

    def _wait(self) -> list[Event]:
        now, syncs = time.monotonic(), self._syncs.values()
        # A file that is due and has not started is waiting for a slot, which time alone may free.
        parse_at = max(min(sync.queue.next_due() for sync in syncs), now + SLOW_PARSE_SECONDS / 4)
        wake_at = min(*(sync.next_scan for sync in syncs), self._serve_at, self._save_at(), parse_at)
        try:
            first = self._events.get(timeout=max(wake_at - now, 0))
        except Empty:
            return []
        return [first, *(self._events.get() for _ in range(self._events.qsize()))]

    def _start(self, root: Path, file: str, team: str | None, request: ProcessorRequest | None = None) -> Parse:
        secrets_store = self._secrets_store.within(Reach(team, who="this file"))
        parse = Parse(root, file, self._settings, secrets_store, self._database, request)
        parse.start(self._launcher, self._events.put)
        return parse

    def _serve(self) -> None:
        self._serve_at = time.monotonic() + RETRY_SECONDS
        with suppress(*OUTAGES):
            for bundle, file in map(split_key, self._rpc.serve()):
                sync = self._syncs.get(bundle)
                # If a parse that is under way gives too short a forecast, the scheduler asks again.
                if sync and sync.results.revision and file in sync.results.revision.dag_files - sync.running.keys():
                    sync.queue.add_changed([file])
            self._follow_teams()
            self._follow_uploads()
            if not self._rpc.is_full:
                self._serve_at = math.inf

    def _follow_teams(self) -> None:
        """Begin to read the bundles whose team has been created. One that the settings name cannot be deleted."""
        for sync in self._syncs.values():
            if sync.results.is_refused and sync.team is not None:
                with self._database.read() as conn:
                    sync.results.is_refused = teams.get_team(conn, sync.team) is None

    def _follow_uploads(self) -> None:
        with self._database.read() as conn:
            uploaded = {row.name: row for row in uploads.table.page(conn, Selection()).rows}
        for name, row in uploaded.items():
            # What was parsed with one team's secrets does not hold for another.
            if name in self._syncs and name not in self._configured and self._syncs[name].team != row.team:
                self._syncs.pop(name).close()
            if name not in self._syncs:
                self._syncs[name] = self._new_sync(name, Upload(self._settings, self._database, name), row.team)
        for name, sync in list(self._syncs.items()):
            if isinstance(sync.source, Upload) and name not in uploaded:
                self._syncs.pop(name).close()
                self._has_removed_old_bundles = False
            elif isinstance(sync.source, Upload) and sync.source.snapshot_id != uploaded[name].snapshot_id:
                sync.source.snapshot_id, sync.scan_at = uploaded[name].snapshot_id, 0
        if not self._has_removed_old_bundles:
            with self._database.write() as conn:
                for gone in dag_files.bundles_with_files(conn) - {*self._syncs, SUBMITTED, DEPLOYED}:
                    dag_files.keep_only_files(conn, gone, ())
            self._has_removed_old_bundles = True

    def _save_at(self) -> float:
        has_unsaved = any(sync.results.has_unsaved for sync in self._syncs.values())
        return max(self._save_not_before, 0 if has_unsaved else self._beat_at)

    def _save(self) -> None:
        try:
            # Any save is also a heartbeat.
            for sync in [one for one in self._syncs.values() if one.results.has_unsaved] or [self._syncs[DAG_FOLDER]]:
                sync.results.save()
        except OUTAGES as error:
            if not self._is_database_down:
                log.warning("Cannot write to the database, and will keep trying: %s", str(error.orig).strip())
            self._is_database_down, self._save_not_before = True, time.monotonic() + RETRY_SECONDS
        else:
            is_busy = any(sync.running for sync in self._syncs.values())
            self._is_database_down, self._beat_at = False, time.monotonic() + HEARTBEAT_SECONDS
            is_behind = any(sync.results.is_behind for sync in self._syncs.values())
            self._save_not_before = time.monotonic() + (SAVE_SECONDS if is_busy and not is_behind else 0)


def main(settings: Settings) -> None:
    # First, so that the fork server warms up while the database is opened.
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
