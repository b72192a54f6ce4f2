"""Every column that is encrypted, and the key that signs tokens."""

import secrets
from collections.abc import Callable

from sqlalchemy import Connection, delete, select, update

from rayflow.store import schema

ENCRYPTED = (
    *(schema.variable.c.value, schema.connection.c.password, schema.connection.c.extra),
    *(schema.trigger.c.kwargs, schema.dag_run.c.env),
)


def rewrite_encrypted(conn: Connection, rewrite: Callable[[str], str]) -> int:
    count = 0
    for column in ENCRYPTED:
        (key,) = column.table.primary_key
        for name, text in conn.execute(select(key, column).where(column != "").with_for_update()).all():
            conn.execute(update(column.table).where(key == name).values({column: rewrite(text)}))
            count += 1
    return count


def replace_signing_key(conn: Connection) -> None:
    """People's tokens are not signed, so they have to be revoked."""
    conn.execute(delete(schema.api_token))
    conn.execute(update(schema.installation).values(signing_key=secrets.token_hex(32)))
