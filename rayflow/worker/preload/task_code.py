"""What a task's code says about its imports, before any attempt has run it."""

import os
import sys
from collections.abc import Iterable
from itertools import takewhile
from types import CodeType, FunctionType
from typing import Any

from rayflow.sdk import code_analysis
from rayflow.sdk.bytecode import operations, with_inner_code
from rayflow.sdk.definitions.abstract_operator import Task
from rayflow.sdk.definitions.dag import DAG
from rayflow.worker import libraries
from rayflow.worker.messages import FileProfile, Import, task_key
from rayflow.worker.preload.library_use import INDIFFERENT
from rayflow.worker.proof.bytecode import constant_key, leading_imports, matches
from rayflow.worker.proof.tasks import CALLING_OPERATORS

# By these, code changes what a library finds as it loads.
CONFIGURING = frozenset({"chdir", "environb", "load_dotenv", "monkey", "putenv", "unsetenv"})
CONFIGURING_IN_SYS = frozenset({"argv", "meta_path", "modules", "path"})


def code_of(task: Task) -> list[Any]:
    """The functions and classes that an attempt may call: its own, its callbacks and those among its arguments."""
    found = list(task._own_code())
    values: list[Any] = [*vars(task).values(), task.dag.user_defined_macros]
    for value in values:
        if type(value) is dict:
            found += filter(callable, value.values())
        elif type(value) in (list, tuple):
            found += filter(callable, value)
        elif callable(value):
            found.append(value)
    return list({id(one): one for one in found}.values())


def foresee_imports(dags: Iterable[DAG], profile: FileProfile, *, has_used_libraries: bool) -> None:
    """Fill in each task's first twin, and the libraries that the functions of those begin by importing."""
    firsts: dict[tuple[int, ...], str] = {}
    for task in (task for dag in dags for task in dag.tasks):
        function = getattr(task, "python_callable", None)
        # Other operators do very different things with the same code.
        if type(task) not in CALLING_OPERATORS or type(function) is not FunctionType:
            continue
        code, key = code_of(task), task_key(task.dag_id, task.task_id)
        if (first := firsts.setdefault(tuple(map(id, code)), key)) != key:
            profile.twins[key] = first
            continue
        modules = libraries.leading_libraries(leading_imports(function.__code__))
        if has_used_libraries:
            modules = list(takewhile(lambda module: libraries.package_of(module) in INDIFFERENT, modules))
        if modules and not may_configure(one for one in code if one is not function):
            profile.task_imports[key] = tuple(Import(module, profile.variables or ()) for module in modules)


def may_configure(entries: Iterable[Any]) -> bool:
    """Whether this code, or the author's code that it refers to, may prepare for an import or choose one."""
    for function in code_analysis.reachable(*entries):
        if code_analysis.looks_up_code(function.__code__):
            return True
        named = {
            name: value for name, value in code_analysis.referents(function) if value is os.environ or value is sys
        }
        environs = {"environ", *(name for name, value in named.items() if value is os.environ)}
        systems = {"sys", *(name for name, value in named.items() if value is sys)}
        if any(_configures(code, environs, systems) for code in with_inner_code(function.__code__)):
            return True
    return False


def _configures(code: CodeType, environs: set[str], systems: set[str]) -> bool:
    found = operations(code)
    for position, operation in enumerate(found):
        if not isinstance(name := operation.argument, str):
            continue
        attribute = found[position + 1].argument if matches(found, position + 1, "LOAD_ATTR") else None
        if name in CONFIGURING or (name in systems and attribute in CONFIGURING_IN_SYS):
            return True
        if name in environs and attribute not in ("copy", "get") and constant_key(found, position) is None:
            return True
    return False
