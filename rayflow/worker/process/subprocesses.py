"""Making an attempt's own child processes work as a script's do."""

import marshal
import os
import signal
import sys
import threading
import zipfile
from collections.abc import Callable
from importlib import import_module
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any

from rayflow.bundles.loading.code_scope import CodeScope
from rayflow.bundles.loading.importer import module_name_of
from rayflow.bundles.loading.pickled_dag import HOME, NAMESPACES
from rayflow.sdk.code_analysis import is_own

STUB = "from rayflow.worker.process.spawned import import_in_scope\nimport_in_scope(__name__, {!r}, {!r})\n"


def handle_sigterm(handler: Callable[[int, FrameType | None], None]) -> None:
    """Install a handler that forks do not inherit.

    A pool ends its children with SIGTERM. A handler written in Python would lose one that came during the fork or
    just before the child blocked, and the pool would wait for ever. So the signal is held back across the fork.
    """
    saved = threading.local()

    def hold() -> None:
        saved.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def release() -> None:
        if signal.SIGTERM not in saved.mask:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def release_in_child() -> None:
        if signal.getsignal(signal.SIGTERM) == handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        release()

    signal.signal(signal.SIGTERM, handler)
    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=release_in_child)


def make_importable(scope: CodeScope, file: str, stubs: Path) -> None:
    """Let a new interpreter that is given this `sys.path`, as a pool's are, import the DAG file and Airflow's names.

    An archive can hold the names of these modules, which a folder cannot. Each stub loads the real one.
    Any other interpreter finds a project's modules by PYTHONPATH.
    """
    if scope.first_paths:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*scope.first_paths, os.environ.get("PYTHONPATH")]))
    with zipfile.ZipFile(stubs, "w") as archive:
        for name in (f"{module_name_of(file)}.py", "airflow/__init__.py"):
            archive.writestr(name, STUB.format(str(scope.root), str(stubs)))
    sys.path.insert(0, str(stubs))
    ForkingPickler.reducer_override = _send_by_value  # type: ignore[method-assign]


def _send_by_value(pickler: object, value: Any) -> Any:
    """Pickle by value what has no name to be found by: an inner function, one under `@task`, or a script's."""
    if isinstance(value, ModuleType):  # One that such a function closes over.
        return import_module, (value.__name__,)
    if type(value) is not FunctionType or not is_own(value) or _is_found_by_name(value):
        return NotImplemented
    home = value.__globals__.get(HOME) or (value.__globals__["__name__"], None)
    state = [cell.cell_contents for cell in value.__closure__ or ()], value.__defaults__, value.__kwdefaults__
    return _make_function, (marshal.dumps(value.__code__), *home), state, None, None, _fill_function


def _is_found_by_name(function: FunctionType) -> bool:
    found: Any = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


def _make_function(marshalled: bytes, module: str, namespace: int | None) -> FunctionType:
    code, names = marshal.loads(marshalled), vars(import_module(module))
    cells = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, names if namespace is None else names[NAMESPACES][namespace], closure=cells)


def _fill_function(function: FunctionType, state: tuple[list[Any], Any, Any]) -> None:
    contents, function.__defaults__, function.__kwdefaults__ = state
    for cell, content in zip(function.__closure__ or (), contents, strict=True):
        cell.cell_contents = content
