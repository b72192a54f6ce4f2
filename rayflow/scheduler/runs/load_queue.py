"""The runs that wait to be read into memory. DAGs take turns, and a pass reads only as much as its budget allows."""

from rayflow.core import budget
from rayflow.core.queueing.round_robin import RoundRobin
from rayflow.core.queueing.run_queue import run_queue_of
from rayflow.model.rows import RunHead


class LoadQueue:
    def __init__(self) -> None:
        self._heads: dict[int, RunHead] = {}
        self._order = RoundRobin[int]()
        self.renew_budget()

    def __bool__(self) -> bool:
        return bool(self._heads)

    def renew_budget(self) -> None:
        self._rows_left, self._runs_left = budget.ROWS, budget.RUNS

    def add(self, head: RunHead) -> None:
        self._heads[head.id] = head
        self._order.add(run_queue_of(head), head.id)

    def discard(self, head: RunHead) -> None:
        self._heads.pop(head.id, None)
        self._order.discard(run_queue_of(head), head.id)

    def take(self) -> tuple[list[RunHead], list[RunHead]]:
        """Take the runs to read now, and those that are too large for any pass."""
        small, large = [], []
        while self._heads and self._rows_left > 0 and self._runs_left > 0:
            head = self._heads.pop(self._order.pop())
            self._runs_left -= 1
            if head.size > budget.ROWS:
                large.append(head)
            else:
                small.append(head)
                self._rows_left -= head.size
        return small, large

    def take_all(self) -> list[RunHead]:
        return [self._heads.pop(self._order.pop()) for _ in range(len(self._heads))]
