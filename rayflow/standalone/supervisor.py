"""Running each component in a process of its own, and restarting any that dies."""

import ctypes
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Self

from rayflow.executors.daemons import STANDALONE_PID, try_lock
from rayflow.executors.local.executor import agent_daemon
from rayflow.executors.ray.cluster import PrivateCluster
from rayflow.model.errors import ConflictError
from rayflow.model.protocol.ports import listen_for_api
from rayflow.settings import load_settings
from rayflow.storage.files import Storage
from rayflow.store.db.database import Database, open_database
from rayflow.store.db.installation import get_installation
from rayflow.worker.children import describe_exit
from rayflow.worker.folders import scratch_folder

log = logging.getLogger(__name__)

COMPONENTS = ("dag-processor", "api-server", "scheduler", "triggerer")
STOP_SECONDS = 10
LONGEST_BACKOFF_SECONDS = 10
PR_SET_PDEATHSIG = 1


@dataclass
class Child:
    name: str
    process: subprocess.Popen[bytes] | None = None
    started_at: float = 0
    restart_at: float = 0
    backoff: float = 0


class Supervisor:
    """Starts the components and Ray, and stops them. Its settings come from an environment, as theirs do."""

    database: Database

    def __init__(
        self, environ: Mapping[str, str], output: IO[bytes] | None = None, components: Iterable[str] = COMPONENTS
    ) -> None:
        self.settings = settings = load_settings(environ)
        self._environ = environ
        self._output = output
        self._children = {name: Child(name) for name in components}
        uses_private_ray = "RayExecutor" in settings.core.executors and settings.ray.address is None
        self.cluster = PrivateCluster(settings) if uses_private_ray else None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self._claim_home(cleanup)
            listen_for_api(self.settings.api.host, self.settings.api.port).close()
            if self.cluster:
                # First, since it takes longest.
                cleanup.callback(self.cluster.stop)
                self.cluster.start()
            self.database = open_database(self.settings, migrate=True)
            Storage(self.settings.storage_url).check()
            with self.database.read() as conn:
                scratch = scratch_folder(get_installation(conn).name)
            if self.settings.ray.address is None:
                cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
            cleanup.callback(agent_daemon(self.settings).stop)
            cleanup.callback(self._stop_children)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        # A second Ctrl-C must not leave the work half done.
        handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
        self._cleanup.close()
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def keep_running(self) -> None:
        """Start whatever is not running."""
        now = time.monotonic()
        if self.cluster and not self.cluster.daemon.is_running():
            log.warning("Ray has stopped. Starting it again; its log is %s", self.cluster.daemon.log_file)
            self.cluster.addresses()  # Raises if it never came up, which another try would not mend.
            self.cluster.start()
            if scheduler := self._children["scheduler"].process:
                scheduler.kill()  # It is joined to the old cluster for good.
        for child in self._children.values():
            if child.process and (code := child.process.poll()) is not None:
                log.warning("The %s has stopped (%s). Starting it again.", child.name, describe_exit(code))
                died_young = now - child.started_at < 3
                child.backoff = min(max(2 * child.backoff, 0.25), LONGEST_BACKOFF_SECONDS) if died_young else 0
                child.process, child.restart_at = None, now + child.backoff
            if child.process is None and now >= child.restart_at:
                self._start(child)

    def add(self, name: str) -> None:
        """Start a component that was not needed at first."""
        if name not in self._children:
            self._start(self._children.setdefault(name, Child(name)))

    def stopped(self) -> str | None:
        """The name of a component that was started and has ended."""
        return next((c.name for c in self._children.values() if c.process and c.process.poll() is not None), None)

    def _claim_home(self, cleanup: ExitStack) -> None:
        self.settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.settings.run_folder.mkdir(exist_ok=True)
        pid_file = self.settings.run_folder / STANDALONE_PID
        lock = cleanup.enter_context(pid_file.open("a"))
        if not try_lock(lock):
            raise ConflictError(f"Rayflow is already running in {self.settings.home}, as pid {pid_file.read_text()}")
        cleanup.callback(pid_file.unlink, missing_ok=True)
        pid_file.write_text(str(os.getpid()))

    def _start(self, child: Child) -> None:
        child.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "rayflow", child.name],
            env=self._environ,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            # Ctrl-C reaches only the supervisor, which stops things in order.
            process_group=0,
            preexec_fn=_end_with_parent if sys.platform == "linux" else None,
        )
        child.started_at = time.monotonic()
        (self.settings.run_folder / f"{child.name}.pid").write_text(str(child.process.pid))

    def _stop_children(self) -> None:
        running = [child.process for child in self._children.values() if child.process]
        for process in running:
            process.terminate()
        deadline = time.monotonic() + STOP_SECONDS
        for process in running:
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        for name in self._children:
            (self.settings.run_folder / f"{name}.pid").unlink(missing_ok=True)


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
