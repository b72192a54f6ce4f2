"""What people do to a run: clearing and marking it, and moving it to another version of its DAG."""

from collections.abc import Iterable, Iterator
from functools import cache

from rayflow.core.changes import Changes, key_of
from rayflow.core.runs import advance
from rayflow.core.runs.graph import Graph
from rayflow.core.runs.instances import interrupt, refund_unused_try, stop
from rayflow.core.runs.run import Run
from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.rows import InstanceRow, RunRow
from rayflow.model.states import FINISHED, IN_FLIGHT, SUSPENDED, Cause, RunState, TaskState

UNDER_WAY = IN_FLIGHT | SUSPENDED | {TaskState.UP_FOR_RESCHEDULE, TaskState.RESTARTING}


def clear(run: Run, instances: Iterable[InstanceRow], changes: Changes, *, resume: bool = False) -> list[InstanceRow]:
    """Reset task instances so that they run again, with their retries renewed. Their earlier attempts stay.

    An attempt that is in flight has to end first. Unless they are to resume, they no longer see their checkpoints.
    Their child tasks are removed until they are submitted again, but for those that have succeeded if they are to
    resume. Return the children that are removed.
    """

    # Of all a task's instances, since an item may have another index after the clear.
    @cache
    def last_attempt(task_id: str) -> int | None:
        own = run.task_runs[task_id].instances.values()
        return max(one.attempt_id or one.checkpoints_after or 0 for one in own) or None

    chosen = {key_of(instance): instance for instance in instances}
    removed = {key_of(child): child for one in chosen.values() for child in _outdated_children(run, one, resume)}
    for key, instance in (chosen | removed).items():
        refund_unused_try(instance)
        # What has yet to run for the first time may still take its result from the cache.
        if not (instance.was_stopped and instance.attempt_id is None):
            instance.clears += 1
        instance.infra_retries, instance.memory, instance.gang_outcome = 0, None, None
        if not resume:
            instance.checkpoints_after = last_attempt(instance.task_id)
        instance.max_tries = instance.try_number + run.task_runs[instance.task_id].spec.retries
        instance.start_date = instance.end_date = instance.due_at = instance.first_start = instance.resumption = None
        if key not in removed:
            run.override_state(instance, TaskState.RESTARTING if run.attempts_of(instance) else None, changes)
    for child in reversed(removed.values()):
        interrupt(run, child, TaskState.REMOVED, "Its parent was cleared, and has not submitted it since.", changes)
    return list(removed.values())


def _outdated_children(run: Run, parent: InstanceRow, resume: bool) -> Iterator[InstanceRow]:
    for child in run.children_of(parent):
        if child.state is not TaskState.REMOVED and not (resume and child.state is TaskState.SUCCESS):
            yield child
            yield from _outdated_children(run, child, resume)


def left_undone(run: Run) -> list[InstanceRow]:
    """What a stop skipped, and the teardowns that were skipped in turn because their setups were."""
    stopped = run.stopped()
    setups = {instance.task_id for instance in stopped}
    teardowns = (
        task_run
        for task_run in run.task_runs.values()
        if task_run.spec.is_teardown and setups.intersection(task_run.spec.setups)
    )
    instances = (instance for task_run in teardowns for instance in task_run.instances.values())
    return stopped + [
        one for one in instances if one.state is TaskState.SKIPPED and not (one.was_stopped or one.reason)
    ]


def reopen(run: Run, changes: Changes) -> None:
    """Let a run go on after a clear. From now on it takes its turn with its DAG's other runs, in order of date."""
    run.row.clear_number, run.row.verdict = run.row.clear_number + 1, None
    if run.row.end_date:
        run.row.queued_at, run.row.backfill_id = changes.now, None
        advance.requeue(run, changes)


def mark_run(run: Run, state: RunState, reason: str, changes: Changes) -> None:
    """Mark a run a success or a failure. Tasks under way get its state, and those that wait are skipped.

    Teardowns that have yet to run are left to run, and the run then ends by itself. A failure stops callbacks too.
    """
    for instance in run.instances():
        if instance.state in FINISHED or _must_still_run(run, instance) or run.ends_with_parent(instance):
            continue
        if instance.state in UNDER_WAY:
            interrupt(run, instance, TaskState(state), reason, changes)
        else:
            stop(run, instance, reason, changes)
    for attempt in run.attempts.values():
        if attempt.callback and attempt.state is TaskState.RUNNING and state is RunState.FAILED:
            attempt.cause, changes.attempts[attempt.id] = Cause.STOPPED, attempt
    if all(task_run.is_finished for task_run in run.task_runs.values()):
        advance.finish(run, state, None, changes)
    else:
        run.row.verdict = state


def _must_still_run(run: Run, instance: InstanceRow) -> bool:
    return run.row.state is RunState.RUNNING and run.task_runs[instance.task_id].spec.is_teardown


def fit_to_version(row: RunRow, graph: Graph, instances: Iterable[InstanceRow], changes: Changes) -> list[InstanceRow]:
    """The instances that a run has under a new version. Those that it no longer has become removed."""
    specs = {task.task_id: task for task in graph.spec.tasks_at(row.logical_date)}
    children = {task_id: task.spec for task_id, task in graph.tasks.items() if task.spec.parent}
    kept = []
    for instance in instances:
        spec = specs.get(instance.task_id) or children.get(instance.task_id)
        if spec and (spec.has_indexes or instance.map_index == UNMAPPED):
            kept.append(instance)
            if instance.state is TaskState.REMOVED and instance.map_index == UNMAPPED:
                instance.state, instance.reason, instance.max_tries = None, None, instance.try_number + spec.retries
                changes.save(instance)
        elif instance.state is not TaskState.REMOVED:
            if instance.state in SUSPENDED:
                changes.delete_trigger(instance)
            instance.state, instance.reason = TaskState.REMOVED, "The DAG's latest version does not have it."
            instance.due_at = instance.resumption = instance.was_stopped = None
            changes.save(instance)
    for task_id in specs.keys() - {instance.task_id for instance in kept}:
        kept.append(InstanceRow(row.id, task_id, max_tries=specs[task_id].retries))
        changes.save(kept[-1])
    return kept
