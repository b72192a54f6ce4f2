"""Giving a mapped task one instance for each index."""

import math

import msgspec

from rayflow.core.changes import Changes
from rayflow.core.runs.run import Run, TaskRunState
from rayflow.core.runs.trigger_rules import ANY_FAILURE, SKIPPED
from rayflow.model.dag_spec import UNMAPPED, CombinedLength, FixedLength, Length, ValueRef
from rayflow.model.rows import InstanceRow
from rayflow.model.states import FINISHED, TaskState


class NoLengthError(Exception):
    """The task cannot be expanded, and ends in `state`."""

    def __init__(self, state: TaskState, reason: str) -> None:
        super().__init__(reason)
        self.state = state


def sources_finished(run: Run, task_run: TaskRunState) -> bool:
    return all(source.is_finished for source in run.present(task_run.task.sources))


def expand(run: Run, task_run: TaskRunState, changes: Changes) -> None:
    """Give a task whose sources have finished its instances, and the rest of its mapped group too."""
    count, group = _count(run, task_run), task_run.spec.mapped_group
    members = run.present(run.graph.mapped_groups[group]) if group else [task_run]
    changes.afford(sum(max(count, len(member.instances)) for member in members))
    for member in members:
        if placeholder := member.instances.get(UNMAPPED):
            if placeholder.state and placeholder.state not in FINISHED:
                # It began under a version of the DAG that did not map it.
                changes.stops += run.attempts_of(placeholder)
                placeholder.due_at = None
                run.override_state(placeholder, None, changes)
            if placeholder.state is None and placeholder.attempt_id:
                run.drop_values(placeholder, changes)
            _add_missing(run, member, placeholder, count, changes)
            run.remove(placeholder)
            changes.delete_instance(placeholder)
        else:
            _resize(run, member, count, changes)
        member.is_expanded = True
        run.to_review.append((member, None))


def give_up(run: Run, task_run: TaskRunState, state: TaskState, reason: str, changes: Changes) -> None:
    """End a task that cannot be expanded. Of any instances from before a clear, one is kept to say why."""
    first, *others = (instance for instance in task_run.instances.values() if instance.state is None)
    run.drop_values(first, changes)
    run.set_state(first, state, changes, reason)
    for instance in others:
        run.set_state(instance, TaskState.REMOVED, changes, reason)


def _resize(run: Run, task_run: TaskRunState, count: int, changes: Changes) -> None:
    # A task of the group that was not cleared keeps what it has.
    if not task_run.waiting:
        return
    # An item that moves to a new index takes its checkpoints along, and those from before the clear must stay hidden.
    hidden_up_to = max(instance.checkpoints_after or 0 for instance in task_run.instances.values()) or None
    for index, instance in task_run.instances.items():
        if index >= count and instance.state is not TaskState.REMOVED and not run.attempts_of(instance):
            run.override_state(instance, TaskState.REMOVED, changes, f"Its input now has only {count} items.")
        elif index < count and instance.state is TaskState.REMOVED:
            instance.max_tries, instance.checkpoints_after = instance.try_number + task_run.spec.retries, hidden_up_to
            run.set_state(instance, None, changes)
    template = InstanceRow(
        run.row.id, task_run.spec.task_id, max_tries=task_run.spec.retries, checkpoints_after=hidden_up_to
    )
    _add_missing(run, task_run, template, count, changes)


def _add_missing(run: Run, task_run: TaskRunState, template: InstanceRow, count: int, changes: Changes) -> None:
    for index in range(count):
        if index not in task_run.instances:
            instance = msgspec.structs.replace(template, map_index=index)
            run.add(instance)
            changes.save(instance)


def _count(run: Run, task_run: TaskRunState) -> int:
    assert task_run.spec.expansion is not None
    count = _measure(run, task_run.spec.expansion)
    if count == 0:
        raise NoLengthError(TaskState.SKIPPED, "There was nothing to expand over.")
    if count > run.graph.max_map_length:
        reason = f"It would have {count:,} instances, and [core] max_map_length is {run.graph.max_map_length:,}."
        raise NoLengthError(TaskState.FAILED, reason)
    return count


def _measure(run: Run, length: Length) -> int:
    if isinstance(length, FixedLength):
        return length.length
    if isinstance(length, CombinedLength):
        parts = [_measure(run, part) for part in length.parts]
        return {"product": math.prod(parts), "sum": sum(parts), "min": min(parts), "max": max(parts)}[length.how]
    return _measure_value(run, length.source)


def _measure_value(run: Run, ref: ValueRef) -> int:
    source = run.task_runs.get(ref.task_id)
    if source is None:
        raise NoLengthError(TaskState.SKIPPED, f"It expands over {ref.task_id!r}, which is not part of this run.")
    values, is_mapped = source.values[ref.key], source.spec.expansion is not None
    if is_mapped and len(values):
        return len(values)
    if not is_mapped and (count := values.length_at(UNMAPPED)) is not None:
        return count
    if source.own.states & ANY_FAILURE:
        raise NoLengthError(TaskState.UPSTREAM_FAILED, f"It expands over {ref.task_id!r}, which failed.")
    if is_mapped or source.own.states & SKIPPED:
        return 0
    reason = f"It expands over {ref.key!r} of {ref.task_id!r}, which is not a list or a dict."
    raise NoLengthError(TaskState.UPSTREAM_FAILED, reason)
