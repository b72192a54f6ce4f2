"""The steps of a task instance between its attempts: being scheduled, resumed, failed or stopped."""

from datetime import timedelta

import msgspec

from rayflow.core.changes import Changes
from rayflow.core.runs import callbacks
from rayflow.core.runs.run import Run
from rayflow.model.deferral import Fired, Resumption
from rayflow.model.protocol.callbacks import ListenerCall
from rayflow.model.rows import InstanceRow
from rayflow.model.states import FINISHED, IN_FLIGHT, SUSPENDED, TaskState


def schedule(run: Run, instance: InstanceRow, changes: Changes) -> None:
    """Begin a new try, or the next poke of a rescheduled one."""
    if instance.state is not TaskState.UP_FOR_RESCHEDULE:
        instance.try_number += 1
        instance.start_date = instance.resumption = None
    instance.end_date = instance.due_at = None
    if instance.attempt_id is not None:
        run.drop_values(instance, changes)
    if run.task_runs[instance.task_id].spec.is_empty:
        run.set_state(instance, TaskState.SUCCESS, changes)
    else:
        make_ready(run, instance, changes)


def make_ready(run: Run, instance: InstanceRow, changes: Changes) -> None:
    """Put an instance in the queue for its next attempt."""
    timeout = run.task_runs[instance.task_id].spec.policy.queue_timeout
    instance.due_at = None if timeout is None else changes.now + timedelta(seconds=timeout)
    changes.wake_when_due(instance)
    run.set_state(instance, TaskState.SCHEDULED, changes)
    changes.ready.append(instance)


def on_timer(run: Run, instance: InstanceRow, changes: Changes) -> None:
    """End an instance's wait if that is due. The timer may be out of date by now, so the row decides."""
    if instance.due_at is None or instance.due_at > changes.now:
        return
    if instance.state in SUSPENDED:
        _resume(run, instance, Fired(timed_out=True), changes)
    elif instance.state is TaskState.SCHEDULED:
        task_run = run.task_runs[instance.task_id]
        timeout = task_run.spec.policy.queue_timeout
        cause = task_run.obstacle or f"It asks for {task_run.spec.request}."
        refuse(run, instance, f"It did not start within its queue_timeout of {timeout:g} s. {cause}", changes)
    else:
        schedule(run, instance, changes)


def on_fired(run: Run, instance: InstanceRow, trigger_id: int, fired: Fired, changes: Changes) -> None:
    """Resume an instance whose trigger has fired or whose question has an answer, if it still waits for that."""
    if instance.state in SUSPENDED and instance.attempt_id == trigger_id:
        _resume(run, instance, fired, changes)


def _resume(run: Run, instance: InstanceRow, fired: Fired, changes: Changes) -> None:
    """Let a suspended instance go on in the same try, with the values that it has pushed."""
    assert instance.resumption is not None
    resumption = msgspec.json.decode(instance.resumption, type=Resumption)
    instance.resumption = msgspec.json.encode(msgspec.structs.replace(resumption, fired=fired)).decode()
    make_ready(run, instance, changes)


def fail(run: Run, instance: InstanceRow, error: str | None, changes: Changes, *, notify: bool) -> None:
    """Fail an instance for good."""
    spec = run.task_runs[instance.task_id].spec
    # A parent is told the reason, and decides whether the failure matters.
    run.set_state(instance, TaskState.FAILED, changes, error if spec.parent else instance.reason)
    if notify and spec.notifies_on_failure:
        callbacks.order_for_task(run, instance, error, changes)
    if run.graph.header.fail_fast and not spec.parent:
        _stop_all_but_teardowns(run, f"{instance.task_id!r} failed, and the DAG has fail_fast set.", changes)


def _stop_all_but_teardowns(run: Run, reason: str, changes: Changes) -> None:
    for task_run in run.task_runs.values():
        if task_run.is_finished or task_run.spec.is_teardown:
            continue
        for instance in task_run.instances.values():
            if run.ends_with_parent(instance):
                continue
            if instance.state in IN_FLIGHT:
                interrupt(run, instance, TaskState.FAILED, reason, changes)
            elif instance.state not in FINISHED:
                stop(run, instance, reason, changes)


def refuse(run: Run, instance: InstanceRow, reason: str, changes: Changes) -> None:
    """Fail a scheduled instance that cannot be given a worker."""
    instance.reason = reason
    fail(run, instance, reason, changes, notify=True)


def interrupt(run: Run, instance: InstanceRow, state: TaskState, reason: str, changes: Changes) -> None:
    """Give an instance a state from outside, and stop its attempt if it has one."""
    changes.stops += (under_way := run.attempts_of(instance))
    # As in Airflow, listeners do not hear of a task that is skipped before it has begun.
    if state is not TaskState.SKIPPED or under_way or instance.start_date:
        call = ListenerCall(state, reason, instance.task_id, instance.map_index, instance.try_number)
        callbacks.tell_listeners(run, call, changes)
    run.override_state(instance, state, changes, reason)


def stop(run: Run, instance: InstanceRow, reason: str, changes: Changes) -> None:
    """Skip an instance since its run is being stopped. A clear of the run takes it up again."""
    refund_unused_try(instance)
    interrupt(run, instance, TaskState.SKIPPED, reason, changes)
    instance.was_stopped = True


def refund_unused_try(instance: InstanceRow) -> None:
    if instance.state is TaskState.SCHEDULED and instance.start_date is None and not instance.infra_retries:
        instance.try_number -= 1
