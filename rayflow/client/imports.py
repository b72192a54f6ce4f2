"""What shipped code imports: the author's own modules, which go along, and packages, which the server must have."""

import ast
import dis
import os
import sys
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType
from typing import Any

from rayflow.bundles.project_index import ProjectIndex
from rayflow.bundles.projects import SRC, files_at
from rayflow.bundles.snapshots.manifests import digest_of
from rayflow.sdk import code_analysis

# The server has these, or supplies them.
GIVEN = {"rayflow", "airflow", "__main__", "", *sys.stdlib_module_names}


def top_of(name: str | None) -> str:
    return (name or "").partition(".")[0]


def spec_of(top: str) -> ModuleSpec | None:
    with suppress(ImportError, ValueError):
        return find_spec(top)
    return None


class OwnModules:
    """Finds the author's modules, and what they import in turn, without importing any."""

    def __init__(self, root: Path | None, folders: Iterable[Path], index: ProjectIndex) -> None:
        """`folders` are where the project at `root` has its modules. Any more that are come upon are added."""
        self._root, self.folders = root, list(folders)
        self._known_imports, self._index = index.imports, index
        index.imports = {}
        self._places: dict[str, list[Path]] = {}
        self._imports: dict[str, tuple[list[str], list[str]]] = {}

    def places(self, top: str) -> list[Path]:
        """Return the file or the folders of a module of the author's. Nothing for an installed one."""
        if top not in self._places:
            self._places[top] = [] if top in GIVEN else self._find(top)
        return self._places[top]

    def import_folders(self, known: Container[Path]) -> list[Path]:
        """Return the project's import folders, once the DAG's imports have been followed.

        Once the DAG's imports have been followed. If they name `src`, that is a package and no such folder.
        """
        is_package = SRC in self._places
        return [one for one in self.folders if one in known or not (is_package and one.name == SRC)]

    def is_in_project(self, path: Path) -> bool:
        return any(path.is_relative_to(folder) for folder in self.folders)

    def packages(self, modules: Iterable[str]) -> set[str]:
        """Return the installed packages that importing these surely imports."""
        tops = {top_of(name) for name in self._reach(modules, surely=True)}
        return {top for top in tops - GIVEN if not self.places(top)}

    def files_reached(self, modules: Iterable[str], *, surely: bool) -> list[Path]:
        return [file for file in self._reach(modules, surely=surely).values() if file]

    def outside(self, modules: Iterable[str]) -> dict[str, Path]:
        """Return the files of those that are not in the project, by their paths as modules. A package goes whole."""
        files: dict[str, Path] = {}
        pending, seen = set(modules), set[str]()
        while tops := {top_of(name) for name in self._reach(pending, surely=False)} - seen:
            seen |= tops
            for top in sorted(tops):
                files = self._files_outside(top) | files
            pending = {name.removesuffix(".py").replace("/", ".") for name in files if name.endswith(".py")}
        return files

    def _files_outside(self, top: str) -> dict[str, Path]:
        files: dict[str, Path] = {}
        for place in self.places(top):
            if not (self.is_in_project(place) and place.name.partition(".")[0] == top):
                files = files_at(top if place.is_dir() else place.name, place) | files
        return files

    def _find(self, top: str) -> list[Path]:
        here, spec = PathFinder.find_spec(top, list(map(str, self.folders))), spec_of(top)
        # A folder with no `__init__.py`, such as the one that `wandb` writes to, hides no installed package.
        located = [one for one in (here, spec) if one and one.has_location]
        found = located[:1] or [one for one in (here, spec) if one]
        places = [place for one in found for place in _places_of(one) if code_analysis.is_own_file(f"{place}/")]
        for place in places:
            # Some editable installs name each package's folder, and put none on the path.
            is_ours = self._root and place.parent.is_relative_to(self._root) and place.name.partition(".")[0] == top
            if is_ours and place.parent not in self.folders:
                self.folders.append(place.parent)
        return list(dict.fromkeys(places))

    def _reach(self, modules: Iterable[str], *, surely: bool) -> dict[str, Path | None]:
        """Return these and all that they import, each with its file if it is the author's. Some names may be no
        modules.
        """
        pending, reached = set(modules), dict[str, Path | None]()
        while pending:
            name = pending.pop()
            file = reached[name] = self._file_of(name)
            found = [name.rpartition(".")[0]]
            if file:
                sure, possible = self._imports_of(name, file)
                found += sure if surely else possible
            pending.update(one for one in found if one and one not in reached)
        return reached

    def _file_of(self, module: str) -> Path | None:
        top, *parts = module.split(".")
        for place in self.places(top):
            path = place.joinpath(*parts)
            if parts and not place.is_dir():
                continue
            for file in (path / "__init__.py", path.with_suffix(".py")):
                if os.path.isfile(file):  # noqa: PTH113 - Unlike Path's, it takes a name that is too long.
                    return file
        return None

    def _imports_of(self, module: str, file: Path) -> tuple[list[str], list[str]]:
        if module not in self._imports:
            source, package = file.read_bytes(), module if file.name == "__init__.py" else module.rpartition(".")[0]
            key = digest_of(f"{module} {file.name} ".encode() + source)
            found = self._known_imports.get(key) or _imports_in(source, package)
            self._imports[module] = self._index.imports[key] = found
        return self._imports[module]


def _places_of(spec: ModuleSpec) -> list[Path]:
    places = list(spec.submodule_search_locations or ())
    if not places and spec.has_location and spec.origin:
        places = [spec.origin]
    return [Path(place).parent.resolve() / Path(place).name for place in places if place and Path(place).exists()]


def _imports_in(source: bytes, package: str) -> tuple[list[str], list[str]]:
    """Return what a module imports whenever it is loaded, and all that it may import."""
    with suppress(SyntaxError, ValueError):  # Such a file matters only if it is imported, and that will fail.
        tree = ast.parse(source)
        return list(_imported_by(tree.body, package)), list(_imported_by(ast.walk(tree), package))
    return [], []


def _imported_by(nodes: Iterable[ast.AST], package: str) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)


def needed_at_run_time(entries: Iterable[Any]) -> set[str]:
    """Return what this code, and the author's code that it refers to, would import only once a task is running."""
    functions = code_analysis.reachable(*entries, by_name_only=True)
    return {module for function in functions for module in _sure_imports(function.__code__)}


def _sure_imports(code: CodeType) -> Iterator[str]:
    """Yield the modules that the code cannot do without.

    An import under `try` may be optional. So may one after a branch, if the sender does without it too.
    """
    bytecode, has_branched = dis.Bytecode(code), False
    # A generator's whole body has a handler in later Pythons, and `with` has one. Only `try` keeps no `lasti`.
    guarded = [range(one.start, one.end) for one in bytecode.exception_entries if not one.lasti]  # type: ignore[attr-defined]
    absolute = set(code_analysis.mentions(code).imports)
    module = None
    for step in bytecode:
        has_branched |= "JUMP_" in step.opname and "_IF_" in step.opname
        is_import = step.opname == "IMPORT_NAME" and step.argval in absolute
        if is_import and not any(step.offset in one for one in guarded):
            module = step.argval if not has_branched or spec_of(top_of(step.argval)) else None
            yield from filter(None, [module])
        elif step.opname == "IMPORT_NAME":
            module = None
        elif step.opname == "IMPORT_FROM" and module:
            yield f"{module}.{step.argval}"
