"""Reading assets, their aliases and their events, for people."""

from collections.abc import Collection, Sequence
from datetime import datetime

from sqlalchemy import ColumnElement, Connection, delete, func, literal, select, union

from rayflow.store.db.dialects import chunks
from rayflow.store.db.paging import Fields, Page, Record, Selection, fetch_page
from rayflow.store.db.schema import (
    asset,
    asset_event,
    asset_event_alias,
    asset_link,
    asset_queue,
    dag,
    dag_run,
    dag_version,
    run_event,
)

link, event = asset_link.c, asset_event.c
ALIAS = "alias:"

_ASSET_FIELDS: Fields = {name: asset.c[name] for name in ("id", "name", "uri", "created_at")} | {
    "updated_at": asset.c.created_at
}
_EVENTS = select(asset_event, *asset.c["name", "uri", "group"]).join_from(asset_event, asset)
_EVENT_FIELDS: Fields = {
    "timestamp": event.at,
    "name": asset.c.name,
    **{column.name: column for column in event if column.name.startswith("source_") or column.name.endswith("id")},
}


def get_asset(conn: Connection, asset_id: int) -> Record | None:
    return conn.execute(select(asset).where(asset.c.id == asset_id)).first()


def list_assets(conn: Connection, selection: Selection, dag_ids: Collection[str], *, only_active: bool) -> Page:
    """An asset is active while a DAG refers to it, or to an alias through which it has had an event."""
    query = select(asset)
    if dag_ids or only_active:
        keys = select(link.key).join(dag).where(link.dag_id.in_(dag_ids) if dag_ids else ~dag.c.is_stale)
        aliased = select(event.asset_id).join(asset_event_alias).where((ALIAS + asset_event_alias.c.alias).in_(keys))
        query = query.where(
            ("name:" + asset.c.name).in_(keys) | ("uri:" + asset.c.uri).in_(keys) | asset.c.id.in_(aliased)
        )
    return fetch_page(conn, query, selection, _ASSET_FIELDS, [asset.c.id])


def links_to(conn: Connection, keys: Sequence[str]) -> list[Record]:
    """Each with the version that made it."""
    query = select(asset_link, dag.c.version_id, dag_version.c.created_at).join_from(asset_link, dag)
    query = query.join(dag_version, dag_version.c.id == dag.c.version_id).where(~dag.c.is_stale)
    ordered = query.order_by(link.dag_id, link.task_id)
    return [row for some in chunks(keys) for row in conn.execute(ordered.where(link.key.in_(some)))]


def aliases_of(conn: Connection, asset_ids: Sequence[int]) -> list[Record]:
    query = select(event.asset_id, asset_event_alias.c.alias).join(asset_event_alias).distinct().order_by("alias")
    return [row for some in chunks(asset_ids) for row in conn.execute(query.where(event.asset_id.in_(some)))]


def last_events(conn: Connection, asset_ids: Sequence[int]) -> list[Record]:
    own = asset_event.alias()
    latest = select(select(func.max(own.c.id)).where(own.c.asset_id == asset.c.id).scalar_subquery())
    queries = (latest.select_from(asset).where(asset.c.id.in_(some)) for some in chunks(asset_ids))
    return [row for ids in queries for row in conn.execute(select(asset_event).where(event.id.in_(ids)))]


def list_aliases(conn: Connection, selection: Selection) -> Page:
    declared = select(func.substr(link.key, len(ALIAS) + 1).label("name")).where(link.key.startswith(literal(ALIAS)))
    names = union(declared, select(asset_event_alias.c.alias)).subquery()
    return fetch_page(conn, select(names), selection, {"name": names.c.name, "id": names.c.name}, [names.c.name])


def list_events(conn: Connection, selection: Selection, *, started: int | None = None) -> Page:
    """With `started`, only those that started that run."""
    query = _EVENTS.join(run_event, run_event.c.event_id == event.id).where(run_event.c.run == started)
    return fetch_page(conn, _EVENTS if started is None else query, selection, _EVENT_FIELDS, [event.id])


def runs_started_by(conn: Connection, event_ids: Sequence[int]) -> list[Record]:
    query = select(run_event.c.event_id, dag_run).join_from(run_event, dag_run).order_by(dag_run.c.id)
    return [row for some in chunks(event_ids) for row in conn.execute(query.where(run_event.c.event_id.in_(some)))]


def queued(conn: Connection, dag_id: str | None, asset_id: int | None, before: datetime | None) -> Sequence[Record]:
    """One row for each DAG and asset, with the time of its first event."""
    groups = (dag.c.dag_id, event.asset_id, dag.c.version_id)
    query = select(*groups, func.min(event.at).label("at")).select_from(asset_queue.join(dag).join(asset_event))
    return conn.execute(query.where(*_queued(dag_id, asset_id, before)).group_by(*groups).order_by(*groups)).all()


def unqueue(conn: Connection, dag_id: str | None, asset_id: int | None, before: datetime | None) -> bool:
    """False if there was nothing to remove."""
    return bool(conn.execute(delete(asset_queue).where(*_queued(dag_id, asset_id, before))).rowcount)


def _queued(dag_id: str | None, asset_id: int | None, before: datetime | None) -> list[ColumnElement[bool]]:
    own = asset_event.alias()
    events = select(own.c.id).where(own.c.id == asset_queue.c.event_id).correlate(asset_queue)
    events = events if asset_id is None else events.where(own.c.asset_id == asset_id)
    events = events if before is None else events.where(own.c.at < before)
    return [events.exists(), *([] if dag_id is None else [asset_queue.c.dag_id == dag_id])]
