"""Deleting history, and finding what the rest of it still refers to."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Table,
    bindparam,
    delete,
    exists,
    func,
    insert,
    or_,
    select,
    true,
    tuple_,
    union,
    update,
)

from rayflow.model.states import RunState, RunType
from rayflow.store.coordination import outbox
from rayflow.store.db import dialects, schema
from rayflow.store.db.paging import Record
from rayflow.store.db.schema import attempt, dag, dag_run, dag_version, deleted_run
from rayflow.store.runs.depends_on_past import BY_HAND

run, other = dag_run.c, dag_run.alias("other").c
_UNFINISHED = select(attempt.c.run).where(attempt.c.end_date.is_(None))


def _of_next_run(column: ColumnElement[Any], *conditions: ColumnElement[bool]) -> ColumnElement[Any]:
    """A column of the DAG's next run that meets some conditions. For EXISTS, Postgres would not use the index."""
    later = select(column).where(other.dag_id == run.dag_id, other.logical_date > run.logical_date, *conditions)
    return later.order_by(other.logical_date).limit(1).scalar_subquery()


def _precedes_unfinished_run(is_of_its_kind: ColumnElement[bool]) -> ColumnElement[bool]:
    """Whether an unfinished run comes after a run, and before the next one of its kind."""
    is_unfinished = other.end_date.is_(None)
    return _of_next_run(is_unfinished, is_unfinished | is_of_its_kind).is_(true())


def _is_last_scheduled(*of_its_kind: ColumnElement[bool]) -> ColumnElement[bool]:
    following = _of_next_run(other.id, other.run_type == RunType.SCHEDULED, *of_its_kind)
    return (run.run_type == RunType.SCHEDULED) & following.is_(None)


_IS_BUSY = _UNFINISHED.where(attempt.c.run == run.id).exists()
# It counts its progress by its runs.
_IS_IN_UNFINISHED_BACKFILL = run.backfill_id.is_not(None) & run.backfill_id.in_(
    select(other.backfill_id).where(other.end_date.is_(None), other.backfill_id.is_not(None))
)
# The tasks of a run that assets have started can read the runs that updated those.
_SOURCE = schema.asset_event.c["source_dag_id", "source_run_id"]
_HAS_STARTED_UNFINISHED_RUN = tuple_(run.dag_id, run.run_id).in_(
    select(*_SOURCE)
    .join_from(schema.asset_event, schema.run_event)
    .where(schema.run_event.c.run.in_(select(other.id).where(other.end_date.is_(None))))
    .where(*(column.is_not(None) for column in _SOURCE))
)
# What `depends_on_past` and `prev_data_interval_end_success` look at, in an unfinished run or the next scheduled one.
_IS_PREVIOUS = (
    _precedes_unfinished_run(true()),
    run.run_type.not_in(BY_HAND) & _precedes_unfinished_run(other.run_type.not_in(BY_HAND)),
    (run.state == RunState.SUCCESS) & _precedes_unfinished_run(other.state == RunState.SUCCESS),
    _is_last_scheduled(),
    (run.state == RunState.SUCCESS) & _is_last_scheduled(other.state == RunState.SUCCESS),
)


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


def ended_runs(
    conn: Connection, before: datetime, dag_ids: Collection[str], after: Record | None, most: int
) -> Sequence[Record]:
    """Return the `id` and `end_date` of some runs that ended before a date, the oldest first, from `after` on."""
    query = select(run.id, run.end_date).where(run.end_date < before)
    if dag_ids:
        query = query.where(run.dag_id.in_(dag_ids))
    if after:
        query = query.where(run.end_date >= after.end_date, (run.end_date > after.end_date) | (run.id > after.id))
    return conn.execute(query.order_by(run.end_date, run.id).limit(most)).all()


def deletable_runs(
    conn: Connection, ids: Sequence[int], before: datetime, now: datetime, *, lock: bool = False
) -> Sequence[int]:
    """Return those of the runs that ended before a date and that nothing needs. To lock, it skips those in use."""
    needs = (_IS_BUSY, _IS_IN_UNFINISHED_BACKFILL, _HAS_STARTED_UNFINISHED_RUN, *_IS_PREVIOUS, _awaits_catch_up(now))
    query = select(run.id).where(run.id.in_(ids), run.end_date < before, run.deadline_at.is_(None), ~or_(*needs))
    return conn.scalars(query.with_for_update(skip_locked=True) if lock else query).all()


