"""Values that stand in for others: `NOTSET` for a missing argument, and `Resolvable` for what a run will supply."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from rayflow.stable_names import load, stable_name

# An attempt's context, as definitions see it: the names that a template can use.
TemplateContext = Mapping[str, Any]


class ArgNotSet:
    """The type of `NOTSET`, which tells an argument that was left out from one that is None."""

    def __repr__(self) -> str:
        return "NOTSET"

    def __reduce__(self) -> tuple[Any, ...]:
        """Make a copy `NOTSET` itself, since another instance would pass for a value."""
        return load, stable_name(__name__, "NOTSET")


NOTSET: Any = ArgNotSet()


class Resolvable:
    """Is replaced by its value when a task's fields are rendered. That value is data, and is never rendered itself."""

    def resolve(self, context: TemplateContext) -> Any:
        raise NotImplementedError

    def outputs(self) -> Iterator[Any]:
        """Yield each `TaskOutput` that its value is made from."""
        return iter(())

    def __deepcopy__(self, memo: object) -> Self:
        return self
