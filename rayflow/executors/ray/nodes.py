"""What Ray's head knows of the cluster. Ray has no public call for most of it, so tests pin these."""

import json
from typing import Any

import ray
from ray._private import state
from ray.autoscaler.sdk import request_resources
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayflow.executors.ray.variables import split_variables
from rayflow.model.protocol.cluster import DEFAULT_QUEUE, NodeInfo, SchedulingClass

# What Ray itself takes of an accelerator's resource, which stands for a kind and not an amount.
ACCELERATOR_SHARE = 0.001


def live_nodes(*, is_private: bool) -> list[NodeInfo]:
    nodes = [node for node in ray.nodes() if node["Alive"]]
    draining = {} if is_private else state.state.get_draining_nodes()
    available = state.available_resources_per_node() if len(nodes) > 1 else {}
    return [
        NodeInfo(
            node["NodeID"],
            node["Resources"],
            node["Labels"],
            f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})",
            available.get(node["NodeID"]),
            node["NodeID"] in draining,
            serves_every_queue=is_private,
        )
        for node in nodes
    ]


def pinned(name: str, node: str) -> dict[str, Any]:
    """The options of an actor that outlives whoever starts it, and runs nothing twice."""
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return {"name": name, "lifetime": "detached", "max_restarts": 0, "scheduling_strategy": strategy}


def actor_options(sched_class: SchedulingClass, node: NodeInfo | None) -> dict[str, Any]:
    """What a worker's actor asks of Ray. Its GPUs are left out, since its node's leases hold those."""
    request, resources = sched_class.request, dict(sched_class.request.resources)
    if node and (accelerator := f"accelerator_type:{request.accelerator_type}") in node.resources:
        resources[accelerator] = ACCELERATOR_SHARE
    return {
        "num_cpus": request.num_cpus if request.lend == "nothing" else 0,
        "memory": request.memory or None,
        "resources": resources,
        "runtime_env": split_variables(json.loads(request.runtime_env or "{}"))[0] or None,
    }


def request_nodes(sched_classes: list[SchedulingClass]) -> None:
    bundles, selectors = [], []
    for sched_class in sched_classes:
        request = sched_class.request
        accelerator = (
            {f"accelerator_type:{request.accelerator_type}": ACCELERATOR_SHARE} if request.accelerator_type else {}
        )
        bundles.append((request.amounts or {"CPU": 1}) | accelerator)
        selectors.append(
            dict(request.label_selector) | ({} if sched_class.queue == DEFAULT_QUEUE else {"queue": sched_class.queue})
        )
    request_resources(bundles=bundles, bundle_label_selectors=selectors if any(selectors) else None)
