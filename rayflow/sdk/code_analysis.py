"""What a function refers to, found from its bytecode without running it."""

import dis
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from importlib.util import resolve_name
from inspect import CO_VARARGS, CO_VARKEYWORDS
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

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
    """Whether it is the author's, and not part of Python or of an installed package."""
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
    found_globals, names, imports = [], set(code.co_names), []
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    wholes, aliases = set[str](), {}
    for position, instruction in enumerate(instructions):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            found_globals.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            level = next(one.argval for one in instructions[position - 1 :: -1] if type(one.argval) is int)
            imports.append("." * level + instruction.argval)
    for one, following in pairwise(instructions):
        if one.opname in ("IMPORT_NAME", "IMPORT_FROM") and following.opname.startswith("STORE_"):
            aliases[_operands(following)[0]] = one.argval.rpartition(".")[2]
        elif "LOAD_" in one.opname and one.opname != "LOAD_CONST":
            takes_attribute = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval != "__dict__"
            wholes.update(_operands(one)[: -1 if takes_attribute else None])
    for inner in (mentions(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        found_globals += inner.globals
        imports += inner.imports
        names |= inner.names
        wholes |= inner.wholes
    wholes |= {name for alias, name in aliases.items() if alias in wholes}
    return Mentions(
        tuple(dict.fromkeys(found_globals)), frozenset(names), tuple(dict.fromkeys(imports)), frozenset(wholes)
    )


def _operands(instruction: dis.Instruction) -> tuple[Any, ...]:
    """From Python 3.13, one instruction may stand for two."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def uses_arguments(method: CodeType) -> bool:
    """Whether it reads any but `self`."""
    count = (
        method.co_argcount + method.co_kwonlyargcount + (method.co_flags & (CO_VARARGS | CO_VARKEYWORDS)).bit_count()
    )
    loads = (one for one in dis.get_instructions(method) if "LOAD_FAST" in one.opname)
    read = {*method.co_cellvars, *(name for one in loads for name in _operands(one))}
    return not read.isdisjoint(method.co_varnames[1:count])


def looks_up_code(code: CodeType) -> bool:
    """Whether it finds code by a name that it works out as it runs, so that any code may be what it uses."""
    found = mentions(code)
    return bool(
        {"globals", "eval", "exec", "__import__"}.intersection(found.globals)
        or {"import_module", "import_string", "resolve_name", "run_module"} & found.names
        or {"sys", "modules"} <= found.names
    )


def imported_names(function: FunctionType) -> list[str]:
    """The modules that it imports when it runs."""
    return [resolve_name(name, function.__globals__.get("__package__")) for name in mentions(function.__code__).imports]


def referents(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The globals and the enclosing functions' variables that it uses."""
    for name in mentions(function.__code__).globals:
        if name in function.__globals__:
            yield name, function.__globals__[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # It has not been assigned yet.
            continue


def reachable(*entries: Any) -> Iterator[FunctionType]:
    """The author's functions among these, and those that they refer to, however indirectly."""
    pending, seen = list(entries), {}
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        kind = type(value)
        if issubclass(kind, MethodType | staticmethod | classmethod):
            pending.append(value.__func__)
        elif kind is partial:
            pending += (value.func, *value.args, *value.keywords.values())
        elif kind is property:
            pending.append(value.fget)
        elif kind in (dict, list, tuple):
            pending += filter(callable, value.values() if kind is dict else value)
        elif issubclass(kind, type):
            pending += (*vars(value).values(), *value.__bases__) if is_own(value) else ()
        elif kind is FunctionType and is_own(value):
            yield value
            others = [other for _, other in referents(value)]
            modules = (*others, *map(sys.modules.get, _modules_used(value)))
            own_modules = [module for module in modules if isinstance(module, ModuleType) and is_own(module)]
            names = mentions(value.__code__).names
            pending += (*others, *(vars(module).get(name) for module in own_modules for name in names))
        elif kind is FunctionType:
            pending.append(vars(value).get("__wrapped__"))
        elif is_own(kind):
            pending.append(kind)


def lending_for(*entries: Any) -> Literal["nothing", "cpus", "all"]:
    """What to leave free for the Ray work that this code, or the author's other code that it refers to, may start."""
    used: set[str] = set()
    for function in reachable(*entries):
        names = mentions(function.__code__).names
        for parts in (name.split(".") for name in _modules_used(function) if name.partition(".")[0] == "ray"):
            used |= set(parts[1:2]) - {"util"} or names & _attributes_of_ray(function.__code__)
        if any(type(other).__module__.startswith("ray.") for _, other in referents(function)):
            used |= names & {"remote"}
    return "all" if used & GPU_LIBRARIES else "cpus" if used & CPU_LIBRARIES else "nothing"


def _modules_used(function: FunctionType) -> list[str]:
    return [*imported_names(function), *(_module_name(other) for _, other in referents(function))]


def _attributes_of_ray(code: CodeType) -> frozenset[str]:
    """Without `train` where it is only `model.train()`, which nearly every training loop calls."""
    wanted, previous = set(CPU_LIBRARIES), None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_FROM" or (previous == "ray" and instruction.opname.startswith("LOAD_")):
            wanted.add(instruction.argval)
        previous = instruction.argval
    return frozenset(wanted).union(*(_attributes_of_ray(one) for one in code.co_consts if isinstance(one, CodeType)))


def _module_name(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    return str(value.__module__ if isinstance(value, type | FunctionType) else type(value).__module__)
