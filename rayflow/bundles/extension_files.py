"""The files that extend Airflow: plugins, `airflow_local_settings.py`, and the classes that settings name.

Those of the installation hold for every DAG, as they do in Airflow, so they are added to the snapshots of other code.
"""

import re
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rayflow.bundles.discovery import find_dag_files
from rayflow.bundles.listing.credentials import is_credentials
from rayflow.bundles.listing.folders import list_folders
from rayflow.bundles.snapshots.manifests import (
    Snapshot,
    entry_of,
    folders_of,
    pin_snapshot,
    read_content,
    read_manifest,
    with_options,
    write_contents,
    write_manifest,
)
from rayflow.model.bundles import LOCAL_SETTINGS_FILE, OPTIONS_FILE, BundleOptions
from rayflow.model.dag_spec import LOCAL_SETTINGS
from rayflow.settings import Core, Settings
from rayflow.storage.files import Storage

_CLASS = re.compile(rb"^\s*class\s+(\w+)\s*\(([^)]*)\)", re.MULTILINE)


def plugin_files(folder: Path, core: Core) -> tuple[str, ...]:
    """Return the files of a plugins folder that define a plugin, by their paths in a snapshot.

    The others are only imported by code that wants them.
    """
    if not folder.is_dir():
        return ()
    names = find_dag_files(folder, replace(core, dag_discovery_safe_mode=False)).files
    sources = {name: (folder / name).read_bytes() for name in names}
    found = {name for name, source in sources.items() if b"AirflowPlugin" in source}
    # A plugin may derive from a class of another file.
    while True:
        classes = {match[1] for name in found for match in _CLASS.finditer(sources[name])}
        if not (heirs := {name for name in sources.keys() - found if classes & _bases_in(sources[name])}):
            return tuple(f"plugins/{name}" for name in sorted(found))
        found |= heirs


def _bases_in(source: bytes) -> set[bytes]:
    return {word for match in _CLASS.finditer(source) for word in re.findall(rb"\w+", match[2])}


def local_settings_file(folders: dict[str, Path]) -> Path | None:
    places = (folders[name] / f"{LOCAL_SETTINGS}.py" for name in ("config", "plugins", "dags"))
    return next(filter(Path.is_file, places), None)


def _installed_files(settings: Settings) -> dict[str, Path]:
    """Return the installation's code that other snapshots need, with the data files that it names."""
    folders = settings.bundle_folders
    local_settings = local_settings_file(folders)
    if not (local_settings or settings.class_paths or plugin_files(folders["plugins"], settings.core)):
        return {}
    wanted = {name: folders[name] for name in ("plugins", "config", "include")}
    files = {}
    # A backend's module may lie in the DAG folder. It goes where it is importable, and is not read for DAGs.
    for package in {path.partition(".")[0] for path in settings.class_paths}:
        wanted[f"config/{package}"] = folders["dags"] / package
        if (module := folders["dags"] / f"{package}.py").is_file():
            files[f"config/{module.name}"] = module
    files |= {name: Path(path) for name, (path, _) in list_folders(settings, wanted).files.items()}
    if local_settings:
        files[LOCAL_SETTINGS_FILE] = local_settings
    code = {name: path for name, path in files.items() if name.endswith(".py")}
    text = b"".join(path.read_bytes() for name, path in code.items() if not name.startswith("include/"))
    if b"include" not in text and not any(path.startswith("include.") for path in settings.class_paths):
        code = {name: path for name, path in code.items() if not name.startswith("include/")}
    # Whoever may read a run's code sees these, so no file goes along that the code does not name.
    named = (
        name for name in files.keys() - code.keys() if not name.endswith(".py") and files[name].name.encode() in text
    )
    return code | {name: files[name] for name in named if not is_credentials(name, files[name])}


def installed_extensions(settings: Settings) -> dict[str, bytes]:
    """Return the contents of the installation's plugins, policies and backends, by their names in a snapshot."""
    return {name: path.read_bytes() for name, path in _installed_files(settings).items()}


def with_files(storage: Storage, snapshot: Snapshot, extensions: dict[str, bytes]) -> Snapshot:
    """Store a snapshot that also has these files. Its own stay as they are, but for `airflow_local_settings.py`."""
    if not extensions:
        return snapshot
    taken = {*snapshot.files, *folders_of(snapshot.files)} - {LOCAL_SETTINGS_FILE}
    free = (name for name in extensions if name not in taken and snapshot.files.keys().isdisjoint(folders_of([name])))
    added = {name: entry_of(extensions[name]) for name in free}
    contents = {entry.digest: extensions[name] for name, entry in added.items()}
    pin_snapshot(storage, files := dict(sorted((snapshot.files | added).items())))
    write_contents(storage, contents, contents.__getitem__)
    return Snapshot(write_manifest(storage, files), files)


def extended(settings: Settings, storage: Storage, snapshot_id: str) -> str:
    """Return the snapshot that has this one's files, its options and the installation's extensions."""
    if not (extensions := installed_extensions(settings)):
        return snapshot_id
    snapshot = with_files(storage, Snapshot(snapshot_id, read_manifest(storage, snapshot_id)), extensions)
    options = BundleOptions()
    if entry := snapshot.files.get(OPTIONS_FILE):
        options = msgspec.json.decode(read_content(storage, entry.digest), type=BundleOptions)
    plugins = {*options.plugins, *plugin_files(settings.bundle_folders["plugins"], settings.core)}
    return with_options(storage, snapshot, replace(options, plugins=tuple(sorted(plugins & snapshot.files.keys())))).id
