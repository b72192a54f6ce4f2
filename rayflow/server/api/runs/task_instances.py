"""Task instances, their tries and their logs."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import msgspec
from fastapi import APIRouter, Header, Query, Response

from rayflow.model.api import rest
from rayflow.model.api.selection import ANY, Condition, Selection
from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.states import TaskState
from rayflow.operations import serializers
from rayflow.operations.logs.tailing import read_try
from rayflow.operations.lookups import find_dag, find_instance, find_run, missing
from rayflow.operations.specs import SpecReader
from rayflow.server.api.inputs import DatedListing, Listing, MapIndex, Number, Pattern, Words
from rayflow.server.services import Context, Services
from rayflow.store.db.database import Connection
from rayflow.store.definitions import versions
from rayflow.store.runs import task_instances

router = APIRouter(prefix="/dags/{dag_id}/dagRuns/{dag_run_id}/taskInstances", tags=["Task Instance"])

LOG_PIECE_BYTES = 2 << 20
FULL_LOG_BYTES = 32 << 20
TASK_FILTERS = ("pool", "queue", "operator")
NDJSON = "application/x-ndjson"


class StateListing(Listing):
    special: ClassVar[tuple[str, ...]] = ("state",)

    state: list[TaskState | Literal["none", "no_status"]] = []

    def states(self) -> list[Condition]:
        states = [state if isinstance(state, TaskState) else None for state in self.state]
        return [Condition("state", "in", states)] if states else []


class MappedListing(StateListing, DatedListing):  # type: ignore[misc]
    map_index: list[MapIndex] = []
    try_number: list[Number] = []
    version_number: list[Number] = []
    executor: Words = []


class InstanceListing(MappedListing):
    special = ("state", *TASK_FILTERS, "task_group_id")

    pool: Words = []
    queue: Words = []
    operator: Words = []
    task_group_id: str | None = None
    task_id: str | None = None
    dag_id_pattern: Pattern | None = None
    run_id_pattern: Pattern | None = None
    task_id_pattern: Pattern | None = None

    def tasks(self, services: Services, dag_id: str) -> list[Condition]:
        """What only the versions of DAGs know."""
        wanted = {name: values for name in TASK_FILTERS if (values := getattr(self, name))}
        if not (wanted or self.task_group_id):
            return []
        keys = []
        with services.database.read() as conn:
            for version_id in versions.versions_with_runs(conn, None if dag_id == ANY else dag_id):
                spec = versions.get_spec(conn, version_id)
                members = set(spec.members_of(self.task_group_id)) if self.task_group_id else None
                fitting = (task for task in spec.tasks if all(getattr(task, f) in wanted[f] for f in wanted))
                keys += [f"{version_id}/{t.task_id}" for t in fitting if members is None or t.task_id in members]
        return [Condition("version_and_task", "in", keys)]


@dataclass
class TaskInstances:
    task_instances: list[rest.TaskInstance]
    total_entries: int


def check_path(conn: Connection, dag_id: str, run_id: str) -> None:
    """Tell a list that is empty from one whose path names nothing."""
    if ANY not in (dag_id, run_id):
        find_run(conn, dag_id, run_id)
    elif dag_id != ANY:
        find_dag(conn, dag_id)


@router.get("")
def get_task_instances(
    services: Context, dag_id: str, dag_run_id: str, query: Annotated[InstanceListing, Query()]
) -> TaskInstances:
    selection = query.selection(
        services, *query.states(), *query.tasks(services, dag_id), dag_id=dag_id, run_id=dag_run_id
    )
    return page_of(services, dag_id, dag_run_id, selection)


@router.get("/{task_id}/listMapped")
def get_mapped_task_instances(
    services: Context, dag_id: str, dag_run_id: str, task_id: str, query: Annotated[MappedListing, Query()]
) -> TaskInstances:
    with services.database.read() as conn:
        if SpecReader(conn).task(find_run(conn, dag_id, dag_run_id).version_id, task_id).expansion is None:
            missing("mapped task", task_id, f"DAG {dag_id!r}")
    conditions = (*query.states(), Condition("map_index", "gte", 0))
    selection = query.selection(services, *conditions, dag_id=dag_id, run_id=dag_run_id, task_id=task_id)
    return page_of(services, dag_id, dag_run_id, selection)


@router.get("/{task_id}/logs/{try_number}", response_model=rest.Log)
def get_log(
    services: Context,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    try_number: Number,
    map_index: MapIndex = UNMAPPED,
    rank: Number = 0,
    full_content: bool = False,
    token: str | None = None,
    accept: Annotated[str, Header()] = "",
) -> Response:
    with services.database.read() as conn:
        instance = find_instance(conn, dag_id, dag_run_id, task_id, map_index)
        limit = FULL_LOG_BYTES if full_content else LOG_PIECE_BYTES
        log = read_try(conn, services.storage, instance, try_number, token, limit, rank)
    if NDJSON not in accept:
        return Response(msgspec.json.encode(log), media_type="application/json")
    headers = {"Airflow-Continuation-Token": log.continuation_token} if log.continuation_token else {}
    return Response(msgspec.json.Encoder().encode_lines(log.content), headers=headers, media_type=NDJSON)


# In each pair below, the map index is in the query of one route and in the path of the other.
@router.get("/{task_id}/tries")
def get_task_instance_tries(
    services: Context, dag_id: str, dag_run_id: str, task_id: str, map_index: MapIndex = UNMAPPED
) -> TaskInstances:
    with services.database.read() as conn:
        instance = find_instance(conn, dag_id, dag_run_id, task_id, map_index)
        latest = {row.try_number: row for row in task_instances.attempts_of(conn, instance.run, task_id, map_index)}
        specs = SpecReader(conn)
        return TaskInstances([serializers.instance(row, specs) for row in latest.values()], len(latest))


@router.get("/{task_id}/{map_index}/tries")
def get_mapped_task_instance_tries(
    services: Context, dag_id: str, dag_run_id: str, task_id: str, map_index: MapIndex
) -> TaskInstances:
    return get_task_instance_tries(services, dag_id, dag_run_id, task_id, map_index)


@router.get("/{task_id}/tries/{try_number}")
def get_task_instance_try_details(
    services: Context, dag_id: str, dag_run_id: str, task_id: str, try_number: Number, map_index: MapIndex = UNMAPPED
) -> rest.TaskInstance:
    tries = get_task_instance_tries(services, dag_id, dag_run_id, task_id, map_index).task_instances
    found = (one for one in tries if one.try_number == try_number)
    return next(found, None) or missing("try", try_number, f"task {task_id!r}")


@router.get("/{task_id}/{map_index}/tries/{try_number}")
def get_mapped_task_instance_try_details(
    services: Context, dag_id: str, dag_run_id: str, task_id: str, try_number: Number, map_index: MapIndex
) -> rest.TaskInstance:
    return get_task_instance_try_details(services, dag_id, dag_run_id, task_id, try_number, map_index)


@router.get("/{task_id}")
def get_task_instance(
    services: Context, dag_id: str, dag_run_id: str, task_id: str, map_index: MapIndex = UNMAPPED
) -> rest.TaskInstance:
    with services.database.read() as conn:
        return serializers.instance(find_instance(conn, dag_id, dag_run_id, task_id, map_index), SpecReader(conn))


@router.get("/{task_id}/{map_index}")
def get_mapped_task_instance(
    services: Context, dag_id: str, dag_run_id: str, task_id: str, map_index: MapIndex
) -> rest.TaskInstance:
    return get_task_instance(services, dag_id, dag_run_id, task_id, map_index)


def page_of(services: Services, dag_id: str, run_id: str, selection: Selection) -> TaskInstances:
    with services.database.read() as conn:
        rows, total = task_instances.list_instances(conn, selection)
        if not total:
            check_path(conn, dag_id, run_id)
        specs = SpecReader(conn)
        return TaskInstances([serializers.instance(row, specs) for row in rows], total)
