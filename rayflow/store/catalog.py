"""Reading DAGs and import errors, for people."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, select

from rayflow.model.states import RunState
from rayflow.store.db.dialects import json_field
from rayflow.store.db.paging import Fields, Page, Record, Selection, fetch_page
from rayflow.store.db.schema import dag, dag_file, dag_label, dag_run, dag_version
from rayflow.store.definitions.dags import in_bundle

_OWNER = dag.alias("owner")
# What a reply says of a version, wherever one is joined.
VERSION_COLUMNS = (
    dag_version.c.number.label("version_number"),
    dag_version.c.created_at.label("version_created_at"),
    dag_version.c.snapshot_id.label("version_snapshot_id"),
    *dag_version.c["author", "git_commit", "git_dirty"],
    select(_OWNER.c.file).where(_OWNER.c.dag_id == dag_version.c.dag_id).scalar_subquery().label("version_file"),
)


def _of_last_run(column: ColumnElement[Any]) -> ColumnElement[Any]:
    return (
        select(column)
        .where(dag_run.c.dag_id == dag.c.dag_id)
        .order_by(dag_run.c.run_after.desc())
        .limit(1)
        .scalar_subquery()
    )


_HAS_ERROR = dag_file.c.error.is_not(None)
_IS_RUNNING = dag_run.c.end_date.is_(None) & (dag_run.c.state == RunState.RUNNING)
_DAGS = select(
    dag,
    dag_version.c.header,
    *VERSION_COLUMNS,
    dag_file.c.parsed_at,
    dag_file.c.snapshot_id,
    _HAS_ERROR.label("has_error"),
).select_from(
    dag.join(dag_version, dag_version.c.id == dag.c.version_id).outerjoin(dag_file, dag_file.c.file == dag.c.file)
)
_DAG_FIELDS: Fields = {
    "dag_id": dag.c.dag_id,
    "paused": dag.c.is_paused,
    "is_stale": dag.c.is_stale,
    "has_import_errors": _HAS_ERROR,
    "is_gone": dag.c.is_stale & ~_HAS_ERROR,
    "is_running": dag.c.dag_id.in_(select(dag_run.c.dag_id).where(_IS_RUNNING)),
    "id_and_name": dag.c.dag_id + " " + func.coalesce(json_field(dag_version.c.header, "display_name"), ""),
    "next_dagrun": dag.c.next_interval_start,
    "dag_display_name": func.coalesce(json_field(dag_version.c.header, "display_name"), dag.c.dag_id),
    "bundle_version": dag_file.c.snapshot_id,
    "last_dag_run_state": _of_last_run(dag_run.c.state),
    "last_run_state": _of_last_run(dag_run.c.state),
    "last_run_start_date": _of_last_run(dag_run.c.start_date),
    "last_parsed_time": dag_file.c.parsed_at,
}
_ERROR_FIELDS: Fields = {"id": dag_file.c.file, "filename": dag_file.c.file, "timestamp": dag_file.c.parsed_at}


def get_dag(conn: Connection, dag_id: str) -> Record | None:
    return conn.execute(_DAGS.where(dag.c.dag_id == dag_id)).first()


def ids_near(conn: Connection, dag_id: str, most: int) -> list[str]:
    """Some of those that begin or end as the given one does."""
    is_near = dag.c.dag_id.istartswith(dag_id[:3], autoescape=True) | dag.c.dag_id.iendswith(
        dag_id[-3:], autoescape=True
    )
    return list(conn.scalars(select(dag.c.dag_id).where(is_near).limit(most)))


def list_dags(
    conn: Connection,
    selection: Selection,
    labels: Collection[tuple[str, Collection[str]]] = (),
    bundle: str | None = None,
) -> Page:
    """Each of `labels` is a kind, "tag" or "owner", and names of which a DAG must have one."""
    query = _DAGS.where(*(_has_label(kind, names) for kind, names in labels))
    query = query.where(in_bundle(dag.c.file, bundle)) if bundle else query
    return fetch_page(conn, query, selection, _DAG_FIELDS, [dag.c.dag_id])


def _has_label(kind: str, names: Collection[str]) -> ColumnElement[bool]:
    return dag.c.dag_id.in_(select(dag_label.c.dag_id).where(dag_label.c.kind == kind, dag_label.c.name.in_(names)))


def list_import_errors(conn: Connection, selection: Selection, bundle: str | None = None) -> Page:
    query = select(dag_file).where(_HAS_ERROR, *[in_bundle(dag_file.c.file, bundle)] if bundle else ())
    return fetch_page(conn, query, selection, _ERROR_FIELDS, [dag_file.c.file])
