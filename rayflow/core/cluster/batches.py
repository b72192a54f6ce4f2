"""One batch in flight on one worker, and what the scheduler concludes from the news about it.

The worker's reply normally accounts for the whole batch. While that is slow to come, the scheduler polls the node's
agent, which reads the worker's journal. Times are seconds on a steady clock.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from rayflow.core.cluster.workers import NodeState, Unsaved, Worker
from rayflow.model.errors import WorkerError
from rayflow.model.protocol.cluster import EVICTED, DeathReason, WorkerQuery, WorkerStatus
from rayflow.model.protocol.work import AttemptEvent, Outcome, Progress, Revoked, Usage
from rayflow.model.states import Cause, TaskState
from rayflow.settings import Settings

# Most batches are back before this, and so cost their node agent nothing.
FIRST_POLL_SECONDS = 0.1
POLL_SECONDS = 1.0
HELD_UP_SECONDS = 0.25
# An attempt that has run for this long no longer keeps others from a core.
LONG_ATTEMPT_SECONDS = 2.0
# How long a node agent gets to account for a worker that may be dead, and for one that is known to be.
ACCOUNT_SECONDS = 20.0
DEAD_ACCOUNT_SECONDS = 3.0
# A node that goes down ends its workers first. So a worker is blamed only if its node agent outlives it by this long.
CAUSE_SECONDS = 0.5

PREEMPTED = DeathReason(Cause.PREEMPTED, "The worker's node was preempted.")


class Pending(NamedTuple):
    """An attempt that is not yet accounted for."""

    run_id: int
    execution_timeout: float | None = None
    progress_timeout: float | None = None
    is_callback: bool = False
    is_later_rank: bool = False


class Report(NamedTuple):
    """News of an attempt, which is yet to be applied to its run and committed."""

    run_id: int
    event: AttemptEvent
    worker: Worker


@dataclass(eq=False)
class LastProgress:
    """When an attempt, or any rank of a gang, last showed progress. None until an adopted one's node agent says."""

    at: float | None


@dataclass(slots=True)
class Polling:
    next_at: float
    is_awaiting_answer: bool = False
    # Of the journal at the last answer.
    journal_size: int | None = None


@dataclass(slots=True)
class Running:
    """The attempt that the worker was last seen running."""

    attempt_id: int
    usage: Usage | None = None
    # Set if it was then filling its node's memory.
    suspicion: DeathReason | None = None


@dataclass(slots=True)
class Stopping:
    """The scheduler has asked for some of the attempts to be stopped."""

    to_signal: set[int] = field(default_factory=set)


class KillDeadline(NamedTuple):
    """When to kill the worker unless it has answered by then, and what to tell the user."""

    at: float
    reason: DeathReason


@dataclass(slots=True)
class Dying:
    """The worker is dead or about to be killed, and its node agent has yet to account for it."""

    since: float
    # Why the call to it failed.
    failure: WorkerError | None = None
    # How the attempt ended when someone else sent it SIGTERM, which may have been its node going down.
    terminated: Outcome | None = None


