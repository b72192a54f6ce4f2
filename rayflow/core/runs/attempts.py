"""The life of an attempt, from being queued to its outcome. A late, repeated or stale report changes nothing."""

from collections.abc import Iterable, Iterator
from typing import assert_never

import msgspec

from rayflow.core.changes import Changes, key_of
from rayflow.core.cluster.workers import Worker
from rayflow.core.runs import callbacks, failures, gangs, instances
from rayflow.core.runs.run import Run
from rayflow.model.assets import EventSource
from rayflow.model.dag_spec import SKIPPED_KEY
from rayflow.model.protocol.resume import stored_key
from rayflow.model.protocol.work import AttemptEvent, Outcome, Progress, Pushed, Revoked
from rayflow.model.rows import AttemptRow, InstanceRow, MetricRow, QuestionRow, TriggerRow, XComRow
from rayflow.model.states import FINISHED, INFRASTRUCTURE, Cause, TaskState


def queue(
    run: Run, waiting: InstanceRow | AttemptRow, worker: Worker, attempt_ids: Iterator[int], changes: Changes
) -> list[AttemptRow]:
    """Make the attempt for a scheduled task instance or callback or, for a gang, one for each rank.

    Each of `attempt_ids` has to be higher than any before it, since a fencing token revokes all ids up to its own.
    """
    made = []
    for rank, member in enumerate(worker.members):
        attempt_id = next(attempt_ids)
        if isinstance(waiting, InstanceRow):
            attempt = AttemptRow(
                id=attempt_id,
                run=waiting.run,
                task_id=waiting.task_id,
                map_index=waiting.map_index,
                try_number=waiting.try_number,
                state=TaskState.QUEUED,
                snapshot_id=run.row.snapshot_id,
                queued_at=changes.now,
            )
        else:
            attempt = msgspec.structs.replace(waiting, id=attempt_id, state=TaskState.QUEUED)
        attempt.rank = rank if worker.gang else None
        attempt.version_id = run.row.version_id
        _locate(attempt, member)
        run.add_attempt(attempt)
        changes.attempts[attempt_id] = attempt
        made.append(attempt)
    if isinstance(waiting, InstanceRow):
        waiting.attempt_id, waiting.due_at = made[0].id, None
        run.set_state(waiting, TaskState.QUEUED, changes)
    else:
        _erase(run, waiting, changes)
    return made


def _locate(attempt: AttemptRow, worker: Worker) -> None:
    request = worker.sched_class.request
    attempt.executor, attempt.node, attempt.worker = worker.sched_class.executor, worker.node_id, worker.id
    attempt.ray_actor_id = worker.ready.ray_actor_id if worker.ready else None
    attempt.cpus = request.num_cpus or None
    attempt.gpus = worker.gpus or None
    attempt.memory = request.memory or None
    attempt.fills_gap = worker.fills_gap or None
    if worker.devices:
        attempt.devices = ",".join(map(str, worker.devices))


def is_wanted(run: Run, attempt: AttemptRow) -> bool:
    """Whether an unfinished attempt should go on, or else be stopped."""
    if attempt.callback:
        return attempt.cause is not Cause.STOPPED
    if (instance := run.instance_of(attempt)) is None:
        return False
    gang_outcome = gangs.outcome_so_far(instance)
    return gang_outcome is None or gang_outcome.state is TaskState.SUCCESS


def on_event(run: Run, event: AttemptEvent, changes: Changes) -> None:
    """Apply what has been learned of an attempt."""
    if (attempt := run.attempts.get(event.attempt_id)) is None:
        return
    if isinstance(event, Outcome):
        if event.is_cache_miss:
            _on_cache_miss(run, attempt, changes)
        else:
            _on_outcome(run, attempt, event, changes)
    elif isinstance(event, Progress):
        _on_progress(run, attempt, event, changes)
    elif isinstance(event, Revoked):
        _on_revoked(run, attempt, changes)
    else:
        assert_never(event)


def _on_progress(run: Run, attempt: AttemptRow, progress: Progress, changes: Changes) -> None:
    attempt.state = TaskState.RUNNING
    if instance := _record(run, attempt, progress, changes):
        run.set_state(instance, TaskState.RUNNING, changes)


