"""Users' accounts, their API tokens, and the codes of the logins that they have confirmed."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, bindparam, delete, insert, select

from rayflow.model.api.selection import Selection
from rayflow.store.db.keyed_table import KeyedTable
from rayflow.store.db.paging import Page, Record, fetch_page
from rayflow.store.db.schema import account, api_token, login_code

token = api_token.c

table = KeyedTable(account)

_TOKEN_COLUMNS = token["id", "username", "name", "created_at", "expires_at"]
_HOLDER = (
    select(account.c.username, account.c.role, account.c.may_submit, account.c.team)
    .join(api_token)
    .where(token.digest == bindparam("digest"), token.expires_at > bindparam("now"))
)


def add_token(conn: Connection, row: Mapping[str, Any]) -> Record:
    """Insert a token and return its row. Tokens that have expired are deleted on the way."""
    conn.execute(delete(api_token).where(token.expires_at < row["created_at"]))
    return conn.execute(insert(api_token).returning(*_TOKEN_COLUMNS), dict(row)).one()


def holder_of(conn: Connection, digest: str, now: datetime) -> Record | None:
    """Return the account that has an unexpired token with this digest."""
    return conn.execute(_HOLDER, {"digest": digest, "now": now}).first()


def list_tokens(conn: Connection, selection: Selection) -> Page:
    return fetch_page(conn, select(*_TOKEN_COLUMNS), selection, dict(_TOKEN_COLUMNS.items()), [token.id])


def remove_tokens(conn: Connection, **columns: object) -> int:
    return conn.execute(delete(api_token).filter_by(**columns)).rowcount


def with_identity(conn: Connection, identity: str) -> Record | None:
    return conn.execute(select(account).where(account.c.identity == identity).with_for_update()).first()


def confirm_code(conn: Connection, code: str, username: str, now: datetime, until: datetime) -> None:
    """Record a confirmed code. Those that have expired are deleted on the way."""
    conn.execute(delete(login_code).where(login_code.c.expires_at < now))
    KeyedTable(login_code).put(conn, {"code": code, "username": username, "expires_at": until})


def is_confirmed(conn: Connection, code: str, now: datetime) -> bool:
    query = select(login_code.c.code).where(login_code.c.code == code, login_code.c.expires_at > now)
    return conn.scalar(query) is not None


def take_code(conn: Connection, code: str) -> str | None:
    """Delete a code, and return who had confirmed it."""
    username: str | None = conn.scalar(
        delete(login_code).where(login_code.c.code == code).returning(login_code.c.username)
    )
    return username
