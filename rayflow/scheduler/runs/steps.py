"""One run's part in a commit. Each has changes of its own, so that it can be left out or written apart."""

from collections.abc import Collection
from dataclasses import dataclass

from rayflow.core import budget
from rayflow.core.changes import Changes
from rayflow.core.runs import advance, deadlines, instances
from rayflow.core.runs.run import Run
from rayflow.core.timers import Timer
from rayflow.model.deferral import Fired
from rayflow.model.states import SUSPENDED
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.runs import waits

# An attempt's own instance, and those that follow it in a mapped group.
ROWS_FOR_A_REPORT = 4


@dataclass(slots=True)
class Step:
    """What one pass does to one run."""

    run: Run
    changes: Changes
    reports: int = 0
    has_started_run: bool = False

    @property
    def rows_for_reports(self) -> int:
        """The rows that its reports may change outside the budget. They are the very work that the scheduler is for."""
        return ROWS_FOR_A_REPORT * self.reports

    @property
    def is_large(self) -> bool:
        return len(self.changes.instances) > budget.ROWS + self.rows_for_reports

    def resume(self, reader: Connection, may_start: bool) -> None:
        """Catch up with a run that was just read. Whatever fell due while it was not in memory is in its rows."""
        advance.resume(self.run, self.changes)
        if may_start:
            self.start()
        self.check_deadlines()
        suspended = [one.attempt_id or 0 for one in self.run.unfinished_instances() if one.state in SUSPENDED]
        for wait, fired in waits.fired(reader, suspended):
            self.on_fired(wait, fired)

    def start(self) -> None:
        self.has_started_run = True
        advance.start(self.run, self.changes)

    def check_deadlines(self) -> None:
        row = self.run.row
        if row.deadline_at and row.deadline_at <= self.changes.now:
            deadlines.on_timer(self.run, self.changes)
            if row.deadline_at:
                self.changes.timers.append(Timer(row.deadline_at, row.id))

    def on_fired(self, wait: Record, fired: Fired) -> None:
        if instance := self.run.instance(wait.task_id, wait.map_index):
            instances.on_fired(self.run, instance, wait.id, fired, self.changes)


def with_writes(steps: Collection[Step]) -> list[Step]:
    return [step for step in steps if step.changes.has_writes]
