"""Deadline alerts. Only success calls one off, so a run that failed or has not started misses its deadlines too."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

import msgspec

from rayflow.core.changes import Changes
from rayflow.core.runs import callbacks
from rayflow.core.runs.run import Run
from rayflow.model.dag_spec import DeadlineSpec
from rayflow.model.protocol.callbacks import DeadlineCallback
from rayflow.model.rows import RunRow

Average = Callable[[DeadlineSpec], timedelta | None]


def arm(row: RunRow, deadlines: Sequence[DeadlineSpec], average_runtime: Average) -> None:
    """Set the deadlines of a run that was just queued. One that is cleared does not miss a past deadline again."""
    times = [_due_at(row, deadline, average_runtime) for deadline in deadlines]
    _set(row, [time if time and (time > row.queued_at or not row.clear_number) else None for time in times])


def on_timer(run: Run, changes: Changes) -> None:
    times = msgspec.json.decode(run.row.deadlines or "[]", type=list[datetime | None])
    for number, time in enumerate(times):
        if time and time <= changes.now:
            times[number] = None
            callbacks.order(run, DeadlineCallback(number, time), changes)
            changes.runs[run.row.id] = run.row
    _set(run.row, times)


def _set(row: RunRow, times: list[datetime | None]) -> None:
    row.deadline_at = min(filter(None, times), default=None)
    row.deadlines = msgspec.json.encode(times).decode() if row.deadline_at else None


def _due_at(row: RunRow, deadline: DeadlineSpec, average_runtime: Average) -> datetime | None:
    if deadline.reference == "average_runtime":
        average = average_runtime(deadline)
        reference = None if average is None else row.queued_at + average
    elif deadline.reference == "queued_at":
        reference = row.queued_at
    elif deadline.reference == "logical_date":
        reference = row.logical_date
    else:
        reference = deadline.moment
    try:
        return reference and reference + timedelta(seconds=deadline.interval)
    except OverflowError:
        return None
