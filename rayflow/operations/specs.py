"""Looking up the DAGs and tasks that many rows refer to."""

from functools import cache, partial

from rayflow.model.dag_spec import DagSpec, TaskSpec
from rayflow.store.db.database import Connection
from rayflow.store.definitions import versions


class SpecReader:
    """Reads DAGs and their tasks by version, for the length of one request."""

    def __init__(self, conn: Connection) -> None:
        self._conn = conn
        self._tasks_of = cache(partial(_tasks_of, conn))

    def dag(self, version_id: int) -> DagSpec:
        return versions.get_spec(self._conn, version_id)

    def dag_name(self, version_id: int) -> str:
        header = self.dag(version_id).header
        return header.display_name or header.dag_id

    def task(self, version_id: int, task_id: str) -> TaskSpec:
        """Return a task of a version. One that has been removed from it is known by its id alone."""
        return self._tasks_of(version_id).get(task_id) or TaskSpec(task_id, operator="")


def _tasks_of(conn: Connection, version_id: int) -> dict[str, TaskSpec]:
    return {task.task_id: task for task in versions.get_spec(conn, version_id).tasks}
