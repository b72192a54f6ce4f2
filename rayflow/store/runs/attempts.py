"""Attempts in full, and what they have used."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Table, select

from rayflow.model.rows import GpuUsageRow
from rayflow.store.db import dialects
from rayflow.store.db.paging import Record
from rayflow.store.db.schema import attempt, dag_run, gpu_usage


def attempts_in_full(conn: Connection, run: int, task_id: str, map_index: int) -> Sequence[Record]:
    columns = (column for column in attempt.c if column.name not in ("log", "rendered"))
    query = select(*columns).where(attempt.c.run == run, attempt.c.task_id == task_id, attempt.c.map_index == map_index)
    return conn.execute(query.where(attempt.c.callback.is_(None)).order_by(attempt.c.id)).all()


def gpu_attempts(conn: Connection, since: datetime, until: datetime) -> Iterable[Record]:
    """Those that held GPUs at some time in between."""
    return conn.execute(_gpu_attempts().where(*_overlap(attempt, since, until)))


def gpu_attempts_of(conn: Connection, run_ids: Sequence[int]) -> Sequence[Record]:
    ended = _gpu_attempts().where(attempt.c.start_date.is_not(None), attempt.c.end_date.is_not(None))
    return [row for some in dialects.chunks(run_ids) for row in conn.execute(ended.where(attempt.c.run.in_(some)))]


def kept_gpu_usage(conn: Connection, since: datetime, until: datetime) -> list[GpuUsageRow]:
    return [GpuUsageRow(*row) for row in conn.execute(select(gpu_usage).where(*_overlap(gpu_usage, since, until)))]


def keep_gpu_usage(conn: Connection, rows: Sequence[GpuUsageRow]) -> None:
    dialects.upsert(conn, (gpu_usage, rows))


def _gpu_attempts() -> Select[Any]:
    own = attempt.c["id", "version_id", "task_id", "gpus", "start_date", "end_date", "gpu_utilization"]
    query = select(dag_run.c.dag_id, *own).join(dag_run, dag_run.c.id == attempt.c.run)
    return query.where(attempt.c.gpus.is_not(None))


def _overlap(table: Table, since: datetime, until: datetime) -> tuple[ColumnElement[bool], ...]:
    return table.c.start_date < until, table.c.end_date.is_(None) | (table.c.end_date > since)
