"""Starting a backfill: which dates it has, and what becomes of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec

from rayflow.model.access import UNLIMITED, Reach
from rayflow.model.api.rest_backfills import BackfillDate, LeftAlone, Reprocess
from rayflow.model.dag_spec import DagHeader, DagSpec
from rayflow.model.errors import ConflictError, InvalidError
from rayflow.model.masking.restoring import refuse_masks
from rayflow.model.protocol.planning import BackfillRuns, PlannedRun
from rayflow.model.rows import RunRow
from rayflow.model.states import LIVE, RunState, RunType, TaskState
from rayflow.operations.auth import audit
from rayflow.operations.auth.ownership import run_phrase
from rayflow.operations.checks.params import check_conf
from rayflow.operations.planning import plan
from rayflow.operations.runs.edits import Edit
from rayflow.operations.runs.scopes import Chooser, Scope
from rayflow.operations.runs.triggering import code_for, in_utc
from rayflow.operations.secrets import confs
from rayflow.operations.secrets.cipher import Cipher
from rayflow.store.coordination import outbox
from rayflow.store.db.database import Connection, Database
from rayflow.store.runs import backfills, dag_runs, live
from rayflow.store.runs.new_runs import insert_planned

MOST_RUNS = 100_000
MOST_INSTANCES = 2_000_000
MOST_CONF_BYTES = 256 * 2**20
PROBES = 100
# Probes at multiples of this, wrapped around, fall evenly and in step with no schedule.
GOLDEN_RATIO = 0.6180339887
REPROCESSED = {"none": (), "failed": (RunState.FAILED,), "completed": (RunState.FAILED, RunState.SUCCESS)}


@dataclass(frozen=True)
class BackfillRequest:
    dag_id: str
    from_date: datetime
    to_date: datetime
    # With None, a run that is reprocessed keeps its own.
    conf: dict[str, Any] | None = None
    reprocess: Reprocess = "none"
    max_active_runs: int = 10
    backwards: bool = False
    # For the runs that are reprocessed. With None, their DAG decides.
    latest: bool | None = None
    reach: Reach = UNLIMITED


@dataclass
class DateGroups:
    """A backfill's dates: those that get a new run, those whose run is run again, and those that are left alone."""

    new: list[PlannedRun] = field(default_factory=list)
    again: dict[datetime, RunRow] = field(default_factory=dict)
    # Each with the state of the run that is left alone.
    left: dict[datetime, RunState] = field(default_factory=dict)


def preview(database: Database, request: BackfillRequest) -> tuple[list[BackfillDate], LeftAlone]:
    """List the dates that would run, in the order in which they would, and count those that would be left alone."""
    planned = _plan(database, request)
    with database.read() as conn:
        groups = _group_dates(
            conn, request, code_for(conn, request.dag_id, RunType.BACKFILL_JOB, request.reach).spec, planned
        )
    dates = [
        BackfillDate(logical_date=start, data_interval_end=end, is_rerun=start in groups.again)
        for start, end in (run.interval for run in planned)
        if start not in groups.left
    ]
    if request.backwards:
        dates.reverse()
    return dates, LeftAlone.of((state, 1) for state in groups.left.values())


def create(database: Database, request: BackfillRequest, user: str, cipher: Cipher | None = None) -> int:
    """Create a backfill with all its runs, and return its id."""
    planned, dag_id, now = _plan(database, request), request.dag_id, datetime.now(UTC)
    with database.write() as conn:
        backfills.lock_dag(conn, dag_id)
        spec, version_id, snapshot_id, team = code_for(conn, dag_id, RunType.BACKFILL_JOB, request.reach)
        if other := backfills.unfinished_of(conn, dag_id):
            raise ConflictError(f"Backfill {other} of the DAG {dag_id!r} has not finished. Wait for it, or cancel it.")
        groups = _group_dates(conn, request, spec, planned, lock=True)
        pattern = RunRow(
            dag_id=dag_id,
            run_id="",
            run_type=RunType.BACKFILL_JOB,
            version_id=version_id,
            snapshot_id=snapshot_id,
            conf=confs.to_stored(conn, cipher, spec.header.params, request.conf or {}),
            run_after=now,
            queued_at=now,
            triggered_by=f"backfill:{user}",
            team=team,
        )
        audit.note(dag_run_conf=confs.shown(pattern.conf))
        pattern.backfill_id = backfill_id = backfills.add(conn, _columns(request, pattern))
        made = insert_planned(conn, pattern, groups.new, spec)
        runs = {row.logical_date or now: row.id for row in (*made, *groups.again.values())}
        # The scheduler hears of a long backfill a part at a time, and the first part must hold the first runs.
        outbox.send(conn, outbox.Subject.RUN, (runs[date] for date in sorted(runs, reverse=request.backwards)))
        _rerun(conn, request, groups.again, pattern)
        overtaken = {run.interval[0]: RunState.QUEUED for run in groups.new if run.interval[0] not in runs}
        backfills.add_dates(conn, backfill_id, runs, groups.left | overtaken)
    return backfill_id