def _awaits_catch_up(now: datetime) -> ColumnElement[bool]:
    """A run that someone made for a date that the schedule has yet to reach is why that date is not run again."""
    is_behind = (dag.c.next_run_after <= now) & (dag.c.next_interval_start <= run.logical_date)
    is_next = dag.c.next_interval_start == run.logical_date
    return exists().where(dag.c.dag_id == run.dag_id, is_behind | is_next)


def delete_runs(conn: Connection, ids: Sequence[int]) -> None:
    """Delete runs, but for their rows in the largest tables, which are left to `delete_remains`."""
    for some in dialects.chunks(ids):
        for table in (schema.trigger, schema.question, schema.backfill_run):
            conn.execute(delete(table).where(table.c.run.in_(some)))
        conn.execute(delete(dag_run).where(run.id.in_(some)))
        conn.execute(insert(deleted_run), [{"id": id} for id in some])
    outbox.send(conn, outbox.Subject.RUN, ids)
    dialects.notify(conn, outbox.RUNS_CHANNEL)
    dialects.notify(conn, outbox.TRIGGERS_CHANNEL)


def has_remains(conn: Connection) -> bool:
    return conn.scalar(select(deleted_run.c.id).limit(1)) is not None


def claim_remains(conn: Connection, most: int, among: Collection[int] | None = None) -> Sequence[int]:
    """Lock some deleted runs that have rows left. Of two who deleted the same rows, one would think that it is done."""
    query = select(deleted_run.c.id).order_by(deleted_run.c.id).limit(most)
    if among is not None:
        query = query.where(dialects.among(conn, deleted_run.c.id, among))
    return conn.scalars(query.with_for_update(skip_locked=True)).all()


def reused_runs(conn: Connection, ids: Sequence[int]) -> Sequence[int]:
    """Return the runs whose results these have reused."""
    hit = attempt.alias("hit").c
    query = select(attempt.c.run).where(hit.reused == attempt.c.id, dialects.among(conn, hit.run, ids))
    return conn.scalars(query.distinct()).all()


def delete_remains(conn: Connection, ids: Sequence[int], most: int) -> bool:
    """Delete up to about so many of the rows that deleted runs have left, and return whether none are left."""
    if not _hand_on_reuse(conn, ids, most):
        return False
    is_kept = _is_reused(ids)
    if attempts := conn.scalars(select(attempt.c.id).where(attempt.c.run.in_(ids), ~is_kept).limit(most)).all():
        metrics = dialects.among(conn, schema.metric.c.attempt, attempts)
        if dialects.delete_some(conn, schema.metric, metrics, most) == most:
            return False
        conn.execute(delete(schema.curve).where(dialects.among(conn, schema.curve.c.attempt, attempts)))
        _release_origins(conn, attempts)
        conn.execute(delete(attempt).where(dialects.among(conn, attempt.c.id, attempts)))
    left = most - len(attempts)
    for table in (schema.task_instance, schema.xcom, schema.child_instance, schema.child_task):
        if not (left and (left := left - dialects.delete_some(conn, table, table.c.run.in_(ids), left))):
            return False
    # What is left is there only for its params, metrics and artifacts, and holds on to no code and no values.
    unneeded = ("version_id", "rendered", "log", "error", "gpus", "resume_key", "resume_record", "inputs")
    emptied = dict.fromkeys(unneeded, None) | {"snapshot_id": ""}
    conn.execute(update(attempt).where(attempt.c.run.in_(ids), attempt.c.snapshot_id != "").values(emptied))
    conn.execute(delete(deleted_run).where(deleted_run.c.id.in_(ids)))
    return True


def _is_reused(ids: Sequence[int]) -> ColumnElement[bool]:
    """Whether an attempt is of a task instance whose result a run other than these has reused, and so shows."""
    origin, hit = attempt.alias("origin").c, attempt.alias("hit").c
    same = (origin.run == attempt.c.run, origin.task_id == attempt.c.task_id, origin.map_index == attempt.c.map_index)
    return attempt.c.reused.is_(None) & exists().where(*same, hit.reused == origin.id, hit.run.not_in(ids))


