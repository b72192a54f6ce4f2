"""The runs that the leader holds in memory, and what a pass does to them.

A run is unavailable while it waits to be read, while someone else has a lock on it, and during a large step. Its
attempts keep their slots then, and its reports wait.
"""

import time
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from rayflow.core import budget
from rayflow.core.changes import Changes
from rayflow.core.cluster.quotas import Quotas
from rayflow.core.queueing.admission import Admission
from rayflow.core.queueing.ready_queue import Ready, ReadyQueue, by_ready_queue
from rayflow.core.queueing.run_queue import RunQueues, run_queue_of
from rayflow.core.runs import advance, callbacks
from rayflow.core.runs.run import Run
from rayflow.core.timers import Timer, Timers
from rayflow.model.rows import AttemptRow, RunHead
from rayflow.model.states import LIVE, RunState
from rayflow.scheduler.definitions import Definitions
from rayflow.scheduler.error_boundary import RunErrorBoundary
from rayflow.scheduler.runs.depends_on_past import PastWatch, Waiter
from rayflow.scheduler.runs.large_steps import Done, LargeSteps
from rayflow.scheduler.runs.load_queue import LoadQueue
from rayflow.scheduler.runs.steps import Step
from rayflow.settings import Settings
from rayflow.store.coordination import outbox
from rayflow.store.coordination.outbox import Subject
from rayflow.store.db.database import Connection, Database
from rayflow.store.runs import live, waits

# How often to look whether a run's row is still locked.
LOCKED_SECONDS = 0.1


@dataclass
class LargeStep:
    """A run that the thread for large steps has to itself, or is about to."""

    # None for a run that has yet to be read.
    step: Step | None
    ready_queues: Iterable[ReadyQueue] = ()
    # Unset until the pass in which it was begun has been committed.
    result: Future[Done | None] | None = None
    # What has come up for the run meanwhile.
    was_changed: bool = False
    timers: list[Timer] = field(default_factory=list)
    waits: list[int] = field(default_factory=list)
    waiters: list[Waiter] = field(default_factory=list)


