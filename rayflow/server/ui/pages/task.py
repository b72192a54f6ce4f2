"""A task instance, or all the instances of a mapped task."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from rayflow.model.api.selection import Condition
from rayflow.model.dag_spec import UNMAPPED, instance_name
from rayflow.model.errors import NotFoundError
from rayflow.model.states import FINISHED, TaskState
from rayflow.operations import serializers
from rayflow.operations.experiments import records
from rayflow.operations.experiments.comparing import Scope
from rayflow.operations.lookups import InstanceName, find_instance, find_run, is_expanded
from rayflow.operations.monitoring import curves, usage
from rayflow.operations.runs import approvals, instances
from rayflow.operations.runs.pending_reason import why
from rayflow.operations.specs import SpecReader
from rayflow.operations.xcoms import files, values
from rayflow.server.inputs import MapIndex, Number
from rayflow.server.services import Services, ServicesDep
from rayflow.server.ui import formats, stored_files
from rayflow.server.ui.charts import plot_of
from rayflow.server.ui.experiments import previews
from rayflow.server.ui.experiments.best import best_of
from rayflow.server.ui.experiments.comparison import Choosing, compare
from rayflow.server.ui.pages.approvals import with_fields
from rayflow.server.ui.pages.run import StateFilter, instance_list
from rayflow.server.ui.paging import Pager, Paging
from rayflow.server.ui.rendering import page

router = APIRouter(prefix="/dags/{dag_id}/runs/{run_id}/tasks/{task_id}")
# As in Airflow, this ends the link to a task's question, whose query suggests an answer.
ANSWERING = "/required_actions"
# The best of a wider sweep are only on its Compare tab, so that its list of instances stays quick.
MOST_RANKED = 10_000
CURVES_ON_A_PAGE = 20_000


@router.get("")
@router.get("/mapped/{map_index}")
@router.get(ANSWERING)
@router.get("/mapped/{map_index}" + ANSWERING)
def task_page(
    services: ServicesDep,
    http: Request,
    pager: Paging,
    choices: Choosing,
    dag_id: str,
    run_id: str,
    task_id: str,
    map_index: MapIndex = UNMAPPED,
    tab: Literal[
        "log", "attempts", "metrics", "artifacts", "values", "details", "children", "instances", "compare"
    ] = "log",
    try_number: Number | None = None,
    rank: Number = 0,
    state: StateFilter = None,
    key: str | None = None,
    number: Number | None = None,
    artifact: str | None = None,
) -> Response:
    name, sweep = InstanceName(dag_id, run_id, task_id, map_index), Scope(http.auth.reach, dag_id, [run_id], [task_id])
    with services.database.read() as conn:
        run, specs = find_run(conn, dag_id, run_id), SpecReader(conn)
        task = specs.task(run.version_id, task_id, run.id)
        child_tasks = [child.task_id for child in specs.children(run.id) if child.parent == task_id]
        context: dict[str, Any] = {"run": run, "task": task, "dag_name": specs.dag_name(run.version_id), "pager": pager}
        context["child_tasks"] = child_tasks
        is_whole_map = map_index == UNMAPPED and is_expanded(conn, run, task_id)
        if tab == "metrics":
            found = curves.find(conn, dag_id, run_id, task_id, None if is_whole_map else map_index, None, try_number)
        if is_whole_map:
            tab = tab if tab in ("metrics", "compare") else "instances"
            context |= {"instance": None, "counts": instances.count_states(conn, run.id, [task_id]).get(task_id, {})}
            context |= instance_list(conn, run, pager, state, Condition("task_id", "is", task_id))
            is_small = sum(context["counts"].values()) <= MOST_RANKED
            context["best"] = best_of(conn, sweep) if tab == "instances" and is_small else []
        else:
            tab = "log" if tab in ("instances", "compare") else tab
            instance, attempts = find_instance(conn, *name), usage.list_attempts(conn, *name)
            context |= {"instance": instance, "attempts": attempts, "rank": rank}
            context |= {
                "shown_try": try_number or instance.try_number,
                "outside": list(values.extra_links(conn, services.storage, instance, task)),
            }
            if child_tasks or tab == "children":
                is_parent = Condition("parent_task_id", "is", task_id), Condition("parent_map_index", "is", map_index)
                context |= instance_list(conn, run, pager if tab == "children" else Pager(1, "", 0), state, *is_parent)
                context["children"] = context["total"]
            if tab == "children":
                parent = context["as_parent"] = instance_name(task_id, map_index)
                counts = instances.count_states(conn, run.id, child_tasks) if child_tasks else {}
                is_small = 0 < sum(sum(one.values()) for one in counts.values()) <= MOST_RANKED
                context["best"] = (
                    best_of(conn, Scope(http.auth.reach, dag_id, [run_id], child_tasks), parent) if is_small else []
                )
            context["recorded"] = records.of_instance(conn, instance, try_number)
            context["rendered"] = serializers.rendered_fields(instance)
            if tab == "values" and key is not None:
                value = files.find_value(conn, services.storage, name, key)
            elif tab == "values":
                context["entries"], context["total"] = values.xcom_rows(conn, name, pager.selection())
    if not is_whole_map:
        is_held_back = instance.state not in {*FINISHED, TaskState.RUNNING} - {TaskState.UPSTREAM_FAILED}
        context["reasons"] = why(services.database, *name) if is_held_back else []
        context["asking"] = None
        if instance.state is TaskState.AWAITING_INPUT:
            with services.database.read() as conn:
                question = approvals.show_question(conn, name)
            is_suggested = http.scope["route"].path.endswith(ANSWERING)
            context["asking"] = with_fields(question, http.query_params if is_suggested else None)
            context["suggested"] = http.query_params.getlist("_options") if is_suggested else []
    # Storage may be slow, so it is read after the connection has been given back.
    if tab == "values" and key is not None:
        listing = stored_files.page_of(services.values.storage_for(http.auth), value, number, pager)
        return page(services, http, "task/files.html", tab=tab, key=key, listing=listing, **context)
    if tab == "values":
        context |= _previews(services, name, [entry.key for entry in context["entries"]])
    if tab == "artifacts":
        context |= previews.page_of(services.storage, context["recorded"], artifact, pager)
    if tab == "compare":
        context["compared"] = compare(services.database, sweep, choices, pager)
    if tab == "metrics":
        by_name = [list(same) for _, same in groupby(found, lambda curve: curve.name)]
        pager.size = min(pager.size, max(CURVES_ON_A_PAGE // max(map(len, by_name), default=1), 2))
        context |= {"plots": (plot_of(services.database, same) for same in pager.cut(by_name)), "total": len(by_name)}
    return page(services, http, f"task/{tab}.html", tab=tab, **context)


def _previews(services: Services, name: InstanceName, keys: list[str]) -> dict[str, Any]:
    """Format a task's values and list their files, one value at a time, since each may be large."""
    texts: dict[str, str] = {}

    def each_shown() -> Iterator[tuple[str, str]]:
        for key in keys:
            try:
                with services.database.read() as conn:
                    text = files.find_value(conn, services.storage, name, key)
            except NotFoundError as error:
                texts[key] = str(error)
                continue
            texts[key] = formats.stored_value(text, key)
            yield key, text

    return {"listings": stored_files.previews(services.values.masked, each_shown()), "texts": texts}
