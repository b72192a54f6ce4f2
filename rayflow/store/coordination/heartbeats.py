"""When each kind of component was last known to be alive."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Literal

from sqlalchemy import Connection, delete, select

from rayflow.store.db import dialects
from rayflow.store.db.schema import heartbeat

Component = Literal["scheduler", "dag_processor", "triggerer"]
# A component that has not been heard for so long counts as down.
LONGEST_SILENCE = timedelta(seconds=30)


def beat(conn: Connection, component: Component, now: datetime) -> None:
    """Record that a component is alive. This locks its row, so transactions that begin with it run one at a time."""
    statement = dialects.insert(conn, heartbeat).values(component=component, at=now)
    conn.execute(statement.on_conflict_do_update(index_elements=[heartbeat.c.component], set_={"at": now}))


def latest(conn: Connection) -> dict[str, datetime]:
    return {row.component: row.at for row in conn.execute(select(heartbeat))}


def lock(conn: Connection, component: Component) -> None:
    """Lock a component's row, and so wait for any transaction that began with its heartbeat."""
    conn.execute(select(heartbeat.c.at).where(heartbeat.c.component == component).with_for_update())


@contextmanager
def locked(conn: Connection, component: Component) -> Iterator[None]:
    """Do as `lock` does, and also hold off a component that starts for the first time, and so has no row yet."""
    statement = dialects.insert(conn, heartbeat).values(component=component, at=datetime.now(UTC))
    was_absent = conn.execute(statement.on_conflict_do_nothing()).rowcount
    lock(conn, component)
    yield
    if was_absent:
        conn.execute(delete(heartbeat).where(heartbeat.c.component == component))
