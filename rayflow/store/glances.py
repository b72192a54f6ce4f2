"""Narrow reads for pages that show many runs or tasks at once."""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, case, func, select

from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.states import TaskState
from rayflow.store.db.paging import Record
from rayflow.store.db.schema import attempt, dag_run, task_instance

run, instance = dag_run.c, task_instance.c

_RECENT = (
    select(*run["id", "run_id", "run_type", "state", "version_id", "run_after", "start_date", "end_date"])
    .where(run.dag_id == bindparam("dag_id"))
    .order_by(run.run_after.desc(), run.id.desc())
    .limit(bindparam("limit"))
    .offset(bindparam("offset"))
)


def recent_runs(conn: Connection, dag_id: str, limit: int, offset: int = 0) -> Sequence[Record]:
    """Newest first."""
    return conn.execute(_RECENT, {"dag_id": dag_id, "limit": limit, "offset": offset}).all()


def first_failure(conn: Connection, run_row: int) -> Record | None:
    """Its task id and map index."""
    query = select(instance.task_id, instance.map_index).where(
        instance.run == run_row, instance.state == TaskState.FAILED
    )
    return conn.execute(query.order_by(instance.end_date.nulls_last()).limit(1)).first()


def last_reason(conn: Connection, run_row: int) -> str | None:
    """Of the instance that ended last, among those that have one."""
    query = select(instance.reason).where(instance.run == run_row, instance.reason.is_not(None))
    reason: str | None = conn.scalar(query.order_by(instance.end_date.desc().nulls_last()).limit(1))
    return reason


def attempt_spans(conn: Connection, run_row: int) -> Sequence[Record]:
    """Oldest first. A gang has one for all its ranks, and a mapped task one for all its attempts."""
    own = attempt.c
    rows = (
        select(
            *own["task_id", "state", "queued_at", "start_date", "end_date"],
            case((own.map_index == UNMAPPED, own.id), else_=0).label("span"),
        )
        .where(own.run == run_row, own.callback.is_(None), func.coalesce(own.rank, 0) == 0)
        .subquery()
    )
    query = select(
        rows.c.task_id,
        *(func.min(column).label(column.name) for column in rows.c["state", "queued_at", "start_date"]),
        func.max(rows.c.end_date).label("end_date"),
        (func.count() > func.count(rows.c.end_date)).label("is_open"),
    )
    return conn.execute(query.group_by(rows.c.task_id, rows.c.span).order_by(rows.c.span)).all()
