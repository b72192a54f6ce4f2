"""The life of an attempt, from being queued to its outcome. A late, repeated or stale report changes nothing."""

from collections.abc import Iterable

import msgspec

from rayflow.core.changes import Changes, key_of
from rayflow.core.cluster.workers import Worker
from rayflow.core.runs import advance, failures
from rayflow.core.runs.run import Run
from rayflow.model.assets import EventSource
from rayflow.model.dag_spec import SKIPPED_KEY
from rayflow.model.protocol.work import Outcome, Progress, Pushed
from rayflow.model.rows import AttemptRow, InstanceRow, MetricRow, QuestionRow, TriggerRow, ValueRow
from rayflow.model.states import FINISHED, INFRASTRUCTURE, Callback, Cause, TaskState

MOST_CALLBACK_RERUNS = 10


def queue(run: Run, waiting: InstanceRow | AttemptRow, worker: Worker, changes: Changes) -> list[AttemptRow]:
    """Make the attempt for a scheduled task instance or callback or, for a gang, one for each rank."""
    made = []
    run.has_gangs |= bool(worker.gang)
    for rank, member in enumerate(worker.members):
        # Each dispatch needs an id of its own, higher than any before it.
        attempt_id = next(changes.attempt_ids)
        if isinstance(waiting, InstanceRow):
            attempt = AttemptRow(
                attempt_id, *key_of(waiting), waiting.try_number, TaskState.QUEUED, run.row.snapshot_id, changes.now
            )
        else:
            attempt = msgspec.structs.replace(waiting, id=attempt_id, state=TaskState.QUEUED)
        attempt.rank, attempt.version_id = rank if worker.gang else None, run.row.version_id
        _locate(attempt, member)
        run.attempts[attempt_id] = changes.attempts[attempt_id] = attempt
        made.append(attempt)
    if isinstance(waiting, InstanceRow):
        waiting.attempt_id, waiting.due_at = made[0].id, None
        run.set_state(waiting, TaskState.QUEUED, changes)
    else:
        del run.attempts[waiting.id]
        changes.delete_attempt(waiting)
    return made


def _locate(attempt: AttemptRow, worker: Worker) -> None:
    request = worker.sched_class.request
    attempt.executor, attempt.node, attempt.worker = worker.sched_class.executor, worker.node, worker.id
    attempt.ray_actor_id = worker.ready.ray_actor_id if worker.ready else None
    attempt.cpus, attempt.gpus, attempt.memory = (
        request.num_cpus or None,
        request.num_gpus or None,
        request.memory or None,
    )
    if worker.devices:
        attempt.devices = ",".join(map(str, worker.devices))


def on_revoked(run: Run, attempt_id: int, changes: Changes) -> None:
    """The attempt never started and never will, so it leaves no trace and costs no try."""
    attempt = run.attempts.get(attempt_id)
    if attempt is None or attempt.state is TaskState.SCHEDULED:
        return
    if attempt.rank is not None:
        # One that was told to stop is not to blame for what another rank did.
        cause = Cause.NODE_LOST if advance.is_wanted(run, attempt) else Cause.STOPPED
        on_outcome(run, Outcome(attempt_id, TaskState.FAILED, cause=cause, error="It never started.", log=""), changes)
        return
    if attempt.callback:
        attempt.state = TaskState.SCHEDULED
        changes.attempts[attempt_id] = attempt
        changes.ready.append(attempt)
        return
    del run.attempts[attempt_id]
    changes.delete_attempt(attempt)
    if instance := advance.instance_of(run, attempt):
        # It keeps the attempt's id, by which a clear tells the checkpoints of all its earlier attempts.
        advance.make_ready(run, instance, changes)
    else:
        _on_unwanted_gone(run, attempt, changes)


def on_progress(run: Run, progress: Progress, changes: Changes) -> None:
    if attempt := run.attempts.get(progress.attempt_id):
        attempt.state = TaskState.RUNNING
        if instance := _record(run, attempt, progress, changes):
            run.set_state(instance, TaskState.RUNNING, changes)


def on_outcome(run: Run, outcome: Outcome, changes: Changes) -> None:
    if outcome.state is TaskState.SCHEDULED and (probe := run.attempts.get(outcome.attempt_id)):
        if instance := advance.instance_of(run, probe):
            run.task_runs[probe.task_id].missed_cache.add(probe.map_index)
            instance.start_date = instance.first_start = None
        on_revoked(run, probe.id, changes)
    attempt = run.attempts.pop(outcome.attempt_id, None)
    if attempt is None:
        return
    if attempt.callback and outcome.cause in INFRASTRUCTURE and attempt.cause is not Cause.STOPPED:
        _order_again(run, attempt, changes)
    attempt.state, attempt.end_date = outcome.state, outcome.ended_at or changes.now
    attempt.cause, attempt.error, attempt.log = outcome.cause, outcome.error, outcome.log
    attempt.was_cached, attempt.cache_reason = outcome.was_cached or None, outcome.cache_reason
    if usage := outcome.usage:
        attempt.peak_memory, attempt.cpu_seconds = usage.peak_memory, usage.cpu_seconds
        attempt.gpu_utilization, attempt.peak_gpu_memory = usage.gpu_utilization, usage.peak_gpu_memory
    changes.metrics += (MetricRow(attempt.id, *msgspec.structs.astuple(metric)) for metric in outcome.metrics)
    instance = _record(run, attempt, outcome, changes)
    if instance is None:
        _on_unwanted_gone(run, attempt, changes)
        return
    if attempt.rank is not None:
        if (verdict := _gang_outcome(run, instance, attempt.rank, outcome, changes)) is None:
            return
        outcome = verdict
    instance.end_date = attempt.end_date
    # A rerun goes on from where the task was resumed.
    if outcome.cause not in INFRASTRUCTURE:
        instance.resumption = None
    if outcome.state is TaskState.FAILED:
        failures.on_failure(run, instance, outcome, changes)
    elif outcome.state in FINISHED:
        _finish(run, instance, outcome, changes)
    else:
        _set_aside(run, instance, outcome, changes)


