"""Looking up the DAGs and tasks that many rows refer to."""

from functools import cache, partial

from rayflow.model.dag_spec import DagSpec, TaskSpec
from rayflow.store.db.database import Connection
from rayflow.store.definitions import versions
from rayflow.store.runs import children


class SpecReader:
    """Reads DAGs and their tasks by version, for the length of one request."""

    def __init__(self, conn: Connection) -> None:
        self._conn = conn
        self._tasks_of = cache(partial(_tasks_of, conn))
        self._children_of = cache(partial(_children_of, conn))

    def dag(self, version_id: int) -> DagSpec:
        return versions.get_spec(self._conn, version_id)

    def dag_name(self, version_id: int) -> str:
        header = self.dag(version_id).header
        return header.display_name or header.dag_id

    def task(self, version_id: int, task_id: str, run: int | None = None) -> TaskSpec:
        """Return a task of a version, or a child task of a run. One that has been removed is known by its id alone."""
        found = self._tasks_of(version_id).get(task_id) or (run and self._children_of(run).get(task_id))
        return found or TaskSpec(task_id, operator="")

    def children(self, run: int) -> list[TaskSpec]:
        return list(self._children_of(run).values())


def _children_of(conn: Connection, run: int) -> dict[str, TaskSpec]:
    tasks = sorted(children.tasks_of(conn, [run]).get(run, ()), key=lambda task: task.task_id)
    return {task.task_id: task for task in tasks}


def _tasks_of(conn: Connection, version_id: int) -> dict[str, TaskSpec]:
    return {task.task_id: task for task in versions.get_spec(conn, version_id).tasks}
