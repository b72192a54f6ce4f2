"""Running one attempt: from a task and a work order to an outcome."""

import inspect
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from rayflow.model.dag_spec import RETURN_KEY
from rayflow.model.protocol.callbacks import CallbackRequest, DagCallback, DeadlineCallback, ListenerCall, TaskCallback
from rayflow.model.protocol.work import Order, Outcome, Pushed, Reused, RunInfo
from rayflow.model.states import Cause, RunState, TaskState
from rayflow.sdk.bases.operator import BaseOperator, MappedOperator
from rayflow.sdk.bases.retry_policy import RetryAction
from rayflow.sdk.context.asset_events import take_metadata
from rayflow.sdk.context.dag_run import DagRun
from rayflow.sdk.context.task_context import Context, context_to_airflow_vars
from rayflow.sdk.context.task_instance import TaskInstance, to_pushed
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.definitions.options import duration
from rayflow.sdk.definitions.resources import NO_RESOURCES
from rayflow.sdk.definitions.task_copies import copy_task
from rayflow.sdk.definitions.templating import Renderer
from rayflow.sdk.exceptions import (
    AirflowException,
    AirflowFailException,
    AirflowSensorTimeout,
    AirflowSkipException,
    AirflowTaskTimeout,
    ParamValidationError,
    Preempted,
    TaskTerminated,
    UnsupportedFeature,
)
from rayflow.sdk.execution import deferral, tool_files
from rayflow.sdk.execution.arguments import record_arguments_of
from rayflow.sdk.execution.extra_links import publish_links
from rayflow.sdk.execution.inputs import InputRecorder
from rayflow.sdk.logs import attempt_log as log
from rayflow.sdk.notifications.callbacks import on_failure, run_callbacks
from rayflow.sdk.notifications.deadlines import missed_alert
from rayflow.sdk.runtime import RunningAttempt, TaskRuntime, running
from rayflow.sdk.timeouts import time_limit
from rayflow.sdk.tracebacks import describe, summarize
from rayflow.sdk.values import described
from rayflow.sdk.values.encoding import decode, encode_parts
from rayflow.settings import settings

if TYPE_CHECKING:
    from rayflow.sdk.cache.reuse import Reuse
    from rayflow.sdk.extensions.listeners import Listeners

NOT_RETRIED = (AirflowFailException, AirflowSensorTimeout, UnsupportedFeature, ParamValidationError)
# What a probe gives in place of a result when the cache has none.
CACHE_MISS = object()


def run_attempt(dag: DAG, task_id: str | None, run: RunInfo, order: Order, runtime: TaskRuntime) -> Outcome:
    """Run one attempt and return its outcome, whatever the author's code does."""
    try:
        dag_run = DagRun(dag, run, runtime)
        ti = _instance(dag_run, task_id, order) if task_id else _instance_for_dag_callback(dag_run, order)
    except BaseException as error:
        return _failure(order, error)
    context = Context(dag_run, ti)
    listeners = _listeners(context, order)
    runner = TaskRunner(context, order, listeners)
    running.append(RunningAttempt(runtime, order, dag_run.sealer, dag, context))
    try:
        if (outcome := _outcome(context, order, runner)).is_cache_miss:
            return outcome
        if listeners:
            listeners.on_outcome(outcome)
            listeners.stop()
            if listeners.failure and isinstance(order.callback, ListenerCall):
                outcome = _outcome_of_callbacks(order.attempt_id, listeners.failure)
    finally:
        described.forget_origins()
        if not (order.callback or order.cache == "probe" or (order.rank and order.rank.rank)):
            publish_links(context)
        if parent := running.pop().parent:
            parent.close()
    if runner.cache:
        runner.cache.add_to(outcome)
    return dag_run.sealer.end(outcome, ti.pushed.values())


def _outcome(context: Context, order: Order, runner: "TaskRunner") -> Outcome:
    try:
        context.dag_run.sealer.begin(order)
        return _run_requested_callbacks(context, order.callback, order.attempt_id) if order.callback else runner.run()
    except BaseException as error:
        # Whatever keeps a probe from finding the result, the attempt that follows will meet and report.
        if order.cache == "probe" and not isinstance(error, AirflowSkipException):
            return Outcome.cache_miss(order.attempt_id)
        return _end_with_error(context, order, error)


def _listeners(context: Context, order: Order) -> "Listeners | None":
    if not (context.dag_run.info.extensions.listens_to_tasks or isinstance(order.callback, ListenerCall)):
        return None
    from rayflow.sdk.extensions.listeners import Listeners  # Few installations have any.

    return Listeners(context, order)


