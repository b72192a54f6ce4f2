"""A DAG: its grid, graph, runs, backfills, code and docs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from msgspec.structs import replace

from rayflow.model.access import User
from rayflow.model.api.selection import Condition, Selection
from rayflow.model.dag_spec import DagSpec
from rayflow.model.states import RunState
from rayflow.operations.dags import run_code
from rayflow.operations.lookups import find_dag
from rayflow.server.api.backfills import BackfillListing, list_backfills
from rayflow.server.api.bundles import SNAPSHOT_ID
from rayflow.server.api.catalog import VersionListing, get_dag_versions, snapshot_of
from rayflow.server.api.inputs import MOST_VALUES, Number
from rayflow.server.services import Context, Services
from rayflow.server.ui import current_request, formats, links, states
from rayflow.server.ui.charts import Bar, Bars
from rayflow.server.ui.graphs import task_graph
from rayflow.server.ui.outline import Outline
from rayflow.server.ui.paging import Pager, Paging
from rayflow.server.ui.rendering import page
from rayflow.store.db.paging import Record
from rayflow.store.definitions import dag_files, versions
from rayflow.store.runs import dag_runs

router = APIRouter()

GRID_RUNS = 30
LONGEST_FILE = 2**20
Groups = Annotated[list[str] | None, Query(max_length=MOST_VALUES)]


@dataclass
class _Dag:
    services: Services
    row: Record
    spec: DagSpec
    pager: Pager

    def grid(self, older: int, folded: list[str]) -> dict[str, Any]:
        with self.services.database.read() as conn:
            runs = dag_runs.recent_runs(conn, self.row.dag_id, GRID_RUNS + 1, older * GRID_RUNS)
            shown = runs[:GRID_RUNS][::-1]
            tasks = {task.task_id: task for task in self.spec.tasks}
            for version_id in sorted({run.version_id for run in shown} - {self.row.version_id}):
                former = (task for task in versions.get_spec(conn, version_id).tasks if task.task_id not in tasks)
                tasks |= {task.task_id: replace(task, group_id=None) for task in former}
            found = tuple(
                task for task in tasks.values() if self.pager.finds(f"{task.task_id} {task.display_name or ''}")
            )
            items = list(Outline(replace(self.spec, tasks=found), folded).items())
            rows = self.pager.cut(items)
            needed = [member for item in rows if not item.is_open for member in item.members]
            counts = [states.by_task(conn, run.id, needed) for run in shown]
        return {
            "runs": shown,
            "counts": counts,
            "longest": max((formats.elapsed(run) or 0 for run in shown), default=0) or 1,
            "rows": rows,
            "total": len(items),
            "older": older,
            "has_older": len(runs) > GRID_RUNS,
        }

    def runs(self, state: RunState | None) -> dict[str, Any]:
        conditions = [Condition("dag_id", "is", self.row.dag_id), *[Condition("state", "is", state)] * bool(state)]
        selection = self.pager.selection(*conditions, searched="run_id", order_by=["-run_after"])
        with self.services.database.read() as conn:
            runs, total = dag_runs.list_runs(conn, selection)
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

    def backfills(self) -> dict[str, Any]:
        query = BackfillListing(dag_id=self.row.dag_id, order_by=["-id"], offset=self.pager.offset)
        return {"found": list_backfills(self.services, query)}

    def code(self, user: User, version: int | None, snapshot_id: str | None, file: str | None) -> dict[str, Any]:
        services, dag_id = self.services, self.row.dag_id
        snapshot_id = snapshot_id or snapshot_of(services, dag_id, version)[1]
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
    services: Context,
    http: Request,
    pager: Paging,
    dag_id: str,
    tab: Literal["grid", "graph", "runs", "backfills", "code", "docs"] = "grid",
    older: Annotated[int, Query(ge=0, le=10**6)] = 0,
    flip: Groups = None,
    state: RunState | None = None,
    version: Number | None = None,
    snapshot: Annotated[str | None, Query(pattern=SNAPSHOT_ID)] = None,
    file: str | None = None,
) -> Response:
    current_request.current.set(http)
    with services.database.read() as conn:
        row = find_dag(conn, dag_id)
        dag = _Dag(services, row, versions.get_spec(conn, row.version_id), pager)
        broken = dag_files.list_import_errors(conn, Selection([Condition("filename", "is", row.file)])).rows
        latest = dag_runs.recent_runs(conn, dag_id, 1)
    # Each takes its own connection. To wait for one while holding another could exhaust the pool.
    views: dict[str, Callable[[], dict[str, Any]]] = {
        "grid": lambda: dag.grid(older, flip or []),
        "graph": lambda: {"drawing": task_graph(services.database, row.version_id, frozenset(flip or ()))},
        "runs": lambda: dag.runs(state),
        "backfills": dag.backfills,
        "code": lambda: dag.code(http.auth, version, snapshot, file),
        "docs": dict,
    }
    content = views[tab]()
    context = {"dag": row, "spec": dag.spec, "header": dag.spec.header, "broken": broken, "latest": latest}
    return page(services, http, f"dag/{tab}.html", tab=tab, pager=pager, **context, **content)
