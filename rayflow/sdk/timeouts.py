"""Interrupting code that has run out of time."""

import _thread
import ctypes
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rayflow.sdk.exceptions import AirflowTaskTimeout
from rayflow.settings import settings

# Programs have no use for it, and it does nothing if it comes when there is no handler.
WAKE_UP = signal.SIGURG
# The watchdogs of the main thread, outermost first.
_watching: list["_Watchdog"] = []


@contextmanager
def time_limit(seconds: float, error_message: str) -> Iterator[None]:
    """Set a limit that the code within cannot lift. It leaves `signal.alarm` and the interval timers to that code.

    Code that ends late without an error, having caught the exception or been beyond its reach, gets it as it ends.
    """
    watchdog = _Watchdog(seconds, error_message)
    try:
        with watchdog.watching():
            yield
    except AirflowTaskTimeout as error:
        error.args = error.args or (error_message,)
        raise
    if watchdog.is_late():
        raise AirflowTaskTimeout(error_message)


class _Watchdog:
    def __init__(self, seconds: float, error_message: str) -> None:
        self.error_message = error_message
        self.has_to_raise = False
        self._deadline, self._thread = time.monotonic() + seconds, threading.get_ident()
        self._ended = threading.Event()
        self._is_over = False
        # So that no interruption is sent once the code has ended.
        self._sending = threading.Lock()

    def is_late(self) -> bool:
        return time.monotonic() >= self._deadline

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, WAKE_UP, signal.signal(WAKE_UP, _on_wake_up) or signal.SIG_DFL)
                _watching.append(self)
                stack.callback(_watching.remove, self)
            stack.callback(self._end)
            # Not a `Thread`, which code that joins all others would wait for.
            _thread.start_new_thread(self._watch, (settings().core.killed_task_cleanup_time,))
            yield

    def _watch(self, cleanup_seconds: float) -> None:
        pause = self._deadline - time.monotonic()
        while not self._ended.wait(min(pause, threading.TIMEOUT_MAX)):
            with self._sending:
                if not self._is_over:
                    self._interrupt()
            pause = max(cleanup_seconds, 1)

    def _interrupt(self) -> None:
        if self in _watching and signal.getsignal(WAKE_UP) is _on_wake_up:
            self.has_to_raise = True
            # The first ends a sleep or a read. The second runs the handler even if the signal is blocked.
            signal.pthread_kill(self._thread, WAKE_UP)
            _thread.interrupt_main(WAKE_UP)
        else:
            # The thread raises it at its next call.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread), ctypes.py_object(AirflowTaskTimeout)
            )

    def _end(self) -> None:
        # One that was just sent is not withdrawn, since Python 3.11 would then hang any code that is traced.
        try:
            with self._sending:
                self._is_over = True
        finally:
            self._ended.set()


def _on_wake_up(number: int, frame: object) -> None:
    for watchdog in _watching:
        if watchdog.has_to_raise:
            watchdog.has_to_raise = False
            raise AirflowTaskTimeout(watchdog.error_message)


@contextmanager
def alarm(seconds: float, error_message: str = "Timed out") -> Iterator[None]:
    """Set a limit that code sets for itself, and may catch. It takes SIGALRM, and starts no thread."""

    def expire(signum: int, frame: object) -> None:
        raise AirflowTaskTimeout(error_message)

    # There is one timer, and an inner limit must not cancel an outer one.
    started, (outer_left, _) = time.monotonic(), signal.getitimer(signal.ITIMER_REAL)
    if 0 < outer_left <= seconds:
        yield
        return
    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        if outer_left:
            signal.setitimer(signal.ITIMER_REAL, max(outer_left - (time.monotonic() - started), 1e-6))