def _instance(run: DagRun, task_id: str, order: Order) -> TaskInstance:
    if order.call is None:
        return TaskInstance(copy_task(run.dag.get_task(task_id)), run, order)
    from rayflow.sdk.children.calls import child_task

    return TaskInstance(copy_task(child_task(run.dag, task_id, run.sealer.unseal(order.call.function))), run, order)


class TaskRunner:
    """Takes a task through one attempt: rendering its fields, the cache, `execute`, and storing its result."""

    def __init__(self, context: Context, order: Order, listeners: "Listeners | None") -> None:
        self._context, self._order, self._listeners = context, order, listeners
        # For a task with `cache=True` or in a run that can be resumed, once its fields are rendered.
        self.cache: Reuse | None = None

    def run(self) -> Outcome:
        """Return the outcome of a task that succeeds or waits, or of a probe that misses. A failure is raised."""
        context, order, ti = self._context, self._order, self._context.ti
        assert isinstance(ti.task, BaseOperator | MappedOperator)
        for name, value in context_to_airflow_vars(context, in_env_var_format=True).items():
            os.environ[name] = value
        if policies := ti.task.dag._extensions.policies:
            from rayflow.sdk.extensions.policies import Policies  # Few installations have any.

            os.environ.update(Policies(policies).context_variables(context))
        # Now, since loading them is not to count against the task's execution_timeout.
        if self._listeners and order.cache != "probe":
            self._listeners.start()
        described.note_origins()
        ti.task = task = ti.task._bind_to_attempt(context)
        if task._retry_queues:
            task.queue = (task.queue, *task._retry_queues)[: max(order.try_number, 1)][-1]
        task._run_conf = lambda: context.dag_run.conf
        if "params" in vars(task):
            task.params.update(context.dag_run.conf)
        try:
            # The cache's recording takes in the storing of the result, which reads any file that the task returned.
            with ExitStack() as recording:
                recording.callback(tool_files.keep_tool_files, context)
                result = self._execute_in_time(task, recording)
                if result is CACHE_MISS:
                    return Outcome.cache_miss(order.attempt_id)
                values = result.values if isinstance(result, Reused) else _values(ti, result)
        except deferral.WAITS as wait:
            return deferral.outcome_of_wait(context, order, wait)
        reused = None
        if was_cached := isinstance(result, Reused):
            if result.installation in (None, context.dag_run.runtime.installation):
                reused = result.attempt_id
            ti.skipped = result.skip
            is_wanted = task._post_execute_hook or type(task).post_execute is not BaseOperator.post_execute
            result = next((decode(value.data) for value in values if is_wanted and value.key == RETURN_KEY), None)
        produced = (*ti.pushed.values(), *values)
        if task._split_keys:
            _check_expandable(task, {**ti.pushed, **{value.key: value for value in values}})
        if task._post_execute_hook:
            task._post_execute_hook(context, result)
        task.post_execute(context, result)
        updates = context["outlet_events"].updates() if task.outlets else ()
        if task.map_index_template:
            _report_label(context)
        if self.cache and not was_cached:
            self.cache.keep(produced)
        if task.on_success_callback and not order.rank:
            ti.state, ti.end_date = TaskState.SUCCESS, datetime.now(UTC)
            # A success callback can pull what the task returned.
            ti.pushed.update({value.key: value for value in values})
            run_callbacks(task.on_success_callback, context)
        return Outcome(
            order.attempt_id,
            TaskState.SUCCESS,
            values,
            tuple(ti.skipped),
            asset_updates=updates,
            was_cached=was_cached,
            reused=reused,
        )

    def _execute_in_time(self, task: BaseOperator, recording: ExitStack) -> Any:
        context, order = self._context, self._order
        # With no time left, a deferred task is told so when it resumes.
        if task.execution_timeout and ((left := deferral.seconds_left(context, order)) > 0 or not order.resumption):
            with time_limit(left, task._timeout_message()):
                try:
                    return self._execute(task, recording)
                except deferral.WAITS as error:
                    # Raised outside, since to defer is no way to get past the limit.
                    wait = error
            raise wait
        return self._execute(task, recording)

    def _execute(self, task: BaseOperator, recording: ExitStack) -> Any:
        context, order = self._context, self._order
        if order.call:
            from rayflow.sdk.children.calls import give_arguments

            give_arguments(task, context.dag_run.sealer.unseal(order.call.arguments))
        if task._own_params:
            _check_own_params(task, context)
        task.prepare_template()
        inputs = InputRecorder(task, context)
        task.render_template_fields(context)
        # The report also starts the scheduler's clock, by which it kills code that no exception can end.
        if task.template_fields or task.execution_timeout:
            context.report_rendered({name: getattr(task, name, None) for name in task.template_fields})
        record_arguments_of(task)
        inputs.record()
        if task._pre_execute_hook:
            task._pre_execute_hook(context)
        task.pre_execute(context)
        if self._listeners and order.cache != "probe":
            self._listeners.on_running()
        if task._policy.cache or context.dag_run.info.is_resumable:
            from rayflow.sdk.cache.reuse import Reuse  # Slow to import.

            self.cache = Reuse(task, context)
            reused = self.cache.find()
            if order.cache == "probe" and not reused:
                return CACHE_MISS
            self.cache.log_reasons()
            if self._listeners and order.cache == "probe":
                self._listeners.on_running()
            if reused:
                return reused
        if task.on_execute_callback:
            run_callbacks(task.on_execute_callback, context)
        if self.cache:
            recording.enter_context(self.cache.recording())
        try:
            result = self._call(task)
        except (Exception, SystemExit, BaseExceptionGroup):
            self._refuse_if_cut_short(task)
            raise
        finally:
            tool_files.flush_event_writers()
        self._refuse_if_cut_short(task)
        if parent := running[-1].parent:
            parent.join()
        return result

    def _refuse_if_cut_short(self, task: BaseOperator) -> None:
        """A preempted task may catch SIGTERM and return what it has so far, or fail. Neither is its real end."""
        if task._resource_request != NO_RESOURCES and self._context.dag_run.runtime.has_grace_ended():
            raise Preempted

    def _call(self, task: BaseOperator) -> Any:
        context, order = self._context, self._order
        try:
            if order.resumption:
                return deferral.resume(task, context, order)
            if task.start_from_trigger and task.start_trigger_args:
                raise deferral.start_from_trigger(task)
            result = task.execute(context)
            is_generator = isinstance(result, GeneratorType) and inspect.isgeneratorfunction(task.execute)
            return take_metadata(result, context) if is_generator else result
        except SystemExit as error:
            if error.code or task.dag.airflow_version == 3:
                raise
            return None


