"""Watching a template's imports for anything by which its forks could be told from new interpreters."""

import builtins
import fcntl
import gc
import io
import os
import random
import stat
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import date
from functools import cache
from itertools import islice
from pathlib import Path
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any, NoReturn, cast

import psutil

from rayflow.model.errors import RayflowError
from rayflow.sdk import read_notes
from rayflow.sdk.runtime import Runtime, use_runtime
from rayflow.worker import libraries
from rayflow.worker.messages import CONTEXT_PREFIX
from rayflow.worker.preload import reviewed

# jemalloc goes on without its thread in a fork.
EXPENDABLE_THREADS = frozenset({"jemalloc_bg_thd"})
STATELESS_DEVICES = frozenset({"/dev/null", "/dev/random", "/dev/urandom", "/dev/zero"})
SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")
MOST_CONSULTED = 500

_stat = os.stat


class _AbsentRuntime:
    """Records each request for a Variable or a Connection, which a template has no attempt to make for."""

    def __init__(self, findings: list[str]) -> None:
        self._findings = findings

    def __getattr__(self, name: str) -> NoReturn:
        self._findings.append("asks Rayflow for something")
        raise RayflowError("No attempt has begun")


class Vetting:
    def __init__(self, varying: tuple[str, ...]) -> None:
        # Each reason why what has been imported is unfit to fork.
        self.findings: list[str] = []
        # Opened for reading: each one's path and position.
        self.files: dict[int, tuple[str, int]] = {}
        self.generators: weakref.WeakSet[random.Random] = weakref.WeakSet()
        # Files outside the installation that they have read or looked for, each as it then was.
        self.consulted: dict[str, tuple[int, ...]] = {}
        # Those that they have looked for in the working folder, by their paths from there.
        self.sought: set[str] = set()
        self._folder = f"{Path.cwd()}/"
        self._listing_lines: set[tuple[CodeType, int]] = set()
        self._varying = varying
        self._descriptors = _open_descriptors()

    @contextmanager
    def of_import(self) -> Iterator[None]:
        modules, began, draws = set(sys.modules), time.time(), random.getstate()
        with self._watching():
            yield
        if random.getstate() != draws:
            self.findings.append("seeds or draws from the random module")
        self._check_modules(sys.modules.keys() - modules, began)
        self._check_numpy_generators()
        self._check_resources()
        if any(Path(self._folder).iterdir()):
            self.findings.append("writes in its working folder")
        if len(self.consulted) > MOST_CONSULTED:
            self.findings.append("reads many files")

    @contextmanager
    def _watching(self) -> Iterator[None]:
        environ = type(os.environ)
        with ExitStack() as stack:
            for holder, name, note in (
                (environ, "__getitem__", self._on_variable),
                (environ, "__iter__", self._on_environment),
                (os, "urandom", self._on_draw),
                (random, "_urandom", self._on_draw),
                (random.Random, "seed", self._on_seed),
                (builtins, "open", self._on_file),
                (io, "open", self._on_file),
                (os, "stat", self._on_file),
                (os, "getcwd", self._on_working_folder),
            ):
                stack.enter_context(_observed(holder, name, note))
            stack.enter_context(_observed(tempfile, "_sanitize_params", self._on_temporary_file))
            stack.callback(use_runtime, use_runtime(cast(Runtime, _AbsentRuntime(self.findings))))
            stack.callback(self._check_global_generators, _global_generator_seeds())
            yield

    def _on_variable(self, environ: object, name: str) -> None:
        # Going through the environment reads every variable, without meaning any of them in particular.
        if _line_of(_calling_frame()) not in self._listing_lines:
            read_notes.read_by_template.add(os.fsdecode(name))
        if name in (*self._varying, "PWD") or str(name).startswith(CONTEXT_PREFIX):
            self.findings.append(f"reads {name}")

    def _on_environment(self, *_: object) -> None:
        self._listing_lines.add(_line_of(_calling_frame()))
        self._find("lists the environment", reviewed.LISTS_THE_ENVIRONMENT)

    def _on_file(self, file: object, *_: object) -> None:
        if isinstance(file, str | Path):
            path = os.path.normpath(Path(self._folder, file))
            if path.startswith(self._folder):
                self.sought.add(path.removeprefix(self._folder))
            elif not (libraries.is_installed_file(path) or path.startswith(SYSTEM_FOLDERS)):
                self.consulted.setdefault(path, version_of(path))

    def _on_working_folder(self) -> None:
        # It is `tempfile`'s last resort, and where `inspect` supposes that code with no file is.
        if not any(
            frame.f_globals.get("__name__") in ("tempfile", "inspect") for frame, _ in islice(walk_stack(None), 6)
        ):
            self._find("asks for its working folder", reviewed.ASKS_FOR_ITS_FOLDER)

    def _on_draw(self, size: int) -> None:
        self._find("draws random bytes", reviewed.USES_RANDOMNESS)

    def _on_seed(self, generator: random.Random, seed: object = None, *_: object) -> None:
        if seed is None:
            self.generators.add(generator)
        else:
            # Nothing tells a constant from the time or the pid.
            self._find("seeds a random generator", reviewed.USES_RANDOMNESS)

    def _on_temporary_file(self, *_: object) -> None:
        self._find("makes a temporary file", reviewed.MAKES_TEMPORARY_FILES)

    def _find(self, deed: str, excused: tuple[str, ...]) -> None:
        module = _calling_frame().f_globals.get("__name__", "")
        if not reviewed.is_among(module, excused):
            self.findings.append(f"{deed} in {module}")

    def _check_global_generators(self, before: dict[str, object]) -> None:
        seeds = _global_generator_seeds()
        if any(seeds[name] != state for name, state in before.items()) or "fixed" in seeds.values():
            self.findings.append("seeds or draws from a library's own generator")

    def _check_modules(self, names: set[str], began: float) -> None:
        for name in names:
            if (file := libraries.file_of(name)) is None:
                continue
            if not libraries.is_installed_file(file):
                self.findings.append(f"imports {file}, which may be edited")
            elif not (reviewed.is_among(name, reviewed.NOTES_ITS_START) or libraries.is_python_or_rayflow(file)):
                for key, value in list(object.__getattribute__(sys.modules[name], "__dict__").items()):
                    if _tells_of_this_process(value, began):
                        self.findings.append(f"keeps its process's id or start in {name}.{key}")

    def _check_numpy_generators(self) -> None:
        """Look for NumPy generators that this import made. The collector lists no earlier ones, which are frozen."""
        if numpy_random := sys.modules.get("numpy.random"):
            gc.collect()
            made = (one for one in gc.get_objects() if issubclass(type(one), numpy_random.BitGenerator))
            if any(one is not numpy_random.get_bit_generator() for one in made):
                self.findings.append("keeps a NumPy generator")

    def _check_resources(self) -> None:
        if psutil.Process().children():
            self.findings.append("starts a process")
        # Some libraries, such as OpenBLAS, stop their threads at a fork and start them again when they are needed.
        if threading.active_count() == 1:
            if (pid := os.fork()) == 0:
                os._exit(0)
            os.waitpid(pid, 0)
        if not has_one_thread(timeout=0.2):
            self.findings.append("starts a thread")
        if any(line.split()[1] == "rw-s" for line in Path("/proc/self/maps").read_text().splitlines()):
            self.findings.append("maps shared memory")
        self.files.clear()
        for descriptor, path in _open_descriptors().items() - self._descriptors.items():
            is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_read_only and stat.S_ISREG(os.fstat(descriptor).st_mode) and not path.startswith("/proc/"):
                self.files[descriptor] = path, os.lseek(descriptor, 0, os.SEEK_CUR)
            elif path not in STATELESS_DEVICES:
                # A library that has initialised CUDA holds /dev/nvidiactl, and so ends here too.
                self.findings.append(f"keeps {path} open")


