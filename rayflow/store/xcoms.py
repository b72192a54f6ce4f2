"""The values that tasks pushed. They stay JSON text."""

from collections.abc import Sequence

from sqlalchemy import Connection, delete, select

from rayflow.model.dag import RETURN_KEY, UNMAPPED
from rayflow.model.rows import ValueRow
from rayflow.model.states import TaskState
from rayflow.store import dialects
from rayflow.store.paging import Fields, Page, Record, Selection, fetch_page
from rayflow.store.run_history import RUN_DATE
from rayflow.store.schema import dag_run, task_instance, xcom

entry, run, instance = xcom.c, dag_run.c, task_instance.c

_ENTRIES = select(
    *(entry[name] for name in ("task_id", "map_index", "key", "pushed_at")),
    *(run[name] for name in ("dag_id", "run_id", "logical_date", "run_after", "version_id")),
).select_from(xcom.join(dag_run, run.id == entry.run))
# A removed index keeps its values for people to read, but they are no longer among its task's.
IS_CURRENT = ~(
    select(instance.run)
    .where(instance.run == entry.run, instance.task_id == entry.task_id, instance.map_index == entry.map_index)
    .where(instance.state == TaskState.REMOVED, instance.map_index != UNMAPPED)
    .exists()
)
_FIELDS: Fields = {
    "dag_id": run.dag_id,
    "run_id": run.run_id,
    "task_id": entry.task_id,
    "map_index": entry.map_index,
    "key": entry.key,
    "xcom_key": entry.key,
    "logical_date": run.logical_date,
    "run_after": run.run_after,
    "timestamp": entry.pushed_at,
}


def list_entries(conn: Connection, selection: Selection, *, with_data: bool = False) -> Page:
    query = _ENTRIES.add_columns(entry.data) if with_data else _ENTRIES
    return fetch_page(conn, query, selection, _FIELDS, list(xcom.primary_key))


def get_entry(conn: Connection, run_row: int, task_id: str, key: str, map_index: int) -> Record | None:
    matches = (entry.run == run_row, entry.task_id == task_id, entry.key == key, entry.map_index == map_index)
    return conn.execute(_ENTRIES.add_columns(entry.data).where(*matches)).first()


def values_of(conn: Connection, run_row: int, task_id: str | None, key: str, map_index: int | None) -> dict[int, str]:
    """By map index, in order. With no task id, the one value that was pushed last. An empty key stands for any."""
    query = select(entry.map_index, entry.data).where(entry.run == run_row)
    query = query.where(entry.key == key) if key else query
    query = query.where(IS_CURRENT if map_index is None else entry.map_index == map_index)
    if task_id is None:
        query = query.order_by(entry.pushed_at.desc()).limit(1)
    else:
        query = query.where(entry.task_id == task_id).order_by(
            entry.map_index, entry.pushed_at, entry.key == RETURN_KEY
        )
    return {row.map_index: row.data for row in conn.execute(query)}


def latest_run_with(conn: Connection, up_to: Record, task_id: str, key: str) -> int | None:
    has_value = select(entry.run).where(entry.run == run.id, entry.task_id == task_id, entry.key == key).exists()
    query = select(run.id).where(run.dag_id == up_to.dag_id, (up_to.logical_date or up_to.run_after) >= RUN_DATE)
    found: int | None = conn.scalar(query.where(has_value).order_by(RUN_DATE.desc(), run.id.desc()).limit(1))
    return found


def under_key(conn: Connection, run_row: int, key: str) -> Sequence[Record]:
    """Task id, map index and data."""
    return conn.execute(
        select(*xcom.c["task_id", "map_index", "data"]).where(xcom.c.run == run_row, xcom.c.key == key)
    ).all()


def put(conn: Connection, row: ValueRow) -> None:
    dialects.upsert(conn, (xcom, [row]))


def remove(conn: Connection, run_row: int, task_id: str, key: str, map_index: int) -> None:
    conn.execute(delete(xcom).filter_by(run=run_row, task_id=task_id, key=key, map_index=map_index))


def copy_run(source: Connection, run_row: int, target: Connection, to_row: int) -> None:
    rows = source.execute(select(xcom).where(entry.run == run_row))
    dialects.upsert(target, (xcom, [ValueRow(to_row, *row[1:]) for row in rows]))
