"""Keeping marks from standing in for the answer of the people whom a question is assigned to."""

import json
from collections.abc import Collection

from rayflow.core.relatives import widen
from rayflow.core.run import Run
from rayflow.model.dag import SKIPPED_KEY
from rayflow.model.errors import ForbiddenError
from rayflow.model.rows import InstanceRow
from rayflow.model.states import TaskState
from rayflow.store import questions, xcoms
from rayflow.store.database import Connection


def check_may_pass(conn: Connection, run: Run, marked: Collection[InstanceRow], user: str) -> None:
    """Refuse to mark as done a question that is for other users, or a task that it holds back or has ruled out."""
    for task_id, assigned in _assigned(conn, run).items():
        if user in assigned:
            continue
        held = _held_back_by(conn, run, task_id)
        for instance in marked:
            if instance.task_id == task_id or (instance.task_id in held and instance.first_start is None):
                raise ForbiddenError(
                    f"Only {', '.join(sorted(assigned))} may let {instance.task_id!r} pass, since {task_id!r} is "
                    "assigned to them. Anyone who may operate can mark it failed, or clear it."
                )


def _assigned(conn: Connection, run: Run) -> dict[str, set[str]]:
    """By task: those of its latest question that names any, or else those that its DAG names."""
    assigned = {name: set(node.spec.assigned_users) for name, node in run.nodes.items()}
    for task_id, details in questions.of_run(conn, run.row.id):
        if people := json.loads(details).get("assigned_users"):
            assigned[task_id] = {person["id"] for person in people}
    return {name: users for name, users in assigned.items() if users and name in run.nodes}


def _held_back_by(conn: Connection, run: Run, task_id: str) -> set[str]:
    if all(one.state in (TaskState.SUCCESS, TaskState.REMOVED) for one in run.nodes[task_id].instances.values()):
        lists = xcoms.values_of(conn, run.row.id, task_id, SKIPPED_KEY, None).values()
        firsts = {name for text in lists for name in json.loads(text).get("skipped", ())}
    else:
        firsts = {task_id}
    return {name for name, _ in widen(run.graph, ((name, None) for name in firsts), upstream=False, downstream=True)}
