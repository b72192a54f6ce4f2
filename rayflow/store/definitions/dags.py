"""DAGs: which version of each is the latest, whether it is paused or stale, and lists of them."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct
from sqlalchemy import ColumnElement, Connection, case, func, insert, select, update

from rayflow.model.api.selection import Selection
from rayflow.model.states import RunState
from rayflow.store.coordination import outbox
from rayflow.store.db.dialects import json_field
from rayflow.store.db.paging import Fields, Page, Record, fetch_page
from rayflow.store.db.schema import asset_link, dag, dag_file, dag_label, dag_run, dag_version
from rayflow.store.definitions.dag_files import HAS_ERROR, in_bundle
from rayflow.store.definitions.versions import VERSION_COLUMNS


def _of_last_run(column: ColumnElement[Any]) -> ColumnElement[Any]:
    return (
        select(column)
        .where(dag_run.c.dag_id == dag.c.dag_id)
        .order_by(dag_run.c.run_after.desc())
        .limit(1)
        .scalar_subquery()
    )


_IS_RUNNING = dag_run.c.end_date.is_(None) & (dag_run.c.state == RunState.RUNNING)
_DAGS = select(
    dag,
    dag_version.c.header,
    *VERSION_COLUMNS,
    dag_file.c.parsed_at,
    dag_file.c.snapshot_id,
    HAS_ERROR.label("has_error"),
).select_from(
    dag.join(dag_version, dag_version.c.id == dag.c.version_id).outerjoin(dag_file, dag_file.c.file == dag.c.file)
)
_FIELDS: Fields = {
    "dag_id": dag.c.dag_id,
    "team": dag.c.team,
    "paused": dag.c.is_paused,
    "is_stale": dag.c.is_stale,
    "has_import_errors": HAS_ERROR,
    "is_gone": dag.c.is_stale & ~HAS_ERROR,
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


class Registration(Struct, frozen=True):
    """A DAG and its latest version."""

    dag_id: str
    file: str
    is_stale: bool
    version_id: int
    is_paused: bool
    digest: str
    created_at: datetime
    team: str | None


class Launchable(Struct, frozen=True):
    """What a new run of a DAG would be made from."""

    file: str
    is_stale: bool
    version_id: int
    # None when the file is gone.
    snapshot_id: str | None
    error: str | None
    team: str | None


# What a DAG's new runs execute, from `dag_file` and its latest `dag_version`. A large file's DAGs are saved in parts
# and the file last, and meanwhile each new version goes with the code that it came from.
CURRENT_SNAPSHOT = case(
    (dag_version.c.created_at > dag_file.c.parsed_at, dag_version.c.snapshot_id), else_=dag_file.c.snapshot_id
).label("snapshot_id")

_LAUNCHABLE = (
    select(dag.c.file, dag.c.is_stale, dag.c.version_id, CURRENT_SNAPSHOT, dag_file.c.error, dag.c.team)
    .outerjoin_from(dag, dag_file, dag_file.c.file == dag.c.file)
    .outerjoin(dag_version, dag_version.c.id == dag.c.version_id)
)


def launchable(conn: Connection, dag_id: str) -> Launchable | None:
    row = conn.execute(_LAUNCHABLE.where(dag.c.dag_id == dag_id)).first()
    return Launchable(*row) if row else None


def registrations(conn: Connection, dag_ids: Collection[str]) -> dict[str, Registration]:
    version = dag_version.c
    query = (
        select(*dag.c["dag_id", "file", "is_stale", "version_id", "is_paused"], version.digest, version.created_at)
        .add_columns(dag.c.team)
        .join(dag_version, version.id == dag.c.version_id)
        .where(dag.c.dag_id.in_(dag_ids))
    )
    return {row.dag_id: Registration(*row) for row in conn.execute(query)}


def add_dag(conn: Connection, dag_id: str, file: str, *, is_paused: bool) -> None:
    """Insert a DAG, which must get its first version in the same transaction."""
    conn.execute(
        insert(dag), {"dag_id": dag_id, "file": file, "version_id": 0, "is_paused": is_paused, "is_stale": True}
    )


def activate(conn: Connection, dag_id: str, file: str, version_id: int, team: str | None = None) -> None:
    values = {"file": file, "version_id": version_id, "is_stale": False, "team": team}
    conn.execute(update(dag).where(dag.c.dag_id == dag_id).values(values))
    outbox.send(conn, outbox.Subject.DAG, [dag_id])


def set_paused(conn: Connection, dag_id: str, is_paused: bool) -> bool:
    """Pause or unpause a DAG, and return False if there is none of that id."""
    found = conn.scalars(update(dag).where(dag.c.dag_id == dag_id).values(is_paused=is_paused).returning(dag.c.dag_id))
    outbox.send(conn, outbox.Subject.DAG, dag_ids := found.all())
    return bool(dag_ids)


def get_dag(conn: Connection, dag_id: str) -> Record | None:
    return conn.execute(_DAGS.where(dag.c.dag_id == dag_id)).first()


def ids_near(conn: Connection, dag_id: str, most: int) -> list[str]:
    """Return some DAG ids that begin or end as the given one does."""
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
    """Return a page of DAGs. Each of `labels` is a kind, "tag" or "owner", and names of which a DAG must have one."""
    query = _DAGS.where(*(_has_label(kind, names) for kind, names in labels))
    if bundle:
        query = query.where(in_bundle(dag.c.file, bundle))
    return fetch_page(conn, query, selection, _FIELDS, [dag.c.dag_id])


def _has_label(kind: str, names: Collection[str]) -> ColumnElement[bool]:
    return dag.c.dag_id.in_(select(dag_label.c.dag_id).where(dag_label.c.kind == kind, dag_label.c.name.in_(names)))


def list_tags(conn: Connection, selection: Selection) -> Page:
    tags = select(dag_label.c.name).where(dag_label.c.kind == "tag").distinct().subquery()
    return fetch_page(conn, select(tags), selection, dict.fromkeys(("name", "tag_name"), tags.c.name), [tags.c.name])


def dag_states(conn: Connection, dag_id: str | None) -> Sequence[Record]:
    query = select(*dag.c["dag_id", "is_paused", "is_stale", "version_id"])
    return conn.execute(query.where(dag.c.dag_id == dag_id) if dag_id else query).all()


def with_watchers(conn: Connection) -> Sequence[Record]:
    """The header and snapshot of each active DAG whose schedule may have an asset with watchers."""
    on_assets = select(asset_link.c.dag_id).where(asset_link.c.role == "schedule")
    query = (
        select(dag_version.c.header, CURRENT_SNAPSHOT, dag.c.team)
        .join_from(dag, dag_version, dag_version.c.id == dag.c.version_id)
        .join(dag_file, dag_file.c.file == dag.c.file)
        .where(dag.c.dag_id.in_(on_assets), ~dag.c.is_paused, ~dag.c.is_stale)
    )
    return conn.execute(query.where(dag_version.c.header.contains('"watchers":')).order_by(dag.c.dag_id)).all()
