"""What a failed attempt leads to: a rerun that costs no retry, a retry, or the task's failure."""

import zlib
from datetime import timedelta

from rayflow.core.changes import Changes, key_of
from rayflow.core.runs import callbacks, instances
from rayflow.core.runs.run import Run
from rayflow.model.dag_spec import TaskSpec
from rayflow.model.protocol.work import Outcome
from rayflow.model.rows import InstanceRow
from rayflow.model.states import INFRASTRUCTURE, Cause, TaskState

LONGEST_BACKOFF = 24 * 3600
LONGEST_EVICTION_PAUSE = 300
# What is doubled for a task that asked for no memory, and died before it was measured.
ASSUMED_MEMORY = 2**29


def on_failure(run: Run, instance: InstanceRow, outcome: Outcome, changes: Changes) -> None:
    """Run the instance again at no cost, or with more memory, or as a retry, or else fail it."""
    task = run.task_runs[instance.task_id].spec
    if outcome.gave_way:
        _rerun(run, instance, changes)
        # It has started within its queue_timeout, and the work that took its place must not make it fail.
        instance.due_at = None
    elif outcome.cause in INFRASTRUCTURE and instance.infra_retries < task.policy.max_reruns:
        instance.infra_retries += 1
        if outcome.cause is Cause.EVICTED and instance.infra_retries > 1 and instance.resumption is None:
            _rerun_later(run, instance, changes)
        else:
            _rerun(run, instance, changes)
    elif (
        outcome.cause is Cause.OUT_OF_MEMORY
        and (memory := instance.memory or task.request.memory) < task.policy.max_memory
    ):
        memory = memory or max(outcome.usage.peak_memory if outcome.usage else 0, ASSUMED_MEMORY)
        instance.memory = min(2 * memory, task.policy.max_memory)
        _rerun(run, instance, changes)
    elif outcome.retryable and instance.try_number <= instance.max_tries:
        instance.due_at = outcome.due_at or (instance.end_date or changes.now) + retry_delay(task, instance)
        run.set_state(instance, TaskState.UP_FOR_RETRY, changes)
        changes.wake_when_due(instance)
        if task.notifies_on_retry and not outcome.notified:
            callbacks.order_for_task(run, instance, outcome.error, changes)
    else:
        instances.fail(run, instance, outcome.error, changes, notify=not outcome.notified)


def _rerun(run: Run, instance: InstanceRow, changes: Changes) -> None:
    instance.end_date, instance.start_date = None, instance.start_date or changes.now
    if instance.resumption is None:
        run.drop_values(instance, changes)
    instances.make_ready(run, instance, changes)


def _rerun_later(run: Run, instance: InstanceRow, changes: Changes) -> None:
    """Back off, since a node may stay full for minutes, and retries at once would all be spent within seconds."""
    pause = timedelta(seconds=min(2 ** (instance.infra_retries - 1), LONGEST_EVICTION_PAUSE))
    instance.end_date, instance.due_at = None, changes.now + pause
    reason = "Its node ran out of memory through no fault of its own."
    run.set_state(instance, TaskState.UP_FOR_RESCHEDULE, changes, reason)
    changes.wake_when_due(instance)


def retry_delay(task: TaskSpec, instance: InstanceRow) -> timedelta:
    seconds = task.retry_delay
    if task.retry_backoff:
        # Up to twice as long, so that tasks felled by one outage do not all return at once.
        spread = 1 + zlib.crc32(repr((key_of(instance), instance.try_number)).encode()) / 2**32
        retry = max(instance.try_number - (instance.max_tries - task.retries), 1)
        # Both are bounded, or the power could overflow.
        growth = min(task.retry_backoff, LONGEST_BACKOFF) ** min(retry - 1, 50)
        seconds = min(max(seconds, 1) * growth * spread, LONGEST_BACKOFF)
        if task.max_retry_delay is not None:
            seconds = min(seconds, task.max_retry_delay)
    return timedelta(seconds=seconds)