def _columns(request: BackfillRequest, pattern: RunRow) -> dict[str, Any]:
    return {
        "dag_id": request.dag_id,
        "from_date": request.from_date,
        "to_date": request.to_date,
        "conf": pattern.conf,
        "reprocess_behavior": request.reprocess,
        "max_active_runs": request.max_active_runs,
        "run_backwards": request.backwards,
        "is_paused": False,
        "created_at": pattern.queued_at,
    }


def _plan(database: Database, request: BackfillRequest) -> list[PlannedRun]:
    dag_id, start, end = request.dag_id, in_utc(request.from_date), in_utc(request.to_date)
    with database.read() as conn:
        spec = code_for(conn, dag_id, RunType.BACKFILL_JOB, request.reach).spec
    header, dates = spec.header, f"from {start.isoformat()} to {end.isoformat()}"
    if start > end:
        raise InvalidError(f"A backfill cannot go {dates}. Give the earlier date first, also to run it backwards.")
    if not header.schedule.timetable.is_periodic:
        raise InvalidError(f"The DAG {dag_id!r} has no recurring schedule, so it has no dates to backfill. Trigger it.")
    if request.backwards and (waiting := _depending_on_past(spec)):
        raise InvalidError(f"The task {waiting!r} has depends_on_past, so its DAG cannot be backfilled backwards")
    check_conf(header.params, request.conf or {})
    refuse_masks("conf", request.conf)
    most = min(MOST_RUNS, MOST_INSTANCES // max(len(spec.tasks), 1))
    most = min(most, MOST_CONF_BYTES // len(msgspec.json.encode(request.conf)))
    is_far_too_long = _rough_count(database, header, start, min(end, datetime.now(UTC))) > 1.5 * most
    if is_far_too_long or len(planned := plan(database, header, BackfillRuns(start, end, most + 1))) > most:
        raise InvalidError(
            f"The DAG {dag_id!r} has more than {most:,} runs {dates}. A backfill can have {MOST_RUNS:,} runs, "
            f"{MOST_INSTANCES:,} tasks and {MOST_CONF_BYTES // 2**20} MiB of conf in all, so split the range."
        )
    if not planned:
        raise InvalidError(f"The DAG {dag_id!r}, on its schedule {header.schedule.summary}, has no run due {dates}")
    return list({run.interval[0]: run for run in planned}.values())


def _rough_count(database: Database, header: DagHeader, start: datetime, end: datetime) -> float:
    """Estimate the number of runs in a range from the gaps at some moments, since counting them would take seconds."""
    if header.schedule.timetable.is_custom or start >= end:
        return 0
    counts = []
    for probe in range(PROBES):
        moment = start + (end - start) * (probe * GOLDEN_RATIO % 1)
        if len(near := plan(database, header, BackfillRuns(moment, end, 2))) == 2:
            counts.append((end - start) / max(near[1].run_after - near[0].run_after, near[0].run_after - moment))
    # Without the densest, which may have hit a short burst in a sparse schedule.
    return sum(sorted(counts)[: -PROBES // 20]) / PROBES


def _group_dates(
    conn: Connection, request: BackfillRequest, spec: DagSpec, planned: Sequence[PlannedRun], *, lock: bool = False
) -> DateGroups:
    dates, wanted = {run.interval[0] for run in planned}, REPROCESSED[request.reprocess]
    rows = [r for r in dag_runs.rows_between(conn, request.dag_id, min(dates), max(dates)) if r.logical_date in dates]
    if lock:
        rows += live.run_rows(conn, [row.id for row in rows if row.state in wanted], lock=True)
    existing, groups = {row.logical_date: row for row in rows}, DateGroups()
    for run in planned:
        if (row := existing.get(date := run.interval[0])) is None:
            groups.new.append(run)
        elif row.state in wanted:
            request.reach.require(row.team, run_phrase(row.dag_id, row.run_id))
            groups.again[date] = row
        else:
            groups.left[date] = RunState.RUNNING if row.state in LIVE else row.state
    failed = [date for date, state in groups.left.items() if state is RunState.FAILED]
    if failed and groups.new and failed[0] < groups.new[-1].interval[0] and (task := _depending_on_past(spec)):
        raise InvalidError(
            f"The run at {failed[0].isoformat()} has failed, and later dates would wait for it, since the task "
            f"{task!r} has depends_on_past. Set the reprocess behavior to failed or completed."
        )
    return groups


def _rerun(conn: Connection, request: BackfillRequest, rows: Mapping[datetime, RunRow], pattern: RunRow) -> None:
    if not rows:
        return
    backfills.save_outcomes(conn, ids := [row.id for row in rows.values()])
    if request.conf is not None:
        backfills.set_conf(conn, ids, pattern.conf)
    scope = Scope(request.dag_id, None, min(rows), max(rows), only_runs=set(ids))
    edit = Edit(conn, Chooser(conn, for_clear=True, latest=request.latest), scope, dry_run=False)
    for run, _ in edit.open(None):
        edit.clear(run, [instance for instance in run.instances() if instance.state is not TaskState.REMOVED])
        row = run.row
        row.backfill_id, row.run_type, row.triggered_by = pattern.backfill_id, pattern.run_type, pattern.triggered_by
        edit.changed.clear()  # Nobody reads it, and there may be millions.


def _depending_on_past(spec: DagSpec) -> str | None:
    return next((task.task_id for task in spec.tasks if task.depends_on_past), None)
