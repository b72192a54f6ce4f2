"""Keeping marks from standing in for the answer of the people whom a question is assigned to."""

import json
from collections.abc import Collection

from rayflow.core.runs.relatives import widen
from rayflow.core.runs.run import Run
from rayflow.core.runs.trigger_rules import RUN, SKIPPED, SUCCEEDED, verdict
from rayflow.model.dag_spec import SKIPPED_KEY
from rayflow.model.errors import ForbiddenError
from rayflow.model.rows import InstanceRow
from rayflow.model.states import TaskState
from rayflow.store.db.database import Connection
from rayflow.store.runs import questions, xcoms


def check_may_pass(conn: Connection, run: Run, marked: Collection[InstanceRow], state: TaskState, user: str) -> None:
    """Refuse a mark by which work could go ahead, or count as done, without the answer of other users."""
    for task_id, assigned in _assigned(conn, run).items() if state is not TaskState.FAILED else ():
        if user in assigned:
            continue
        held = _held_back_by(conn, run, task_id)
        if state is TaskState.SKIPPED and task_id in held and any(_runs_after_a_skip(run, name) for name in held):
            leading_to_it = _related(run, {task_id}, upstream=True)
        else:
            leading_to_it = {task_id}
        for instance in marked:
            if instance.task_id in leading_to_it or (instance.task_id in held and instance.first_start is None):
                raise ForbiddenError(
                    f"Only {', '.join(sorted(assigned))} may let {instance.task_id!r} pass, since {task_id!r} is "
                    "assigned to them. Anyone who may operate can mark it failed, or clear it."
                )


def _runs_after_a_skip(run: Run, task_id: str) -> bool:
    task = run.graph.tasks[task_id].spec
    return not task.is_teardown and verdict(task.trigger_rule, SKIPPED | SUCCEEDED) is RUN


def _assigned(conn: Connection, run: Run) -> dict[str, set[str]]:
    """By task: those of its latest question that names any, or else those that its DAG names."""
    assigned = {name: set(node.spec.assigned_users) for name, node in run.task_runs.items()}
    for task_id, details in questions.of_run(conn, run.row.id):
        if people := json.loads(details).get("assigned_users"):
            assigned[task_id] = {person["id"] for person in people}
    return {name: users for name, users in assigned.items() if users and name in run.task_runs}


def _held_back_by(conn: Connection, run: Run, task_id: str) -> set[str]:
    if all(one.state in (TaskState.SUCCESS, TaskState.REMOVED) for one in run.task_runs[task_id].instances.values()):
        lists = xcoms.values_of(conn, run.row.id, task_id, SKIPPED_KEY, None).values()
        firsts = {name for text in lists for name in json.loads(text).get("skipped", ())}
    else:
        firsts = {task_id}
    return _related(run, firsts, upstream=False)


def _related(run: Run, task_ids: set[str], *, upstream: bool) -> set[str]:
    targets = ((name, None) for name in task_ids)
    return {name for name, _ in widen(run.graph, targets, upstream=upstream, downstream=not upstream)}
