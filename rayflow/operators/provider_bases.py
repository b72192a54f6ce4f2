"""What provider packages build their own `@task.*` decorators and asynchronous operators on."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from rayflow.operators.python import PythonOperator
from rayflow.operators.virtualenv import PICKLE_PROTOCOL, SCRIPT, SERIALIZERS, source_of
from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.context.task_context import Context


class FunctionHolder(BaseOperator):
    """Only keeps a decorated function and its arguments. The class that it is mixed with decides where that runs."""

    template_fields: Sequence[str] = ("op_args", "op_kwargs")

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Sequence[Any] | None = None,
        op_kwargs: Mapping[str, Any] | None = None,
        kwargs_to_upstream: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(self, PythonOperator):
            kwargs["python_callable"] = python_callable
        super().__init__(**{**kwargs, **(kwargs_to_upstream or {})})
        self.python_callable, self.op_args, self.op_kwargs = python_callable, op_args or (), op_kwargs or {}

    def get_python_source(self) -> str:
        return source_of(self.python_callable)

    def _own_code(self) -> tuple[Any, ...]:
        return type(self), self.python_callable


class BaseAsyncOperator(BaseOperator):
    """An operator whose work is a coroutine. Subclass it and write `async def aexecute`."""

    is_async = True

    async def aexecute(self, context: Context) -> Any:
        raise NotImplementedError(f"{self.task_type} has no aexecute method")

    def execute(self, context: Context) -> Any:
        import asyncio

        return asyncio.run(self.aexecute(context))


def is_async_callable(func: Any) -> bool:
    while isinstance(func, partial):
        func = func.func
    return inspect.iscoroutinefunction(inspect.unwrap(func))


class _Serializers(frozenset[str]):
    def __getitem__(self, name: str) -> ModuleType:
        return import_module(name)


serializers = _Serializers(SERIALIZERS)


def write_python_script(jinja_context: Mapping[str, Any], filename: str, **options: Any) -> None:
    """Write the script that calls a function in another process.

    The script reads the function's arguments from the file that it is given first, and writes to the second.
    """
    script = SCRIPT.format(
        serializer=jinja_context["pickling_library"],
        paths=[],
        string_args=[],
        source=jinja_context["python_callable_source"],
        name=jinja_context["python_callable"],
        protocol=PICKLE_PROTOCOL,
    )
    Path(filename).write_text(script, encoding="utf-8")