def _check_own_params(task: BaseOperator, context: Context) -> None:
    """Check the conf against the task's own params, which whoever triggered the run knew nothing of."""
    for name, param in task._own_params.items():
        if param.schema or not param.has_value:
            param.resolve(dict.get(context.dag_run.conf, name, param.value), name=name)


def _report_label(context: Context) -> None:
    """Render and report the map label. That is done last, since it may use what the task put into the context."""
    task = context.ti.task
    context.report_rendered({}, str(Renderer(task, context, template_ext=()).render(task.map_index_template)))


def _values(ti: TaskInstance, result: Any) -> tuple[Pushed, ...]:
    task = ti.task
    if result is None or not task.do_xcom_push:
        return ()
    if not task.multiple_outputs:
        return (to_pushed(ti, RETURN_KEY, result),)
    if not (isinstance(result, Mapping) and all(isinstance(key, str) for key in result)):
        raise TypeError(f"With multiple_outputs a task must return a dict with string keys, not {result!r:.80}")
    parts = {key: to_pushed(ti, key, value) for key, value in result.items()}
    if settings().core.has_xcom_backend:
        whole = to_pushed(ti, RETURN_KEY, result)
    else:
        whole = Pushed(RETURN_KEY, encode_parts(result, {key: part.data for key, part in parts.items()}), len(result))
    return tuple((parts | {RETURN_KEY: whole}).values())


def _check_expandable(task: BaseOperator, values: Mapping[str, Pushed]) -> None:
    most = settings().core.max_map_length
    for key in sorted(task._split_keys):
        subject = f"Another task is mapped over the {key} of {task.task_id!r}"
        if key not in values or (length := values[key].length) is None:
            found = values[key].data[:60] if key in values else "None"
            raise TypeError(f"{subject}, so it must be a list or a dict, not {found}")
        if length > most:
            raise ValueError(f"{subject}, which has {length} items. The limit, [core] max_map_length, is {most}")


