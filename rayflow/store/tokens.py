"""Tokens and the audit log."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, bindparam, delete, insert, select

from rayflow.store.db.paging import Fields, Page, Record, Selection, fetch_page
from rayflow.store.db.schema import account, api_token, event_log

token, event = api_token.c, event_log.c

_TOKEN_COLUMNS = token["id", "username", "name", "created_at", "expires_at"]
_HOLDER = (
    select(account.c.username, account.c.role, account.c.may_submit)
    .join(api_token)
    .where(token.digest == bindparam("digest"), token.expires_at > bindparam("now"))
)
_EVENT_FIELDS: Fields = dict(event.items()) | {"when": event.at, "dttm": event.at, "event_log_id": event.id}


def add_token(conn: Connection, row: Mapping[str, Any]) -> Record:
    conn.execute(delete(api_token).where(token.expires_at < row["created_at"]))
    return conn.execute(insert(api_token).returning(*_TOKEN_COLUMNS), dict(row)).one()


def holder_of(conn: Connection, digest: str, now: datetime) -> Record | None:
    return conn.execute(_HOLDER, {"digest": digest, "now": now}).first()


def list_tokens(conn: Connection, selection: Selection) -> Page:
    return fetch_page(conn, select(*_TOKEN_COLUMNS), selection, dict(_TOKEN_COLUMNS.items()), [token.id])


def remove_tokens(conn: Connection, **columns: object) -> int:
    return conn.execute(delete(api_token).filter_by(**columns)).rowcount


def add_event(conn: Connection, row: Mapping[str, Any]) -> None:
    conn.execute(insert(event_log), dict(row))


def list_events(conn: Connection, selection: Selection, excluded: Sequence[str] = ()) -> Page:
    return fetch_page(conn, select(event_log).where(event.event.not_in(excluded)), selection, _EVENT_FIELDS, [event.id])


def actors_since(conn: Connection, name: str, since: datetime, owner: str, address: str | None) -> Sequence[Record]:
    """Owner and address of each such event that has either."""
    either = (event.owner == owner) | (event.address == address)
    return conn.execute(select(event.owner, event.address).where(event.event == name, event.at > since, either)).all()
