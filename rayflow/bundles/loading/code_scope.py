"""Loading DAGs from a bundle's files."""

import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Self

from rayflow.bundles.layout import hides, read_options
from rayflow.bundles.loading.extensions import admit
from rayflow.bundles.loading.importer import BundleFinder, module_name_of
from rayflow.compat.missing import suggest_name
from rayflow.model.bundles import LOCAL_SETTINGS_FILE, BundleOptions
from rayflow.model.dag_spec import LOCAL_SETTINGS, DagSpec
from rayflow.sdk.definitions import definition_context
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.exceptions import AirflowDagDuplicatedIdException, NoEffectWarning
from rayflow.sdk.tracebacks import describe
from rayflow.sdk.unsupported import NO_DATABASE, warn_of_no_effect
from rayflow.settings import ensure_airflow_home

FOLDERS = ("dags", "plugins", "config")
NEVER_HIDDEN = {"__main__", "airflow", "rayflow", *sys.stdlib_module_names}
# What comes of `DagRun.state.in_(...)` and the like.
AS_A_COLUMN = re.compile(r"'property' object|type object '(Run|DagRun|DagModel|TaskInstance|Variable|Connection|XCom)'")

# These hold nothing of any bundle's, so all scopes share them.
_airflow_modules: dict[str, ModuleType] = {}


class CodeScope:
    """One loaded copy of a bundle's code. Several can take turns in one process."""

    def __init__(self, root: Path, folders: Sequence[str] = FOLDERS) -> None:
        self.root = root.absolute()
        self.modules: dict[str, ModuleType] = {}
        self.options = read_options(self.root) if folders is FOLDERS else BundleOptions()
        self.working_folder = self.root / self.options.working_folder
        self.first_paths = [str(self.root / folder) for folder in self.options.import_paths]
        if self.first_paths:
            self._last_paths = [str(self.root / folder) for folder in self.options.late_import_paths]
            self._finder = BundleFinder(self.root, (), self.modules, inside=[f"{self.root}/"])
            # The installation's own, which lie beside the project.
            added = [str(self.root / name) for name in FOLDERS[1:] if (self.root / name).is_dir()]
            # As for a DAG folder: its DAGs' folder, those of its plugins, and the one that holds them.
            self._paths = (*(self._last_paths or [str(self.working_folder)]), *added, str(self.working_folder))
            if added or (self.root / "include").is_dir():
                self._last_paths += [*added, str(self.root)]
        else:
            # Last, as in Airflow, so that a file named like an installed package does not hide it.
            self._last_paths = [*(str(self.root / folder) for folder in folders), str(self.root)]
            self._finder = BundleFinder(self.root, folders, self.modules, [f"{self.root}/{one}/" for one in folders])
            self._paths = tuple(self._last_paths)
        # What this process had imported under names that are the scope's own.
        self.displaced: dict[str, ModuleType] = {}
        self._depth = 0
        self._has_local_settings = True

    def reading(self) -> BundleOptions:
        return self.options

    def plugin_files(self) -> tuple[str, ...]:
        return self.options.plugins

    def activate(self) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        sys.path[:] = [*self.first_paths, *sys.path, *self._last_paths]
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self._finder)
        ours = _airflow_modules | self.modules
        self.displaced = {name: sys.modules.pop(name) for name in {*ours, *self._hidden()} if name in sys.modules}
        sys.modules.update(ours)

    def _hidden(self) -> list[str]:
        """Return the imported modules of installed packages that the project has its own version of."""
        if not self.first_paths:
            return []
        packages = {name for name in sys.modules if "." not in name} - NEVER_HIDDEN
        hidden = {name for name in packages if hides(self.root, self.options, name)}
        # A process that an attempt has started may have imported them from here already.
        hidden = {
            name for name in hidden if not str(getattr(sys.modules[name], "__file__", "")).startswith(f"{self.root}/")
        }
        return [name for name in sys.modules if name.partition(".")[0] in hidden] if hidden else []

    def deactivate(self) -> None:
        self._depth -= 1
        if self._depth:
            return
        asked = self._finder.airflow_names_asked
        _airflow_modules.update({name: sys.modules[name] for name in asked if name in sys.modules})
        asked.clear()
        for name in (*_airflow_modules, *self.modules):
            sys.modules.pop(name, None)
        sys.modules.update(self.displaced)
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self._finder]
        for path in self.first_paths:
            with suppress(ValueError):
                sys.path.remove(path)
        for path in self._last_paths:
            if path in sys.path:
                del sys.path[-1 - sys.path[::-1].index(path)]

    def __enter__(self) -> Self:
        self.activate()
        return self

    def __exit__(self, *error: object) -> None:
        self.deactivate()

    @contextmanager
    def importing(self, file: Path) -> Iterator[definition_context.Loading]:
        """Let the bundle's modules find, as they are executed, what a DAG file counts on."""
        ensure_airflow_home()
        loading = definition_context.Loading(file, self._paths, self, self.reading)
        with definition_context.fresh_context(loading):
            yield loading

    def load(self, file: str, wanted: tuple[str, str | None] | None = None) -> dict[str, DAG]:
        """Execute a file afresh, given by its path from the root, and return its DAGs by id.

        `wanted` tells the file that only one DAG and task are needed.
        """
        path = self.root / file
        spec = self._finder.spec_of_file(module_name_of(file), str(path))
        module = sys.modules[spec.name] = module_from_spec(spec)
        with self.importing(path) as loading:
            loading.wanted = wanted
            try:
                self.import_local_settings()
                spec.loader.exec_module(module)  # type: ignore[union-attr]
            except BaseException:
                sys.modules.pop(spec.name, None)
                raise
        found = [*loading.made, *(value for value in vars(module).values() if issubclass(type(value), DAG))]
        dags: dict[str, DAG] = {}
        # Importing a constant from another DAG file must not make that file's DAGs this one's too.
        for dag in found or loading.made_by_imports:
            if (first := dags.setdefault(dag.dag_id, dag)) is dag:
                continue
            if not (first.airflow_version and dag.airflow_version):
                message = f"Two DAGs have the id {dag.dag_id!r}. The first is on line {first._defined_at[1]}"
                raise definition_context.with_location(AirflowDagDuplicatedIdException(message), dag._defined_at)
            # Airflow refuses only an id that two files use.
            warn_of_no_effect(f"One DAG with the id {dag.dag_id!r}", "the file makes another, which takes its place")
            dags[dag.dag_id] = dag
        return dags

    def import_local_settings(self) -> None:
        """Import `airflow_local_settings`, if there is one. Airflow does so before any DAG file."""
        if not self._has_local_settings or LOCAL_SETTINGS in sys.modules:
            return
        # The installation's comes before one that a project has on its own path.
        if (file := self.root / LOCAL_SETTINGS_FILE).is_file():
            spec = self._finder.spec_of_file(LOCAL_SETTINGS, str(file))
            module = sys.modules[LOCAL_SETTINGS] = module_from_spec(spec)
            try:
                spec.loader.exec_module(module)  # type: ignore[union-attr]
            except BaseException:
                del sys.modules[LOCAL_SETTINGS]
                raise
        elif find_spec(LOCAL_SETTINGS):
            import_module(LOCAL_SETTINGS)
        else:
            self._has_local_settings = False

    def describe(self, error: BaseException) -> str:
        """Return an import error as the author should see it."""
        missing = isinstance(error, ImportError) and re.match(
            r"cannot import name '(\w+)' from '(airflow\b.*?)'", str(error)
        )
        if missing:
            error.args = (
                f"cannot import name {missing[1]!r} from {missing[2]!r}. {suggest_name(missing[2], missing[1])}",
            )
            error.msg = error.args[0]  # type: ignore[attr-defined]
        if isinstance(error, AttributeError) and AS_A_COLUMN.match(str(error)):
            error.add_note(f"If this is meant as a column: {NO_DATABASE}")
        return describe(error).replace(f"{self.root}/", "")


