"""Lists whose filters come in a body, and many changes in one request."""

from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Generic, Literal, TypeVar

from fastapi import APIRouter, Request
from pydantic import Field

from rayflow.model.access import Right
from rayflow.model.api.selection import ANY, Condition
from rayflow.model.states import RunState, TaskState
from rayflow.operations.bulk_edits import BulkEdit, Kind
from rayflow.operations.runs import history, instances
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.server.api.connections import ConnectionBody
from rayflow.server.api.pools import PoolBody
from rayflow.server.api.runs.dag_runs import DagRuns, RunListing, runs_for
from rayflow.server.api.runs.task_instances import InstanceListing, TaskInstances, instances_for
from rayflow.server.api.variables import VariableBody
from rayflow.server.auth.permissions import needs, only_reads
from rayflow.server.auth.team_guard import checks_team, has_no_team
from rayflow.server.inputs import MOST_VALUES, Body, Bounds, Edit, Number, Text
from rayflow.server.services import Secrets, Services, ServicesDep

router = APIRouter(tags=["Batch"])

Entity = TypeVar("Entity", bound=Body)
Names = Annotated[list[Text], Field(max_length=MOST_VALUES)] | None
MOST_ENTITIES = 10_000
NAME_FIELDS = {"variable": "key", "connection": "connection_id", "pool": "name"}


class Batch(Bounds):  # type: ignore[misc]
    page_limit: Number = 100
    page_offset: Number = 0
    order_by: Text | None = None
    dag_ids: Names = None

    def as_query(self) -> dict[str, Any]:
        paging = {"limit": self.page_limit, "offset": self.page_offset, "order_by": list(filter(None, [self.order_by]))}
        return {name: getattr(self, name) for name in Bounds.model_fields} | paging


class RunBatch(Batch):
    states: list[RunState | None] | None = None


class InstanceBatch(Batch):
    dag_run_ids: Names = None
    task_ids: Names = None
    state: list[TaskState | None] | None = None
    pool: Names = None
    queue: Names = None
    executor: Names = None


class BulkAction(Body, Generic[Entity]):
    action: Literal["create", "update", "delete"]
    entities: Annotated[list[Entity | Text], Field(max_length=MOST_ENTITIES)]
    action_on_existence: Literal["fail", "skip", "overwrite"] = "fail"
    action_on_non_existence: Literal["fail", "skip"] = "fail"
    update_mask: list[str] | None = None


class Bulk(Body, Generic[Entity]):
    actions: Annotated[list[BulkAction[Entity]], Field(max_length=100)]


@dataclass
class BulkResult:
    success: list[str] = field(default_factory=list)
    # Always empty, since an error refuses the whole request.
    errors: list[dict[str, Any]] = field(default_factory=list)


def _among(**columns: list[Any] | None) -> list[Condition]:
    return [Condition(name, "in", values) for name, values in columns.items() if values]


@router.post("/dags/{dag_id}/dagRuns/list")
@only_reads
@checks_team
def get_list_dag_runs_batch(services: ServicesDep, http: Request, dag_id: str, body: RunBatch) -> DagRuns:
    conditions = _among(dag_id=body.dag_ids, state=body.states)
    selection = RunListing(**body.as_query()).selection(services, *conditions).within(dag_id=dag_id)
    with services.database.read() as conn:
        return runs_for(http, *history.list_runs(conn, selection))


@router.post("/dags/{dag_id}/dagRuns/{dag_run_id}/taskInstances/list")
@only_reads
@checks_team
def get_task_instances_batch(
    services: ServicesDep, http: Request, dag_id: str, dag_run_id: str, body: InstanceBatch
) -> TaskInstances:
    query = InstanceListing(**body.as_query(), pool=body.pool or [], queue=body.queue or [])
    conditions = _among(
        dag_id=body.dag_ids, run_id=body.dag_run_ids, task_id=body.task_ids, state=body.state, executor=body.executor
    )
    selection = query.selection(services, *conditions, *query.tasks(services, ANY))
    with services.database.read() as conn:
        return instances_for(http, *instances.list_instances(conn, dag_id, dag_run_id, selection))


@router.patch("/variables")
@needs(Right.CONFIGURE)
@checks_team
def bulk_variables(services: ServicesDep, secrets: Secrets, body: Bulk[VariableBody]) -> dict[str, BulkResult]:
    return _apply(services, secrets, "variable", body)


@router.patch("/connections")
@needs(Right.CONFIGURE)
@checks_team
def bulk_connections(services: ServicesDep, secrets: Secrets, body: Bulk[ConnectionBody]) -> dict[str, BulkResult]:
    return _apply(services, secrets, "connection", body)


@router.patch("/pools")
@has_no_team
def bulk_pools(services: ServicesDep, secrets: Secrets, body: Bulk[PoolBody]) -> dict[str, BulkResult]:
    return _apply(services, secrets, "pool", body)


def _apply(services: Services, secrets: SecretsStore, kind: Kind, bulk: Bulk[Any]) -> dict[str, BulkResult]:
    """Apply all of the actions, or none."""
    results: dict[str, BulkResult] = {}
    with services.database.write() as conn:
        for action in bulk.actions:
            done = results.setdefault(action.action, BulkResult()).success
            edit = BulkEdit(kind, action.action, action.action_on_existence, action.action_on_non_existence)
            for entity in action.entities:
                if isinstance(entity, str):
                    name, version, changes = entity, None, None
                else:
                    fields = entity.model_dump(by_alias=True, exclude={"team_name", "version"})
                    name, version = fields.pop(NAME_FIELDS[kind]), entity.version
                    changes = partial(_changes, action, entity, fields)
                if edit.apply(conn, secrets, name, version, changes):
                    done.append(name)
    return results


def _changes(action: BulkAction[Any], entity: Edit, fields: dict[str, Any]) -> dict[str, Any]:
    if action.action == "update":
        return entity.changes(action.update_mask, list(fields))
    # That adds the team of a Variable or a Connection, if it names one.
    return fields | entity.changes(None, [])
