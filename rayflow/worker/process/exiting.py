"""Ending an attempt's process as Python ends a script, without the time that unloading its libraries would take."""

import atexit
import faulthandler
import gc
import io
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from types import ModuleType
from typing import NoReturn

from rayflow.sdk.definitions.dag import DAG
from rayflow.worker.reporting.output import STDERR, flush_streams

SPARE_NAMES = 20


class OwnGlobals:
    """The globals of the author's modules, which are dropped at the end so that their objects are finalized."""

    def __init__(self, modules: Mapping[str, ModuleType]) -> None:
        self._modules = modules
        # For each module that a shared load has made: how many names it had, and those to drop among them.
        self._loaded: dict[ModuleType, tuple[int, list[str]]] = {}

    def note_shared_load(self) -> None:
        """Leave out what a shared load made. A fork that even looked at thousands of DAGs would copy their pages."""
        for module in self._modules.values():
            names = vars(module)
            self._loaded[module] = len(names), [name for name, value in names.items() if type(value) is not DAG]

    def drop(self) -> None:
        for module in self._modules.values():
            names, (count, earlier) = vars(module), self._loaded.get(module, (0, []))
            # A name that the attempt has deleted may hide a new one, so a few more are taken.
            later = list(islice(reversed(names), max(len(names) - count, 0) + SPARE_NAMES))[::-1]
            names.update(dict.fromkeys(name for name in (*earlier, *later) if not name.startswith("__")))


def exit_like_a_script(own_globals: OwnGlobals, seconds: float) -> NoReturn:
    """Wait for threads, run exit handlers and exit. Past `seconds`, print each thread's stack and exit at once."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=STDERR)
    try:
        if threading.active_count() > 1:
            _flush_files()  # In case a thread never ends.
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        _flush_files()
        # A daemon thread would trip over the missing globals.
        if threading.active_count() == 1:
            own_globals.drop()
        gc.collect()
        flush_streams()
    finally:
        os._exit(0)


def _flush_files() -> None:
    """Flush the files that the attempt left open. The collector lists only what was made since the fork."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    for file in (one for one in objects if type(one) in kinds):
        with suppress(Exception):
            file.flush()
