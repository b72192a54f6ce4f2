"""The files that a node's workers, templates and node agent share."""

import fcntl
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
from msgspec import Struct

from rayflow.model.errors import RayflowError
from rayflow.model.protocol.cluster import NodeConfig

LAST_OUTPUT = 1500


def scratch_folder(name: str) -> Path:
    """An installation's folder on this node. It has to be on a local disk and short enough for sockets, so it is not
    under the home or TMPDIR.
    """
    return Path("/tmp") / f"rayflow-{name}"


def make_private(folder: Path) -> Path:
    """Create a scratch folder, making sure that no other user put it there first."""
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise RayflowError(f"{folder} exists and is not private to this user. Remove it.")
    return folder


def own_folder(parent: Path) -> Path:
    """Where this process alone keeps files. Those of processes that have ended are removed."""
    for other in parent.glob("[0-9]*"):
        if not psutil.pid_exists(int(other.name)):
            shutil.rmtree(other, ignore_errors=True)
    return parent / str(os.getpid())


class Identity(Struct):
    pid: int
    # Counted from the boot, so that setting the clock does not change it. With the pid, it names one process.
    started: float
    booted: float
    # The `memory` that the worker holds for its attempts.
    memory_request: int = 0

    @classmethod
    def of_this_process(cls, memory_request: int = 0) -> "Identity":
        return cls(os.getpid(), _started(psutil.Process()), psutil.boot_time(), memory_request)

    def live_process(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if abs(_started(process) - self.started) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    @property
    def is_from_an_earlier_boot(self) -> bool:
        return psutil.boot_time() > self.booted + self.started


def _started(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def _workers_folder(config: NodeConfig, node_id: str) -> Path:
    """The folder of a node's workers. Nodes can share a machine, and Ray's local autoscaler numbers them at the end."""
    return scratch_folder(config.name) / f"node-{node_id[-8:]}"


def worker_socket(config: NodeConfig, node_id: str, worker_id: str) -> Path:
    """The path of a worker's socket, which exists only on the worker's own machine."""
    return WorkerFolder(_workers_folder(config, node_id) / worker_id).socket


class NodeFolder:
    def __init__(self, config: NodeConfig, node_id: str) -> None:
        self.root = make_private(scratch_folder(config.name))
        self.contents = self.root / "contents"
        self.files = self.root / "files"
        self.workers = _workers_folder(config, node_id)
        self.workers.mkdir(exist_ok=True)
        self.checked = self.workers.with_suffix(".checked")
        self.draining = self.workers.with_suffix(".draining")
        self.templates = self.workers.with_suffix(".templates")
        self.profiles = self.workers.with_suffix(".profiles")
        self.gangs = self.workers.with_suffix(".gangs")
        self.trash = self.workers.with_suffix(".trash")
        self.load_slots = self.workers.with_suffix(".loads")
        # A folder for each shared device, with what each of its attempts uses of it.
        self.shared_gpus = self.workers.with_suffix(".gpus")
        for folder in (self.templates, self.profiles, self.gangs, self.trash, self.load_slots):
            folder.mkdir(exist_ok=True)

    def worker(self, worker_id: str) -> "WorkerFolder":
        return WorkerFolder(self.workers / worker_id)

    def all_workers(self) -> list["WorkerFolder"]:
        return [WorkerFolder(path) for path in self.workers.iterdir()]

    def all_templates(self) -> list["TemplateFolder"]:
        return [TemplateFolder(path) for path in self.templates.iterdir() if path.is_dir()]


class TemplateFolder:
    """A template's files. It takes requests for as long as its folder exists."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.spec = path / "spec"
        self.socket = path / "socket"
        self.pid = path / "pid"
        self.log = path / "log"
        # Empty, so that nothing a library finds in it as it loads can differ from an attempt's working folder unseen.
        self.working_folder = path / "empty"

    def read_pid(self) -> int | None:
        with suppress(FileNotFoundError, ValueError):
            return int(self.pid.read_text())
        return None

    def touch(self) -> bool:
        """Note that it is in use. Return whether it is still there."""
        with suppress(FileNotFoundError):
            os.utime(self.path)
            return True
        return False

    def last_used(self) -> float:
        with suppress(FileNotFoundError):
            return self.path.stat().st_mtime
        return 0

    def last_output(self) -> str:
        with suppress(FileNotFoundError):
            return self.log.read_text(errors="replace")[-LAST_OUTPUT:]
        return ""

    def retire_if_of(self, pid: int) -> None:
        """Remove the folder if it is that process's. A newer template may have taken its name."""
        if self.read_pid() == pid:
            self.remove()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


class WorkerFolder:
    """A worker's files, from which its node agent can tell all about it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = path.name
        self.journal = path / "journal"
        self.fencing_token = path / "fencing-token"
        self.output = path / "output"
        self.secrets = path / "secrets"
        self.socket = path / "socket"
        # Where the running attempt makes its requests about child tasks.
        self.child_socket = path / "child"
        self.scratch = path / "scratch"
        # It is written when the running attempt is given its checkpoint or first uses it, and at each save.
        self.saves = self.scratch / ".saves"
        # Says that the worker is preempted, and for whom. The second shows that its attempt was told to leave.
        self.notice = path / "notice"
        self.cut_short = path / "cut-short"
        # Its copies of snapshots, and where the running attempt has moved one.
        self.checkouts = path / "code"
        self.attempts = path / "attempts"
        self.trash = path / "trash"
        # Names the folder that it shares with the other ranks of its gang.
        self.gang = path / "gang"
        # What an attempt held when the node was last short of memory.
        self.holding = path / "holding"
        self.liveness_lock = path / "liveness-lock"
        # How the running attempt's child processes reach the Task Execution API.
        self.access = path / "access"

    def create(self, term: int) -> None:
        """Make the folder unless it exists. It comes with its term in it, so nobody takes it for an older one."""
        draft = Path(tempfile.mkdtemp(dir=self.path.parent.parent))
        (draft / "term").write_text(str(term))
        try:
            draft.rename(self.path)
        except OSError:
            shutil.rmtree(draft)
            if not self.path.is_dir():
                raise

    def read_term(self) -> int:
        """The term of the leader that started the worker, or 0 if the folder does not say."""
        try:
            return int((self.path / "term").read_text())
        except FileNotFoundError:
            return 0

    def has_processes(self) -> bool:
        """Whether the worker lives, or anything that its attempts started."""
        try:
            with self.liveness_lock.open() as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def last_sign_of_life(self) -> float:
        """When the worker was last seen alive. The node agent touches its lock for as long as that is held."""
        return max(file.stat().st_mtime for file in (self.journal, self.output, self.liveness_lock) if file.exists())

    def stubs(self, runner_pid: int) -> Path:
        return self.path / f"stubs-{runner_pid}.zip"

    def write_identity(self, identity: Identity) -> None:
        draft = self.path / "identity.new"
        draft.write_bytes(msgspec.msgpack.encode(identity))
        draft.replace(self.path / "identity")

    def read_identity(self) -> Identity | None:
        try:
            return msgspec.msgpack.decode((self.path / "identity").read_bytes(), type=Identity)
        except FileNotFoundError:
            return None
