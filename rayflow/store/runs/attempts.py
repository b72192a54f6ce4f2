"""Reading attempts, and keeping their GPU use after their runs are deleted."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Table, bindparam, case, func, select

from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.rows import GpuUsageRow
from rayflow.model.states import TaskState
from rayflow.store.db import dialects
from rayflow.store.db.paging import Record
from rayflow.store.db.schema import attempt, dag_run, gpu_usage

# A task's requests begin with these.
_DAG_OF = select(dag_run.c.dag_id).where(dag_run.c.id == attempt.c.run, attempt.c.id == bindparam("id"))
_UNFINISHED = select(*attempt.c["run", "task_id", "map_index"]).where(
    attempt.c.id == bindparam("id"), attempt.c.end_date.is_(None)
)
_UNFINISHED_WITH_TEAM = _UNFINISHED.add_columns(dag_run.c.team).where(dag_run.c.id == attempt.c.run)


def attempts_in_full(conn: Connection, run: int, task_id: str, map_index: int) -> Sequence[Record]:
    columns = (column for column in attempt.c if column.name not in ("log", "rendered"))
    query = select(*columns).where(attempt.c.run == run, attempt.c.task_id == task_id, attempt.c.map_index == map_index)
    return conn.execute(query.where(attempt.c.callback.is_(None)).order_by(attempt.c.id)).all()


def gpu_attempts(conn: Connection, since: datetime, until: datetime) -> Iterable[Record]:
    """Return the attempts that held GPUs at some time between two dates."""
    return conn.execute(_gpu_attempts().where(*_overlap(attempt, since, until)))


def gpu_attempts_of(conn: Connection, run_ids: Sequence[int]) -> Sequence[Record]:
    ended = _gpu_attempts().where(attempt.c.start_date.is_not(None), attempt.c.end_date.is_not(None))
    return [row for some in dialects.chunks(run_ids) for row in conn.execute(ended.where(attempt.c.run.in_(some)))]


def kept_gpu_usage(conn: Connection, since: datetime, until: datetime) -> list[GpuUsageRow]:
    return [GpuUsageRow(*row) for row in conn.execute(select(gpu_usage).where(*_overlap(gpu_usage, since, until)))]


def keep_gpu_usage(conn: Connection, rows: Sequence[GpuUsageRow]) -> None:
    dialects.upsert(conn, (gpu_usage, rows))


def _gpu_attempts() -> Select[Any]:
    own = attempt.c["id", "run", "version_id", "task_id", "gpus", "start_date", "end_date", "gpu_utilization"]
    query = select(*dag_run.c["dag_id", "team", "triggered_by"], *own).join(dag_run, dag_run.c.id == attempt.c.run)
    return query.where(attempt.c.gpus.is_not(None))


def _overlap(table: Table, since: datetime, until: datetime) -> tuple[ColumnElement[bool], ...]:
    return table.c.start_date < until, table.c.end_date.is_(None) | (table.c.end_date > since)


def short_log(conn: Connection, attempt_id: int) -> str | None:
    log: str | None = conn.scalar(select(attempt.c.log).where(attempt.c.id == attempt_id))
    return log


def unfinished_attempt(conn: Connection, attempt_id: int) -> Record | None:
    return conn.execute(_UNFINISHED, {"id": attempt_id}).first()


def unfinished_with_team(conn: Connection, attempt_id: int) -> Record | None:
    return conn.execute(_UNFINISHED_WITH_TEAM, {"id": attempt_id}).first()


def dag_of_attempt(conn: Connection, attempt_id: int) -> str | None:
    dag_id: str | None = conn.scalar(_DAG_OF, {"id": attempt_id})
    return dag_id


def attempts_with_output(conn: Connection, run: int, after: int) -> Sequence[Record]:
    """Return a run's attempts after an id that have a log or an error, or may yet get one. Oldest first.

    Callbacks that wait for a worker come before them, since their ids are only placeholders.
    """
    has_output = attempt.c.log.is_distinct_from("") | attempt.c.error.is_not(None)
    is_new = (attempt.c.id > after) | attempt.c.end_date.is_(None)
    query = select(attempt).where(attempt.c.run == run, is_new, has_output)
    return conn.execute(query.order_by(attempt.c.id)).all()


def attempt_spans(conn: Connection, run_row: int) -> Sequence[Record]:
    """Return when a run's attempts were queued, started and ended, oldest first.

    A gang has one span for all its ranks, and a mapped task one for all its attempts.
    """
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


def gpus_held(conn: Connection) -> float:
    return conn.scalar(select(func.sum(attempt.c.gpus)).where(attempt.c.end_date.is_(None))) or 0


def count_reschedules(conn: Connection, attempt_id: int) -> int:
    """Count the reschedules of the try that an attempt belongs to."""
    own = attempt.alias()
    same_try = [attempt.c[name] == own.c[name] for name in ("run", "task_id", "map_index", "try_number")]
    query = select(func.count()).where(own.c.id == attempt_id, *same_try)
    return conn.execute(query.where(attempt.c.state == TaskState.UP_FOR_RESCHEDULE)).scalar_one()
