"""The Local executor's node agent, which is also the parent of its workers.

It has a single thread and has already imported the worker, so a new worker is one quick and safe fork. Its maintenance
needs threads, so a child does that.
"""

import gc
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait

import msgspec
from cachetools import FIFOCache

from rayflow.executors.daemons import keep_lock
from rayflow.executors.links import WorkerEnd, accept, listen
from rayflow.executors.local.wire import NODE, SPAWN, agent_socket
from rayflow.model.protocol.cluster import NodeConfig, WorkerSpec
from rayflow.worker.agent.maintenance import start_maintenance
from rayflow.worker.agent.node_agent import TICK_SECONDS, NodeAgent
from rayflow.worker.children import describe_exit, end_with_parent
from rayflow.worker.executor_context import ExecutorContext
from rayflow.worker.worker import Worker

REMEMBERED_EXITS = 1000


class LocalNodeAgent:
    def __init__(self, config: NodeConfig) -> None:
        self._config = config
        self._lock = keep_lock()
        self._exits = FIFOCache[int, int](REMEMBERED_EXITS)
        self._agent = NodeAgent(config, NODE, self._exit_of)
        agent_socket(config).unlink(missing_ok=True)
        self._listener = listen(agent_socket(config))
        self._clients: list[Connection] = []
        self._maintenance_pid: int | None = None

    def serve(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        next_tick = 0.0
        try:
            while True:
                for ready in wait([self._listener, *self._clients], TICK_SECONDS):
                    if isinstance(ready, Connection):
                        self._answer(ready)
                    else:
                        self._clients.append(accept(self._listener))
                if time.monotonic() > next_tick:
                    self._tick()
                    next_tick = time.monotonic() + TICK_SECONDS
        except SystemExit:
            self._agent.release_all()

    def _tick(self) -> None:
        self._reap()
        self._agent.tick()
        if self._maintenance_pid is None:
            self._maintenance_pid = self._fork(self._maintain)

    def _maintain(self) -> None:
        end_with_parent()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        start_maintenance(self._config, self._agent.node)
        threading.Event().wait()

    def _answer(self, client: Connection) -> None:
        try:
            request = client.recv_bytes()
            if request.startswith(SPAWN):
                self._spawn(msgspec.msgpack.decode(request.removeprefix(SPAWN), type=WorkerSpec))
                client.send_bytes(b"")
            else:
                client.send_bytes(self._agent.answer(request))
        except Exception as error:
            if not isinstance(error, EOFError | ConnectionError):
                traceback.print_exc()
            self._clients.remove(client)
            client.close()

    def _spawn(self, spec: WorkerSpec) -> None:
        folder = self._agent.node.worker(spec.id)
        folder.create(spec.term)
        with listen(folder.socket) as listener:
            self._fork(lambda: self._serve_as_worker(spec, listener))

    def _serve_as_worker(self, spec: WorkerSpec, listener: socket.socket) -> None:
        end = WorkerEnd(Worker(spec, self._config, ExecutorContext(NODE)), listener)
        while True:
            end.serve_one_scheduler()

    def _fork(self, work: Callable[[], None]) -> int:
        if pid := os.fork():
            return pid
        try:
            os.setsid()
            os.close(self._lock)
            self._listener.close()
            for client in self._clients:
                client.close()
            work()
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._exits[ended[0]] = os.waitstatus_to_exitcode(ended[1])
                if ended[0] == self._maintenance_pid:
                    self._maintenance_pid = None

    def _exit_of(self, pid: int) -> str | None:
        self._reap()
        code = self._exits.get(pid)
        return None if code is None else describe_exit(code)


if __name__ == "__main__":
    # Workers share these objects' memory only as long as no collection writes to them.
    gc.freeze()
    LocalNodeAgent(msgspec.json.decode(sys.argv[1], type=NodeConfig)).serve()
