"""Naming a `@task` function by the way to it, so that another process finds it in its own load of the same code.

A function that is defined inside a `@dag` function, or that came in a pickled DAG, has no name to be imported by.
"""

import sys
from collections import deque
from collections.abc import Iterator
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

from rayflow.model.errors import NotFoundError
from rayflow.sdk.bases.task_function import BaseTaskFunction
from rayflow.sdk.code_analysis import is_own, mentions, referents
from rayflow.sdk.definitions.abstract_operator import Task

# A module's name or, for the function of the DAG's task, an empty one. Then the names that lead on from there.
Route = list[str]


def route_to(wanted: BaseTaskFunction, owner: Task) -> tuple[Route, BaseTaskFunction] | None:
    """Find a function of which this one differs only by `override` and `partial`. None if it was made at run time."""

    def is_it(value: Any) -> bool:
        return type(value) is type(wanted) and value.function is wanted.function and _is_same_kind(value, wanted)

    pending, seen = deque([([""], _function_of(owner))]), set[int]()
    while pending:
        route, value = pending.popleft()
        if is_it(value):
            return route, value
        if id(value) not in seen:
            seen.add(id(value))
            pending += (([*route, name], other) for name, other in _neighbours(value))
    module, name = wanted.function.__module__, getattr(wanted.function, "__qualname__", "")
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    return ([module, name], found) if isinstance(found, BaseTaskFunction) and is_it(found) else None


def follow(route: Route, owner: Task, name: str) -> BaseTaskFunction:
    """Return the function at the end of a route, which has to have this qualified name."""
    start, *steps = route
    value: Any = import_module(start) if start else _function_of(owner)
    for step in steps:
        value = vars(value).get(step) if isinstance(value, ModuleType) else dict(_neighbours(value)).get(step)
    if not (isinstance(value, BaseTaskFunction) and name_of(value) == name):
        raise NotFoundError(
            f"The code no longer leads from the task {owner.task_id!r} to the @task function {name}. "
            f"Clear {owner.task_id!r}, so that it submits its children anew."
        )
    return value


def name_of(task_function: BaseTaskFunction) -> str:
    return getattr(task_function.function, "__qualname__", type(task_function.function).__qualname__)


def _is_same_kind(one: BaseTaskFunction, other: BaseTaskFunction) -> bool:
    """Whether they have one operator class, and `override` could give the first the second's options."""
    same_class = vars(one).get("operator_class") is vars(other).get("operator_class")
    return same_class and one.kwargs.keys() <= other.kwargs.keys()


def _function_of(owner: Task) -> Any:
    return owner._own_code()[-1]


def _neighbours(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what the author's function refers to. A member of one of the author's modules has a dotted name."""
    function = value.function if isinstance(value, BaseTaskFunction) else value
    if not (isinstance(function, FunctionType) and is_own(function)):
        return
    for name, other in referents(function):
        if not isinstance(other, ModuleType):
            yield name, other
        elif is_own(other):
            members = sorted(mentions(function.__code__).names & vars(other).keys())
            yield from ((f"{name}.{member}", vars(other)[member]) for member in members)
