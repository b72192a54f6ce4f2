"""Recording what an attempt reads, imports and starts."""

import json
import os
import re
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType
from typing import Any

from rayflow.model.masking import is_sensitive
from rayflow.sdk import code_analysis, read_notes
from rayflow.sdk.cache.state.object_state import version_of
from rayflow.sdk.cache.state.outside_files import OUTSIDE
from rayflow.sdk.cache.state.project import Project
from rayflow.sdk.cache.tracing import hooks
from rayflow.sdk.cache.tracing.callers import Caller, find_caller
from rayflow.sdk.cache.tracing.file_reads import FileReads
from rayflow.sdk.cache.tracing.import_reads import ImportListener, ImportReads
from rayflow.sdk.cache.tracing.inotify import OpenedFiles
from rayflow.sdk.files.data import Dir, File
from rayflow.sdk.read_notes import Kind
from rayflow.sdk.runtime import TaskRuntime

# Libraries run these to learn about the machine, as scikit-learn does to count its cores.
MACHINE_PROBES = frozenset({"file", "ldconfig", "lscpu", "nvidia-smi", "sysctl", "uname"})
# These go through the whole environment only to find their own settings, which say how to fetch and not what.
LOOKING_FOR_THEIR_OWN = frozenset({"aiobotocore", "aiohttp", "botocore", "fsspec", "httpx", "requests", "s3fs", "tqdm"})
CONTEXT_VARIABLE = re.compile(r"AIRFLOW_CTX_\w+")
ABSOLUTE_PATH = re.compile(r"(?<![\w.:/])/[^\s'\";|&<>()]+")
# The kernel's queue is emptied after this many opens, well before it overflows.
OPENS_PER_COLLECTION = 1000
# What a fork can tell its parent that the whole snapshot does not cover.
TOLD_BY_FORKS = (Kind.DATA, Kind.VARIABLE, Kind.CONNECTION, Kind.SETTING, Kind.RUN, Kind.ENVIRONMENT, *OUTSIDE)


