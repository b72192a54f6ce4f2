"""The triggerers that are alive, and which waits each of them runs."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime

from sqlalchemy import ColumnElement, Connection, and_, delete, func, insert, select, update

from rayflow.store.coordination import outbox
from rayflow.store.db import dialects
from rayflow.store.db.dialects import chunks
from rayflow.store.db.paging import Record
from rayflow.store.db.schema import (
    attempt,
    dag_run,
    task_instance,
    trigger,
    triggerer,
    wait_log,
)

wait = trigger.c

_UNCLAIMED = (wait.owner.is_(None), wait.classpath.is_not(None), wait.fired.is_(None))
_WAITS = (
    select(*wait["id", "snapshot_id", "classpath", "kwargs", "task_id", "map_index"])
    .add_columns(dag_run.c.dag_id, dag_run.c.run_id, dag_run.c.team, task_instance.c.try_number, task_instance.c.due_at)
    .join_from(trigger, dag_run, dag_run.c.id == wait.run)
    .join(task_instance, and_(*(column == wait[column.name] for column in task_instance.primary_key)))
)


def join(conn: Connection, process: str) -> int:
    dialects.notify(conn, outbox.TRIGGERS_CHANNEL)
    joined: int = conn.execute(insert(triggerer).values(process=process, beat=0).returning(triggerer.c.id)).scalar_one()
    return joined


def beat(conn: Connection, member: int) -> bool:
    """Record that a triggerer is alive. Return False if the others have already removed it as dead."""
    return bool(
        conn.execute(update(triggerer).where(triggerer.c.id == member).values(beat=triggerer.c.beat + 1)).rowcount
    )


def members(conn: Connection) -> Sequence[Record]:
    """Return the triggerers, oldest first."""
    return conn.execute(select(triggerer).order_by(triggerer.c.id)).all()


def is_member(conn: Connection, member: int) -> bool:
    return conn.scalar(select(triggerer.c.id).where(triggerer.c.id == member)) is not None


def remove(conn: Connection, member: int) -> None:
    """Remove a triggerer, and free its waits for the others to claim."""
    conn.execute(delete(triggerer).where(triggerer.c.id == member))
    conn.execute(update(trigger).where(wait.owner == str(member)).values(owner=None))
    dialects.notify(conn, outbox.TRIGGERS_CHANNEL)


def share(rank: int, among: int, overdue: datetime) -> ColumnElement[bool]:
    """The condition for the waits that a triggerer is to claim: its own part, and any that another is late to claim."""
    return (wait.id % among == rank) | (wait.created_at < overdue)


def has_unclaimed(conn: Connection, *among: ColumnElement[bool]) -> bool:
    return conn.scalar(select(wait.id).where(*_UNCLAIMED, *among).limit(1)) is not None


def claim(conn: Connection, member: int, among: ColumnElement[bool]) -> Sequence[int]:
    free = select(wait.id).where(*_UNCLAIMED, among).with_for_update(skip_locked=True)
    return conn.scalars(update(trigger).where(wait.id.in_(free)).values(owner=str(member)).returning(wait.id)).all()


def count_held(conn: Connection, member: int) -> int:
    return conn.execute(select(func.count()).where(wait.owner == str(member), wait.fired.is_(None))).scalar_one()


def held(conn: Connection, member: int) -> set[int]:
    return set(conn.scalars(select(wait.id).where(wait.owner == str(member), wait.fired.is_(None))))


def describe(conn: Connection, ids: Collection[int]) -> list[Record]:
    return [row for some in chunks(sorted(ids)) for row in conn.execute(_WAITS.where(wait.id.in_(some)))]


def add_to_logs(conn: Connection, texts: Mapping[int, str]) -> None:
    """Append to the logs of waits, skipping those whose run has been deleted."""
    for some in chunks(list(texts)):
        kept = select(attempt.c.id, attempt.c.run).join(dag_run, dag_run.c.id == attempt.c.run)
        found = conn.execute(kept.where(attempt.c.id.in_(some)))
        if rows := [{"wait": id, "run": run, "text": texts[id]} for id, run in found]:
            conn.execute(insert(wait_log), rows)
