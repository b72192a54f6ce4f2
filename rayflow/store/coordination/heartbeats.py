"""Signs of life, for the health route."""

from datetime import datetime
from typing import Literal

from sqlalchemy import Connection, select

from rayflow.store.db import dialects
from rayflow.store.db.schema import heartbeat

Component = Literal["scheduler", "dag_processor", "triggerer"]


def beat(conn: Connection, component: Component, now: datetime) -> None:
    """This also locks the component's row, so transactions that begin with it take turns."""
    statement = dialects.insert(conn, heartbeat).values(component=component, at=now)
    conn.execute(statement.on_conflict_do_update(index_elements=[heartbeat.c.component], set_={"at": now}))


def latest(conn: Connection) -> dict[str, datetime]:
    return {row.component: row.at for row in conn.execute(select(heartbeat))}


def lock(conn: Connection, component: Component) -> None:
    """Take turns with the transactions that begin with a beat."""
    conn.execute(select(heartbeat.c.at).where(heartbeat.c.component == component).with_for_update())
