"""A Ray cluster of several nodes on loopback, held by a process of its own so that tests need not import Ray."""

import json
import multiprocessing
import os
import secrets
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

# So that Ray gives up on a dead node in 3 s, and not in 14.
QUICK_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 10_000,
    "health_check_failure_threshold": 4,
}
held = {}


class RayCluster:
    """Its head has no CPUs. `environ` is what a process needs in order to join it."""

    def __init__(self, variables=None):
        """Every node has the `variables`."""
        self._variables = variables or {}

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="ray-"))
        (self._folder / "token").write_text(secrets.token_hex(16))
        self.environ = {
            **self._variables,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self._folder / "token"),
        }
        self._holder = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.address = self.call(_start, self._folder, self.environ)
        return self

    def __exit__(self, *_):
        self.call(_stop)
        self._holder.shutdown()
        shutil.rmtree(self._folder, ignore_errors=True)

    def call(self, function, *arguments):
        """Run a module-level function in a driver of the cluster."""
        return self._holder.submit(function, *arguments).result()

    def add_node(self, **options):
        return self.call(_add_node, options)

    def kill_node(self, node_id, gracefully=False):
        self.call(_kill_node, node_id, gracefully)

    def drain_node(self, node_id):
        self.call(_drain_node, node_id)

    def processes(self):
        everyone = psutil.process_iter(["environ", "cmdline"])
        return [one for one in everyone if (one.info["environ"] or {}).get("RAY_TMPDIR") == str(self._folder)]

    def is_idle(self, node_id):
        return self.call(_is_idle, node_id)

    def available(self, node_id):
        return self.call(_available, node_id)

    def take_gpu(self, node_id):
        """As another user of the cluster. Return its names."""
        return self.call(_take_gpu, node_id)

    def give_gpu_back(self):
        self.call(_give_gpu_back)

    def placement_groups(self):
        return self.call(_placement_groups)

    def requested_resources(self):
        return self.call(_requested_resources)


def _start(folder, environ):
    os.environ.update(environ, RAY_TMPDIR=str(folder))
    import ray
    from ray.cluster_utils import Cluster

    from rayflow.executors.ray.head import prevent_cloud_probe

    prevent_cloud_probe(folder)
    head = {"num_cpus": 0, "include_dashboard": False, "_system_config": QUICK_HEALTH_CHECKS}
    cluster = held["cluster"] = Cluster(initialize_head=True, head_node_args=head)
    ray.init(cluster.address, log_to_driver=False)
    return cluster.address


def _stop():
    import ray

    ray.shutdown()
    held["cluster"].shutdown()


def _add_node(options):
    node = held["cluster"].add_node(**options)
    held[node.node_id] = node
    return node.node_id


def _kill_node(node_id, gracefully):
    held["cluster"].remove_node(held.pop(node_id), allow_graceful=gracefully)


def _drain_node(node_id):
    from ray._raylet import GcsClient
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

    accepted, _ = GcsClient(address=held["cluster"].address).drain_node(
        node_id, DRAIN_NODE_REASON_PREEMPTION, "test", 1
    )
    assert accepted


def _is_idle(node_id):
    from ray._raylet import GcsClient
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    nodes = get_cluster_resource_state(GcsClient(address=held["cluster"].address)).node_states
    return any(node.node_id.hex() == node_id and node.idle_duration_ms > 0 for node in nodes)


def _available(node_id):
    from ray._private import state

    return state.available_resources_per_node()[node_id]


def _take_gpu(node_id):
    import ray

    neighbour = type("Neighbour", (), {"devices": lambda self: ray.get_gpu_ids()})
    options = {"num_gpus": 1, "num_cpus": 0, "label_selector": {"ray.io/node-id": node_id}}
    held["neighbour"] = ray.remote(**options)(neighbour).remote()
    return ray.get(held["neighbour"].devices.remote())


def _give_gpu_back():
    del held["neighbour"]


def _placement_groups():
    import ray

    return [group["state"] for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]


def _requested_resources():
    from ray._private.ray_constants import AUTOSCALER_RESOURCE_REQUEST_CHANNEL
    from ray.experimental.internal_kv import _internal_kv_get

    return json.loads(_internal_kv_get(AUTOSCALER_RESOURCE_REQUEST_CHANNEL) or "[]")