def _end_with_error(context: Context, order: Order, error: BaseException) -> Outcome:
    ti, task = context.ti, context.ti.task
    ti.end_date = datetime.now(UTC)
    if isinstance(error, AirflowTaskTimeout | TaskTerminated) and isinstance(task, BaseOperator):
        run_callbacks(lambda _: task.on_kill(), context)
    if task.map_index_template:
        # The task may have failed before it set what its label needs.
        with suppress(Exception):
            _report_label(context)
    if isinstance(error, AirflowSkipException):
        log.info("Skipped%s", f": {error}" if error.args else "")
        ti.state = TaskState.SKIPPED
        run_callbacks(task.on_skipped_callback, context)
        return Outcome(order.attempt_id, TaskState.SKIPPED)
    is_interrupted = isinstance(error, TaskTerminated | Preempted)
    if is_interrupted and (notice := context.dag_run.runtime.preemption_notice()):
        log.info("%s", notice)
        return Outcome(order.attempt_id, TaskState.FAILED, cause=Cause.PREEMPTED, error=notice, notified=False)
    outcome = _failure(order, error)
    if task.retry_policy and outcome.retryable and not is_interrupted:
        run_callbacks(lambda _: _apply_retry_policy(context, error, outcome), context)
    # Only the scheduler can tell whether these are the task's failure, and it orders the callbacks if so.
    if order.rank or is_interrupted:
        outcome.notified = False
        return outcome
    _notify_failure(context, error, will_retry=outcome.retryable and ti.is_eligible_to_retry())
    return outcome


def _apply_retry_policy(context: Context, error: BaseException, outcome: Outcome) -> None:
    ti = context.ti
    decision = ti.task.retry_policy.evaluate(error, ti.try_number, ti.max_tries, context)
    if decision.action is RetryAction.FAIL:
        outcome.retryable = False
    elif decision.action is RetryAction.RETRY and decision.retry_delay is not None:
        outcome.due_at = datetime.now(UTC) + duration(decision.retry_delay)
    if decision.action is not RetryAction.DEFAULT:
        reason = f": {decision.reason}" if decision.reason else ""
        log.info("The retry policy says to %s%s", decision.action.value, reason)


def _failure(order: Order, error: BaseException) -> Outcome:
    if isinstance(error, Preempted):
        log.info(reason := "The task left its node, to go on elsewhere.")
        return Outcome(order.attempt_id, TaskState.FAILED, cause=Cause.PREEMPTED, error=reason)
    log.error("%s", describe(error))
    cause = Cause.EXCEPTION
    if isinstance(error, AirflowTaskTimeout | TaskTerminated):
        cause = Cause.TIMEOUT if isinstance(error, AirflowTaskTimeout) else Cause.STOPPED
    retryable = not isinstance(error, NOT_RETRIED)
    return Outcome(order.attempt_id, TaskState.FAILED, cause=cause, error=summarize(error), retryable=retryable)


def _notify_failure(context: Context, error: BaseException, *, will_retry: bool) -> str | None:
    context.ti.state = TaskState.UP_FOR_RETRY if will_retry else TaskState.FAILED
    context["exception"] = error
    return run_callbacks(on_failure(context.ti.task, will_retry=will_retry), context)


def _run_requested_callbacks(context: Context, request: CallbackRequest, attempt_id: int) -> Outcome:
    run, ti = context.dag_run, context.ti
    match request:
        case TaskCallback(state=TaskState.SUCCESS):
            ti.state, ti.end_date = TaskState.SUCCESS, datetime.now(UTC)
            failure = run_callbacks(ti.task.on_success_callback, context)
        case TaskCallback():
            ti.end_date = datetime.now(UTC)
            will_retry = request.state is TaskState.UP_FOR_RETRY
            failure = _notify_failure(context, AirflowException(request.error), will_retry=will_retry)
        case DagCallback():
            run.state, run.end_date, context["reason"] = request.state, datetime.now(UTC), request.reason
            succeeded = request.state is RunState.SUCCESS
            failure = run_callbacks(run.dag.on_success_callback if succeeded else run.dag.on_failure_callback, context)
        case DeadlineCallback():
            failure = run_callbacks(missed_alert(context, request, attempt_id).callback, context)
        case ListenerCall():
            failure = None
    return _outcome_of_callbacks(attempt_id, failure)


def _outcome_of_callbacks(attempt_id: int, failure: str | None) -> Outcome:
    if failure:
        return Outcome(attempt_id, TaskState.FAILED, cause=Cause.EXCEPTION, error=failure, retryable=False)
    return Outcome(attempt_id, TaskState.SUCCESS)


def _instance_for_dag_callback(run: DagRun, order: Order) -> TaskInstance:
    """Choose the task instance for a DAG's callback: one that failed, or else the last to end."""
    never = datetime.min.replace(tzinfo=UTC)
    if not isinstance(order.callback, ListenerCall) and (instances := run.get_task_instances()):
        return max(instances, key=lambda ti: (ti.state == TaskState.FAILED, ti.end_date or never))
    return TaskInstance(run.dag.tasks[-1] if run.dag.tasks else BaseOperator("no_task"), run, Order(0, -1, 0, 0))
