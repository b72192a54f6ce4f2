"""Showing assets and their events, posting events, and running the DAG that makes an asset."""

import json
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from rayflow.model.api.rest_assets import (
    Asset,
    AssetAlias,
    AssetEvent,
    AssetWatcher,
    DagLink,
    LastEvent,
    StartedRun,
    TaskLink,
)
from rayflow.model.api.selection import Condition, Selection
from rayflow.model.assets import AssetRef, AssetSpec, AssetUpdate, EventSource, leaves_of
from rayflow.model.errors import ConflictError, InvalidError, NotFoundError
from rayflow.model.masking import redact_text
from rayflow.operations.lookups import missing
from rayflow.operations.secrets.cipher import Cipher
from rayflow.operations.xcoms import values
from rayflow.store.assets import asset_catalog, asset_events, asset_links
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.definitions import versions

LARGEST_EXTRA = 2**20


def find_asset(conn: Connection, asset_id: int) -> Record:
    return asset_catalog.get_asset(conn, asset_id) or missing("asset with the id", asset_id)


def describe_assets(conn: Connection, rows: Sequence[Record]) -> list[Asset]:
    ids = [row.id for row in rows]
    links, aliases = defaultdict(list), defaultdict(list)
    for link in asset_links.links_to(conn, list({key for row in rows for key in _keys(row)})):
        links[link.key].append(link)
    for asset_id, name in asset_catalog.aliases_of(conn, ids):
        aliases[asset_id].append(describe_alias(name))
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
            extra=_shown(row.extra),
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


def describe_alias(name: str) -> AssetAlias:
    return AssetAlias(id=zlib.crc32(name.encode()), name=name)


def describe_events(conn: Connection, rows: Sequence[Record]) -> list[AssetEvent]:
    started = defaultdict(list)
    for run in asset_events.runs_started_by(conn, [row.id for row in rows]):
        started[run.event_id].append(
            StartedRun(
                dag_id=run.dag_id,
                run_id=run.run_id,
                state=run.state,
                logical_date=run.logical_date,
                data_interval_start=run.data_interval_start,
                data_interval_end=run.data_interval_end,
                start_date=run.start_date or run.queued_at,
                end_date=run.end_date,
            )
        )
    return [
        AssetEvent(
            id=row.id,
            asset_id=row.asset_id,
            name=redact_text(row.name),
            uri=redact_text(row.uri),
            group=row.group,
            extra=_shown(row.extra),
            source_dag_id=row.source_dag_id,
            source_run_id=row.source_run_id,
            source_task_id=row.source_task_id,
            source_map_index=row.source_map_index,
            timestamp=row.at,
            created_dagruns=started[row.id],
        )
        for row in rows
    ]


def post_event(conn: Connection, cipher: Cipher, asset_id: int, extra: Mapping[str, Any]) -> AssetEvent:
    # Airflow adds the same key, and DAGs test for it.
    text = msgspec.json.encode({**extra, "from_rest_api": True}).decode()
    if len(text) > LARGEST_EXTRA:
        raise InvalidError(f"An event's extra can have {LARGEST_EXTRA:,} characters, and this has {len(text):,}")
    stored = values.posted(conn, cipher, text, None, "the extra of an event that was posted through the API")
    update = AssetUpdate(AssetRef("name", find_asset(conn, asset_id).name), stored)
    (event_id,) = asset_events.record(conn, [(update, EventSource())], datetime.now(UTC))
    return describe_events(conn, asset_events.list_events(conn, Selection([Condition("id", "is", event_id)])).rows)[0]


def producer_of(conn: Connection, asset_id: int) -> str:
    """The one DAG that has the asset as an outlet."""
    row = find_asset(conn, asset_id)
    dag_ids: list[str] = sorted({one.dag_id for one in asset_links.links_to(conn, _keys(row)) if one.role == "outlet"})
    if not dag_ids:
        raise NotFoundError(f"No DAG has the asset {row.name!r} as an outlet")
    if len(dag_ids) > 1:
        raise ConflictError(f"Several DAGs make the asset {row.name!r}, so trigger one of them: {', '.join(dag_ids)}")
    return dag_ids[0]


def _shown(extra: str) -> Any:
    return json.loads(values.shown(None, extra))


def _keys(row: Record) -> list[str]:
    return [AssetRef("name", row.name).key, AssetRef("uri", row.uri).key]


def _link(link: Record) -> dict[str, Any]:
    return {"dag_id": link.dag_id, "created_at": link.created_at, "updated_at": link.created_at}


def _watchers(conn: Connection, name: str, consumers: Sequence[Record]) -> list[AssetWatcher]:
    found = {}
    for link in consumers:
        condition = versions.get_spec(conn, link.version_id).header.schedule.assets
        for leaf in leaves_of(condition) if condition else ():
            for watcher, trigger in leaf.watchers.items() if isinstance(leaf, AssetSpec) and leaf.name == name else ():
                trigger_id = zlib.crc32(f"{name}/{watcher}/{trigger.classpath}".encode())
                found[watcher] = AssetWatcher(name=watcher, trigger_id=trigger_id, created_date=link.created_at)
    return list(found.values())
