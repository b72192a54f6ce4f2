"""Reading, pausing and cancelling backfills."""

from collections import Counter
from datetime import UTC, datetime

from rayflow.core.runs.advance import is_stalled
from rayflow.core.runs.graph import Graph
from rayflow.core.runs.run import Run
from rayflow.model.access import UNLIMITED, Reach
from rayflow.model.api.rest_backfills import Backfill, BackfillProgress, LeftAlone
from rayflow.model.api.selection import Selection
from rayflow.model.errors import ConflictError
from rayflow.model.states import LIVE, RunState
from rayflow.operations.lookups import find_dag, missing
from rayflow.operations.secrets import confs
from rayflow.operations.specs import SpecReader
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.definitions import versions
from rayflow.store.runs import backfills, depends_on_past, live


def show(conn: Connection, backfill_id: int, reach: Reach = UNLIMITED) -> Backfill:
    return _describe(conn, backfills.get(conn, backfill_id) or missing("backfill", backfill_id), reach)


def list_backfills(
    conn: Connection, selection: Selection, dag_id: str | None, reach: Reach
) -> tuple[list[Backfill], int]:
    """List backfills. `dag_id` is the DAG that the selection names, if any, which is looked for if it has none."""
    rows, total = backfills.page(conn, selection)
    if dag_id and not total:
        find_dag(conn, dag_id)
    return [_describe(conn, row, reach) for row in rows], total


def _describe(conn: Connection, row: Record, reach: Reach) -> Backfill:
    groups = backfills.tally(conn, row.id)
    counts: Counter[str] = Counter()
    for group in groups:
        if group.state:
            counts["cleared" if group.state in LIVE and group.backfill_id != row.id else group.state] += group.dates
    is_over = not (counts[RunState.QUEUED] or counts[RunState.RUNNING])
    endings = [group.ended_at for group in groups if group.ended_at]
    changed_at = max([row.cancelled_at or row.created_at, *endings])
    return Backfill(
        id=row.id,
        dag_id=row.dag_id,
        dag_display_name=SpecReader(conn).dag_name(row.version_id),
        from_date=row.from_date,
        to_date=row.to_date,
        dag_run_conf=confs.shown(row.conf) if reach.sees(row.team) else {},
        reprocess_behavior=row.reprocess_behavior,
        max_active_runs=row.max_active_runs,
        run_backwards=row.run_backwards,
        is_paused=row.is_paused,
        created_at=row.created_at,
        updated_at=changed_at,
        completed_at=changed_at if is_over else None,
        cancelled_at=row.cancelled_at,
        progress=BackfillProgress(**counts),
        left_alone=LeftAlone.of((RunState(g.left_because), g.dates) for g in groups if g.left_because),
        blocked_by=None if is_over else _blockage(conn, row),
    )


def set_paused(conn: Connection, backfill_id: int, is_paused: bool) -> None:
    """Pause or unpause a backfill. Runs that have started go on."""
    _unfinished(conn, backfill_id)
    backfills.change(conn, backfill_id, is_paused=is_paused)


def cancel(conn: Connection, backfill_id: int, user: str) -> None:
    """Cancel a backfill. Runs that have started go on, and the others fail."""
    row, now = _unfinished(conn, backfill_id), datetime.now(UTC)
    backfills.change(conn, backfill_id, is_paused=True, cancelled_at=row.cancelled_at or now)
    backfills.fail_queued_runs(conn, row, f"{user} cancelled backfill {backfill_id} before this run started.", now)


def _unfinished(conn: Connection, backfill_id: int) -> Record:
    row = backfills.get(conn, backfill_id) or missing("backfill", backfill_id)
    if backfills.earliest_unfinished(conn, row) is None:
        raise ConflictError(f"Backfill {backfill_id} has already finished")
    return row


def _blockage(conn: Connection, row: Record) -> str | None:
    """Say why a backfill can get no further without a person, if its earliest run waits for a run that has ended."""
    if not any(task.depends_on_past for task in versions.get_spec(conn, row.version_id).tasks):
        return None
    for first in live.run_rows(conn, [backfills.earliest_unfinished(conn, row) or 0]):
        graph = Graph(versions.get_spec(conn, first.version_id))
        run = Run(first, graph, live.instance_rows(conn, [first.id])[first.id])
        if first.state is not RunState.RUNNING or not is_stalled(run):
            return None
        for task_id in (name for name, task in run.task_runs.items() if task.waiting and task.spec.depends_on_past):
            blocker = depends_on_past.blocker(conn, first, graph, task_id)
            if blocker and all(previous.end_date for previous in live.run_rows(conn, [blocker.run])):
                return (
                    f"{task_id!r} in {first.run_id} has depends_on_past, and {blocker.task_id!r} is {blocker.state} "
                    f"in {blocker.run_id}. Clear or mark that task, or cancel the backfill."
                )
    return None
