"""Deciding about the task instances that wait for others: by trigger rule, by `depends_on_past`, and by expansion."""

from rayflow.core.changes import Changes
from rayflow.core.runs import instances, mapping
from rayflow.core.runs.run import Run, TaskRunState
from rayflow.core.runs.trigger_rules import RUN, SKIP, WAIT, verdict
from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.states import TaskState


def review(run: Run, task_run: TaskRunState, map_index: int | None, changes: Changes) -> None:
    """Schedule, skip or fail a task's waiting instance, or all of them for None, if its dependencies now say so."""
    if not task_run.waiting:
        return
    if task_run.is_expanded:
        _review_expanded(run, task_run, map_index, changes)
    else:
        _review_unexpanded(run, task_run, changes)


def on_past_met(run: Run, task_id: str) -> None:
    task_run = run.task_runs[task_id]
    task_run.is_past_met = True
    run.to_review.append((task_run, None))


def _review_expanded(run: Run, task_run: TaskRunState, map_index: int | None, changes: Changes) -> None:
    rule, is_aligned = task_run.spec.trigger_rule, task_run.spec.mapped_group is not None
    # Outside a mapped group, every instance gets the same verdict.
    state = WAIT if is_aligned else verdict(rule, *run.upstream_states(task_run, UNMAPPED))
    if state is WAIT and not is_aligned:
        return
    changes.afford(task_run.waiting if map_index is None else 1)
    indexes = task_run.instances.keys() if map_index is None else [map_index]
    for index in indexes:
        instance = task_run.instances.get(index)
        if instance is None or instance.state is not None:
            continue
        if is_aligned:
            state = verdict(rule, *run.upstream_states(task_run, index))
        if state is WAIT or (not task_run.is_past_met and _waits_for_past(run, task_run, state, changes)):
            continue
        if state is not RUN:
            run.set_state(instance, state, changes)
        elif not (task_run.spec.is_teardown and run.still_stopping(task_run, index)):
            instances.schedule(run, instance, changes)


def _waits_for_past(run: Run, task_run: TaskRunState, state: TaskState, changes: Changes) -> bool:
    if state is not RUN and not (state is SKIP and task_run.spec.wait_for_past_depends_before_skipping):
        return False
    if task_run.is_past_met is None:
        task_run.is_past_met = False
        changes.depends_on_past_checks.append((run.row.id, task_run.spec.task_id))
    return True


def _review_unexpanded(run: Run, task_run: TaskRunState, changes: Changes) -> None:
    """Expand a mapped task, or end it if it will never be."""
    in_group = task_run.spec.mapped_group is not None
    state, reason = verdict(task_run.spec.trigger_rule, *run.upstream_states(task_run, UNMAPPED)), None
    # A group expands as one, and as early as it can. A single task waits until it may run.
    if mapping.sources_finished(run, task_run) and (state is RUN or in_group or not task_run.task.sources):
        try:
            mapping.expand(run, task_run, changes)
            return
        except mapping.NoLengthError as error:
            if state is RUN:
                state, reason = error.state, str(error)
    elif state is RUN or in_group:
        return
    if state is WAIT:
        return
    changes.afford(task_run.waiting)
    if reason:
        mapping.give_up(run, task_run, state, reason, changes)
    else:
        for instance in [i for i in task_run.instances.values() if i.state is None]:
            run.set_state(instance, state, changes)
