"""Task instances, their tries and their logs."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import msgspec
from fastapi import APIRouter, Header, Query, Request, Response

from rayflow.model.api import rest
from rayflow.model.api.selection import Condition
from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.states import TaskState
from rayflow.operations import serializers
from rayflow.operations.logs.tailing import read_try
from rayflow.operations.lookups import InstanceName, find_instance
from rayflow.operations.runs import instances
from rayflow.server.auth.team_guard import checks_team
from rayflow.server.inputs import DatedListing, Listing, MapIndex, Number, Pattern, Words
from rayflow.server.services import Services, ServicesDep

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
        """Build the conditions for the filters that only the versions of DAGs can answer."""
        wanted = {name: values for name in TASK_FILTERS if (values := getattr(self, name))}
        if not (wanted or self.task_group_id):
            return []
        with services.database.read() as conn:
            return [instances.of_tasks_with(conn, dag_id, wanted, self.task_group_id)]


@dataclass
class TaskInstances:
    task_instances: list[rest.TaskInstance]
    total_entries: int


def instances_for(http: Request, found: list[rest.TaskInstance], total: int) -> TaskInstances:
    return TaskInstances([serializers.instance_for(http.auth.reach, one) for one in found], total)


@router.get("")
@checks_team
def get_task_instances(
    services: ServicesDep, http: Request, dag_id: str, dag_run_id: str, query: Annotated[InstanceListing, Query()]
) -> TaskInstances:
    selection = query.selection(services, *query.states(), *query.tasks(services, dag_id))
    with services.database.read() as conn:
        return instances_for(http, *instances.list_instances(conn, dag_id, dag_run_id, selection))


@router.get("/{task_id}/listMapped")
@checks_team
def get_mapped_task_instances(
    services: ServicesDep,
    http: Request,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    query: Annotated[MappedListing, Query()],
) -> TaskInstances:
    selection = query.selection(services, *query.states())
    with services.database.read() as conn:
        return instances_for(http, *instances.list_mapped(conn, dag_id, dag_run_id, task_id, selection))


@router.get("/{task_id}/logs/{try_number}", response_model=rest.Log)
def get_log(
    services: ServicesDep,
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
    services: ServicesDep, dag_id: str, dag_run_id: str, task_id: str, map_index: MapIndex = UNMAPPED
) -> TaskInstances:
    with services.database.read() as conn:
        tries = instances.list_tries(conn, InstanceName(dag_id, dag_run_id, task_id, map_index))
    return TaskInstances(tries, len(tries))


@router.get("/{task_id}/{map_index}/tries")
def get_mapped_task_instance_tries(
    services: ServicesDep, dag_id: str, dag_run_id: str, task_id: str, map_index: MapIndex
) -> TaskInstances:
    return get_task_instance_tries(services, dag_id, dag_run_id, task_id, map_index)


@router.get("/{task_id}/tries/{try_number}")
def get_task_instance_try_details(
    services: ServicesDep,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    try_number: Number,
    map_index: MapIndex = UNMAPPED,
) -> rest.TaskInstance:
    with services.database.read() as conn:
        return instances.show_try(conn, InstanceName(dag_id, dag_run_id, task_id, map_index), try_number)


@router.get("/{task_id}/{map_index}/tries/{try_number}")
def get_mapped_task_instance_try_details(
    services: ServicesDep, dag_id: str, dag_run_id: str, task_id: str, try_number: Number, map_index: MapIndex
) -> rest.TaskInstance:
    return get_task_instance_try_details(services, dag_id, dag_run_id, task_id, try_number, map_index)


@router.get("/{task_id}")
@checks_team
def get_task_instance(
    services: ServicesDep, http: Request, dag_id: str, dag_run_id: str, task_id: str, map_index: MapIndex = UNMAPPED
) -> rest.TaskInstance:
    with services.database.read() as conn:
        found = instances.show_instance(conn, InstanceName(dag_id, dag_run_id, task_id, map_index))
    return serializers.instance_for(http.auth.reach, found)


@router.get("/{task_id}/{map_index}")
@checks_team
def get_mapped_task_instance(
    services: ServicesDep, http: Request, dag_id: str, dag_run_id: str, task_id: str, map_index: MapIndex
) -> rest.TaskInstance:
    return get_task_instance(services, http, dag_id, dag_run_id, task_id, map_index)
