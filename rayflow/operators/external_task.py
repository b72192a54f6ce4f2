"""Waiting for the runs and tasks of other DAGs."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from rayflow.model.dag_spec import UNMAPPED, Marker
from rayflow.model.protocol.task_queries import RunFilter
from rayflow.model.states import RunState, TaskState
from rayflow.operators.empty import EmptyOperator
from rayflow.operators.python import determine_kwargs
from rayflow.sdk import timezone
from rayflow.sdk.bases.operator_link import BaseOperatorLink
from rayflow.sdk.bases.sensor import BaseSensorOperator, deferrable_or_default
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.definitions.options import as_list, older_name_of
from rayflow.sdk.exceptions import AirflowException, AirflowSkipException, DagRunNotFound
from rayflow.sdk.runtime import task_runtime
from rayflow.sdk.triggers import BaseTrigger, TriggerEvent
from rayflow.settings import settings

FIRST_PAUSE = 0.1


class AirflowExternalTaskSensorException(AirflowException):
    pass


class ExternalNotFoundError(AirflowExternalTaskSensorException):
    pass


class ExternalFailedError(AirflowExternalTaskSensorException):
    pass


class DuplicateStateError(AirflowExternalTaskSensorException):
    pass


class ExternalDagLink(BaseOperatorLink):
    name = "External DAG"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return f"{settings().public_url}/dags/{operator.external_dag_id}"


def pauses(longest: float) -> Iterator[float]:
    """Yield the pauses between polls. They start short, since the wait may be over long before one interval is."""
    pause = FIRST_PAUSE
    while True:
        yield min(pause, longest)
        pause = min(pause * 1.5, longest)


def _words(states: Iterable[Any] | None) -> list[str | None]:
    return [state and str(state) for state in as_list(states)]


class WorkflowTrigger(BaseTrigger):
    """Fires when all that it names are in `allowed_states`, or one of them is in a failed or skipped state."""

    def __init__(
        self,
        external_dag_id: str,
        run_ids: list[str] | None = None,
        execution_dates: list[datetime] | None = None,
        logical_dates: list[datetime] | None = None,
        external_task_ids: Collection[str] | None = None,
        external_task_group_id: str | None = None,
        failed_states: Iterable[str | None] | None = None,
        skipped_states: Iterable[str | None] | None = None,
        allowed_states: Iterable[str | None] | None = None,
        poke_interval: float = 2.0,
        soft_fail: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.external_dag_id, self.run_ids = external_dag_id, run_ids or None
        self.logical_dates = self.execution_dates = logical_dates or execution_dates or None
        self.external_task_ids, self.external_task_group_id = list(external_task_ids or ()), external_task_group_id
        self.failed_states, self.skipped_states = _words(failed_states), _words(skipped_states)
        self.allowed_states = _words(allowed_states or ["success"])
        self.poke_interval, self.soft_fail = poke_interval, soft_fail

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return self._serialize_as(WorkflowTrigger)

    async def run(self) -> AsyncIterator[TriggerEvent]:
        for pause in pauses(self.poke_interval):
            if status := await asyncio.to_thread(self.status):
                yield TriggerEvent({"status": status})
                return
            await asyncio.sleep(pause)

    def status(self) -> str | None:
        states, is_whole = self._look()
        if not states.isdisjoint(self.failed_states):
            return "failed"
        if not states.isdisjoint(self.skipped_states):
            return "skipped"
        return "success" if is_whole and states.issubset(self.allowed_states) else None

    def _look(self) -> tuple[set[str | None], bool]:
        """Return the states that occur, and whether every run and task that is awaited exists."""
        wanted = RunFilter(self.external_dag_id, self.logical_dates, self.run_ids)
        expected = len(set(self.run_ids or self.logical_dates or ())) or 1
        if not (self.external_task_ids or self.external_task_group_id):
            runs = task_runtime().find_runs(wanted)
            return {run.state for run in runs}, len(runs) >= expected
        states: set[str | None] = set()
        task_ids: dict[str, set[str]] = defaultdict(set)
        for seen in task_runtime().find_instances(wanted, self.external_task_ids, self.external_task_group_id):
            # After a clear, a mapped task may have fewer instances than it had.
            if seen.state is not TaskState.REMOVED or seen.map_index == UNMAPPED:
                states.add(seen.state)
                task_ids[seen.run_id].add(seen.task_id)
        return states, sum(found.issuperset(self.external_task_ids) for found in task_ids.values()) >= expected


class DagStateTrigger(BaseTrigger):
    """Fires when all the runs that it names are in `states`. The event has each run's state under its id."""

    def __init__(
        self,
        dag_id: str,
        states: Iterable[str],
        run_ids: list[str] | None = None,
        execution_dates: list[datetime] | None = None,
        poll_interval: float = 5.0,
    ) -> None:
        super().__init__()
        self.dag_id, self.states, self.poll_interval = dag_id, _words(states), poll_interval
        self.run_ids, self.execution_dates = run_ids or None, execution_dates or None

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return self._serialize_as(DagStateTrigger)

    async def run(self) -> AsyncIterator[TriggerEvent]:
        wanted = RunFilter(self.dag_id, None if self.run_ids else self.execution_dates, self.run_ids)
        existing: set[str] = set()
        for pause in pauses(self.poll_interval):
            runs = await asyncio.to_thread(task_runtime().find_runs, wanted)
            if deleted := set(self.run_ids or ()).intersection(existing) - {run.run_id for run in runs}:
                raise DagRunNotFound(f"Run {min(deleted)} of {self.dag_id} was deleted")
            existing = {run.run_id for run in runs}
            if sum(run.state in self.states for run in runs) >= len(self.run_ids or self.execution_dates or [None]):
                classpath, arguments = self.serialize()
                yield TriggerEvent((classpath, arguments | {run.run_id: run.state for run in runs}))
                return
            await asyncio.sleep(pause)


