"""A run: its graph, Gantt chart, task instances, comparison and details."""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from rayflow.model.api.selection import Condition
from rayflow.model.states import TaskState
from rayflow.operations.assets import events
from rayflow.operations.auth.ownership import require_readable
from rayflow.operations.experiments import run_params
from rayflow.operations.experiments.comparing import Scope
from rayflow.operations.lookups import find_dag, find_run
from rayflow.operations.monitoring import usage
from rayflow.operations.runs import instances
from rayflow.operations.secrets import confs
from rayflow.operations.specs import SpecReader
from rayflow.operations.transactions import Connection, Record
from rayflow.server.auth.team_guard import checks_team
from rayflow.server.services import ServicesDep
from rayflow.server.ui import states
from rayflow.server.ui.experiments.comparison import Choosing, compare
from rayflow.server.ui.gantt import gantt
from rayflow.server.ui.graphs import task_graph
from rayflow.server.ui.pages.dag import Groups
from rayflow.server.ui.paging import Pager, Paging
from rayflow.server.ui.rendering import page

router = APIRouter()

StateFilter = TaskState | Literal["none"] | None


def instance_list(conn: Connection, run: Record, pager: Pager, state: StateFilter, *more: Condition) -> dict[str, Any]:
    selection = pager.selection(*more, searched="task_and_label")
    if state:
        selection = selection.where(Condition("state", "in", [None if state == "none" else state]))
    rows, total = instances.instance_rows(conn, run, selection)
    return {"instances": rows, "total": total, "state": state}


@router.get("/dags/{dag_id}/runs/{run_id}")
@checks_team
def run_page(
    services: ServicesDep,
    http: Request,
    pager: Paging,
    choices: Choosing,
    dag_id: str,
    run_id: str,
    tab: Literal["graph", "gantt", "tasks", "compare", "details"] = "graph",
    flip: Groups = None,
    state: StateFilter = None,
) -> Response:
    with services.database.read() as conn:
        run = find_run(conn, dag_id, run_id)
        if tab not in ("graph", "gantt"):
            require_readable(http.auth.reach, run)
        specs, counts = SpecReader(conn), instances.count_states(conn, run.id)
        spec, children = specs.dag(run.version_id), specs.children(run.id)
        # A child's failure is for its parent to handle, so children are counted apart.
        of_children = states.total(counts.get(child.task_id, {}) for child in children)
        overall = states.total(counts.values()) - of_children
        failure = instances.failure_of(conn, run, overall) if http.auth.reach.sees(run.team) else instances.Failure()
        context: dict[str, Any] = {"dag": find_dag(conn, dag_id), "failure": failure.instance, "cause": failure.reason}
        match tab:
            case "gantt":
                axis, lines = gantt(run, spec, children, usage.timeline_of(conn, run), counts)
                found = [line for line in lines if pager.finds(line.task_id)]
                context |= {"axis": axis, "lines": pager.cut(found), "total": len(found)}
            case "tasks":
                context |= instance_list(conn, run, pager, state)
            case "details":
                context |= {"conf": confs.shown(run.conf), "events": events.list_upstream_events(conn, dag_id, run_id)}
                context["params"] = run_params.as_columns(run_params.find(conn, dag_id, run_id))
    # Each takes its own connection. To wait for one while holding another could exhaust the pool.
    if tab == "graph":
        context["drawing"] = task_graph(services.database, run.version_id, frozenset(flip or ()))
    if tab == "compare":
        context["compared"] = compare(services.database, Scope(http.auth.reach, dag_id, [run_id]), choices, pager)
    context |= {"run": run, "header": spec.header, "counts": counts, "overall": overall}
    context |= {"of_children": of_children, "families": states.by_parent(children, counts)}
    return page(services, http, f"run/{tab}.html", tab=tab, pager=pager, **context)
