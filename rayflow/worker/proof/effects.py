"""Proving, by watching its calls, that loading a DAG file has no outside effects, so that forks can share one load.

A fork inherits whatever the load did to its process, so only the process's dealings with the outside matter. Python
code has those through compiled functions, which a profiler lists, and the audit events say which files they were given.
If all of them only compute or read the snapshot, every load does the same. Variables are the one exception, since they
can be read again for each attempt.
"""

import builtins
import cProfile
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any
from zoneinfo import TZPATH

from rayflow.bundles.loading.importer import BundleLoader
from rayflow.client.execution_api import ExecutionApi
from rayflow.compat.helpers import get_parsing_context
from rayflow.settings import settings
from rayflow.worker import libraries
from rayflow.worker.proof.allowed import words
from rayflow.worker.proof.bytecode import Unproved

# All the functions of these modules, and all the methods of these types, but for `UNSTEADY`.
STEADY_OWNERS = words("""
    builtins math itertools unicodedata binascii zlib marshal gc _abc _bisect _codecs _collections _csv _functools
    _hashlib _heapq _json _md5 _operator _sha1 _sha256 _sha512 _sre _string _struct _typing _warnings _weakref _io io
    object type str bytes bytearray int float bool list tuple dict set frozenset range slice mappingproxy property
    function generator code frame BaseException collections datetime re decimal zoneinfo _contextvars _lsprof
    pendulum _pendulum markupsafe msgspec
""")
STEADY_FUNCTIONS = words("""
    __new__ acquire release locked __enter__ __exit__ allocate_lock get_ident _is_owned
    fromkeys maketrans from_bytes fromhex from_iterable __init_subclass__ __subclasshook__ __class_getitem__ __prepare__
    fromisoformat fromordinal fromtimestamp strptime combine
    sys._getframe sys.exc_info sys.intern sys.getfilesystemencoding sys.getrecursionlimit sys.audit sys.settrace
    posix.fspath posix._path_normpath posix._path_splitroot_ex posix.listdir posix.scandir posix.putenv
    posix.unsetenv posix.DirEntry.is_dir posix.DirEntry.is_file posix.DirEntry.is_symlink posix.ScandirIterator.close
    _stat.S_ISDIR _stat.S_ISREG _stat.S_ISLNK _locale.getencoding
""")
UNSTEADY = words("breakpoint input now today utcnow")
# The first two reach a library unseen. A fork would not finalize the objects of a class that has the last.
UNFOLLOWED = words("__import__ modules __del__")
# Their compiled code has no clock and no state.
STEADY_COMPILED = words("markupsafe msgspec pendulum yaml")
READING_EVENTS = words("open os.listdir os.scandir")
# By how their names begin.
HARMLESS_EVENTS = tuple(
    words("""
        builtins.id code. compile exec function. glob. import object. os.putenv os.unsetenv os.walk pathlib.
        sys._getframe sys.setprofile sys.settrace
    """)
)
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Each is read again for every attempt.
MOST_VARIABLES = 20

# How the profiler names a compiled function.
_METHOD = re.compile(r"<method '(\w+)' of '([\w.]+)' objects>")
_FUNCTION = re.compile(r"<(?:built-in method|function) (?:([\w.]+)\.)?(\w+)")


