"""A node's templates, which its workers start, share and retire. All that they know of them is in the node's folder."""

import fcntl
import hashlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from rayflow.settings import settings
from rayflow.worker.agent.memory.limits import NodeMemory
from rayflow.worker.folders import NodeFolder, TemplateFolder
from rayflow.worker.libraries import installation_stamp
from rayflow.worker.messages import Imports, TemplateSpec

# A template that was used this recently is not given up for another, or many would take turns at being built.
KEPT_SECONDS = 30
# The first child ends at once, so that the template belongs to no worker and outlives the one that started it.
PROGRAM = "import os; os.fork() and os._exit(0); from rayflow.worker.process.template import main; main()"


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(value)).hexdigest()[:16]


class TemplatePool:
    def __init__(self, node: NodeFolder, environment: dict[str, str], varying: Sequence[str], anchor: int) -> None:
        """Templates serve only workers whose interpreter, working folder and environment are the same."""
        self._node = node
        self._environment = environment
        self._varying, self._anchor = tuple(varying), anchor
        variables = sorted(map(os.fsencode, map("=".join, environment.items())))
        self._environment_key = digest((sys.executable, bytes(Path.cwd()), variables, self._varying, anchor))

    def with_variables(self, variables: Mapping[str, str]) -> "TemplatePool":
        return TemplatePool(self._node, {**self._environment, **variables}, self._varying, self._anchor)

    def key(self) -> str:
        """A digest of the environment, with the packages that are installed now."""
        return digest((self._environment_key, installation_stamp()))

    def find(self, key: str, imports: Imports) -> TemplateFolder:
        return TemplateFolder(self._node.templates / digest((key, imports)))

    def connect(self, key: str, imports: Imports) -> socket.socket | None:
        """Connect to a template, starting it if need be. None if there is no room, which there is with no imports."""
        folder = self.find(key, imports)
        if requests := _connect(folder):
            return requests
        with (self._node.templates / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if requests := _connect(folder):
                return requests
            if not self._make_room(is_needed=not imports):
                return None
            self._start(folder, imports)
            return _connect(folder)

    def _make_room(self, *, is_needed: bool) -> bool:
        """Retire the templates that were used longest ago. Each ends once its runners have."""
        limits, live = settings().core, {}
        for folder in self._node.all_templates():
            if requests := _connect(folder):
                requests.close()
                live[folder] = _memory_of(folder)
            else:
                folder.remove()
        most_memory = limits.template_memory_fraction * NodeMemory().size()
        for folder in sorted(live, key=TemplateFolder.last_used):
            if len(live) < limits.max_templates and sum(live.values()) < most_memory:
                break
            if not is_needed and time.time() - folder.last_used() < KEPT_SECONDS:
                return False
            folder.remove()
            del live[folder]
        return True

    def _start(self, folder: TemplateFolder, imports: Imports) -> None:
        folder.working_folder.mkdir(parents=True, exist_ok=True)
        folder.spec.write_bytes(msgspec.msgpack.encode(TemplateSpec(imports, self._varying, self._anchor)))
        # Requests wait in the socket while the template imports.
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as requests, folder.log.open("ab") as log:
            requests.bind(str(folder.socket))
            subprocess.run(
                [sys.executable, "-P", "-c", PROGRAM, str(folder.path)],
                env=self._environment,
                stdin=requests.fileno(),
                stdout=log,
                stderr=log,
                start_new_session=True,
                check=False,
            )


def _connect(folder: TemplateFolder) -> socket.socket | None:
    requests = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        requests.connect(str(folder.socket))
    except (FileNotFoundError, ConnectionError):
        requests.close()
        return None
    return requests


def _memory_of(folder: TemplateFolder) -> int:
    with suppress(psutil.Error):
        if pid := folder.read_pid():
            return psutil.Process(pid).memory_info().rss
    return 0