def _hand_on_reuse(conn: Connection, ids: Sequence[int], most: int) -> bool:
    """Where an attempt has reused one of these runs' that had reused another, refer it to that. True once all do."""
    middle = attempt.alias("middle").c
    found = select(attempt.c.id.label("hit"), middle.reused.label("origin")).where(
        middle.run.in_(ids), middle.reused < middle.id, attempt.c.reused == middle.id
    )
    if links := conn.execute(found.limit(most)).mappings().all():
        refer = update(attempt).where(attempt.c.id == bindparam("hit")).values(reused=bindparam("origin"))
        conn.execute(refer, [dict(link) for link in links])
    return not links


def _release_origins(conn: Connection, attempt_ids: Sequence[int]) -> None:
    """Have the remains of deleted runs looked at again, if these attempts are what they were kept for."""
    hit = attempt.alias("hit").c
    reused = select(hit.reused).where(dialects.among(conn, hit.id, attempt_ids))
    is_gone = ~exists().where(run.id == attempt.c.run)
    if gone := conn.scalars(select(attempt.c.run).where(attempt.c.id.in_(reused), is_gone).distinct()).all():
        conn.execute(dialects.insert(conn, deleted_run).on_conflict_do_nothing(), [{"id": id} for id in sorted(gone)])


def delete_dag(conn: Connection, dag_id: str) -> None:
    conn.execute(delete(dag).where(dag.c.dag_id == dag_id))
    outbox.send(conn, outbox.Subject.DAG, [dag_id])


class OldRecords(NamedTuple):
    """The old rows of a table that belong to no run, and that nothing uses."""

    table: Table
    is_old: ColumnElement[bool]
    # Too slow to ask again with a lock held. It can become false only if `is_old` does.
    was_never_used: ColumnElement[bool] = true()

    def find(self, conn: Connection) -> Sequence[int]:
        id = self.table.c.id
        return conn.scalars(select(id).where(self.is_old, self.was_never_used).order_by(id)).all()

    def delete(self, conn: Connection, ids: Sequence[int]) -> int:
        return conn.execute(delete(self.table).where(self.table.c.id.in_(ids), self.is_old)).rowcount


def old_records(before: datetime) -> list[OldRecords]:
    """An event stays while it is queued or a run has it, and a version while it is the latest or was run."""
    event, backfill, version = schema.asset_event.c, schema.backfill.c, dag_version.c
    is_queued = event.id.in_(select(schema.asset_queue.c.event_id))
    has_started_run = exists().where(schema.run_event.c.event_id == event.id)
    dates = schema.backfill_run.c
    has_runs = exists().where(dates.backfill_id == backfill.id, dates.run.is_not(None))
    is_latest = exists().where(dag.c.dag_id == version.dag_id, dag.c.version_id == version.id)
    is_pinned = exists().where(run.version_id == version.id)
    was_run = version.id.in_(select(attempt.c.version_id).where(attempt.c.version_id.is_not(None)).distinct())
    return [
        OldRecords(schema.event_log, schema.event_log.c.at < before),
        OldRecords(schema.asset_event, (event.at < before) & ~is_queued & ~has_started_run),
        OldRecords(schema.backfill, (backfill.created_at < before) & ~has_runs),
        OldRecords(dag_version, (version.created_at < before) & ~is_latest & ~is_pinned, ~was_run),
    ]


def delete_expired_state(conn: Connection, now: datetime, most: int) -> int:
    return dialects.delete_some(conn, schema.kept_state, schema.kept_state.c.expires_at < now, most)


def oldest_unfinished_attempt(conn: Connection) -> datetime | None:
    oldest: datetime | None = conn.scalar(select(func.min(attempt.c.queued_at)).where(attempt.c.end_date.is_(None)))
    return oldest


def existing(conn: Connection, table_name: str, ids: Collection[int]) -> set[int]:
    """Return those of the ids that a table has."""
    column = schema.metadata.tables[table_name].c.id
    return {id for some in dialects.chunks(list(ids)) for id in conn.scalars(select(column).where(column.in_(some)))}


def snapshots_in_use(conn: Connection) -> set[str]:
    tables = (schema.dag_file, dag_version, dag_run, attempt, schema.trigger, schema.upload)
    return set(conn.scalars(union(*(select(table.c.snapshot_id) for table in tables)))) - {""}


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
        *schema.child_instance.c["function", "arguments"],
        attempt.c.inputs,
    ):
        yield from conn.scalars(select(column).where(column.contains("values/")))


def trigger_arguments(conn: Connection) -> Sequence[str]:
    """Return the arguments of all triggers, still encrypted."""
    return conn.scalars(select(schema.trigger.c.kwargs).where(schema.trigger.c.kwargs.is_not(None))).all()
