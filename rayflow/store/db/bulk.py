"""Inserting rows by the million, as tuples of what the drivers take as it is.

A date is a *stamp*: text in UTC with microseconds, as SQLite keeps it. So no `datetime` is made on the way, and stamps
sort as their dates do.
"""

import io
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any

import msgspec
import psycopg2
from sqlalchemy import ColumnElement, Connection, Table, Text, func, select, text, type_coerce
from sqlalchemy.exc import DBAPIError

from rayflow.store.db.dialects import is_postgres

Stamp = str
# A table, some of its columns, and rows with those.
Batch = tuple[Table, Sequence[str], Sequence[tuple[Any, ...]]]
# JSON's escapes but for that of a quote. A backslash's is matched so that it is not taken for the start of another.
_ESCAPE = re.compile(rb"\\(?:[\\bfnrt]|u00..)")


def stamp(conn: Connection, moment: ColumnElement[Any]) -> ColumnElement[Stamp]:
    if is_postgres(conn):
        # A zone's name would be looked up for every row.
        return func.to_char(func.timezone(text("INTERVAL '0'"), moment), text("'YYYY-MM-DD HH24:MI:SS.US'"))
    return type_coerce(moment, Text)


def to_stamp(moment: datetime) -> Stamp:
    return moment.astimezone(UTC).replace(tzinfo=None).isoformat(" ", "microseconds")


def from_stamp(stamp: Stamp) -> datetime:
    return datetime.fromisoformat(stamp).replace(tzinfo=UTC)


def insert(conn: Connection, table: Table, columns: Sequence[str], rows: Sequence[tuple[Any, ...]]) -> None:
    """Insert rows that conflict with none."""
    if not rows:
        return
    names = ", ".join(f'"{name}"' for name in columns)
    if not is_postgres(conn):
        conn.exec_driver_sql(f"INSERT INTO {table.name} ({names}) VALUES ({','.join('?' * len(columns))})", list(rows))
        return
    statement = f"COPY {table.name} ({names}) FROM STDIN (FORMAT csv, NULL 'null', ESCAPE '\\')"
    driver: Any = conn.connection
    lines = _as_csv(rows)
    try:
        with driver.cursor() as cursor:
            cursor.execute("SET LOCAL TimeZone = 'UTC'")
            # In one piece, since it takes the GIL to read each.
            cursor.copy_expert(statement, io.BytesIO(lines), size=len(lines))
    except psycopg2.Error as error:
        raise DBAPIError.instance(statement, None, error, psycopg2.Error) from None


def insert_all(conn: Connection, batches: Iterable[Sequence[Batch]]) -> None:
    """Insert batches. While Postgres takes some in, the next are made, so making them must not use the connection."""

    def write(some: Sequence[Batch]) -> None:
        for batch in some:
            insert(conn, *batch)

    if not is_postgres(conn):
        for some in batches:
            write(some)
        return
    with ThreadPoolExecutor(1, "copy") as thread:
        writing = thread.submit(write, ())
        for some in batches:
            writing.result()
            writing = thread.submit(write, some)
        writing.result()


def _as_csv(rows: Sequence[tuple[Any, ...]]) -> bytes:
    """Write rows as JSON arrays without their brackets. That is CSV, once control characters stand for themselves.

    The `csv` module takes several times as long, and writes None as it does an empty text.
    """
    lines = msgspec.json.Encoder().encode_lines(rows)[1:-2].replace(b"]\n[", b"\n") + b"\n"
    return _ESCAPE.sub(_unescaped, lines)


def _unescaped(escape: re.Match[bytes]) -> bytes:
    character = msgspec.json.decode(b'"%s"' % escape[0], type=str)
    return escape[0] if character == "\\" else character.encode()


def new_ids(conn: Connection, table: Table, count: int) -> Sequence[int]:
    """Take ids for rows that are about to be inserted. On SQLite, they must be before more are taken."""
    if is_postgres(conn):
        number = func.nextval(conn.scalar(select(func.pg_get_serial_sequence(table.name, "id"))))
        return conn.scalars(select(number).select_from(func.generate_series(1, count))).all()
    last = conn.scalar(text("SELECT seq FROM sqlite_sequence WHERE name = :name"), {"name": table.name}) or 0
    return range(last + 1, last + 1 + count)


def analyze(conn: Connection, tables: Sequence[Table]) -> None:
    """Have Postgres plan for the tables' new sizes at once, and not only after its next round of vacuuming."""
    if is_postgres(conn):
        conn.exec_driver_sql(f"ANALYZE {', '.join(table.name for table in tables)}")
