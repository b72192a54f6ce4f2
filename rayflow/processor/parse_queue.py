"""Which file to parse next, and when there is room for it."""

import os
from collections.abc import Collection, Iterable

from rayflow.processor.parsing.parse import Parse

# A parse that takes longer gives up its slot, since it may hang.
SLOW_PARSE_SECONDS = 0.1
SLOW_ROUTINE_PARSE_SECONDS = 2
MOST_PARSES = 64
# So few files cannot swamp the machine, so they start whatever else is computing.
FEW_FILES = 16


class ParseQueue:
    """The files that wait to be parsed.

    Changed files come first, the latest change before earlier ones. Routine reparses go one at a time.
    """

    def __init__(self, parsing_processes: int | None) -> None:
        self._slots = parsing_processes or os.cpu_count() or 1
        self._limit = parsing_processes or max(MOST_PARSES, self._slots)
        self._changed: dict[str, None] = {}
        self._routine: dict[str, float] = {}

    def add_changed(self, files: Iterable[str]) -> None:
        for file in sorted(files, reverse=True):
            self.discard(file)
            self._changed[file] = None

    def add_routine(self, file: str, due: float) -> None:
        self._routine[file] = due

    def discard(self, file: str) -> None:
        self._changed.pop(file, None)
        self._routine.pop(file, None)

    def take(self, running: Collection[Parse], now: float) -> str | None:
        if len(running) >= self._limit:
            return None
        if self._changed:
            if sum(now - parse.started < SLOW_PARSE_SECONDS for parse in running) >= self._slots:
                return None
            # A long queue of heavy files must not slow each of them past its time limit.
            if len(self._changed) > FEW_FILES and sum(not parse.is_asleep() for parse in running) >= 4 * self._slots:
                return None
            return self._changed.popitem()[0]
        if self.next_due() > now or any(now - parse.started < SLOW_ROUTINE_PARSE_SECONDS for parse in running):
            return None
        file = min(self._routine, key=self._routine.__getitem__)
        del self._routine[file]
        return file

    def next_due(self) -> float:
        return 0 if self._changed else min(self._routine.values(), default=float("inf"))
