"""Looking up the DAGs and tasks that many rows refer to."""

from rayflow.model.dag_spec import DagSpec, TaskSpec
from rayflow.store.db.database import Connection
from rayflow.store.definitions import versions


class SpecReader:
    def __init__(self, conn: Connection) -> None:
        self._conn = conn
        self._tasks: dict[int, dict[str, TaskSpec]] = {}

    def dag(self, version_id: int) -> DagSpec:
        return versions.get_spec(self._conn, version_id)

    def dag_name(self, version_id: int) -> str:
        header = self.dag(version_id).header
        return header.display_name or header.dag_id

    def task(self, version_id: int, task_id: str) -> TaskSpec:
        """A task that has been removed from the version is known by its id alone."""
        if version_id not in self._tasks:
            self._tasks[version_id] = {task.task_id: task for task in self.dag(version_id).tasks}
        return self._tasks[version_id].get(task_id) or TaskSpec(task_id, operator="")
