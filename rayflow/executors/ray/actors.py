"""The two kinds of actor. Ray shows these classes' names in its dashboard."""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import ray
from ray._private import state, worker

from rayflow.executors.links import WorkerEnd, listen
from rayflow.executors.ray import nodes
from rayflow.model.errors import WorkerError
from rayflow.model.protocol.cluster import NodeConfig, WorkerSpec
from rayflow.settings import settings

LEASE_SECONDS, BUSY_LEASE_SECONDS = 0.25, 0.02
DRAIN_POLL_SECONDS = 1
TIDYING_SECONDS = 60
# A live leader asks every 30 s while it has workers here, and soon ends the agent when it has none.
FORGOTTEN_SECONDS = 120

# The scheduler that makes it, a number that rises with each of its calls, and the payload.
NumberedCall = tuple[str, int, bytes]


class RayflowWorker:
    """A `Worker` as an actor. It has no concurrency, so it works on the main thread and can pass signals on."""

    def __init__(self, spec: WorkerSpec, config: NodeConfig) -> None:
        from rayflow.executors.ray.executor_context import RayExecutorContext
        from rayflow.worker.worker import Worker

        self._worker = Worker(spec, config, RayExecutorContext(spec))
        self._end = WorkerEnd(self._worker, listen(self._worker.folder.socket))
        self._last_caller, self._last_number = "", 0
        # None if the call has raised.
        self._last_reply: bytes | None = None

    def get_ready(self, _: bytes) -> bytes:
        return self._worker.get_ready()

    def serve(self, call: NumberedCall) -> bytes:
        """Take batches over a socket, for as long as a scheduler on this machine keeps it open."""
        return self._once(call, lambda _: self._end.serve_one_scheduler())

    def run(self, call: NumberedCall) -> bytes:
        return self._once(call, self._worker.run)

    def _once(self, call: NumberedCall, work: Callable[[bytes], bytes | None]) -> bytes:
        """Do a call's work once. A scheduler that replaces its gateway repeats calls, which may have arrived."""
        caller, number, payload = call
        if caller != self._last_caller or number > self._last_number:
            self._last_caller, self._last_number, self._last_reply = caller, number, None
            self._last_reply = work(payload) or b""
        if self._last_reply is None:
            raise WorkerError("its batch has already failed")
        return self._last_reply


class RayflowNodeAgent:
    """A `NodeAgent` as an actor, which also leases the node's GPUs and notices when the node is draining."""

    def __init__(self, config: NodeConfig) -> None:
        from rayflow.executors.ray.gpu_leases import GpuLeases
        from rayflow.executors.ray.log_files import remove_old_logs
        from rayflow.worker.agent.maintenance import repeat, start_maintenance
        from rayflow.worker.agent.node_agent import TICK_SECONDS, NodeAgent

        self._node_id = ray.get_runtime_context().get_node_id()
        # The raylet is the workers' parent, and reports their end to the caller.
        self._agent = NodeAgent(config, self._node_id, exit_of=lambda pid: None)
        self._leases = GpuLeases(self._agent.node, self._node_id)
        self._has_new_claims = threading.Event()
        self._raylet = os.getppid()
        start_maintenance(config, self._agent.node)
        repeat("note signs of life", self._agent.tick, TICK_SECONDS)
        repeat("lease GPUs", self._keep_leases)
        logs = Path(worker.global_worker.node.get_logs_dir_path())  # type: ignore[union-attr]
        repeat("remove Ray's logs of ended workers", lambda: remove_old_logs(logs), TIDYING_SECONDS)
        if config.is_remote:
            repeat("ask whether the node is draining", self._watch_for_draining, DRAIN_POLL_SECONDS)
        if settings().spot.clouds:
            from rayflow.worker.agent.spot_notices import SpotNotices

            self._has_told_ray = False
            repeat("read spot notices", partial(SpotNotices(settings().spot).watch, self._on_notice))
        self._asked_at = time.monotonic()
        repeat("end when forgotten", self._end_if_forgotten, DRAIN_POLL_SECONDS)

    def answer(self, request: bytes) -> bytes:
        if os.getppid() != self._raylet:
            os._exit(1)  # Or its workers would be blamed for dying with their node.
        self._asked_at = time.monotonic()
        return self._agent.answer(request)

    def claim_gpus(self, encoded: bytes) -> bytes:
        """Start on a worker's leases while the worker itself is starting."""
        from rayflow.executors.ray.gpu_leases import file_claim

        spec = msgspec.msgpack.decode(encoded, type=WorkerSpec)
        file_claim(self._agent.node.worker(spec.id), spec)
        self._has_new_claims.set()
        return b""

    def _keep_leases(self) -> None:
        self._has_new_claims.clear()
        self._has_new_claims.wait(BUSY_LEASE_SECONDS if self._leases.tick() else LEASE_SECONDS)

    def _watch_for_draining(self) -> None:
        if self._node_id in state.state.get_draining_nodes():
            self._agent.node.draining.touch()

    def _on_notice(self, text: str, deadline: float) -> None:
        # First, since attempts must learn of it even while Ray's head is away.
        self._agent.node.draining.touch()
        if not self._has_told_ray:
            nodes.drain(self._node_id, text, deadline)
            self._has_told_ray = True

    def _end_if_forgotten(self) -> None:
        """Let the node be given back if its leader has died before it could end this agent."""
        if time.monotonic() - self._asked_at > FORGOTTEN_SECONDS and not self._agent.node.all_workers():
            os._exit(0)
