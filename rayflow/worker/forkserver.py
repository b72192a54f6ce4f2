"""A warmed-up process that forks children on request, and leaves nothing of them behind.

Each request brings three descriptors: the child's connection to the client, a file, and a control. The server sends
the child's pid along the control, and kills the child when the client lets go. Once the child and all its descendants
have ended, it sends the exit code and closes the file. So a client that dies, however it dies, leaves no process.
"""

import os
import signal
import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from rayflow.worker import children

LOOK_SECONDS = 1


@dataclass
class Child:
    file: int
    control: Connection
    # Until its client lets go, or it ends.
    is_held: bool = True
    exit_code: int | None = None


class ForkServer:
    def __init__(self, requests: socket.socket, run_child: Callable[[Connection, int], object]) -> None:
        """`run_child` is given the child's connection and the file."""
        self._requests = requests
        self._run_child = run_child
        self._children: dict[int, Child] = {}
        self._deaths, self._death_alarm = socket.socketpair()

    def serve(self, is_over: Callable[[], bool] = lambda: False) -> None:
        """Fork children until the requests end, or `is_over` says so at a moment when there are none."""
        children.adopt_orphans()
        self._death_alarm.setblocking(False)
        signal.set_wakeup_fd(self._death_alarm.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        try:
            while self._take_events() and (self._children or not is_over()):
                pass
        finally:
            children.end_own_children()

    def _take_events(self) -> bool:
        held = {pid: child for pid, child in self._children.items() if child.is_held}
        ready = wait([self._requests, self._deaths, *(child.control for child in held.values())], LOOK_SECONDS)
        for pid, child in held.items():
            if child.control in ready:
                children.kill_group(pid)
                child.is_held = False
        if self._deaths in ready:
            self._deaths.recv(4096)
            self._reap()
        if self._requests in ready:
            if not (descriptors := socket.recv_fds(self._requests, 1, 3)[1]):
                return False
            self._fork(*descriptors)
        return True

    def _fork(self, connection: int, file: int, control: int) -> None:
        for descriptor in (connection, file):
            os.set_inheritable(descriptor, False)
        if (pid := os.fork()) == 0:
            os.close(control)
            self._become_child(connection, file)
        os.close(connection)
        self._children[pid] = Child(file, Connection(control))
        _send_number(self._children[pid].control, pid)

    def _become_child(self, connection: int, file: int) -> NoReturn:
        exit_now = os._exit
        try:
            os.setpgid(0, 0)
            children.adopt_orphans()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (self._requests, self._deaths, self._death_alarm):
                inherited.close()
            for sibling in self._children.values():
                sibling.control.close()
                os.close(sibling.file)
            self._run_child(Connection(connection), file)
        except BaseException:
            traceback.print_exc()
        finally:
            exit_now(1)

    def _reap(self) -> None:
        """Clean up after ended children. Each adopts its own orphans, so any that come here are an ended one's."""
        for pid, code in children.reap():
            if pid in self._children:
                self._children[pid].is_held, self._children[pid].exit_code = False, code
        ended = [pid for pid, child in self._children.items() if child.exit_code is not None]
        if ended and not children.kill_own_children(spare=self._children):
            for child in map(self._children.pop, ended):
                os.close(child.file)
                with child.control:
                    _send_number(child.control, child.exit_code or 0)


def _send_number(control: Connection, number: int) -> None:
    with suppress(OSError):  # The client has let go.
        control.send_bytes(b"%d" % number)
