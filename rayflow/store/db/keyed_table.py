"""Reading and writing a table whose primary key is a name, such as that of pools or of Variables."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, Table, delete, select

from rayflow.model.api.selection import Selection
from rayflow.store.db import dialects
from rayflow.store.db.paging import Page, Record, fetch_page


class KeyedTable:
    def __init__(self, table: Table, aliases: tuple[str, ...] = (), listed: tuple[str, ...] = ()) -> None:
        """Lists can filter and order by the name, which `aliases` also stand for, and by the `listed` columns."""
        self._table = table
        (self._name,) = table.primary_key
        self.key = self._name.name
        self._fields = dict.fromkeys(("id", self._name.name, *aliases), self._name) | {c: table.c[c] for c in listed}

    def get(self, conn: Connection, name: str, *, lock: bool = False) -> Record | None:
        query = select(self._table).where(self._name == name)
        return conn.execute(query.with_for_update() if lock else query).first()

    def page(self, conn: Connection, selection: Selection) -> Page:
        return fetch_page(conn, select(self._table), selection, self._fields, [self._name])

    def add(self, conn: Connection, row: Mapping[str, Any]) -> bool:
        """Insert a row, and return False if its name is taken."""
        statement = dialects.insert(conn, self._table).on_conflict_do_nothing().returning(self._name)
        return conn.scalar(statement, dict(row)) is not None

    def put(self, conn: Connection, row: Mapping[str, Any]) -> None:
        """Add the row, or change those of its columns that are given."""
        statement = dialects.insert(conn, self._table).values(dict(row))
        conn.execute(statement.on_conflict_do_update(index_elements=[self._name], set_=dict(row)))

    def remove(self, conn: Connection, name: str) -> bool:
        return bool(conn.execute(delete(self._table).where(self._name == name)).rowcount)

    def copy(self, source: Connection, target: Connection) -> None:
        for row in source.execute(select(self._table)):
            self.put(target, row._asdict())
