"""Keeping others from standing in for the users whom a question is assigned to: by an answer, a mark or an XCom."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from rayflow.core.runs.relatives import widen
from rayflow.core.runs.run import Run
from rayflow.core.runs.trigger_rules import RUN, SKIPPED, SUCCEEDED, verdict
from rayflow.model.dag_spec import SKIPPED_KEY
from rayflow.model.errors import ForbiddenError
from rayflow.model.rows import InstanceRow
from rayflow.model.states import TaskState
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.definitions import versions
from rayflow.store.runs import questions, xcoms


def check_may_answer(details: Mapping[str, Any], user: str) -> None:
    """Refuse an answer to a question that is assigned to other users."""
    if (assigned := _assigned_in(details)) and user not in assigned:
        raise ForbiddenError(f"Only {', '.join(assigned.values())} may answer this question")


def check_may_pass(conn: Connection, run: Run, marked: Collection[InstanceRow], state: TaskState, user: str) -> None:
    """Refuse a mark by which work could go ahead, or count as done, without the answer of other users."""
    if state is TaskState.FAILED:
        return
    for task_id, assigned in _assigned(conn, run).items():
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


def check_may_edit_values(conn: Connection, instance: Record) -> None:
    """Refuse an edit of the XComs of a task that has assigned users, since later tasks take them for their answer."""
    tasks = versions.get_spec(conn, instance.version_id).tasks
    is_assigned = any(task.assigned_users for task in tasks if task.task_id == instance.task_id)
    asked = questions.latest_of(conn, instance)
    if is_assigned or (asked and _assigned_in(json.loads(asked.details))):
        raise ForbiddenError(
            f"The values of {instance.task_id!r} come from its assigned users. Clear the task to ask them again."
        )


def _assigned_in(details: Mapping[str, Any]) -> dict[str, str]:
    """The names of the users whom a stored question is assigned to, by their id."""
    return {person["id"]: person["name"] for person in details.get("assigned_users") or ()}


def _runs_after_a_skip(run: Run, task_id: str) -> bool:
    task = run.graph.tasks[task_id].spec
    return not task.is_teardown and verdict(task.trigger_rule, SKIPPED | SUCCEEDED) is RUN


def _assigned(conn: Connection, run: Run) -> dict[str, set[str]]:
    """Return each task's assigned users: those of its latest question that names any, or else those in its DAG."""
    assigned = {name: set(task_run.spec.assigned_users) for name, task_run in run.task_runs.items()}
    for task_id, details in questions.of_run(conn, run.row.id):
        if people := _assigned_in(json.loads(details)):
            assigned[task_id] = set(people)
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
