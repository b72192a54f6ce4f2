"""Counts and summaries over many DAGs and runs."""

from collections.abc import Collection, Sequence
from datetime import datetime

from sqlalchemy import ColumnElement, Connection, func, or_, select

from rayflow.store.catalog import VERSION_COLUMNS
from rayflow.store.db.dialects import among
from rayflow.store.db.paging import Fields, Page, Record, Selection, fetch_page
from rayflow.store.db.schema import attempt, dag, dag_file, dag_label, dag_run, dag_version, task_instance

run, instance, version = dag_run.c, task_instance.c, dag_version.c

_VERSION_FIELDS: Fields = {
    "id": version.id,
    "dag_id": version.dag_id,
    "version_number": version.number,
    "bundle_version": version.snapshot_id,
    "created_at": version.created_at,
}


def list_versions(conn: Connection, selection: Selection) -> Page:
    query = select(version.id.label("version_id"), version.dag_id, *VERSION_COLUMNS)
    return fetch_page(conn, query, selection, _VERSION_FIELDS, [version.id])


def versions_with_runs(conn: Connection, dag_id: str | None) -> Sequence[int]:
    return conn.scalars(select(run.version_id).distinct().where(*[run.dag_id == dag_id] * bool(dag_id))).all()


def list_tags(conn: Connection, selection: Selection) -> Page:
    tags = select(dag_label.c.name).where(dag_label.c.kind == "tag").distinct().subquery()
    return fetch_page(conn, select(tags), selection, dict.fromkeys(("name", "tag_name"), tags.c.name), [tags.c.name])


def runs_by_state(conn: Connection, dag_ids: Collection[str]) -> Sequence[Record]:
    """DAG id, its header, state and count. No ids stand for all."""
    query = select(dag.c.dag_id, version.header, run.state, func.count(run.id))
    query = query.select_from(
        dag.join(dag_version, version.id == dag.c.version_id).outerjoin(dag_run, run.dag_id == dag.c.dag_id)
    )
    query = query.group_by(dag.c.dag_id, version.id, run.state).order_by(dag.c.dag_id)
    return conn.execute(query.where(dag.c.dag_id.in_(dag_ids)) if dag_ids else query).all()


def task_counts(conn: Connection, run_row: int, task_ids: Collection[str] | None = None) -> Sequence[Record]:
    """Task id, state, count, and a sum of try numbers that changes with each retry."""
    query = select(instance.task_id, instance.state, func.count(), func.sum(instance.try_number))
    query = query if task_ids is None else query.where(among(conn, instance.task_id, task_ids))
    return conn.execute(query.where(instance.run == run_row).group_by(instance.task_id, instance.state)).all()


def last_run_row(conn: Connection) -> int:
    return conn.scalar(select(func.max(run.id))) or 0


def runs_of_interest(conn: Connection, dag_id: str | None, after: int, known: Collection[int]) -> Sequence[Record]:
    """Those that are live, newer than a row, or known."""
    wanted = or_(run.end_date.is_(None), run.id > after, among(conn, run.id, known))
    query = select(*run["id", "dag_id", "run_id", "state", "revision"]).where(wanted)
    return conn.execute(query.where(run.dag_id == dag_id) if dag_id else query).all()


def dag_states(conn: Connection, dag_id: str | None) -> Sequence[Record]:
    query = select(*dag.c["dag_id", "is_paused", "is_stale", "version_id"])
    return conn.execute(query.where(dag.c.dag_id == dag_id) if dag_id else query).all()


def live_runs(conn: Connection) -> Sequence[Record]:
    query = select(run.dag_id, run.state, func.count()).where(run.end_date.is_(None))
    return conn.execute(query.group_by(run.dag_id, run.state)).all()


def live_instances(conn: Connection) -> Sequence[Record]:
    query = select(run.dag_id, instance.state, func.count()).join_from(dag_run, task_instance, run.id == instance.run)
    return conn.execute(query.where(run.end_date.is_(None)).group_by(run.dag_id, instance.state)).all()


def last_endings(conn: Connection, since: datetime) -> Sequence[Record]:
    """DAG id, state and the latest end."""
    is_recent: ColumnElement[bool] = run.end_date > since
    query = select(run.dag_id, run.state, func.max(run.end_date)).where(is_recent)
    return conn.execute(query.group_by(run.dag_id, run.state)).all()


def count_import_errors(conn: Connection) -> int:
    return conn.scalar(select(func.count(dag_file.c.error))) or 0


def gpus_held(conn: Connection) -> float:
    return conn.scalar(select(func.sum(attempt.c.gpus)).where(attempt.c.end_date.is_(None))) or 0
