"""Importing a bundle's modules so that they belong to one scope, and can be taken out of the process again."""

from collections.abc import Sequence
from functools import lru_cache
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from urllib.parse import quote, unquote

from rayflow.bundles.layout import LOADER, OLD_LOADER
from rayflow.compat.importer import find_airflow_module
from rayflow.compat.missing import explain_module
from rayflow.sdk.bytecode import with_inner_code
from rayflow.sdk.definitions.definition_context import AIRFLOW_3_MARK

# A DAG file's module is named for its path, so that it shadows nothing, and a pickle can find it again.
FILE_PREFIX = "dagfile:"
EXAMPLES = "airflow.example_dags"
AIRFLOW_3_PACKAGES = ("airflow.sdk.", "airflow.providers.standard.")


def module_name_of(file: str) -> str:
    return FILE_PREFIX + quote(file.removesuffix(".py")).replace(".", "%2E")


def file_of_module(name: str) -> str:
    return unquote(name.removeprefix(FILE_PREFIX)) + ".py"


@lru_cache(maxsize=2048)
def _compiled(path: str, version: tuple[int, int]) -> tuple[CodeType, bool]:
    source = Path(path).read_bytes()
    if source.startswith(OLD_LOADER.encode()):
        source = LOADER.encode()
    code = compile(source, path, "exec", dont_inherit=True)
    names = (name for inner in with_inner_code(code) for name in inner.co_names)
    return code, any(f"{name}.".startswith(AIRFLOW_3_PACKAGES) for name in names)


class BundleLoader(SourceFileLoader):
    """Executes a bundle's module, and notes it as the scope's.

    Writes no .pyc, since a snapshot must stay as it is. With no path, it makes a namespace package.
    """

    def __init__(self, name: str, path: str, modules: dict[str, ModuleType]) -> None:
        super().__init__(name, path)
        self._modules = modules

    def exec_module(self, module: ModuleType) -> None:
        self._modules[self.name] = module
        if not self.path:
            return
        try:
            status = Path(self.path).stat()
            code, vars(module)[AIRFLOW_3_MARK] = _compiled(self.path, (status.st_mtime_ns, status.st_size))
            exec(code, vars(module))
        except BaseException:
            self._modules.pop(self.name, None)
            raise


class BundleFinder(MetaPathFinder):
    """Finds a bundle's modules and the `airflow` names.

    Stands just before Python's own finder of files, and gives the same answers but for the loader.
    """

    def __init__(
        self, root: Path, folders: Sequence[str], modules: dict[str, ModuleType], inside: Sequence[str]
    ) -> None:
        """The `folders` can be imported by their names. The bundle's files have paths that begin as one `inside`."""
        self._root = str(root)
        self._folders = folders
        self._inside = tuple(inside)
        self._modules = modules
        self.airflow_names_asked: list[str] = []

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if name == EXAMPLES:
            return self._spec_of_examples()
        if name.startswith(f"{EXAMPLES}."):
            top = EXAMPLES
        elif top == "airflow":
            self.airflow_names_asked.append(name)
            return find_airflow_module(name, path)
        if name.startswith(FILE_PREFIX):
            file = Path(self._root, file_of_module(name))
            return self.spec_of_file(name, str(file)) if file.is_file() else None
        # A namespace package may have some of its parts here and others installed.
        is_member = path is not None and top in self._modules
        if not (path is None or is_member or any(str(place).startswith(self._inside) for place in path)):
            return None
        # A folder named dags elsewhere on the path, such as in the working folder, is not this version of it.
        if name in self._folders and name != "config":  # Many DAG folders have a config.py.
            # Unless the folder is a package, a module of its name comes first, such as dags/dags.py.
            path = [self._root, *(f"{self._root}/{folder}" for folder in self._folders)]
        spec = PathFinder.find_spec(name, path, target)
        if spec is None and top == EXAMPLES:
            raise ModuleNotFoundError(explain_module(name), name=name)
        if spec is None or not (is_member or self._is_own(spec)):
            return spec
        if spec.origin is None:
            spec.submodule_search_locations = list(spec.submodule_search_locations or ())
            spec.loader = BundleLoader(name, "", self._modules)
        elif isinstance(spec.loader, SourceFileLoader):
            spec.loader = BundleLoader(name, spec.origin, self._modules)
        return spec

    def spec_of_file(self, name: str, path: str) -> ModuleSpec:
        spec = ModuleSpec(name, BundleLoader(name, path, self._modules), origin=path)
        spec.has_location = True
        return spec

    def _spec_of_examples(self) -> ModuleSpec:
        """Make the package that Airflow's examples import each other from, wherever in the bundle they are."""
        spec = ModuleSpec(EXAMPLES, BundleLoader(EXAMPLES, "", self._modules), is_package=True)
        inner = ("", "example_dags", "airflow/example_dags")
        places = [Path(self._root, folder, name) for folder in self._folders for name in inner]
        spec.submodule_search_locations = [*map(str, filter(Path.is_dir, places)), self._root]
        return spec

    def _is_own(self, spec: ModuleSpec) -> bool:
        """Return whether a module is the bundle's: in its root, or at any depth in one of its folders."""
        places = spec.submodule_search_locations or [spec.origin or ""]
        return all(place.startswith(self._inside) or place.rpartition("/")[0] == self._root for place in places)
