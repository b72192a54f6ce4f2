"""Executors start hosts and carry bytes to them and to their watchers. Everything else is common to all."""

from concurrent.futures import Future
from typing import Protocol

import msgspec

from rayflow.model.cluster import HostSpec, Machine, NodeConfig, Shape
from rayflow.settings import Settings

EMPTY_BATCH = msgspec.msgpack.encode([])


class Executor(Protocol):
    """No method but `end_all` and `close` blocks. A future that fails holds a `HostError`."""

    dashboard_url: str | None

    def machines(self) -> Future[list[Machine]]:
        """The nodes that are alive."""

    def start_host(self, node: str, spec: HostSpec) -> Future[bytes]:
        """Gives the host's `Greeting` when it is ready for a batch."""

    def call_host(self, node: str, host_id: str, batch: bytes) -> Future[bytes]:
        """Also reaches a host that another scheduler started, once that host's current batch is over."""

    def end_host(self, host_id: str) -> Future[None]:
        """Give up what the executor holds for a host. Its watcher then ends whatever processes are left."""

    def ask_watcher(self, node: str, request: bytes) -> Future[bytes]:
        """Starts the node's watcher if need be."""

    def end_watcher(self, node: str) -> None:
        """The node has no hosts, and an autoscaler removes it only once nothing at all runs there."""

    def show_demand(self, shapes: list[Shape]) -> None:
        """Tell an autoscaler, if there is one, every process that is running or waiting for room."""

    def end_all(self) -> None:
        """Nothing is running, so end every host and watcher, earlier leaders' included."""

    def close(self, *, is_idle: bool) -> None:
        """Disconnect. With nothing running, also stop whatever this executor had to start."""


def open_executors(settings: Settings, config: NodeConfig) -> dict[str, Executor]:
    """By name, the default first. SequentialExecutor is LocalExecutor with one slot."""
    names = dict.fromkeys(name.replace("Sequential", "Local") for name in settings.core.executors)
    return {name: _open(name, settings, config) for name in names}


def _open(name: str, settings: Settings, config: NodeConfig) -> Executor:
    if name == "RayExecutor":
        from rayflow.executors.ray.cluster import PrivateCluster, prepare_environment
        from rayflow.executors.ray.executor import RayExecutor

        prepare_environment(settings)
        cluster = None if settings.ray.address else PrivateCluster(settings)
        if cluster:
            cluster.daemon.use()
            cluster.start()
        return RayExecutor(settings, config, cluster)
    from rayflow.executors.local.executor import LocalExecutor

    return LocalExecutor(settings, config)
