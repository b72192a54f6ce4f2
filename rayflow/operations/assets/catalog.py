"""Reading assets and their aliases."""

import json
import zlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from rayflow.model.access import Reach
from rayflow.model.api.rest_assets import (
    Asset,
    AssetAlias,
    AssetWatcher,
    DagLink,
    LastEvent,
    TaskLink,
)
from rayflow.model.api.selection import Selection
from rayflow.model.assets import AssetRef, AssetSpec, leaves_of
from rayflow.model.errors import ConflictError, NotFoundError
from rayflow.model.masking import redact_text
from rayflow.operations.lookups import missing
from rayflow.operations.xcoms import values
from rayflow.store.assets import asset_catalog, asset_events, asset_links
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.definitions import versions


def find_asset(conn: Connection, asset_id: int) -> Record:
    return asset_catalog.get_asset(conn, asset_id) or missing("asset with the id", asset_id)


def show_asset(conn: Connection, asset_id: int) -> Asset:
    return _describe(conn, [find_asset(conn, asset_id)])[0]


def list_assets(
    conn: Connection, selection: Selection, dag_ids: Collection[str] = (), *, only_active: bool = True
) -> tuple[list[Asset], int]:
    rows, total = asset_catalog.list_assets(conn, selection, dag_ids, only_active=only_active)
    return _describe(conn, rows), total


def list_aliases(conn: Connection, selection: Selection) -> tuple[list[AssetAlias], int]:
    rows, total = asset_catalog.list_aliases(conn, selection)
    return [_describe_alias(row.name) for row in rows], total


def show_alias(conn: Connection, alias_id: int) -> AssetAlias:
    aliases, _ = list_aliases(conn, Selection())
    return next((alias for alias in aliases if alias.id == alias_id), None) or missing("alias with the id", alias_id)


def _describe(conn: Connection, rows: Sequence[Record]) -> list[Asset]:
    ids = [row.id for row in rows]
    links, aliases = defaultdict(list), defaultdict(list)
    for link in asset_links.links_to(conn, list({key for row in rows for key in _keys(row)})):
        links[link.key].append(link)
    for asset_id, name in asset_catalog.aliases_of(conn, ids):
        aliases[asset_id].append(_describe_alias(name))
    last = {event.asset_id: event for event in asset_events.last_events(conn, ids)}

    def describe(row: Record) -> Asset:
        own = {(link.role, link.dag_id, link.task_id): link for key in _keys(row) for link in links[key]}.values()
        consumers = [link for link in own if link.role == "schedule"]
        event = last.get(row.id)
        return Asset(
            id=row.id,
            name=redact_text(row.name),
            uri=redact_text(row.uri),
            group=row.group,
            extra=shown_extra(row.extra),
            created_at=row.created_at,
            updated_at=max([row.created_at, *(link.created_at for link in own)]),
            scheduled_dags=[DagLink(**_link(link)) for link in consumers],
            producing_tasks=[TaskLink(**_link(one), task_id=one.task_id) for one in own if one.role == "outlet"],
            consuming_tasks=[TaskLink(**_link(one), task_id=one.task_id) for one in own if one.role == "inlet"],
            aliases=aliases[row.id],
            watchers=_watchers(conn, row.name, consumers),
            last_asset_event=LastEvent(id=event.id, timestamp=event.at) if event else None,
        )

    return list(map(describe, rows))


def _describe_alias(name: str) -> AssetAlias:
    return AssetAlias(id=zlib.crc32(name.encode()), name=name)


def producer_of(conn: Connection, asset_id: int) -> str:
    """Return the one DAG that has the asset as an outlet."""
    row = find_asset(conn, asset_id)
    dag_ids: list[str] = sorted({one.dag_id for one in asset_links.links_to(conn, _keys(row)) if one.role == "outlet"})
    if not dag_ids:
        raise NotFoundError(f"No DAG has the asset {row.name!r} as an outlet")
    if len(dag_ids) > 1:
        raise ConflictError(f"Several DAGs make the asset {row.name!r}, so trigger one of them: {', '.join(dag_ids)}")
    return dag_ids[0]


def foreign_link(conn: Connection, reach: Reach, row: Record) -> Record | None:
    """Return a link to an asset if only other teams' DAGs make it or, when no DAG makes it, only theirs use it."""
    links = asset_links.links_to(conn, _keys(row))
    deciding = [link for link in links if link.role == "outlet"] or links
    return None if any(reach.owns(link.team) for link in deciding) else next(iter(deciding), None)


def shown_extra(extra: str) -> Any:
    return json.loads(values.shown(None, extra))


def _keys(row: Record) -> list[str]:
    return [AssetRef("name", row.name).key, AssetRef("uri", row.uri).key]


def _link(link: Record) -> dict[str, Any]:
    return {"dag_id": link.dag_id, "created_at": link.created_at, "updated_at": link.created_at}


def _watchers(conn: Connection, name: str, consumers: Sequence[Record]) -> list[AssetWatcher]:
    found = {}
    for link in consumers:
        condition = versions.get_spec(conn, link.version_id).header.schedule.assets
        if condition is None:
            continue
        for leaf in leaves_of(condition):
            if isinstance(leaf, AssetSpec) and leaf.name == name:
                for watcher, trigger in leaf.watchers.items():
                    trigger_id = zlib.crc32(f"{name}/{watcher}/{trigger.classpath}".encode())
                    found[watcher] = AssetWatcher(name=watcher, trigger_id=trigger_id, created_date=link.created_at)
    return list(found.values())
