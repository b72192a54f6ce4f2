"""Showing a long list a page at a time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, Query

from rayflow.model.api.selection import Condition, Selection
from rayflow.server.inputs import LONGEST_PATTERN

T = TypeVar("T")


@dataclass
class Pager:
    number: int
    search: str
    size: int = 50

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size

    def selection(self, *conditions: Condition, searched: str = "", order_by: Sequence[str] = ()) -> Selection:
        """Select this page's rows. `searched` is the field that the search box looks in."""
        literal = re.sub(r"[\\%_]", r"\\\g<0>", self.search)
        found = [Condition(searched, "pattern", literal)] if searched and literal else []
        return Selection([*conditions, *found], order_by, self.size, self.offset, omitted=("conf",))

    def finds(self, name: str) -> bool:
        return self.search.casefold() in name.casefold()

    def cut(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.offset : self.offset + self.size]


async def _pager(
    page: Annotated[int, Query(ge=1, le=10**7)] = 1, q: Annotated[str, Query(max_length=LONGEST_PATTERN)] = ""
) -> Pager:
    return Pager(page, q.strip())


Paging = Annotated[Pager, Depends(_pager)]
