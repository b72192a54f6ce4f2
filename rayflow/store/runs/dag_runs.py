"""Reading runs."""

from collections.abc import Collection
from datetime import datetime

from sqlalchemy import Connection, bindparam, func, select

from rayflow.model.rows import RunRow
from rayflow.model.states import RunState
from rayflow.store.catalog import VERSION_COLUMNS
from rayflow.store.db.paging import Fields, Page, Record, Selection, fetch_page, seconds_between
from rayflow.store.db.schema import dag_run, dag_version

run = dag_run.c
# Where a run stands among its DAG's others. A manual run may have no logical date.
RUN_DATE = func.coalesce(run.logical_date, run.run_after)

_RUNS = select(dag_run, *VERSION_COLUMNS).join(dag_version, dag_version.c.id == run.version_id)
_ONE_RUN = _RUNS.where(run.dag_id == bindparam("dag_id"), run.run_id == bindparam("run_id"))
_FIELDS: Fields = {
    "id": run.id,
    "dag_id": run.dag_id,
    "run_id": run.run_id,
    "dag_run_id": run.run_id,
    "state": run.state,
    "backfill": run.backfill_id,
    "run_type": run.run_type,
    "logical_date": run.logical_date,
    "run_after": run.run_after,
    "queued_at": run.queued_at,
    "start_date": run.start_date,
    "end_date": run.end_date,
    "duration": seconds_between(run.start_date, run.end_date),
    "dag_version": dag_version.c.number,
    "bundle_version": run.snapshot_id,
    "triggering_user_name": func.replace(run.triggered_by, "rest_api:", ""),
}


def get_run(conn: Connection, dag_id: str, run_id: str) -> Record | None:
    return conn.execute(_ONE_RUN, {"dag_id": dag_id, "run_id": run_id}).first()


def env_of(conn: Connection, id: int) -> str | None:
    env: str | None = conn.scalar(select(run.env).where(run.id == id))
    return env


def run_at(conn: Connection, dag_id: str, logical_date: datetime) -> Record | None:
    return conn.execute(_RUNS.where(run.dag_id == dag_id, run.logical_date == logical_date)).first()


def made_by(conn: Connection, dag_id: str, triggered_by: str, run_id: str | None, run_after: datetime) -> Record | None:
    is_the_one = run.run_id == run_id if run_id else run.run_after == run_after
    return conn.execute(_RUNS.where(run.dag_id == dag_id, run.triggered_by == triggered_by, is_the_one)).first()


def list_runs(conn: Connection, selection: Selection) -> Page:
    return fetch_page(conn, _RUNS, selection, _FIELDS, [run.id])


def previous_run(conn: Connection, current: Record, state: RunState | None) -> Record | None:
    query = _RUNS.where(run.dag_id == current.dag_id, (current.logical_date or current.run_after) > RUN_DATE)
    query = query.where(run.state == state) if state else query
    return conn.execute(query.order_by(RUN_DATE.desc()).limit(1)).first()


def finished_among(conn: Connection, runs: Collection[int]) -> list[int]:
    return list(
        conn.scalars(select(run.id).where(run.id.in_(runs), run.state.in_([RunState.SUCCESS, RunState.FAILED])))
    )


def rows_between(conn: Connection, dag_id: str, start: datetime | None, end: datetime | None) -> list[RunRow]:
    query = select(dag_run).where(run.dag_id == dag_id)
    query = query.where(start <= RUN_DATE) if start else query
    query = query.where(end >= RUN_DATE) if end else query
    return [RunRow(**row._asdict()) for row in conn.execute(query)]


def dates_from(conn: Connection, dag_id: str, start: datetime) -> set[datetime]:
    return set(conn.scalars(select(run.logical_date).where(run.dag_id == dag_id, run.logical_date >= start)))


def running_beside(conn: Connection, row: RunRow) -> list[str]:
    """The ids of the running runs that count against the same limit."""
    same_line = (run.dag_id == row.dag_id, run.backfill_id.is_not_distinct_from(row.backfill_id))
    query = select(run.run_id).where(*same_line, run.end_date.is_(None), run.state == RunState.RUNNING)
    return list(conn.scalars(query.order_by(RUN_DATE)))
