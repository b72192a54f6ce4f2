"""Which of the files that an attempt touches are its inputs."""

import os
import site
import sys
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

from rayflow.sdk.cache.state import outside_files, packages
from rayflow.sdk.cache.state.project import Project
from rayflow.sdk.cache.tracing.callers import Caller, find_caller
from rayflow.sdk.code_analysis import PACKAGE_FOLDER
from rayflow.sdk.read_notes import Kind
from rayflow.sdk.runtime import TaskRuntime

# What is there describes the machine or the moment, or is counted by a package's version.
SYSTEM = ("/proc/", "/sys/", "/dev/", "/run/", "/var/run/", "/tmp/ray/", PACKAGE_FOLDER)
INSTALLED = tuple(f"{folder}/" for folder in (Path(os.__file__).parent, *site.getsitepackages()))
# Resolving the path of a module looks at each of these, which `inspect` does for every module that is loaded.
ABOVE_INSTALLED = frozenset(str(above) for folder in (*INSTALLED, *packages.FOLDERS) for above in Path(folder).parents)
# Here libraries keep their own parts, settings, credentials and downloads. The author's code may read data there too.
IN_HOME = (".aws", ".azure", ".config", ".kube", ".netrc", ".nv", ".ssh", ".triton")
IN_CACHE = ("fontconfig", "huggingface", "matplotlib", "torch")
IN_PREFIX = ("bin/", "etc/", "lib/", "lib64/", "share/")
OF_LIBRARIES = (
    *(f"{Path.home()}/{name}" for name in IN_HOME),
    *(f"{Path.home()}/.cache/{name}/" for name in IN_CACHE),
    *(f"{prefix}/{name}" for prefix in ("", "/usr", "/usr/local", sys.prefix, sys.base_prefix) for name in IN_PREFIX),
)
HIDDEN_IN_HOME = f"{Path.home()}/."
LIBRARIES_IN_TMP = ("/tmp/torchinductor_", "/tmp/matplotlib-")


class FileReads:
    def __init__(self, project: Project, runtime: TaskRuntime, add: Callable[[Kind, str, str | None], None]) -> None:
        self._project, self._add = project, add
        # Paths from the root that Python was seen to open, whether or not that counted.
        self.explained: set[str] = set()
        # Absolute paths of files that the attempt has written, and of folders that it has made.
        self._written: set[str] = set()
        # Files outside the project: those that it is only thought to read, and all that count.
        self.guessed: set[str] = set()
        # SQLite's files, with their sizes and times as the attempt found them.
        self._databases: dict[str, str] = {}
        # Outside the project: the files that Python opened to read, to add to, and to write afresh.
        self._opened: set[str] = set()
        self._appended: set[str] = set()
        self._made: dict[str, None] = {}
        # What `tempfile` has made, and the versions that named paths had before the task.
        self._temporary: set[str] = set()
        self._named: dict[str, str] = {}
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
        if name is None:
            self._note_use_outside(path, flags)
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
        if type(file) is str and file in ABOVE_INSTALLED:
            return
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
            if place := self._place(name):
                self._databases.setdefault(place, outside_files.version(place))
            self.on_use(name)

    def on_move(self, source: Any, target: Any, *_: object) -> None:
        self.on_use(source)
        self.on_made(target)
        if (path := self._place(target)) is not None and self.is_outside(path):
            self._note_use_outside(path, os.O_WRONLY | os.O_TRUNC)

    def on_temporary(self, file: Any) -> None:
        if (path := self._place(file)) is not None:
            self._temporary.add(path)

    def on_made(self, file: Any, *_: object) -> None:
        if (path := self._place(file)) is not None and not Path(path).is_dir():
            self._note_written(path)

    def on_mention(self, path: str) -> None:
        """Note a path outside the project that compiled code or a subprocess may read unseen."""
        if (place := self._place(path)) is None or self._project.name_of(place) is not None:
            return
        self._named.setdefault(place, outside_files.version(place))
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
        # It is not read again, since closing a file gives up all the locks that the process has on it.
        if name in self._databases and outside_files.version(name) != self._databases[name]:
            return True
        return self.was_written(name) or (name in self.guessed and outside_files.OUTSIDE[kind](name) != state)

    def updated(self) -> str | None:
        """Return a file outside the project that the attempt read and then changed, and which so has no digest."""
        changed = (path for path, then in self._databases.items() if outside_files.version(path) != then)
        rewritten = (path for path in list(self._made) if path in self._opened)
        return next(
            (path for path in chain(changed, rewritten) if self.is_outside(path) and self._is_lasting(path)), None
        )

    def left_behind(self, *, by_name_too: bool) -> dict[tuple[Kind, str], str]:
        """Return the states of the files that the attempt has written afresh outside the project.

        One that it only added to or updated, such as a log or a counter, is other tasks' too. With `by_name_too`, a
        path that it names and that has changed is taken for one that compiled code wrote.
        """
        named = self._named.items() if by_name_too else ()
        changed = [path for path, then in named if outside_files.version(path) != then]
        shared, budget, states = {*self._opened, *self._appended, *self._databases}, outside_files.HashBudget(), {}
        for path in [*self._made, *changed][: outside_files.MOST_HASHED_FILES]:
            if path not in shared and self._is_lasting(path) and (size := outside_files.size_of_file(path)):
                kind = Kind.OUTSIDE_CONTENTS if budget.allows(size) else Kind.OUTSIDE_VERSION
                states[kind, path] = outside_files.OUTSIDE[kind](path)
        return states

    def _is_lasting(self, path: str) -> bool:
        """Return whether a file is meant to outlast the attempt, and is no library's own."""
        is_temporary = not self._temporary.isdisjoint([path, *map(str, Path(path).parents)])
        return not (is_temporary or path.startswith((*OF_LIBRARIES, HIDDEN_IN_HOME, *LIBRARIES_IN_TMP)))

    def _note_use_outside(self, path: str, flags: int) -> None:
        if len(self._opened) + len(self._made) > outside_files.MOST_FILES:
            return
        if flags & os.O_APPEND:
            self._appended.add(path)
            return
        is_afresh, access = flags & (os.O_TRUNC | os.O_EXCL), flags & os.O_ACCMODE
        if not is_afresh and access != os.O_WRONLY and path not in self._made:
            self._opened.add(path)
        if access != os.O_RDONLY and find_caller()[0] in (Caller.AUTHOR, Caller.LIBRARY):
            self._made[path] = None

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
        if len(self._met) > outside_files.MOST_FILES:
            return  # Its result will not be kept, and a data set may have millions.
        if path not in self._met:
            is_hashed = self._budget.allows(outside_files.size_of_file(path) or 0)
            kind = Kind.OUTSIDE_CONTENTS if is_hashed else Kind.OUTSIDE_VERSION
            self._met[path] = kind, outside_files.OUTSIDE[kind](path)
        kind, state = self._met[path]
        self._add(kind, path, state)
