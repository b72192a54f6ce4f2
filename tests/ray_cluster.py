"""A Ray cluster of several nodes on loopback, held by a process of its own so that tests need not import Ray."""

import contextlib
import json
import multiprocessing
import os
import secrets
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from tests.deployment import free_port, processes_with

# So that Ray gives up on a dead node in 3 s, and not in 14.
QUICK_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 10_000,
    "health_check_failure_threshold": 4,
}
IDLE_SECONDS = 6
held = {}


class RayCluster:
    """Its head has no CPUs. `environ` is what a process needs in order to join it."""

    def __init__(self, variables=None, node_types=None):
        """Every node has the `variables`. With `node_types`, Ray's own autoscaler adds and removes nodes."""
        self._variables, self._node_types = variables or {}, node_types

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
        self.address = self.call(_start, self._folder, self.environ, self._node_types)
        return self

    def __exit__(self, *_):
        self.call(_stop)
        self._holder.shutdown()
        for process in self.processes():  # The autoscaler leaves its nodes behind.
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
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

    def processes(self, running=""):
        return processes_with("RAY_TMPDIR", str(self._folder), running)

    def is_idle(self, node_id):
        return self.call(_is_idle, node_id)

    def available(self, node_id):
        return self.call(_available, node_id)

    def take_gpu(self, node_id):
        return self.take(num_gpus=1, label_selector={"ray.io/node-id": node_id})

    def take(self, **options):
        """Hold something as another user of the cluster. Return the names of its GPUs."""
        return self.call(_take, options)

    def give_back(self):
        self.call(_give_back)

    def placement_groups(self):
        return self.call(_placement_groups)

    def demand(self):
        """The bundles that wait for a node, as the autoscaler is shown them."""
        return self.call(_demand)

    def worker_nodes(self):
        """The autoscaler's type of each live node but the head, by its id."""
        return self.call(_worker_nodes)


def _start(folder, environ, node_types):
    os.environ.update(environ, RAY_TMPDIR=str(folder))
    import ray
    from ray.cluster_utils import Cluster

    from rayflow.executors.ray.head import prevent_cloud_probe

    prevent_cloud_probe(folder)
    head = {"num_cpus": 0, "include_dashboard": False, "_system_config": QUICK_HEALTH_CHECKS}
    if node_types:
        head |= _with_autoscaler(folder, node_types)
    cluster = held["cluster"] = Cluster(initialize_head=True, head_node_args=head)
    ray.init(cluster.address, log_to_driver=False)
    return cluster.address


def _with_autoscaler(folder, node_types):
    """Return the head's options for the real autoscaler, with the provider whose nodes are local processes."""
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FAKE_HEAD_NODE_TYPE

    port, small_store = free_port(), {"object_store_memory": 100 << 20}
    types = {
        name: {"node_config": {}, "min_workers": 0, **one, "resources": one["resources"] | small_store}
        for name, one in node_types.items()
    }
    config = {
        "cluster_name": "test",
        "max_workers": sum(one["max_workers"] for one in types.values()),
        "idle_timeout_minutes": IDLE_SECONDS / 60,
        "provider": {
            "type": "external",
            "module": "tests.autoscaling.provider.Provider",
            "gcs_address": f"127.0.0.1:{port}",
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        **{
            key: []
            for key in ("setup_commands", "head_setup_commands", "worker_setup_commands", "cluster_synced_files")
        },
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "available_node_types": types | {FAKE_HEAD_NODE_TYPE: {"resources": {}, "node_config": {}, "max_workers": 0}},
    }
    (folder / "autoscaling.json").write_text(json.dumps(config))
    os.environ.update(
        PYTHONPATH=str(Path(__file__).parents[1]),
        RAY_FAKE_CLUSTER="1",
        AUTOSCALER_UPDATE_INTERVAL_S="1",
        RAY_CLOUD_INSTANCE_ID=FAKE_HEAD_NODE_ID,
        RAY_OVERRIDE_NODE_ID_FOR_TESTING=FAKE_HEAD_NODE_ID,
    )
    system = QUICK_HEALTH_CHECKS | {"enable_autoscaler_v2": True}
    return {"gcs_server_port": port, "autoscaling_config": str(folder / "autoscaling.json"), "_system_config": system}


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


def _resource_state():
    from ray._raylet import GcsClient
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    return get_cluster_resource_state(GcsClient(address=held["cluster"].address))


def _is_idle(node_id):
    return any(node.node_id.hex() == node_id and node.idle_duration_ms > 0 for node in _resource_state().node_states)


def _available(node_id):
    from ray._private import state

    return state.available_resources_per_node()[node_id]


def _take(options):
    import ray

    neighbour = type("Neighbour", (), {"devices": lambda self: ray.get_gpu_ids()})
    held["neighbour"] = ray.remote(num_cpus=0, **options)(neighbour).remote()
    return ray.get(held["neighbour"].devices.remote())


def _give_back():
    del held["neighbour"]


def _placement_groups():
    import ray

    return [group["state"] for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]


def _demand():
    state = _resource_state()
    singles = [one.request for one in state.pending_resource_requests for _ in range(one.count)]
    ranks = [rank for gang in state.pending_gang_resource_requests for rank in gang.requests]
    return [dict(request.resources_bundle) for request in singles + ranks]


def _worker_nodes():
    import ray

    live = {node["NodeID"] for node in ray.nodes() if node["Alive"]} - {held["cluster"].head_node.node_id}
    types = {node.node_id.hex(): node.ray_node_type_name for node in _resource_state().node_states}
    return {node_id: types.get(node_id) for node_id in live}
