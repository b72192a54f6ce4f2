"""The Local executor's watcher, which is also the parent of its hosts.

It has a single thread and has already imported the worker, so a new host is one quick and safe fork. Its chores
need threads, so a child does them.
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

from rayflow.executors.daemons import keep_lock
from rayflow.executors.links import HostEnd, accept, listen
from rayflow.executors.local.wire import NODE, SPAWN, watcher_socket
from rayflow.model.cluster import HostSpec, NodeConfig
from rayflow.worker.children import describe_exit, end_with_parent
from rayflow.worker.chores import start_chores
from rayflow.worker.host import Host
from rayflow.worker.surroundings import Surroundings
from rayflow.worker.watcher import TENDING_SECONDS, Watcher

REMEMBERED_EXITS = 1000


class Parent:
    def __init__(self, config: NodeConfig) -> None:
        self._config = config
        self._lock = keep_lock()
        self._exits: dict[int, int] = {}
        self._watcher = Watcher(config, NODE, self._exit_of)
        watcher_socket(config).unlink(missing_ok=True)
        self._listener = listen(watcher_socket(config))
        self._clients: list[Connection] = []
        self._chores_pid: int | None = None

    def serve(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        next_tending = 0.0
        try:
            while True:
                for ready in wait([self._listener, *self._clients], TENDING_SECONDS):
                    if isinstance(ready, Connection):
                        self._answer(ready)
                    else:
                        self._clients.append(accept(self._listener))
                if time.monotonic() > next_tending:
                    self._tend()
                    next_tending = time.monotonic() + TENDING_SECONDS
        except SystemExit:
            self._watcher.release_all()

    def _tend(self) -> None:
        self._reap()
        self._watcher.tend()
        if self._chores_pid is None:
            self._chores_pid = self._fork(self._do_chores)

    def _do_chores(self) -> None:
        end_with_parent()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        start_chores(self._config, self._watcher.node)
        threading.Event().wait()

    def _answer(self, client: Connection) -> None:
        try:
            request = client.recv_bytes()
            if request.startswith(SPAWN):
                self._spawn(msgspec.msgpack.decode(request.removeprefix(SPAWN), type=HostSpec))
                client.send_bytes(b"")
            else:
                client.send_bytes(self._watcher.answer(request))
        except Exception as error:
            if not isinstance(error, EOFError | ConnectionError):
                traceback.print_exc()
            self._clients.remove(client)
            client.close()

    def _spawn(self, spec: HostSpec) -> None:
        folder = self._watcher.node.host(spec.id)
        folder.path.mkdir()
        with listen(folder.socket) as listener:
            self._fork(lambda: self._serve_as_worker(spec, listener))

    def _serve_as_worker(self, spec: HostSpec, listener: socket.socket) -> None:
        end = HostEnd(Host(spec, self._config, Surroundings(NODE)), listener)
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
                if ended[0] == self._chores_pid:
                    self._chores_pid = None
                if len(self._exits) > REMEMBERED_EXITS:
                    del self._exits[next(iter(self._exits))]

    def _exit_of(self, pid: int) -> str | None:
        self._reap()
        code = self._exits.get(pid)
        return None if code is None else describe_exit(code)


if __name__ == "__main__":
    # Hosts share these objects' memory only as long as no collection writes to them.
    gc.freeze()
    Parent(msgspec.json.decode(sys.argv[1], type=NodeConfig)).serve()
