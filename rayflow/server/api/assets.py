"""Assets, their aliases and events, and the events that wait to start runs."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request

from rayflow.model.access import Reach
from rayflow.model.api import rest
from rayflow.model.api.rest_assets import Asset, AssetAlias, AssetEvent, QueuedEvent
from rayflow.model.states import RunType
from rayflow.operations.assets import catalog, events
from rayflow.server.api.runs.dag_runs import TriggerBody, start_run
from rayflow.server.auth.team_guard import checks_team
from rayflow.server.inputs import Body, Id, Listing, MapIndex, Moment, Pattern, Words
from rayflow.server.services import Services, ServicesDep

router = APIRouter(tags=["Asset"])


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
def get_assets(services: ServicesDep, query: Annotated[AssetListing, Query()]) -> Assets:
    with services.database.read() as conn:
        return Assets(
            *catalog.list_assets(conn, query.selection(services), query.dag_ids, only_active=query.only_active)
        )


@router.get("/assets/aliases")
def get_asset_aliases(services: ServicesDep, query: Annotated[NamedListing, Query()]) -> Aliases:
    with services.database.read() as conn:
        return Aliases(*catalog.list_aliases(conn, query.selection(services)))


@router.get("/assets/aliases/{asset_alias_id}")
def get_asset_alias(services: ServicesDep, asset_alias_id: int) -> AssetAlias:
    with services.database.read() as conn:
        return catalog.show_alias(conn, asset_alias_id)


@router.get("/assets/events")
def get_asset_events(services: ServicesDep, query: Annotated[EventListing, Query()]) -> Events:
    with services.database.read() as conn:
        return Events(*events.list_events(conn, query.selection(services)))


@router.post("/assets/events")
@checks_team
def create_asset_event(services: ServicesDep, http: Request, body: EventBody) -> AssetEvent:
    with services.database.write() as conn:
        return events.post_event(conn, services.secrets_store, http.auth.reach, body.asset_id, body.extra)


@router.get("/assets/{asset_id}")
def get_asset(services: ServicesDep, asset_id: Id) -> Asset:
    with services.database.read() as conn:
        return catalog.show_asset(conn, asset_id)


@router.post("/assets/{asset_id}/materialize")
@checks_team
def materialize_asset(
    services: ServicesDep, http: Request, asset_id: Id, body: TriggerBody | None = None
) -> rest.DagRun:
    with services.database.read() as conn:
        dag_id = catalog.producer_of(conn, asset_id)
    return start_run(services, http.auth, dag_id, body or TriggerBody(), RunType.ASSET_MATERIALIZATION)


@router.get("/dags/{dag_id}/dagRuns/{dag_run_id}/upstreamAssetEvents", tags=["DagRun"])
def get_upstream_asset_events(services: ServicesDep, dag_id: str, dag_run_id: str) -> Events:
    with services.database.read() as conn:
        found = events.list_upstream_events(conn, dag_id, dag_run_id)
    return Events(found, len(found))


@router.get("/assets/{asset_id}/queuedEvents")
def get_asset_queued_events(services: ServicesDep, asset_id: Id, before: Moment | None = None) -> QueuedEvents:
    return _queued(services, None, asset_id, before)


@router.get("/dags/{dag_id}/assets/queuedEvents")
def get_dag_asset_queued_events(services: ServicesDep, dag_id: str, before: Moment | None = None) -> QueuedEvents:
    return _queued(services, dag_id, None, before)


@router.get("/dags/{dag_id}/assets/{asset_id}/queuedEvents")
def get_dag_asset_queued_event(
    services: ServicesDep, dag_id: str, asset_id: Id, before: Moment | None = None
) -> QueuedEvent:
    with services.database.read() as conn:
        return events.show_queued(conn, dag_id, asset_id, before)


@router.delete("/assets/{asset_id}/queuedEvents", status_code=204)
@checks_team
def delete_asset_queued_events(
    services: ServicesDep, http: Request, asset_id: Id, before: Moment | None = None
) -> None:
    _unqueue(services, http.auth.reach, None, asset_id, before)


@router.delete("/dags/{dag_id}/assets/queuedEvents", status_code=204)
def delete_dag_asset_queued_events(
    services: ServicesDep, http: Request, dag_id: str, before: Moment | None = None
) -> None:
    _unqueue(services, http.auth.reach, dag_id, None, before)


@router.delete("/dags/{dag_id}/assets/{asset_id}/queuedEvents", status_code=204)
def delete_dag_asset_queued_event(
    services: ServicesDep, http: Request, dag_id: str, asset_id: Id, before: Moment | None = None
) -> None:
    _unqueue(services, http.auth.reach, dag_id, asset_id, before)


def _queued(services: Services, dag_id: str | None, asset_id: int | None, before: datetime | None) -> QueuedEvents:
    with services.database.read() as conn:
        found = events.list_queued(conn, dag_id, asset_id, before)
    return QueuedEvents(found, len(found))


def _unqueue(
    services: Services, reach: Reach, dag_id: str | None, asset_id: int | None, before: datetime | None
) -> None:
    with services.database.write() as conn:
        events.unqueue(conn, reach, dag_id, asset_id, before)
