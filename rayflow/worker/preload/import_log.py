"""Learning which libraries an attempt imports, and which of them a template could have imported for it."""

import ctypes
import dis
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from rayflow.sdk.code_analysis import is_own_file
from rayflow.worker import libraries
from rayflow.worker.messages import CONTEXT_PREFIX, Import, Variables
from rayflow.worker.preload.library_use import INDIFFERENT, has_used_libraries

JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})

_bootstrap: Any = import_module("importlib._bootstrap")
_environ = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")


def _environment() -> dict[str, str]:
    """The environment as C has it, which takes in what `os.putenv` and compiled code have set."""
    entries = itertools.takewhile(bool, map(_environ.__getitem__, itertools.count()))
    pairs = (os.fsdecode(entry).partition("=") for entry in entries)
    return {name: value for name, _, value in pairs if not (name.startswith(CONTEXT_PREFIX) or name == "PWD")}


def _changes(before: dict[str, str], after: dict[str, str]) -> Variables:
    return tuple(sorted({name: after.get(name) for name, _ in before.items() ^ after.items()}.items()))


class ImportLog:
    """Records an attempt's imports, by wrapping the one function that every first import passes through."""

    def __init__(self, own_modules: Mapping[str, ModuleType], on_import: Callable[[], None]) -> None:
        self.imports: list[Import] = []
        self.seconds = 0.0
        # False once the code has done something before an import that a template cannot do.
        self.is_repeatable = True
        self._own_modules, self._on_import = own_modules, on_import
        self._is_in_task = False
        self._task_variables: Variables = ()
        # With what libraries have set, so that any difference from it is the author's doing.
        self._baseline = _environment()
        self._context = Path.cwd(), sys.argv[:]
        self._path = set(sys.path)
        self._thread = threading.get_ident()
        self._find_and_load = _bootstrap._find_and_load
        _bootstrap._find_and_load = self._import

    def note_folder(self, path: Path) -> None:
        """Note that Rayflow has moved the working folder, so that this is not taken for the author's doing."""
        self._context = path, self._context[1]

    def variables(self) -> Variables:
        """What the author's code has set so far."""
        return _changes(self._baseline, _environment())

    def is_undisturbed(self) -> bool:
        is_shadowed = any(map(libraries.shadows_a_library, set(map(str, sys.path)) - self._path))
        return self.is_repeatable and not is_shadowed and (Path.cwd(), sys.argv) == self._context

    def begin_task(self, variables: Variables) -> None:
        """Forget the imports so far. These variables are what the file's loading set."""
        self.imports, self.seconds, self._is_in_task, self._task_variables = [], 0, True, variables

    def _import(self, name: str, import_: Any) -> Any:
        if name in sys.modules or not libraries.is_library(name):
            return self._find_and_load(name, import_)
        if threading.get_ident() != self._thread:
            module = self._find_and_load(name, import_)
        else:
            module = self._import_library(name, import_)
        self._on_import()
        return module

    def _import_library(self, name: str, import_: Any) -> Any:
        before, known, began = _environment(), set(sys.modules), time.perf_counter()
        variables = _changes(self._baseline, before)
        is_foreseeable = self._is_foreseeable(libraries.package_of(name), sys._getframe())
        self.is_repeatable = self.is_undisturbed() and not (self._is_in_task and variables != self._task_variables)
        # What the library imports in turn comes with it.
        _bootstrap._find_and_load = self._find_and_load
        try:
            module = self._find_and_load(name, import_)
        finally:
            _bootstrap._find_and_load = self._import
        for variable, value in _changes(before, _environment()):
            # A template without this library would import the next ones without its variables.
            self.is_repeatable &= is_foreseeable
            self._baseline.pop(variable, None)
            if value is not None:
                self._baseline[variable] = value
        files = filter(None, map(libraries.file_of, sys.modules.keys() - known))
        self.is_repeatable &= all(map(libraries.is_installed_file, files))
        if self.is_repeatable and is_foreseeable:
            self.imports.append(Import(name, variables))
            self.seconds += time.perf_counter() - began
        return module

    def _is_foreseeable(self, package: str, frame: FrameType) -> bool:
        """Whether every attempt would come to this import, with nothing done yet that it may depend on."""
        if self._is_in_task and package not in sys.modules and _is_in_branch(frame):
            return False
        try:
            return package in INDIFFERENT or not has_used_libraries(frame, self._own_modules)
        except Exception:  # The author's objects may object to being looked at.
            return False


def _is_in_branch(frame: FrameType | None) -> bool:
    """Whether one of the author's functions that led here could have gone past this point without coming to it."""
    while frame:
        code = frame.f_code
        if is_own_file(code.co_filename) and code.co_name != "<module>":
            earlier = (one for one in dis.get_instructions(code) if one.offset < frame.f_lasti)
            if any(one.opcode in JUMPS and one.argval > frame.f_lasti for one in earlier):
                return True
        frame = frame.f_back
    return False
