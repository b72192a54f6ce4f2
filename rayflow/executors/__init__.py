"""Executors start workers and carry bytes to them and to their node agents. Everything else is common to all."""

from concurrent.futures import Future
from typing import Protocol

import msgspec

from rayflow.model.protocol.cluster import NodeConfig, NodeInfo, Outlook, SchedulingClass, Shortage, WorkerSpec
from rayflow.settings import Settings

EMPTY_BATCH = msgspec.msgpack.encode([])


class Executor(Protocol):
    """What the scheduler needs of a way to run workers.

    No method but `end_all` and `close` blocks. A future that fails holds a `WorkerError`.
    """

    dashboard_url: str | None

    def list_nodes(self) -> Future[list[NodeInfo]]:
        """The nodes that are alive."""

    def start_worker(self, node: str, spec: WorkerSpec) -> Future[bytes]:
        """Start a worker, and give its `WorkerReady` once it can take a batch."""

    def call_worker(self, node: str, worker_id: str, batch: bytes) -> Future[bytes]:
        """Send a worker a batch, and give its `Reply`. One that another scheduler started finishes its batch first."""

    def end_worker(self, worker_id: str) -> Future[None]:
        """Give up what the executor holds for a worker. Its node agent then ends whatever processes are left."""

    def ask_agent(self, node: str, request: bytes) -> Future[bytes]:
        """Send a node's agent an `AgentRequest`, starting it if need be, and give its `AgentReply`."""

    def end_agent(self, node: str) -> None:
        """End the agent of a node that has no workers. An autoscaler removes a node only once nothing runs there."""

    def show_demand(self, shortages: list[Shortage], nodes: frozenset[str]) -> Future[dict[SchedulingClass, Outlook]]:
        """Tell an autoscaler, if there is one, all that these nodes have no room for. Give what it has said so far."""

    def end_all(self) -> None:
        """End every worker and node agent, earlier leaders' included. Nothing is running."""

    def close(self, *, is_idle: bool) -> None:
        """Disconnect. With nothing running, also stop whatever this executor had to start."""


def open_executors(settings: Settings, config: NodeConfig) -> dict[str, Executor]:
    """Open the executors, by name and the default first. SequentialExecutor is LocalExecutor with one slot."""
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
