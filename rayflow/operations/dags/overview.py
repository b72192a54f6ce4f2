"""DAGs together with their recent runs, for lists and grids. Rows are given as they are stored."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from rayflow.model.api.selection import Condition, Selection
from rayflow.model.dag_spec import DagHeader, DagSpec, TaskSpec
from rayflow.operations import serializers
from rayflow.operations.lookups import find_dag
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.definitions import dag_files, dags, versions
from rayflow.store.runs import dag_runs


class ListedDag(NamedTuple):
    row: Record
    header: DagHeader
    # Newest first.
    recent_runs: Sequence[Record]


class DagStatus(NamedTuple):
    row: Record
    spec: DagSpec
    # Each of these has one row or none.
    import_errors: Sequence[Record]
    latest_runs: Sequence[Record]


class Grid(NamedTuple):
    # Oldest first.
    runs: Sequence[Record]
    has_older: bool
    tasks: list[TaskSpec]


def list_with_runs(conn: Connection, selection: Selection, tags: Collection[str], most_runs: int) -> list[ListedDag]:
    """List the DAGs that have all of the tags."""
    return [
        ListedDag(row, serializers.header_of(row.header), dag_runs.recent_runs(conn, row.dag_id, most_runs))
        for row in dags.list_dags(conn, selection, _all_of(tags)).rows
    ]


def count_each(conn: Connection, selections: Mapping[str, Selection], tags: Collection[str]) -> dict[str, int]:
    """Count the DAGs of each selection that have all of the tags."""
    labels = _all_of(tags)
    return {name: dags.list_dags(conn, replace(one, limit=0), labels).total for name, one in selections.items()}


def broken_files(conn: Connection) -> list[tuple[str, Record]]:
    """List the files that have an import error, each with its path within its bundle."""
    return [(serializers.relative_path(row.file), row) for row in dag_files.list_import_errors(conn, Selection()).rows]


def status_of(conn: Connection, dag_id: str) -> DagStatus:
    row = find_dag(conn, dag_id)
    spec = versions.get_spec(conn, row.version_id)
    errors = dag_files.list_import_errors(conn, Selection([Condition("filename", "is", row.file)])).rows
    return DagStatus(row, spec, errors, dag_runs.recent_runs(conn, dag_id, 1))


def grid_of(conn: Connection, dag: DagStatus, count: int, offset: int) -> Grid:
    """Return `count` runs, after skipping the `offset` newest, and the tasks of the DAG and of those runs.

    A task that only an earlier version has comes last, and is in no group.
    """
    newest_first = dag_runs.recent_runs(conn, dag.row.dag_id, count + 1, offset)
    runs = newest_first[:count][::-1]
    tasks = {task.task_id: task for task in dag.spec.tasks}
    for version_id in sorted({run.version_id for run in runs} - {dag.row.version_id}):
        former = (task for task in versions.get_spec(conn, version_id).tasks if task.task_id not in tasks)
        tasks |= {task.task_id: structs.replace(task, group_id=None) for task in former}
    return Grid(runs, len(newest_first) > count, list(tasks.values()))


def _all_of(tags: Collection[str]) -> list[tuple[str, list[str]]]:
    return [("tag", [name]) for name in tags]
