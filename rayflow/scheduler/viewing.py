"""Describing the nodes and the queue to whoever asks."""

from collections import Counter
from collections.abc import Mapping

from rayflow.core.fair_queue import Lane
from rayflow.core.hosts import Host, Site
from rayflow.core.placement import Placement
from rayflow.core.run import Run
from rayflow.model.cluster_view import ClusterView, InstanceName, Node, Waiting, Worker
from rayflow.model.rows import AttemptRow, InstanceRow
from rayflow.scheduler.pending_reasons import PendingReasons

MOST_WAITING = 100


def view(
    runs: Mapping[int, Run], reasons: PendingReasons, placement: Placement, dashboard_url: str | None
) -> ClusterView:
    running: dict[str | None, InstanceName] = {}
    for run in runs.values():
        for attempt in run.attempts.values():
            running.setdefault(attempt.host, _name(run, attempt))
    nodes = [_node(executor, site, running) for (executor, _), site in placement.sites.items()]
    lanes = [lane for lane in reasons.lanes if isinstance(lane.items[0], InstanceRow)]
    queue = [_waiting(lane, reasons.of_lane(lane)) for lane in lanes[:MOST_WAITING]]
    return ClusterView(nodes, queue, sum(len(lane.items) for lane in lanes), dashboard_url)


def _name(run: Run, row: InstanceRow | AttemptRow) -> InstanceName:
    return InstanceName(run.row.dag_id, run.row.run_id, row.task_id, row.map_index)


def _node(executor: str, site: Site, running: Mapping[str | None, InstanceName]) -> Node:
    machine, reserved = site.machine, Counter[str]()
    workers = [_worker(host, running.get(host.id)) for host in sorted(site.hosts, key=lambda host: host.id)]
    for worker in workers:
        reserved.update(worker.reserved)
    resources = {
        name: amount for name, amount in machine.resources.items() if not name.startswith(("node:", "object_store"))
    }
    node = Node(machine.id, machine.name, executor, "ready", resources, dict(reserved), machine.labels, workers)
    node.state = "draining" if machine.is_draining else "silent" if site.is_silent else "ready"
    return node


def _worker(host: Host, running: InstanceName | None) -> Worker:
    request = host.shape.request
    return Worker(
        host.id,
        "starting" if host.is_starting else "busy" if running else "idle",
        request.amounts,
        list(host.devices),
        host.greeting.devices.split(",") if host.greeting and host.greeting.devices else [],
        request.replicas.key.rpartition("-")[0] if request.replicas else None,
        host.greeting.ray_actor_id if host.greeting else None,
        running,
    )


def _waiting(lane: Lane, reason: str) -> Waiting:
    run, first = lane.run, lane.items[0]
    return Waiting(
        _name(run, first), len(lane.items), run.graph.tasks[first.task_id].priority, str(lane.shape.request), reason
    )
