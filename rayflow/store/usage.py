"""Attempts in full, and what they have used."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from sqlalchemy import Connection, insert, select

from rayflow.store.paging import Record
from rayflow.store.schema import attempt, dag_run, gpu_usage

_GPU_ATTEMPTS = (
    select(
        attempt.c.id, dag_run.c.dag_id, *attempt.c["owner", "pool", "gpus", "start_date", "end_date", "gpu_utilization"]
    )
    .join(dag_run, dag_run.c.id == attempt.c.run)
    .where(attempt.c.gpus.is_not(None))
)


def attempts_in_full(conn: Connection, run: int, task_id: str, map_index: int) -> Sequence[Record]:
    columns = (column for column in attempt.c if column.name not in ("log", "rendered"))
    query = select(*columns).where(attempt.c.run == run, attempt.c.task_id == task_id, attempt.c.map_index == map_index)
    return conn.execute(query.where(attempt.c.callback.is_(None)).order_by(attempt.c.id)).all()


def gpu_attempts(conn: Connection, since: datetime, until: datetime) -> Iterator[Record]:
    """Those that held GPUs at some time in between, whether or not their runs still exist."""
    for query, own in ((_GPU_ATTEMPTS, attempt.c), (select(gpu_usage), gpu_usage.c)):
        yield from conn.execute(query.where(own.start_date < until, own.end_date.is_(None) | (own.end_date > since)))


def keep_gpu_usage(conn: Connection, run_ids: Sequence[int]) -> None:
    """For runs that are about to be deleted."""
    ended = (attempt.c.run.in_(run_ids), attempt.c.start_date.is_not(None), attempt.c.end_date.is_not(None))
    conn.execute(insert(gpu_usage).from_select(gpu_usage.c.keys(), _GPU_ATTEMPTS.where(*ended)))
