"""Which of the files that an attempt touches are its inputs."""

import os
import site
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rayflow.sdk.cache.state import outside_files
from rayflow.sdk.cache.state.project import Project
from rayflow.sdk.cache.tracing.callers import Caller, find_caller
from rayflow.sdk.code_analysis import PACKAGE_FOLDER
from rayflow.sdk.read_notes import Kind
from rayflow.sdk.runtime import TaskRuntime

# What is there describes the machine or the moment, or is counted by a package's version.
SYSTEM = ("/proc/", "/sys/", "/dev/", "/run/", "/var/run/", "/tmp/ray/", PACKAGE_FOLDER)
INSTALLED = tuple(f"{folder}/" for folder in (Path(os.__file__).parent, *site.getsitepackages()))
# Here libraries keep their own parts, settings, credentials and downloads. The author's code may read data there too.
IN_HOME = (".aws", ".azure", ".config", ".kube", ".netrc", ".nv", ".ssh", ".triton")
IN_CACHE = ("fontconfig", "huggingface", "matplotlib", "torch")
IN_PREFIX = ("bin/", "etc/", "lib/", "lib64/", "share/")
OF_LIBRARIES = (
    *(f"{Path.home()}/{name}" for name in IN_HOME),
    *(f"{Path.home()}/.cache/{name}/" for name in IN_CACHE),
    *(f"{prefix}/{name}" for prefix in ("", "/usr", "/usr/local", sys.prefix, sys.base_prefix) for name in IN_PREFIX),
)


