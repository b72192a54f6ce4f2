"""Operators that call a Python function."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CoroutineType, GeneratorType
from typing import Any

from rayflow.operators.branch import BranchMixIn
from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.bases.skip_mixin import SkipMixin
from rayflow.sdk.context.asset_events import take_metadata
from rayflow.sdk.context.task_context import CONTEXT_NAMES, Context, get_current_context
from rayflow.sdk.ml.checkpoints import Checkpoint
from rayflow.sdk.parameters import parameters_of, wants_checkpoint


def determine_kwargs(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of `kwargs` that a function takes besides `args`."""
    names, positional, takes_all = parameters_of(func)
    taken = min(len(args), positional)
    wanted = {name: kwargs[name] for name in names[taken:] if name in kwargs}
    if (
        "checkpoint" in wanted
        and isinstance(kwargs, Context)
        and not wants_checkpoint(func, kwargs.dag_run.dag.airflow_version)
    ):
        del wanted["checkpoint"]
    if not takes_all:
        return wanted
    everything = kwargs.copy() if isinstance(kwargs, Context) else kwargs
    return {name: value for name, value in everything.items() if name not in names[:taken]} | wanted


class PythonOperator(BaseOperator):
    """Calls a function, which is also given the entries of the context that it names, or all for `**kwargs`."""

    template_fields: Sequence[str] = ("templates_dict", "op_args", "op_kwargs")
    ui_color = BLUE = "#ffefeb"
    # For subclasses, which read it in an `execute` of their own.
    show_return_value_in_logs = True

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Iterable[Any] | None = None,
        op_kwargs: Mapping[str, Any] | None = None,
        templates_dict: dict[str, Any] | None = None,
        templates_exts: Sequence[str] | None = None,
        show_return_value_in_logs: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not callable(python_callable):
            raise TypeError(f"Task {self.task_id!r}: python_callable must be a function, not {python_callable!r:.80}")
        self.python_callable = python_callable
        self.op_args: Any = op_args or ()
        self.op_kwargs: Any = op_kwargs or {}
        self.templates_dict = templates_dict
        if not show_return_value_in_logs:
            self.show_return_value_in_logs = False
        if templates_exts:
            self.template_ext = tuple(templates_exts)

    def execute(self, context: Context) -> Any:
        context["templates_dict"] = self.templates_dict
        # As in Airflow, callbacks and `get_current_context` find the function's arguments in the context.
        for name in self.op_kwargs.keys() - CONTEXT_NAMES:
            context[name] = self.op_kwargs[name]
        self.op_kwargs = self.determine_kwargs(context)
        return self.execute_callable()

    def determine_kwargs(self, context: Context) -> dict[str, Any]:
        given = self.op_kwargs
        names, _, takes_all = parameters_of(self.python_callable)
        if not takes_all:
            # Airflow drops the arguments that the function does not name.
            given = {name: value for name, value in given.items() if name in names}
            if CONTEXT_NAMES.isdisjoint(names):
                return given
        arguments = determine_kwargs(self.python_callable, self.op_args, context) | dict(given)
        if "checkpoint" in names and isinstance(checkpoint := arguments.get("checkpoint"), Checkpoint):
            # It may work for long before its first save, and a preemption is to wait for that too.
            checkpoint._note_use()
        return arguments

    def _own_code(self) -> tuple[Any, ...]:
        return type(self), self.python_callable

    def _cache_key_parts(self, context: Context) -> dict[str, Any]:
        found = super()._cache_key_parts(context)
        for name in ("python_callable", "op_args", "op_kwargs"):
            found.pop(f"its field {name}", None)
        return found | self._given_key_parts(context) | {"its code": (self.python_callable, type(self))}

    def _given_key_parts(self, context: Context) -> dict[str, Any]:
        context["templates_dict"] = self.templates_dict
        found: dict[str, Any] = {"its field templates_dict": self.templates_dict}
        names, positional, _ = parameters_of(self.python_callable)
        given = {names[at] if at < positional else str(at + 1): value for at, value in enumerate(self.op_args)}
        by_name = self.determine_kwargs(context)
        # A function that takes `**kwargs` can tell their order.
        found["the order of its keywords"] = [name for name in by_name if name not in names]
        found |= {f"its argument {name}": value for name, value in given.items()}
        for name in sorted(by_name):
            # A positional-only argument may have the same name.
            found[f"its keyword {name}" if name in given else f"its argument {name}"] = by_name[name]
        return found

    def execute_callable(self) -> Any:
        result = self.python_callable(*self.op_args, **self.op_kwargs)
        if isinstance(result, CoroutineType):
            import asyncio

            return asyncio.run(result)
        if isinstance(result, GeneratorType) and inspect.isgeneratorfunction(self.python_callable):
            return take_metadata(result, get_current_context())
        return result


class BranchPythonOperator(BranchMixIn, PythonOperator):
    """Follows the tasks whose ids a function returns, and skips its other direct children."""

    def execute(self, context: Context) -> Any:
        return self.do_branch(context, super().execute(context))


class ShortCircuitOperator(SkipMixin, PythonOperator):
    """Skips what comes after it when a function returns something false."""

    def __init__(self, *, ignore_downstream_trigger_rules: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ignore_downstream_trigger_rules = ignore_downstream_trigger_rules

    def execute(self, context: Context) -> Any:
        if condition := super().execute(context):
            return condition
        after = self.get_flat_relatives() if self.ignore_downstream_trigger_rules else self.downstream_list
        self.skip(context["ti"], [task for task in after if not task.is_teardown])
        return condition if self.dag.airflow_version == 2 else None
