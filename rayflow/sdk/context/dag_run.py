"""`dag_run`: an attempt's run, and the other runs that it asks about, as DAG code sees them."""

import json
from collections.abc import Iterable
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn, cast

from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.masking import may_hold_secrets
from rayflow.model.protocol.task_queries import RunFilter
from rayflow.model.protocol.work import InstanceSummary, Order, RunInfo, RunSummary
from rayflow.model.rows import user_in
from rayflow.model.run_ids import default_run_id
from rayflow.model.states import RunState, RunType
from rayflow.sdk import read_notes, timezone
from rayflow.sdk.context.task_instance import TaskInstance
from rayflow.sdk.context.trigger_input import TriggerInput
from rayflow.sdk.context.value_sealer import ValueSealer
from rayflow.sdk.definitions.abstract_operator import Task
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.exceptions import UnsupportedFeature
from rayflow.sdk.runtime import TaskRuntime, running
from rayflow.sdk.secrets.masking import mask_secret
from rayflow.sdk.unsupported import without_database

# Those that Rayflow starts by itself.
INTERNAL_RUN_TYPES = (RunType.SCHEDULED, RunType.BACKFILL_JOB, RunType.ASSET_TRIGGERED)


class _DatasetTriggered(str):
    """Airflow 2's word, which also equals today's, and so `DagRunType.DATASET_TRIGGERED`."""

    value = "dataset_triggered"

    def __eq__(self, other: object) -> bool:
        return other in (self.value, RunType.ASSET_TRIGGERED.value)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


RUN_TYPES_OF_2: dict[RunType, str] = {
    RunType.OPERATOR_TRIGGERED: RunType.MANUAL,
    RunType.ASSET_TRIGGERED: _DatasetTriggered(_DatasetTriggered.value),
}


def _moment(value: datetime | None) -> Any:
    return value and timezone.coerce_datetime(value)


def _in_utc(value: datetime | None) -> datetime | None:
    return value and datetime.fromisoformat(timezone.convert_to_utc(timezone.as_moment(value)).isoformat())


def _listed(value: Any) -> list[Any] | None:
    if value is None:
        return None
    return [value] if isinstance(value, str | datetime) else list(value)


def _asking_run(query: str) -> "DagRun":
    if not running:
        raise UnsupportedFeature(f"{query} works only in a task or a callback, and not as a file loads")
    # Another run would get another answer, so a cached result must not stand in for it.
    read_notes.note(read_notes.Kind.RUN, "")
    return cast(DagRun, running[-1].context.dag_run)


def asking_runtime(query: str) -> TaskRuntime:
    """Return the runtime for a query about other runs, or say that there is none."""
    return _asking_run(query).runtime


def _runs_where(query: str, wanted: RunFilter) -> list["Run"]:
    own = _asking_run(query)
    return [own._other(summary) for summary in own.runtime.find_runs(wanted)]


def last_run(dag_id: str, include_externally_triggered: bool) -> "Run | None":
    run_types = None if include_externally_triggered else list(INTERNAL_RUN_TYPES)
    return next(iter(_runs_where("get_last_dagrun", RunFilter(dag_id, run_types=run_types, only_latest=True))), None)


class _UnloadedTask:
    """Stands for a task whose code this process lacks, since it is another DAG's or has been removed."""

    def __init__(self, task_id: str) -> None:
        self.task_id, self.retries, self.task_display_name = task_id, 0, None

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"The task {vars(self).get('task_id')!r} is not in the DAG that asks, so has no {name}")


