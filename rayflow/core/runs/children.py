"""Child tasks: the task instances that a running task adds to its run.

All the children that the instances of one task make of one function, with the same options, are instances of one task.
"""

import itertools
from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace

from rayflow.core.changes import Changes
from rayflow.core.runs import instances
from rayflow.core.runs.run import Run
from rayflow.model.dag_spec import TaskSpec, instance_name
from rayflow.model.protocol.children import DEEPEST, MOST_CHILD_TASKS, MOST_CHILDREN, ChildRequest, NewChild
from rayflow.model.rows import ChildRow, ChildTaskRow, InstanceRow
from rayflow.model.states import FINISHED, TaskState

LONGEST_ID = 250


class RefusedError(Exception):
    """A child would be past a limit."""


def submit(run: Run, parent: InstanceRow, request: ChildRequest, changes: Changes) -> dict[str, str]:
    """Add the request's children, but for those that the parent has already. Return why any were refused, by key."""
    refused, task_ids = {}, dict[int, str]()
    for new in request.submit:
        known = find(run, parent, new.key)
        if known and known.state is not TaskState.REMOVED:
            continue
        try:
            if new.task not in task_ids:
                task_ids[new.task] = _task_for(run, parent, request.tasks[new.task], changes)
            _start(run, parent, new, task_ids[new.task], known, changes)
        except RefusedError as error:
            refused[new.key] = str(error)
    return refused


def cancel(run: Run, parent: InstanceRow, keys: Iterable[str], changes: Changes) -> None:
    reason = f"Its parent, {instance_name(parent.task_id, parent.map_index)}, cancelled it."
    for key in keys:
        if (child := find(run, parent, key)) and child.state not in FINISHED:
            instances.refund_unused_try(child)
            instances.interrupt(run, child, TaskState.SKIPPED, reason, changes)


def find(run: Run, parent: InstanceRow, key: str) -> InstanceRow | None:
    row = run.children_by_parent.get((parent.task_id, parent.map_index), {}).get(key)
    return run.instance(row.task_id, row.map_index) if row else None


def _start(
    run: Run, parent: InstanceRow, new: NewChild, task_id: str, removed: InstanceRow | None, changes: Changes
) -> None:
    """Start a child. One that a clear has removed comes back, so that its earlier tries stay with it."""
    task_run = run.task_runs[task_id]
    if removed and removed.task_id == task_id:
        instance = removed
        run.override_state(instance, TaskState.RESTARTING if run.attempts_of(instance) else None, changes)
    elif len(run.children) < MOST_CHILDREN:
        run.add(instance := InstanceRow(run.row.id, task_id, len(task_run.instances)))
    else:
        raise RefusedError(f"A run can have at most {MOST_CHILDREN:,} child task instances.")
    if removed and removed is not instance:
        # Its options have changed, so another instance takes its key.
        _save(run, replace(run.children[removed.task_id, removed.map_index], key=""), changes)
    instance.max_tries, instance.start_date, instance.end_date = instance.try_number + task_run.spec.retries, None, None
    row = ChildRow(
        run=run.row.id,
        task_id=task_id,
        map_index=instance.map_index,
        parent_task_id=parent.task_id,
        parent_map_index=parent.map_index,
        key=new.key,
        function=new.call.function,
        arguments=new.call.arguments,
    )
    _save(run, row, changes)
    if instance.state is None:
        instances.schedule(run, instance, changes)


def _save(run: Run, row: ChildRow, changes: Changes) -> None:
    run.add_child(row)
    changes.children[row.run, row.task_id, row.map_index] = row


def _task_for(run: Run, parent: InstanceRow, own: TaskSpec, changes: Changes) -> str:
    """Return the id of the run's task that has these options, which is added if there is none."""
    if len(run.graph.ancestors(parent.task_id)) >= DEEPEST:
        raise RefusedError(f"Child tasks can be at most {DEEPEST} levels deep.")
    for task_id in _ids(f"{parent.task_id}.{own.task_id}"):
        spec, task = replace(own, task_id=task_id, parent=parent.task_id), run.graph.tasks.get(task_id)
        if task and task.spec == spec and task_id in run.task_runs:
            break
        if task is None and len(run.graph.tasks) - len(run.graph.spec.tasks) >= MOST_CHILD_TASKS:
            raise RefusedError(
                f"A run's child tasks can have at most {MOST_CHILD_TASKS:,} different names and sets of options."
            )
        if task is None or (task.spec.parent == parent.task_id and _is_unused(run, task_id)):
            run.put_child_task(spec)
            changes.child_tasks[run.row.id, task_id] = ChildTaskRow(
                run.row.id, task_id, msgspec.json.encode(spec).decode()
            )
            break
    return task_id


def _ids(name: str) -> Iterator[str]:
    for number in itertools.count():
        if len(task_id := f"{name}__{number}" if number else name) > LONGEST_ID:
            raise RefusedError(f"A child's task id, which begins with its parent's, is over {LONGEST_ID} characters.")
        yield task_id


def _is_unused(run: Run, task_id: str) -> bool:
    """Whether a clear has removed all its instances, so that new code may give it other options."""
    task_run = run.task_runs.get(task_id)
    return task_run is None or not task_run.own.states
