"""Clearing and marking tasks and runs, and asking why a task waits."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Query, Request, Response
from pydantic import BeforeValidator, Field, model_validator

from rayflow.core.changes import InstanceKey
from rayflow.model.api import rest
from rayflow.model.api.selection import ANY
from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.errors import ConflictError, InvalidError
from rayflow.model.states import FAILURES, RunState, TaskState
from rayflow.operations.checks.stale_edits import require_note
from rayflow.operations.lookups import find_instance
from rayflow.operations.runs import clear_and_mark, history, instances
from rayflow.operations.runs.pending_reason import why
from rayflow.operations.runs.scopes import Scope
from rayflow.operations.transactions import Connection
from rayflow.server.api.runs.dag_runs import DagRuns
from rayflow.server.auth.permissions import previews_by_default
from rayflow.server.auth.team_guard import checks_team
from rayflow.server.inputs import Body, MapIndex, Moment, Number, Text
from rayflow.server.services import ServicesDep
from rayflow.server.transport import streaming

router = APIRouter(prefix="/dags/{dag_id}", tags=["Task Instance"])

RUN = "/dagRuns/{dag_run_id}"
INSTANCE = RUN + "/taskInstances/{task_id}"
GROUP = RUN + "/taskGroupInstances/{task_id}"
UpdateMask = Annotated[list[str] | None, Query()]
Listed = Annotated[Number | None, Query(description="The most task instances to list. All are changed and counted.")]
MOST_RUNS = 1000


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


class Relatives(Body):
    include_upstream: bool = False
    include_downstream: bool = False
    include_future: bool = False
    include_past: bool = False
    note: Text | None = None

    def flags(self) -> dict[str, Any]:
        return {name: getattr(self, f"include_{name}") for name in ("upstream", "downstream", "future", "past")}


class ClearBody(Relatives):
    dry_run: bool = True
    dag_run_id: Text | None = None
    start_date: Moment | None = None
    end_date: Moment | None = None
    task_ids: Annotated[list[Text | tuple[Text, MapIndex]], Field(min_length=1)] | None = None
    task_regex: Text | None = None
    only_failed: bool = True
    only_running: bool = False
    # Unset, it follows markers whenever downstream tasks are included, as Airflow does.
    recursive: bool | None = None
    run_on_latest_version: bool | None = None
    prevent_running_task: bool = False
    # Go on from each task's last checkpoint.
    resume: bool = False
    # A finished run is always reopened, since its cleared tasks could otherwise never run.
    reset_dag_runs: bool = True

    @model_validator(mode="after")
    def is_consistent(self) -> Self:
        if self.only_running and self.only_failed and "only_failed" in self.model_fields_set:
            raise ValueError("only_failed and only_running cannot both be set")
        if self.dag_run_id and (self.start_date or self.end_date):
            raise ValueError("give a run or a range of dates, not both")
        if self.start_date and self.end_date and self.start_date > self.end_date:
            raise ValueError("start_date is after end_date")
        return self


class ClearRunBody(Body):
    dry_run: bool = True
    only_failed: bool = False
    only_new: bool = False
    run_on_latest_version: bool | None = None
    note: Text | None = None

    @model_validator(mode="after")
    def is_consistent(self) -> Self:
        if self.only_new and self.only_failed:
            raise ValueError("only_new and only_failed cannot both be set")
        return self


class NamedRun(Body):
    dag_run_id: Text
    dag_id: Text | None = None


class ClearRunsBody(ClearRunBody):
    dag_runs: Annotated[list[NamedRun], Field(min_length=1, max_length=MOST_RUNS)]


class MarkBody(Relatives):
    new_state: Annotated[Literal["success", "failed", "skipped"] | None, BeforeValidator(_lower)] = None
    previous_note: Text | None = None


class MarkRunBody(Body):
    state: Literal["success", "failed", "queued"] | None = None
    note: Text | None = None
    previous_note: Text | None = None


@dataclass
class ChangedInstances:
    task_instances: list[rest.ChangedInstance]
    total_entries: int


@dataclass
class Dependencies:
    dependencies: list[rest.Dependency]


@router.post("/clearTaskInstances", response_model=ChangedInstances)
@previews_by_default
@checks_team
def post_clear_task_instances(
    services: ServicesDep, http: Request, dag_id: str, body: ClearBody, limit: Listed = None
) -> Response:
    tasks = None if body.task_ids is None else [(t, None) if isinstance(t, str) else t for t in body.task_ids]
    recursive = body.include_downstream if body.recursive is None else body.recursive
    dates = (body.start_date, body.end_date)
    scope = Scope(
        dag_id,
        body.dag_run_id,
        *dates,
        tasks=tasks,
        task_regex=body.task_regex,
        recursive=recursive,
        reach=http.auth.reach,
        **body.flags(),
    )
    states = FAILURES if body.only_failed else None
    if body.only_running:
        states = frozenset({TaskState.RUNNING})
    with services.database.read() if body.dry_run else services.database.write() as conn:
        cleared = clear_and_mark.clear(
            conn,
            scope,
            states=states,
            latest=body.run_on_latest_version,
            resume=body.resume,
            refuse_running=body.prevent_running_task,
            note=body.note,
            dry_run=body.dry_run,
        )
        return _listed(conn, cleared, limit)


@router.post(RUN + "/clear", tags=["DagRun"], response_model=ChangedInstances | rest.DagRun)
@previews_by_default
def clear_dag_run(
    services: ServicesDep, http: Request, dag_id: str, dag_run_id: str, body: ClearRunBody
) -> Response | rest.DagRun:
    cleared = clear_dag_runs(
        services, http, dag_id, ClearRunsBody(**dict(body), dag_runs=[NamedRun(dag_run_id=dag_run_id)])
    )
    return cleared.dag_runs[0] if isinstance(cleared, DagRuns) else cleared


@router.post("/clearDagRuns", tags=["DagRun"], response_model=ChangedInstances | DagRuns)
@previews_by_default
@checks_team
def clear_dag_runs(services: ServicesDep, http: Request, dag_id: str, body: ClearRunsBody) -> Response | DagRuns:
    """All of them or none."""
    if dag_id != ANY and any(run.dag_id not in (None, dag_id) for run in body.dag_runs):
        raise InvalidError(f"A run's dag_id differs from the one in the URL. For several DAGs, put {ANY} there.")
    names = list(dict.fromkeys((run.dag_id or dag_id, run.dag_run_id) for run in body.dag_runs))
    clear = partial(
        clear_and_mark.clear,
        states=FAILURES if body.only_failed else None,
        only_new=body.only_new,
        latest=body.run_on_latest_version,
        dry_run=body.dry_run,
    )
    with services.database.read() if body.dry_run else services.database.write() as conn:
        scopes = (Scope(*name, reach=http.auth.reach) for name in names)
        cleared = {key: change for scope in scopes for key, change in clear(conn, scope).items()}
        if body.dry_run:
            return _listed(conn, cleared)
        if body.note is not None:
            for name in names:
                clear_and_mark.mark_run(conn, *name, None, http.user, body.note)
        return DagRuns([history.show_run(conn, *name) for name in names], len(names))


@router.patch(RUN, tags=["DagRun"])
def patch_dag_run(
    services: ServicesDep,
    http: Request,
    dag_id: str,
    dag_run_id: str,
    body: MarkRunBody,
    update_mask: UpdateMask = None,
) -> rest.DagRun:
    changes = body.changes(update_mask, ("state", "note"))
    state = RunState(changes["state"]) if changes.get("state") else None
    # As in Airflow, null removes a run's note and keeps a task's.
    note = changes["note"] or "" if "note" in changes else None
    with services.database.write() as conn:
        require_note(conn, body.previous_note, dag_id, dag_run_id)
        clear_and_mark.mark_run(conn, dag_id, dag_run_id, state, http.user, note)
        return history.show_run(conn, dag_id, dag_run_id)


@router.patch(INSTANCE + "/dry_run", response_model=ChangedInstances)
@router.patch(INSTANCE, response_model=ChangedInstances)
@router.patch(GROUP + "/dry_run", response_model=ChangedInstances)
@router.patch(GROUP, response_model=ChangedInstances)
def patch_task_instance(
    services: ServicesDep,
    http: Request,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    body: MarkBody,
    map_index: MapIndex | None = None,
    update_mask: UpdateMask = None,
    limit: Listed = None,
) -> Response:
    changes, dry_run = body.changes(update_mask, ("new_state", "note")), http.scope["route"].path.endswith("/dry_run")
    state = TaskState(changes["new_state"]) if changes.get("new_state") else None
    target = (task_id, None if map_index == UNMAPPED else map_index)
    scope = Scope(dag_id, dag_run_id, tasks=[target], reach=http.auth.reach, **body.flags())
    with services.database.read() if dry_run else services.database.write() as conn:
        if map_index not in (None, UNMAPPED):
            find_instance(conn, dag_id, dag_run_id, task_id, map_index or 0)
        require_note(conn, body.previous_note, dag_id, dag_run_id, task_id, map_index)
        marked = clear_and_mark.mark(conn, scope, state, http.user, note=changes.get("note"), dry_run=dry_run)
        if state and not (marked or dry_run):
            raise ConflictError(f"The task {task_id!r} already has the state {state}")
        return _listed(conn, marked, limit)


@router.patch(INSTANCE + "/{map_index}/dry_run", response_model=ChangedInstances)
@router.patch(INSTANCE + "/{map_index}", response_model=ChangedInstances)
def patch_task_instance_by_map_index(
    services: ServicesDep,
    http: Request,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    map_index: MapIndex,
    body: MarkBody,
    update_mask: UpdateMask = None,
) -> Response:
    return patch_task_instance(services, http, dag_id, dag_run_id, task_id, body, map_index, update_mask)


@router.get(INSTANCE + "/dependencies")
@checks_team
def get_task_instance_dependencies(
    services: ServicesDep, dag_id: str, dag_run_id: str, task_id: str, map_index: MapIndex = UNMAPPED
) -> Dependencies:
    reasons = why(services.database, dag_id, dag_run_id, task_id, map_index)
    return Dependencies([rest.Dependency(name=name, reason=sentence) for name, sentence in reasons])


@router.get(INSTANCE + "/{map_index}/dependencies")
@checks_team
def get_task_instance_dependencies_by_map_index(
    services: ServicesDep, dag_id: str, dag_run_id: str, task_id: str, map_index: MapIndex
) -> Dependencies:
    return get_task_instance_dependencies(services, dag_id, dag_run_id, task_id, map_index)


def _listed(conn: Connection, changed: Mapping[InstanceKey, rest.Change], limit: int | None = None) -> Response:
    """Make the `ChangedInstances` reply now, while the transaction is open."""
    pages = instances.changed_pages(conn, changed, limit)
    start = streaming.open_object({"total_entries": len(changed)}, "task_instances")
    return streaming.spooled(chain([start, b"["], streaming.members(pages), [b"]}"]))