@dataclass
class ParsedFile:
    dags: list[DagSpec] = field(default_factory=list)
    error: str | None = None
    # Arguments that were accepted and do nothing.
    warnings: list[str] = field(default_factory=list)


def parse_file(
    root: Path, file: str, folders: Sequence[str] = FOLDERS, visit: Callable[[DAG, DagSpec], None] = lambda *_: None
) -> ParsedFile:
    """Load a file, and return its serialized DAGs or its error. It has both if a policy refuses only some DAGs.

    Whatever the file does short of ending the process, this returns. What `visit` raises is the file's error too.
    """
    # Only parsing needs the timetables, which are slow to import.
    from rayflow.sdk.serialization import serialize_dag

    with CodeScope(root, folders) as scope, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", NoEffectWarning)
        try:
            admitted = admit(scope, file, scope.load(file))
            loaded = admitted.dags.values()
            dags = [serialize_dag(dag, file) for dag in loaded]
            for dag, spec in zip(loaded, dags, strict=True):
                visit(dag, spec)
        except BaseException as error:
            text = scope.describe(error)
            return ParsedFile(error=text if file in text else f"{text}\nIt arose in {file}")
    no_effect = sorted({str(one.message) for one in caught if one.category is NoEffectWarning})
    return ParsedFile(dags, "\n".join(admitted.violations) or None, no_effect)
