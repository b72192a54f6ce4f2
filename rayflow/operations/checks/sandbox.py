"""Evaluating what users wrote, such as a schema or Markdown, under limits of time and memory.

That takes a child process. A regular expression or a native library holds the interpreter until it is done, so in a
thread it could be neither stopped nor kept from stopping all the others.
"""

import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from rayflow.model.errors import InvalidError

T = TypeVar("T")

MEMORY_BYTES = 400 << 20
# More are started when they are needed, and the server's flow control bounds how many that can be.
MOST_IDLE = 2


class PastLimitError(InvalidError):
    pass


class _Child:
    """A process that evaluates calls. It ends when its pipe closes, and so when this process does."""

    def __init__(self) -> None:
        own, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"]
            # In a session of its own, Ctrl-C does not reach it.
            self.process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
        self.pipe = Connection(own.detach())

    def end(self) -> None:
        self.pipe.close()
        self.process.kill()
        self.process.wait()


_idle: list[_Child] = []
_lock = threading.Lock()


def call(what: str, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a child process, and return or raise what it does.

    `seconds` are of processor time, so a busy machine refuses no more. The function and the arguments are Rayflow's own
    and plain data, so no user's pickle is ever loaded.
    """
    with _lock:
        child = _idle.pop() if _idle else None
    if child is None or child.process.poll() is not None:
        child = _Child()
    try:
        child.pipe.send((seconds, function, arguments))
        result, error = child.pipe.recv()
    except (EOFError, ConnectionError):
        child.end()
        limits = f"{seconds:.2g} s or {MEMORY_BYTES >> 20} MiB"
        raise PastLimitError(f"{what} takes more than the limit of {limits}") from None
    with _lock:
        if is_kept := len(_idle) < MOST_IDLE:
            _idle.append(child)
    if not is_kept:
        child.end()
    if error:
        raise error
    found: T = result
    return found


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The limit may be lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    pipe = Connection(0)
    with suppress(EOFError, ConnectionError, MemoryError):
        while True:
            pipe.send(_answer(*pipe.recv()))


def _answer(seconds: float, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
    # The signal has no handler, so it ends the process whatever that is doing.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return function(*arguments), None
    except MemoryError:
        raise
    except Exception as error:
        return None, error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
