"""The operator that starts a run of another DAG."""

import json
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from rayflow.model.errors import ConflictError, NotFoundError
from rayflow.model.masking import Redactor
from rayflow.model.protocol.work import RunRequest
from rayflow.model.states import RunState
from rayflow.operators.external_task import DagStateTrigger, pauses
from rayflow.sdk import timezone
from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.bases.operator_link import BaseOperatorLink
from rayflow.sdk.bases.sensor import deferrable_or_default
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.definitions.options import older_name_of
from rayflow.sdk.exceptions import (
    AirflowException,
    AirflowSkipException,
    DagNotFound,
    DagRunAlreadyExists,
    DagRunNotFound,
)
from rayflow.sdk.placeholders import NOTSET
from rayflow.sdk.runtime import TaskRuntime, task_runtime
from rayflow.sdk.unsupported import refuse_unsupported
from rayflow.settings import settings


class DagIsPaused(AirflowException):
    pass


class TriggerDagRunLink(BaseOperatorLink):
    name = "Triggered DAG"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return f"{settings().public_url}/dags/{operator.trigger_dag_id}"


def run_request(
    dag_id: str,
    run_id: str | None,
    conf: dict[str, Any] | str | None,
    logical_date: str | datetime | None,
    run_after: str | datetime | None,
    note: str | None,
) -> RunRequest:
    """Check what a task asks for, and note which of its secrets the conf holds."""
    try:
        values = json.loads(conf if isinstance(conf, str) else json.dumps(conf or {}))
    except (TypeError, ValueError) as error:
        raise AirflowException(f"conf must be JSON: {error}") from None
    if not isinstance(values, dict):
        raise AirflowException(f"conf must be a dict, not {type(values).__name__}")
    logical, after = (
        datetime.fromisoformat(timezone.as_moment(date).isoformat()) if date else None
        for date in (logical_date, run_after)
    )
    (redactor := Redactor(task_runtime().storage.masker())).value(values)
    run_id = str(run_id) if run_id else None
    return RunRequest(dag_id, run_id, logical, after, conf=values, note=note, secrets=tuple(redactor.found))


class TriggerDagRunOperator(BaseOperator):
    template_fields: Sequence[str] = (
        *("trigger_dag_id", "trigger_run_id", "logical_date", "conf"),
        *("wait_for_completion", "skip_when_already_exists"),
    )
    ui_color = "#ffefeb"
    execution_date = older_name_of("logical_date")

    def __init__(
        self,
        *,
        trigger_dag_id: str,
        trigger_run_id: str | None = None,
        conf: dict[str, Any] | str | None = None,
        logical_date: str | datetime | None = NOTSET,
        run_after: str | datetime | None = None,
        reset_dag_run: bool = False,
        wait_for_completion: bool = False,
        poke_interval: float = 60,
        allowed_states: Sequence[str] | None = None,
        failed_states: Sequence[str] | None = None,
        skip_when_already_exists: bool = False,
        fail_when_dag_is_paused: bool = False,
        note: str | None = None,
        deferrable: bool | None = None,
        openlineage_inject_parent_info: bool = True,
        durable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        refuse_unsupported(f"Task {self.task_id!r}", {"durable": durable})
        self.fail_when_dag_is_paused, self.deferrable = fail_when_dag_is_paused, deferrable_or_default(deferrable)
        self.trigger_dag_id, self.trigger_run_id = trigger_dag_id, trigger_run_id
        self.conf, self.note = conf, note
        self.logical_date, self.run_after = logical_date, run_after
        self.reset_dag_run, self.skip_when_already_exists = reset_dag_run, skip_when_already_exists
        self.wait_for_completion, self.poke_interval = wait_for_completion, poke_interval
        self.allowed_states = [RunState(state) for state in allowed_states or [RunState.SUCCESS]]
        self.failed_states = [RunState(s) for s in ([RunState.FAILED] if failed_states is None else failed_states)]

    def execute(self, context: Context) -> None:
        runtime = context["dag_run"].runtime
        run_id = self._start(runtime)
        context["ti"].xcom_push("trigger_run_id", run_id)
        if self.wait_for_completion and self.deferrable:
            states = [*self.allowed_states, *self.failed_states]
            trigger = DagStateTrigger(self.trigger_dag_id, states, [run_id], poll_interval=self.poke_interval)
            self.defer(trigger=trigger, method_name="execute_complete")
        if self.wait_for_completion:
            self._wait(runtime, run_id)

    def execute_complete(self, context: Context, event: tuple[str, dict[str, Any]]) -> None:
        _, seen = event
        self._is_over(run_id := seen["run_ids"][0], seen[run_id])

    def _start(self, runtime: TaskRuntime) -> str:
        dag_id, request = self.trigger_dag_id, self._run_request()
        if self.fail_when_dag_is_paused and (outline := runtime.outline_dag(dag_id)) and outline.is_paused:
            raise DagIsPaused(f"The DAG {dag_id!r} is paused")
        try:
            run_id = runtime.trigger_run(request).run_id
            self.log.info("Triggered run %s of %s", run_id, dag_id)
        except NotFoundError as error:
            raise DagNotFound(str(error)) from None
        except ConflictError as error:
            if not self.reset_dag_run:
                raise (AirflowSkipException if self.skip_when_already_exists else DagRunAlreadyExists)(error) from None
            run_id = runtime.reset_run(request).run_id
            self.log.info("Cleared run %s of %s", run_id, dag_id)
        return run_id

    def _run_request(self) -> RunRequest:
        logical_date = self.logical_date
        if logical_date is NOTSET:
            logical_date = None if self.run_after else timezone.utcnow()
        return run_request(self.trigger_dag_id, self.trigger_run_id, self.conf, logical_date, self.run_after, self.note)

    def _wait(self, runtime: TaskRuntime, run_id: str) -> None:
        for pause in pauses(self.poke_interval):
            if (run := runtime.get_run(self.trigger_dag_id, run_id)) is None:
                raise DagRunNotFound(f"Run {run_id} of {self.trigger_dag_id} was deleted")
            if self._is_over(run_id, run.state):
                return
            time.sleep(pause)

    def _is_over(self, run_id: str, state: str) -> bool:
        if state in self.failed_states:
            raise AirflowException(f"Run {run_id} of {self.trigger_dag_id} is {state}")
        return state in self.allowed_states

    @classmethod
    def _sleeps_in_worker(cls, arguments: Mapping[str, Any]) -> bool:
        return bool(arguments.get("wait_for_completion")) and not deferrable_or_default(arguments.get("deferrable"))
