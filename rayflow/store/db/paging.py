"""Filtering, ordering and paging, the same for every list."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Select, Table, extract, func, literal, or_, select, true, tuple_

from rayflow.model.access import Reach
from rayflow.model.api.selection import Comparison, Selection
from rayflow.model.errors import InvalidError
from rayflow.store.db.database import Database
from rayflow.store.db.dialects import among, size_of

Record = Row[*tuple[Any, ...]]
Fields = Mapping[str, ColumnElement[Any]]

PAGE_ROWS, PAGE_BYTES = 5000, 1 << 20
# The columns in which users can put much, and what a page of a list may have of them.
LONG_TEXTS = ("conf", "note", "value", "extra", "description", "rendered", "header")
LIST_BYTES, LONGEST_CHARACTER = 16 << 20, 4


class Page(NamedTuple):
    rows: Sequence[Record]
    total: int


def fetch_page(
    conn: Connection,
    query: Select[*tuple[Any, ...]],
    selection: Selection,
    fields: Fields,
    unique: Sequence[ColumnElement[Any]],
    whole: Table | None = None,
) -> Page:
    """Run a query for the page that a selection asks for, and count all the rows that match.

    `unique` settles ties, so that no row is on two pages. With no filter, counting `whole` spares the joins.
    """
    query = query.where(
        *(_clause(conn, fields[field], comparison, value) for field, comparison, value in selection.conditions)
    )
    order = [_ordering(name, fields) for name in selection.order_by]
    page = query.order_by(*order, *unique).limit(selection.limit).offset(selection.offset)
    if any(name in page.selected_columns for name in selection.omitted):
        kept = (column for name, column in page.selected_columns.items() if name not in selection.omitted)
        page = page.with_only_columns(*kept, maintain_column_froms=True)
    rows, may_be_cut = _within_bytes(conn, page) if selection.limit else (conn.execute(page).all(), False)
    is_last_page = (selection.limit is None or len(rows) < selection.limit) and (rows or not selection.offset)
    if is_last_page and not may_be_cut:
        return Page(rows, selection.offset + len(rows))
    counting = query.with_only_columns(func.count(), maintain_column_froms=True)
    if whole is not None and not selection.conditions:
        counting = select(func.count()).select_from(whole)
    return Page(rows, conn.execute(counting).scalar_one())


def _within_bytes(conn: Connection, page: Select[*tuple[Any, ...]]) -> tuple[Sequence[Record], bool]:
    """Fetch a page's rows until their long texts reach `LIST_BYTES`. Also return whether that may have cut it short."""
    if not (names := [name for name in LONG_TEXTS if name in page.selected_columns]):
        return conn.execute(page).all(), False
    whole = page.subquery()
    size = sum((func.coalesce(size_of(conn, whole.c[name]), 0) for name in names), literal(0))
    # With no order of its own, a window takes the rows as they come.
    summed = select(whole, (func.sum(size).over(rows=(None, 0)) - size).label("bytes_before")).subquery()
    rows = conn.execute(select(*list(summed.c)[:-1]).where(summed.c.bytes_before < LIST_BYTES)).all()
    characters = sum(len(getattr(row, name) or "") for row in rows for name in names)
    return rows, characters * LONGEST_CHARACTER >= LIST_BYTES


def pages_by_key(
    database: Database, query: Select[*tuple[Any, ...]], key: Sequence[ColumnElement[Any]], *, size: int = PAGE_ROWS
) -> Iterator[Sequence[Record]]:
    """Yield all the rows in pages, ordered by a unique key that they include. No connection is held between pages."""
    page = query = query.order_by(*key).limit(size)
    while True:
        with database.read() as conn:
            rows = conn.execute(page).all()
        yield rows
        if len(rows) < size:
            return
        page = query.where(tuple_(*key) > tuple(rows[-1]._mapping[column] for column in key))


def owned(team: ColumnElement[Any], reach: Reach) -> ColumnElement[bool]:
    return true() if reach.is_unlimited else team == reach.team


def seen(team: ColumnElement[Any], reach: Reach) -> ColumnElement[bool]:
    return team.is_(None) | owned(team, reach)


def count_fitting(sizes: Iterable[int]) -> int:
    """How many rows of these sizes make a page. It has at least one."""
    return max(sum(total <= PAGE_BYTES for total in accumulate(sizes)), 1)


def _ordering(name: str, fields: Fields) -> ColumnElement[Any]:
    column = fields.get(name.removeprefix("-"))
    if column is None:
        raise InvalidError(f"Cannot order by {name!r}. Choose from {', '.join(fields)}.")
    # The databases disagree on where nulls go by default. This is where Postgres's indexes have them.
    return column.desc().nulls_first() if name.startswith("-") else column.asc().nulls_last()


def _clause(conn: Connection, column: ColumnElement[Any], comparison: Comparison, value: Any) -> ColumnElement[bool]:
    clause: ColumnElement[bool]
    match comparison:
        case "is":
            clause = column == value
        case "in":
            clause = among(conn, column, [item for item in value if item is not None])
            if None in value:
                clause = clause | column.is_(None)
        case "pattern":
            clause = or_(*(column.ilike(f"%{part.strip()}%", escape="\\") for part in value.split("|")))
        case "prefix":
            clause = or_(*(func.substr(column, 1, len(part)) == part for part in value.split("|")))
        case "gte":
            clause = column >= value
        case "gt":
            clause = column > value
        case "lte":
            clause = column <= value
        case "lt":
            clause = column < value
    return clause


def seconds_between(start: ColumnElement[Any], end: ColumnElement[Any]) -> ColumnElement[Any]:
    """The seconds between two times. SQLite gives whole ones."""
    return extract("epoch", end) - extract("epoch", start)
