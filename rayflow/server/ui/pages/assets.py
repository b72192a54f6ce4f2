"""Assets, their graph and their events."""

from typing import Literal

from fastapi import APIRouter, Request, Response

from rayflow.model.api.selection import Selection
from rayflow.operations.assets import catalog
from rayflow.server.api.assets import EventListing, get_asset, get_asset_events, get_asset_queued_events
from rayflow.server.api.inputs import MOST_VALUES, Id
from rayflow.server.services import Context
from rayflow.server.ui.graphs import asset_graph
from rayflow.server.ui.paging import Paging
from rayflow.server.ui.rendering import page
from rayflow.store.assets import asset_catalog

router = APIRouter()

MOST_DRAWN = 500


@router.get("/assets")
def assets_page(services: Context, http: Request, pager: Paging, tab: Literal["list", "graph"] = "list") -> Response:
    pager.size = MOST_DRAWN if tab == "graph" else pager.size
    with services.database.read() as conn:
        selection = pager.selection(searched="name", order_by=["name"])
        rows, total = asset_catalog.list_assets(conn, selection, [], only_active=True)
        found = catalog.describe_assets(conn, rows)
    drawing = asset_graph(found) if tab == "graph" else None
    return page(services, http, "assets.html", tab=tab, pager=pager, assets=found, total=total, drawing=drawing)


@router.get("/assets/{asset_id}")
def asset_page(services: Context, http: Request, pager: Paging, asset_id: Id) -> Response:
    asset = get_asset(services, asset_id)
    around = [link.dag_id for link in (*asset.producing_tasks, *asset.scheduled_dags)][:MOST_VALUES]
    with services.database.read() as conn:
        rows = (
            asset_catalog.list_assets(conn, Selection(limit=MOST_DRAWN), around, only_active=True).rows
            if around
            else []
        )
        drawing = asset_graph([asset, *(one for one in catalog.describe_assets(conn, rows) if one.id != asset_id)])
    events = get_asset_events(services, EventListing(asset_id=asset_id, order_by=["-timestamp"], offset=pager.offset))
    queued = get_asset_queued_events(services, asset_id).queued_events
    return page(services, http, "asset.html", pager=pager, asset=asset, drawing=drawing, events=events, queued=queued)
