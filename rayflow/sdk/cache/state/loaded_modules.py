"""The author's modules that were loaded before a task began, as they then were."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from types import ModuleType
from typing import Any, NamedTuple

from rayflow.sdk import code_analysis
from rayflow.sdk.cache.state.project import Project

# What the import system and the warnings module keep among a module's globals.
MACHINERY = frozenset({"__builtins__", "__cached__", "__loader__", "__path__", "__spec__", "__warningregistry__"})


class _Scan(NamedTuple):
    """What was found among the modules of a process, so that its forks look only at those that came later."""

    own: list[str]
    size: int
    last: str


_scan: _Scan | None = None


def scan_before_forks() -> None:
    global _scan
    if _scan is None or _scan.size != len(sys.modules):
        _scan = _Scan(
            [name for name, _ in _own_among(list(sys.modules))], len(sys.modules), next(reversed(sys.modules))
        )


def _own_among(names: Iterable[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    for name in names:
        module = sys.modules.get(name)
        # Asking a library's module for an attribute may make it load itself.
        namespace = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        if name != "__main__" and _is_own(namespace):
            yield name, namespace


def _candidates() -> list[str]:
    """Return the modules that may be the author's. A fork that looked at each library's would copy its pages."""
    if _scan:
        with suppress(RuntimeError):  # Another thread is importing.
            later = list(takewhile(_scan.last.__ne__, reversed(sys.modules)))
            if len(later) == len(sys.modules) - _scan.size:
                return [*_scan.own, *reversed(later)]
    return list(sys.modules)


class LoadedModules:
    def __init__(self, project: Project) -> None:
        self._project = project
        self.namespaces: dict[str, dict[str, Any]] = {}
        self._copies: dict[int, tuple[dict[str, Any], object]] = {}
        for name, namespace in _own_among(_candidates()):
            self.namespaces[name] = self.as_found(namespace)

    def as_found(self, namespace: dict[str, Any]) -> dict[str, Any]:
        """Return a module's globals as they were when first asked for, since a task may bind them anew."""
        if id(namespace) not in self._copies:
            self._copies[id(namespace)] = dict(namespace), namespace
        return self._copies[id(namespace)][0]

    def file_of(self, namespace: Mapping[str, Any]) -> str | None:
        """Return a module's path from the snapshot's root, if it is there."""
        return self._project.name_of(str(namespace.get("__file__")))

    def files(self) -> set[str]:
        return set(filter(None, map(self.file_of, self.namespaces.values())))

    def of_project(self) -> list[dict[str, Any]]:
        """Return the globals of the project's modules, by name. With no snapshot, all of the author's count."""
        namespaces = (self.namespaces[name] for name in sorted(self.namespaces))
        return [one for one in namespaces if not self._project.root or self.file_of(one) is not None]

    def label(self, namespace: Mapping[str, Any], name: str) -> str:
        file = self.file_of(namespace)
        return f"{name} in {self._project.shown(file)}" if file else name

    def members(self, module: str, used: code_analysis.Mentions | None, seen: set[str]) -> Iterator[tuple[str, str]]:
        """Yield what code that mentions these names can reach through the module, each as a module's name and a
        member's.

        An empty member stands for the names that the module has.
        """
        if module in seen or module not in self.namespaces:
            return
        seen.add(module)
        namespace = self.namespaces[module]
        if used is None:
            yield module, ""
        for name in members_used(namespace, used):
            value = namespace[name]
            if issubclass(type(value), ModuleType) and value.__name__ in self.namespaces and used:
                yield from self.members(value.__name__, None if name in used.wholes else used, seen)
            else:
                yield module, name


def members_used(namespace: Mapping[str, Any], used: code_analysis.Mentions | None) -> list[str]:
    # A module's own `__getattr__` may answer for any name.
    names = namespace.keys() if used is None else namespace.keys() & {*used.names, "__getattr__"}
    return sorted(names - MACHINERY)


def _is_own(namespace: Mapping[str, Any]) -> bool:
    if isinstance(file := namespace.get("__file__"), str):
        return file.startswith("/") and code_analysis.is_own_file(file)
    # A namespace package. Rayflow's loader gives the author's a plain list.
    places = namespace.get("__path__")
    return type(places) is list and any(code_analysis.is_own_file(f"{place}/") for place in places)
