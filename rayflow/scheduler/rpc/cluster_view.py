"""Describing the nodes and the queue to whoever asks."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal

from rayflow.core.cluster.placement import Placement
from rayflow.core.cluster.workers import NodeState, Worker
from rayflow.core.queueing.ready_queue import ReadyQueue
from rayflow.core.runs.run import Run
from rayflow.model.api.cluster_view import ClusterView, InstanceName, Node, Waiting
from rayflow.model.api.cluster_view import Worker as WorkerView
from rayflow.model.rows import AttemptRow, InstanceRow
from rayflow.scheduler.rpc import team_view
from rayflow.scheduler.rpc.pending_reasons import PendingReasons

MOST_WAITING = 100


def view(
    runs: Mapping[int, Run], reasons: PendingReasons, placement: Placement, dashboard_url: str | None
) -> ClusterView:
    running: dict[str | None, InstanceName] = {}
    for run in runs.values():
        for attempt in run.attempts.values():
            running.setdefault(attempt.worker, _name(run, attempt))
    nodes = [_node(key.executor, node, running) for key, node in placement.nodes.items()]
    ready_queues = [
        ready_queue for ready_queue in reasons.ready_queues if isinstance(ready_queue.items[0], InstanceRow)
    ]
    queue = [_waiting(ready_queue, reasons.of_ready_queue(ready_queue)) for ready_queue in ready_queues[:MOST_WAITING]]
    queued = sum(len(ready_queue.items) for ready_queue in ready_queues)
    return ClusterView(nodes, queue, queued, dashboard_url, team_view.view(placement, ready_queues))


def _name(run: Run, row: InstanceRow | AttemptRow) -> InstanceName:
    return InstanceName(run.row.dag_id, run.row.run_id, row.task_id, row.map_index)


def _node(executor: str, node: NodeState, running: Mapping[str | None, InstanceName]) -> Node:
    info, reserved = node.info, Counter[str]()
    workers = [_worker(worker, running.get(worker.id)) for worker in sorted(node.workers, key=lambda worker: worker.id)]
    for worker in workers:
        reserved.update(worker.reserved)
    resources = {
        name: amount for name, amount in info.resources.items() if not name.startswith(("node:", "object_store"))
    }
    shown = Node(info.id, info.name, executor, "ready", resources, dict(reserved), info.labels, workers)
    shown.gpu_memory = node.free.card_memory if info.gpus else None
    if node.is_draining:
        shown.state = "draining"
    elif node.is_silent:
        shown.state = "silent"
    return shown


def _worker(worker: Worker, running: InstanceName | None) -> WorkerView:
    request = worker.sched_class.request
    activity: Literal["busy", "idle"] = "busy" if running else "idle"
    return WorkerView(
        worker.id,
        "starting" if worker.is_starting else activity,
        request.amounts | ({"GPU": worker.gpus} if worker.gpus else {}),
        list(worker.devices),
        worker.ready.devices.split(",") if worker.ready and worker.ready.devices else [],
        request.replicas.key.rpartition("-")[0] if request.replicas else None,
        worker.ready.ray_actor_id if worker.ready else None,
        running,
    )


def _waiting(ready_queue: ReadyQueue, reason: str) -> Waiting:
    run, first = ready_queue.run, ready_queue.items[0]
    return Waiting(
        _name(run, first),
        len(ready_queue.items),
        run.graph.tasks[first.task_id].priority,
        str(ready_queue.sched_class.request),
        reason,
        run.row.team,
        run.row.user,
        run.row.priority,
    )
