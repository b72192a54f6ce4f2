"""Recording a task's plain arguments as its params, once its fields are rendered."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.context.task_context import CONTEXT_NAMES
from rayflow.sdk.ml.params import record_arguments
from rayflow.sdk.parameters import by_name, defaults_of
from rayflow.sdk.runtime import running


def record_arguments_of(task: BaseOperator) -> None:
    # The task has not asked for this, and so must not fail over it.
    with suppress(Exception):
        if arguments := _arguments(task):
            record_arguments(running[-1], arguments)


def _arguments(task: Any) -> dict[str, Any]:
    if function := getattr(task, "python_callable", None):
        return _of_call(function, list(task.op_args or ()), task.op_kwargs or {})
    # A provider's operator may take credentials under any name, and logs no metrics to set beside them.
    if any(base.__module__.startswith("airflow.") for base in type(task).__mro__):
        return {}
    of_bases = (getattr(base, "_own_arguments", ()) for base in type(task).__mro__ if _is_built_in(base))
    names = task._own_arguments.difference(*of_bases)
    return {name: value for name, value in vars(task).items() if name in names}


def _is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("rayflow.")


def _of_call(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    arguments = by_name(function, args, kwargs)
    for name, default in defaults_of(function).items():
        # The context fills these in. A `checkpoint` with a default of its own is a model's name.
        if name not in CONTEXT_NAMES or (name == "checkpoint" and default is not None):
            arguments.setdefault(name, default)
    return arguments
