"""Copying one database's content into another, such as from SQLite into Postgres."""

import secrets

from sqlalchemy import delete, func, insert, select, update

from rayflow.model.errors import ConflictError
from rayflow.store.db import dialects, schema
from rayflow.store.db.database import Database

ROWS_AT_ONCE = 2000
# A migration fills these in every new database.
SEEDED = (schema.installation, schema.pool)


def copy_all(source: Database, target: Database) -> dict[str, int]:
    """Copy every table in one transaction, and return how many rows each has."""
    counts = {}
    with dialects.snapshot_isolation(source.engine).begin() as reader, target.write() as conn:
        # Each waits for the other, for as long as a table takes.
        for either in (reader, conn):
            dialects.limit_idle_transactions(either, 0, only_this_one=True)
        for table in schema.metadata.sorted_tables:
            if table not in SEEDED and conn.scalar(select(func.count()).select_from(table)):
                raise ConflictError(f"{target.engine.url} is not empty: its table {table.name} has rows")
        for table in schema.metadata.sorted_tables:
            conn.execute(delete(table))
            counts[table.name] = 0
            for rows in (
                reader.execute(select(table), execution_options={"yield_per": ROWS_AT_ONCE}).mappings().partitions()
            ):
                conn.execute(insert(table), [dict(row) for row in rows])
                counts[table.name] += len(rows)
            dialects.continue_numbering(conn, table)
        conn.execute(update(schema.installation).values(leader=None))
    # As another installation, the old database cannot take the new one's files for orphans.
    with source.write() as conn:
        conn.execute(update(schema.installation).values(name=secrets.token_hex(6)))
    return counts
