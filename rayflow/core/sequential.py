"""Taking one run through the scheduler's steps, an attempt at a time, for a caller that runs the attempts itself."""

from collections import deque
from collections.abc import Iterator
from datetime import datetime

from rayflow.core.changes import Changes
from rayflow.core.cluster.workers import Worker
from rayflow.core.runs import advance, attempts, callbacks, orders
from rayflow.core.runs.run import Run
from rayflow.core.timers import Timers
from rayflow.model.protocol.cluster import SchedulingClass
from rayflow.model.protocol.work import Assignment, Outcome, Progress
from rayflow.model.rows import AttemptRow, InstanceRow
from rayflow.model.states import TaskState


class SequentialRun:
    """Says which attempt is next. With one at a time there is nothing to admit or to place, so no limit applies."""

    def __init__(self, run: Run, attempt_ids: Iterator[int], now: datetime) -> None:
        self.run = run
        self.timers = Timers()
        # Gathers what the steps do, until the caller takes it.
        self.changes = Changes(now, callbacks.placeholder_ids())
        self._attempt_ids = attempt_ids
        self._worker = Worker("test", SchedulingClass("test"), "this process")
        self._ready: deque[InstanceRow | AttemptRow] = deque()
        # Sensors that sleep go last, since what they wait for may be another task's work.
        self._poking: deque[InstanceRow | AttemptRow] = deque()
        for task_run in run.task_runs.values():
            task_run.is_past_met = True
        advance.start(run, self.changes)

    def start_next(self, now: datetime, parent: InstanceRow | None = None) -> Assignment | None:
        """Start an attempt. None if the run has ended, or has to wait for a timer or a trigger.

        With `parent`, only one of its children is started.
        """
        self._settle(now)
        while waiting := self._take_next(parent):
            if waiting.state is TaskState.SCHEDULED:
                (attempt,) = attempts.queue(self.run, waiting, self._worker, self._attempt_ids, self.changes)
                assignment = orders.assignment(self.run, [attempt], token_for=str)
                # A probe saves waiting for resources, and here there are none to wait for.
                assignment.orders[0].cache = "use"
                attempts.on_event(self.run, Progress(attempt.id, now), self.changes)
                return assignment
        return None

    def _take_next(self, parent: InstanceRow | None) -> InstanceRow | AttemptRow | None:
        for queue in (self._ready, self._poking):
            for position, waiting in enumerate(queue):
                if parent is None or (isinstance(waiting, InstanceRow) and self.run.parent_of(waiting) is parent):
                    del queue[position]
                    return waiting
        return None

    def on_outcome(self, outcome: Outcome, now: datetime) -> None:
        self.changes.now = now
        attempts.on_event(self.run, outcome, self.changes)

    def take_changes(self) -> Changes:
        """The rows to write. To be called after `start_next`, which has carried out the effects."""
        changes, self.changes = self.changes, Changes(self.changes.now, self.changes.callback_ids)
        return changes

    def _settle(self, now: datetime) -> None:
        changes = self.changes
        changes.now = now
        for timer in self.timers.take_due(now):
            advance.on_timer(self.run, timer, changes)
        advance.settle(self.run, changes)
        for waiting in changes.ready:
            if isinstance(waiting, InstanceRow) and self.run.task_runs[waiting.task_id].spec.pokes:
                self._poking.append(waiting)
            else:
                self._ready.append(waiting)
        self.timers.add(changes.timers)
        changes.ready, changes.timers = [], []
