"""Making an attempt's own child processes work as a script's do."""

import os
import signal
import sys
import threading
import zipfile
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from pickle import loads
from types import FrameType, FunctionType
from typing import Any

import cloudpickle

from rayflow.bundles.importing import module_name_of
from rayflow.sdk.reach import is_own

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


def make_importable(root: Path, file: str, stubs: Path) -> None:
    """Let a new interpreter that is given this `sys.path`, as a pool's are, import the DAG file and Airflow's names.

    An archive can hold the names of these modules, which a folder cannot. Each stub loads the real one.
    """
    with zipfile.ZipFile(stubs, "w") as archive:
        for name in (f"{module_name_of(file)}.py", "airflow/__init__.py"):
            archive.writestr(name, STUB.format(str(root), str(stubs)))
    sys.path.insert(0, str(stubs))
    ForkingPickler.reducer_override = _send_by_value  # type: ignore[method-assign]


def _send_by_value(pickler: object, value: Any) -> Any:
    """A function within a `@dag` function, under `@task` or from a submitted script cannot be found by its name."""
    if type(value) is FunctionType and is_own(value):
        found: Any = sys.modules.get(value.__module__)
        for name in value.__qualname__.split("."):
            found = getattr(found, name, None)
        if found is not value:
            return loads, (cloudpickle.dumps(value),)
    return NotImplemented