def digest_of_variable(value: str | None) -> str:
    """What stands for a Variable's value in a profile, which is a file and so must not hold the value itself."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()


class EffectProof:
    def __init__(self, root: Path, runtime: ExecutionApi) -> None:
        # The digest of each one that was read.
        self.variables: dict[str, str] = {}
        self._root, self._runtime = root, runtime
        self._steady_folders = tuple(f"{folder}/" for folder in (root, *TZPATH))
        self._profiler = cProfile.Profile()
        self._is_watching = False
        self._findings: list[str] = []
        self._imported_by_name: list[object] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the effects of what runs meanwhile. Imports of installed code are left out, since a template vets
        those.
        """
        settings()  # Read now, so that the load is not blamed for it.
        descriptors = _count_descriptors()
        sys.addaudithook(self._on_event)
        with ExitStack() as stack:
            for holder, name, note in (
                (builtins, "__import__", None),
                (
                    import_module("importlib._bootstrap"),
                    "_gcd_import",
                    lambda _, module: self._imported_by_name.append(module),
                ),
                # These have no audit event.
                *((os, name, self._on_status) for name in ("access", "lstat", "stat")),
            ):
                stack.enter_context(self._wrapped(holder, name, note))
            stack.enter_context(self._wrapped(self._runtime, "get_variable", self._on_variable))
            stack.enter_context(self._wrapped(BundleLoader, "exec_module", None, is_watched=True))
            yield
        self._runtime.disconnect()
        if _count_descriptors() > descriptors:
            self._findings.append("it leaves a file open")

    def check(self, named: Iterable[Any], attributes: Iterable[str]) -> None:
        """Raise `Unproved` unless the load was harmless. It needs what the lines name, as no profiler sees compiled
        code.
        """
        if self._findings:
            raise Unproved(self._findings[0])
        if len(self.variables) > MOST_VARIABLES:
            raise Unproved("it reads many Variables")
        for label in (entry.code for entry in self._profiler.getstats() if isinstance(entry.code, str)):
            if method := _METHOD.match(label):
                _check_compiled(method[2], method[1])
            else:
                function = _FUNCTION.match(label)
                _check_compiled(*function.groups("") if function else ("", label))
        if refused := (UNSTEADY | UNFOLLOWED).intersection(attributes):
            raise Unproved(f"it uses {min(refused)}")
        compiled = _compiled_packages() - STEADY_COMPILED
        for value in (*named, *self._imported_by_name):
            if value is get_parsing_context:
                raise Unproved("it asks which DAG it is loaded for")
            module = value.__name__ if isinstance(value, ModuleType) else str(getattr(value, "__module__", ""))
            if not compiled.isdisjoint(map(libraries.package_of, (module, type(value).__module__))):
                raise Unproved(f"it uses {module}, which has compiled code")
            if isinstance(value, BuiltinFunctionType):
                _check_compiled(module, value.__name__)

    @contextmanager
    def _wrapped(
        self, holder: object, name: str, note: Callable[..., None] | None, *, is_watched: bool = False
    ) -> Iterator[None]:
        """Turn the watch on or off within calls of the function. `note` gets the first argument and the result."""
        original, is_installed = getattr(holder, name), True

        def wrapper(*arguments: Any, **options: Any) -> Any:
            if not is_installed:  # The file has kept it, as by `from os import stat`.
                return original(*arguments, **options)
            was_watching, result = self._watch(is_watched), None
            try:
                return (result := original(*arguments, **options))
            finally:
                if note and was_watching:
                    note(arguments[0] if arguments else None, result)
                self._watch(was_watching)

        setattr(holder, name, wrapper)
        try:
            yield
        finally:
            setattr(holder, name, original)
            is_installed = False

    def _watch(self, is_on: bool) -> bool:
        """Turn the watch on or off, and return whether it was on."""
        was_on, self._is_watching = self._is_watching, is_on
        if is_on and not was_on:
            self._profiler.enable(subcalls=False)
        elif was_on and not is_on:
            self._profiler.disable()
        return was_on

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_watching or self._findings or event.startswith(HARMLESS_EVENTS):
            return
        if event not in READING_EVENTS:
            self._findings.append(f"it does {event}")
        elif event == "open" and arguments[2] & WRITING:
            self._findings.append(f"it writes {arguments[0]}")
        else:
            self._on_path(arguments[0] or ".")

    def _on_status(self, path: object, _: object) -> None:
        # Resolving a path looks at each folder on the way.
        if not (isinstance(path, str | Path) and self._root.is_relative_to(path)):
            self._on_path(path)

    def _on_path(self, path: object) -> None:
        whole = isinstance(path, str | bytes | os.PathLike) and f"{os.path.abspath(os.fsdecode(path))}/"  # noqa: PTH100
        if not (whole and (whole.startswith(self._steady_folders) or libraries.is_installed_file(whole))):
            self._findings.append(f"it reads {path}, which is not in its snapshot")

    def _on_variable(self, key: str, value: str | None) -> None:
        if self.variables.setdefault(key, digest := digest_of_variable(value)) != digest:
            self._findings.append(f"the Variable {key} changed meanwhile")


def _check_compiled(owner: str, name: str) -> None:
    is_known = libraries.package_of(owner) in STEADY_OWNERS or not STEADY_FUNCTIONS.isdisjoint(
        (name, f"{owner}.{name}")
    )
    if name in UNSTEADY or not is_known:
        raise Unproved(f"it calls {owner}.{name}")


def _compiled_packages() -> set[str]:
    files = ((name, libraries.file_of(name) or "") for name in list(sys.modules))
    compiled = (name for name, file in files if file.endswith(".so") and not libraries.is_python_or_rayflow(file))
    return set(map(libraries.package_of, compiled))


def _count_descriptors() -> int:
    return len(list(Path("/proc/self/fd").iterdir()))
