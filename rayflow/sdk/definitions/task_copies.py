"""An attempt's own copy of its operator, so that nothing it changes reaches the next attempt."""

import copy
from datetime import date, timedelta
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from rayflow.model.spec import Spec
from rayflow.sdk.definitions.edges import Linkable

AnyTask = TypeVar("AnyTask", bound=Linkable)

SHARED = (str, int, float, bytes, type(None), date, timedelta, Enum, frozenset, Spec, Linkable)
CODE = (type, FunctionType, BuiltinFunctionType, ModuleType)
# No attempt changes these, and the size of some grows with the DAG's.
STRUCTURE = frozenset(
    {"upstream_task_ids", "downstream_task_ids", "_expansion", "_own_params", "_defined_at", "_mutable_attributes"}
)


def _is_shared(value: Any) -> bool:
    if isinstance(value, MethodType):
        return False
    # An object with no state at all is a sentinel, which is compared by identity.
    return (
        isinstance(value, SHARED + CODE)
        or type(value) is object
        or (type(value).__bases__ == (object,) and getattr(value, "__dict__", None) == {})
    )


def own_copy(value: Any, memo: dict[int, Any] | None = None) -> Any:
    kind = type(value)
    if kind is str or kind is int or value is None:
        return value
    memo = {} if memo is None else memo
    if id(value) in memo:
        return memo[id(value)]
    if kind is dict:
        mapping = memo[id(value)] = {}
        for key, item in value.items():
            mapping[key] = own_copy(item, memo)
        return mapping
    if kind is list:
        items = memo[id(value)] = list[Any]()
        items += [own_copy(item, memo) for item in value]
        return items
    if kind is tuple:
        return tuple([own_copy(item, memo) for item in value])
    if kind is MethodType:
        return MethodType(value.__func__, own_copy(value.__self__, memo))
    if _is_shared(value):
        return value
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        # A client that holds a lock or a socket cannot be copied, and is meant to be shared.
        return value


def copy_task(task: AnyTask) -> AnyTask:
    state = vars(task)
    if (names := state.get("_mutable_attributes")) is None:
        names = [name for name, value in state.items() if name not in STRUCTURE and not _is_shared(value)]
        state["_mutable_attributes"] = names
    twin = object.__new__(type(task))
    twin.__dict__ = own = state.copy()
    # So a method of the operator that is kept in an attribute is bound to the copy.
    memo: dict[int, Any] = {id(task): twin}
    for name in names:
        own[name] = own_copy(state[name], memo)
    return twin
