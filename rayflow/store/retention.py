"""Deleting history, and finding what the rest of it still refers to."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime

from sqlalchemy import ColumnElement, Connection, delete, func, select, union

from rayflow.model.states import RunState, RunType
from rayflow.store.coordination import outbox
from rayflow.store.db import dialects, schema
from rayflow.store.db.schema import attempt, dag, dag_run, dag_version

run = dag_run.c
_UNFINISHED = select(attempt.c.run).where(attempt.c.end_date.is_(None))
_VERSIONS_RUN = select(attempt.c.version_id).where(attempt.c.version_id.is_not(None))
_IS_BUSY = run.id.in_(_UNFINISHED)


def _runs_of(dag_id: str, run_id: str | None) -> list[ColumnElement[bool]]:
    conditions = [run.dag_id == dag_id]
    if run_id:
        conditions.append(run.run_id == run_id)
    return conditions


def lock_runs(conn: Connection, dag_id: str, run_id: str | None) -> Sequence[int]:
    query = select(run.id).where(*_runs_of(dag_id, run_id))
    return conn.scalars(query.order_by(run.id).with_for_update()).all()


def running_run(conn: Connection, dag_id: str, run_id: str | None) -> str | None:
    """Return the id of a run that is running or has a task out.

    Callbacks do not count. They are stopped when their run is gone.
    """
    query = select(run.run_id).where(*_runs_of(dag_id, run_id))
    has_tasks_out = run.id.in_(_UNFINISHED.where(attempt.c.callback.is_(None)))
    found: str | None = conn.scalar(query.where((run.state == RunState.RUNNING) | has_tasks_out).limit(1))
    return found


def old_runs(conn: Connection, before: datetime, dag_ids: Collection[str], only: Sequence[int] = ()) -> Sequence[int]:
    """Return the runs that ended before a date and may be deleted. With `only`, look at those and lock them.

    Each DAG's last scheduled run stays, since the next may depend on it.
    """
    other = dag_run.alias().c
    later = select(other.id).where(other.dag_id == run.dag_id, other.run_type == run.run_type)
    is_last = (run.run_type == RunType.SCHEDULED) & ~later.where(other.logical_date > run.logical_date).exists()
    # An unfinished backfill counts its progress by its runs.
    is_needed = select(other.id).where(other.backfill_id == run.backfill_id, other.end_date.is_(None)).exists()
    query = select(run.id).where(run.end_date < before, run.deadline_at.is_(None), ~_IS_BUSY, ~is_last, ~is_needed)
    if dag_ids:
        query = query.where(run.dag_id.in_(dag_ids))
    return conn.scalars((query.where(run.id.in_(only)).with_for_update() if only else query).order_by(run.id)).all()


def delete_runs(conn: Connection, ids: Sequence[int]) -> None:
    """Delete runs, with their rows in the tables that have no foreign key to them. The other tables cascade."""
    for some in dialects.chunks(ids):
        attempts = select(attempt.c.id).where(attempt.c.run.in_(some))
        conn.execute(delete(schema.metric).where(schema.metric.c.attempt.in_(attempts)))
        for table in (attempt, schema.task_instance, schema.xcom, schema.trigger, schema.question, schema.backfill_run):
            conn.execute(delete(table).where(table.c.run.in_(some)))
        conn.execute(delete(dag_run).where(run.id.in_(some)))
    outbox.send(conn, outbox.Subject.RUN, ids)
    dialects.notify(conn, outbox.RUNS_CHANNEL)
    dialects.notify(conn, outbox.TRIGGERS_CHANNEL)


def delete_dag(conn: Connection, dag_id: str) -> None:
    conn.execute(delete(dag).where(dag.c.dag_id == dag_id))
    outbox.send(conn, outbox.Subject.DAG, [dag_id])


def delete_old_records(conn: Connection, before: datetime, now: datetime) -> dict[str, int]:
    """Delete old rows that belong to no run, and return their counts by table.

    An event stays while it is queued or a run has it, and a version while it is the latest or was run.
    """
    event, backfill, state = schema.asset_event.c, schema.backfill.c, schema.kept_state.c
    used_events = union(select(schema.asset_queue.c.event_id), select(schema.run_event.c.event_id))
    used_versions = union(select(dag.c.version_id), select(run.version_id), _VERSIONS_RUN)
    with_runs = select(schema.backfill_run.c.backfill_id).where(schema.backfill_run.c.run.is_not(None))
    conditions = {
        schema.event_log: schema.event_log.c.at < before,
        schema.asset_event: (event.at < before) & event.id.not_in(used_events),
        schema.backfill: (backfill.created_at < before) & backfill.id.not_in(with_runs),
        dag_version: (dag_version.c.created_at < before) & dag_version.c.id.not_in(used_versions),
        schema.kept_state: state.expires_at < now,
    }
    return {table.name: conn.execute(delete(table).where(test)).rowcount for table, test in conditions.items()}


def oldest_unfinished_attempt(conn: Connection) -> datetime | None:
    oldest: datetime | None = conn.scalar(select(func.min(attempt.c.queued_at)).where(attempt.c.end_date.is_(None)))
    return oldest


def existing(conn: Connection, table_name: str, ids: Collection[int]) -> set[int]:
    """Return those of the ids that a table has."""
    column = schema.metadata.tables[table_name].c.id
    return {id for some in dialects.chunks(list(ids)) for id in conn.scalars(select(column).where(column.in_(some)))}


def snapshots_in_use(conn: Connection) -> set[str]:
    tables = (schema.dag_file, dag_version, dag_run, attempt, schema.trigger, schema.upload)
    return set(conn.scalars(union(*(select(table.c.snapshot_id) for table in tables))))


def texts_with_references(conn: Connection) -> Iterator[str]:
    """Yield every stored text that may refer to a value in storage."""
    instance = schema.task_instance.c
    # In the order in which a reference moves from one to the next, so that it cannot slip between two queries.
    for column in (
        schema.trigger.c.fired,
        instance.resumption,
        schema.kept_state.c.value,
        instance.verdict,
        schema.xcom.c.data,
    ):
        yield from conn.scalars(select(column).where(column.contains("values/")))


def trigger_arguments(conn: Connection) -> Sequence[str]:
    """Return the arguments of all triggers, still encrypted."""
    return conn.scalars(select(schema.trigger.c.kwargs).where(schema.trigger.c.kwargs.is_not(None))).all()
