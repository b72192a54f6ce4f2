"""The waits of suspended tasks, which are the table `trigger`: ending them, and reading their events and logs."""

from collections.abc import Collection, Iterator, Mapping

import msgspec
from sqlalchemy import Connection, bindparam, select, update

from rayflow.model.deferral import Fired
from rayflow.store.coordination import outbox
from rayflow.store.db.dialects import chunks
from rayflow.store.db.paging import Record
from rayflow.store.db.schema import trigger, wait_log


def fire(conn: Connection, endings: Mapping[int, Fired], triggerer: int | None = None) -> None:
    """Record how waits ended, and tell the scheduler.

    Only the first ending of a wait counts, and a wait that is gone has none. Nor does one that has moved to another
    triggerer, which would take its end for a kill and call `on_kill`.
    """
    is_not_anothers = trigger.c.owner.is_(None) | (trigger.c.owner == str(triggerer))
    statement = update(trigger).where(trigger.c.id == bindparam("wait"), trigger.c.fired.is_(None), is_not_anothers)
    rows = [{"wait": id, "fired": msgspec.json.encode(fired).decode()} for id, fired in sorted(endings.items())]
    conn.execute(statement, rows)
    outbox.send(conn, outbox.Subject.TRIGGER, endings)


def get_wait(conn: Connection, wait_id: int) -> Record | None:
    return conn.execute(select(trigger).where(trigger.c.id == wait_id)).first()


def fired(conn: Connection, ids: Collection[int]) -> Iterator[tuple[Record, Fired]]:
    query = select(*trigger.c["id", "run", "task_id", "map_index", "fired"]).where(trigger.c.fired.is_not(None))
    for some in chunks(list(ids)):
        for row in conn.execute(query.where(trigger.c.id.in_(some))):
            yield row, msgspec.json.decode(row.fired, type=Fired)


def log_of(conn: Connection, wait_id: int) -> str:
    return "".join(conn.scalars(select(wait_log.c.text).where(wait_log.c.wait == wait_id).order_by(wait_log.c.id)))
