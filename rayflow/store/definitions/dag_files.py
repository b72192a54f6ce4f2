"""The files that define DAGs: the snapshot in which each was last parsed, and its import error."""

from collections.abc import Collection, Iterable
from datetime import datetime

from sqlalchemy import ColumnElement, Connection, delete, func, select, update

from rayflow.model.api.selection import Selection
from rayflow.model.bundles import DAG_FOLDER, file_key, split_key
from rayflow.store.coordination import outbox
from rayflow.store.db import dialects
from rayflow.store.db.paging import Fields, Page, fetch_page
from rayflow.store.db.schema import dag, dag_file

HAS_ERROR = dag_file.c.error.is_not(None)
_ERROR_FIELDS: Fields = {"id": dag_file.c.file, "filename": dag_file.c.file, "timestamp": dag_file.c.parsed_at}


def begin_file(conn: Connection, file: str, snapshot_id: str, now: datetime) -> None:
    """Give a file its snapshot before the first part of its DAGs is saved, if it is new or was broken.

    Those DAGs would otherwise have no code to run.
    """
    if not conn.scalar(select(dag.c.dag_id).where(dag.c.file == file, ~dag.c.is_stale).limit(1)):
        record_file(conn, file, snapshot_id, None, (), now)


def record_file(
    conn: Connection, file: str, snapshot_id: str, error: str | None, dag_ids: Collection[str], now: datetime
) -> None:
    """Save the outcome of a file's parse. Any DAG that it used to define and no longer does becomes stale."""
    values = {"snapshot_id": snapshot_id, "parsed_at": now, "error": error}
    statement = dialects.insert(conn, dag_file).on_conflict_do_update(index_elements=[dag_file.c.file], set_=values)
    conn.execute(statement, {"file": file, **values})
    if gone := set(conn.scalars(select(dag.c.dag_id).where(dag.c.file == file, ~dag.c.is_stale))).difference(dag_ids):
        make_stale(conn, dag.c.file == file, dag.c.dag_id.in_(gone))


def bundles_with_files(conn: Connection) -> set[str]:
    return {split_key(file)[0] for file in conn.scalars(select(dag_file.c.file))}


def keep_only_files(conn: Connection, bundle: str, files: Iterable[str]) -> None:
    remove_files(conn, set(conn.scalars(select(dag_file.c.file).where(_is_in(bundle)))).difference(files))


def remove_files(conn: Connection, files: Collection[str]) -> None:
    if files:
        conn.execute(delete(dag_file).where(dag_file.c.file.in_(files)))
        make_stale(conn, dag.c.file.in_(files))


def move_to_snapshot(conn: Connection, bundle: str, snapshot_id: str, *, but: Collection[str]) -> None:
    conn.execute(update(dag_file).where(_is_in(bundle), dag_file.c.file.not_in(but)).values(snapshot_id=snapshot_id))


def _is_in(bundle: str) -> ColumnElement[bool]:
    return in_bundle(dag_file.c.file, bundle)


def in_bundle(file: ColumnElement[str], bundle: str) -> ColumnElement[bool]:
    # Not LIKE, which in SQLite ignores case.
    prefix = file_key(bundle, "") or "@"
    matches = func.substr(file, 1, len(prefix)) == prefix
    return ~matches if bundle == DAG_FOLDER else matches


def make_stale(conn: Connection, *conditions: ColumnElement[bool]) -> None:
    statement = update(dag).where(~dag.c.is_stale, *conditions).values(is_stale=True).returning(dag.c.dag_id)
    outbox.send(conn, outbox.Subject.DAG, conn.scalars(statement).all())


def list_import_errors(conn: Connection, selection: Selection, bundle: str | None = None) -> Page:
    query = select(dag_file).where(HAS_ERROR)
    if bundle:
        query = query.where(_is_in(bundle))
    return fetch_page(conn, query, selection, _ERROR_FIELDS, [dag_file.c.file])


def count_import_errors(conn: Connection) -> int:
    return conn.scalar(select(func.count(dag_file.c.error))) or 0
