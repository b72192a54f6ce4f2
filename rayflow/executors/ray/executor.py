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

from rayflow.executors.links import WorkerLinks
from rayflow.executors.ray.cluster import PrivateCluster
from rayflow.executors.ray.gateway_process import GatewayProcess
from rayflow.model.errors import RayflowError
from rayflow.model.protocol.cluster import NodeConfig, NodeInfo, Outlook, SchedulingClass, Shortage, WorkerSpec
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
        self._nodes: dict[str, NodeInfo] = {}
        # For each worker that has had no batch yet, the gateway that started it, which alone can call that off.
        self._starters: dict[str, GatewayProcess] = {}
        self._links = WorkerLinks(self._config)
        # With these, a worker knows a call that is repeated.
        self._caller, self._call_numbers = uuid.uuid4().hex, itertools.count()
        self._ended_workers = 0
        self._replacing: threading.Thread | None = None
        # Held while a request is given to the gateway, so that none goes to one that is being closed.
        self._lock = threading.Lock()

    def list_nodes(self) -> Future[list[NodeInfo]]:
        def note(found: Future[list[NodeInfo]]) -> None:
            if not found.exception():
                self._nodes = {node.id: node for node in found.result()}

        (future := self._ask("list_nodes")).add_done_callback(note)
        return future

    def start_worker(self, node: str, spec: WorkerSpec) -> Future[bytes]:
        with self._lock:
            self._starters[spec.id] = self._gateway
            return self._gateway.ask("start_worker", node, spec)

    def call_worker(self, node: str, worker_id: str, batch: bytes) -> Future[bytes]:
        # Ray's call costs more than all the rest of a short attempt, so a worker on this machine is spared it.
        if self._starters.pop(worker_id, None) and self._is_local(node, worker_id):
            # Only Ray knows why a worker died, and says so as the call in which it serves its socket fails.
            self._links.open(node, worker_id).supervised_by = self._call_worker(worker_id, "serve", b"")
        if link := self._links.get(worker_id):
            return link.call(batch)
        return self._call_worker(worker_id, "run", batch)

    def end_worker(self, worker_id: str) -> Future[None]:
        self._links.close(worker_id)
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

    def show_demand(self, shortages: list[Shortage], nodes: frozenset[str]) -> Future[dict[SchedulingClass, Outlook]]:
        return self._ask("show_demand", shortages, nodes)

    def end_all(self) -> None:
        self._ask("end_all").exception()

    def close(self, *, is_idle: bool) -> None:
        with self._lock:
            self._gateway.stop_taking()
        self._gateway.close()
        self._links.close_all()
        if is_idle and self._cluster and not self._cluster.daemon.has_other_users():
            self._cluster.stop()

    def _is_local(self, node: str, worker_id: str) -> bool:
        info = self._nodes.get(node)
        has_our_address = info is not None and self._gateway.joined.own_address in info.resources
        return has_our_address and os.access(worker_socket(self._config, node, worker_id), os.W_OK)

    def _call_worker(self, worker_id: str, method: str, payload: bytes) -> Future[bytes]:
        return self._ask("call_worker", worker_id, method, (self._caller, next(self._call_numbers), payload))

    def _ask(self, method: str, *arguments: object) -> Future[Any]:
        with self._lock:
            return self._gateway.ask(method, *arguments)

    def _replace_gateway(self) -> None:
        """Move to a new gateway. Calls to workers may last for days, so they are repeated. Others are waited for."""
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
