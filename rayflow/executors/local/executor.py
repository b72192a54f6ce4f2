"""The scheduler's end of the Local executor."""

import os
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec

from rayflow.executors.daemons import Daemon
from rayflow.executors.links import GET_READY, Link, WorkerLinks
from rayflow.executors.local.wire import NODE, SPAWN, agent_socket
from rayflow.model.errors import WorkerError
from rayflow.model.protocol.cluster import (
    ACCELERATOR_LABEL,
    NodeConfig,
    NodeInfo,
    Outlook,
    SchedulingClass,
    Shortage,
    WorkerSpec,
)
from rayflow.model.states import Cause
from rayflow.settings import Settings
from rayflow.worker.agent.memory.limits import NodeMemory
from rayflow.worker.folders import make_private, scratch_folder
from rayflow.worker.reporting.cards import smallest_memory, visible_devices

T = TypeVar("T")


def _done(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future


@cache
def _accelerator_type() -> str | None:
    """The kind of this machine's GPUs, by Ray's name for it, so that one request serves on both executors."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager
    from ray._private.thirdparty.pynvml import NVMLError

    with suppress(NVMLError):  # A broken GPU must not stop the scheduler.
        return NvidiaGPUAcceleratorManager.get_current_node_accelerator_type()
    return None


@cache
def _gpu_memory() -> int | None:
    return smallest_memory(visible_devices())


def agent_daemon(settings: Settings) -> Daemon:
    return Daemon(settings, "agent")


class LocalExecutor:
    dashboard_url: str | None = None

    def __init__(self, settings: Settings, config: NodeConfig) -> None:
        self._settings = settings
        self._config = config
        make_private(scratch_folder(config.name))
        self._daemon = agent_daemon(settings)
        self._daemon.use()
        self._agent = Link(agent_socket(config), self._start_agent)
        self._links = WorkerLinks(config)
        self._start_agent()

    def _start_agent(self) -> None:
        socket = agent_socket(self._config)
        self._daemon.start(
            "rayflow.executors.local.node_agent",
            msgspec.json.encode(self._config).decode(),
            prepare=lambda: socket.unlink(missing_ok=True),
        )
        self._daemon.wait_until(socket.exists)

    def list_nodes(self) -> Future[list[NodeInfo]]:
        declared, visible = self._settings.ray, visible_devices()
        found_gpus = len(list(Path("/dev").glob("nvidia[0-9]*")) if visible is None else visible)
        cpus = len(os.sched_getaffinity(0)) if declared.num_cpus is None else declared.num_cpus
        gpus = found_gpus if declared.num_gpus is None else declared.num_gpus
        resources = {"CPU": cpus, "GPU": gpus, "memory": NodeMemory().size(), **declared.resources}
        kind = _accelerator_type() if found_gpus else None
        labels = ({ACCELERATOR_LABEL: kind} if kind else {}) | declared.labels
        memory = _gpu_memory() if found_gpus else None
        return _done([NodeInfo(NODE, resources, labels, "this machine", serves_every_queue=True, gpu_memory=memory)])

    def start_worker(self, node: str, spec: WorkerSpec) -> Future[bytes]:
        if unsupported := sorted(spec.sched_class.request.read_runtime_env().keys() - {"env_vars"}):
            refused: Future[bytes] = Future()
            refused.set_exception(
                WorkerError(f"only RayExecutor can give it {', '.join(unsupported)}", Cause.EXCEPTION)
            )
            return refused
        spawned = self._agent.call(SPAWN + msgspec.msgpack.encode(spec))
        return self._links.open(node, spec.id, before_connecting=spawned.result).call(GET_READY)

    def call_worker(self, node: str, worker_id: str, batch: bytes) -> Future[bytes]:
        link = self._links.get(worker_id) or self._links.open(node, worker_id)
        return link.call(batch)

    def end_worker(self, worker_id: str) -> Future[None]:
        self._links.close(worker_id)
        return _done(None)

    def ask_agent(self, node: str, request: bytes) -> Future[bytes]:
        return self._agent.call(request)

    def end_agent(self, node: str) -> None:
        """Leave the agent running, since it is what makes new workers quick."""

    def show_demand(self, shortages: list[Shortage], nodes: frozenset[str]) -> Future[dict[SchedulingClass, Outlook]]:
        """Do nothing, since one machine cannot grow."""
        return _done({})

    def end_all(self) -> None:
        """Do nothing, since the workers end with their node agent, which `close` stops."""

    def close(self, *, is_idle: bool) -> None:
        if is_idle and not self._daemon.has_other_users():
            self._daemon.stop()