def _order_again(run: Run, lost: AttemptRow, changes: Changes) -> None:
    """Nobody can say whether a callback whose node is gone has told anyone, and twice is better than never."""
    assert lost.callback is not None
    run.callback_reruns[key := (lost.task_id, lost.map_index, lost.callback)] += 1
    if run.callback_reruns[key] <= MOST_CALLBACK_RERUNS:
        again = AttemptRow(
            next(changes.attempt_ids),
            *key_of(lost),
            lost.try_number,
            TaskState.SCHEDULED,
            lost.snapshot_id,
            changes.now,
        )
        again.callback, again.error = lost.callback, lost.error
        run.attempts[again.id] = changes.attempts[again.id] = again
        changes.ready.append(again)


def _gang_outcome(run: Run, instance: InstanceRow, rank: int, outcome: Outcome, changes: Changes) -> Outcome | None:
    """Rank 0's if all succeed. Otherwise the others are stopped, and it is that of the rank that was to blame."""
    verdict = msgspec.json.decode(instance.verdict, type=Outcome) if instance.verdict else None
    was_sound = verdict is None or verdict.state is TaskState.SUCCESS
    if outcome.state is TaskState.SUCCESS:
        decides = was_sound and rank == 0
    else:
        # When a node goes, the ranks on other nodes often fail before its loss is known.
        decides = was_sound or (verdict is not None and _blame(outcome) > _blame(verdict))
    others = run.attempts_of(instance)
    if decides:
        error = outcome.error and f"Rank {rank}: {outcome.error}"
        verdict = msgspec.structs.replace(outcome, values=(), metrics=(), log=None, error=error, notified=False)
        verdict.attempt_id -= rank
        if was_sound and outcome.state is not TaskState.SUCCESS:
            changes.stops += others
    instance.verdict = msgspec.json.encode(verdict).decode() if others and verdict else None
    changes.save(instance)
    return None if others else verdict


def _blame(outcome: Outcome) -> int:
    return 2 if outcome.cause in INFRASTRUCTURE else 1 if outcome.cause is Cause.OUT_OF_MEMORY else 0


def _record(run: Run, attempt: AttemptRow, report: Progress | Outcome, changes: Changes) -> InstanceRow | None:
    """Note what a report says of the attempt, and of its task instance if that still waits for it."""
    attempt.start_date = report.started_at or attempt.start_date
    if attempt.start_date and attempt.end_date:
        attempt.end_date = max(attempt.end_date, attempt.start_date)
    attempt.rendered = report.rendered or attempt.rendered
    changes.attempts[attempt.id] = attempt
    if instance := advance.instance_of(run, attempt):
        instance.start_date = instance.start_date or attempt.start_date
        instance.first_start = instance.first_start or attempt.start_date
        instance.map_label = report.map_label or instance.map_label
        if report.values and not attempt.rank:
            _keep_values(run, instance, report.values, changes)
    return instance


def _keep_values(run: Run, instance: InstanceRow, values: Iterable[Pushed], changes: Changes) -> None:
    kept, rows = run.task_runs[instance.task_id].values, changes.values.setdefault(key_of(instance), {})
    for value in values:
        rows[value.key] = ValueRow(
            instance.run, instance.task_id, value.key, instance.map_index, value.data, value.length, changes.now
        )
        if value.key in kept:
            kept[value.key].keep(instance.map_index, value.data, value.length)


def _on_unwanted_gone(run: Run, attempt: AttemptRow, changes: Changes) -> None:
    """Release what waited for an attempt to stop: its own instance's restart, and teardowns."""
    if task := run.graph.tasks.get(attempt.task_id):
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
        advance.order_callback(run, instance, Callback.TASK_SUCCESS, None, changes)


def _set_aside(run: Run, instance: InstanceRow, outcome: Outcome, changes: Changes) -> None:
    """It was rescheduled or has deferred, and its try goes on without a worker."""
    instance.end_date, instance.due_at = None, outcome.due_at
    run.set_state(instance, outcome.state, changes)
    if instance.due_at:
        changes.timers.append((instance.due_at, run.row.id, instance))
    if deferral := outcome.deferral:
        instance.resumption = msgspec.json.encode(deferral.resumption).decode()
        # Not the outcome's id, which in a gang may be that of any rank.
        assert instance.attempt_id is not None
        wait = (instance.attempt_id, *key_of(instance))
        classpath, kwargs = (deferral.trigger.classpath, deferral.trigger.kwargs) if deferral.trigger else (None, None)
        changes.triggers[instance.attempt_id] = TriggerRow(*wait, run.row.snapshot_id, classpath, kwargs, changes.now)
        if deferral.question:
            changes.questions.append(QuestionRow(*wait, deferral.question, changes.now))


def skip(run: Run, branch: InstanceRow, task_ids: Iterable[str], changes: Changes) -> None:
    task = run.task_runs[branch.task_id].task
    for task_run in run.present(task_ids):
        for index in [branch.map_index] if task_run.task.aligned_with(task) else task_run.instances:
            instance = task_run.instances.get(index)
            if instance and instance.state in (None, TaskState.SCHEDULED):
                run.set_state(instance, TaskState.SKIPPED, changes, f"{branch.task_id!r} ruled it out.")
