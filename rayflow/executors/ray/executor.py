"""The scheduler's end of the Ray executor.

Ray's client keeps some memory for every actor that it has ever known, which only the end of its process frees. So the
scheduler leaves Ray to a gateway process, and replaces that now and then without any worker noticing.
"""

import itertools
import logging
import os
import threading
import time
import uuid
from concurrent.futures import Future
from typing import Any

from msgspec.structs import replace

from rayflow.executors.links import Link
from rayflow.executors.ray.cluster import PrivateCluster
from rayflow.executors.ray.gateway_process import GatewayProcess
from rayflow.model.errors import RayflowError
from rayflow.model.protocol.cluster import NodeConfig, NodeInfo, SchedulingClass, WorkerSpec
from rayflow.settings import Settings, shared_environment
from rayflow.worker.folders import worker_socket

log = logging.getLogger(__name__)

# For each gateway. It has then grown by about 100 MiB.
MOST_ENDED_WORKERS = 3000
DRAINING_POLL_SECONDS = 0.1


class RayExecutor:
    def __init__(self, settings: Settings, config: NodeConfig, cluster: PrivateCluster | None) -> None:
        self._config = config if cluster else replace(config, environment=shared_environment(), is_remote=True)
        self._cluster = cluster
        self._address = lambda: cluster.addresses().gcs if cluster else str(settings.ray.address)
        self._gateway = GatewayProcess(self._config, self._address)
        self.dashboard_url = self._gateway.joined.dashboard_url
        self._machines: dict[str, NodeInfo] = {}
        # The gateway that is starting each worker, which alone can call that off. None once it has been called.
        self._starters: dict[str, GatewayProcess | None] = {}
        # For each worker on this machine, its socket and the call in which it serves that.
        self._links: dict[str, tuple[Link, Future[bytes]] | None] = {}
        # With these, a worker knows a call that is repeated.
        self._caller, self._call_numbers = uuid.uuid4().hex, itertools.count()
        self._ended_workers = 0
        self._replacing: threading.Thread | None = None
        # Held while a request is given to the gateway, so that none goes to one that is being closed.
        self._lock = threading.Lock()

    def machines(self) -> Future[list[NodeInfo]]:
        def note(found: Future[list[NodeInfo]]) -> None:
            if not found.exception():
                self._machines = {machine.id: machine for machine in found.result()}

        (future := self._ask("machines")).add_done_callback(note)
        return future

    def start_worker(self, node: str, spec: WorkerSpec) -> Future[bytes]:
        with self._lock:
            self._starters[spec.id] = self._gateway
            return self._gateway.ask("start_worker", node, spec)

    def call_worker(self, node: str, worker_id: str, batch: bytes) -> Future[bytes]:
        if worker_id not in self._links:
            socket = worker_socket(self._config, node, worker_id)
            # Ray's call costs more than all the rest of a short attempt, so a worker on this machine is spared it.
            machine = self._machines.get(node)
            has_our_address = machine is not None and self._gateway.joined.own_address in machine.resources
            is_near = has_our_address and worker_id in self._starters and os.access(socket, os.W_OK)
            self._links[worker_id] = (Link(socket), self._call_worker(worker_id, "serve", b"")) if is_near else None
            self._starters[worker_id] = None
        if (near := self._links[worker_id]) is None:
            return self._call_worker(worker_id, "run", batch)
        link, serving = near
        result: Future[bytes] = Future()

        def pass_on(reply: Future[bytes]) -> None:
            if error := reply.exception():
                # Only Ray knows why the worker died.
                serving.add_done_callback(lambda ended: result.set_exception(ended.exception() or error))
            else:
                result.set_result(reply.result())

        link.call(batch).add_done_callback(pass_on)
        return result

    def end_worker(self, worker_id: str) -> Future[None]:
        if near := self._links.pop(worker_id, None):
            near[0].close()
        self._ended_workers += 1
        if self._ended_workers >= MOST_ENDED_WORKERS and not (self._replacing and self._replacing.is_alive()):
            self._ended_workers = 0
            self._replacing = threading.Thread(target=self._replace_gateway, daemon=True)
            self._replacing.start()
        with self._lock:
            starter = self._starters.pop(worker_id, None)
            return (starter if starter and starter.is_open else self._gateway).ask("end_worker", worker_id)

    def end_agent(self, node: str) -> None:
        self._ask("end_agent", node)

    def ask_agent(self, node: str, request: bytes) -> Future[bytes]:
        return self._ask("ask_agent", node, request)

    def show_demand(self, sched_classes: list[SchedulingClass]) -> None:
        self._ask("show_demand", sched_classes).add_done_callback(_log_failure)

    def end_all(self) -> None:
        self._ask("end_all").exception()

    def close(self, *, is_idle: bool) -> None:
        with self._lock:
            self._gateway.stop_taking()
        self._gateway.close()
        for link, _ in filter(None, self._links.values()):
            link.close()
        if is_idle and self._cluster and not self._cluster.daemon.has_other_users():
            self._cluster.stop()

    def _call_worker(self, worker_id: str, method: str, payload: bytes) -> Future[bytes]:
        return self._ask("call_worker", worker_id, method, (self._caller, next(self._call_numbers), payload))

    def _ask(self, method: str, *arguments: object) -> Future[Any]:
        with self._lock:
            return self._gateway.ask(method, *arguments)

    def _replace_gateway(self) -> None:
        """Calls to workers may last for days, so they are repeated through the new one. All others are waited for."""
        try:
            new = GatewayProcess(self._config, self._address)
        except RayflowError as error:
            log.warning("Cannot replace the process that talks to Ray, and will try again later: %s", error)
            return
        with self._lock:
            old, self._gateway = self._gateway, new
        while old.is_open:
            time.sleep(DRAINING_POLL_SECONDS)
            with self._lock:
                if all(request.method == "call_worker" for request in old.unanswered()):
                    old.stop_taking()
        old.close()
        for request in old.unanswered():
            new.send(request)


def _log_failure(future: Future[None]) -> None:
    if error := future.exception():
        log.warning("Cannot show Ray's autoscaler the demand: %s", error)
