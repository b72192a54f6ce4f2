"""The list of DAGs, with import errors and the health of each component."""

from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from rayflow.model.api.selection import Condition, Selection
from rayflow.model.states import RunState
from rayflow.operations import serializers
from rayflow.server.api.inputs import MOST_VALUES
from rayflow.server.api.monitor import health_of
from rayflow.server.services import Context
from rayflow.server.ui.paging import Paging
from rayflow.server.ui.rendering import page
from rayflow.store.definitions import dag_files, dags
from rayflow.store.runs import dag_runs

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
    services: Context,
    http: Request,
    pager: Paging,
    tab: Literal["all", "active", "paused", "running", "failed"] = "all",
    tag: Annotated[list[str] | None, Query(max_length=MOST_VALUES)] = None,
) -> Response:
    chosen = [name for name in tag or () if name]
    labels = [("tag", [name]) for name in chosen]
    selections = {
        name: pager.selection(Condition("is_gone", "is", False), *conditions, searched="id_and_name")
        for name, conditions in TABS.items()
    }
    with services.database.read() as conn:
        rows = dags.list_dags(conn, selections[tab], labels).rows
        totals = {
            name: dags.list_dags(conn, replace(selection, limit=0), labels).total
            for name, selection in selections.items()
        }
        listed = [
            (row, serializers.header_of(row.header), dag_runs.recent_runs(conn, row.dag_id, RECENT_RUNS))
            for row in rows
        ]
        tags = [row.name for row in dags.list_tags(conn, Selection()).rows]
        broken = dag_files.list_import_errors(conn, Selection()).rows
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
        errors=[(serializers.relative_path(row.file), row) for row in broken],
        health=health_of(services.database),
        folder=services.settings.bundle_folders["dags"],
    )
