"""Naming this process to others, so that those on its machine can tell at once when it has died."""

import os
import socket
from pathlib import Path

import psutil


def _machine() -> str:
    """Name this machine and its PID namespace, since containers can share a host name and not see each other's
    processes.
    """
    return f"{socket.gethostname()}/{Path('/proc/self/ns/pid').resolve().name}"


def this_process() -> str:
    return f"{_machine()}/{os.getpid()}"


def is_dead(process: str | None) -> bool:
    """Whether a process is on this machine and has died, which spares the wait for its heartbeats to stop.

    A mistake is safe, since whoever is replaced can no longer commit.
    """
    machine, _, pid = (process or "").rpartition("/")
    try:
        return machine == _machine() and psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
