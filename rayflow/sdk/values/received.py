"""The values that an attempt has pulled from another task."""

from collections.abc import Callable, Iterator, Mapping


class ReceivedValues(Mapping[int, str]):
    """Gives a task's encoded values by map index. Only those that are read are unsealed, and count as read."""

    def __init__(self, stored: Mapping[int, str], unseal: Callable[[str], str], peek: Callable[[str], str]) -> None:
        self.stored, self._unseal, self._peek = stored, unseal, peek
        self._give: Callable[[int, str], str] | None = None

    def giving(self, give: Callable[[int, str], str]) -> "ReceivedValues":
        """Have each value that is read go through a function, with its index."""
        self._give = give
        return self

    def __getitem__(self, index: int) -> str:
        text = self._unseal(self.stored[index])
        return self._give(index, text) if self._give else text

    def peek(self, index: int) -> str:
        """Return a value without counting it as read."""
        return self._peek(self.stored[index])

    def __contains__(self, index: object) -> bool:
        return index in self.stored

    def __iter__(self) -> Iterator[int]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)
