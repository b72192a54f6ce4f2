"""`ti`: an attempt, as DAG code sees it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from urllib.parse import quote

from rayflow.model.dag_spec import RETURN_KEY, UNMAPPED
from rayflow.model.protocol.task_queries import RunFilter
from rayflow.model.protocol.work import Order, Pushed
from rayflow.model.states import TaskState
from rayflow.sdk.context.backend_values import as_references, stored_for
from rayflow.sdk.context.trigger_input import unwatched
from rayflow.sdk.context.value_sealer import current_sealer
from rayflow.sdk.definitions.abstract_operator import Task
from rayflow.sdk.exceptions import DagRunNotFound, UnsupportedFeature
from rayflow.sdk.logs import LoggingMixin
from rayflow.sdk.placeholders import NOTSET
from rayflow.sdk.runtime import require_attempt, running, task_runtime
from rayflow.sdk.unsupported import NO_DATABASE, without_database
from rayflow.sdk.values.encoding import COLLECTIONS, decode, encode
from rayflow.sdk.values.received import ReceivedValues
from rayflow.settings import settings

if TYPE_CHECKING:
    from rayflow.sdk.context.dag_run import Run


def to_pushed(ti: "TaskInstance", key: str, value: Any) -> Pushed:
    if (sealer := current_sealer()) and sealer.trigger_input.is_watching:
        value = unwatched(value)
    stored = stored_for(ti, key, value) if settings().core.has_xcom_backend else value
    text = encode(stored, by_item=key in ti.task._split_keys)
    return Pushed(key, text, len(value) if isinstance(value, COLLECTIONS) else None)


class TaskInstanceKey(NamedTuple):
    dag_id: str
    task_id: str
    run_id: str
    try_number: int = 1
    map_index: int = UNMAPPED

    @property
    def primary(self) -> tuple[str, str, str, int]:
        return self.dag_id, self.task_id, self.run_id, self.map_index

    @property
    def key(self) -> "TaskInstanceKey":
        return self

    def with_try_number(self, try_number: int) -> "TaskInstanceKey":
        return self._replace(try_number=try_number)


def _looked_up(task: Task, logical_date: datetime | None, run_id: str | None, map_index: int) -> "TaskInstance":
    if not (running and (logical_date or run_id)):
        raise UnsupportedFeature(f"TaskInstance(...) can only look up an instance, in a task: {NO_DATABASE}")
    for run in running[-1].context.dag_run.find(task.dag_id, run_id, logical_date):
        if found := run.get_task_instance(task.task_id, map_index=map_index):
            return cast(TaskInstance, found)
    raise DagRunNotFound(f"DAG {task.dag_id!r} has no run {run_id or logical_date} with the task {task.task_id!r}")


@without_database("TaskInstance", "clear_xcom_data error handle_failure run set_state")
class TaskInstance(LoggingMixin):
    end_date: datetime | None = None
    # The tasks that a branch or a short circuit has ruled out.
    skipped: Sequence[str] = ()
    # What people have answered to `request_input` in this try, by key.
    answers: Mapping[str, Any] = {}

    def __init__(
        self,
        task: Task,
        dag_run: Any = None,
        order: Order | None = None,
        *,
        execution_date: datetime | None = None,
        run_id: str | None = None,
        map_index: int = UNMAPPED,
    ) -> None:
        """DAG code gives a task and its run's date or id, as in Airflow 2, to look up an instance that exists."""
        if order is None:
            vars(self).update(vars(_looked_up(task, execution_date or dag_run, run_id, map_index)))
            return
        self.dag_run: Run = dag_run
        self.task, self.order = task, order
        self.task_id: str = task.task_id
        self.dag_id: str = dag_run.dag_id
        self.run_id: str = dag_run.run_id
        self.id, self.map_index = order.attempt_id, order.map_index
        self.try_number, self.max_tries = order.try_number, order.max_tries
        self.state: TaskState | None = TaskState.RUNNING
        self.attempt_started_at = datetime.now(UTC)
        self.start_date: datetime | None = order.try_started_at or self.attempt_started_at
        self.pushed: dict[str, Pushed] = {}
        self.pulled: list[Mapping[int, str]] = []
        # What its arguments were made from, by task id, key and map index.
        self.fetched: dict[tuple[str | None, str, int | None], Mapping[int, str]] = {}

    def __repr__(self) -> str:
        index = "" if self.map_index == UNMAPPED else f" map_index={self.map_index}"
        return f"<TaskInstance: {self.dag_id}.{self.task_id} {self.run_id}{index} [{self.state}]>"

    logical_date = execution_date = property(lambda self: self.dag_run.logical_date)
    operator = property(lambda self: self.task.task_type)
    operator_name = property(lambda self: self.task.operator_name)
    run_after = property(lambda self: self.dag_run.run_after)
    executor_config = property(lambda self: self.task.executor_config)
    next_try_number = property(lambda self: self.try_number + 1)
    job_id = property(lambda self: self.id)
    prev_attempted_tries = property(lambda self: self.try_number)
    is_mapped = property(lambda self: self.map_index != UNMAPPED)
    pool = property(lambda self: self.task.pool)
    pool_slots = property(lambda self: self.task.pool_slots)
    queue = property(lambda self: self.task.queue)
    priority_weight = property(lambda self: self.task.priority_weight)
    task_display_name = property(lambda self: self.task.task_display_name or self.task_id)

    @property
    def key(self) -> TaskInstanceKey:
        return TaskInstanceKey(self.dag_id, self.task_id, self.run_id, self.try_number, self.map_index)

    @property
    def duration(self) -> float | None:
        return (self.end_date - self.start_date).total_seconds() if self.start_date and self.end_date else None

    @property
    def hostname(self) -> str:
        return os.uname().nodename

    @property
    def log_url(self) -> str:
        return f"{page_of(self)}?try_number={self.try_number}"

    mark_success_url = log_url

    def refresh_from_db(self, session: Any = None, lock_for_update: bool = False) -> None:
        is_running_here = any(attempt.context.ti is self for attempt in running)
        if not is_running_here and (now := self.dag_run.get_task_instance(self.task_id, map_index=self.map_index)):
            self.state, self.try_number = now.state, now.try_number
            self.start_date, self.end_date = now.start_date, now.end_date

    def current_state(self, session: Any = None) -> TaskState | None:
        self.refresh_from_db()
        return self.state

    def get_dag(self) -> Any:
        return self.dag_run.dag

    def render_templates(self, context: Any = None, jinja_env: Any = None) -> Task:
        cast(Any, self.task).render_template_fields(context or self.get_template_context(), jinja_env)
        return self.task

    def get_dagrun(self, session: Any = None) -> "Run":
        return self.dag_run

    def get_previous_dagrun(self, state: str | None = None, session: Any = None) -> "Run | None":
        return self.dag_run.get_previous_dagrun(state)

    def get_previous_ti(self, state: str | None = None, session: Any = None) -> "TaskInstance | None":
        """Return this task in the run before. The state is that run's in Airflow 2, and the task's own in Airflow 3."""
        of_run = self.dag_run._asking_dag.airflow_version == 2
        run: Run | None = self.dag_run
        while run and (run := run.get_previous_dagrun(state if of_run else None)):
            ti = run.get_task_instance(self.task_id, map_index=self.map_index)
            if of_run or (ti and state in (None, ti.state)):
                return ti
        return None

    previous_start_date_success = property(lambda self: self.get_previous_start_date(TaskState.SUCCESS))
    previous_ti = property(get_previous_ti)
    previous_ti_success = property(lambda self: self.get_previous_ti(TaskState.SUCCESS))

    def get_previous_execution_date(self, state: str | None = None, session: Any = None) -> Any:
        return (ti := self.get_previous_ti(state)) and ti.logical_date

    def get_previous_start_date(self, state: str | None = None, session: Any = None) -> Any:
        return (ti := self.get_previous_ti(state)) and ti.start_date

    # These four are static, since providers' triggers call them on the class.
    @staticmethod
    def get_dagrun_state(dag_id: str, run_id: str) -> str:
        if run := task_runtime().get_run(dag_id, run_id):
            return run.state
        raise DagRunNotFound(f"DAG {dag_id!r} has no run {run_id!r}")

    @staticmethod
    def get_dr_count(
        dag_id: str,
        logical_dates: list[datetime] | None = None,
        run_ids: list[str] | None = None,
        states: list[str] | None = None,
    ) -> int:
        runs = task_runtime().find_runs(RunFilter(dag_id, logical_dates or None, run_ids or None))
        return sum(not states or run.state in states for run in runs)

    @staticmethod
    def get_ti_count(dag_id: str, *args: Any, states: list[str] | None = None, **where: Any) -> int:
        runs = TaskInstance.get_task_states(dag_id, *args, **where).values()
        return sum(not states or state in states for run in runs for state in run.values())

    @staticmethod
    def get_task_states(
        dag_id: str,
        map_index: int | None = None,
        task_ids: list[str] | None = None,
        task_group_id: str | None = None,
        logical_dates: list[datetime] | None = None,
        run_ids: list[str] | None = None,
    ) -> dict[str, dict[str, TaskState | None]]:
        """Return states by run id, and then by task id, with `_INDEX` after that of a mapped task."""
        wanted = RunFilter(dag_id, logical_dates or None, run_ids or None)
        found: dict[str, dict[str, TaskState | None]] = {}
        for seen in task_runtime().find_instances(wanted, task_ids or None, task_group_id):
            if map_index in (None, seen.map_index):
                name = seen.task_id if seen.map_index == UNMAPPED else f"{seen.task_id}_{seen.map_index}"
                found.setdefault(seen.run_id, {})[name] = seen.state
        return found

    def get_first_reschedule_date(self, context: Any = None) -> datetime | None:
        return self.order.first_started_at

    def get_template_context(self, session: Any = None, ignore_param_exceptions: bool = True) -> Any:
        context = require_attempt().context
        if context.ti is not self:
            raise UnsupportedFeature(f"Only the running task instance has a context, and {self!r} is another")
        return context

    def is_eligible_to_retry(self) -> bool:
        return self.try_number <= self.max_tries

    def xcom_push(self, key: str, value: Any, session: Any = None) -> None:
        if not self.order.attempt_id and running and running[-1].context.ti.key[:3] != self.key[:3]:
            raise UnsupportedFeature(f"A task can push only its own values, and {self!r} is another")
        self.dag_run.runtime.push(self.dag_run.sealer.seal_value(pushed := to_pushed(self, key, value)))
        self.pushed[key] = pushed

    def xcom_pull(
        self,
        task_ids: str | Iterable[str] | None = None,
        dag_id: str | None = None,
        key: str | None = RETURN_KEY,
        include_prior_dates: bool = False,
        *,
        map_indexes: int | Iterable[int] | None = NOTSET,
        default: Any = None,
        run_id: str | None = None,
        session: Any = None,
    ) -> Any:
        """Pull one value for one unmapped task or one index, and otherwise a list."""
        is_airflow_3 = self.dag_run._asking_dag.airflow_version == 3
        # For None, Airflow 2 takes whichever value was pushed last.
        key = key or ("" if self.dag_run._asking_dag.airflow_version == 2 and not include_prior_dates else RETURN_KEY)
        where = {"dag_id": dag_id, "run_id": run_id, "prior": include_prior_dates}
        # After `dag.test()` its runtime is no longer the current one.
        read = partial(decode, storage=getattr(self.dag_run.runtime, "storage", None))
        if map_indexes is None:
            map_indexes = UNMAPPED if is_airflow_3 else NOTSET
        if task_ids is None and map_indexes is NOTSET and key in self.pushed:
            return read(self.fetch(self.task_id, key, self.map_index)[self.map_index])
        if task_ids is None and (is_airflow_3 or include_prior_dates):
            task_ids = self.task_id
        if task_ids is None or isinstance(task_ids, str):
            if isinstance(map_indexes, int):
                text = self.fetch(task_ids, key, map_indexes, **where).get(map_indexes)
                return default if text is None else read(text)
            if map_indexes is NOTSET:
                values = [*(texts := self.fetch(task_ids, key, None, **where)).values()]
                if task_ids is None or UNMAPPED in texts or not values:
                    return read(values[0]) if values else default
                return [read(text) for text in values]

        indexes = []
        if map_indexes is not NOTSET:
            indexes = [map_indexes] if isinstance(map_indexes, int) else [*map_indexes]
        found: list[str | None] = []
        for task_id in [task_ids] if task_ids is None or isinstance(task_ids, str) else task_ids:
            texts = self.fetch(task_id, key, None, **where)
            found += [texts.get(index) for index in indexes or texts or [UNMAPPED]]
        # Airflow 3 holds a place for each value that is missing, and Airflow 2 leaves it out.
        keeps_places = self.dag_run._asking_dag.airflow_version != 2
        return [default if text is None else read(text) for text in found if text is not None or keeps_places]

    async def axcom_push(self, key: str, value: Any) -> None:
        self.xcom_push(key, value)

    async def axcom_pull(self, *args: Any, **kwargs: Any) -> Any:
        return self.xcom_pull(*args, **kwargs)

    def fetch(self, task_id: str | None, key: str, map_index: int | None, **where: Any) -> Mapping[int, str]:
        """Return encoded values by map index."""
        dag_id, run_id = where.get("dag_id") or self.dag_id, where.get("run_id") or self.run_id
        texts = self._fetch_stored(task_id, key, map_index, dag_id, run_id, where)
        return as_references(self, texts, key, task_id, dag_id, run_id) if settings().core.has_xcom_backend else texts

    def _fetch_stored(
        self, task_id: str | None, key: str, map_index: int | None, dag_id: str, run_id: str, where: Mapping[str, Any]
    ) -> Mapping[int, str]:
        runtime = self.dag_run.runtime
        own = self.pushed.get(key) if (task_id, dag_id, run_id) == (self.task_id, self.dag_id, self.run_id) else None
        if own and self.map_index in (map_index, UNMAPPED):
            return {self.map_index: own.data}
        if task_id and where.get("prior"):
            texts = runtime.pull_prior(dag_id, run_id, task_id, key)
        else:
            texts = runtime.pull(dag_id, run_id, task_id, key, map_index)
        self.pulled.append(texts)
        if not where:
            self.fetched[task_id, key, map_index] = texts
        sealer = self.dag_run.sealer
        texts = ReceivedValues(texts, sealer.unseal, sealer.peek)
        return dict(sorted({**texts, self.map_index: own.data}.items())) if own and map_index is None else texts


def page_of(ti: TaskInstance, base_url: str | None = None) -> str:
    """Return the URL of a task instance's page in the UI."""
    server = (base_url or settings().public_url).rstrip("/")
    page = f"{server}/dags/{quote(ti.dag_id)}/runs/{quote(ti.run_id, safe='')}/tasks/{quote(ti.task_id)}"
    return page if ti.map_index == UNMAPPED else f"{page}/mapped/{ti.map_index}"
