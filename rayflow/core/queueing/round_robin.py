"""A queue whose groups take turns, so that a long backlog in one delays the others by one item."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class RoundRobin(Generic[T]):
    def __init__(self) -> None:
        self._groups: OrderedDict[Hashable, OrderedDict[T, None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add(self, group: Hashable, item: T) -> None:
        """Add an item to its group. One that is there already keeps its place."""
        self._groups.setdefault(group, OrderedDict())[item] = None

    def discard(self, group: Hashable, item: T) -> None:
        if items := self._groups.get(group):
            items.pop(item, None)
            if not items:
                del self._groups[group]

    def pop(self) -> T:
        group, items = self._groups.popitem(last=False)
        item, _ = items.popitem(last=False)
        if items:
            self._groups[group] = items
        return item
