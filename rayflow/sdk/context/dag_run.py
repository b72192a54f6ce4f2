"""`dag_run`: an attempt's run, and the runs before it, as DAG code sees them."""

import json
from collections.abc import Iterable
from datetime import datetime
from functools import cached_property
from typing import Any

from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.masking import may_hold_secrets
from rayflow.model.protocol.work import InstanceSummary, Order, RunInfo, RunSummary
from rayflow.model.states import RunState, RunType
from rayflow.sdk import timezone
from rayflow.sdk.context.task_instance import TaskInstance
from rayflow.sdk.context.trigger_input import TriggerInput
from rayflow.sdk.context.value_sealer import ValueSealer
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.runtime import TaskRuntime
from rayflow.sdk.secrets.masking import mask_secret
from rayflow.sdk.unsupported import without_database

# Those that Rayflow starts by itself.
INTERNAL_RUN_TYPES = (RunType.SCHEDULED, RunType.BACKFILL_JOB, RunType.ASSET_TRIGGERED)


def _moment(value: datetime | None) -> Any:
    return value and timezone.coerce_datetime(value)


@without_database("DagRun", "find get_latest_runs get_run refresh_from_db set_state update_state")
class Run:
    """What can be asked of any run of the DAG."""

    def __init__(self, dag: DAG, info: RunInfo | RunSummary, runtime: TaskRuntime, sealer: ValueSealer) -> None:
        self.dag, self.info, self.runtime, self.sealer = dag, info, runtime, sealer
        self.dag_id: str = dag.dag_id
        self.run_id: str = info.run_id
        self.state = RunState.RUNNING
        self.end_date: datetime | None = None

    def __repr__(self) -> str:
        return f"<DagRun {self.dag_id} {self.run_id}>"

    @property
    def nominal_date(self) -> datetime | None:
        return self.info.logical_date

    logical_date = execution_date = property(lambda self: _moment(self.nominal_date))
    data_interval_start = property(lambda self: _moment(self.info.data_interval_start or self.nominal_date))
    data_interval_end = property(lambda self: _moment(self.info.data_interval_end or self.nominal_date))
    start_date = property(lambda self: _moment(self.info.start_date))

    def get_dag(self) -> DAG:
        return self.dag

    def get_state(self) -> RunState:
        return self.state

    def get_task_instances(self, state: str | Iterable[str | None] | None = None) -> list[TaskInstance]:
        wanted = [state] if isinstance(state, str) else state and list(state)
        summaries = self.runtime.task_instances(self.dag_id, self.run_id)
        known = [summary for summary in summaries if summary.task_id in self.dag.task_dict]
        return [self._instance(summary) for summary in known if not wanted or summary.state in wanted]

    def get_task_instance(self, task_id: str, *, map_index: int = UNMAPPED) -> TaskInstance | None:
        return next(
            (ti for ti in self.get_task_instances() if (ti.task_id, ti.map_index) == (task_id, map_index)), None
        )

    def get_previous_dagrun(self, state: str | None = None) -> "Run | None":
        if (summary := self.runtime.previous_run(self.dag_id, self.run_id, state)) is None:
            return None
        run = Run(self.dag, summary, self.runtime, self.sealer)
        run.state, run.end_date = RunState(summary.state), _moment(summary.end_date)
        return run

    def _instance(self, summary: InstanceSummary) -> TaskInstance:
        task = self.dag.task_dict[summary.task_id]
        ti = TaskInstance(task, self, Order(0, summary.map_index, summary.try_number, task.retries))
        ti.state, ti.start_date, ti.end_date = summary.state, summary.start_date, summary.end_date
        return ti


class DagRun(Run):
    """The run that the attempt belongs to."""

    info: RunInfo

    def __init__(self, dag: DAG, info: RunInfo, runtime: TaskRuntime) -> None:
        given_run_id = None if info.run_type in INTERNAL_RUN_TYPES else info.run_id
        self.trigger_input = TriggerInput(dag, runtime, lambda: self.conf_text, given_run_id)
        super().__init__(dag, info, runtime, ValueSealer(runtime, self.trigger_input))

    @cached_property
    def conf_text(self) -> str:
        text = self.sealer.unseal(self.info.conf)
        if text is self.info.conf and may_hold_secrets(text):  # A test's, or one from before confs were sealed.
            mask_secret(json.loads(text))
        return text

    @cached_property
    def conf(self) -> dict[str, Any]:
        return self.trigger_input.watched(json.loads(self.conf_text))

    @property
    def nominal_date(self) -> datetime | None:
        """Return the logical date or else the time of the trigger. Only Airflow 3's DAGs can have no date at all."""
        return self.info.logical_date or (None if self.dag.airflow_version == 3 else self.info.run_after)

    id = property(lambda self: self.info.id)
    run_type = property(lambda self: self.info.run_type)
    run_after = property(lambda self: _moment(self.info.run_after))
    clear_number = property(lambda self: self.info.clear_number)
    is_backfill = property(lambda self: self.run_type == RunType.BACKFILL_JOB)

    @property
    def external_trigger(self) -> bool:
        return self.run_type not in INTERNAL_RUN_TYPES
