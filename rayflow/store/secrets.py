"""Variables, Connections and data keys, every other column that is encrypted, and the key that signs tokens."""

import secrets
from collections.abc import Callable, Sequence
from datetime import datetime

from sqlalchemy import Connection, delete, insert, select, update

from rayflow.store.db import schema
from rayflow.store.db.keyed_table import KeyedTable
from rayflow.store.db.paging import Record

ENCRYPTED = (
    *(schema.variable.c.value, schema.connection.c.password, schema.connection.c.extra),
    *(schema.trigger.c.kwargs, schema.dag_run.c.env, schema.data_key.c.key, schema.imported_entry.c.digest),
)
connections = KeyedTable(schema.connection, ("connection_id",), ("conn_type", "description", "host", "port", "team"))
variables = KeyedTable(schema.variable, ("variable_key",), ("description", "team"))


def rewrite_encrypted(conn: Connection, rewrite: Callable[[str], str]) -> int:
    """Pass every encrypted text through `rewrite`, and return how many there were."""
    count = 0
    for column in ENCRYPTED:
        (key,) = column.table.primary_key
        for name, text in conn.execute(select(key, column).where(column != "").with_for_update()).all():
            conn.execute(update(column.table).where(key == name).values({column: rewrite(text)}))
            count += 1
    return count


def some_encrypted(conn: Connection, most: int) -> list[str]:
    """Return up to so many texts from the data keys, and as many from each column of Variables and Connections."""
    columns = (schema.data_key.c.key, schema.variable.c.value, *schema.connection.c["password", "extra"])
    return [text for column in columns for text in conn.scalars(select(column).where(column != "").limit(most))]


def data_key(conn: Connection, name: str | None, team: str | None = None) -> Record | None:
    """Return the data key of that name or, with no name, the team's newest."""
    keys = schema.data_key
    query = select(keys).where(keys.c.name == name if name else keys.c.team == team)
    return conn.execute(query.order_by(keys.c.created_at.desc()).limit(1)).first()


def teams_with_data_keys(conn: Connection) -> Sequence[str | None]:
    return conn.scalars(select(schema.data_key.c.team).distinct()).all()


def add_data_key(conn: Connection, name: str, encrypted: str, now: datetime, team: str | None) -> None:
    conn.execute(insert(schema.data_key).values(name=name, key=encrypted, created_at=now, team=team))


def replace_signing_key(conn: Connection) -> None:
    """Generate a new signing key, and delete people's tokens, which are not signed and so would stay valid."""
    conn.execute(delete(schema.api_token))
    conn.execute(update(schema.installation).values(signing_key=secrets.token_hex(32)))


def copy_secrets(source: Connection, target: Connection) -> None:
    """Copy the Variables and Connections, still encrypted, and the data keys. The copies have no team."""
    for table in (schema.variable, schema.connection, schema.data_key):
        KeyedTable(table).copy(source, target)
        target.execute(update(table).values(team=None))