def has_one_thread(timeout: float) -> bool:
    """Whether this is the only thread, after waiting a moment for any that was told to end."""
    deadline = time.monotonic() + timeout
    while len(threads := os.listdir("/proc/self/task")) > 1:  # noqa: PTH208
        with suppress(OSError):
            names = (Path("/proc/self/task", thread, "comm").read_text().strip() for thread in threads)
            if sum(name not in EXPENDABLE_THREADS for name in names) == 1:
                break
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def _global_generator_seeds() -> dict[str, object]:
    """The states of the generators that each fork reseeds. One that was given a small seed is "fixed"."""
    seeds: dict[str, object] = {}
    if numpy_random := sys.modules.get("numpy.random"):
        _, key, position, *_ = numpy_random.get_state()
        is_untouched = numpy_random.get_bit_generator().seed_seq is not None and position == len(key) - 1
        seeds["numpy"] = "drawn" if is_untouched else "fixed"
    if torch := sys.modules.get("torch"):
        seed = torch.initial_seed()
        is_untouched = seed >= 2**32 and torch.get_rng_state().equal(torch.Generator().manual_seed(seed).get_state())
        seeds["torch"] = seed if is_untouched else "fixed"
    return seeds


def _tells_of_this_process(value: object, began: float) -> bool:
    if type(value) is int and value == os.getpid() > 1024:
        return True
    if type(value) in (int, float):
        return int(began) <= cast(float, value) <= time.time()
    if issubclass(type(value), date) or (type(value) is str and len(value) < 300):
        return any(day in str(value) for day in _spellings_of_day(int(began)))
    return False


@cache
def _spellings_of_day(moment: int) -> set[str]:
    days = (time.localtime(moment), time.gmtime(moment))
    return {time.strftime(form, day) for day in days for form in ("%Y-%m-%d", "%Y%m%d")}


def version_of(path: str) -> tuple[int, ...]:
    """What tells one version of a file from another. It is empty for none, and of a folder only existence counts."""
    try:
        status = _stat(path)
    except (OSError, ValueError):
        return ()
    return (0,) if stat.S_ISDIR(status.st_mode) else (status.st_ino, status.st_size, status.st_mtime_ns)


def _calling_frame() -> FrameType:
    """The innermost frame that is a library's."""
    frame = sys._getframe(1)
    while frame.f_back and _is_bystander(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return frame


def _line_of(frame: FrameType) -> tuple[CodeType, int]:
    return frame.f_code, frame.f_lineno


def _is_bystander(module: str) -> bool:
    package = libraries.package_of(module)
    return package in sys.stdlib_module_names or package == "rayflow"


@contextmanager
def _observed(holder: Any, name: str, note: Callable[..., None]) -> Iterator[None]:
    """Watch the calls of a function for a while. A library may keep the wrapper, so that goes on working."""
    original, is_watching = getattr(holder, name), True

    def observing(*arguments: Any, **options: Any) -> Any:
        if is_watching:
            note(*arguments, *options.values())
        return original(*arguments, **options)

    setattr(holder, name, observing)
    try:
        yield
    finally:
        is_watching = False
        if getattr(holder, name) is observing:
            setattr(holder, name, original)


def _open_descriptors() -> dict[int, str]:
    found = {}
    for link in list(Path("/proc/self/fd").iterdir()):
        with suppress(FileNotFoundError):  # That of the listing itself.
            found[int(link.name)] = str(link.readlink())
    return found
