"""The files that go with a DAG: its project or, with none, the modules, templates and data that it names."""

import linecache
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from rayflow.bundles import projects
from rayflow.bundles.listing.limits import check_sizes
from rayflow.bundles.project_index import ProjectIndex, read_index, write_index
from rayflow.bundles.projects import LocalFile, ProjectChoice, snapshot_name
from rayflow.bundles.snapshots.manifests import folders_of
from rayflow.client.imports import OwnModules
from rayflow.client.relocation import Relocation
from rayflow.model.bundles import MODULES, OPTIONS_FILE, PROJECT, BundleOptions, SnapshotLimits
from rayflow.model.errors import InvalidError, NotFoundError
from rayflow.sdk import code_analysis
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.definitions.templating import strings_in
from rayflow.settings import settings

# A project of fewer files is read as quickly as its index would be.
FEWEST_INDEXED = 50
LARGEST_EDIT = 256 * 1024
# Keeps the working folder from being left out for having no files.
PLACEHOLDER = f"{PROJECT}/.rayflow-empty"


class Shipment:
    """Collects the files that are shipped with a DAG."""

    def __init__(self, dag: DAG, choice: ProjectChoice) -> None:
        self._dag, self._script = dag, _script_of(dag)
        self._spelled = projects.find_project(self._script.parent, choice)
        self.root = self._spelled and self._spelled.resolve()
        self.index = read_index(settings(), self.root) if self.root else ProjectIndex()
        self.files: dict[str, LocalFile] = {}
        self._shipped_before = {entry.digest for _, entry in self.index.files.values() if entry}
        script = self._script.parent.resolve() / self._script.name
        self._known_folders = projects.own_import_folders(self.root) if self.root else []
        folders = projects.import_folders(self.root, script.parent, self._known_folders) if self.root else []
        self.modules = OwnModules(self.root, folders, self.index)
        # Where the script is in the snapshot, or would be.
        self.script = f"{PROJECT}/{script.name}"
        if self.root and script.is_relative_to(self.root):
            self.script = snapshot_name(script, self.root)

    def add_project(self, limits: SnapshotLimits) -> None:
        if self.root:
            self.files |= projects.list_project(settings(), self.root, limits, self.index)

    def add_included(self, paths: Iterable[str | Path], limits: SnapshotLimits) -> None:
        """Add each path beside the script, and also in its own place if it is in the project."""
        beside = self.script.rpartition("/")[0]
        for path in (Path(one).expanduser().resolve() for one in paths):
            if not path.exists():
                raise NotFoundError(f"There is no file or folder {path} to include")
            is_inside = self.root and path.is_relative_to(self.root)
            if self.root and is_inside:
                self._add(projects.files_at(snapshot_name(path, self.root), path), limits)
            found = projects.files_at(f"{beside}/{path.name}", path)
            hidden = [name for name in found if name in self.files and self.files[name].source != str(found[name])]
            if hidden and not is_inside:
                raise InvalidError(f"Including {path} would hide {self.files[hidden[0]].source!s}. Rename one of them.")
            if not hidden:
                self._add(found, limits)

    def add_templates(self, limits: SnapshotLimits) -> None:
        beside = self.script.rpartition("/")[0]
        for text, place in _templates(self._dag):
            if not self._has(place.resolve()):
                self._add({f"{beside}/{Path(text)}": place}, limits)

    def add_modules(self, needed: set[str], mentioned: set[str], limits: SnapshotLimits) -> None:
        """Add the author's modules from outside the project. What is `needed` is imported for sure."""
        for file in self.modules.files_reached(needed, surely=True):
            if self.root and self.modules.is_in_project(file) and not self._has(file):
                # A line for the file itself would not take it out of a folder that is ignored.
                ignored = next(filter(self._absence(), (*reversed(file.parents), file)))
                raise InvalidError(
                    f"The DAG imports {file}, which the project's ignore files leave out. "
                    f"To ship it, put this line in .rayflowignore: !/{ignored.relative_to(self.root)}"
                )
        folder = MODULES if self.root else PROJECT
        self._add({f"{folder}/{name}": file for name, file in self.modules.outside(needed | mentioned).items()}, limits)

    def add_options(self) -> None:
        folders = self.modules.import_folders(self._known_folders)
        names = [snapshot_name(one, self.root) for one in folders if self.root]
        import_paths = names or [PROJECT]
        if any(name.startswith(f"{MODULES}/") for name in self.files):
            import_paths.append(MODULES)
        options = BundleOptions(None, PROJECT, tuple(import_paths))
        self.files[OPTIONS_FILE] = LocalFile.of(msgspec.json.encode(options))
        if not any(name.startswith(f"{PROJECT}/") for name in self.files):
            self.files[PLACEHOLDER] = LocalFile.of(b"")

    def relocation(self) -> Relocation | None:
        if self._spelled is None:
            return None
        cells = [name for name in list(linecache.cache) if not os.path.lexists(name)]
        scripts = [str(self._script), getattr(sys.modules["__main__"], "__file__", ""), *cells]
        variables = [value for name, value in os.environ.items() if name not in ("PWD", "OLDPWD")]
        given = [*sys.argv, *variables, *(line for name in scripts for line in linecache.getlines(name))]
        return Relocation(self._spelled, self._absence(), "\n".join(given))

    def likely_new(self) -> set[str]:
        """Return the digests that are worth sending before the server has said which it lacks."""
        new = [file for file in self.files.values() if file.entry.digest not in self._shipped_before]
        is_small_edit = self._shipped_before and sum(file.size for file in new) <= LARGEST_EDIT
        return {file.entry.digest for file in new if is_small_edit or isinstance(file.source, bytes)}

    def remember(self, snapshot_id: str) -> None:
        if self.root and len(self.files) >= FEWEST_INDEXED:
            self.index.snapshot_id = snapshot_id
            write_index(settings(), self.root, self.index)

    def _absence(self) -> Callable[[Path], bool]:
        """Tells of a path in the project whether nothing of it is among the files so far."""
        present, root = self.files.keys() | folders_of(self.files), self.root
        return lambda path: bool(root and path.is_relative_to(root) and snapshot_name(path, root) not in present)

    def _has(self, file: Path) -> bool:
        return bool(self.root and file.is_relative_to(self.root) and snapshot_name(file, self.root) in self.files)

    def _add(self, found: Mapping[str, Path], limits: SnapshotLimits) -> None:
        check_sizes("What is shipped", {str(file): file.stat().st_size for file in found.values()}, limits)
        self.files |= {name: LocalFile.of(file) for name, file in found.items()}


def _script_of(dag: DAG) -> Path:
    """Return the file that defines it or, failing that, the one that is running. A notebook is taken to be in its
    folder.
    """
    for file in (dag._defined_at[0], getattr(sys.modules["__main__"], "__file__", None)):
        is_authors = file and code_analysis.is_own_file(file) and not file.startswith(f"{sys.prefix}/bin/")
        if file and is_authors and Path(file).is_file() and not Path(file).parent.name.startswith("ipykernel_"):
            return Path(file).absolute()
    return Path.cwd() / "notebook"


def _templates(dag: DAG) -> Iterator[tuple[str, Path]]:
    for task in dag.tasks:
        if not task.template_ext:
            continue
        for text in strings_in(task._templated_values()):
            if text.endswith(tuple(task.template_ext)) and not Path(text).is_absolute() and ".." not in text:
                places = (Path(folder, text) for folder in (dag.folder, *dag.template_searchpath))
                if len(text) < 250 and (place := next(filter(Path.is_file, places), None)):
                    yield text, place
