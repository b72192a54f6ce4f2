"""Reading import statements and names from bytecode, for the proofs."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import resolve_name
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from rayflow.sdk.bytecode import Operation, operations

NAME_LOADS = frozenset({"LOAD_DEREF", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME"})
NAME_STORES = frozenset({"STORE_DEREF", "STORE_FAST", "STORE_GLOBAL", "STORE_NAME"})


class Unproved(Exception):
    """Its text says what the proof does not know."""


class ImportStatement(NamedTuple):
    # With leading dots if it is relative.
    module: str
    # By the name that is bound: the path to its value from the top-level package or, after `from`, from the module.
    bindings: dict[str, tuple[str, ...]]
    is_from: bool
    is_star: bool
    # The position of the first operation after it.
    end: int


def matches(found: Sequence[Operation], start: int, *names: str) -> bool:
    """Whether these operations stand at `start`, and are reached only from the one before."""
    following = found[start : start + len(names)]
    return tuple(one.name for one in following) == names and not any(one.is_jump_target for one in following)


def constant_key(found: Sequence[Operation], position: int) -> Any:
    """The key, if what was loaded at `position` is used only as in `loaded["key"]`. Otherwise None."""
    return found[position + 1].argument if matches(found, position + 1, "LOAD_CONST", "BINARY_SUBSCR") else None


def import_at(found: Sequence[Operation], position: int) -> ImportStatement:
    """Read the statement whose IMPORT_NAME stands at `position`."""
    level, names, module = (one.argument for one in found[position - 2 : position + 1])
    if names == ("*",):
        return ImportStatement("." * level + module, {}, True, True, position + 2)
    bindings: dict[str, tuple[str, ...]] = {}
    path: tuple[str, ...] = ()
    for _ in names or [module]:
        position += 1
        while found[position].name not in NAME_STORES:
            if found[position].name == "IMPORT_FROM":
                path += (found[position].argument,)
            position += 1
        bindings[found[position].argument], path = path, ()
    return ImportStatement("." * level + module, bindings, bool(names), False, position + 1)


def leading_imports(code: CodeType) -> Iterator[str]:
    """The modules that it imports before it does anything else."""
    found, position = operations(code), 0
    while position < len(found):
        if matches(found, position, "LOAD_CONST", "LOAD_CONST", "IMPORT_NAME"):
            statement = import_at(found, position + 2)
            yield statement.module
            position = statement.end
        elif matches(found, position, "LOAD_CONST", "STORE_NAME"):  # Such as the docstring.
            position += 2
        elif found[position].name in ("COPY_FREE_VARS", "MAKE_CELL", "POP_TOP", "SETUP_ANNOTATIONS"):
            position += 1
        else:
            return


class Imported:
    """What the import statements of some code bind."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._package = namespace.get("__package__")
        self._paths: dict[str, list[tuple[ModuleType, tuple[str, ...]]]] = defaultdict(list)

    def add(self, statement: ImportStatement) -> None:
        try:
            name = resolve_name(statement.module, self._package)
            sys.modules[name]
            module = sys.modules[name if statement.is_from else name.partition(".")[0]]
        except (ImportError, KeyError):
            raise Unproved(f"{statement.module} is not loaded") from None
        if statement.is_star:
            self._paths["*"].append((module, ()))
        for bound, path in statement.bindings.items():
            self._paths[bound].append((module, path))

    def values_of(self, name: str) -> list[Any]:
        """All that the name may stand for, in whichever scope."""
        modules = (module for module, _ in self._paths["*"])
        values = [member(module, name) for module in modules if name in getattr(module, "__all__", vars(module))]
        for value, path in self._paths[name]:
            for part in path:
                value = member(value, part)
            values.append(value)
        return values


def member(holder: Any, name: str) -> Any:
    """Without running a module's `__getattr__`, unless it is one of Rayflow's."""
    if isinstance(holder, ModuleType) and holder.__name__.partition(".")[0] not in ("rayflow", "airflow"):
        if name in vars(holder):
            return vars(holder)[name]
    elif hasattr(holder, name):
        return getattr(holder, name)
    raise Unproved(f"{name} was not found")