class Recording:
    def __init__(self, project: Project, runtime: TaskRuntime, on_import: ImportListener | None = None) -> None:
        # In the order that they were first read. A state of None is that from before the task began.
        self.reads: dict[tuple[Kind, str], str | None] = {}
        self.files = FileReads(project, runtime, self.add)
        # Why its result must not be kept, if it must not.
        self.problem: str | None = None
        # The `AIRFLOW_CTX_*` variables that its commands and texts name.
        self.context_variables: set[str] = set()
        # Those of the files and folders elsewhere whose versions are in the key.
        self.counted_urls: set[str] = set()
        self.has_used_network = self.has_run_command = False
        self._project = project
        self._imports = on_import and ImportReads(self.add, on_import)
        self._pid = os.getpid()
        self._kernel: OpenedFiles | None = None
        self._modules: set[str] = set()
        self._opens = 0
        self._listing_lines: set[tuple[CodeType, int]] = set()

    def add(self, kind: Kind, name: str, state: str | None = None) -> None:
        if (kind, name) not in self.reads:
            self.reads[kind, name] = state
            if kind in TOLD_BY_FORKS and os.getpid() != self._pid and name not in self.files.guessed:
                read_notes.tell_parent(kind, name)

    def note_unseen(self, reason: str) -> None:
        """Note that the task may have read more than was seen, so that the whole project counts."""
        self.add(Kind.PROJECT, reason)

    @property
    def unseen(self) -> str | None:
        return next((name for kind, name in list(self.reads) if kind is Kind.PROJECT), None)

    def mention(self, texts: Iterable[str]) -> None:
        """Note the paths and variables that compiled code or a subprocess may be given in these."""
        for text in texts:
            self.context_variables.update(CONTEXT_VARIABLE.findall(text))
            if text.startswith("/"):  # It may have spaces in it.
                self.files.on_mention(text)
            for path in ABSOLUTE_PATH.findall(text):
                self.files.on_mention(path)

    @contextmanager
    def watching_python(self) -> Iterator[None]:
        files = self.files
        handlers: hooks.Handlers = {
            "open": self._on_open,
            "stat": files.on_stat,
            "exec": self._on_exec,
            "import": self._on_load,
            **(self._imports.handlers() if self._imports else {}),
            "getenv": self._on_variable,
            "environ": self._on_environment,
            "sqlite3.connect": self._on_database,
            "socket.connect": self._on_connect,
            "subprocess.Popen": lambda program, arguments, *_: self._on_command(arguments),
            "os.system": lambda command: self._on_command([command]),
            "fork_exec": lambda arguments, _: self._on_command(arguments[0]),
            "note": self._on_note,
            "error": self._on_error,
            **dict.fromkeys(("os.listdir", "os.scandir"), files.on_listing),
            **dict.fromkeys(("os.rename", "os.link", "os.symlink"), files.on_move),
            "os.mkdir": files.on_made,
            "tempfile.mkdtemp": files.on_temporary,
            "tempfile.mkstemp": files.on_temporary,
            **dict.fromkeys(("os.posix_spawn", "os.exec"), lambda program, arguments, _: self._on_command(arguments)),
            **dict.fromkeys(("os.fork", "os.forkpty"), lambda: self.note_unseen("it started a process")),
            **dict.fromkeys(("ctypes.dlopen", "ctypes.dlsym"), self._on_foreign_call),
        }
        read_notes.listeners.append(lambda *note: hooks.report("note", note))
        try:
            with hooks.hooked(handlers):
                yield
        finally:
            read_notes.listeners.pop()

    @contextmanager
    def watching_kernel(self, modules: set[str]) -> Iterator[None]:
        """Catch what compiled code opens in the project. These modules are loaded, and their code counts otherwise."""
        project = self._project
        if not project.root:
            yield
            return
        self._kernel, self._modules = OpenedFiles(project.root, project.folders), modules
        try:
            yield
        finally:
            self.take_kernel_events()
            self._kernel.close()
            self._kernel = None

    def take_kernel_events(self) -> None:
        """Note the files that have been opened so far, and that Python was not seen to open."""
        if (kernel := self._kernel) is None:
            return
        # A fork would take the events from its parent.
        if os.getpid() == self._pid:
            kernel.collect()
        if not kernel.is_complete:
            self.note_unseen("its node could not tell which files it opened")
        project = self._project
        for name in list(kernel.opened):
            if name in project.files and name not in self.files.explained and name not in self._modules:
                self.add(Kind.FILE, name)
            elif name in project.folders and name not in self.files.explained:
                self.add(Kind.LISTING, name)

    def _on_note(self, kind: Kind, name: str, state: str | None) -> None:
        if kind is Kind.DATA and (kind, name) not in self.reads:
            is_folder, url, conn_id = json.loads(name)
            if any(f"{url}/".startswith(f"{counted.rstrip('/')}/") for counted in self.counted_urls):
                return
            state = version_of((Dir if is_folder else File)(url, conn_id))
        self.add(kind, name, state)

    def _on_error(self, error: Exception) -> None:
        self.problem = self.problem or f"recording what it read raised {type(error).__name__}"

    def _on_open(self, file: Any, mode: str | None, flags: int) -> None:
        self.files.on_open(file, mode, flags)
        self._opens += 1
        if self._kernel and not self._opens % OPENS_PER_COLLECTION and os.getpid() == self._pid:
            self._kernel.collect()

    def _on_exec(self, code: Any) -> None:
        """Note the file of code that runs, which may come from a cache without that file being opened."""
        file = code.co_filename if isinstance(code, CodeType) else ""
        if file.startswith("/") and code_analysis.is_own_file(file):
            self.files.on_use(file)

    def _on_load(self, module: str, file: str | None, *_: object) -> None:
        """Note the import of a compiled module, the only kind whose event has a file."""
        if file and code_analysis.is_own_file(file):
            self.files.on_use(file)
            self.note_unseen("it imported a compiled module of its own")

    def _on_database(self, database: Any) -> None:
        file = os.fsdecode(database).removeprefix("file:").partition("?")[0]
        if file and file != ":memory:":
            self.files.on_database(file)

    def _on_connect(self, connection: socket.socket, _: object) -> None:
        # A datagram socket is connected to learn the machine's own address, and a Unix one to reach a local helper.
        if connection.type == socket.SOCK_STREAM and connection.family != socket.AF_UNIX:
            self.has_used_network |= find_caller()[0] in (Caller.AUTHOR, Caller.LIBRARY, Caller.INCIDENTAL)

    def _on_foreign_call(self, *_: object) -> None:
        if find_caller()[0] is Caller.AUTHOR:
            self.note_unseen("it called a C library")

    def _on_command(self, command: Any) -> None:
        words = [os.fsdecode(word) for word in (command if isinstance(command, list | tuple) else [command])]
        text, caller = " ".join(words), find_caller()[0]
        # A library may start its probe through a shell.
        program = Path((text.removeprefix("/bin/sh -c ").split() or [""])[0]).name
        if caller is Caller.LOADING_LIBRARY or "resource_tracker" in text:
            return
        if caller is not Caller.AUTHOR and program in MACHINE_PROBES:
            return
        self.note_unseen("it started a process")
        # A pool's or a DataLoader's worker is started this way where it is not forked.
        self.has_run_command |= "multiprocessing" not in text and "loky" not in text
        self.mention([text])

    def _on_variable(self, arguments: tuple[Any, ...], options: object) -> None:
        name = os.fsdecode(arguments[1]) if isinstance(arguments[1], str | bytes) else ""
        if (Kind.ENVIRONMENT, name) in self.reads and name != "RAY_ADDRESS":
            return
        caller, frame = find_caller()
        if name == "RAY_ADDRESS" and caller in (Caller.LIBRARY, Caller.RAYFLOW):  # As `ray.init` begins.
            self.note_unseen("it started Ray work")
        # Copying the environment reads every variable, without meaning any of them in particular.
        if (frame.f_code, frame.f_lineno) in self._listing_lines:
            return
        if caller is Caller.AUTHOR:
            self.add(Kind.ENVIRONMENT, name)
        elif caller is Caller.LIBRARY or (caller is Caller.LOADING_LIBRARY and not is_sensitive(name)):
            self.add(Kind.GIVEN_ENVIRONMENT, name)

    def _on_environment(self, *_: object) -> None:
        caller, frame = find_caller()
        self._listing_lines.add((frame.f_code, frame.f_lineno))
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if caller is Caller.AUTHOR or (caller is Caller.LIBRARY and package not in LOOKING_FOR_THEIR_OWN):
            self.add(Kind.ENVIRONMENT_NAMES, "")
