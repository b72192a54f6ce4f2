"""The variants of `@task`, under the names that their own modules give them."""

from typing import Any

from rayflow.operators.decorators import task


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(task, name.removesuffix("_task"))
