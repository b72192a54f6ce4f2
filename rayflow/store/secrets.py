"""Every column that is encrypted, and the key that signs tokens."""

import secrets
from collections.abc import Callable
from datetime import datetime

from sqlalchemy import Connection, delete, insert, select, update

from rayflow.store.db import schema
from rayflow.store.db.paging import Record

ENCRYPTED = (
    *(schema.variable.c.value, schema.connection.c.password, schema.connection.c.extra),
    *(schema.trigger.c.kwargs, schema.dag_run.c.env, schema.data_key.c.key),
)


def rewrite_encrypted(conn: Connection, rewrite: Callable[[str], str]) -> int:
    count = 0
    for column in ENCRYPTED:
        (key,) = column.table.primary_key
        for name, text in conn.execute(select(key, column).where(column != "").with_for_update()).all():
            conn.execute(update(column.table).where(key == name).values({column: rewrite(text)}))
            count += 1
    return count


def data_key(conn: Connection, name: str | None) -> Record | None:
    """With no name, the newest."""
    keys = schema.data_key
    query = select(keys).where(keys.c.name == name) if name else select(keys).order_by(keys.c.created_at.desc())
    return conn.execute(query.limit(1)).first()


def add_data_key(conn: Connection, name: str, encrypted: str, now: datetime) -> None:
    conn.execute(insert(schema.data_key).values(name=name, key=encrypted, created_at=now))


def replace_signing_key(conn: Connection) -> None:
    """People's tokens are not signed, so they have to be revoked."""
    conn.execute(delete(schema.api_token))
    conn.execute(update(schema.installation).values(signing_key=secrets.token_hex(32)))
