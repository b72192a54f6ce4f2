"""Which modules a task asks for by name, and how much of each it can then use."""

import sys
from collections.abc import Callable
from importlib.util import resolve_name
from types import FrameType
from typing import Any

from rayflow.sdk.cache.tracing.callers import Caller, origin_of
from rayflow.sdk.cache.tracing.hooks import Handlers
from rayflow.sdk.code_analysis import Mentions, mentions
from rayflow.sdk.read_notes import Kind

# Given a module's name, and what the code that imports it mentions, or None if that may use any of the module.
ImportListener = Callable[[str, Mentions | None], None]


class ImportReads:
    def __init__(self, add: Callable[[Kind, str], None], on_import: ImportListener) -> None:
        self._add, self._on_import = add, on_import
        self._visited: set[tuple[object, ...]] = set()

    def handlers(self) -> Handlers:
        return {
            "__import__": self._on_builtin_import,
            "import_module": self._on_import_module,
            "pickle.find_class": self._on_unpickling,
        }

    def _on_builtin_import(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        given = dict(zip(("name", "globals", "locals", "fromlist", "level"), arguments, strict=False)) | options
        name, members, frame = given.get("name"), given.get("fromlist"), _importing_frame()
        # Pickling imports a module only to check a name, and compiled code gives an empty list.
        if not isinstance(name, str) or members == [] or frame.f_globals.get("__name__") == "pickle":
            return
        if level := given.get("level"):
            if not (package := (given.get("globals") or {}).get("__package__")):
                return
            name = resolve_name("." * level + name, package)
        if not _is_authors(frame):
            self._on_import(name, None)
        elif (visit := (frame.f_code, id(frame.f_globals), frame.f_lasti, name)) not in self._visited:
            self._visited.add(visit)
            self._on_authors_import(name, tuple(members or ()), frame)

    def _on_authors_import(self, name: str, members: tuple[str, ...], frame: FrameType) -> None:
        used, top = mentions(frame.f_code), name.partition(".")[0]
        self._add(Kind.PACKAGE, top)
        for module in (name, *(f"{name}.{member}" for member in members if member != "*")):
            self._add(Kind.MODULE, module)
        is_called = "__import__" in used.names
        if frame.f_code.co_name == "<module>":
            # Whatever imports this module can go on to use any of what it has bound.
            used = used._replace(wholes=used.wholes.union(members or [name.rpartition(".")[2]]))
        # `import a.b` binds `a`.
        for module in [name] if members else dict.fromkeys((name, top)):
            is_whole = is_called or "*" in members or (not members and module.rpartition(".")[2] in used.wholes)
            self._on_import(module, None if is_whole else used)

    def _on_import_module(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        given = dict(zip(("name", "package", "level"), arguments, strict=False)) | options
        if not isinstance(name := given.get("name"), str):
            return
        name = resolve_name("." * given.get("level", 0) + name, given.get("package"))
        if _is_authors(_importing_frame()):
            self._add(Kind.PACKAGE, name.partition(".")[0])
            self._add(Kind.MODULE, name)
        self._on_import(name, None)

    def _on_unpickling(self, module: str, name: str) -> None:
        self._on_import(module, Mentions((), frozenset(name.split(".")), (), frozenset()))


def _importing_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") in (__package__, "importlib"):
        frame = frame.f_back
    return frame


def _is_authors(frame: FrameType) -> bool:
    return origin_of(frame.f_code.co_filename) is Caller.AUTHOR
