"""What a function refers to, found from its bytecode without running it."""

import inspect
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from importlib.util import resolve_name
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

from rayflow.sdk.bytecode import import_statements, operations, with_inner_code

PACKAGE_FOLDER = f"{Path(__file__).parents[1]}/"
# Ray's libraries, by what they need for their own tasks and actors.
GPU_LIBRARIES, CPU_LIBRARIES = {"train", "tune", "rllib", "serve"}, {"data", "remote", "placement_group", "Pool"}


class Mentions(NamedTuple):
    globals: tuple[str, ...]
    # Attributes among them.
    names: frozenset[str]
    # Each module's name, with leading dots if it is relative.
    imports: tuple[str, ...]
    # What it uses as a whole, and not just to take a named attribute of.
    wholes: frozenset[str]


@cache
def _library_folders() -> tuple[str, ...]:
    folders = {sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()}
    return (*(f"{folder}/" for folder in folders), PACKAGE_FOLDER, "<frozen")


def is_own_file(file: str | None) -> bool:
    """Return whether it is the author's, and not part of Python or of an installed package."""
    return bool(file) and not str(file).startswith(_library_folders()) and "-packages/" not in str(file)


def is_own(value: Any) -> bool:
    if isinstance(value, FunctionType):
        return is_own_file(value.__code__.co_filename)
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    if not isinstance(module, ModuleType):
        return isinstance(value, type)
    return is_own_file(vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None))


@lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    """Return the names that the code uses, with those of the functions and classes within it."""
    steps, names = operations(code), set(code.co_names)
    found_globals = [step.argument for step in steps if step.name in ("LOAD_GLOBAL", "LOAD_NAME")]
    imports = ["." * statement.level + statement.module for statement in import_statements(code)]
    wholes, aliases = set[str](), {}
    for step, following in pairwise(steps):
        if step.name in ("IMPORT_NAME", "IMPORT_FROM") and following.name.startswith("STORE_"):
            aliases[following.argument] = step.argument.rpartition(".")[2]
        elif "LOAD_" in step.name and step.name != "LOAD_CONST":
            takes_attribute = following.name == "LOAD_ATTR" and following.argument != "__dict__"
            if not takes_attribute:
                wholes.add(step.argument)
    for inner in (mentions(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        found_globals += inner.globals
        imports += inner.imports
        names |= inner.names
        wholes |= inner.wholes
    wholes |= {name for alias, name in aliases.items() if alias in wholes}
    return Mentions(
        tuple(dict.fromkeys(found_globals)), frozenset(names), tuple(dict.fromkeys(imports)), frozenset(wholes)
    )


def uses_arguments(method: CodeType) -> bool:
    """Return whether a method reads any argument but `self`."""
    starred = method.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    count = method.co_argcount + method.co_kwonlyargcount + starred.bit_count()
    read = {*method.co_cellvars, *(step.argument for step in operations(method) if "LOAD_FAST" in step.name)}
    return not read.isdisjoint(method.co_varnames[1:count])


def looks_up_code(code: CodeType) -> bool:
    """Return whether it finds code by a name that it works out as it runs, so that any code may be what it uses."""
    found = mentions(code)
    return bool(
        {"globals", "eval", "exec", "__import__"}.intersection(found.globals)
        or {"import_module", "import_string", "resolve_name", "run_module"} & found.names
        or {"sys", "modules"} <= found.names
    )


def imported_names(function: FunctionType) -> list[str]:
    """Return the modules that it imports when it runs."""
    return [resolve_name(name, function.__globals__.get("__package__")) for name in mentions(function.__code__).imports]


def referents(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the globals and the enclosing functions' variables that it uses."""
    for name in mentions(function.__code__).globals:
        if name in function.__globals__:
            yield name, function.__globals__[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # It has not been assigned yet.
            continue


def reachable(*entries: Any, by_name_only: bool = False) -> Iterator[FunctionType]:
    """Yield the author's functions among these, and those that they refer to, however indirectly.

    `by_name_only` leaves out what they may well never call: the functions that are held in containers, partials,
    properties and instances, and those of modules that they import as they run.
    """
    pending, seen = list(entries), {}
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        kind = type(value)
        if issubclass(kind, MethodType | staticmethod | classmethod):
            pending.append(value.__func__)
        elif issubclass(kind, type):
            # A notebook's classes are in a `__main__` that has no file.
            if is_own(value) or value.__module__ == "__main__":
                pending += (*vars(value).values(), *value.__bases__)
        elif kind is FunctionType and is_own(value):
            yield value
            pending += _used_by(value, by_name_only)
        elif kind is FunctionType:
            pending.append(vars(value).get("__wrapped__"))
        elif not by_name_only:
            pending += _held_by(value)


def _used_by(function: FunctionType, by_name_only: bool) -> list[Any]:
    """Return its referents, and the members that it names of the author's modules."""
    others = [other for _, other in referents(function)]
    modules = others if by_name_only else [*others, *map(sys.modules.get, _modules_used(function))]
    own_modules = [module for module in modules if isinstance(module, ModuleType) and is_own(module)]
    names = mentions(function.__code__).names
    return [*others, *(vars(module).get(name) for module in own_modules for name in names)]


def _held_by(value: Any) -> list[Any]:
    kind = type(value)
    if kind is partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind is property:
        return [value.fget]
    if kind in (dict, list, tuple):
        return list(filter(callable, value.values() if kind is dict else value))
    return [kind] if is_own(kind) else []


def keyword_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the parameters that can be passed by name."""
    parameters = inspect.signature(function).parameters.values()
    return [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]


def lending_for(*entries: Any) -> Literal["nothing", "cpus", "all"]:
    """Return what to leave free for the Ray work that this code, or the author's other code that it refers to, may
    start.
    """
    used: set[str] = set()
    for function in reachable(*entries):
        names = mentions(function.__code__).names
        for parts in (name.split(".") for name in _modules_used(function) if name.partition(".")[0] == "ray"):
            used |= set(parts[1:2]) - {"util"} or names & _attributes_of_ray(function.__code__)
        if any(type(other).__module__.startswith("ray.") for _, other in referents(function)):
            used |= names & {"remote"}
    if used & GPU_LIBRARIES:
        return "all"
    return "cpus" if used & CPU_LIBRARIES else "nothing"


def _modules_used(function: FunctionType) -> list[str]:
    return [*imported_names(function), *(module_of(other) for _, other in referents(function))]


def _attributes_of_ray(code: CodeType) -> frozenset[str]:
    """Return what the code may take from `ray`. The `train` of `model.train()` is left out."""
    wanted = set(CPU_LIBRARIES)
    for inner in with_inner_code(code):
        for previous, step in pairwise(operations(inner)):
            if step.name == "IMPORT_FROM" or (previous.argument == "ray" and step.name.startswith("LOAD_")):
                wanted.add(step.argument)
    return frozenset(wanted)


def module_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    return str(value.__module__ if isinstance(value, type | FunctionType) else type(value).__module__)
