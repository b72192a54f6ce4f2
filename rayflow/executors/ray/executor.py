"""The scheduler's end of the Ray executor.

Hosts and watchers are detached actors that Ray never restarts: they outlive the scheduler, and run nothing twice.
"""

import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import ray
from ray._private import worker
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError, RuntimeEnvSetupError

from rayflow.executors import EMPTY_BATCH
from rayflow.executors.links import Link
from rayflow.executors.ray import gpu_leases, nodes
from rayflow.executors.ray.actors import RayflowHost, RayflowWatcher
from rayflow.executors.ray.cluster import PrivateCluster
from rayflow.executors.ray.start_probes import StartProbes
from rayflow.model.cluster import HostSpec, Machine, NodeConfig, Shape
from rayflow.model.errors import HostError, RayflowError
from rayflow.model.states import Cause
from rayflow.settings import Settings, shared_environment
from rayflow.worker.folders import host_socket

log = logging.getLogger(__name__)

LONGEST_ACCOUNT = 1500
MANY_HOSTS = 1000


class RayExecutor:
    def __init__(self, settings: Settings, config: NodeConfig, cluster: PrivateCluster | None) -> None:
        self._config = (
            config if cluster else msgspec.structs.replace(config, environment=shared_environment(), is_remote=True)
        )
        self._cluster = cluster
        self._ended_hosts, self._most_ended_hosts = 0, settings.ray.restart_after_hosts
        self._namespace = f"rayflow-{config.name}"
        self._machines: dict[str, Machine] = {}
        address = cluster.addresses().gcs if cluster else settings.ray.address
        # It would print a page about each worker or node that dies, which attempts' records say in a line.
        worker.listen_error_messages = lambda *_: None
        try:
            context = ray.init(address, namespace=self._namespace, log_to_driver=False, logging_level=logging.WARNING)
        except (ConnectionError, RayError) as error:
            raise RayflowError(f"Cannot join the Ray cluster at {address}: {error}") from None
        self.dashboard_url = f"http://{context.dashboard_url}" if context.dashboard_url else None
        self._own_address = f"node:{ray.util.get_node_ip_address()}"
        self._host_class, self._watcher_class = ray.remote(RayflowHost), ray.remote(RayflowWatcher)
        self._probes = StartProbes()
        # The workers that were asked for and not ended. One may be ended while a probe still holds it back.
        self._wanted: set[str] = set()
        self._actors: dict[str, Any] = {}
        # For each host on this machine, its socket and the call in which it serves that.
        self._links: dict[str, tuple[Link, Future[bytes]] | None] = {}
        # For the calls into Ray that wait for its head.
        self._background = ThreadPoolExecutor(1)

    def is_worn(self) -> bool:
        """Ray keeps about 60 kB for each actor that this process has ever used, even after `ray.shutdown`."""
        # Starting over costs more with many hosts to adopt, so a large cluster waits for longer.
        return self._ended_hosts >= self._most_ended_hosts * max(len(self._actors) / MANY_HOSTS, 1)

    def machines(self) -> Future[list[Machine]]:
        return self._background.submit(self._survey)

    def start_host(self, node: str, spec: HostSpec) -> Future[bytes]:
        options = nodes.actor_options(spec.shape, self._machines.get(node))

        def create() -> Any:
            if spec.id not in self._wanted:
                raise HostError("it was ended before it was started")
            try:
                return self._host_class.options(**nodes.pinned(spec.id, node), **options).remote(spec, self._config)
            except (TypeError, ValueError) as error:
                raise RuntimeEnvSetupError(str(error)) from None

        if spec.devices:
            self._call_watcher(node, "claim_gpus", msgspec.msgpack.encode(spec))
        self._wanted.add(spec.id)
        start = partial(self._call, spec.id, create, "greet", b"")
        return self._probes.start(start, node, options["runtime_env"]) if options["runtime_env"] else start()

    def call_host(self, node: str, host_id: str, batch: bytes) -> Future[bytes]:
        if host_id not in self._links:
            socket = host_socket(self._config, node, host_id)
            # Ray's call costs more than all the rest of a short attempt, so a host on this machine is spared it.
            has_our_address = node in self._machines and self._own_address in self._machines[node].resources
            is_near = (
                has_our_address and batch != EMPTY_BATCH and host_id in self._actors and os.access(socket, os.W_OK)
            )
            self._links[host_id] = (Link(socket), self._call_host(host_id, "serve", b"")) if is_near else None
        if (near := self._links[host_id]) is None:
            return self._call_host(host_id, "run", batch)
        link, serving = near
        result: Future[bytes] = Future()

        def pass_on(reply: Future[bytes]) -> None:
            if error := reply.exception():
                # Only Ray knows why the host died.
                serving.add_done_callback(lambda ended: result.set_exception(ended.exception() or error))
            else:
                result.set_result(reply.result())

        link.call(batch).add_done_callback(pass_on)
        return result

    def _call_host(self, host_id: str, method: str, payload: bytes) -> Future[bytes]:
        return self._call(host_id, lambda: ray.get_actor(host_id), method, payload)

    def end_host(self, host_id: str) -> Future[None]:
        self._ended_hosts += 1
        self._wanted.discard(host_id)
        if near := self._links.pop(host_id, None):
            near[0].close()
        return self._background.submit(self._kill, host_id)

    def end_watcher(self, node: str) -> None:
        self._background.submit(self._kill, f"watcher-{node}")

    def ask_watcher(self, node: str, request: bytes) -> Future[bytes]:
        return self._call_watcher(node, "answer", request)

    def _call_watcher(self, node: str, method: str, payload: bytes) -> Future[bytes]:
        name = f"watcher-{node}"

        def create() -> Any:
            options = self._watcher_class.options(**nodes.pinned(name, node), num_cpus=0, get_if_exists=True)
            return options.remote(self._config)

        return self._call(name, create, method, payload)

    def show_demand(self, shapes: list[Shape]) -> None:
        self._background.submit(nodes.request_nodes, shapes).add_done_callback(_log_failure)

    def _survey(self) -> list[Machine]:
        found = nodes.live_machines(is_private=self._cluster is not None)
        self._machines = {machine.id: machine for machine in found}
        return found

    def end_all(self) -> None:
        # Watchers first, or they would replace their leases.
        names = sorted(ray.util.list_named_actors(), reverse=True)
        ours = (name for name in names if name.startswith(("watcher-", "host-", gpu_leases.PREFIX)))
        wait([self._background.submit(self._kill, name) for name in ours])

    def close(self, *, is_idle: bool) -> None:
        self._background.shutdown()
        for link, _ in filter(None, self._links.values()):
            link.close()
        ray.shutdown()
        if is_idle and self._cluster and not self._cluster.daemon.has_other_users():
            self._cluster.stop()

    def _call(self, name: str, find_actor: Callable[[], Any], method: str, payload: bytes) -> Future[bytes]:
        result: Future[bytes] = Future()

        def fail(error: BaseException) -> None:
            self._actors.pop(name, None)
            result.set_exception(_host_error(error))

        def pass_on(reply: Future[bytes]) -> None:
            if error := reply.exception():
                fail(error)
            else:
                result.set_result(reply.result())

        def send() -> None:
            try:
                actor = self._actors.get(name) or self._actors.setdefault(name, find_actor())
                getattr(actor, method).remote(payload).future().add_done_callback(pass_on)
            except Exception as error:
                fail(error)

        if name in self._actors:
            send()
        else:
            self._background.submit(send)
        return result

    def _kill(self, name: str) -> None:
        with suppress(ValueError):  # It is dead already.
            ray.kill(self._actors.pop(name, None) or ray.get_actor(name))


def _log_failure(future: Future[None]) -> None:
    if error := future.exception():
        log.warning("Cannot show Ray's autoscaler the demand: %s", error)


def _host_error(error: BaseException) -> HostError:
    """Ray's account of a death is long, and has the cause at its end."""
    text = str(error).strip()
    if isinstance(error, RuntimeEnvSetupError) or "Failed to set up runtime environment" in text:
        return HostError(f"its runtime_env could not be set up.\n{text[-LONGEST_ACCOUNT:]}", Cause.EXCEPTION)
    if isinstance(error, OutOfMemoryError) or "low on memory" in text:
        return HostError("Ray killed it because its node ran out of memory", Cause.OUT_OF_MEMORY)
    reason = text.splitlines()[-1] if text else type(error).__name__
    if not isinstance(error, ActorDiedError):
        return HostError(reason)
    if error.actor_init_failed:
        return HostError(reason, Cause.EXCEPTION)
    if "SYSTEM_ERROR" in text:
        reason = "it was killed, crashed or called os._exit"
    return HostError(reason, Cause.PREEMPTED if error.preempted else Cause.WORKER_DIED)
