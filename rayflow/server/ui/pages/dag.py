"""A DAG: its grid, graph, runs, comparison, backfills, code and docs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from msgspec.structs import replace

from rayflow.model.access import User
from rayflow.model.states import RunState
from rayflow.operations.dags import catalog, overview, run_code
from rayflow.operations.experiments.comparing import Scope
from rayflow.operations.runs import history, instances
from rayflow.server.api.backfills import BackfillListing, list_backfills
from rayflow.server.api.bundles import SNAPSHOT_ID
from rayflow.server.api.catalog import VersionListing, get_dag_versions
from rayflow.server.inputs import MOST_VALUES, Number
from rayflow.server.services import Services, ServicesDep
from rayflow.server.ui import current_request, formats, links
from rayflow.server.ui.charts import Bar, Bars
from rayflow.server.ui.experiments.comparison import Choosing, compare
from rayflow.server.ui.graphs import task_graph
from rayflow.server.ui.outline import Outline
from rayflow.server.ui.paging import Pager, Paging
from rayflow.server.ui.rendering import page

router = APIRouter()

GRID_RUNS = 30
LONGEST_FILE = 2**20
Groups = Annotated[list[str] | None, Query(max_length=MOST_VALUES)]


@dataclass
class _Tabs:
    """Gives the content of each tab of a DAG's page."""

    services: Services
    status: overview.DagStatus
    pager: Pager

    def grid(self, older: int, folded: list[str]) -> dict[str, Any]:
        with self.services.database.read() as conn:
            grid = overview.grid_of(conn, self.status, GRID_RUNS, older * GRID_RUNS)
            found = tuple(task for task in grid.tasks if self.pager.finds(f"{task.task_id} {task.display_name or ''}"))
            items = list(Outline(replace(self.status.spec, tasks=found), folded).items())
            rows = self.pager.cut(items)
            needed = [member for item in rows if not item.is_open for member in item.members]
            counts = [instances.count_states(conn, run.id, needed) for run in grid.runs]
        return {
            "runs": grid.runs,
            "counts": counts,
            "longest": max((formats.elapsed(run) or 0 for run in grid.runs), default=0) or 1,
            "rows": rows,
            "total": len(items),
            "older": older,
            "has_older": grid.has_older,
        }

    def runs(self, state: RunState | None) -> dict[str, Any]:
        selection = self.pager.selection(searched="run_id", order_by=["-run_after"])
        with self.services.database.read() as conn:
            runs, total = history.run_rows(conn, self.status.row.dag_id, state, selection)
        bars = [
            Bar(
                seconds := formats.elapsed(run) or 0,
                run.state,
                formats.clock(run.run_after, "%b %-d %H:%M"),
                f"{run.run_id}: {run.state}, {formats.duration(seconds)}",
                links.run(run.dag_id, run.run_id),
            )
            for run in reversed(runs)
        ]
        return {"runs": runs, "total": total, "bars": Bars(bars, "seconds")}

    def backfills(self, http: Request) -> dict[str, Any]:
        query = BackfillListing(dag_id=self.status.row.dag_id, order_by=["-id"], offset=self.pager.offset)
        return {"found": list_backfills(self.services, http, query)}

    def code(self, user: User, version: int | None, snapshot_id: str | None, file: str | None) -> dict[str, Any]:
        services, dag_id = self.services, self.status.row.dag_id
        if not snapshot_id:
            with services.database.read() as conn:
                _, snapshot_id = catalog.find_snapshot(conn, dag_id, version)
        code = run_code.list_files(services.database, services.storage, dag_id, snapshot_id, user)
        content = run_code.read_file(services.storage, code, file := file or code.dag_file, user)
        newest = VersionListing(order_by=["-version_number"], limit=200)
        return {
            "code": code,
            "file": file,
            "source": formats.source_text(content) if file == code.dag_file or len(content) <= LONGEST_FILE else None,
            "versions": get_dag_versions(services, dag_id, newest).dag_versions,
        }


@router.get("/dags/{dag_id}")
def dag_page(
    services: ServicesDep,
    http: Request,
    pager: Paging,
    choices: Choosing,
    dag_id: str,
    tab: Literal["grid", "graph", "runs", "compare", "backfills", "code", "docs"] = "grid",
    older: Annotated[int, Query(ge=0, le=10**6)] = 0,
    flip: Groups = None,
    state: RunState | None = None,
    version: Number | None = None,
    snapshot: Annotated[str | None, Query(pattern=SNAPSHOT_ID)] = None,
    file: str | None = None,
) -> Response:
    current_request.current.set(http)
    with services.database.read() as conn:
        status = overview.status_of(conn, dag_id)
    row, spec, tabs = status.row, status.spec, _Tabs(services, status, pager)
    # Each takes its own connection. To wait for one while holding another could exhaust the pool.
    views: dict[str, Callable[[], dict[str, Any]]] = {
        "grid": lambda: tabs.grid(older, flip or []),
        "graph": lambda: {"drawing": task_graph(services.database, row.version_id, frozenset(flip or ()))},
        "runs": lambda: tabs.runs(state),
        "compare": lambda: {"compared": compare(services.database, Scope(http.auth.reach, dag_id), choices, pager)},
        "backfills": lambda: tabs.backfills(http),
        "code": lambda: tabs.code(http.auth, version, snapshot, file),
        "docs": dict,
    }
    content = views[tab]()
    context = {
        "dag": row,
        "spec": spec,
        "header": spec.header,
        "broken": status.import_errors,
        "latest": status.latest_runs,
    }
    return page(services, http, f"dag/{tab}.html", tab=tab, pager=pager, **context, **content)
