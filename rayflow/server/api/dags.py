"""DAGs, their tasks, and the files that failed to give any."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request

from rayflow.model.access import Right
from rayflow.model.api import rest
from rayflow.model.api.rest_backfills import ComingRuns, UnpausePreview
from rayflow.model.api.selection import Condition
from rayflow.model.bundles import SUBMITTED
from rayflow.model.states import RunState
from rayflow.operations import serializers
from rayflow.operations.auth import ownership
from rayflow.operations.dags import catalog, upcoming
from rayflow.operations.lookups import find_dag, missing
from rayflow.operations.maintenance import deletion
from rayflow.server.auth.permissions import needs
from rayflow.server.auth.team_guard import checks_team
from rayflow.server.inputs import Body, Listing, Pattern, Words
from rayflow.server.services import Services, ServicesDep

router = APIRouter(tags=["DAG"])


class DagListing(Listing):
    special = ("tags", "tags_match_mode", "owners", "exclude_stale", "bundle_name", "update_mask")

    dag_id_pattern: Pattern | None = None
    dag_display_name_pattern: Pattern | None = None
    bundle_name: str | None = None
    bundle_version: str | None = None
    last_dag_run_state: RunState | None = None
    team: Words = []
    paused: bool | None = None
    has_import_errors: bool | None = None
    exclude_stale: bool = True
    tags: Words = []
    tags_match_mode: Literal["any", "all"] = "any"
    owners: Words = []


class DagsToPatch(DagListing):
    update_mask: Words = []


class ImportErrorListing(Listing):
    special = ("bundle_name",)

    bundle_name: str | None = None
    filename_pattern: Pattern | None = None


class DagPatch(Body):
    is_paused: bool


@dataclass
class Dags:
    dags: list[rest.Dag]
    total_entries: int


@dataclass
class Tasks:
    tasks: list[rest.Task]
    total_entries: int


@dataclass
class ImportErrors:
    import_errors: list[rest.ImportProblem]
    total_entries: int


@router.get("/dags")
def get_dags(services: ServicesDep, query: Annotated[DagListing, Query()]) -> Dags:
    return _listed(services, query)


def _listed(services: Services, query: DagListing, *more: Condition) -> Dags:
    tag_sets = [[tag] for tag in query.tags] if query.tags_match_mode == "all" else [query.tags]
    selection = query.selection(services, *more)
    if query.exclude_stale:
        selection = selection.where(Condition("is_stale", "is", False))
    with services.database.read() as conn:
        return Dags(*catalog.list_dags(conn, services.settings, selection, tag_sets, query.owners, query.bundle_name))


@router.patch("/dags")
@checks_team
def patch_dags(services: ServicesDep, http: Request, body: DagPatch, query: Annotated[DagsToPatch, Query()]) -> Dags:
    """Pause or unpause one page of the caller's team's DAGs. It needs a `dag_id_pattern`, where ~ matches all."""
    is_asked = query.dag_id_pattern or "dag_id_prefix_pattern" in (query.model_extra or ())
    reach = http.auth.reach
    found = _listed(services, query, *reach.owned()) if is_asked else Dags([], 0)
    with services.database.write() as conn:
        for dag in found.dags:
            if dag.bundle_name == SUBMITTED and not ownership.owns_dag(conn, reach, dag.dag_id):
                continue
            catalog.set_paused(conn, dag.dag_id, body.is_paused)
            dag.is_paused = body.is_paused
    return found


@router.delete("/dags/{dag_id}", status_code=204)
@needs(Right.CONFIGURE)
def delete_dag(services: ServicesDep, http: Request, dag_id: str) -> None:
    """With all its history. A DAG that a file still defines comes back at the file's next parse."""
    with services.database.write() as conn:
        ownership.require_all_runs(conn, http.auth.reach, dag_id)
        deletion.delete_dag(conn, dag_id)


@router.get("/dags/{dag_id}")
def get_dag(services: ServicesDep, dag_id: str) -> rest.Dag:
    with services.database.read() as conn:
        return serializers.dag(find_dag(conn, dag_id), services.settings)


@router.get("/dags/{dag_id}/details")
def get_dag_details(services: ServicesDep, dag_id: str) -> rest.DagDetails:
    with services.database.read() as conn:
        return serializers.dag_details(find_dag(conn, dag_id), services.settings)


@router.patch("/dags/{dag_id}")
def patch_dag(
    services: ServicesDep, dag_id: str, body: DagPatch, update_mask: Annotated[list[str] | None, Query()] = None
) -> rest.Dag:
    with services.database.write() as conn:
        catalog.set_paused(conn, dag_id, **body.changes(update_mask, ["is_paused"]))
        return serializers.dag(find_dag(conn, dag_id), services.settings)


@router.get("/dags/{dag_id}/unpausePreview")
def get_unpause_preview(services: ServicesDep, dag_id: str) -> UnpausePreview:
    """What unpausing the DAG now would set off."""
    return upcoming.on_unpause(services.database, services.settings, dag_id)


@router.get("/dags/{dag_id}/nextRuns")
def get_next_runs(services: ServicesDep, dag_id: str, limit: Annotated[int, Query(ge=1, le=1000)] = 1) -> ComingRuns:
    """The scheduled runs that are yet to be created, overdue ones first."""
    runs = upcoming.next_runs(services.database, dag_id, limit)
    return ComingRuns(next_runs=runs, total_entries=len(runs))


@router.get("/dags/{dag_id}/tasks")
def get_tasks(services: ServicesDep, dag_id: str, order_by: Literal["task_id", "-task_id"] = "task_id") -> Tasks:
    tasks = sorted(_tasks(services, dag_id), key=attrgetter("task_id"), reverse=order_by.startswith("-"))
    return Tasks(tasks, len(tasks))


@router.get("/dags/{dag_id}/tasks/{task_id}")
def get_task(services: ServicesDep, dag_id: str, task_id: str) -> rest.Task:
    found = (task for task in _tasks(services, dag_id) if task.task_id == task_id)
    return next(found, None) or missing("task", task_id, f"DAG {dag_id!r}")


@router.get("/importErrors", tags=["Import Error"])
def get_import_errors(services: ServicesDep, query: Annotated[ImportErrorListing, Query()]) -> ImportErrors:
    with services.database.read() as conn:
        return ImportErrors(*catalog.list_import_errors(conn, query.selection(services), query.bundle_name))


@router.get("/importErrors/{import_error_id}", tags=["Import Error"])
def get_import_error(services: ServicesDep, import_error_id: int) -> rest.ImportProblem:
    with services.database.read() as conn:
        return catalog.show_import_error(conn, import_error_id)


def _tasks(services: Services, dag_id: str) -> list[rest.Task]:
    with services.database.read() as conn:
        return catalog.list_tasks(conn, dag_id)
