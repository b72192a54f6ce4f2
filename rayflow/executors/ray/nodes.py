"""What Ray's head knows of the cluster. Ray has no public call for most of it, so tests pin these."""

import os
from typing import Any

from ray._private import state, worker
from ray.core.generated import autoscaler_pb2, gcs_pb2
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayflow.model.protocol.cluster import NodeInfo, SchedulingClass

# What Ray itself takes of an accelerator's resource, which stands for a kind and not an amount.
ACCELERATOR_SHARE = 0.001
HEAD_RESOURCE = "node:__internal_head__"
HEAD_SECONDS = 30


def head() -> Any:
    """This process's client of the cluster's head."""
    return worker.global_worker.gcs_client  # type: ignore[attr-defined]


def cluster_status() -> Any:
    return autoscaler_pb2.GetClusterStatusReply.FromString(head().get_cluster_status(HEAD_SECONDS))


def drain(node_id: str, reason: str, deadline: float) -> None:
    """Tell Ray that a node will be gone by a time, so that it sends no more work there and has it replaced."""
    # A drained node ends as soon as it is idle, and the head would take the cluster with it before its time.
    if HEAD_RESOURCE not in state.total_resources_per_node()[node_id]:
        head().drain_node(
            node_id, autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION, reason, int(deadline * 1000), HEAD_SECONDS
        )


def live_nodes(*, is_private: bool) -> list[NodeInfo]:
    nodes = head().get_all_node_info(timeout=HEAD_SECONDS, state_filter=gcs_pb2.GcsNodeInfo.ALIVE)
    draining = {} if is_private else state.state.get_draining_nodes()
    available = {} if is_private else state.available_resources_per_node()
    found = {node_id.hex(): node for node_id, node in nodes.items()}
    return [
        NodeInfo(
            node_id,
            dict(node.resources_total),
            dict(node.labels),
            f"{node.node_manager_hostname} ({node_id[:8]})",
            available.get(node_id),
            node_id in draining,
            serves_every_queue=is_private,
            is_removable=bool(node.instance_id) and not node.is_head_node,
            runs_containers=is_private or not is_on_kubernetes(),
        )
        for node_id, node in found.items()
    ]


def is_on_kubernetes() -> bool:
    """Whether this process is in a pod. The scheduler runs on one of the cluster's nodes, so then they all are."""
    return "KUBERNETES_SERVICE_HOST" in os.environ


def pinned(name: str, node: str) -> dict[str, Any]:
    """The options of an actor that outlives whoever starts it, and runs nothing twice."""
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return {"name": name, "lifetime": "detached", "max_restarts": 0, "scheduling_strategy": strategy}


def actor_options(sched_class: SchedulingClass, node: NodeInfo | None) -> dict[str, Any]:
    """What a worker's actor asks of Ray. Its GPUs are left out, since its node's leases hold those."""
    request, resources = sched_class.request, dict(sched_class.request.resources)
    for name in request.accelerator_types:
        if node and (accelerator := f"accelerator_type:{name}") in node.resources:
            resources[accelerator] = ACCELERATOR_SHARE
    return {
        "num_cpus": request.num_cpus if request.lend == "nothing" else 0,
        "memory": request.memory or None,
        "resources": resources,
    }
