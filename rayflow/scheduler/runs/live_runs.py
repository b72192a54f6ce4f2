"""The runs that the leader holds in memory, and what a pass does to them.

A run is away while it waits to be read, while someone else has a lock on it, and during a large step. Its attempts
keep their slots then, and its reports wait.
"""

import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from rayflow.core import budget
from rayflow.core.changes import Changes
from rayflow.core.queueing.admission import Admission, Ready, by_ready_queue
from rayflow.core.queueing.fair_queue import ReadyQueue
from rayflow.core.queueing.run_queue import RunQueues, run_queue_of
from rayflow.core.runs import advance
from rayflow.core.runs.run import Run
from rayflow.model.rows import AttemptRow, RunHead
from rayflow.model.states import LIVE, RunState
from rayflow.scheduler.definitions import Definitions
from rayflow.scheduler.runs.depends_on_past import PastWatch, Waiter
from rayflow.scheduler.runs.faults import Blaming
from rayflow.scheduler.runs.large_steps import Done, LargeSteps
from rayflow.scheduler.runs.load_queue import LoadQueue
from rayflow.scheduler.runs.steps import Step
from rayflow.scheduler.runs.timers import Timer, Timers
from rayflow.settings import Settings
from rayflow.store.coordination import outbox
from rayflow.store.coordination.outbox import Subject
from rayflow.store.db.database import Connection, Database
from rayflow.store.runs import live, waits

# How often to look whether a run's row is still locked.
LOCKED_SECONDS = 0.1


@dataclass
class LargeStep:
    # None for a run that has yet to be read.
    step: Step | None
    ready_queues: Iterable[ReadyQueue] = ()
    # Unset until the pass in which it was begun has been committed.
    result: Future[Done | None] | None = None
    # What has come up for the run meanwhile.
    was_signalled: bool = False
    timers: list[Timer] = field(default_factory=list)
    waits: list[int] = field(default_factory=list)
    waiters: list[Waiter] = field(default_factory=list)


