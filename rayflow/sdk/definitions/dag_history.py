"""What a task can ask of its DAG's runs, under the names of Airflow 2's methods. Each ignores its `session`."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

from rayflow.sdk import dag_extensions, timezone
from rayflow.sdk.unsupported import without_database

# How far back Airflow looks for task instances when it is given no start.
RECENT = timedelta(days=30)


@without_database(
    "DAG",
    """
    bulk_write_to_db clear clear_dags create_dagrun get_concurrency_reached get_num_task_instances
    get_task_instances_before run set_dag_runs_state set_task_group_state set_task_instance_state sync_to_db
    """,
)
class DagHistory:
    dag_id: str

    def _find_runs(self, **conditions: Any) -> list[Any]:
        return dag_extensions.history().Run.find(self.dag_id, **conditions)  # type: ignore[no-any-return]

    def get_last_dagrun(self, session: Any = None, include_externally_triggered: bool = False) -> Any:
        """Return the run with the latest date, which may be the one that asks, or None."""
        return dag_extensions.history().last_run(self.dag_id, include_externally_triggered)

    def has_dag_runs(self, session: Any = None, include_externally_triggered: bool = True) -> bool:
        return self.get_last_dagrun(None, include_externally_triggered) is not None

    def get_latest_execution_date(self, session: Any = None) -> datetime | None:
        return (run := self.get_last_dagrun(None, True)) and run.logical_date  # type: ignore[no-any-return]

    def get_dagrun(self, execution_date: datetime | None = None, run_id: str | None = None, session: Any = None) -> Any:
        if not (execution_date or run_id):
            raise TypeError("get_dagrun needs an execution_date or a run_id")
        return next(iter(self._find_runs(run_id=run_id, logical_date=execution_date)), None)

    def get_dagruns_between(self, start_date: datetime, end_date: datetime, session: Any = None) -> list[Any]:
        return self._find_runs(logical_start_date=start_date, logical_end_date=end_date)

    def get_active_runs(self) -> list[datetime]:
        return [run.logical_date for run in self._find_runs(state="running")]

    def get_num_active_runs(
        self, external_trigger: bool | None = None, only_running: bool = True, session: Any = None
    ) -> int:
        states = ["running"] if only_running else ["running", "queued"]
        return len(self._find_runs(state=states, external_trigger=external_trigger))

    def get_task_instances(
        self,
        start_date: datetime | None = None,
        end_date: datetime | None = None,
        state: str | Iterable[str | None] | None = None,
        session: Any = None,
    ) -> list[Any]:
        midnight = timezone.utcnow().replace(hour=0, minute=0, second=0, microsecond=0)
        runs = self._find_runs(logical_start_date=start_date or midnight - RECENT, logical_end_date=end_date)
        return [ti for run in runs for ti in run.get_task_instances(state)]

    def get_is_paused(self, session: Any = None) -> bool | None:
        outline = dag_extensions.history().asking_runtime("DAG.get_is_paused").outline_dag(self.dag_id)
        return outline and outline.is_paused  # type: ignore[no-any-return]

    def get_is_active(self, session: Any = None) -> bool | None:
        outline = dag_extensions.history().asking_runtime("DAG.get_is_active").outline_dag(self.dag_id)
        return outline and not outline.is_stale
