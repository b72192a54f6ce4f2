"""The Local executor's watcher, which is also the parent of its hosts.

It has a single thread and has already imported the worker, so a new host is one quick and safe fork.
"""

import gc
import os
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import NoReturn

import msgspec

from rayflow.executors.daemons import keep_lock
from rayflow.executors.links import HostEnd, accept, listen
from rayflow.executors.local.wire import NODE, SPAWN, watcher_socket
from rayflow.model.cluster import HostSpec, NodeConfig
from rayflow.worker.children import describe_exit
from rayflow.worker.host import Host
from rayflow.worker.shipping import SHIPPING_SECONDS
from rayflow.worker.surroundings import Surroundings
from rayflow.worker.watcher import Watcher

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

    def serve(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        next_shipment = 0.0
        try:
            while True:
                for ready in wait([self._listener, *self._clients], SHIPPING_SECONDS):
                    if isinstance(ready, Connection):
                        self._answer(ready)
                    else:
                        self._clients.append(accept(self._listener))
                if time.monotonic() > next_shipment:
                    self._reap()
                    self._watcher.tend()
                    next_shipment = time.monotonic() + SHIPPING_SECONDS
        except SystemExit:
            self._watcher.release_all()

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
            if os.fork() == 0:
                self._become_host(spec, listener)

    def _become_host(self, spec: HostSpec, listener: socket.socket) -> NoReturn:
        try:
            os.setsid()
            os.close(self._lock)
            self._listener.close()
            for client in self._clients:
                client.close()
            end = HostEnd(Host(spec, self._config, Surroundings(NODE)), listener)
            while True:
                end.serve_one_scheduler()
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._exits[ended[0]] = os.waitstatus_to_exitcode(ended[1])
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
