"""The process that makes the scheduler's calls into Ray. It ends when its scheduler does.

Workers and node agents are detached actors that Ray never restarts: they outlive the scheduler, and run nothing twice.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import msgspec
import ray
from ray._private import worker
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError, RuntimeEnvSetupError

from rayflow.core.cluster.matching import has_image
from rayflow.executors.ray import gpu_leases, nodes
from rayflow.executors.ray.actors import NumberedCall, RayflowNodeAgent, RayflowWorker
from rayflow.executors.ray.autoscaler import Autoscaler
from rayflow.executors.ray.card_survey import CardSurvey
from rayflow.executors.ray.containers import without_image
from rayflow.executors.ray.gateway_process import Joined
from rayflow.executors.ray.start_probes import RuntimeEnv, StartProbes
from rayflow.executors.ray.variables import split_variables
from rayflow.model.errors import RayflowError, WorkerError
from rayflow.model.protocol.cluster import NodeConfig, NodeInfo, Outlook, SchedulingClass, Shortage, WorkerSpec
from rayflow.model.resources import ResourceRequest
from rayflow.model.states import Cause

LONGEST_ACCOUNT = 1500
AGENT_PREFIX = "agent-"


class Gateway:
    """Makes the calls that `RayExecutor` asks for. No method blocks."""

    def __init__(self, config: NodeConfig, address: str) -> None:
        self._config = config
        self._namespace = f"rayflow-{config.name}"
        self._nodes: dict[str, NodeInfo] = {}
        # It would print a page about each worker or node that dies, which attempts' records say in a line.
        worker.listen_error_messages = lambda *_: None
        try:
            context = ray.init(address, namespace=self._namespace, log_to_driver=False, logging_level=logging.WARNING)
        except (ConnectionError, RayError) as error:
            raise RayflowError(f"Cannot join the Ray cluster at {address}: {error}") from None
        dashboard_url = f"http://{context.dashboard_url}" if context.dashboard_url else None
        self.joined = Joined(dashboard_url, f"node:{ray.util.get_node_ip_address()}")
        self._worker_class, self._agent_class = ray.remote(RayflowWorker), ray.remote(RayflowNodeAgent)
        self._probes = StartProbes(config)
        self._cards = CardSurvey(is_remote=config.is_remote)
        self._autoscaler = Autoscaler() if config.is_remote else None
        # The workers that were asked for and not ended. One may be ended while a probe still holds it back.
        self._wanted: set[str] = set()
        self._actors: dict[str, Any] = {}
        # For the calls into Ray that wait for its head.
        self._background = ThreadPoolExecutor(1)
        self._survey()

    def list_nodes(self) -> Future[list[NodeInfo]]:
        return self._background.submit(self._survey)

    def start_worker(self, node: str, spec: WorkerSpec) -> Future[bytes]:
        options = nodes.pinned(spec.id, node) | {"num_cpus": 0}
        if not spec.is_borrowing:
            options |= nodes.actor_options(spec.sched_class, self._nodes.get(node))

        def create(runtime_env: RuntimeEnv) -> Any:
            if spec.id not in self._wanted:
                raise WorkerError("it was ended before it was started")
            try:
                return self._worker_class.options(**options, runtime_env=runtime_env or None).remote(spec, self._config)
            except (TypeError, ValueError) as error:
                raise RuntimeEnvSetupError(str(error)) from None

        def start(runtime_env: RuntimeEnv) -> Future[bytes]:
            return self._call(spec.id, partial(create, runtime_env), "get_ready", b"")

        if spec.devices:
            self._call_agent(node, "claim_gpus", msgspec.msgpack.encode(spec))
        self._wanted.add(spec.id)
        return self._probes.start(start, node, spec.sched_class, self._runtime_env(spec.sched_class.request, node))

    def _runtime_env(self, request: ResourceRequest, node: str) -> RuntimeEnv:
        runtime_env, _ = split_variables(request.read_runtime_env())
        if request.image and (info := self._nodes.get(node)) and has_image(request.image, info):
            return without_image(runtime_env)
        return runtime_env

    def call_worker(self, worker_id: str, method: str, call: NumberedCall) -> Future[bytes]:
        return self._call(worker_id, lambda: ray.get_actor(worker_id), method, call)

    def end_worker(self, worker_id: str) -> Future[None]:
        self._wanted.discard(worker_id)
        return self._background.submit(self._kill, worker_id)

    def end_agent(self, node: str) -> Future[None]:
        return self._background.submit(self._kill, AGENT_PREFIX + node)

    def ask_agent(self, node: str, request: bytes) -> Future[bytes]:
        return self._call_agent(node, "answer", request)

    def _call_agent(self, node: str, method: str, payload: bytes) -> Future[bytes]:
        name = AGENT_PREFIX + node

        def create() -> Any:
            options = self._agent_class.options(**nodes.pinned(name, node), num_cpus=0, get_if_exists=True)
            return options.remote(self._config)

        return self._call(name, create, method, payload)

    def show_demand(self, shortages: list[Shortage], known: frozenset[str]) -> Future[dict[SchedulingClass, Outlook]]:
        return self._background.submit(lambda: self._autoscaler.show(shortages, known) if self._autoscaler else {})

    def _survey(self) -> list[NodeInfo]:
        found = nodes.live_nodes(is_private=not self._config.is_remote)
        self._cards.ask(found)
        if self._autoscaler:
            found = self._autoscaler.hand_over(found)
        found = self._cards.with_answers(found)
        if self._autoscaler:
            self._autoscaler.learn_cards(found)
        self._nodes = {node.id: node for node in found}
        return found

    def end_all(self) -> Future[None]:
        return self._background.submit(self._kill_all)

    def close(self) -> None:
        self._background.shutdown()

    def _kill_all(self) -> None:
        names = ray.util.list_named_actors()
        # Node agents first, or they would replace their leases.
        for prefix in (AGENT_PREFIX, "worker-", gpu_leases.PREFIX):
            for name in names:
                if name.startswith(prefix):
                    self._kill(name)

    def _call(self, name: str, find_actor: Callable[[], Any], method: str, payload: object) -> Future[bytes]:
        result: Future[bytes] = Future()

        def fail(error: BaseException) -> None:
            self._actors.pop(name, None)
            result.set_exception(_worker_error(error))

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


def _worker_error(error: BaseException) -> WorkerError:
    """Sum up Ray's account of a death, which is long and has the cause at its end."""
    text = str(error).strip()
    if isinstance(error, RuntimeEnvSetupError) or "Failed to set up runtime environment" in text:
        return WorkerError(f"its runtime_env could not be set up.\n{text[-LONGEST_ACCOUNT:]}", Cause.EXCEPTION)
    if isinstance(error, OutOfMemoryError) or "low on memory" in text:
        return WorkerError("Ray killed it because its node ran out of memory", Cause.OUT_OF_MEMORY)
    reason = text.splitlines()[-1] if text else type(error).__name__
    if not isinstance(error, ActorDiedError):
        return WorkerError(reason)
    if error.actor_init_failed:
        return WorkerError(reason, Cause.EXCEPTION)
    if "SYSTEM_ERROR" in text:
        reason = "it was killed, crashed or called os._exit"
    return WorkerError(reason, Cause.PREEMPTED if error.preempted else Cause.WORKER_DIED)


def main(scheduler: Connection) -> None:
    try:
        gateway = Gateway(*scheduler.recv())
    except RayflowError as error:
        scheduler.send(error)
        return
    scheduler.send(gateway.joined)
    sending = threading.Lock()

    def answer(number: int, done: Future[Any]) -> None:
        error = done.exception()
        # Any other kind would have the scheduler import Ray.
        plain = error and (error if isinstance(error, WorkerError) else WorkerError(str(error)))
        with sending, suppress(OSError):
            scheduler.send((number, None if error else done.result(), plain))

    while request := scheduler.recv():
        number, method, arguments = request
        getattr(gateway, method)(*arguments).add_done_callback(partial(answer, number))
    gateway.close()


if __name__ == "__main__":
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    with suppress(EOFError, ConnectionError):
        main(Connection(descriptor))
    # Not `ray.shutdown`, which would fail the calls that are under way although their workers are well.
    os._exit(0)
