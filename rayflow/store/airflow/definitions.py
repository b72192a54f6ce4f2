"""An Airflow's DAGs and where they stand in their schedules, and its Variables, Connections and pools."""

import zlib
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, Text, cast, func, select, type_coerce

from rayflow.model.protocol.planning import Span
from rayflow.model.states import RunType
from rayflow.store.airflow.source import Source
from rayflow.store.db import dialects
from rayflow.store.db.dialects import Moment
from rayflow.store.db.paging import Record

ENDED = ("success", "failed")
JOB_TYPES = ("SchedulerJob", "LocalTaskJob")


class AirflowDag(NamedTuple):
    dag_id: str
    is_paused: bool = True
    # Airflow still finds it in a file.
    is_active: bool = False
    # Its file's path in its folder, which in Airflow 2 is known only from the serialized DAG, and on its machine.
    file: str = "unknown.py"
    fileloc: str | None = None
    next_interval: Span | None = None
    next_run_after: datetime | None = None


class Serialized(NamedTuple):
    text: str | bytes
    source_code: str | None
    stored_at: datetime


def _moment(column: ColumnElement[Any]) -> ColumnElement[datetime]:
    return type_coerce(column, Moment)


def dags(source: Source) -> dict[str, AirflowDag]:
    """Return every DAG by id, but for those that are gone from their files and have no runs."""
    dag, run = source.tables.dag.c, source.tables.run.c
    found = {dag_id: AirflowDag(dag_id) for dag_id in source.conn.scalars(select(run.dag_id).distinct())}
    start = func.coalesce(dag.next_dagrun_data_interval_start, dag.next_dagrun)
    end = func.coalesce(dag.next_dagrun_data_interval_end, dag.next_dagrun)
    query = select(
        *dag["dag_id", "is_paused", "is_draining", "is_active", "is_stale", "fileloc", "relative_fileloc"],
        _moment(start).label("start"),
        _moment(end).label("end"),
        _moment(dag.next_dagrun_create_after).label("run_after"),
    )
    for row in source.all(query):
        dag_of_row = AirflowDag(
            dag_id=row.dag_id,
            is_paused=bool(row.is_paused or row.is_draining),
            is_active=bool(row.is_active) if source.release == 2 else not row.is_stale,
            file=row.relative_fileloc or PurePosixPath(row.fileloc or "unknown.py").name,
            fileloc=row.fileloc,
            next_interval=(row.start, row.end) if row.start and row.end else None,
            next_run_after=row.run_after,
        )
        if dag_of_row.is_active or row.dag_id in found:
            found[row.dag_id] = dag_of_row
    return dict(sorted(found.items()))


def serialized(source: Source, dag: AirflowDag, version: str | None) -> Serialized | None:
    """Return a version of a DAG or, for None, the latest. Raise `zlib.error` if it is damaged."""
    stored, code = source.tables.serialized_dag.c, source.tables.dag_code.c
    stored_at = _moment(stored.stored_at).label("stored_at")
    query = select(source.raw(stored.data).label("data"), stored.data_compressed, stored.dag_version_id, stored_at)
    query = query.where(stored.dag_id == dag.dag_id)
    if version:
        query = query.where(cast(stored.dag_version_id, Text) == version)
    if not (row := source.conn.execute(query.order_by(stored_at.desc()).limit(1)).first()):
        return None
    is_own = code.fileloc == dag.fileloc if source.release == 2 else code.dag_version_id == row.dag_version_id
    source_code = source.conn.scalar(select(code.source_code).where(is_own).limit(1))
    text = zlib.decompress(row.data_compressed) if row.data_compressed else row.data or ""
    return Serialized(text, source_code, row.stored_at)


def _spans(source: Source, run_type: RunType) -> Select[datetime, datetime]:
    run = source.tables.run.c
    start, end = (func.coalesce(one, run.logical_date) for one in run["data_interval_start", "data_interval_end"])
    return select(_moment(start), _moment(end)).where(run.run_type == run_type.value, run.logical_date.is_not(None))


def last_scheduled(source: Source) -> dict[str, Span]:
    """Return the interval of each DAG's latest scheduled run, whether or not that has ended."""
    run, spans = source.tables.run.c, _spans(source, RunType.SCHEDULED)
    latest = (
        spans.with_only_columns(run.dag_id, func.max(run.logical_date).label("date")).group_by(run.dag_id).subquery()
    )
    query = spans.add_columns(run.dag_id).where(run.dag_id == latest.c.dag_id, run.logical_date == latest.c.date)
    return {dag_id: (start, end) for start, end, dag_id in source.all(query)}


def scheduled_before(source: Source, dag_id: str, date: datetime) -> Span | None:
    run = source.tables.run.c
    query = _spans(source, RunType.SCHEDULED).where(run.dag_id == dag_id, _moment(run.logical_date) < date)
    row = source.conn.execute(query.order_by(run.logical_date.desc()).limit(1)).first()
    return (row[0], row[1]) if row else None


def backfilled(source: Source) -> Iterator[tuple[str, Span]]:
    """Yield the DAG id and the interval of each run that a backfill has finished, in order."""
    run = source.tables.run.c
    query = _spans(source, RunType.BACKFILL_JOB).add_columns(run.dag_id).where(run.state.in_(ENDED))
    rows = chain.from_iterable(source.batches(query.order_by(run.logical_date)))
    return ((dag_id, (start, end)) for start, end, dag_id in rows)


def has_run_at(source: Source, dag_id: str, date: datetime) -> bool:
    run = source.tables.run.c
    return bool(source.all(select(run.id).where(run.dag_id == dag_id, _moment(run.logical_date) == date)))


def last_heartbeat(source: Source) -> tuple[datetime, float] | None:
    """Return the latest heartbeat of a scheduler that has not said that it ended, and its age in seconds.

    Those of tasks count too, since a scheduler with the SequentialExecutor has none while a task runs.
    """
    job = source.tables.job.c
    query = select(_moment(func.max(job.latest_heartbeat))).where(job.state == "running")
    of_scheduler, of_task = (source.conn.scalar(query.where(job.job_type == kind)) for kind in JOB_TYPES)
    if of_scheduler is None:
        return None
    beat = max(of_scheduler, of_task or of_scheduler)
    is_remote = dialects.is_postgres(source.conn)
    now = dialects.postgres_clock(source.conn) if is_remote else datetime.now(UTC).timestamp()
    return beat, now - beat.timestamp()


def variables(source: Source) -> Sequence[Record]:
    return source.all(select(source.tables.variable).order_by("key"))


def connections(source: Source) -> Sequence[Record]:
    return source.all(select(source.tables.connection).order_by("conn_id"))


def pools(source: Source) -> Sequence[Record]:
    return source.all(select(source.tables.pool).order_by("pool"))
