"""The values that tasks pushed. They stay JSON text."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from sqlalchemy import ColumnElement, Connection, delete, func, select, tuple_

from rayflow.model.api.selection import Selection
from rayflow.model.dag_spec import RETURN_KEY, UNMAPPED
from rayflow.model.rows import XComRow
from rayflow.model.states import TaskState
from rayflow.store.db import dialects
from rayflow.store.db.database import Database
from rayflow.store.db.paging import Fields, Page, Record, count_fitting, fetch_page
from rayflow.store.db.schema import dag_run, task_instance, xcom
from rayflow.store.runs.dag_runs import RUN_DATE, in_history_of

entry, run, instance = xcom.c, dag_run.c, task_instance.c

_ENTRIES = select(
    *(entry[name] for name in ("task_id", "map_index", "key", "pushed_at")),
    *(run[name] for name in ("dag_id", "run_id", "logical_date", "run_after", "version_id")),
).select_from(xcom.join(dag_run, run.id == entry.run))
# Not an EXISTS. Postgres would make a join of that, and with statistics from before a large map, a quadratic one.
_STATE = (
    select(instance.state)
    .where(instance.run == entry.run, instance.task_id == entry.task_id, instance.map_index == entry.map_index)
    .scalar_subquery()
)
# A removed index keeps its values for people to read, but they are no longer among its task's.
IS_CURRENT = (entry.map_index == UNMAPPED) | _STATE.is_distinct_from(TaskState.REMOVED)
_LATEST_FIRST = entry.pushed_at.desc(), entry.key != RETURN_KEY
VALUES_ON_A_PAGE = 2000
_FIELDS: Fields = {
    "dag_id": run.dag_id,
    "run_id": run.run_id,
    "team": run.team,
    "task_id": entry.task_id,
    "map_index": entry.map_index,
    "key": entry.key,
    "xcom_key": entry.key,
    "logical_date": run.logical_date,
    "run_after": run.run_after,
    "timestamp": entry.pushed_at,
}


def list_entries(conn: Connection, selection: Selection) -> Page:
    return fetch_page(conn, _ENTRIES, selection, _FIELDS, list(xcom.primary_key))


def get_entry(conn: Connection, run_row: int, task_id: str, key: str, map_index: int) -> Record | None:
    matches = (entry.run == run_row, entry.task_id == task_id, entry.key == key, entry.map_index == map_index)
    return conn.execute(_ENTRIES.add_columns(entry.data).where(*matches)).first()


def value_pages(
    database: Database, run_row: int, task_id: str | None, key: str, map_index: int | None
) -> Iterator[dict[int, str]]:
    """Yield a task's values in pages, by map index and in order.

    With no task id, yield the one value that was pushed last. An empty key stands for any.
    """
    matches = [entry.run == run_row, IS_CURRENT if map_index is None else entry.map_index == map_index]
    if key:
        matches.append(entry.key == key)
    if task_id is not None:
        matches.append(entry.task_id == task_id)
    if task_id is None or map_index is not None:
        with database.read() as conn:
            latest = select(entry.map_index, entry.data).where(*matches).order_by(*_LATEST_FIRST).limit(1)
            page = {row.map_index: row.data for row in conn.execute(latest)}
        yield page
        return
    with database.read() as conn:
        highest = conn.scalar(select(func.max(entry.map_index)).filter_by(run=run_row, task_id=task_id))
    after = UNMAPPED - 1
    while highest is not None and after < highest:
        # With an upper bound, no plan can read the rest of the map for each page.
        within = entry.map_index.between(after + 1, up_to := after + VALUES_ON_A_PAGE)
        with database.read() as conn:
            page, last = _next_page(conn, [*matches, within], has_one_key=bool(key))
        after = up_to if last is None else last
        if page:
            yield page


def _next_page(
    conn: Connection, matches: list[ColumnElement[bool]], *, has_one_key: bool
) -> tuple[dict[int, str], int | None]:
    """Read one page of values. Also return its last index, if more may follow."""
    sizes = select(entry.map_index, entry.key, dialects.size_of(conn, entry.data).label("size")).where(*matches)
    sizes = sizes.order_by(entry.map_index)
    if not has_one_key:
        sizes = sizes.order_by(*_LATEST_FIRST)
    rows = conn.execute(sizes.limit(VALUES_ON_A_PAGE)).all()
    latest = [next(same) for _, same in groupby(rows, lambda row: row.map_index)]
    if not (chosen := latest[: count_fitting(row.size for row in latest)]):
        return {}, None
    query = select(entry.map_index, entry.data).where(*matches, entry.map_index <= (last := chosen[-1].map_index))
    if not has_one_key:
        query = query.where(tuple_(entry.map_index, entry.key).in_([row[:2] for row in chosen]))
    page = {row.map_index: row.data for row in conn.execute(query.order_by(entry.map_index))}
    return page, last if len(chosen) < len(latest) or len(rows) == VALUES_ON_A_PAGE else None


def values_of(conn: Connection, run_row: int, task_id: str, key: str, map_index: int | None) -> dict[int, str]:
    """Return a task's values by map index. It reads all at once, so they must be known to be small."""
    query = select(entry.map_index, entry.data).filter_by(run=run_row, task_id=task_id, key=key)
    query = query.where(IS_CURRENT if map_index is None else entry.map_index == map_index)
    return {row.map_index: row.data for row in conn.execute(query)}


def latest_run_with(conn: Connection, up_to: Record, task_id: str, key: str) -> int | None:
    has_value = select(entry.run).where(entry.run == run.id, entry.task_id == task_id, entry.key == key).exists()
    query = select(run.id).where(run.dag_id == up_to.dag_id, (up_to.logical_date or up_to.run_after) >= RUN_DATE)
    found: int | None = conn.scalar(
        query.where(has_value, in_history_of(up_to.team)).order_by(RUN_DATE.desc(), run.id.desc()).limit(1)
    )
    return found


def under_key(conn: Connection, run_row: int, key: str) -> Sequence[Record]:
    """Return the task id, map index and data of each value of a run that has this key."""
    return conn.execute(
        select(*xcom.c["task_id", "map_index", "data"]).where(xcom.c.run == run_row, xcom.c.key == key)
    ).all()


def put(conn: Connection, *rows: XComRow) -> None:
    dialects.upsert(conn, (xcom, rows))


def remove(conn: Connection, run_row: int, task_id: str, key: str, map_index: int) -> None:
    conn.execute(delete(xcom).filter_by(run=run_row, task_id=task_id, key=key, map_index=map_index))


def copy_run(source: Connection, run_row: int, target: Connection, to_row: int) -> None:
    rows = source.execute(select(xcom).where(entry.run == run_row))
    dialects.upsert(target, (xcom, [XComRow(to_row, *row[1:]) for row in rows]))
