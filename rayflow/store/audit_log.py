"""The audit log, which is the table `event_log`."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, insert, select

from rayflow.model.api.selection import Selection
from rayflow.store.db.paging import Fields, Page, Record, fetch_page
from rayflow.store.db.schema import event_log

event = event_log.c

_FIELDS: Fields = dict(event.items()) | {"when": event.at, "dttm": event.at, "event_log_id": event.id}


def add_event(conn: Connection, row: Mapping[str, Any]) -> None:
    conn.execute(insert(event_log), dict(row))


def list_events(conn: Connection, selection: Selection, excluded: Sequence[str] = ()) -> Page:
    return fetch_page(conn, select(event_log).where(event.event.not_in(excluded)), selection, _FIELDS, [event.id])


def actors_since(conn: Connection, name: str, since: datetime, owner: str, address: str | None) -> Sequence[Record]:
    """Return the owner and address of each event of that name that has the given owner or the given address."""
    either = (event.owner == owner) | (event.address == address)
    return conn.execute(select(event.owner, event.address).where(event.event == name, event.at > since, either)).all()
