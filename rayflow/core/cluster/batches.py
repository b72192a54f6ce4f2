"""One batch in flight on one worker, and what the scheduler concludes from the news about it.

Times are seconds on a steady clock.
"""

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from rayflow.core.cluster.workers import NodeState, Worker
from rayflow.model.errors import WorkerError
from rayflow.model.protocol.cluster import EVICTED, Inquiry, Verdict, WorkerStatus
from rayflow.model.protocol.work import Outcome, Progress, Usage
from rayflow.model.states import Cause, TaskState
from rayflow.settings import Settings

# Most batches are back before this, and so cost their node agent nothing.
FIRST_LOOK_SECONDS = 0.1
LOOK_SECONDS = 1.0
HELD_UP_SECONDS = 0.25
# An attempt that has run for this long no longer keeps others from a core.
LONG_ATTEMPT_SECONDS = 2.0
# How long a node agent gets to account for a worker that may be dead, and for one that is known to be.
ACCOUNT_SECONDS = 20.0
DEAD_ACCOUNT_SECONDS = 3.0
# A node that goes down ends its workers first. So a worker is blamed only if its node agent outlives it by this long.
CAUSE_SECONDS = 0.5

PREEMPTED = Cause.PREEMPTED, "The worker's node was preempted."


class Pending(NamedTuple):
    run_id: int
    execution_timeout: float | None = None
    progress_timeout: float | None = None
    is_callback: bool = False


class Report(NamedTuple):
    run_id: int
    attempt_id: int
    # None if the attempt never started and never will.
    news: Outcome | Progress | None
    worker: Worker


@dataclass(eq=False)
class Pulse:
    """When an attempt, or any rank of a gang, last showed progress."""

    at: float


