"""Bytecode in one form for every Python release, and what the names in it stand for."""

import dis
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from importlib.util import resolve_name
from types import CodeType, ModuleType
from typing import Any, NamedTuple

# They neither compute nor reach anything.
PADDING = frozenset({"CACHE", "EXTENDED_ARG", "KW_NAMES", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME"})
SPELLINGS = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_CLASSDEREF": "LOAD_DEREF",
    "LOAD_FROM_DICT_OR_DEREF": "LOAD_DEREF",
    "LOAD_SMALL_INT": "LOAD_CONST",
}
PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
NAME_LOADS = frozenset({"LOAD_DEREF", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME"})
NAME_STORES = frozenset({"STORE_DEREF", "STORE_FAST", "STORE_GLOBAL", "STORE_NAME"})


class Unproved(Exception):
    """Its text says what the proof does not know."""


class Operation(NamedTuple):
    name: str
    argument: Any
    line: int | None
    column: int | None
    # Whether it can be reached from elsewhere than the operation before it.
    is_jump_target: bool


class ImportStatement(NamedTuple):
    # With leading dots if it is relative.
    module: str
    # By the name that is bound: the path to its value from the top-level package or, after `from`, from the module.
    bindings: dict[str, tuple[str, ...]]
    is_from: bool
    is_star: bool
    # The position of the first operation after it.
    end: int


@lru_cache(maxsize=4096)
def _operations(code: CodeType, file: str) -> tuple[Operation, ...]:
    found, is_target = [], False
    for one in dis.get_instructions(code):
        is_target = is_target or one.is_jump_target
        if one.opname in PADDING:
            continue
        name, argument = SPELLINGS.get(one.opname, one.opname), one.argval
        if name == "CALL_INTRINSIC_1":
            name = one.argrepr.removeprefix("INTRINSIC_")
        elif name == "BINARY_OP" and one.argrepr == "[]":
            name = "BINARY_SUBSCR"
        elif name == "BINARY_OP" and one.argrepr.endswith("="):
            name = "INPLACE_OP"
        line, column = (one.positions.lineno, one.positions.col_offset) if one.positions else (None, None)
        for part in zip(PAIRS[name], argument, strict=True) if name in PAIRS else [(name, argument)]:
            found.append(Operation(*part, line, column, is_target))
            is_target = False
    return tuple(found)


def operations(code: CodeType) -> tuple[Operation, ...]:
    return _operations(code, code.co_filename)


def with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner_code(constant)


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
