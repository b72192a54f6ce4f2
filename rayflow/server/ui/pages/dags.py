"""The list of DAGs, with import errors and the health of each component."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from rayflow.model.api.selection import Condition, Selection
from rayflow.model.states import RunState
from rayflow.operations.dags import catalog, overview
from rayflow.operations.monitoring.health import health_of
from rayflow.server.inputs import MOST_VALUES
from rayflow.server.services import ServicesDep
from rayflow.server.ui.paging import Paging
from rayflow.server.ui.rendering import page

router = APIRouter()

RECENT_RUNS = 12
TABS = {
    "all": [],
    "active": [Condition("paused", "is", False)],
    "paused": [Condition("paused", "is", True)],
    "running": [Condition("is_running", "is", True)],
    "failed": [Condition("last_run_state", "is", RunState.FAILED)],
}


@router.get("/")
@router.get("/dags")
def dags_page(
    services: ServicesDep,
    http: Request,
    pager: Paging,
    tab: Literal["all", "active", "paused", "running", "failed"] = "all",
    tag: Annotated[list[str] | None, Query(max_length=MOST_VALUES)] = None,
) -> Response:
    chosen = [name for name in tag or () if name]
    selections = {
        name: pager.selection(Condition("is_gone", "is", False), *conditions, searched="id_and_name")
        for name, conditions in TABS.items()
    }
    with services.database.read() as conn:
        listed = overview.list_with_runs(conn, selections[tab], chosen, RECENT_RUNS)
        totals = overview.count_each(conn, selections, chosen)
        tags, _ = catalog.list_tags(conn, Selection())
        errors = overview.broken_files(conn)
    return page(
        services,
        http,
        "dags.html",
        tab=tab,
        pager=pager,
        dags=listed,
        totals=totals,
        tags=tags,
        chosen=chosen,
        errors=errors,
        health=health_of(services.database),
        folder=services.settings.bundle_folders["dags"],
    )