class ExternalTaskSensor(BaseSensorOperator):
    """Waits for another DAG's run of the same logical date, or for some of that run's tasks."""

    # A list here and in the marker, as in Airflow, since subclasses add lists to it.
    template_fields: Sequence[str] = [
        *("external_dag_id", "external_task_id", "external_task_ids", "external_task_group_id"),
    ]
    ui_color = "#4db7db"

    def __init__(
        self,
        *,
        external_dag_id: str,
        external_task_id: str | None = None,
        external_task_ids: Collection[str] | None = None,
        external_task_group_id: str | None = None,
        allowed_states: Iterable[str | None] | None = None,
        skipped_states: Iterable[str | None] | None = None,
        failed_states: Iterable[str | None] | None = None,
        execution_delta: timedelta | None = None,
        execution_date_fn: Callable[..., Any] | None = None,
        check_existence: bool = False,
        poll_interval: float | None = None,
        deferrable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        owner = f"Task {self.task_id!r}"
        if (named := sum(map(bool, (external_task_id, external_task_ids, external_task_group_id)))) > 1:
            raise ValueError(f"{owner} takes one of external_task_id, external_task_ids and external_task_group_id")
        if execution_delta is not None and execution_date_fn is not None:
            raise ValueError(f"{owner} takes execution_delta or execution_date_fn, not both")
        self.allowed_states = _words(allowed_states or ["success"])
        self.skipped_states, self.failed_states = _words(skipped_states), _words(failed_states)
        states = [state for one in (self.allowed_states, self.skipped_states, self.failed_states) for state in {*one}]
        if len(set(states)) < len(states):
            raise DuplicateStateError(f"{owner} has a state in two of allowed_states, skipped_states and failed_states")
        known = [None, "shutdown", *TaskState] if named else [*RunState]
        if unknown := [state for state in states if state not in known]:
            raise ValueError(f"{owner}: {unknown[0]!r} is not a state of a {'task' if named else 'run'}")
        self.external_dag_id, self.external_task_group_id = external_dag_id, external_task_group_id
        self.external_task_id = external_task_id
        self.external_task_ids = [external_task_id] if external_task_id else external_task_ids
        self.execution_delta, self.execution_date_fn = execution_delta, execution_date_fn
        self.check_existence, self.deferrable = check_existence, deferrable_or_default(deferrable)
        if poll_interval is not None and "poke_interval" not in kwargs:
            self.poke_interval = poll_interval
        self.poll_interval = self.poke_interval if poll_interval is None else poll_interval
        self._pauses: Iterator[float] | None = None

    def _get_dttm_filter(self, context: Context) -> list[datetime]:
        run = context["dag_run"]
        own = run.logical_date or run.run_after
        if self.execution_date_fn is None:
            return [own - (self.execution_delta or timedelta())]
        dates = self.execution_date_fn(own, **determine_kwargs(self.execution_date_fn, [own], context))
        return [timezone.convert_to_utc(timezone.as_moment(date)) for date in as_list(dates)]

    def _trigger(self, context: Context) -> WorkflowTrigger:
        return WorkflowTrigger(
            self.external_dag_id,
            logical_dates=self._get_dttm_filter(context),
            external_task_ids=as_list(self.external_task_ids),
            external_task_group_id=self.external_task_group_id,
            failed_states=self.failed_states,
            skipped_states=self.skipped_states,
            allowed_states=self.allowed_states,
            poke_interval=self.poke_interval,
        )

    def poke(self, context: Context) -> bool:
        trigger = self._trigger(context)
        if self._pauses is None:
            dates = ", ".join(date.isoformat() for date in trigger.logical_dates or ())
            self.log.info("Waiting for %s at %s", self._subject(), dates or "no date")
            if self.check_existence:
                self._check_for_existence()
            self._pauses = pauses(self.poke_interval)
        return not trigger.logical_dates or self._is_over(trigger.status())

    def execute(self, context: Context) -> Any:
        if not self.deferrable:
            return super().execute(context)
        if not self._poke_once(context):
            self.defer(trigger=self._trigger(context), method_name="execute_complete")
        return None

    def execute_complete(self, context: Context, event: Mapping[str, Any]) -> None:
        self._is_over(event["status"])

    def _get_next_poke_interval(self, started_at: Any, run_duration: Callable[[], float], poke_count: int) -> float:
        if self._pauses is None or self.reschedule or self.exponential_backoff:
            return super()._get_next_poke_interval(started_at, run_duration, poke_count)
        return next(self._pauses)

    def _is_over(self, status: str | None) -> bool:
        if status == "failed":
            error = ExternalFailedError(f"{self._subject()} reached one of the failed_states {self.failed_states}")
            if self.soft_fail:
                self._give_up(error)
            raise error
        if status == "skipped":
            raise AirflowSkipException(f"{self._subject()} reached one of the skipped_states {self.skipped_states}")
        return status == "success"

    def _subject(self) -> str:
        parts = as_list(self.external_task_ids or self.external_task_group_id)
        dag = f"DAG {self.external_dag_id!r}"
        return f"{', '.join(parts)} of {dag}" if parts else dag

    def _check_for_existence(self) -> None:
        outline = task_runtime().outline_dag(self.external_dag_id)
        if outline is None or outline.is_stale:
            raise ExternalNotFoundError(f"There is no DAG {self.external_dag_id!r}")
        absent = {*as_list(self.external_task_ids)} - {*outline.task_ids}
        if absent := absent or {*as_list(self.external_task_group_id)} - {*outline.group_ids}:
            raise ExternalNotFoundError(f"DAG {self.external_dag_id!r} has no task or group {min(absent)!r}")


class ExternalTaskMarker(EmptyOperator):
    """Names a task of another DAG that depends on this one, so that a recursive clear goes on to it."""

    template_fields: Sequence[str] = ["external_dag_id", "external_task_id", "logical_date"]
    ui_color = "#4db7db"
    execution_date = older_name_of("logical_date")

    def __init__(
        self,
        *,
        external_dag_id: str,
        external_task_id: str,
        logical_date: str | datetime | None = None,
        recursion_depth: int = 10,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.external_dag_id, self.external_task_id = external_dag_id, external_task_id
        self.logical_date, self.recursion_depth = logical_date, recursion_depth

    def execute(self, context: Context) -> None:
        date = timezone.as_moment(self.logical_date) if self.logical_date else context.get("logical_date")
        context.report_rendered({"logical_date": date and date.isoformat()})

    def _marker(self) -> Marker:
        return Marker(str(self.external_dag_id), str(self.external_task_id))
