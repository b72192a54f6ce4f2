"""Both ends of a Unix socket between the scheduler and a process on its machine."""

import socket
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Protocol

from rayflow.model.errors import RayflowError, WorkerError

# Asks a worker for its greeting. Any other request is a batch.
GREET = b"greet"


class Link:
    """A connection with a thread of its own, so that a peer which hangs holds up nothing else."""

    def __init__(self, path: Path, before_connecting: Callable[[], object] = lambda: None) -> None:
        self._path = str(path)
        self._before_connecting = before_connecting
        self._connection: Connection | None = None
        self._thread = ThreadPoolExecutor(1)

    def call(self, request: bytes) -> Future[bytes]:
        return self._thread.submit(self._exchange, request)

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


class Served(Protocol):
    def greet(self) -> bytes: ...

    def run(self, batch: bytes) -> bytes: ...


class WorkerEnd:
    def __init__(self, worker: Served, listener: socket.socket) -> None:
        self._worker, self._listener = worker, listener

    def serve_one_scheduler(self) -> None:
        with accept(self._listener) as scheduler, suppress(EOFError, ConnectionError):
            while True:
                request = scheduler.recv_bytes()
                scheduler.send_bytes(self._worker.greet() if request == GREET else self._worker.run(request))


def listen(path: Path) -> socket.socket:
    return socket.create_server(str(path), family=socket.AF_UNIX)


def accept(listener: socket.socket) -> Connection:
    return Connection(listener.accept()[0].detach())
