"""How an attempt gives up its worker before its task has ended, and how the next one takes over."""

import json
from datetime import UTC, datetime, timedelta
from typing import Any

from rayflow.model.deferral import Deferral, Fired, Resumption
from rayflow.model.protocol.work import Order, Outcome
from rayflow.model.questions import SEALED_IN, UNSEALED
from rayflow.model.states import TaskState
from rayflow.sdk import timezone
from rayflow.sdk.bases.operator import EXECUTION_TIMEOUT, FAIL, TRIGGER_TIMEOUT, BaseOperator
from rayflow.sdk.bases.sensor import BaseSensorOperator
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.definitions.options import duration
from rayflow.sdk.exceptions import (
    AirflowException,
    AirflowRescheduleException,
    AirflowSkipException,
    TaskAwaitingInput,
    TaskDeferred,
)
from rayflow.sdk.logs import attempt_log as log
from rayflow.sdk.secrets.masking import mask_secret
from rayflow.sdk.triggers import pack_trigger, sized, trigger_class
from rayflow.sdk.values.encoding import decode, encode

WAITS = (AirflowRescheduleException, TaskDeferred, TaskAwaitingInput)
# In place of a method: `execute` runs again from its start, and `request_input` then has its answer.
AGAIN = "__again__"
NO_ANSWER = {"error": "Nobody answered in time", "error_type": "timeout"}


def outcome_of_wait(context: Context, order: Order, signal: BaseException) -> Outcome:
    task = context.ti.task
    limits = [limit] if isinstance(task, BaseSensorOperator) and (limit := task._limit_of_wait()) else []
    if isinstance(signal, AirflowRescheduleException):
        due = min([*limits, datetime.fromisoformat(timezone.convert_to_utc(signal.reschedule_date).isoformat())])
        log.info("Rescheduled for %s", due.isoformat(timespec="seconds"))
        return Outcome(order.attempt_id, TaskState.UP_FOR_RESCHEDULE, due_at=due)
    assert isinstance(signal, TaskDeferred | TaskAwaitingInput)
    if not (signal.method_name == AGAIN or callable(getattr(task, signal.method_name, None))):
        raise AttributeError(f"Task {task.task_id!r} is to resume in {signal.method_name!r}, and has no such method")
    if signal.timeout is not None:
        limits.append(datetime.now(UTC) + _not_negative(signal.timeout))
    kwargs = sized(f"The arguments of {signal.method_name}", encode(signal.kwargs or {}))
    if isinstance(signal, TaskAwaitingInput):
        log.info("Waiting for an answer to: %s", signal.question["subject"])
        deferral = Deferral(Resumption(signal.method_name, kwargs, is_question=True), None, json.dumps(signal.question))
        return Outcome(order.attempt_id, TaskState.AWAITING_INPUT, due_at=min(limits, default=None), deferral=deferral)
    deferral = Deferral(
        Resumption(signal.method_name, kwargs, timed_from=_timed_from(context, order)), pack_trigger(signal.trigger)
    )
    log.info("Deferred until %s fires", type(signal.trigger).__name__)
    if task.execution_timeout:
        limits.append(datetime.now(UTC) + timedelta(seconds=seconds_left(context, order)))
    return Outcome(order.attempt_id, TaskState.DEFERRED, due_at=min(limits, default=None), deferral=deferral)


def _not_negative(timeout: timedelta | float) -> timedelta:
    return duration(max(timeout.total_seconds() if isinstance(timeout, timedelta) else timeout, 0))


def seconds_left(context: Context, order: Order) -> float:
    """Return what is left of `execution_timeout`, which runs while a trigger waits, but not while a person does."""
    ti = context.ti
    assert ti.task.execution_timeout is not None
    return (_timed_from(context, order) + ti.task.execution_timeout - datetime.now(UTC)).total_seconds()


def _timed_from(context: Context, order: Order) -> datetime:
    resumption, started = order.resumption, context.ti.attempt_started_at
    if resumption is None or resumption.is_question:
        return started
    # A deferral from 0.1.0 does not say.
    return resumption.timed_from or order.try_started_at or started


def start_from_trigger(task: BaseOperator) -> TaskDeferred:
    """Return the deferral that an operator starts with.

    An argument of the trigger that is also a template field of the operator gets the field's rendered value.
    """
    start = task.start_trigger_args
    assert start is not None
    given = (start.trigger_kwargs or {}).items()
    kwargs = {name: getattr(task, name) if name in task.template_fields else value for name, value in given}
    trigger = trigger_class(start.trigger_cls)(**kwargs)
    return TaskDeferred(trigger=trigger, method_name=start.next_method, kwargs=start.next_kwargs, timeout=start.timeout)


def resume(task: BaseOperator, context: Context, order: Order) -> Any:
    resumption = order.resumption
    assert resumption is not None and resumption.fired is not None
    fired, kwargs = resumption.fired, decode(resumption.kwargs)
    if resumption.is_question:
        event = _answer(context, fired)
    elif task.execution_timeout and seconds_left(context, order) <= 0:
        return task.resume_execution(FAIL, {"error": EXECUTION_TIMEOUT}, context)
    elif fired.event is None:
        return task.resume_execution(FAIL, {"error": TRIGGER_TIMEOUT if fired.timed_out else fired.error}, context)
    else:
        state, event = decode(fired.event)
        if state:
            return _end_in_state(context, TaskState(state), event or {})
    if resumption.method == AGAIN:
        context.ti.answers = kwargs["answers"] | {kwargs["key"]: event}
        return task.execute(context)
    event = with_secrets(context, event) if resumption.is_question else event
    return task.resume_execution(resumption.method, kwargs | {"event": event}, context)


def _answer(context: Context, fired: Fired) -> dict[str, Any]:
    if (text := fired.event or context.dag_run.runtime.close_question()) is None:
        return dict(NO_ANSWER)
    answer: dict[str, Any] = json.loads(text)
    answer.pop(UNSEALED, None)
    return answer | {"responded_at": timezone.parse(answer["responded_at"])}


def with_secrets(context: Context, answer: dict[str, Any]) -> dict[str, Any]:
    """Return an answer with its sensitive fields.

    Its sensitive fields are fetched only now, since what travels with an order is stored in the clear.
    """
    if SEALED_IN not in answer:
        return answer
    whole, told = dict(answer), json.loads(context.dag_run.runtime.close_question() or "{}")
    secrets = told[UNSEALED][str(whole.pop(SEALED_IN))]
    for secret in secrets.values():
        mask_field(secret)
    return whole | {"params_input": answer["params_input"] | secrets}


def mask_field(value: Any) -> None:
    """Mask the value of a form's field, whatever its type: a PIN may be a number."""
    mask_secret(str(value) if isinstance(value, int | float) else value, "password")


def _end_in_state(context: Context, state: TaskState, xcoms: dict[str, Any]) -> None:
    for key, value in xcoms.items():
        context.ti.xcom_push(key, value)
    if state is TaskState.SKIPPED:
        raise AirflowSkipException("its trigger skipped it")
    if state is TaskState.FAILED:
        raise AirflowException("The task's trigger failed it")
