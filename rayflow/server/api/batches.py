"""Lists whose filters come in a body, and many changes in one request."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, Literal, TypeVar

from fastapi import APIRouter
from pydantic import Field

from rayflow.model.access import Right
from rayflow.model.errors import ConflictError, InvalidError
from rayflow.model.states import RunState, TaskState
from rayflow.operations import pools, serializers
from rayflow.operations.checks.stale_edits import require_version
from rayflow.operations.checks.text import check_name
from rayflow.operations.lookups import missing
from rayflow.operations.specs import SpecReader
from rayflow.server.api.connections import ConnectionBody
from rayflow.server.api.inputs import ANY, MOST_VALUES, Body, Bounds, Edit, Number, Text
from rayflow.server.api.pools import PoolBody
from rayflow.server.api.runs.dag_runs import DagRuns, RunListing
from rayflow.server.api.runs.task_instances import InstanceListing, TaskInstances, page_of
from rayflow.server.api.variables import VariableBody
from rayflow.server.auth.permissions import needs, only_reads
from rayflow.server.services import Context, Services
from rayflow.store.db import keyed_table
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Condition
from rayflow.store.runs import dag_runs

router = APIRouter(tags=["Batch"])

Entity = TypeVar("Entity", bound=Body)
Names = Annotated[list[Text], Field(max_length=MOST_VALUES)] | None
MOST_ENTITIES = 10_000
TABLES = {"variable": keyed_table.variables, "connection": keyed_table.connections, "pool": keyed_table.pools}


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
def get_list_dag_runs_batch(services: Context, dag_id: str, body: RunBatch) -> DagRuns:
    conditions = _among(dag_id=body.dag_ids, state=body.states)
    selection = RunListing(**body.as_query()).selection(services, *conditions, dag_id=dag_id)
    with services.database.read() as conn:
        (rows, total), specs = dag_runs.list_runs(conn, selection), SpecReader(conn)
        return DagRuns([serializers.run(row, specs) for row in rows], total)


@router.post("/dags/{dag_id}/dagRuns/{dag_run_id}/taskInstances/list")
@only_reads
def get_task_instances_batch(services: Context, dag_id: str, dag_run_id: str, body: InstanceBatch) -> TaskInstances:
    query = InstanceListing(**body.as_query(), pool=body.pool or [], queue=body.queue or [])
    conditions = _among(
        dag_id=body.dag_ids, run_id=body.dag_run_ids, task_id=body.task_ids, state=body.state, executor=body.executor
    )
    selection = query.selection(services, *conditions, *query.tasks(services, ANY), dag_id=dag_id, run_id=dag_run_id)
    return page_of(services, dag_id, dag_run_id, selection)


@router.patch("/variables")
@needs(Right.CONFIGURE)
def bulk_variables(services: Context, body: Bulk[VariableBody]) -> dict[str, BulkResult]:
    return _apply(services, "variable", body)


@router.patch("/connections")
@needs(Right.CONFIGURE)
def bulk_connections(services: Context, body: Bulk[ConnectionBody]) -> dict[str, BulkResult]:
    return _apply(services, "connection", body)


@router.patch("/pools")
def bulk_pools(services: Context, body: Bulk[PoolBody]) -> dict[str, BulkResult]:
    return _apply(services, "pool", body)


def _apply(services: Services, kind: str, bulk: Bulk[Any]) -> dict[str, BulkResult]:
    """All of it or none."""
    results: dict[str, BulkResult] = {}
    with services.database.write() as conn:
        for action in bulk.actions:
            done = results.setdefault(action.action, BulkResult()).success
            for entity in action.entities:
                done += _apply_one(services, conn, kind, action, entity)
    return results


def _apply_one(
    services: Services, conn: Connection, kind: str, action: BulkAction[Any], entity: Edit | str
) -> list[str]:
    fields = {} if isinstance(entity, str) else entity.model_dump(by_alias=True, exclude={"team_name", "version"})
    name = (
        entity if isinstance(entity, str) else fields.pop(next(iter(fields.keys() & {"key", "connection_id", "name"})))
    )
    check_name(f"A {kind}'s name", name)
    exists = (row := TABLES[kind].get(conn, name, lock=True)) is not None
    if action.action == "create" and exists and action.action_on_existence != "overwrite":
        if action.action_on_existence == "fail":
            raise ConflictError(f"The {kind} {name!r} already exists, so nothing was changed")
        return []
    if action.action != "create" and not exists:
        return [] if action.action_on_non_existence == "skip" else missing(kind, name)
    if row and not isinstance(entity, str):
        require_version(f"The {kind} {name!r}", row, entity.version)
    if action.action == "delete":
        pools.delete_pool(conn, name) if kind == "pool" else TABLES[kind].remove(conn, name)
    elif isinstance(entity, str):
        raise InvalidError(f"To {action.action} the {kind} {name!r}, give its fields")
    else:
        changes = entity.changes(action.update_mask, list(fields)) if action.action == "update" else fields
        pools.put_pool(conn, name, changes) if kind == "pool" else services.vault.put(conn, TABLES[kind], name, changes)
    return [name]