class LiveRuns:
    """Loads runs as they start, gives each a step in the passes that concern it, and unloads it when it has ended."""

    def __init__(
        self, settings: Settings, database: Database, admission: Admission, quotas: Quotas, large_steps: LargeSteps
    ) -> None:
        self._database = database
        self._admission = admission
        self._large_steps = large_steps
        self._run_queues = RunQueues()
        self._past = PastWatch()
        self._timers = Timers()
        self.definitions = Definitions(settings, database, admission.limits, quotas, self._run_queues)
        self.run_creator = self.definitions.run_creator
        # Of every live run, as it was last committed.
        self._heads: dict[int, RunHead] = {}
        # Runs that are running or have attempts out, unless they are unavailable.
        self.loaded: dict[int, Run] = {}
        self.unavailable: set[int] = set()
        self._to_load = LoadQueue()
        # Each with the time at which to try it again.
        self._locked: dict[int, float] = {}
        self.in_large_steps: dict[int, LargeStep] = {}
        self.changed_by_others: set[int] = set()
        self._fired_waits: set[int] = set()
        self._unsettled: dict[int, None] = {}
        # For the leader to act on after the commit.
        self.to_stop: list[AttemptRow] = []
        self.deleted: set[int] = set()
        self.steps: dict[int, Step] = {}
        self._callback_ids = callbacks.placeholder_ids()
        self.begin_pass(datetime.now(UTC))

    def begin_pass(self, now: datetime) -> None:
        self._now, self._rows_left = now, budget.ROWS
        self._to_load.renew_budget()

    def load_all(self, reader: Connection) -> None:
        """Read every live run, whatever its size. A new leader has to know all attempts to tell which are orphans."""
        self.definitions.read_all(reader)
        self._read_heads(reader, set(live.live_run_ids(reader)))
        self._load(reader, self._to_load.take_all())

    def on_messages(self, messages: outbox.Pending) -> None:
        """Take in what others have changed, and the runs that come back."""
        self._take_back_large_steps()
        run_ids, self.changed_by_others = self.changed_by_others.union(map(int, messages.keys[Subject.RUN])), set()
        wait_ids, self._fired_waits = self._fired_waits.union(map(int, messages.keys[Subject.TRIGGER])), set()
        now = time.monotonic()
        to_retry = [run_id for run_id, moment in self._locked.items() if moment <= now]
        if not (messages.ids or run_ids or wait_ids or to_retry or self._to_load):
            return
        with self._database.read() as reader:
            if recounted := self.definitions.on_messages(reader, messages):
                run_ids.update(self._unload_users_of(recounted))
            still_locked = live.locked_runs(reader, to_retry)
            self._locked |= dict.fromkeys(still_locked, now + LOCKED_SECONDS)
            self._read_heads(reader, run_ids | (set(to_retry) - still_locked))
            self._load_next(reader)
            for wait, fired in waits.fired(reader, wait_ids):
                if step := self.step_of(wait.run):
                    step.on_fired(wait, fired)
                elif large := self.in_large_steps.get(wait.run):
                    large.waits.append(wait.id)

    def step_of(self, run_id: int) -> Step | None:
        """The run's step in this pass, which is begun if need be. None if the run is not in memory."""
        if run_id not in self.steps and (run := self.loaded.get(run_id)):
            self.steps[run_id] = Step(run, Changes(self._now, self._callback_ids))
        return self.steps.get(run_id)

    def changes_of(self, run: Run) -> Changes:
        step = self.step_of(run.row.id)
        assert step is not None
        return step.changes

    def track(self, head: RunHead) -> None:
        self._heads[head.id] = head
        self._run_queues.track(head, self._now)
        if head.deadline_at:
            self._timers.add([Timer(head.deadline_at, head.id)])

    def why_unavailable(self, run_id: int) -> str | None:
        if run_id in self._locked:
            return "Another client of the database holds a lock on its run."
        return (
            "The scheduler is reading its run, or making a large change to it." if run_id in self.unavailable else None
        )

    def next_wake(self, now: datetime) -> datetime | None:
        if self.changed_by_others or self._fired_waits or self._to_load or self._unsettled or self._past.to_check:
            return now
        moments = (
            self._timers.next_moment,
            self._run_queues.next_wake(now),
            self.run_creator.next_wake(now),
            now + timedelta(seconds=LOCKED_SECONDS) if self._locked else None,
        )
        return min(filter(None, moments), default=None)

    def advance(self) -> None:
        """Take every run as far as the budget allows, and hand what is ready to admission."""
        for timer in self._timers.take_due(self._now):
            self._on_timer(timer)
        looked_at = self._check_past()
        self._settle([*self._unsettled, *self.steps])
        self._settle(self._start_runs())
        self._requeue_runs_blocking_their_past(looked_at.union(step.run.row.dag_id for step in self.steps.values()))
        for step in self.steps.values():
            self._enqueue(step, by_ready_queue(step.run, step.changes.ready))

    def discard_steps(self, run_ids: Collection[int], seconds: float) -> None:
        """Discard what this pass did to the runs that its commit leaves out, and read them again later."""
        rows = [self.steps[run_id].run.row for run_id in run_ids]
        # Nor may a run start in the place of one that has not ended after all.
        run_queues = {run_queue_of(row) for row in rows if row.end_date}
        begun = (large.step for large in self.in_large_steps.values() if large.step and not large.result)
        started = [s.run.row for s in (*self.steps.values(), *begun) if s.has_started_run]
        for row in (*rows, *(row for row in started if run_queue_of(row) in run_queues)):
            self.in_large_steps.pop(row.id, None)
            self._read_again(row.id, seconds)

    def on_committed(self) -> None:
        steps, self.steps = self.steps, {}
        for step in steps.values():
            self._on_saved(step)
        self._timers.keep_only(self._heads)
        for run_id, large in self.in_large_steps.items():
            if large.step and not large.result:
                large.result = self._large_steps.finish(large.step)
            elif not large.result:
                head = self._heads[run_id]
                large.result = self._large_steps.load(head, self.definitions.graph_of(head), self._may_start(head))

    def _on_saved(self, step: Step) -> None:
        run, row, changes = step.run, step.run.row, step.changes
        self.to_stop += changes.stops
        self._timers.add(changes.timers)
        self._past.to_check.update(dict.fromkeys(changes.depends_on_past_checks))
        self._past.on_committed(run)
        self._heads[row.id].state, self._heads[row.id].deadline_at = row.state, row.deadline_at
        if row.state is not RunState.RUNNING and not run.attempts:
            self._unload(row.id)
            self._admission.forget(row.id)
            if row.end_date and not row.deadline_at:
                del self._heads[row.id]
            else:
                size = RunHead.of(row, sum(len(task_run.instances) for task_run in run.task_runs.values())).size
                self._heads[row.id].size, self._heads[row.id].has_attempts = size, False

    def _enqueue(self, step: Step, ready: Ready) -> None:
        for wait in step.changes.deleted_triggers:
            self._admission.release(step.run.row.id, wait)
        self._admission.add(step.run, ready)

    def _on_timer(self, timer: Timer) -> None:
        run_id = timer.run_id
        if step := self.step_of(run_id):
            with RunErrorBoundary(run_id):
                step.check_deadlines()
                advance.on_timer(step.run, timer, step.changes)
        elif large := self.in_large_steps.get(run_id):
            large.timers.append(timer)
        elif (head := self._heads.get(run_id)) and head.deadline_at and head.deadline_at <= self._now:
            self._load_later(head)

    def _check_past(self) -> set[str]:
        """Look at some of the tasks that wait for the previous run, and return their DAGs."""
        if not (waiters := self._past.take_some()):
            return set()
        for waiter in waiters:
            if large := self.in_large_steps.get(waiter[0]):
                large.waiters.append(waiter)
        for run in self._past.check(self._database, self.loaded, waiters):
            self.step_of(run.row.id)
        return {self._heads[run_id].dag_id for run_id, _ in waiters if run_id in self._heads}

    def _settle(self, run_ids: Iterable[int]) -> None:
        for run_id in dict.fromkeys(run_ids):
            if (step := self.step_of(run_id)) is None:
                continue
            changes, before, had_room = step.changes, len(step.changes.instances), self._rows_left > budget.ROWS / 2
            changes.most_instances = before + max(self._rows_left, budget.FEW_ROWS) + step.rows_for_reports
            with RunErrorBoundary(run_id):
                is_settled = advance.settle(step.run, changes)
            self._rows_left -= len(changes.instances) - before
            if step.is_large or (had_room and not is_settled):
                self.in_large_steps[run_id] = LargeStep(step, self._unload(run_id))
                self.unavailable.add(run_id)
            elif is_settled:
                self._unsettled.pop(run_id, None)
                self._free_slot_if_ended(step.run)
            else:
                self._unsettled[run_id] = None

    def _start_runs(self) -> list[int]:
        started = []
        for run_id in self._run_queues.take_startable(self._now):
            if step := self.step_of(run_id):
                with RunErrorBoundary(run_id):
                    step.start()
                started.append(run_id)
            else:
                self._load_later(self._heads[run_id])
        if self._to_load:
            with self._database.read() as reader:
                started += self._load_next(reader)
        return started

    def _may_start(self, head: RunHead) -> bool:
        """Whether a queued run may use the slot that it was given. If not, it goes back into its run queue."""
        if not (may_start := self._run_queues.may_start(head)) and head.state is RunState.QUEUED:
            self._run_queues.track(head, self._now)
        return may_start

    def _requeue_runs_blocking_their_past(self, dag_ids: Collection[str]) -> None:
        """Requeue the runs that can only wait for an earlier one, and hold the slot that it needs."""
        for run_id, previous in self._past.waiting_in(dag_ids):
            run = self.loaded.get(run_id)
            is_in_the_way = (
                run and run.row.state is RunState.RUNNING and self._run_queues.is_waiting_with(previous, run.row)
            )
            if run and is_in_the_way and advance.is_stalled(run):
                advance.requeue(run, self.changes_of(run))
                self._run_queues.track(RunHead.of(run.row, 0), self._now)

    def _read_heads(self, reader: Connection, run_ids: set[int]) -> None:
        for run_id in run_ids & self.in_large_steps.keys():
            self.in_large_steps[run_id].was_changed = True
            run_ids.remove(run_id)
        found = live.run_heads(reader, run_ids)
        for run_id in run_ids - found.keys():
            self.deleted.add(run_id)
            self._drop(run_id)
            self._admission.forget(run_id)
            self._past.on_deleted(run_id)
        heads = [head for head in found.values() if not self._is_current(head)]
        self.definitions.read_missing(reader, heads)
        for head in heads:
            self._drop(head.id)
            self._past.on_changed_by_hand(head.dag_id)
            if head.state in LIVE or head.deadline_at or head.has_attempts:
                self.track(head)
            if head.state is RunState.RUNNING or head.has_attempts:
                self._load_later(head)
            else:
                self._admission.forget(head.id)

    def _is_current(self, head: RunHead) -> bool:
        known = self._heads.get(head.id)
        return known is not None and known.revision == head.revision and not known.is_outdated

    def _load_later(self, head: RunHead) -> None:
        if head.id not in self.unavailable:
            self.unavailable.add(head.id)
            self._to_load.add(head)

    def _load_next(self, reader: Connection) -> list[int]:
        small, large = self._to_load.take()
        self.in_large_steps |= {head.id: LargeStep(None) for head in large}
        return self._load(reader, small)

    def _load(self, reader: Connection, heads: list[RunHead]) -> list[int]:
        rows = live.run_rows(reader, [head.id for head in heads])
        # The message about a run that has been deleted or changed since its head was read is on its way.
        changed = {row.id for row in rows if row.revision != self._heads[row.id].revision}
        out = live.unfinished_attempts(reader, [head.id for head in heads if head.has_attempts or head.id in changed])
        for run in live.load_runs(reader, [(row, self.definitions.graph_of(row), out[row.id]) for row in rows]):
            self.unavailable.remove(run_id := run.row.id)
            self.loaded[run_id] = run
            step = self.steps[run_id] = Step(run, Changes(self._now, self._callback_ids))
            with RunErrorBoundary(run_id):
                self._admission.hold(run)
                step.resume(reader, run_id not in changed and self._may_start(self._heads[run_id]))
        return [row.id for row in rows]

    def _take_back_large_steps(self) -> None:
        for run_id, large in list(self.in_large_steps.items()):
            if not (large.result and large.result.done()):
                continue
            del self.in_large_steps[run_id]
            if (done := large.result.result()) is None:
                self._read_again(run_id, LOCKED_SECONDS)
                continue
            run = self.loaded[run_id] = done.step.run
            self.unavailable.remove(run_id)
            if large.step is None:
                self._admission.hold(run)
            self._admission.restore(large.ready_queues)
            self._enqueue(done.step, done.ready)
            self._free_slot_if_ended(run)
            self._on_saved(done.step)
            if run.row.state is RunState.QUEUED:  # A slot may have become free meanwhile.
                self._run_queues.track(self._heads[run_id], self._now)
            self._timers.add(large.timers)
            self._fired_waits.update(large.waits)
            self._past.to_check.update(dict.fromkeys(large.waiters))
            if large.was_changed:
                self.changed_by_others.add(run_id)

    def _unload_users_of(self, pools: Collection[str]) -> list[int]:
        """Reload the runs that use these pools, since a task's slots are worked out when it joins the queue."""
        users = [
            id
            for id, run in self.loaded.items()
            if any(task_run.spec.pool in pools for task_run in run.task_runs.values())
        ]
        for run_id in users:
            self._read_again(run_id, 0)
        for run_id in self.in_large_steps:
            self._heads[run_id].is_outdated = True
        return [*users, *self.in_large_steps]

    def _read_again(self, run_id: int, seconds: float) -> None:
        """Unload a run, to read it again once its row is free and these seconds have passed."""
        head = self._heads[run_id]
        head.is_outdated = True
        if head.state is RunState.RUNNING:
            self._run_queues.track(head, self._now)
        self._unload(run_id)
        self.unavailable.add(run_id)
        self._locked[run_id] = time.monotonic() + seconds

    def _free_slot_if_ended(self, run: Run) -> None:
        if run.row.end_date:
            self._run_queues.forget(run.row)
            self.run_creator.look_at(run.row.dag_id)

    def _drop(self, run_id: int) -> None:
        if head := self._heads.pop(run_id, None):
            self._run_queues.forget(head)
            self.run_creator.look_at(head.dag_id)
            self._to_load.discard(head)
        self._unload(run_id)
        self.unavailable.discard(run_id)
        self._locked.pop(run_id, None)

    def _unload(self, run_id: int) -> Iterable[ReadyQueue]:
        for by_run in (self.loaded, self.steps, self._unsettled):
            by_run.pop(run_id, None)
        return self._admission.withdraw(run_id)