@without_database("DagRun", "active_runs_of_dags get_latest_runs set_state update_state verify_integrity")
class Run:
    """What can be asked of any run. The methods that query ignore their `session`."""

    def __init__(self, dag: DAG, info: RunInfo | RunSummary, runtime: TaskRuntime, sealer: ValueSealer) -> None:
        """`dag` is that of the attempt that asks, which need not be the run's."""
        self._asking_dag, self.info, self.runtime, self.sealer = dag, info, runtime, sealer
        self.dag_id: str = info.dag_id
        self.run_id: str = info.run_id
        self.state = RunState.RUNNING
        self.end_date: datetime | None = None

    def __repr__(self) -> str:
        return f"<DagRun {self.dag_id} {self.run_id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and (self.dag_id, self.run_id) == (other.dag_id, other.run_id)

    def __hash__(self) -> int:
        return hash((self.dag_id, self.run_id))

    @property
    def dag(self) -> DAG:
        if self.dag_id != self._asking_dag.dag_id:
            raise AttributeError(f"A task has the code of its own DAG only, and not that of {self.dag_id!r}")
        return self._asking_dag

    @property
    def nominal_date(self) -> datetime | None:
        """Return the logical date or else the time of the trigger. Only Airflow 3's DAGs can have no date at all."""
        return self.info.logical_date or (None if self._asking_dag.airflow_version == 3 else self.info.run_after)

    logical_date = execution_date = property(lambda self: _moment(self.nominal_date))
    data_interval_start = property(lambda self: _moment(self.info.data_interval_start or self.nominal_date))
    data_interval_end = property(lambda self: _moment(self.info.data_interval_end or self.nominal_date))
    start_date = property(lambda self: _moment(self.info.start_date))
    id = property(lambda self: self.info.id)
    run_after = property(lambda self: _moment(self.info.run_after))
    clear_number = property(lambda self: self.info.clear_number)
    is_backfill = property(lambda self: self.info.run_type == RunType.BACKFILL_JOB)
    external_trigger = property(lambda self: self.info.run_type not in INTERNAL_RUN_TYPES)
    queued_at = property(lambda self: _moment(self._summary().queued_at))
    note = property(lambda self: self._summary().note)
    task_instances = property(lambda self: self.get_task_instances())

    @property
    def run_type(self) -> str:
        kind = self.info.run_type
        return RUN_TYPES_OF_2.get(kind, kind) if self._asking_dag.airflow_version == 2 else kind

    @property
    def duration(self) -> float | None:
        return (self.end_date - self.start_date).total_seconds() if self.start_date and self.end_date else None

    @cached_property
    def conf(self) -> dict[str, Any]:
        text = self.sealer.unseal(self.runtime.get_run_conf(self.dag_id, self.run_id))
        if conf := cast(dict[str, Any], json.loads(text)):
            mask_secret(conf)
            self.sealer.trigger_input.received[text] = "the conf of another run"
        return conf

    @staticmethod
    def generate_run_id(run_type: str, execution_date: datetime | None = None, **dates: Any) -> str:
        return default_run_id(RunType(run_type), execution_date or dates.get("logical_date") or dates["run_after"])

    @staticmethod
    def find(
        dag_id: str | Iterable[str] | None = None,
        run_id: str | Iterable[str] | None = None,
        execution_date: datetime | Iterable[datetime] | None = None,
        state: str | Iterable[str] | None = None,
        external_trigger: bool | None = None,
        no_backfills: bool = False,
        run_type: str | None = None,
        session: Any = None,
        execution_start_date: datetime | None = None,
        execution_end_date: datetime | None = None,
        *,
        logical_date: datetime | Iterable[datetime] | None = None,
        logical_start_date: datetime | None = None,
        logical_end_date: datetime | None = None,
    ) -> list["Run"]:
        """Return the runs that meet all the conditions, the earliest first."""
        older = RUN_TYPES_OF_2 if _asking_run("DagRun.find").dag.airflow_version == 2 else {}
        run_types = {kind for kind in RunType if run_type is None or older.get(kind, kind) == run_type}
        if no_backfills:
            run_types.discard(RunType.BACKFILL_JOB)
        if external_trigger is not None:
            run_types = {kind for kind in run_types if (kind not in INTERNAL_RUN_TYPES) == external_trigger}
        dates = _listed(logical_date or execution_date)
        conditions: dict[str, Any] = {
            "logical_dates": dates and list(map(_in_utc, dates)),
            "run_ids": _listed(run_id or None),
            "states": list(map(RunState, _listed(state) or ())) or None,
            "run_types": sorted(run_types),
            "earliest": _in_utc(logical_start_date or execution_start_date),
            "latest": _in_utc(logical_end_date or execution_end_date),
        }
        filters = (RunFilter(one, **conditions) for one in _listed(dag_id) or [None])
        found = [run for wanted in filters for run in _runs_where("DagRun.find", wanted)]
        return sorted(found, key=lambda run: run.info.logical_date or run.run_after)

    @staticmethod
    def fetch_task_instances(
        dag_id: str, run_id: str, task_ids: Iterable[str] | None = None, state: Any = None, session: Any = None
    ) -> list[TaskInstance]:
        runs = _runs_where("DagRun.fetch_task_instances", RunFilter(dag_id, run_ids=[run_id]))
        wanted = _listed(task_ids)
        return [ti for run in runs for ti in run.get_task_instances(state) if wanted is None or ti.task_id in wanted]

    @staticmethod
    def _get_partial_task_ids(dag: DAG) -> None:
        """OpenLineage's listener asks. No run is of only a part of its DAG."""

    def get_dag(self) -> DAG:
        return self.dag

    def get_state(self) -> RunState:
        return self.state

    def refresh_from_db(self, session: Any = None) -> None:
        if summary := asking_runtime("DagRun.refresh_from_db").get_run(self.dag_id, self.run_id):
            self.state, self.end_date = RunState(summary.state), _moment(summary.end_date)
            if isinstance(self.info, RunSummary):
                self.info = summary

    def get_task_instances(
        self, state: str | Iterable[str | None] | None = None, session: Any = None
    ) -> list[TaskInstance]:
        wanted = _listed(state)
        summaries = self.runtime.task_instances(self.dag_id, self.run_id)
        if isinstance(self, DagRun):  # It also has child tasks, and those that its DAG has lost since a clear.
            summaries = [summary for summary in summaries if summary.task_id in self.dag.task_dict]
        return [self._instance(summary) for summary in summaries if not wanted or summary.state in wanted]

    def get_task_instance(self, task_id: str, session: Any = None, *, map_index: int = UNMAPPED) -> TaskInstance | None:
        return next(
            (ti for ti in self.get_task_instances() if (ti.task_id, ti.map_index) == (task_id, map_index)), None
        )

    def get_previous_dagrun(self, state: str | None = None, session: Any = None) -> "Run | None":
        summary = self.runtime.previous_run(self.dag_id, self.run_id, state)
        return self._other(summary) if summary else None

    def get_previous_scheduled_dagrun(self, session: Any = None) -> "Run | None":
        run = self.get_previous_dagrun()
        while run and run.external_trigger:
            run = run.get_previous_dagrun()
        return run

    def _summary(self) -> RunSummary:
        if isinstance(self.info, RunSummary):
            return self.info
        return cast(RunSummary, self.runtime.get_run(self.dag_id, self.run_id))

    def _other(self, summary: RunSummary) -> "Run":
        run = Run(self._asking_dag, summary, self.runtime, self.sealer)
        run.state, run.end_date = RunState(summary.state), _moment(summary.end_date)
        return run

    def _instance(self, summary: InstanceSummary) -> TaskInstance:
        tasks = self._asking_dag.task_dict if self.dag_id == self._asking_dag.dag_id else {}
        task = tasks.get(summary.task_id) or cast(Task, _UnloadedTask(summary.task_id))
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

    triggered_by = property(lambda self: (self.info.triggered_by or "").partition(":")[0] or None)
    triggering_user_name = property(lambda self: user_in(self.info.triggered_by))

    @cached_property
    def conf_text(self) -> str:
        text = self.sealer.unseal(self.info.conf)
        if text is self.info.conf and may_hold_secrets(text):  # A test's, or one from before confs were sealed.
            mask_secret(json.loads(text))
        return text

    @cached_property
    def conf(self) -> dict[str, Any]:
        return self.trigger_input.watched(json.loads(self.conf_text))
