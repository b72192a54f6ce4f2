"""Assets and their aliases."""

from collections.abc import Collection, Sequence
from datetime import datetime

import msgspec
from sqlalchemy import ColumnElement, Connection, func, literal, select, union

from rayflow.model.api.selection import Selection
from rayflow.model.assets import AssetLike, AssetRef, AssetSpec
from rayflow.store.db import dialects
from rayflow.store.db.dialects import chunks
from rayflow.store.db.paging import Fields, Page, Record, fetch_page
from rayflow.store.db.schema import (
    asset,
    asset_event,
    asset_event_alias,
    asset_link,
    dag,
)

link, event = asset_link.c, asset_event.c
ALIAS = "alias:"

_ASSET_FIELDS: Fields = {name: asset.c[name] for name in ("id", "name", "uri", "created_at")} | {
    "updated_at": asset.c.created_at
}


def get_asset(conn: Connection, asset_id: int) -> Record | None:
    return conn.execute(select(asset).where(asset.c.id == asset_id)).first()


def list_assets(conn: Connection, selection: Selection, dag_ids: Collection[str], *, only_active: bool) -> Page:
    """Return a page of assets: all, the active ones, or those that some DAGs use.

    An asset is active while a DAG refers to it, or to an alias through which it has had an event.
    """
    query = select(asset)
    if dag_ids or only_active:
        keys = select(link.key).join(dag).where(link.dag_id.in_(dag_ids) if dag_ids else ~dag.c.is_stale)
        aliased = select(event.asset_id).join(asset_event_alias).where((ALIAS + asset_event_alias.c.alias).in_(keys))
        query = query.where(
            ("name:" + asset.c.name).in_(keys) | ("uri:" + asset.c.uri).in_(keys) | asset.c.id.in_(aliased)
        )
    return fetch_page(conn, query, selection, _ASSET_FIELDS, [asset.c.id])


def aliases_of(conn: Connection, asset_ids: Sequence[int]) -> list[Record]:
    query = select(event.asset_id, asset_event_alias.c.alias).join(asset_event_alias).distinct().order_by("alias")
    return [row for some in chunks(asset_ids) for row in conn.execute(query.where(event.asset_id.in_(some)))]


def list_aliases(conn: Connection, selection: Selection) -> Page:
    declared = select(func.substr(link.key, len(ALIAS) + 1).label("name")).where(link.key.startswith(literal(ALIAS)))
    names = union(declared, select(asset_event_alias.c.alias)).subquery()
    return fetch_page(conn, select(names), selection, {"name": names.c.name, "id": names.c.name}, [names.c.name])


def find_or_add(conn: Connection, wanted: AssetLike, now: datetime) -> Record:
    """Return an asset's row, and insert it if there is none. An undeclared asset begins with its first event."""
    spec = wanted if isinstance(wanted, AssetSpec) else AssetSpec(wanted.value, wanted.value)
    named = asset.c.name == spec.name
    query = select(asset).order_by(asset.c.id)
    if found := conn.execute(query.where(named if wanted.key == spec.key else asset.c.uri == spec.uri)).first():
        return found
    extra = msgspec.json.encode(spec.extra).decode()
    row = {"name": spec.name, "uri": spec.uri, "group": spec.group, "extra": extra, "created_at": now}
    conn.execute(dialects.insert(conn, asset).on_conflict_do_nothing(), row)
    return conn.execute(query.where(named)).one()


def find_asset(conn: Connection, ref: AssetRef) -> AssetSpec | None:
    query = select(*asset.c["name", "uri", "group", "extra"]).where(is_asset(ref)).order_by(asset.c.id)
    row = conn.execute(query).first()
    return AssetSpec(row.name, row.uri, row.group, msgspec.json.decode(row.extra)) if row else None


def is_asset(ref: AssetRef) -> ColumnElement[bool]:
    return (asset.c.uri if ref.by == "uri" else asset.c.name) == ref.value
