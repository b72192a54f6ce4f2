"""The project as a result depends on it: by paths from the snapshot's root, wherever an attempt's copy lies."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from importlib.machinery import all_suffixes

from rayflow.sdk.runtime import TaskRuntime

# Stands for the root in keys.
ROOT_MARK = "\0project"
FOLDER = "folder"
MODULE_ENDINGS = tuple(all_suffixes())


class Project:
    """Gives the states of the project's files, folders and modules.

    A state is empty for what does not exist. In `dag.test()` there is no root, and so no path is within it.
    """

    def __init__(self, runtime: TaskRuntime) -> None:
        self._runtime = runtime
        self.folder = folder = runtime.working_folder()
        self.root = str(folder.root or "")
        self.spellings = folder.spellings
        # The digests of files that were written as the DAG's file loaded, and so are not as in the snapshot.
        self.rewritten: dict[str, str] = {}

    @cached_property
    def files(self) -> Mapping[str, str]:
        return self._runtime.snapshot_files()

    @cached_property
    def folders(self) -> Mapping[str, set[str]]:
        """The names in each folder. Those of folders end in a slash."""
        folders: dict[str, set[str]] = defaultdict(set)
        for file in self.files:
            folder, _, name = file.rpartition("/")
            while name not in folders[folder]:
                folders[folder].add(name)
                if not folder:
                    break
                folder, _, last = folder.rpartition("/")
                name = f"{last}/"
        return dict(folders)

    @cached_property
    def _places_by_module(self) -> Mapping[str, list[str]]:
        places = defaultdict(list)
        for folder, names in self.folders.items():
            for name in names:
                if name.endswith(("/", *MODULE_ENDINGS)):
                    stem = name.removesuffix("/").partition(".")[0]
                    places[folder.rpartition("/")[2] if stem == "__init__" else stem].append(f"/{folder}/{name}")
        return places

    def name_of(self, path: str) -> str | None:
        """Return the path from the root, given an absolute and normal one. None if it is outside."""
        for spelling in self.spellings:
            if path == spelling or path.startswith(f"{spelling}/"):
                return path[len(spelling) + 1 :]
        return None

    def relocate(self, text: str) -> str:
        for spelling in self.spellings:
            text = text.replace(spelling, ROOT_MARK)
        return text

    def shown(self, name: str) -> str:
        """Return a file's path as the author knows it."""
        if self.folder.is_project:
            return os.path.relpath(f"{self.root}/{name}", self.folder.path)
        return name or "."

    def file_state(self, name: str) -> str:
        return self.rewritten.get(name) or self.files.get(name) or (FOLDER if name in self.folders else "")

    def listing_state(self, name: str) -> str:
        return repr(sorted(self.folders[name])) if name in self.folders else ""

    def tree_state(self, name: str) -> str:
        if name not in self.folders:
            return self.file_state(name)
        prefix = f"{name}/" if name else ""
        within = sorted(item for item in {**self.files, **self.rewritten}.items() if item[0].startswith(prefix))
        return hashlib.sha256(ascii(within).encode()).hexdigest()

    def module_state(self, module: str) -> str:
        """Return the places that could give a module of that name, whatever is on `sys.path`."""
        ending = "/" + module.replace(".", "/")
        places = self._places_by_module.get(module.rpartition(".")[2], ())
        return "\n".join(sorted(place for place in places if f"{ending}/" in place or f"{ending}." in place))
