"""Which rows of a list are wanted: filters, an order and a page."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

# In a path, this stands for every DAG, run or task.
ANY = "~"

Comparison = Literal["is", "in", "pattern", "prefix", "gte", "gt", "lte", "lt"]


class Condition(NamedTuple):
    field: str
    comparison: Comparison
    value: Any


@dataclass(frozen=True)
class Selection:
    conditions: Sequence[Condition] = ()
    # Field names, each with a minus sign for descending order.
    order_by: Sequence[str] = ()
    limit: int | None = None
    offset: int = 0
    # Long columns that the reader has no use for.
    omitted: Collection[str] = ()

    def where(self, *conditions: Condition) -> "Selection":
        """Narrow it by further conditions."""
        return replace(self, conditions=[*conditions, *self.conditions])

    def within(self, **path: str) -> "Selection":
        """Narrow it to the DAG, run or task that a path names, by field."""
        return self.where(*(Condition(field, "is", name) for field, name in path.items() if name != ANY))
