"""Ending an attempt's process as Python ends a script, without the time that unloading its libraries would take."""

import atexit
import faulthandler
import gc
import io
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType
from typing import NoReturn

from rayflow.worker.output import STDERR, flush_streams


def exit_like_a_script(own_modules: Iterable[ModuleType], seconds: float) -> NoReturn:
    """Past `seconds`, the stack of each thread is printed and the process ends where it is."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=STDERR)
    try:
        if threading.active_count() > 1:
            _flush_files()  # In case a thread never ends.
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        _flush_files()
        # A daemon thread would trip over the missing globals.
        for module in own_modules if threading.active_count() == 1 else ():
            vars(module).update(dict.fromkeys(name for name in vars(module) if not name.startswith("__")))
        gc.collect()
        flush_streams()
    finally:
        os._exit(0)


def _flush_files() -> None:
    """The collector lists only what was made since the fork, since all else is frozen."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    for file in (one for one in objects if type(one) in kinds):
        with suppress(Exception):
            file.flush()
