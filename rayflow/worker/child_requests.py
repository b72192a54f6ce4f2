"""The worker's end of the socket over which its attempt makes requests about child tasks."""

import select
import socket
from contextlib import suppress
from multiprocessing.connection import Connection

from rayflow.worker.folders import WorkerFolder


class ChildRequests:
    """Takes the running attempt's requests, which the worker passes on unread, and gives it the responses.

    Each request comes over a connection of its own.
    """

    def __init__(self, folder: WorkerFolder) -> None:
        self._listener = socket.create_server(str(folder.child_socket), family=socket.AF_UNIX)
        self._attempt: Connection | None = None

    def next_before(self, runner: int) -> bytes | None:
        """Wait for a request. None once there is something to read from the runner's descriptor instead."""
        while True:
            waiting = select.poll()
            waiting.register(runner, select.POLLIN)
            waiting.register(self._attempt or self._listener, select.POLLIN)
            ready = {descriptor for descriptor, _ in waiting.poll()}
            if runner in ready:
                self._hang_up()
                return None
            if self._attempt is None:
                self._attempt = Connection(self._listener.accept()[0].detach())
                continue
            with suppress(EOFError, OSError):
                return self._attempt.recv_bytes()
            self._hang_up()

    def respond(self, response: bytes) -> None:
        if self._attempt:
            with suppress(OSError):  # It has ended meanwhile.
                self._attempt.send_bytes(response)
        self._hang_up()

    def _hang_up(self) -> None:
        if self._attempt:
            self._attempt.close()
        self._attempt = None
