"""The scheduler's side of one gateway. Two threads do the talking, so that nothing here blocks. It imports no Ray."""

import itertools
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Pipe
from queue import SimpleQueue
from typing import Any, NamedTuple

from rayflow.model.errors import RayflowError
from rayflow.model.protocol.cluster import NodeConfig
from rayflow.settings import without_credentials

log = logging.getLogger(__name__)

CLOSING_SECONDS = 30


class Joined(NamedTuple):
    dashboard_url: str | None
    # The resource by which Ray marks the nodes of this machine.
    own_address: str


class Request(NamedTuple):
    # Of `Gateway`.
    method: str
    arguments: tuple[object, ...]
    answer: Future[Any]


class GatewayProcess:
    def __init__(self, config: NodeConfig, address: Callable[[], str]) -> None:
        """Start a gateway and wait until it has joined. `address` may wait for the cluster, while Ray is imported."""
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rayflow.executors.ray.gateway", str(theirs.fileno())],
                env=without_credentials(os.environ),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                # It has to outlive a signal to the scheduler's group, to end the idle workers.
                start_new_session=True,
            )
        self.joined = self._join(config, address)
        self.is_open = True
        self._numbers = itertools.count()
        self._unanswered: dict[int, Request] = {}
        self._outbox: SimpleQueue[tuple[int, str, tuple[object, ...]] | None] = SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, daemon=True).start()

    def ask(self, method: str, *arguments: object) -> Future[Any]:
        self.send(request := Request(method, arguments, Future()))
        return request.answer

    def send(self, request: Request) -> None:
        self._unanswered[number := next(self._numbers)] = request
        self._outbox.put((number, request.method, request.arguments))

    def unanswered(self) -> list[Request]:
        return list(self._unanswered.copy().values())

    def stop_taking(self) -> None:
        """Tell the gateway to end, once it has ended the workers that it was told to."""
        self.is_open = False
        self._outbox.put(None)

    def close(self) -> None:
        """Wait for the gateway to end, after `stop_taking`. No answer comes once this has returned."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(CLOSING_SECONDS)
        self._kill()
        self._reader.join()
        self._connection.close()

    def _join(self, config: NodeConfig, address: Callable[[], str]) -> Joined:
        try:
            self._connection.send((config, address()))
            joined: Joined | RayflowError = self._connection.recv()
        except (EOFError, OSError):
            joined = RayflowError("The process that talks to Ray ended as it started")
        except RayflowError as error:
            joined = error
        if isinstance(joined, RayflowError):
            self._kill()
            raise joined
        return joined

    def _kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _write(self) -> None:
        with suppress(OSError):
            while True:
                self._connection.send(message := self._outbox.get())
                if message is None:
                    break

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, result, error = self._connection.recv()
                answer = self._unanswered.pop(number).answer
                if error:
                    answer.set_exception(error)
                else:
                    answer.set_result(result)
        if self.is_open:
            # Ray ends its clients when its head is gone. The next scheduler adopts whatever still runs.
            log.error("The process that talks to Ray has ended, and so the scheduler does too. Running tasks go on.")
            os._exit(1)
