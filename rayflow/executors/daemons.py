"""Processes that have to outlive the scheduler that starts them: the private Ray head and the Local node agent."""

import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from rayflow.model.errors import RayflowError
from rayflow.settings import Settings, without_credentials
from rayflow.worker.children import kill_all

# Set for each daemon, so that whatever descends from it can be found even after it was killed.
DAEMON_VARIABLE = "RAYFLOW_DAEMON"
# Ray's processes would otherwise write their titles over their environments, and that mark with them.
KEEP_ENVIRONMENT = {"SPT_NOENV": "1"}
STANDALONE_PID = "standalone.pid"
# Every API server holds a shared lock on this file.
API_SERVERS = "api-servers"
START_SECONDS = 120
STOP_SECONDS = 15


@dataclass
class Daemon:
    """Starts, finds and stops one such process. That inherits a lock on its pid file, and holds it while it lives."""

    settings: Settings
    name: str
    _process: subprocess.Popen[bytes] | None = None

    def __post_init__(self) -> None:
        self.pid_file = self.settings.run_folder / f"{self.name}.pid"
        self.log_file = self.settings.home / "logs" / f"{self.name}.log"
        for file in (self.pid_file, self.log_file):
            file.parent.mkdir(parents=True, exist_ok=True)

    def use(self) -> None:
        """Keep others from stopping it for as long as this process lives."""
        self._use = self.pid_file.with_suffix(".users").open("a")
        fcntl.flock(self._use, fcntl.LOCK_SH)

    def has_other_users(self) -> bool:
        """Whether another process needs it. A running `rayflow standalone` does, and stops it in the end."""
        return is_held(self.settings.run_folder / STANDALONE_PID) or not try_lock(self._use)

    def start(self, module: str, *arguments: str, prepare: Callable[[], None]) -> None:
        """Start it unless it is running. `prepare` clears away what an earlier one left."""
        with self.pid_file.open("a") as lock:
            if not try_lock(lock):
                return
            prepare()
            with self.log_file.open("wb") as log:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, *arguments],
                    env=without_credentials(os.environ) | KEEP_ENVIRONMENT | {DAEMON_VARIABLE: str(self.pid_file)},
                    # The lock. The daemon calls `keep_lock`, so that its own children do not hold it.
                    stdin=lock,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            lock.truncate(0)
            lock.write(f"{self._process.pid}\n")

    def is_running(self) -> bool:
        if self._process:
            self._process.poll()
        return is_held(self.pid_file)

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not is_ready():
            if not self.is_running() or time.monotonic() > deadline:
                ending = "\n".join(self.log_file.read_text(errors="replace").splitlines()[-5:])
                raise RayflowError(f"{self.name} did not start. {self.log_file} ends with:\n{ending}")
            time.sleep(0.01)

    def stop(self) -> None:
        if self.is_running():
            with suppress(psutil.Error, ValueError):
                psutil.Process(int(self.pid_file.read_text())).terminate()
            deadline = time.monotonic() + STOP_SECONDS
            while self.is_running() and time.monotonic() < deadline:
                time.sleep(0.02)
        self.kill_descendants()
        self.pid_file.unlink(missing_ok=True)

    def kill_descendants(self) -> None:
        everyone = psutil.process_iter(["environ"])
        found = [p for p in everyone if (p.info["environ"] or {}).get(DAEMON_VARIABLE) == str(self.pid_file)]
        psutil.wait_procs(kill_all(found), timeout=2)


def keep_lock() -> int:
    """Move a daemon's lock from its standard input to a descriptor that programs it runs do not inherit."""
    lock = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return lock


def try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_held(pid_file: Path) -> bool:
    try:
        with pid_file.open() as file:
            return not try_lock(file)
    except FileNotFoundError:
        return False
