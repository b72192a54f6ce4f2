"""Finding and loading this machine's version of a task that ran on a server."""

import ast
import inspect
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn
from unittest.mock import patch

from rayflow.bundles import projects
from rayflow.bundles.listing.folders import is_environment
from rayflow.bundles.loading.extensions import admit
from rayflow.bundles.loading.importer import module_name_of
from rayflow.bundles.loading.local_folders import FolderScope, dag_folder_of
from rayflow.client import rest
from rayflow.client.submission import Client
from rayflow.model.errors import ForbiddenError, InvalidError, NotFoundError
from rayflow.sdk.bases.task_function import BaseTaskFunction
from rayflow.sdk.children.calls import child_task
from rayflow.sdk.definitions import definition_context
from rayflow.sdk.definitions.abstract_operator import Task
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.exceptions import TaskNotFound
from rayflow.settings import settings

MOST_SEARCHED = 20_000


class _Submitted(BaseException):
    """Ends the load of a script at the point where it would send its DAG to the server."""


def find_file(dag_id: str, task_id: str, known_names: list[str], place: Path | None) -> Path:
    """Find the file that defines a DAG, in a given place or else in the current project and the DAG folder.

    `known_names` are the paths that it had where it was shipped from.
    """
    if place and place.is_file():
        return place.absolute()
    here, dags_folder = Path.cwd(), settings().bundle_folders["dags"]
    folders = [place] if place else list(dict.fromkeys([here, projects.find_project(here, None) or here, dags_folder]))
    # No file is loaded to see what it defines, since any script may lie there.
    named = re.compile(rf"""def {re.escape(dag_id)}\(|["']{re.escape(dag_id)}["']""")
    for folder in folders:
        if file := next((folder / name for name in known_names if (folder / name).is_file()), None):
            return file.absolute()
    for folder in folders:
        texts = {file: file.read_text(errors="replace") for file in _python_files(folder)}
        found = [file for file, text in texts.items() if named.search(text) and re.search(r"@dag\b|\bDAG\(", text)]
        found = [file for file in found if _function_name(task_id) in texts[file]] or found
        if len(found) == 1:
            return found[0].absolute()
        if found:
            raise InvalidError(
                f"Name the file with --file. Several may define {dag_id!r}: {', '.join(map(str, found))}"
            )
    raise NotFoundError(f"No file in {', '.join(map(str, folders))} defines the DAG {dag_id!r}. Name it with --file.")


def _python_files(folder: Path) -> Iterator[Path]:
    for count, (parent, folders, names) in enumerate(os.walk(folder)):
        if count > MOST_SEARCHED:
            return
        folders[:] = [name for name in folders if not name.startswith(".") and not is_environment(Path(parent, name))]
        yield from (file for name in sorted(names) if name.endswith(".py") and (file := Path(parent, name)).is_file())


def _function_name(task_id: str) -> str:
    return re.sub(r"__\d+$", "", task_id.rpartition(".")[2])


