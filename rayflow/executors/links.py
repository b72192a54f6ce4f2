"""Both ends of a Unix socket between the scheduler and a process on its machine."""

import socket
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Protocol

from rayflow.model.errors import RayflowError, WorkerError
from rayflow.model.protocol.cluster import NodeConfig
from rayflow.worker.folders import worker_socket

# Asks a worker for its `WorkerReady`. Any other request is a batch.
GET_READY = b"ready"


class Link:
    """A connection with a thread of its own, so that a peer which hangs holds up nothing else."""

    def __init__(self, path: Path, before_connecting: Callable[[], object] = lambda: None) -> None:
        self._path = str(path)
        self._before_connecting = before_connecting
        self._connection: Connection | None = None
        self._thread = ThreadPoolExecutor(1)
        # A call that ends when the peer does, and fails with a better account of its death than a socket gives.
        self.supervised_by: Future[bytes] | None = None

    def call(self, request: bytes) -> Future[bytes]:
        reply = self._thread.submit(self._exchange, request)
        return reply if self.supervised_by is None else _with_cause(reply, self.supervised_by)

    def close(self) -> None:
        self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)

    def _exchange(self, request: bytes) -> bytes:
        try:
            if self._connection is None:
                self._before_connecting()
                self._connection = Client(self._path)
            self._connection.send_bytes(request)
            return self._connection.recv_bytes()
        except (OSError, EOFError, RayflowError) as error:
            self._disconnect()
            raise WorkerError("its connection was lost") from error

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


def _with_cause(reply: Future[bytes], supervising: Future[bytes]) -> Future[bytes]:
    result: Future[bytes] = Future()

    def pass_on(reply: Future[bytes]) -> None:
        if error := reply.exception():
            supervising.add_done_callback(lambda ended: result.set_exception(ended.exception() or error))
        else:
            result.set_result(reply.result())

    reply.add_done_callback(pass_on)
    return result


class WorkerLinks:
    """The scheduler's links to the workers on its machine."""

    def __init__(self, config: NodeConfig) -> None:
        self._config = config
        self._links: dict[str, Link] = {}

    def get(self, worker_id: str) -> Link | None:
        return self._links.get(worker_id)

    def open(self, node: str, worker_id: str, before_connecting: Callable[[], object] = lambda: None) -> Link:
        link = self._links[worker_id] = Link(worker_socket(self._config, node, worker_id), before_connecting)
        return link

    def close(self, worker_id: str) -> None:
        if link := self._links.pop(worker_id, None):
            link.close()

    def close_all(self) -> None:
        for worker_id in list(self._links):
            self.close(worker_id)


class Served(Protocol):
    def get_ready(self) -> bytes: ...

    def run(self, batch: bytes) -> bytes: ...


class WorkerEnd:
    """The worker's end of a link."""

    def __init__(self, worker: Served, listener: socket.socket) -> None:
        self._worker, self._listener = worker, listener

    def serve_one_scheduler(self) -> None:
        with accept(self._listener) as scheduler, suppress(EOFError, ConnectionError):
            while True:
                request = scheduler.recv_bytes()
                scheduler.send_bytes(self._worker.get_ready() if request == GET_READY else self._worker.run(request))


def listen(path: Path) -> socket.socket:
    return socket.create_server(str(path), family=socket.AF_UNIX)


def accept(listener: socket.socket) -> Connection:
    return Connection(listener.accept()[0].detach())
