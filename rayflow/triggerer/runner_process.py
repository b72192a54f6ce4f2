"""A supervisor's side of one runner. Two threads do the talking, so that a runner that hangs holds up nothing."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

import msgspec

from rayflow.settings import without_credentials
from rayflow.triggerer.messages import Command, Job, LoopHolder, Report, Setup


class RunnerProcess:
    def __init__(self, setup: Setup, on_report: Callable[["RunnerProcess", Report | None], None]) -> None:
        """`on_report` is called from another thread with each report, and with None once the runner has died."""
        self.jobs: dict[int, Job] = {}
        self.is_ready = False
        self.last_needed = time.monotonic()
        self._on_report = on_report
        self._unsent: list[Command] = []
        self._outbox: SimpleQueue[Setup | list[Command] | None] = SimpleQueue()
        self._outbox.put(setup)
        self._socket, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as shared:
            shared.truncate(LoopHolder.LAYOUT.size)
            self.loop_holder = LoopHolder(shared.fileno())
            descriptors = [theirs.fileno(), shared.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rayflow.triggerer.runner", *map(str, descriptors)],
                env=without_credentials(os.environ),
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._link = Connection(os.dup(self._socket.fileno()))
        self._reader = threading.Thread(target=self._read, daemon=True)
        for thread in (self._reader, *(threading.Thread(target=job, daemon=True) for job in (self._write, self._reap))):
            thread.start()

    @property
    def exit_code(self) -> int:
        return self._process.wait()

    def send(self, command: Command) -> None:
        self._unsent.append(command)

    def flush(self) -> None:
        if self._unsent:
            self._outbox.put(self._unsent)
            self._unsent = []

    def stop(self) -> None:
        """Ask the runner to let its triggers clean up, and then to end."""
        self._outbox.put(None)

    def wait(self, seconds: float) -> None:
        self._reader.join(seconds)
        self.kill()

    def kill(self) -> None:
        self._process.kill()

    def _write(self) -> None:
        with suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._link.send_bytes(msgspec.msgpack.encode(message))
            self._socket.shutdown(socket.SHUT_WR)

    def _reap(self) -> None:
        """Kill the runner's group once it has ended, since a child that a trigger forked could keep the link open."""
        self._process.wait()
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _read(self) -> None:
        decode = msgspec.msgpack.Decoder(Report).decode
        with suppress(EOFError, OSError, msgspec.DecodeError):
            while True:
                self._on_report(self, decode(self._link.recv_bytes()))
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self.kill()
        self.stop()
        self._socket.close()
        self._on_report(self, None)
