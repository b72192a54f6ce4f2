"""Assets, their graph and their events."""

from typing import Literal

from fastapi import APIRouter, Request, Response

from rayflow.model.api.rest_assets import Asset
from rayflow.model.api.selection import Selection
from rayflow.operations.assets import catalog
from rayflow.operations.assets.events import list_queued
from rayflow.server.api.assets import EventListing, get_asset_events
from rayflow.server.inputs import MOST_VALUES, Id
from rayflow.server.services import ServicesDep
from rayflow.server.ui.graphs import asset_graph
from rayflow.server.ui.paging import Paging
from rayflow.server.ui.rendering import page

router = APIRouter()

MOST_DRAWN = 500


@router.get("/assets")
def assets_page(
    services: ServicesDep, http: Request, pager: Paging, tab: Literal["list", "graph"] = "list"
) -> Response:
    pager.size = MOST_DRAWN if tab == "graph" else pager.size
    with services.database.read() as conn:
        found, total = catalog.list_assets(conn, pager.selection(searched="name", order_by=["name"]))
    drawing = asset_graph(found) if tab == "graph" else None
    return page(services, http, "assets.html", tab=tab, pager=pager, assets=found, total=total, drawing=drawing)


@router.get("/assets/{asset_id}")
def asset_page(services: ServicesDep, http: Request, pager: Paging, asset_id: Id) -> Response:
    with services.database.read() as conn:
        asset, drawn = catalog.show_asset(conn, asset_id), list[Asset]()
        if dag_ids := [link.dag_id for link in (*asset.producing_tasks, *asset.scheduled_dags)][:MOST_VALUES]:
            drawn, _ = catalog.list_assets(conn, Selection(limit=MOST_DRAWN), dag_ids)
        is_own = catalog.foreign_link(conn, http.auth.reach, catalog.find_asset(conn, asset_id)) is None
        queued = list_queued(conn, None, asset_id, None)
    drawing = asset_graph([asset, *(one for one in drawn if one.id != asset_id)])
    events = get_asset_events(services, EventListing(asset_id=asset_id, order_by=["-timestamp"], offset=pager.offset))
    return page(
        services,
        http,
        "asset.html",
        pager=pager,
        asset=asset,
        drawing=drawing,
        events=events,
        queued=queued,
        is_own=is_own,
    )
