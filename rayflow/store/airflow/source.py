"""An Airflow's database at one moment, and what all queries of it share."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sqlalchemy import ARRAY, ColumnElement, Connection, Executable, Integer, Text, any_, case, cast, func, literal

from rayflow.store.airflow.tables import Tables
from rayflow.store.db import bulk, dialects
from rayflow.store.db.paging import Record

ROWS_AT_ONCE = 2000


class Source:
    def __init__(self, conn: Connection, name: str) -> None:
        self.conn = conn
        self.tables = Tables(conn, name)
        self.release = self.tables.release

    def all(self, query: Executable) -> Sequence[Record]:
        return self.conn.execute(query).all()

    def batches(self, query: Executable, size: int = ROWS_AT_ONCE) -> Iterator[Sequence[Record]]:
        """Yield a result of any length, a batch at a time. Postgres makes the next while the caller has one."""
        with self.conn.execute(query, execution_options={"yield_per": size}) as result:
            if not dialects.is_postgres(self.conn):
                yield from result.partitions()
                return
            # psycopg2 lets threads share a connection, if each has a cursor of its own.
            with ThreadPoolExecutor(1, "fetch") as thread:
                batch = result.fetchmany(size)
                while len(batch) == size:
                    following = thread.submit(result.fetchmany, size)
                    yield batch
                    batch = following.result()
            if batch:
                yield batch

    def among(self, column: ColumnElement[Any], ids: Collection[int]) -> ColumnElement[bool]:
        """Build an `IN` condition for thousands of ids. Postgres parses and plans one array far sooner."""
        if not dialects.is_postgres(self.conn):
            return dialects.among(self.conn, column, ids)
        return column == any_(cast(literal(f"{{{','.join(map(str, ids))}}}"), ARRAY(Integer)))

    def stamp(self, moment: ColumnElement[Any]) -> ColumnElement[Any]:
        stamp = bulk.stamp(self.conn, moment)
        if dialects.is_postgres(self.conn):
            return stamp
        # SQLite keeps whatever form it was given, as by someone who mended a row with SQL.
        is_stamp = (func.length(stamp) == len("2001-01-01 00:00:00.000000")) & (func.instr(stamp, "T") == 0)
        return case((is_stamp, stamp), else_=func.strftime("%Y-%m-%d %H:%M:%f000", stamp))

    def raw(self, column: ColumnElement[Any]) -> ColumnElement[Any]:
        """Keep the driver from decoding JSON. SQLite decodes none, and gives a number that stands alone as a number."""
        return cast(column, Text) if dialects.is_postgres(self.conn) else column

    def payload(self, column: ColumnElement[Any]) -> ColumnElement[Any]:
        """Select an XCom's value or a conf, which is bytes in Airflow 2 and JSON in Airflow 3."""
        return column if self.release == 2 else self.raw(column)
