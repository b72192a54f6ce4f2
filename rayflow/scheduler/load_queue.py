"""The runs that wait to be read into memory. DAGs take turns, and a pass reads only as much as its budget allows."""

from collections import OrderedDict

from rayflow.core import budget
from rayflow.core.turns import LineKey, line_of
from rayflow.model.rows import RunHead


class LoadQueue:
    def __init__(self) -> None:
        self._lines: OrderedDict[LineKey, OrderedDict[int, RunHead]] = OrderedDict()
        self.renew_budget()

    def __bool__(self) -> bool:
        return bool(self._lines)

    def renew_budget(self) -> None:
        self._rows_left, self._runs_left = budget.ROWS, budget.RUNS

    def add(self, head: RunHead) -> None:
        self._lines.setdefault(line_of(head), OrderedDict())[head.id] = head

    def discard(self, head: RunHead) -> None:
        line = self._lines.get(key := line_of(head))
        if line and line.pop(head.id, None) and not line:
            del self._lines[key]

    def take(self) -> tuple[list[RunHead], list[RunHead]]:
        """Those to read now, and those that are too large for any pass."""
        small, large = [], []
        while self._lines and self._rows_left > 0 and self._runs_left > 0:
            key, line = self._lines.popitem(last=False)
            _, head = line.popitem(last=False)
            if line:
                self._lines[key] = line
            self._runs_left -= 1
            if head.size > budget.ROWS:
                large.append(head)
            else:
                small.append(head)
                self._rows_left -= head.size
        return small, large

    def take_all(self) -> list[RunHead]:
        lines, self._lines = self._lines, OrderedDict()
        return [head for line in lines.values() for head in line.values()]
