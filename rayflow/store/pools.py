"""Pools and their sizes."""

from sqlalchemy import Connection, select

from rayflow.core.queueing.limits import PoolSize
from rayflow.store.db.keyed_table import KeyedTable
from rayflow.store.db.schema import pool

table = KeyedTable(pool, ("pool", "pool_name"), ("slots",))


def pool_sizes(conn: Connection) -> dict[str, PoolSize]:
    return {row.name: PoolSize(row.slots, row.include_deferred, row.counts_gpus) for row in conn.execute(select(pool))}