@dataclass(slots=True, eq=False)
class InFlightBatch:
    """Follows a batch until each of its attempts has an outcome or is revoked, and adds what it learns to `reports`."""

    number: int
    worker: Worker
    node: NodeState
    pending: dict[int, Pending]
    settings: Settings
    reports: list[Report]
    last_progress: LastProgress
    began: float
    # When the worker was last known to be alive. An attempt that is lost with it is taken to have ended then.
    seen_at: datetime
    # Another scheduler sent it, so its reply is lost and only the journal can tell.
    is_adopted: bool = False
    polling: Polling = field(init=False)
    last_heartbeat: float = field(init=False)
    next_heartbeat_check: float = field(init=False)
    running: Running | None = None
    stopping: Stopping | None = None
    kill_deadline: KillDeadline | None = None
    dying: Dying | None = None

    def __post_init__(self) -> None:
        self.polling = Polling(self.began if self.is_adopted else self.began + FIRST_POLL_SECONDS)
        self.last_heartbeat = self.next_heartbeat_check = self.began

    @property
    def spoils_worker(self) -> bool:
        """Whether the worker has to end with it, since a signal meant for this batch could still reach the next."""
        return self.is_adopted or self.is_ending or self.worker.has_lent or bool(self.worker.notice)

    @property
    def is_ending(self) -> bool:
        return bool(self.dying or self.stopping)

    @property
    def terminated(self) -> Outcome | None:
        return self.dying.terminated if self.dying else None

    def revoke(self, attempt_id: int) -> None:
        if self.worker.notice and self.worker.sched_class.request.num_workers:
            # A rank that never starts would otherwise count as lost with its node.
            self._report(Outcome(attempt_id, TaskState.FAILED, cause=Cause.PREEMPTED, log="", notified=False))
        else:
            self._report(Revoked(attempt_id))

    def on_outcome(self, outcome: Outcome, now: float) -> None:
        if outcome.cause is Cause.STOPPED and not self.stopping:
            self._start_dying(now).terminated = outcome
            self.polling.next_at = min(self.polling.next_at, now + CAUSE_SECONDS)
            return
        if outcome.cause is Cause.STOPPED and self.kill_deadline and self.kill_deadline.reason.cause is Cause.STALLED:
            outcome.cause, outcome.error = self.kill_deadline.reason
        if outcome.cause is Cause.WORKER_DIED and self.node.is_draining:
            outcome.cause, outcome.error = PREEMPTED
        outcome.usage = outcome.usage or self._usage_of(outcome.attempt_id)
        self._report(outcome)

    def on_failure(self, failure: WorkerError, now: float) -> None:
        self._start_dying(now).failure = failure
        self.polling.next_at = now

    def on_node_lost(self, error: str) -> None:
        """Fail all that is pending. Nobody can say what became of the attempts, so each counts as having started."""
        reason = self._known_reason() or DeathReason(Cause.NODE_LOST, error)
        for attempt_id in list(self.pending):
            outcome = self.terminated
            if outcome is None or outcome.attempt_id != attempt_id:
                outcome = Outcome(attempt_id, TaskState.FAILED, notified=False, usage=self._usage_of(attempt_id))
            outcome.cause, outcome.error = self._suspicion_of(attempt_id, reason) or reason
            outcome.ended_at = outcome.ended_at or self.seen_at
            self._report(outcome)

    def request_stop(self, attempt_id: int, now: float) -> None:
        self.stopping = self.stopping or Stopping()
        self.stopping.to_signal.add(attempt_id)
        self.polling.next_at = now

    def check_deadlines(self, now: float) -> None:
        config = self.settings.scheduler
        if now >= self.next_heartbeat_check:
            self.next_heartbeat_check = now + config.task_instance_heartbeat_timeout_detection_interval
            if now - self.last_heartbeat > (timeout := config.task_instance_heartbeat_timeout):
                error = f"No heartbeat came for {timeout:g} s, so the worker was killed."
                self._kill_by(now, Cause.HEARTBEAT_MISSED, error)
        if self.kill_deadline and now >= self.kill_deadline.at and not self.dying:
            self.dying, self.polling.next_at = Dying(now), now
        if dying := self.dying:
            is_dead = self.node.is_silent and (dying.terminated or (dying.failure and dying.failure.cause))
            if now > dying.since + (DEAD_ACCOUNT_SECONDS if is_dead else ACCOUNT_SECONDS):
                self.on_node_lost("The worker's node stopped answering.")

    def poll(self, now: float) -> WorkerQuery:
        """What to ask the node agent. Its answer goes to `on_status`."""
        self.polling.is_awaiting_answer = True
        if self.dying or not self.running:
            self.polling.next_at = now + FIRST_POLL_SECONDS
        else:
            # The polls of one node fall together, so that its agent gets one a second however many workers it has.
            phase = hash(self.worker.node_id) % 1000 / 1000
            self.polling.next_at = now + POLL_SECONDS - (now + phase) % POLL_SECONDS
        # Its worker may be loading one run's file, which the other runs need not wait for.
        is_held_up = not self.running and now - self.began > HELD_UP_SECONDS
        return WorkerQuery(
            self.worker.id,
            list(self.pending),
            known_size=self.polling.journal_size,
            revoke=self.is_adopted or (is_held_up and len({one.run_id for one in self.pending.values()}) > 1),
            stop=list(self.stopping.to_signal & self.pending.keys()) if self.stopping else [],
            kill=self.dying is not None,
            notice=self.worker.notice,
        )

    def on_status(self, status: WorkerStatus, now: float, wall_time: datetime) -> None:
        self.polling.journal_size = status.journal_size
        for outcome in status.outcomes:
            self.on_outcome(outcome, now)
        for attempt_id in status.revoked:
            self.revoke(attempt_id)
        if not status.is_alive:
            self._on_death(status, now)
            return
        self.seen_at = wall_time
        if status.progress:
            self._on_progress(status.progress, now - status.timed_seconds, now)
            self.worker.unsaved = Unsaved(now - (wall_time - status.progress.started_at).total_seconds())
        if self.running and self.running.attempt_id in self.pending:
            self._on_signs_of_life(self.running, status, now)
            self._follow_saves(self.running, status, now)
        if status.was_signalled and self.stopping:
            self.stopping.to_signal.clear()
            error = "The task was told to stop and did not, so its worker was killed."
            self._kill_by(now + self.settings.core.killed_task_cleanup_time, Cause.STOPPED, error)
        if not status.is_stopped and now - self.last_heartbeat >= self.settings.scheduler.task_instance_heartbeat_sec:
            self.last_heartbeat = now
        is_sleeping = self.running is not None and status.is_sleeping
        self.worker.is_blocked = is_sleeping or now - self.began > LONG_ATTEMPT_SECONDS

    def _report(self, event: AttemptEvent) -> None:
        if pending := self.pending.get(event.attempt_id):
            if self.worker.notice and isinstance(event, Outcome) and self._is_due_to_notice(event):
                event.cause, event.error, event.gave_way = Cause.PREEMPTED, self.worker.notice, True
            self.reports.append(Report(pending.run_id, event, self.worker))
            if not isinstance(event, Progress):
                del self.pending[event.attempt_id]

    def _is_due_to_notice(self, outcome: Outcome) -> bool:
        is_cut_short = self.stopping is not None and outcome.cause is Cause.WORKER_DIED
        return is_cut_short or outcome.cause in (Cause.PREEMPTED, Cause.STOPPED)

    def _follow_saves(self, running: Running, status: WorkerStatus, now: float) -> None:
        """Note what a preemption would lose, and stop a preempted attempt once no checkpoint is to be waited for."""
        worker, saves = self.worker, status.saves
        if saves:
            worker.unsaved = Unsaved(now - saves.seconds, has_checkpoint=True, interval=saves.interval)
        # In a gang it may be rank 0 alone that uses the checkpoint, and the others are stopped when that leaves.
        may_save = saves is not None or self.pending[running.attempt_id].is_later_rank
        grace = self.settings.scheduler.preemption_grace_period if may_save else 0
        if status.notice and status.notice.seconds >= grace and not self.stopping:
            self.request_stop(running.attempt_id, now)

    def _on_progress(self, progress: Progress, timed_since: float, now: float) -> None:
        if not (self.running and self.running.attempt_id == progress.attempt_id):
            self.running = Running(progress.attempt_id)
        self._report(progress)
        pending = self.pending.get(progress.attempt_id)
        # The task's own timer starts once it is rendered. This is for code that the timer cannot interrupt.
        if pending and pending.execution_timeout is not None and progress.rendered is not None:
            error = f"The task ran past its execution_timeout of {pending.execution_timeout:g} s and was killed."
            self.worker.ends_by = limit = max(timed_since + pending.execution_timeout, now)
            self._kill_by(limit + self.settings.core.killed_task_cleanup_time, Cause.TIMEOUT, error)

    def _on_signs_of_life(self, running: Running, status: WorkerStatus, now: float) -> None:
        running.suspicion = status.suspicion
        if status.usage:
            peak = max(status.usage.peak_memory, running.usage.peak_memory if running.usage else 0)
            running.usage = Usage(peak, status.usage.cpu_seconds)
        progressed_at = now - status.quiet_seconds
        if self.last_progress.at is None or progressed_at > self.last_progress.at:
            self.last_progress.at = progressed_at
        pending, quiet, core = self.pending[running.attempt_id], now - self.last_progress.at, self.settings.core
        # Each callback has a timer of its own, and logs its expiry. This is for code that the timer cannot interrupt.
        if pending.is_callback and quiet > core.callback_timeout + core.killed_task_cleanup_time:
            error = f"A callback ran past [core] callback_timeout, {core.callback_timeout:g} s, and was killed."
            self._kill_by(now, Cause.TIMEOUT, error)
        if (limit := pending.progress_timeout) and not self.stopping and self._has_stalled(quiet, limit, now):
            error = f"The task logged nothing and saved no checkpoint for its progress_timeout of {limit:g} s."
            self._kill_by(now + core.killed_task_cleanup_time, Cause.STALLED, error)
            self.request_stop(running.attempt_id, now)

    def _has_stalled(self, quiet: float, limit: float, now: float) -> bool:
        if not self.worker.sched_class.request.num_workers:
            return quiet > limit
        # News of another rank's progress may be a poll behind, or not have reached a new leader at all.
        may_lack_news = self.is_adopted and now < self.began + ACCOUNT_SECONDS
        return quiet > limit + POLL_SECONDS and not may_lack_news

    def _on_death(self, status: WorkerStatus, now: float) -> None:
        dying = self._start_dying(now)
        if (reason := self._cause_of_death(dying, status, now)) is None:
            self.polling.next_at = now + FIRST_POLL_SECONDS
            return
        if interrupted := dying.terminated or status.interrupted:
            interrupted.cause, interrupted.error = reason
            interrupted.usage = interrupted.usage or self._usage_of(interrupted.attempt_id)
            interrupted.ended_at = max(interrupted.ended_at or self.seen_at, self.seen_at)
            self._report(interrupted)
        self.on_node_lost("The worker's machine was restarted, or its scratch files were deleted.")

    def _cause_of_death(self, dying: Dying, status: WorkerStatus, now: float) -> DeathReason | None:
        """Why the worker died. None while its node may yet turn out to be going down."""
        if self.kill_deadline and self.kill_deadline.at <= now:
            return self.kill_deadline.reason
        if status.was_out_of_memory:
            return status.memory_reason
        if known := self._known_reason(status.memory_reason):
            return known
        if status.predates_agent and self.is_adopted and not self.running:
            error = "The worker ended together with the rest of Rayflow on its machine."
            return status.suspicion or DeathReason(Cause.NODE_LOST, error)
        if not status.exit and now < dying.since + CAUSE_SECONDS:
            return None
        if dying.terminated:
            return DeathReason(Cause.STOPPED, "Something other than Rayflow sent the worker SIGTERM.")
        how = status.exit or dying.failure
        return DeathReason(Cause.WORKER_DIED, f"The worker died: {how}." if how else "The worker died.")

    def _known_reason(self, memory_reason: DeathReason = EVICTED) -> DeathReason | None:
        """What the executor has said of the worker's end, or of its node."""
        cause = self.dying.failure.cause if self.dying and self.dying.failure else None
        if cause is Cause.OUT_OF_MEMORY:
            return memory_reason
        return PREEMPTED if cause is Cause.PREEMPTED or self.node.is_draining else None

    def _suspicion_of(self, attempt_id: int, reason: DeathReason) -> DeathReason | None:
        """A node that runs out of memory gives neither notice nor SIGTERM."""
        if reason.cause is Cause.PREEMPTED or self.terminated:
            return None
        return self.running.suspicion if self.running and self.running.attempt_id == attempt_id else None

    def _usage_of(self, attempt_id: int) -> Usage | None:
        return self.running.usage if self.running and self.running.attempt_id == attempt_id else None

    def _start_dying(self, now: float) -> Dying:
        self.dying = self.dying or Dying(now)
        return self.dying

    def _kill_by(self, deadline: float, cause: Cause, error: str) -> None:
        if self.kill_deadline is None or deadline < self.kill_deadline.at:
            self.kill_deadline = KillDeadline(deadline, DeathReason(cause, error))
