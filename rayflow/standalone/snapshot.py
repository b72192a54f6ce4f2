"""The snapshot that `rayflow run` makes of a DAG file's project or, with none, of its folder."""

from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from rayflow.bundles import projects, uploads
from rayflow.bundles.extension_files import extended, plugin_files
from rayflow.bundles.listing.folders import list_folders
from rayflow.bundles.listing.limits import limits_of
from rayflow.bundles.loading.code_scope import FOLDERS
from rayflow.bundles.loading.local_folders import dag_folder_of
from rayflow.bundles.project_index import ProjectIndex
from rayflow.bundles.projects import LocalFile, ProjectChoice
from rayflow.bundles.snapshots.checkouts import materialize
from rayflow.bundles.snapshots.manifests import SnapshotWriter
from rayflow.client.imports import OwnModules
from rayflow.model.bundles import OPTIONS_FILE, PROJECT, BundleOptions
from rayflow.model.errors import InvalidError
from rayflow.operations.dags.airflow_releases import local_reading
from rayflow.settings import Settings
from rayflow.storage.files import Storage


class ShippedFile(NamedTuple):
    snapshot_id: str
    # A copy of the snapshot, and the file's path in it.
    root: Path
    file: str


def ship_file(own: Settings, throwaway: Settings, file: Path, choice: ProjectChoice) -> ShippedFile:
    """Take the snapshot that a file is run from.

    The throwaway installation's DAG folder is the user's own if the file is in that, and otherwise the file's.
    """
    storage, folder = Storage(throwaway.storage_url), throwaway.bundle_folders["dags"]
    is_dag_folder = folder == own.bundle_folders["dags"]
    # A native file may lie among any amount of data, which is not worth searching.
    reading = local_reading(own, dag_folder_of(file)) if b"airflow" in file.read_bytes() else BundleOptions()
    if root := projects.find_project(file.parent, choice):
        snapshot_id, name = _ship_project(
            own, storage, root.resolve(), file, folder.resolve() if is_dag_folder else None, reading
        )
    else:
        listing, name = list_folders(own, throwaway.bundle_folders), f"dags/{file.relative_to(folder)}"
        plugins = plugin_files(throwaway.bundle_folders["plugins"], own.core)
        options = replace(reading, working_folder="" if is_dag_folder else "dags", plugins=plugins)
        snapshot = SnapshotWriter(storage, options).write(listing)
        if name not in snapshot.files:
            raise InvalidError("\n".join([f"{name} cannot be shipped to workers.", *listing.left_out.values()]))
        snapshot_id = snapshot.id
    around = replace(own, core=replace(own.core, dags_folder=str(folder_with_extensions(own, file))))
    snapshot_id = extended(around, storage, snapshot_id)
    return ShippedFile(snapshot_id, materialize(storage, snapshot_id, throwaway.home / "parsing"), name)


def folder_with_extensions(own: Settings, file: Path) -> Path:
    """Return the DAG folder whose plugins and policies a file gets: the one that it is in, or the installation's."""
    folder = dag_folder_of(file) if file.is_file() else None
    return folder if folder and folder.name == "dags" else own.bundle_folders["dags"]


def _ship_project(
    settings: Settings, storage: Storage, root: Path, file: Path, dag_folder: Path | None, reading: BundleOptions
) -> tuple[str, str]:
    file = file.parent.resolve() / file.name
    if not file.is_relative_to(root):
        raise InvalidError(f"{file} is not in the project {root}")
    files = projects.list_project(settings, root, limits_of(settings), ProjectIndex())
    # Whatever the ignore files say, since it was named.
    files[name := projects.snapshot_name(file, root)] = LocalFile.of(file)
    known = projects.own_import_folders(root)
    if dag_folder and dag_folder != root and dag_folder.is_relative_to(root):
        # They come last on the server too, where a file that is named like a package does not hide it.
        late = [dag_folder, *(dag_folder.parent / name for name in FOLDERS[1:])]
        first = projects.import_folders(root, root, [folder for folder in known if folder not in late])
    else:
        late, first = [], projects.import_folders(root, file.parent, known)
    modules = OwnModules(root, [*first, file.parent], ProjectIndex())
    modules.files_reached([file.stem], surely=False)
    first = [folder for folder in modules.import_folders([*known, file.parent]) if folder in first]
    first_names, late_names = (tuple(projects.snapshot_name(one, root) for one in some) for some in (first, late))
    options = replace(reading, working_folder=PROJECT, import_paths=first_names, late_import_paths=late_names)
    files[OPTIONS_FILE] = LocalFile.of(msgspec.json.encode(options))
    return uploads.store(storage, files), name
