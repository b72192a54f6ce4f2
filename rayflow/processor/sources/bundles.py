"""A bundle as a series of snapshots, each on local disk to be parsed from."""

import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rayflow.bundles.airflow_evidence import Evidence, evidence_in
from rayflow.bundles.configured import Origin, folders_of
from rayflow.bundles.discovery import Discovery, find_dag_files
from rayflow.bundles.extension_files import installed_extensions, plugin_files, with_files
from rayflow.bundles.listing.folders import list_folders
from rayflow.bundles.snapshots.checkouts import materialize
from rayflow.bundles.snapshots.manifests import (
    Snapshot,
    SnapshotWriter,
    manifest_name,
    read_content,
    read_manifest,
    with_options,
)
from rayflow.model.bundles import DAG_FOLDER, OPTIONS_FILE, AirflowVersion, BundleOptions, Reading
from rayflow.operations.dags.airflow_releases import decide
from rayflow.processor.parsing.parse import Change
from rayflow.processor.sources.folder_watcher import FolderWatcher
from rayflow.processor.sources.git import GitMirror
from rayflow.settings import Settings
from rayflow.storage.files import Storage
from rayflow.store.db.database import OUTAGES, Database
from rayflow.worker.folders import own_folder


@dataclass(frozen=True)
class Revision:
    snapshot: Snapshot
    root: Path
    dag_files: frozenset[str]
    # What is wrong with files that are not parsed.
    problems: dict[str, str]
    # One that changes none of the files makes no new revision.
    commit: str | None = field(default=None, compare=False)

    def change_from(self, earlier: "Revision | None") -> Change:
        old, new = earlier.snapshot.files if earlier else {}, self.snapshot.files
        return Change(frozenset(name for name, _ in old.items() ^ new.items()), frozenset(old.keys() ^ new.keys()))


def scratch_folder(settings: Settings) -> Path:
    """Return this processor's own folder for copies, which it can remove without asking anyone."""
    return own_folder(settings.home.resolve() / "parsing")


class Bundle:
    # Why it is not as new as it should be.
    read_error: str | None = None
    # The bundle's own setting.
    _airflow_version: AirflowVersion | None = None
    # What was last worked out, each after what it was worked out from.
    _evidence: tuple[str, Evidence] | None = None
    _extended: tuple[tuple[str, dict[str, bytes]], Snapshot] | None = None
    _discovered: tuple[tuple[str, Reading, BundleOptions], Snapshot, Discovery] | None = None

    def __init__(self, settings: Settings, database: Database, name: str) -> None:
        self._settings, self._database, self._name = settings, database, name
        self._storage = Storage(settings.storage_url)
        self._cache = scratch_folder(settings) / name

    def root_of(self, snapshot_id: str) -> Path:
        return materialize(self._storage, snapshot_id, self._cache)

    def keep_only(self, roots: Iterable[Path]) -> None:
        for root in set(self._cache.glob("[!.]*")).difference(roots):
            shutil.rmtree(root, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self._cache, ignore_errors=True)

    def scan(self) -> Revision | None:
        """Take a snapshot and find its DAG files. Return None until there is any code."""
        raise NotImplementedError

    def _evidence_in(self, files: Snapshot) -> Evidence:
        if not self._evidence or self._evidence[0] != files.id:
            self._evidence = files.id, evidence_in(self.root_of(files.id) / "dags", self._settings.core)
        return self._evidence[1]

    def _with_extensions(self, files: Snapshot) -> Snapshot:
        contents = installed_extensions(self._settings)
        is_known = self._extended and self._extended[0] == (files.id, contents)
        if not (self._extended and is_known and self._storage.exists(manifest_name(self._extended[1].id))):
            self._extended = (files.id, contents), with_files(self._storage, files, contents)
        return self._extended[1]

    def _revision(self, files: Snapshot, left_out: dict[str, str], commit: str | None = None) -> Revision:
        """The reading goes into the snapshot, so that a run's tasks all get the one that it was made with."""
        core = self._settings.core
        if self._name != DAG_FOLDER:
            files = self._with_extensions(files)
        setting = self._airflow_version or core.airflow_version
        try:
            reading, options = decide(self._database, self._name, setting, partial(self._evidence_in, files))
        except OUTAGES:
            if not self._discovered:
                raise
            _, reading, options = self._discovered[0]
        is_known = self._discovered and self._discovered[0] == (files.id, reading, options)
        # `db clean` removes a snapshot that no file has been parsed from.
        if not (self._discovered and is_known and self._storage.exists(manifest_name(self._discovered[1].id))):
            plugins = plugin_files(self.root_of(files.id) / "plugins", core)
            snapshot = with_options(self._storage, files, replace(options, plugins=plugins))
            # An upgrade must not change which files are ignored.
            version = None if reading.source == "upgrade" else reading.version
            found = find_dag_files(self.root_of(snapshot.id) / "dags", core, version)
            self._discovered = (files.id, reading, options), snapshot, found
        _, snapshot, found = self._discovered
        root = self.root_of(snapshot.id)
        problems = left_out | {f"dags/{file}": problem for file, problem in found.problems.items()}
        return Revision(snapshot, root, frozenset(f"dags/{file}" for file in found.files), problems, commit)


class LocalFolder(Bundle):
    """A folder on this machine."""

    def __init__(
        self, settings: Settings, database: Database, name: str, origin: Origin, on_change: Callable[[], None]
    ) -> None:
        super().__init__(settings, database, name)
        self._origin, self._airflow_version = origin, origin.airflow_version
        self._writer = SnapshotWriter(self._storage)
        self._watcher = FolderWatcher(on_change)

    def scan(self) -> Revision:
        listing = list_folders(self._settings, folders := folders_of(self._origin, self._settings))
        self._watcher.follow(listing)
        self.read_error = (
            f"There is no folder {folders['dags']}" if self._origin.path and not folders["dags"].exists() else None
        )
        return self._revision(self._writer.write(listing), listing.left_out)

    def close(self) -> None:
        self._watcher.close()
        super().close()


class Repository(Bundle):
    def __init__(self, settings: Settings, database: Database, name: str, origin: Origin, mirror: GitMirror) -> None:
        super().__init__(settings, database, name)
        self._airflow_version = origin.airflow_version
        self._writer = SnapshotWriter(self._storage)
        self._mirror = mirror

    def scan(self) -> Revision | None:
        self.read_error, latest = self._mirror.read_error, self._mirror.latest()
        if latest is None:
            return None
        commit, folders = latest
        listing = list_folders(self._settings, folders)
        return self._revision(self._writer.write(listing), listing.left_out, commit)

    def close(self) -> None:
        self._mirror.close()
        super().close()


class Upload(Bundle):
    snapshot_id = ""

    def scan(self) -> Revision:
        snapshot_id, options = self.snapshot_id, BundleOptions()
        files = read_manifest(self._storage, snapshot_id)
        if entry := files.get(OPTIONS_FILE):
            options = msgspec.json.decode(read_content(self._storage, entry.digest), type=BundleOptions)
        self._airflow_version = options.airflow_version
        return self._revision(Snapshot(snapshot_id, files), {})
