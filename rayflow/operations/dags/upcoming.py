"""The runs that a DAG has ahead of it, and those that unpausing it would set off."""

from datetime import UTC, datetime

from rayflow.model.api.rest_backfills import ComingRun, UnpausePreview
from rayflow.model.api.selection import Condition, Selection
from rayflow.model.protocol.planning import NextRuns, PlannedRun
from rayflow.model.states import LIVE
from rayflow.operations.lookups import missing_dag
from rayflow.operations.planning import plan
from rayflow.settings import Settings
from rayflow.store import imports
from rayflow.store.assets import asset_queue
from rayflow.store.db.database import Database
from rayflow.store.definitions import schedules
from rayflow.store.runs import backfills, dag_runs

MOST_COUNTED = 10_000
# A custom timetable may be slow, and each answer has the time limit of a parse.
MOST_COUNTED_CUSTOM = 1000
MOST_LISTED = 10


def next_runs(database: Database, dag_id: str, count: int) -> list[ComingRun]:
    """List a DAG's next scheduled runs, overdue ones too, whether or not it is paused."""
    entry = _entry(database, dag_id)
    return list(map(_reply, plan(database, entry.header, NextRuns(entry.last, count))))


def on_unpause(database: Database, settings: Settings, dag_id: str) -> UnpausePreview:
    entry, now = _entry(database, dag_id), datetime.now(UTC)
    schedule = entry.header.schedule
    most = MOST_COUNTED_CUSTOM if schedule.timetable.is_custom else MOST_COUNTED
    is_timed = settings.scheduler.use_job_schedule and not entry.is_stale
    planned = plan(database, entry.header, NextRuns(entry.last, most + 1, now)) if is_timed else []
    # The run of @continuous is due at the moment at which it is planned.
    now = datetime.now(UTC)
    due = [run for run in planned if run.run_after <= now]
    with database.read() as conn:
        # A run that someone has already made for a date stands for it.
        taken = dag_runs.dates_from(conn, dag_id, due[0].interval[0]) if due else set()
        unfinished = [
            Condition("dag_id", "is", dag_id),
            Condition("state", "in", LIVE),
            Condition("backfill", "is", None),
        ]
        waiting = dag_runs.list_runs(conn, Selection(unfinished, limit=1)).total
        has_events = schedule.assets and asset_queue.has_enough_queued(conn, dag_id, schedule.assets)
        backfill_id = backfills.unfinished_of(conn, dag_id)
        imported = imports.dags.get(conn, dag_id)
    new = [run for run in due[:most] if run.interval[0] not in taken]
    return UnpausePreview(
        is_paused=entry.is_paused,
        is_stale=entry.is_stale,
        catchup=schedule.catchup,
        max_active_runs=entry.header.max_active_runs,
        due_count=len(new),
        is_count_cut=len(due) > most,
        first_due=list(map(_reply, new[:MOST_LISTED])),
        last_due=_reply(new[-1]) if new and len(due) <= most else None,
        next_run=next((_reply(run) for run in planned if run.run_after > now), None),
        starts_asset_run=bool(has_events) and not entry.is_stale,
        unfinished_runs=waiting,
        backfill_id=backfill_id,
        warning=imported.warning if imported else None,
    )


def _entry(database: Database, dag_id: str) -> schedules.Entry:
    with database.read() as conn:
        return schedules.entries(conn, [dag_id]).get(dag_id) or missing_dag(conn, dag_id)


def _reply(run: PlannedRun) -> ComingRun:
    start, end = run.interval
    return ComingRun(logical_date=start, data_interval_start=start, data_interval_end=end, run_after=run.run_after)