def _on_revoked(run: Run, attempt: AttemptRow, changes: Changes) -> None:
    if attempt.rank is not None:
        # One that was told to stop is not to blame for what another rank did.
        cause = Cause.NODE_LOST if is_wanted(run, attempt) else Cause.STOPPED
        outcome = Outcome(attempt.id, TaskState.FAILED, cause=cause, error="It never started.", log="")
        _on_outcome(run, attempt, outcome, changes)
    elif not attempt.callback:
        _queue_again(run, attempt, changes)
    elif attempt.state is not TaskState.SCHEDULED:
        attempt.state = TaskState.SCHEDULED
        changes.attempts[attempt.id] = attempt
        changes.ready.append(attempt)


def _on_cache_miss(run: Run, probe: AttemptRow, changes: Changes) -> None:
    """Queue the task instance for the resources that it really needs, as though it had never started."""
    if instance := run.instance_of(probe):
        run.task_runs[probe.task_id].cache_misses.add(probe.map_index)
        instance.start_date = instance.first_start = None
    _queue_again(run, probe, changes)


def _queue_again(run: Run, attempt: AttemptRow, changes: Changes) -> None:
    """Undo an attempt that ran none of its task's code, so that it leaves no trace and costs no try."""
    _erase(run, attempt, changes)
    if instance := run.instance_of(attempt):
        # It keeps the attempt's id, by which a clear tells the checkpoints of all its earlier attempts.
        instances.make_ready(run, instance, changes)
    else:
        _on_unwanted_gone(run, attempt, changes)


def _erase(run: Run, attempt: AttemptRow, changes: Changes) -> None:
    run.remove_attempt(attempt)
    changes.delete_attempt(attempt)


def _on_outcome(run: Run, attempt: AttemptRow, outcome: Outcome, changes: Changes) -> None:
    run.remove_attempt(attempt)
    if attempt.callback and outcome.cause in INFRASTRUCTURE and attempt.cause is not Cause.STOPPED:
        callbacks.order_again(run, attempt, changes)
    callbacks.on_ended(run, attempt, changes)
    _record_end(attempt, outcome, changes)
    instance = _record(run, attempt, outcome, changes)
    if instance is None:
        _on_unwanted_gone(run, attempt, changes)
        return
    if attempt.rank is not None:
        if (of_gang := gangs.on_rank_ended(run, instance, attempt, outcome, changes)) is None:
            return
        outcome = of_gang
    instance.end_date = attempt.end_date
    # A rerun goes on from where the task was resumed.
    if outcome.cause not in INFRASTRUCTURE:
        instance.resumption = None
    if outcome.state is TaskState.FAILED:
        failures.on_failure(run, instance, outcome, changes)
    elif outcome.state in FINISHED:
        _finish(run, instance, outcome, changes)
    else:
        _suspend(run, instance, outcome, changes)


def _record_end(attempt: AttemptRow, outcome: Outcome, changes: Changes) -> None:
    attempt.state, attempt.end_date = outcome.state, outcome.ended_at or changes.now
    attempt.cause, attempt.error, attempt.log = outcome.cause, outcome.error, outcome.log
    attempt.was_cached, attempt.cache_reason = outcome.was_cached or None, outcome.cache_reason
    attempt.reused = outcome.reused
    attempt.resume_key = outcome.resume_key and stored_key(attempt.run, attempt.task_id, outcome.resume_key)
    attempt.resume_record = outcome.resume_record
    if usage := outcome.usage:
        attempt.peak_memory, attempt.cpu_seconds = usage.peak_memory, usage.cpu_seconds
        attempt.gpu_utilization, attempt.peak_gpu_memory = usage.gpu_utilization, usage.peak_gpu_memory
    for metric in outcome.metrics:
        changes.metrics.append(MetricRow(attempt.id, metric.name, metric.step, metric.value, metric.at))