class LiveRuns:
    def __init__(self, settings: Settings, database: Database, admission: Admission, large_steps: LargeSteps) -> None:
        self._database = database
        self._admission = admission
        self._large_steps = large_steps
        self._turns = RunQueues()
        self._past = PastWatch()
        self._timers = Timers()
        self.definitions = Definitions(settings, database, admission.limits, self._turns)
        self.calendar = self.definitions.calendar
        # Of every live run, as it was last committed.
        self._heads: dict[int, RunHead] = {}
        # Runs that are running or have attempts out, unless they are away.
        self.loaded: dict[int, Run] = {}
        self.away: set[int] = set()
        self._to_load = LoadQueue()
        # Each with the time at which to try it again.
        self._locked: dict[int, float] = {}
        self.in_large_steps: dict[int, LargeStep] = {}
        self.to_hear: set[int] = set()
        self._waits_to_hear: set[int] = set()
        self._unsettled: dict[int, None] = {}
        # For the leader to act on after the commit.
        self.to_stop: list[AttemptRow] = []
        self.deleted: set[int] = set()
        self.steps: dict[int, Step] = {}
        self.begin_pass(datetime.now(UTC), iter(()))

    def begin_pass(self, now: datetime, attempt_ids: Iterator[int]) -> None:
        self._now, self._attempt_ids, self._rows_left = now, attempt_ids, budget.ROWS
        self._to_load.renew_budget()

    def load_all(self, reader: Connection) -> None:
        """Whatever their size, since a new leader has to know every attempt before it can tell which are orphans."""
        self.definitions.read_all(reader)
        self._hear_of_runs(reader, set(live.live_run_ids(reader)))
        self._load(reader, self._to_load.take_all())

    def hear(self, heard: outbox.Pending) -> None:
        """Take in what others have changed, and the runs that come back."""
        self._take_back_large_steps()
        run_ids, self.to_hear = self.to_hear.union(map(int, heard.keys[Subject.RUN])), set()
        wait_ids, self._waits_to_hear = self._waits_to_hear.union(map(int, heard.keys[Subject.TRIGGER])), set()
        now = time.monotonic()
        to_retry = [run_id for run_id, moment in self._locked.items() if moment <= now]
        if not (heard.ids or run_ids or wait_ids or to_retry or self._to_load):
            return
        with self._database.read() as reader:
            if recounted := self.definitions.hear(reader, heard):
                run_ids.update(self._unload_users_of(recounted))
            still_locked = live.locked_runs(reader, to_retry)
            self._locked |= dict.fromkeys(still_locked, now + LOCKED_SECONDS)
            self._hear_of_runs(reader, run_ids | (set(to_retry) - still_locked))
            self._load_next(reader)
            for wait, fired in waits.fired(reader, wait_ids):
                if step := self.touch(wait.run):
                    step.on_fired(wait, fired)
                elif large := self.in_large_steps.get(wait.run):
                    large.waits.append(wait.id)

    def touch(self, run_id: int) -> Step | None:
        if run_id not in self.steps and (run := self.loaded.get(run_id)):
            self.steps[run_id] = Step(run, Changes(self._now, self._attempt_ids))
        return self.steps.get(run_id)

    def changes_of(self, run: Run) -> Changes:
        step = self.touch(run.row.id)
        assert step is not None
        return step.changes

    def track(self, head: RunHead) -> None:
        self._heads[head.id] = head
        self._turns.track(head, self._now)
        if head.deadline_at:
            self._timers.add([(head.deadline_at, head.id, None)])

    def why_away(self, run_id: int) -> str | None:
        if run_id in self._locked:
            return "Another client of the database holds a lock on its run."
        return "The scheduler is reading its run, or making a large change to it." if run_id in self.away else None

    def next_wake(self, now: datetime) -> datetime | None:
        if self.to_hear or self._waits_to_hear or self._to_load or self._unsettled or self._past.to_check:
            return now
        moments = (
            self._timers.next_moment,
            self._turns.next_wake(now),
            self.calendar.next_wake(now),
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
        self._make_way(looked_at.union(step.run.row.dag_id for step in self.steps.values()))
        for step in self.steps.values():
            self._enqueue(step, by_ready_queue(step.run, step.changes.ready))

    def void(self, run_ids: Collection[int], seconds: float) -> None:
        """The commit leaves these runs out, so what this pass did to them in memory is void."""
        rows = [self.steps[run_id].run.row for run_id in run_ids]
        # Nor may a run start in the place of one that has not ended after all.
        lines = {run_queue_of(row) for row in rows if row.end_date}
        begun = (large.step for large in self.in_large_steps.values() if large.step and not large.result)
        started = [s.run.row for s in (*self.steps.values(), *begun) if s.has_started_run]
        for row in (*rows, *(row for row in started if run_queue_of(row) in lines)):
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
                large.result = self._large_steps.load(head, self.definitions.graph_of(head), self._has_turn(head))

    def _on_saved(self, step: Step) -> None:
        run, row, changes = step.run, step.run.row, step.changes
        self.to_stop += changes.stops
        self._timers.add(changes.timers)
        self._past.to_check.update(dict.fromkeys(changes.past_questions))
        self._past.on_committed(run)
        self._heads[row.id].state, self._heads[row.id].deadline_at = row.state, row.deadline_at
        if row.state is not RunState.RUNNING and not run.attempts:
            self._unload(row.id)
            self._admission.forget(row.id)
            if row.end_date and not row.deadline_at:
                del self._heads[row.id]
            else:
                size = RunHead.of(row, sum(len(node.instances) for node in run.task_runs.values())).size
                self._heads[row.id].size, self._heads[row.id].has_attempts = size, False

    def _enqueue(self, step: Step, ready: Ready) -> None:
        for wait in step.changes.deleted_triggers:
            self._admission.release(step.run.row.id, wait)
        self._admission.add(step.run, ready)

    def _on_timer(self, timer: Timer) -> None:
        _, run_id, instance = timer
        if step := self.touch(run_id):
            with Blaming(run_id):
                step.keep_deadlines()
                advance.on_timer(step.run, instance, step.changes)
        elif large := self.in_large_steps.get(run_id):
            large.timers.append(timer)
        elif (head := self._heads.get(run_id)) and head.deadline_at and head.deadline_at <= self._now:
            self._want(head)

    def _check_past(self) -> set[str]:
        """Return the DAGs that were looked at."""
        waiters = self._past.take_some()
        for waiter in waiters:
            if large := self.in_large_steps.get(waiter[0]):
                large.waiters.append(waiter)
        for run in self._past.check(self._database, self.loaded, waiters) if waiters else ():
            self.touch(run.row.id)
        return {self._heads[run_id].dag_id for run_id, _ in waiters if run_id in self._heads}

    def _settle(self, run_ids: Iterable[int]) -> None:
        for run_id in dict.fromkeys(run_ids):
            if (step := self.touch(run_id)) is None:
                continue
            changes, before, had_room = step.changes, len(step.changes.instances), self._rows_left > budget.ROWS / 2
            changes.most_instances = before + max(self._rows_left, budget.FEW_ROWS) + step.rows_for_reports
            with Blaming(run_id):
                is_settled = advance.settle(step.run, changes)
            self._rows_left -= len(changes.instances) - before
            if step.is_large or (had_room and not is_settled):
                self.in_large_steps[run_id] = LargeStep(step, self._unload(run_id))
                self.away.add(run_id)
            elif is_settled:
                self._unsettled.pop(run_id, None)
                self._free_turn_if_ended(step.run)
            else:
                self._unsettled[run_id] = None

    def _start_runs(self) -> list[int]:
        started = []
        for run_id in self._turns.take_startable(self._now):
            if step := self.touch(run_id):
                with Blaming(run_id):
                    step.start()
                started.append(run_id)
            else:
                self._want(self._heads[run_id])
        if self._to_load:
            with self._database.read() as reader:
                started += self._load_next(reader)
        return started

    def _has_turn(self, head: RunHead) -> bool:
        """A queued run that may not use the turn that it was given goes back into the line."""
        if not (has_turn := self._turns.has_turn(head)) and head.state is RunState.QUEUED:
            self._turns.track(head, self._now)
        return has_turn

    def _make_way(self, dag_ids: Collection[str]) -> None:
        """A run that can only wait for an earlier one must not hold the turn that the earlier one needs."""
        for run_id, previous in self._past.waiting_in(dag_ids):
            run = self.loaded.get(run_id)
            is_in_the_way = run and run.row.state is RunState.RUNNING and self._turns.is_waiting_with(previous, run.row)
            if run and is_in_the_way and advance.is_stalled(run):
                advance.requeue(run, self.changes_of(run))
                self._turns.track(RunHead.of(run.row, 0), self._now)

    def _hear_of_runs(self, reader: Connection, run_ids: set[int]) -> None:
        for run_id in run_ids & self.in_large_steps.keys():
            self.in_large_steps[run_id].was_signalled = True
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
                self._want(head)
            else:
                self._admission.forget(head.id)

    def _is_current(self, head: RunHead) -> bool:
        known = self._heads.get(head.id)
        return known is not None and known.revision == head.revision and not known.is_outdated

    def _want(self, head: RunHead) -> None:
        if head.id not in self.away:
            self.away.add(head.id)
            self._to_load.add(head)

    def _load_next(self, reader: Connection) -> list[int]:
        small, large = self._to_load.take()
        self.in_large_steps |= {head.id: LargeStep(None) for head in large}
        return self._load(reader, small)

    def _load(self, reader: Connection, heads: list[RunHead]) -> list[int]:
        rows = live.run_rows(reader, [head.id for head in heads])
        # The signal of a run that has been deleted or changed since its head was read is on its way.
        changed = {row.id for row in rows if row.revision != self._heads[row.id].revision}
        out = live.unfinished_attempts(reader, [head.id for head in heads if head.has_attempts or head.id in changed])
        for run in live.load_runs(reader, [(row, self.definitions.graph_of(row), out[row.id]) for row in rows]):
            self.away.remove(run_id := run.row.id)
            self.loaded[run_id] = run
            step = self.steps[run_id] = Step(run, Changes(self._now, self._attempt_ids))
            with Blaming(run_id):
                self._admission.hold(run)
                step.take_up(reader, run_id not in changed and self._has_turn(self._heads[run_id]))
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
            self.away.remove(run_id)
            if large.step is None:
                self._admission.hold(run)
            self._admission.restore(large.ready_queues)
            self._enqueue(done.step, done.ready)
            self._free_turn_if_ended(run)
            self._on_saved(done.step)
            if run.row.state is RunState.QUEUED:  # Its turn may have come meanwhile.
                self._turns.track(self._heads[run_id], self._now)
            self._timers.add(large.timers)
            self._waits_to_hear.update(large.waits)
            self._past.to_check.update(dict.fromkeys(large.waiters))
            if large.was_signalled:
                self.to_hear.add(run_id)

    def _unload_users_of(self, pools: Collection[str]) -> list[int]:
        """A task's slots are worked out when it joins the queue, so a change in how they count reloads its run."""
        users = [
            id for id, run in self.loaded.items() if any(node.spec.pool in pools for node in run.task_runs.values())
        ]
        for run_id in users:
            self._read_again(run_id, 0)
        for run_id in self.in_large_steps:
            self._heads[run_id].is_outdated = True
        return [*users, *self.in_large_steps]

    def _read_again(self, run_id: int, seconds: float) -> None:
        """Once its row is free, and no sooner than this."""
        head = self._heads[run_id]
        head.is_outdated = True
        if head.state is RunState.RUNNING:
            self._turns.track(head, self._now)
        self._unload(run_id)
        self.away.add(run_id)
        self._locked[run_id] = time.monotonic() + seconds

    def _free_turn_if_ended(self, run: Run) -> None:
        if run.row.end_date:
            self._turns.forget(run.row)
            self.calendar.look_at(run.row.dag_id)

    def _drop(self, run_id: int) -> None:
        if head := self._heads.pop(run_id, None):
            self._turns.forget(head)
            self.calendar.look_at(head.dag_id)
            self._to_load.discard(head)
        self._unload(run_id)
        self.away.discard(run_id)
        self._locked.pop(run_id, None)

    def _unload(self, run_id: int) -> Iterable[ReadyQueue]:
        for by_run in (self.loaded, self.steps, self._unsettled):
            by_run.pop(run_id, None)
        return self._admission.withdraw(run_id)
