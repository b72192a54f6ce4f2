"""Which workers a task's attempts can share."""

from msgspec.structs import replace

from rayflow.core.runs.run import Run
from rayflow.model.dag_spec import TaskSpec
from rayflow.model.protocol.cluster import SchedulingClass, Tenant
from rayflow.model.resources import ResourceRequest
from rayflow.model.rows import RunRow


def class_of(run: Run, task: TaskSpec, default_executor: str, memory: int | None = None) -> SchedulingClass:
    """`memory` stands in for the task's own request, after it has run out."""
    request = replace(task.request, memory=memory) if memory else task.request
    replica_key = None
    if request.replicas:
        sharers = f"run {run.row.id} " if run.row.env else f"team {run.row.team} " if run.row.team else ""
        replica_key = sharers + run.row.snapshot_id
    tenant = tenant_of(run.row, task, request)
    return SchedulingClass(task.executor or default_executor, request, task.queue, replica_key, tenant=tenant)


def tenant_of(run: RunRow, task: TaskSpec | None, request: ResourceRequest) -> Tenant:
    """Each tenant needs workers of its own, so it says no more than placement has to know."""
    is_preemptible = bool(task and task.policy.preemptible)
    if request.replicas:
        return Tenant(run.team, priority=run.priority if request.amounts else 0, is_preemptible=is_preemptible)
    if not request.amounts:
        return Tenant()
    user = run.user if request.uses_gpus else None
    return Tenant(run.team, user, run.priority, is_preemptible, task.execution_timeout if task else None)
