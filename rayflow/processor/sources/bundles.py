"""A bundle as a series of snapshots, each on local disk to be parsed from."""

import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rayflow.bundles.configured import Origin, folders_of
from rayflow.bundles.discovery import Discovery, find_dag_files
from rayflow.bundles.listing.folders import list_folders
from rayflow.bundles.snapshots.checkouts import materialize
from rayflow.bundles.snapshots.manifests import Snapshot, SnapshotWriter, read_manifest
from rayflow.model.bundles import DAG_FOLDER, OPTIONS_FILE, BundleOptions
from rayflow.processor.parsing.parse import Change
from rayflow.processor.sources.folder_watcher import FolderWatcher
from rayflow.processor.sources.git import GitMirror
from rayflow.settings import Settings
from rayflow.storage.files import Storage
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
    _discovered: tuple[str, Discovery] | None = None

    def __init__(self, settings: Settings, name: str) -> None:
        self._settings = settings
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

    def _revision(self, snapshot: Snapshot, left_out: dict[str, str], commit: str | None = None) -> Revision:
        root, core = self.root_of(snapshot.id), self._settings.core
        if not self._discovered or self._discovered[0] != snapshot.id:
            if OPTIONS_FILE in snapshot.files:
                options = msgspec.json.decode((root / OPTIONS_FILE).read_bytes(), type=BundleOptions)
                core = replace(core, airflow_version=options.airflow_version)
            self._discovered = snapshot.id, find_dag_files(root / "dags", core)
        found = self._discovered[1]
        problems = left_out | {f"dags/{file}": problem for file, problem in found.problems.items()}
        return Revision(snapshot, root, frozenset(f"dags/{file}" for file in found.files), problems, commit)


class LocalFolder(Bundle):
    """A folder on this machine."""

    def __init__(
        self, settings: Settings, on_change: Callable[[], None], name: str = DAG_FOLDER, origin: Origin | None = None
    ) -> None:
        super().__init__(settings, name)
        self._origin = origin or Origin()
        self._writer = SnapshotWriter(self._storage, BundleOptions(self._origin.airflow_version))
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
    def __init__(self, settings: Settings, name: str, origin: Origin, mirror: GitMirror) -> None:
        super().__init__(settings, name)
        self._writer = SnapshotWriter(self._storage, BundleOptions(origin.airflow_version))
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
        return self._revision(Snapshot(self.snapshot_id, read_manifest(self._storage, self.snapshot_id)), {})
