"""Assets, their aliases and events, and the events that wait to start runs."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request

from rayflow.model.api import rest
from rayflow.model.api.rest_assets import Asset, AssetAlias, AssetEvent, QueuedEvent
from rayflow.model.api.selection import Selection
from rayflow.model.errors import NotFoundError
from rayflow.model.states import RunType
from rayflow.operations.assets import catalog
from rayflow.operations.lookups import find_dag, find_run, missing
from rayflow.operations.specs import SpecReader
from rayflow.server.api.inputs import Body, Id, Listing, MapIndex, Moment, Pattern, Words
from rayflow.server.api.runs.dag_runs import TriggerBody, start_run
from rayflow.server.services import Context, Services
from rayflow.store.assets import asset_catalog, asset_events, asset_queue
from rayflow.store.db.database import Connection

router = APIRouter(tags=["Asset"])

NOTHING_QUEUED = "No such event is queued"


class NamedListing(Listing):
    name_pattern: Pattern | None = None


class AssetListing(NamedListing):
    special = ("dag_ids", "only_active")

    name: str | None = None
    uri: str | None = None
    uri_pattern: Pattern | None = None
    dag_ids: Words = []
    only_active: bool = True


class EventListing(NamedListing):
    asset_id: Id | None = None
    source_dag_id: str | None = None
    source_run_id: str | None = None
    source_task_id: str | None = None
    source_map_index: MapIndex | None = None
    timestamp_gte: Moment | None = None
    timestamp_gt: Moment | None = None
    timestamp_lte: Moment | None = None
    timestamp_lt: Moment | None = None


class EventBody(Body):
    asset_id: Id
    extra: dict[str, Any] = {}
    partition_key: None = None
    access_control: None = None


@dataclass
class Assets:
    assets: list[Asset]
    total_entries: int


@dataclass
class Aliases:
    asset_aliases: list[AssetAlias]
    total_entries: int


@dataclass
class Events:
    asset_events: list[AssetEvent]
    total_entries: int


@dataclass
class QueuedEvents:
    queued_events: list[QueuedEvent]
    total_entries: int


@router.get("/assets")
def get_assets(services: Context, query: Annotated[AssetListing, Query()]) -> Assets:
    with services.database.read() as conn:
        selection = query.selection(services)
        rows, total = asset_catalog.list_assets(conn, selection, query.dag_ids, only_active=query.only_active)
        return Assets(catalog.describe_assets(conn, rows), total)


@router.get("/assets/aliases")
def get_asset_aliases(services: Context, query: Annotated[NamedListing, Query()]) -> Aliases:
    with services.database.read() as conn:
        rows, total = asset_catalog.list_aliases(conn, query.selection(services))
    return Aliases([catalog.describe_alias(row.name) for row in rows], total)


@router.get("/assets/aliases/{asset_alias_id}")
def get_asset_alias(services: Context, asset_alias_id: int) -> AssetAlias:
    with services.database.read() as conn:
        aliases = (catalog.describe_alias(row.name) for row in asset_catalog.list_aliases(conn, Selection()).rows)
    found = (alias for alias in aliases if alias.id == asset_alias_id)
    return next(found, None) or missing("alias with the id", asset_alias_id)


@router.get("/assets/events")
def get_asset_events(services: Context, query: Annotated[EventListing, Query()]) -> Events:
    with services.database.read() as conn:
        rows, total = asset_events.list_events(conn, query.selection(services))
        return Events(catalog.describe_events(conn, rows), total)


@router.post("/assets/events")
def create_asset_event(services: Context, body: EventBody) -> AssetEvent:
    with services.database.write() as conn:
        return catalog.post_event(conn, services.secrets_store, body.asset_id, body.extra)


@router.get("/assets/{asset_id}")
def get_asset(services: Context, asset_id: Id) -> Asset:
    with services.database.read() as conn:
        return catalog.describe_assets(conn, [catalog.find_asset(conn, asset_id)])[0]


@router.post("/assets/{asset_id}/materialize")
def materialize_asset(services: Context, http: Request, asset_id: Id, body: TriggerBody | None = None) -> rest.DagRun:
    with services.database.read() as conn:
        dag_id = catalog.producer_of(conn, asset_id)
    return start_run(services, http.auth, dag_id, body or TriggerBody(), RunType.ASSET_MATERIALIZATION)


@router.get("/dags/{dag_id}/dagRuns/{dag_run_id}/upstreamAssetEvents", tags=["DagRun"])
def get_upstream_asset_events(services: Context, dag_id: str, dag_run_id: str) -> Events:
    with services.database.read() as conn:
        rows, total = asset_events.list_events(conn, Selection(), started=find_run(conn, dag_id, dag_run_id).id)
        return Events(catalog.describe_events(conn, rows), total)


@router.get("/assets/{asset_id}/queuedEvents")
def get_asset_queued_events(services: Context, asset_id: Id, before: Moment | None = None) -> QueuedEvents:
    return _queued(services, None, asset_id, before)


@router.get("/dags/{dag_id}/assets/queuedEvents")
def get_dag_asset_queued_events(services: Context, dag_id: str, before: Moment | None = None) -> QueuedEvents:
    return _queued(services, dag_id, None, before)


@router.get("/dags/{dag_id}/assets/{asset_id}/queuedEvents")
def get_dag_asset_queued_event(
    services: Context, dag_id: str, asset_id: Id, before: Moment | None = None
) -> QueuedEvent:
    if not (found := _queued(services, dag_id, asset_id, before).queued_events):
        raise NotFoundError(NOTHING_QUEUED)
    return found[0]


@router.delete("/assets/{asset_id}/queuedEvents", status_code=204)
def delete_asset_queued_events(services: Context, asset_id: Id, before: Moment | None = None) -> None:
    _unqueue(services, None, asset_id, before)


@router.delete("/dags/{dag_id}/assets/queuedEvents", status_code=204)
def delete_dag_asset_queued_events(services: Context, dag_id: str, before: Moment | None = None) -> None:
    _unqueue(services, dag_id, None, before)


@router.delete("/dags/{dag_id}/assets/{asset_id}/queuedEvents", status_code=204)
def delete_dag_asset_queued_event(services: Context, dag_id: str, asset_id: Id, before: Moment | None = None) -> None:
    _unqueue(services, dag_id, asset_id, before)


def _queued(services: Services, dag_id: str | None, asset_id: int | None, before: datetime | None) -> QueuedEvents:
    with services.database.read() as conn:
        _check_path(conn, dag_id, asset_id)
        name = SpecReader(conn).dag_name
        events = [
            QueuedEvent(
                dag_id=row.dag_id, dag_display_name=name(row.version_id), asset_id=row.asset_id, created_at=row.at
            )
            for row in asset_queue.list_queued(conn, dag_id, asset_id, before)
        ]
    return QueuedEvents(events, len(events))


def _unqueue(services: Services, dag_id: str | None, asset_id: int | None, before: datetime | None) -> None:
    with services.database.write() as conn:
        _check_path(conn, dag_id, asset_id)
        if not asset_queue.unqueue(conn, dag_id, asset_id, before):
            raise NotFoundError(NOTHING_QUEUED)


def _check_path(conn: Connection, dag_id: str | None, asset_id: int | None) -> None:
    if dag_id is not None:
        find_dag(conn, dag_id)
    if asset_id is not None:
        catalog.find_asset(conn, asset_id)