@dataclass(slots=True, eq=False)
class InFlightBatch:
    worker: Worker
    site: NodeState
    pending: dict[int, Pending]
    settings: Settings
    reports: list[Report]
    pulse: Pulse
    began: float
    # When the worker was last known to be alive. An attempt that is lost with it is taken to have ended then.
    seen_at: datetime
    # Another scheduler sent it, so its reply is lost and only the journal can tell.
    is_adopted: bool = False
    is_being_asked_about: bool = False
    next_look: float = field(init=False)
    last_beat: float = field(init=False)
    next_check: float = field(init=False)
    known_size: int = -1
    running: int | None = None
    usage: Usage | None = None
    to_stop: set[int] = field(default_factory=set)
    was_told_to_stop: bool = False
    # When to kill the worker unless it has answered by then, and what to tell the user.
    kill_at: float = math.inf
    verdict: Verdict | None = None
    # Why the call failed, and when the worker was first known to be dead or beyond hope.
    failure: WorkerError | None = None
    doomed_at: float = math.inf
    # What the attempt said when someone else sent it SIGTERM, which may have been its node going down.
    last_words: Outcome | None = None

    def __post_init__(self) -> None:
        self.next_look = self.began + (0 if self.is_adopted else FIRST_LOOK_SECONDS)
        self.last_beat = self.next_check = self.began

    @property
    def spoils_worker(self) -> bool:
        """A signal meant for this batch could still reach the next."""
        return self.is_adopted or self.doomed_at < math.inf or self.was_told_to_stop

    def report(self, attempt_id: int, news: Outcome | Progress | None) -> None:
        if pending := self.pending.get(attempt_id):
            self.reports.append(Report(pending.run_id, attempt_id, news, self.worker))
            if not isinstance(news, Progress):
                del self.pending[attempt_id]

    def on_outcome(self, outcome: Outcome, now: float) -> None:
        if outcome.cause is Cause.STOPPED and not self.was_told_to_stop:
            self.last_words, self.doomed_at = outcome, min(self.doomed_at, now)
            self.next_look = min(self.next_look, now + CAUSE_SECONDS)
            return
        if outcome.cause is Cause.STOPPED and self.verdict and self.verdict[0] is Cause.STALLED:
            outcome.cause, outcome.error = self.verdict
        if outcome.cause is Cause.WORKER_DIED and self.site.machine.is_draining:
            outcome.cause, outcome.error = PREEMPTED
        if outcome.attempt_id == self.running:
            outcome.usage = outcome.usage or self.usage
        self.report(outcome.attempt_id, outcome)

    def on_node_lost(self, error: str) -> None:
        """Nobody can say what became of the attempts, so each counts as having started."""
        cause, error = self._known_cause() or (Cause.NODE_LOST, error)
        for attempt_id in list(self.pending):
            outcome = self._known_of(attempt_id)
            outcome.cause, outcome.error, outcome.ended_at = cause, error, outcome.ended_at or self.seen_at
            self.report(attempt_id, outcome)

    def request_stop(self, attempt_id: int, now: float) -> None:
        self.to_stop.add(attempt_id)
        self.was_told_to_stop, self.next_look = True, now

    def on_failure(self, failure: WorkerError, now: float) -> None:
        self.failure, self.doomed_at, self.next_look = failure, min(self.doomed_at, now), now

    def check_deadlines(self, now: float) -> None:
        config = self.settings.scheduler
        if now >= self.next_check:
            self.next_check = now + config.task_instance_heartbeat_timeout_detection_interval
            if now - self.last_beat > (timeout := config.task_instance_heartbeat_timeout):
                self._kill_by(
                    now, Cause.HEARTBEAT_MISSED, f"No heartbeat came for {timeout:g} s, so the worker was killed."
                )
        if now >= self.kill_at and self.doomed_at == math.inf:
            self.doomed_at = self.next_look = now
        is_over = self.site.is_silent and (self.last_words or (self.failure and self.failure.cause))
        if now > self.doomed_at + (DEAD_ACCOUNT_SECONDS if is_over else ACCOUNT_SECONDS):
            self.on_node_lost("The worker's node stopped answering.")

    def inquiry(self, now: float) -> Inquiry:
        self.is_being_asked_about = True
        is_doomed = self.doomed_at < math.inf
        # Looks at one node fall together, so that its node agent gets one question a second however many workers it has.
        to_next_beat = LOOK_SECONDS - (now + hash(self.worker.node) % 1000 / 1000) % LOOK_SECONDS
        self.next_look = now + (FIRST_LOOK_SECONDS if is_doomed or self.running is None else to_next_beat)
        stop = list(self.to_stop & self.pending.keys())
        # Its worker may be loading one run's file, which the other runs need not wait for.
        is_held_up = self.running is None and now - self.began > HELD_UP_SECONDS
        revoke = self.is_adopted or (is_held_up and len({one.run_id for one in self.pending.values()}) > 1)
        return Inquiry(self.worker.id, list(self.pending), self.known_size, revoke, stop, is_doomed)

    def on_status(self, status: WorkerStatus, now: float) -> None:
        self.known_size = status.journal_size
        for outcome in status.outcomes:
            self.on_outcome(outcome, now)
        for attempt_id in status.revoked:
            self.report(attempt_id, None)
        if not status.is_alive:
            self._on_death(status, now)
            return
        self.seen_at = datetime.now(UTC)
        if status.progress:
            self._on_progress(status.progress, now - status.timed_seconds, now)
        if self.running in self.pending:
            self._on_signs_of_life(self.pending[self.running], status, now)
        if status.was_signalled:
            self.to_stop.clear()
            cause, error = Cause.STOPPED, "The task was told to stop and did not, so its worker was killed."
            self._kill_by(now + self.settings.core.killed_task_cleanup_time, cause, error)
        if not status.is_stopped and now - self.last_beat >= self.settings.scheduler.task_instance_heartbeat_sec:
            self.last_beat = now
        self.worker.is_parked = now - self.began > LONG_ATTEMPT_SECONDS or (
            self.running is not None and status.is_sleeping
        )

    def _on_progress(self, progress: Progress, timed_since: float, now: float) -> None:
        self.running = progress.attempt_id
        pending = self.pending.get(progress.attempt_id)
        self.report(progress.attempt_id, progress)
        # The task's own timer starts once it is rendered. This is for code that the timer cannot interrupt.
        if pending and pending.execution_timeout is not None and progress.rendered is not None:
            error = f"The task ran past its execution_timeout of {pending.execution_timeout:g} s and was killed."
            limit = max(timed_since + pending.execution_timeout, now)
            self._kill_by(limit + self.settings.core.killed_task_cleanup_time, Cause.TIMEOUT, error)

    def _on_signs_of_life(self, pending: Pending, status: WorkerStatus, now: float) -> None:
        if status.usage:
            peak = max(status.usage.peak_memory, self.usage.peak_memory if self.usage else 0)
            self.usage = Usage(peak, status.usage.cpu_seconds)
        self.pulse.at = max(self.pulse.at, now - status.quiet_seconds)
        limit, core = pending.progress_timeout, self.settings.core
        # Each callback has a timer of its own, and logs its expiry. This is for code that the timer cannot interrupt.
        if pending.is_callback and now - self.pulse.at > core.callback_timeout + core.killed_task_cleanup_time:
            error = f"A callback ran past [core] callback_timeout, {core.callback_timeout:g} s, and was killed."
            self._kill_by(now, Cause.TIMEOUT, error)
        # News of another rank's progress may be a look behind.
        slack = LOOK_SECONDS if self.worker.sched_class.request.num_workers else 0
        may_lack_news = slack and self.is_adopted and now < self.began + ACCOUNT_SECONDS
        if limit and not (self.was_told_to_stop or may_lack_news) and now - self.pulse.at > limit + slack:
            error = f"The task logged nothing and saved no checkpoint for its progress_timeout of {limit:g} s."
            self._kill_by(now + core.killed_task_cleanup_time, Cause.STALLED, error)
            self.request_stop(self.running or 0, now)

    def _on_death(self, status: WorkerStatus, now: float) -> None:
        self.doomed_at = min(self.doomed_at, now)
        if self.kill_at <= now and self.verdict:
            cause, error = self.verdict
        elif known := status.memory_verdict if status.was_out_of_memory else self._known_cause(status.memory_verdict):
            cause, error = known
        elif status.predates_agent and self.is_adopted and self.running is None:
            cause, error = Cause.NODE_LOST, "The worker ended together with the rest of Rayflow on its machine."
        elif not status.exit and now < self.doomed_at + CAUSE_SECONDS:
            self.next_look = now + FIRST_LOOK_SECONDS
            return
        elif self.last_words:
            cause, error = Cause.STOPPED, "Something other than Rayflow sent the worker SIGTERM."
        else:
            how = status.exit or self.failure
            cause, error = Cause.WORKER_DIED, f"The worker died: {how}." if how else "The worker died."
        if casualty := self.last_words or status.casualty:
            casualty.cause, casualty.error, casualty.usage = cause, error, casualty.usage or self.usage
            casualty.ended_at = max(casualty.ended_at or self.seen_at, self.seen_at)
            self.report(casualty.attempt_id, casualty)
        self.on_node_lost("The worker's machine was restarted, or its scratch files were deleted.")

    def _known_cause(self, memory_verdict: Verdict = EVICTED) -> Verdict | None:
        told = self.failure and self.failure.cause
        if told is Cause.OUT_OF_MEMORY:
            return memory_verdict
        return PREEMPTED if told is Cause.PREEMPTED or self.site.machine.is_draining else None

    def _known_of(self, attempt_id: int) -> Outcome:
        if self.last_words and self.last_words.attempt_id == attempt_id:
            return self.last_words
        return Outcome(
            attempt_id, TaskState.FAILED, notified=False, usage=self.usage if attempt_id == self.running else None
        )

    def _kill_by(self, deadline: float, cause: Cause, error: str) -> None:
        if deadline < self.kill_at:
            self.kill_at, self.verdict = deadline, (cause, error)
