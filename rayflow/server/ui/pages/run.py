"""A run: its graph, Gantt chart, task instances and details."""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from rayflow.model.api.selection import Condition
from rayflow.model.states import RunState, TaskState
from rayflow.operations.lookups import find_dag, find_run
from rayflow.operations.secrets import confs
from rayflow.server.api.assets import get_upstream_asset_events
from rayflow.server.services import Context
from rayflow.server.ui import states
from rayflow.server.ui.gantt import gantt
from rayflow.server.ui.graphs import task_graph
from rayflow.server.ui.pages.dag import Groups
from rayflow.server.ui.paging import Pager, Paging
from rayflow.server.ui.rendering import page
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.definitions import versions
from rayflow.store.runs import attempts, task_instances

router = APIRouter()

StateFilter = TaskState | Literal["none"] | None


def instance_list(conn: Connection, run: Record, pager: Pager, state: StateFilter, *more: Condition) -> dict[str, Any]:
    of_state = [Condition("state", "in", [None if state == "none" else state])] if state else []
    selection = pager.selection(Condition("id", "is", run.id), *of_state, *more, searched="task_and_label")
    rows, total = task_instances.list_instances(conn, selection)
    return {"instances": rows, "total": total, "state": state}


@router.get("/dags/{dag_id}/runs/{run_id}")
def run_page(
    services: Context,
    http: Request,
    pager: Paging,
    dag_id: str,
    run_id: str,
    tab: Literal["graph", "gantt", "tasks", "details"] = "graph",
    flip: Groups = None,
    state: StateFilter = None,
) -> Response:
    with services.database.read() as conn:
        run = find_run(conn, dag_id, run_id)
        spec, counts = versions.get_spec(conn, run.version_id), states.by_task(conn, run.id)
        overall = states.total(counts.values())
        first = task_instances.first_failure(conn, run.id) if overall["failed"] else None
        context: dict[str, Any] = {
            "dag": find_dag(conn, dag_id),
            "failure": first and task_instances.get_instance(conn, run.id, *first),
            "cause": task_instances.last_reason(conn, run.id) if run.state == RunState.FAILED and not first else None,
        }
        match tab:
            case "gantt":
                axis, lines = gantt(run, spec, attempts.attempt_spans(conn, run.id), counts)
                found = [line for line in lines if pager.finds(line.task_id)]
                context |= {"axis": axis, "lines": pager.cut(found), "total": len(found)}
            case "tasks":
                context |= instance_list(conn, run, pager, state)
    # These take their own connection. To wait for one while holding another could exhaust the pool.
    if tab == "graph":
        context["drawing"] = task_graph(services.database, run.version_id, frozenset(flip or ()))
    elif tab == "details":
        events = get_upstream_asset_events(services, dag_id, run_id).asset_events
        context |= {"conf": confs.shown(run.conf), "events": events}
    context |= {"run": run, "header": spec.header, "counts": counts, "overall": overall}
    return page(services, http, f"run/{tab}.html", tab=tab, pager=pager, **context)
