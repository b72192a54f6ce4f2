"""The values that a run keeps in memory, to expand mapped tasks and to send along with work orders."""

from collections.abc import Iterable
from dataclasses import dataclass

# A larger value stays in the database, and workers fetch it.
LARGEST_KEPT = 128 * 1024
# So do those past this many characters for one run.
MOST_KEPT = 4 * 2**20
# What sending one more value costs, in characters of data.
OVERHEAD = 100


@dataclass(slots=True)
class Allowance:
    left: int = MOST_KEPT


class KeptValues:
    """One task's values under one key."""

    __slots__ = ("_allowance", "_entries", "size")

    def __init__(self, allowance: Allowance) -> None:
        self._allowance = allowance
        self._entries: dict[int, tuple[str | None, int | None]] = {}
        self.size = 0

    def __len__(self) -> int:
        return len(self._entries)

    def keep(self, map_index: int, data: str | None, length: int | None) -> None:
        self.drop(map_index)
        if data is not None and len(data) > min(LARGEST_KEPT, self._allowance.left):
            data = None
        self._allowance.left -= len(data or "")
        self._entries[map_index] = (data, length)
        self.size += _size(data)

    def drop(self, map_index: int) -> None:
        if entry := self._entries.pop(map_index, None):
            self.size -= _size(entry[0])
            self._allowance.left += len(entry[0] or "")

    def length_at(self, map_index: int) -> int | None:
        return self._entries.get(map_index, (None, None))[1]

    def data(self, map_indexes: Iterable[int] | None = None) -> dict[int, str] | None:
        """The values that exist at these indexes, or at all of them. None if one was too large to keep."""
        found = {}
        for index in sorted(self._entries) if map_indexes is None else map_indexes:
            if entry := self._entries.get(index):
                if entry[0] is None:
                    return None
                found[index] = entry[0]
        return found


def _size(data: str | None) -> int:
    return OVERHEAD + (LARGEST_KEPT if data is None else len(data))