def _record(run: Run, attempt: AttemptRow, report: Progress | Outcome, changes: Changes) -> InstanceRow | None:
    """Note what a report says of the attempt, and of its task instance if that still waits for it."""
    attempt.start_date = report.started_at or attempt.start_date
    if attempt.start_date and attempt.end_date:
        attempt.end_date = max(attempt.end_date, attempt.start_date)
    attempt.rendered = report.rendered or attempt.rendered
    attempt.records = report.records or attempt.records
    attempt.inputs = report.inputs or attempt.inputs
    changes.attempts[attempt.id] = attempt
    if instance := run.instance_of(attempt):
        instance.start_date = instance.start_date or attempt.start_date
        instance.first_start = instance.first_start or attempt.start_date
        instance.map_label = report.map_label or instance.map_label
        if report.values and not attempt.rank:
            _keep_values(run, instance, report.values, changes)
    return instance


def _keep_values(run: Run, instance: InstanceRow, values: Iterable[Pushed], changes: Changes) -> None:
    kept, rows = run.task_runs[instance.task_id].values, changes.values.setdefault(key_of(instance), {})
    for value in values:
        rows[value.key] = XComRow(
            instance.run, instance.task_id, value.key, instance.map_index, value.data, value.length, changes.now
        )
        if value.key in kept:
            kept[value.key].keep(instance.map_index, value.data, value.length)


def _on_unwanted_gone(run: Run, attempt: AttemptRow, changes: Changes) -> None:
    """Release what waited for an attempt to stop: its own instance's restart, and teardowns."""
    if task := run.graph.owner_of(attempt.task_id):
        run.to_review.extend((task_run, None) for task_run in run.present(task.awaited_by) if task_run.spec.is_teardown)
    instance = run.instance(attempt.task_id, attempt.map_index)
    if (
        instance
        and instance.state is TaskState.RESTARTING
        and instance.attempt_id == attempt.lead_id
        and not run.attempts_of(instance)
    ):
        run.set_state(instance, None, changes)
        run.to_review.append((run.task_runs[instance.task_id], instance.map_index))


def _finish(run: Run, instance: InstanceRow, outcome: Outcome, changes: Changes) -> None:
    if outcome.skip:
        skipped = Pushed(SKIPPED_KEY, msgspec.json.encode({"skipped": outcome.skip}).decode())
        _keep_values(run, instance, [skipped], changes)
        skip(run, instance, outcome.skip, changes)
    if outcome.asset_updates and outcome.state is TaskState.SUCCESS:
        source = EventSource(run.row.dag_id, run.row.run_id, instance.task_id, instance.map_index)
        changes.asset_updates += ((update, source) for update in outcome.asset_updates)
    run.set_state(instance, outcome.state, changes)
    if (
        not outcome.notified
        and outcome.state is TaskState.SUCCESS
        and run.task_runs[instance.task_id].spec.notifies_on_success
    ):
        callbacks.order_for_task(run, instance, None, changes)


def _suspend(run: Run, instance: InstanceRow, outcome: Outcome, changes: Changes) -> None:
    """Let the try of an instance that was rescheduled or has deferred go on without a worker."""
    instance.end_date, instance.due_at = None, outcome.due_at
    run.set_state(instance, outcome.state, changes)
    changes.wake_when_due(instance)
    if deferral := outcome.deferral:
        instance.resumption = msgspec.json.encode(deferral.resumption).decode()
        wait = (outcome.attempt_id, *key_of(instance))
        classpath, kwargs = (deferral.trigger.classpath, deferral.trigger.kwargs) if deferral.trigger else (None, None)
        changes.triggers[outcome.attempt_id] = TriggerRow(*wait, run.row.snapshot_id, classpath, kwargs, changes.now)
        if deferral.question:
            changes.questions.append(QuestionRow(*wait, deferral.question, changes.now))


def skip(run: Run, branch: InstanceRow, task_ids: Iterable[str], changes: Changes) -> None:
    """Skip the tasks that a branch or a short circuit has ruled out."""
    task = run.task_runs[branch.task_id].task
    for task_run in run.present(task_ids):
        indexes = [branch.map_index] if task_run.task.aligned_with(task) else task_run.instances.keys()
        for index in indexes:
            instance = task_run.instances.get(index)
            if instance and instance.state in (None, TaskState.SCHEDULED):
                run.set_state(instance, TaskState.SKIPPED, changes, f"{branch.task_id!r} ruled it out.")
