"""What a supervisor and its runners say to each other."""

import mmap
import struct
import time

from msgspec import Struct

from rayflow.model.deferral import Fired, TriggerSpec
from rayflow.model.protocol.cluster import NodeConfig


class Waiter(Struct, frozen=True, array_like=True):
    dag_id: str
    task_id: str
    run_id: str
    map_index: int
    try_number: int


class Job(Struct, frozen=True, array_like=True, tag="job"):
    """A trigger to run: a task's wait, whose id is the key, or else an asset's watcher, under a negative key."""

    key: int
    trigger: TriggerSpec
    snapshot_id: str
    waiter: Waiter | None
    # Whose it is, for the log.
    owner: str
    team: str | None = None

    @property
    def dag_id(self) -> str:
        """The DAG that it counts against. A watcher may serve several, and counts as a DAG of its own."""
        return self.waiter.dag_id if self.waiter else self.owner

    def __str__(self) -> str:
        return f"{self.trigger.classpath.rpartition('.')[2]} of {self.owner}"


def is_watcher(key: int) -> bool:
    """Whether a job's key is that of an asset's watcher, and not of a task's wait."""
    return key < 0


class Cancel(Struct, frozen=True, array_like=True, tag="cancel"):
    key: int
    # Someone cleared or marked its task, so its `on_kill` is due.
    is_killed: bool


class Recorded(Struct, frozen=True, array_like=True, tag="recorded"):
    """A watcher's event is in the database, so the watcher may go on, and acknowledge it at its source."""

    key: int


class Setup(Struct, frozen=True):
    config: NodeConfig
    token: str
    # Empty for the runner of triggers that need nothing of any bundle.
    snapshot_id: str


class Ready(Struct, frozen=True, array_like=True, tag="ready"):
    pass


class Ended(Struct, frozen=True, array_like=True, tag="ended"):
    key: int
    fired: Fired


class WatcherEvent(Struct, frozen=True, array_like=True, tag="event"):
    key: int
    extra: str


class Logged(Struct, frozen=True, array_like=True, tag="logged"):
    key: int
    text: str


Command = Job | Cancel | Recorded
Report = Ready | Ended | WatcherEvent | Logged


class LoopHolder:
    """Whose code holds a runner's loop, and since when. It is in shared memory, so it outlasts a hang or a crash."""

    LAYOUT = struct.Struct("qd")
    NOBODY = 0

    def __init__(self, file: int) -> None:
        self._memory = mmap.mmap(file, self.LAYOUT.size)

    def set(self, key: int, already: float = 0) -> None:
        """Name the job that holds the loop. It starts from `already` seconds, which may be negative."""
        self._memory[:] = self.LAYOUT.pack(key, time.monotonic() - already)

    def read(self) -> tuple[int, float]:
        """Return the job's key, and for how many seconds it has held the loop."""
        key, since = self.LAYOUT.unpack(self._memory[:])
        return key, time.monotonic() - since
