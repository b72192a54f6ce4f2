"""A DAG folder as it lies in its author's project, and not in a snapshot."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from rayflow.bundles.airflow_evidence import options_for
from rayflow.bundles.discovery import Discovery, find_dag_files
from rayflow.bundles.extension_files import plugin_files
from rayflow.bundles.loading.code_scope import FOLDERS, CodeScope
from rayflow.model.bundles import BundleOptions
from rayflow.model.errors import NotFoundError
from rayflow.sdk.definitions import definition_context
from rayflow.sdk.runtime import current_runtime, use_runtime
from rayflow.sdk.secrets.in_memory import InMemoryRuntime
from rayflow.settings import settings


def dag_folder_of(path: Path, known: Iterable[Path] = ()) -> Path:
    """Return the DAG folder that a path is or lies in: the configured one, a known one, or the nearest named dags."""
    path = Path(os.path.normpath(path.absolute()))
    if not path.exists():
        raise NotFoundError(f"{path} does not exist")
    nearest = path if path.is_dir() else path.parent
    named = (one for one in (nearest, *nearest.parents) if one.name == "dags")
    return next(filter(path.is_relative_to, (settings().bundle_folders["dags"], *known, *named)), nearest)


class FolderScope(CodeScope):
    """The code of a DAG folder. Without a `reading`, its files are searched for one when a DAG first needs it."""

    def __init__(self, folder: Path, reading: BundleOptions | None = None) -> None:
        super().__init__(folder.parent, (folder.name, *FOLDERS[1:]))
        self.folder, self._reading = folder, reading

    def reading(self) -> BundleOptions:
        self._reading = self._reading or options_for(self.folder, settings().core)
        return self._reading

    def plugin_files(self) -> tuple[str, ...]:
        return self._plugin_files

    @cached_property
    def _plugin_files(self) -> tuple[str, ...]:
        return plugin_files(self.root / "plugins", settings().core)

    def discover(self, path: Path, safe_mode: bool | None = None) -> Discovery:
        """Return the DAG files at a path in the folder."""
        folder, path, core = self.folder, Path(os.path.normpath(path.absolute())), settings().core
        if not path.is_dir():
            return Discovery([str(path.relative_to(folder))])
        core = core if safe_mode is None else replace(core, dag_discovery_safe_mode=safe_mode)
        found = find_dag_files(folder, core, self.reading().airflow_version)
        files = [file for file in found.files if (folder / file).is_relative_to(path)]
        problems = {file: why for file, why in found.problems.items() if (folder / file).is_relative_to(path)}
        return Discovery(files, problems)


def adopt_process(script: Path | None) -> None:
    """Make `airflow` and the DAG folder's modules importable for the process's life, as importing Airflow does."""
    scope = FolderScope(dag_folder_of(script) if script else settings().bundle_folders["dags"])
    scope.activate()
    with scope.importing(scope.folder) as loading:
        definition_context.ambient = loading
    if current_runtime() is None:
        use_runtime(InMemoryRuntime())
