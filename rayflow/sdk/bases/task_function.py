"""What the SDK knows of a function under `@task`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from rayflow.sdk.bases.operator import BaseOperator


class BaseTaskFunction:
    function: Callable[..., Any]
    # The options of the tasks that it makes.
    kwargs: dict[str, Any]

    def override(self, **options: Any) -> Self:
        raise NotImplementedError

    def _new_task(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "BaseOperator":
        raise NotImplementedError
