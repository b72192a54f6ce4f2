"""Ending the processes that an attempt started."""

import ctypes
import os
import signal
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# Names the worker's folder in every attempt, so that its descendants can be found even without their ancestors.
WORKER_VARIABLE = "RAYFLOW_WORKER_FOLDER"
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36

_libc = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """Make a descendant that daemonizes itself our child, and not init's."""
    _libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_with_parent() -> None:
    _libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def be_first_to_die() -> None:
    """Have the kernel, when memory runs out, kill this process or its descendants before any that all DAGs share."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def reap() -> Iterator[tuple[int, int]]:
    """The pid and the exit code of each child that has ended."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def kill_own_children(spare: Container[int] = ()) -> bool:
    """Kill this process's children, and return whether any are left to wait for. Another user's do not count."""
    found = False
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.pid not in spare:
                child.kill()
                found = True
    return found


def end_own_children() -> None:
    """End this process's children. Where it adopts orphans, that ends every descendant, a generation at a time."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0] or (kill_own_children() and os.wait()):
            pass


def kill_all(processes: list[psutil.Process]) -> list[psutil.Process]:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    return processes


def kill_tree(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return kill_all([process, *process.children(recursive=True)])
    return []


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_group(pid: int) -> None:
    """Kill a child and its process group, which it may have left or not yet made."""
    for kill in (os.killpg, os.kill):
        with suppress(OSError):
            kill(pid, signal.SIGKILL)


def kill_orphans(known: list[psutil.Process], worker_folder: str) -> None:
    """End a worker's attempts and the programs that they started, for when no template is there to do it."""
    for process in known:
        kill_tree(process)
    everyone = psutil.process_iter(["environ"])
    kill_all([one for one in everyone if (one.info["environ"] or {}).get(WORKER_VARIABLE) == worker_folder])


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"it exited with code {code}"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return f"it was killed by {name}"