class FileReads:
    def __init__(self, project: Project, runtime: TaskRuntime, add: Callable[[Kind, str, str | None], None]) -> None:
        self._project, self._add = project, add
        # Paths from the root that Python was seen to open, whether or not that counted.
        self.explained: set[str] = set()
        # Absolute paths of files that the attempt has written, and of folders that it has made.
        self._written: set[str] = set()
        # Files outside the project: those that it is only thought to read, and all that count.
        self.guessed: set[str] = set()
        self._databases: set[str | None] = set()
        self._met: dict[str, tuple[Kind, str]] = {}
        self._budget = outside_files.HashBudget()
        # What is in the scratch folder is an argument, or the task's own.
        own = (runtime.scratch_folder(), runtime.storage.url.removeprefix("file://"))
        self._ignored = (*SYSTEM, *INSTALLED, *(f"{folder}/" for folder in own))

    def on_open(self, file: Any, mode: str | None, flags: int) -> None:
        if (path := self._place(file)) is None:
            return
        name = self._project.name_of(path)
        is_write = flags & os.O_ACCMODE != os.O_RDONLY
        # An exclusive open fails if the file is there, and the task may then read that one.
        is_made = not os.path.lexists(path) if flags & os.O_EXCL else flags & os.O_TRUNC or (is_write and name is None)
        # What reads source lines for a traceback, or fetches a URL, may as well be given the task's data.
        is_data = not path.endswith(".py")
        if is_made:
            self._note_written(path)
        elif name is not None:
            # A folder is opened in order to flush it, remove it or list it, and a listing is heard of by itself.
            if name not in self._project.folders and not self.was_written(path):
                self._read_within(name, () if is_data else (Caller.INCIDENTAL,), Kind.FILE)
                self.explained.add(name)
            if is_write and not flags & os.O_EXCL:
                self._written.add(path)
        elif self._counts_outside(path, is_data=is_data):
            self._read_outside(path)

    def on_stat(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        file = arguments[0] if arguments else options.get("path")
        if options.get("dir_fd") is not None or (path := self._place(file)) is None or self.was_written(path):
            return
        if (name := self._project.name_of(path)) is not None:
            self._read_within(name, (Caller.INCIDENTAL, Caller.IMPORT_SYSTEM, Caller.LOADING_LIBRARY), Kind.FILE)
        # Resolving a path into the project looks at each folder above it.
        elif not any(f"{root}/".startswith(f"{path}/") for root in self._project.spellings):
            is_file = outside_files.size_of_file(path) is not None
            if is_file and self._counts_outside(path):
                # A library may look at a file before its compiled code reads it.
                self._read_outside(path)
            elif not is_file and find_caller()[0] is Caller.AUTHOR:
                self._add(Kind.OUTSIDE_PRESENCE, path, outside_files.presence(path))

    def on_listing(self, folder: Any) -> None:
        if (path := self._place("." if folder is None else folder)) is None:
            return
        if (name := self._project.name_of(path)) is not None:
            self._read_within(name, (Caller.INCIDENTAL, Caller.IMPORT_SYSTEM, Caller.LOADING_LIBRARY), Kind.LISTING)
            self.explained.add(name)
        elif self._counts_outside(path):
            self._add(Kind.OUTSIDE_LISTING, path, outside_files.listing(path))

    def on_use(self, file: Any) -> None:
        """Note a file that is read by compiled code, run, or given another name."""
        if (path := self._place(file)) is None or self.was_written(path):
            return
        if (name := self._project.name_of(path)) is not None:
            self._add(Kind.TREE if name in self._project.folders else Kind.FILE, name, None)
        elif self._counts_outside(path):
            self._read_outside(path)

    def on_database(self, file: str) -> None:
        """Note a SQLite database that the task opens.

        SQLite reads and writes it unseen, so one elsewhere that changes, as MLflow's does, is an output.
        """
        for name in (file, f"{file}-wal"):
            self._databases.add(self._place(name))
            self.on_use(name)

    def on_move(self, source: Any, target: Any, *_: object) -> None:
        self.on_use(source)
        self.on_made(target)

    def on_made(self, file: Any, *_: object) -> None:
        if (path := self._place(file)) is not None and not Path(path).is_dir():
            self._note_written(path)

    def on_mention(self, path: str) -> None:
        """Note a path outside the project that compiled code or a subprocess may read unseen."""
        if (place := self._place(path)) is None or self._project.name_of(place) is not None:
            return
        if (
            place not in self._met
            and not place.startswith(OF_LIBRARIES)
            and outside_files.size_of_file(place) is not None
        ):
            self.guessed.add(place)
            self._add_outside(place)

    def is_output(self, kind: Kind, name: str, state: str | None) -> bool:
        """Return whether what looked like an input is something that the attempt made."""
        if kind not in outside_files.OUTSIDE:
            return False
        is_written_unseen = name in self.guessed or name in self._databases
        return self.was_written(name) or (is_written_unseen and outside_files.OUTSIDE[kind](name) != state)

    def is_outside(self, path: str) -> bool:
        return (place := self._place(path)) is not None and self._project.name_of(place) is None

    def has_written_in(self, folder: str) -> bool:
        prefix = f"{folder.rstrip('/')}/"
        return prefix.count("/") > 2 and any(f"{path}/".startswith(prefix) for path in self._written)

    def was_written(self, path: str) -> bool:
        if self._project.name_of(path) is not None:
            # Another snapshot may come with files in a folder that this attempt had to make.
            return path in self._written
        while path and path not in self._written:
            path = path.rpartition("/")[0]
        return bool(path)

    def written_within(self) -> list[str]:
        return sorted(filter(None, map(self._project.name_of, self._written)))

    def _note_written(self, path: str) -> None:
        self._written.add(path)
        if (name := self._project.name_of(path)) is not None:
            self.explained.add(name)

    def _place(self, file: Any) -> str | None:
        """Return the absolute path, under the real root if it is the project's. None if it cannot be an input."""
        try:
            path = os.path.abspath(os.fsdecode(file))  # noqa: PTH100
        except (TypeError, OSError):  # A descriptor, or the working folder is gone.
            return None
        if (name := self._project.name_of(path)) is not None:
            return None if "__pycache__" in name else f"{self._project.root}/{name}".rstrip("/")
        is_ignored = f"{path}/".startswith(self._ignored) and not path.startswith("/dev/shm/")
        return None if is_ignored or "-packages/" in path or "\0" in path else path

    def _read_within(self, name: str, unless: tuple[Caller, ...], kind: Kind) -> None:
        if find_caller()[0] not in unless:
            self._add(kind, name, None)

    def _counts_outside(self, path: str, *, is_data: bool = False) -> bool:
        if self.was_written(path):
            return False
        caller, _ = find_caller()
        if caller is Caller.IMPORT_SYSTEM:
            return path.endswith(".py")
        is_library = caller is Caller.LIBRARY or (is_data and caller is Caller.INCIDENTAL)
        return caller is Caller.AUTHOR or (is_library and not path.startswith(OF_LIBRARIES))

    def _read_outside(self, path: str) -> None:
        self.guessed.discard(path)
        self._add_outside(path)

    def _add_outside(self, path: str) -> None:
        if path not in self._met:
            is_hashed = self._budget.allows(outside_files.size_of_file(path) or 0)
            kind = Kind.OUTSIDE_CONTENTS if is_hashed else Kind.OUTSIDE_VERSION
            self._met[path] = kind, outside_files.OUTSIDE[kind](path)
        kind, state = self._met[path]
        self._add(kind, path, state)
