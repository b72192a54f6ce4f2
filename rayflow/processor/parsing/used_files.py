"""The files of a snapshot that a DAG's code is made of, so that an edit of one gives the DAG a new version.

They are those that its file read as it loaded, and whatever those import or name, as a template or a script.
"""

import hashlib
import os
import re
import stat
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

from rayflow.sdk.bytecode import import_statements, with_inner_code
from rayflow.sdk.definitions.dag import DAG

# These may name further files.
SCRIPTS_AND_TEMPLATES = (".bash", ".hql", ".html", ".j2", ".jinja", ".jinja2", ".sh", ".sql", ".tpl")
IMPORTING_FUNCTIONS = frozenset({"__import__", "import_module", "import_string", "resolve_name"})
_WORD = re.compile(r"[\w./-]+")
_RUN_AS_MODULE = re.compile(r"-m\s+([\w.]+)")


class UsedFiles:
    def __init__(self, root: Path, file: str, read: Iterable[Path]) -> None:
        """Find the files that all of a file's DAGs use. Its code must be loaded, since it may extend `sys.path`."""
        self._root = root
        # The last part of each path that was looked for. A file of such a name that appears may be used too.
        self.sought: set[str] = set()
        self._digests: dict[Path, str] = {}
        self._words: set[str] = set()
        self._folders: set[Path] = set()
        self._children: dict[str, list[Path]] = defaultdict(list)
        self._import_roots = [place for place in map(Path, sys.path) if place.is_relative_to(root)]
        for folder in (*(root / file).parents, *self._import_roots, root / "include"):
            self._add_folder(folder)
        self._unread = [root / file, *read]
        self._follow()

    def digest_for(self, dag: DAG) -> str:
        """Digest the files that a DAG uses: those of its file, and those that its own tasks' fields name."""
        shared = dict(self._digests), set(self._words)
        for text in _texts([dag.template_searchpath, *(task._templated_values() for task in dag.tasks)], set()):
            self._add_text(text)
        self._follow(known=shared[1])
        listed = sorted((str(path.relative_to(self._root)), digest) for path, digest in self._digests.items())
        self._digests, self._words = shared
        return hashlib.sha256(ascii(listed).encode()).hexdigest()[:32]

    def _follow(self, known: set[str] | None = None) -> None:
        """Read files and look up their words until nothing is new. `known` words have been looked up in all folders so
        far.
        """
        done = set(known or ())
        while self._unread or len(done) < len(self._words):
            while self._unread:
                self._read(self._unread.pop())
            folders, words = len(self._folders), self._words - done
            for word in sorted(words):  # What one finds can decide how the next is read.
                self._look_up(word)
            done = done | words if len(self._folders) == folders else set()

    def _look_up(self, word: str) -> None:
        """Find the file or folder that a word may name.

        A path may start anywhere, as in $AIRFLOW_HOME/dags/job.sh, so its longest end that exists counts.
        """
        parts = [part for part in word.split("/") if part.strip(".")]
        is_file_name = bool(parts) and "." in parts[-1]
        if is_file_name:
            self.sought.add(parts[-1])
        for start, part in enumerate(parts):
            places = [child.joinpath(*parts[start + 1 :]) for child in self._children.get(part, ())]
            if found := [place for place in places if os.access(place, os.F_OK)]:
                for place in found:
                    if place.is_dir():
                        self._add_folder(place)
                    elif is_file_name or len(parts) > 1:
                        self._unread.append(place)
                return

    def _add_folder(self, folder: Path) -> None:
        if folder not in self._folders and folder.is_relative_to(self._root) and folder.is_dir():
            self._folders.add(folder)
            for child in os.scandir(folder):
                self._children[child.name].append(Path(child.path))

    def _add_text(self, text: str) -> None:
        self._words.update(_WORD.findall(text))
        for module in _RUN_AS_MODULE.findall(text):
            self._add_module(f"{module}.__main__", self._import_roots)

    def _add_module(self, name: str, roots: Iterable[Path]) -> None:
        """Add a module's possible files, with those of the packages that it is in."""
        parts = name.split(".")
        if not all(map(str.isidentifier, parts)):
            return
        self.sought.update(f"{part}.py" for part in parts)
        for place in roots:
            for part in parts:
                place /= part
                self._unread += (place.with_suffix(".py"), place / "__init__.py")

    def _read(self, path: Path) -> None:
        if path in self._digests or not (os.access(path, os.F_OK) and path.is_relative_to(self._root)):
            return
        # A snapshot's own files are read-only. Any other is one that a DAG file has written as it loaded.
        if not stat.S_ISREG(mode := path.stat().st_mode) or mode & stat.S_IWUSR:
            return
        content = path.read_bytes()
        if path.suffix == ".py":
            with suppress(SyntaxError, ValueError, RecursionError):
                code = compile(content, path, "exec", dont_inherit=True)
                content = ascii(_without_positions(code)).encode()
                for inner in with_inner_code(code):
                    self._read_code(inner, path)
        elif path.suffix in SCRIPTS_AND_TEMPLATES:
            self._add_folder(path.parent)
            self._add_text(content.decode(errors="replace"))
        self._digests[path] = hashlib.sha256(content).hexdigest()

    def _read_code(self, code: CodeType, path: Path) -> None:
        for text in _texts(code.co_consts, set()):
            self._add_text(text)
            if not IMPORTING_FUNCTIONS.isdisjoint(code.co_names):
                self._add_module(text.partition(":")[0], self._import_roots)
        for level, module, members in import_statements(code):
            # A script imports from its own folder.
            roots = path.parents[level - 1 : level] if level else [*self._import_roots, path.parent]
            for member in ("", *members):
                self._add_module(f"{module}.{member}".strip("."), roots)


def _without_positions(constant: Any) -> Any:
    """Strip the line numbers from code, so that a comment or an empty line changes nothing."""
    if isinstance(constant, CodeType):
        code = constant
        names = code.co_qualname, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        counts = code.co_flags, code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
        return names, counts, code.co_code, code.co_exceptiontable, list(map(_without_positions, code.co_consts))
    return sorted(map(ascii, constant)) if isinstance(constant, frozenset) else constant


def _texts(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, str | Path):
        yield str(value)
    elif type(value) in (list, tuple, set, frozenset, dict) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item, seen)