class LocalCode:
    """A file that is loaded as a worker would load it, and that cannot change the server as it does."""

    def __init__(self, file: Path, stack: ExitStack, *, is_project: bool) -> None:
        """The file's modules stay importable until the stack is closed."""
        self._file, self._dags, self._globals = file, list[DAG](), dict[str, Any]()
        folder = dag_folder_of(file)
        root = projects.find_project(file.parent, None) or file.parent
        self.working_folder = root if is_project else folder.parent
        self._name_in_package: str | None = None
        if is_project:
            first = projects.import_folders(root, file.parent, projects.own_import_folders(root))
            self._name_in_package = _name_in_package(file, first)
            stack.enter_context(patch.object(sys, "path", [*map(str, first), *sys.path]))
        stack.enter_context(patch.object(sys, "argv", [str(file)]))
        self._scope = stack.enter_context(FolderScope(folder))
        self._name = str(file.relative_to(folder.parent))

    def load(self, file_on_server: str) -> None:
        name = self._name_in_package or module_name_of(self._name)
        module: ModuleType | None = None

        def stop(client: Client, dag: DAG, *args: object, **options: object) -> NoReturn:
            nonlocal module
            module = sys.modules[name]
            self._dags.append(dag)
            raise _Submitted

        try:
            with patch.multiple(Client, submit=stop, deploy=stop), _only_reading(), suppress(_Submitted):
                self._dags += self._execute()
        except (Exception, SystemExit) as error:
            raise InvalidError(f"{self._file} does not load:\n{self._scope.describe(error)}") from None
        self._globals = vars(sys.modules.setdefault(name, module or ModuleType(name)))
        self._dags += [value for value in self._globals.values() if isinstance(value, DAG)]
        self._stand_in_for(module_name_of(file_on_server))

    def _execute(self) -> list[DAG]:
        if self._name_in_package is None:
            admitted = admit(self._scope, self._name, self._scope.load(self._name))
            if admitted.violations and not admitted.dags:
                raise InvalidError("\n".join(admitted.violations))
            return list(admitted.dags.values())
        # Under its own name, which its relative imports and its package's other modules count on.
        with self._scope.importing(self._file) as loading:
            import_module(self._name_in_package)
        return [*loading.made_by_imports, *loading.made]

    def _stand_in_for(self, module_name: str) -> None:
        """Offer this file's classes under the name by which the run's values refer to them."""
        module = ModuleType(module_name)

        def find(name: str) -> Any:
            # A class that is defined within a function is known on the server by its last name.
            own = (cls for cls in _all_classes() if (cls.__module__, cls.__name__) == (self._globals["__name__"], name))
            if name.startswith("__") or (found := self._globals.get(name) or next(own, None)) is None:
                raise AttributeError(f"The run's values have a {name}, which {self._file.name} no longer defines")
            return found

        vars(module)["__getattr__"] = find
        sys.modules.setdefault(module_name, module)

    def operator(self, dag_id: str, task_id: str, child_function: str | None) -> tuple[DAG, Task]:
        """Return the local operator of a task id, with a DAG that has it under that id."""
        dag = next((dag for dag in reversed(self._dags) if dag.dag_id == dag_id), None) or self._built(dag_id)
        if dag and task_id in dag.task_dict:
            return dag, dag.task_dict[task_id]
        if dag and child_function:
            with suppress(NotFoundError, TaskNotFound, ImportError):
                return dag, dag.task_dict.setdefault(task_id, child_task(dag, task_id, child_function))
        # A script may build its DAG only as it submits it. The run has the task's arguments, so its function will do.
        function = self._globals.get(name := _function_name(task_id)) or self._nested_task(name)
        if not isinstance(function, BaseTaskFunction):
            raise NotFoundError(f"{self._file} defines no task {task_id!r} in a DAG {dag_id!r}")
        with definition_context.fresh_context(None), DAG(dag_id) as stand_in:
            operator = function.override(task_id=task_id)._new_task((), {})
        stand_in._code = self._scope
        return stand_in, operator

    def _nested_task(self, name: str) -> object:
        """Define a task that is written within a function or under `if __name__ == "__main__":`, running no more."""
        text = self._file.read_text()
        found = [
            node
            for node in ast.walk(ast.parse(text))
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name and node.decorator_list
        ]
        if len(found) != 1:
            return None
        if borrowed := _borrowed_names(compile(text, self._file, "exec", dont_inherit=True), name):
            raise InvalidError(
                f"The task {name!r} uses {', '.join(borrowed)} of the function around it, which is not run. "
                "Pass that as an argument, or build the DAG at the top of the file."
            )
        try:
            exec(compile(ast.Module([found[0]], []), self._file, "exec", dont_inherit=True), self._globals)
        except NameError as error:
            raise InvalidError(f"The task {name!r} cannot be defined without the code around it: {error}") from None
        return self._globals[name]

    def _built(self, dag_id: str) -> DAG | None:
        """Call the file's `@dag` functions that need no arguments, until one makes the DAG."""
        for value in list(self._globals.values()):
            if inspect.isfunction(value) and value.__code__.co_qualname.startswith("DAG.decorator."):
                with suppress(TypeError), self._scope.importing(self._file):
                    if (dag := value()).dag_id == dag_id:
                        return dag  # type: ignore[no-any-return]
        return None


def _name_in_package(file: Path, import_folders: list[Path]) -> str | None:
    """Return the name by which a file is imported, if it is a package's."""
    top = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    parts = file.relative_to(top).with_suffix("").parts
    is_importable = top in import_folders and all(part.isidentifier() for part in parts)
    return ".".join(parts).removesuffix(".__init__") if parts[1:] and is_importable else None


def _borrowed_names(code: CodeType, function: str) -> list[str]:
    """Return the variables that a function takes from those that it is written in."""
    if code.co_name == function:
        return list(code.co_freevars)
    return [
        name for inner in code.co_consts if isinstance(inner, CodeType) for name in _borrowed_names(inner, function)
    ]


def _all_classes() -> Iterator[type]:
    pending, seen = [object], set[int]()
    while pending:
        if id(cls := pending.pop()) not in seen:
            seen.add(id(cls))
            yield cls
            pending += type.__subclasses__(cls)


@contextmanager
def _only_reading() -> Iterator[None]:
    reply = rest.Client._reply

    def checked(client: rest.Client, method: str, path: str, *rest_of_request: Any) -> Any:
        if method != "GET" and path != "/auth/token":
            raise ForbiddenError(
                "The file would change the server as it loads. Put that under `if __name__ == '__main__':`"
            )
        return reply(client, method, path, *rest_of_request)

    with patch.object(rest.Client, "_reply", checked):
        yield
