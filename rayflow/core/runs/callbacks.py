"""Ordering users' callbacks. An order is a row of `attempt`, committed with the change that calls for it.

That way no crash can lose one, and a callback is queued, dispatched and logged as any attempt is. Only this module
knows how a request is laid out in the row's columns.
"""

import itertools
import time
from collections.abc import Iterator
from datetime import datetime, timedelta

from rayflow.core.changes import Changes
from rayflow.core.runs.run import Run
from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.protocol.callbacks import CallbackRequest, DagCallback, DeadlineCallback, ListenerCall, TaskCallback
from rayflow.model.rows import AttemptRow, InstanceRow
from rayflow.model.states import CallbackKind, RunState, TaskState

MOST_RETRIES = 10
# In the row of a callback that belongs to the whole run.
NO_TASK = ""

TASK_KINDS = {
    TaskState.SUCCESS: CallbackKind.TASK_SUCCESS,
    TaskState.FAILED: CallbackKind.TASK_FAILURE,
    TaskState.UP_FOR_RETRY: CallbackKind.TASK_RETRY,
}
DAG_KINDS = {RunState.SUCCESS: CallbackKind.DAG_SUCCESS, RunState.FAILED: CallbackKind.DAG_FAILURE}
TASK_STATES = {kind: state for state, kind in TASK_KINDS.items()}
RUN_STATES = {kind: state for state, kind in DAG_KINDS.items()}


def placeholder_ids() -> Iterator[int]:
    """Rising ids for the rows of callbacks that wait. They are negative, so that no attempt can have one.

    Only the leader gives out attempts' ids, as it dispatches, but any process may order a callback.
    """
    return itertools.count(time.time_ns() - 2**63)


def order(run: Run, request: CallbackRequest, changes: Changes, queued_at: datetime | None = None) -> None:
    row = AttemptRow(
        id=next(changes.callback_ids),
        run=run.row.id,
        task_id=NO_TASK,
        map_index=UNMAPPED,
        try_number=0,
        state=TaskState.SCHEDULED,
        snapshot_id=run.row.snapshot_id,
        queued_at=queued_at or changes.now,
    )
    match request:
        case TaskCallback():
            row.task_id, row.map_index, row.try_number = request.task_id, request.map_index, request.try_number
            row.callback, row.error = TASK_KINDS[request.state], request.error
        case DagCallback():
            row.callback, row.error = DAG_KINDS[request.state], request.reason
        case DeadlineCallback():
            row.callback, row.map_index, row.error = CallbackKind.DEADLINE, request.number, request.due_at.isoformat()
        case ListenerCall():
            row.task_id, row.map_index, row.try_number = request.task_id, request.map_index, request.try_number
            row.callback, row.error = CallbackKind.LISTENERS, f"{request.state} {request.message}"
    run.add_attempt(row)
    changes.attempts[row.id] = row
    if has_its_turn(run, row):
        changes.ready.append(row)


def order_for_task(run: Run, instance: InstanceRow, error: str | None, changes: Changes) -> None:
    """Order the callbacks for the state that a task instance has just taken."""
    assert instance.state is not None
    order(run, TaskCallback(instance.task_id, instance.map_index, instance.try_number, instance.state, error), changes)


def tell_listeners(run: Run, call: ListenerCall, changes: Changes) -> None:
    if call.hook in run.graph.header.extensions.hooks:
        # Strictly after those that wait, whatever the clock of the process that ordered them.
        earlier = () if call.task_id else (row.queued_at + timedelta(microseconds=1) for row in _calls_for(run))
        order(run, call, changes, max([changes.now, *earlier]))


def _is_call_for_run(row: AttemptRow) -> bool:
    return row.callback is CallbackKind.LISTENERS and row.task_id == NO_TASK


def _calls_for(run: Run) -> list[AttemptRow]:
    return list(filter(_is_call_for_run, run.attempts.values()))


def has_its_turn(run: Run, row: AttemptRow) -> bool:
    """Whether a callback may start. Listeners hear of a run's states one at a time, so its end never comes first."""
    return not (_is_call_for_run(row) and any(other.queued_at < row.queued_at for other in _calls_for(run)))


def on_ended(run: Run, ended: AttemptRow, changes: Changes) -> None:
    """Release the callback that has waited for this one."""
    if _is_call_for_run(ended):
        changes.ready += (row for row in _calls_for(run) if row.queued_at > ended.queued_at and has_its_turn(run, row))


def order_again(run: Run, lost: AttemptRow, changes: Changes) -> None:
    """Repeat a callback whose node is gone. Nobody can say whether it told anyone, and twice is better than never."""
    request = request_of(lost)
    run.callback_retries[request] += 1
    if run.callback_retries[request] <= MOST_RETRIES:
        order(run, request, changes, lost.queued_at if _is_call_for_run(lost) else None)


def request_of(row: AttemptRow) -> CallbackRequest:
    """Read the request back from a callback's row. That works until it ends, when `error` becomes its own."""
    if row.callback in TASK_STATES:
        return TaskCallback(row.task_id, row.map_index, row.try_number, TASK_STATES[row.callback], row.error)
    assert row.error is not None
    if row.callback is CallbackKind.LISTENERS:
        state, _, message = row.error.partition(" ")
        return ListenerCall(state, message, row.task_id, row.map_index, row.try_number)
    if row.callback in RUN_STATES:
        return DagCallback(RUN_STATES[row.callback], row.error)
    return DeadlineCallback(row.map_index, datetime.fromisoformat(row.error))
