"""What the scheduler keeps track of for each worker and each node."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from rayflow.core.cluster.capacity import UNIT, Capacity, units_of
from rayflow.model.protocol.cluster import NodeInfo, SchedulingClass, WorkerReady


class NodeKey(Struct, frozen=True, gc=False):
    executor: str
    node_id: str


class Unsaved(NamedTuple):
    """The work of a running attempt that no checkpoint holds."""

    since: float
    has_checkpoint: bool = False
    # How long its last save took to come.
    interval: float | None = None


@dataclass(slots=True, eq=False)
class Worker:
    """A process that holds one resource request, and runs attempts of its scheduling class one after another."""

    id: str
    sched_class: SchedulingClass
    node_id: str
    devices: tuple[int, ...] = ()
    # How much of them it has, in all.
    gpus: float = 0
    # All the workers of its gang, by rank. Only the first is ever idle, and it stands for them all.
    gang: list["Worker"] = field(default_factory=list)
    # None while it starts.
    ready: WorkerReady | None = None
    # Since when it has been starting, or idle.
    since: float = 0
    # Its attempt sleeps or is a long one, so it no longer counts against the node's cores.
    is_blocked: bool = False
    # Its attempt is a sensor's, which waits for something that other workers may have to do.
    pokes: bool = False
    # The seconds of work that its next batch can still take.
    seconds_left: float = 0
    # Work that Rayflow did not place seems to hold what it needs on its node.
    is_behind_others: bool = False
    # The workers whose resources it uses, which it may only while their attempts wait for child tasks.
    lenders: tuple["Worker", ...] = ()
    # It has to end with its batch, since a child may still be using what it holds.
    has_lent: bool = False
    # When it was started. None for one that an earlier leader started.
    started_at: float | None = None
    # Of the attempt that it was last seen running: what stopping it would lose, and when its time runs out.
    unsaved: Unsaved | None = None
    ends_by: float | None = None
    # It was started in room that is held for a larger request, which may preempt it.
    fills_gap: bool = False
    # Once it is preempted: the sentence that says for whom.
    notice: str | None = None

    @property
    def node_key(self) -> NodeKey:
        return NodeKey(self.sched_class.executor, self.node_id)

    @property
    def share(self) -> int:
        """How much it has of each of its devices, in units."""
        return min(round(self.gpus * UNIT), UNIT)

    @property
    def members(self) -> list["Worker"]:
        return self.gang or [self]

    @property
    def is_starting(self) -> bool:
        return any(member.ready is None for member in self.members)


class Reservation(NamedTuple):
    """Keeps what becomes free on a node for a request that waits, or smaller requests would starve it."""

    holder: SchedulingClass
    # How many of its ranks are to go there.
    ranks: int
    # By Ray's names.
    resources: frozenset[str]
    # The scheduling classes that may still take them: its own, and more urgent ones.
    exempt: frozenset[SchedulingClass]
    # The request is within its team's share.
    is_owed: bool


@dataclass(slots=True, eq=False)
class NodeState:
    """A node and its workers."""

    info: NodeInfo
    free: Capacity
    workers: set[Worker] = field(default_factory=set)
    gpu_type: str | None = None
    # How many of them hold resources and fill no gap, and how many of those cannot be preempted.
    settled_workers: int = 0
    firm_workers: int = 0
    reservation: Reservation | None = None
    # In units, by the workers that were placed since `info` was read, less those that have ended.
    newly_taken: Counter[str] = field(default_factory=Counter)
    is_short_of_memory: bool = False
    # A worker has failed to start here, so other nodes go first for a while.
    is_suspect: bool = False
    # Its agent does not answer, so it may be lost, though Ray has yet to say so.
    is_silent: bool = False
    # Since when a request to its agent has had no answer.
    asked_at: float | None = None
    # When its agent was last needed. None once that has been ended, and before it is first asked.
    agent_needed_at: float | None = None
    # Whether it has each package that it was asked about, and when it said so.
    packages: dict[str, tuple[bool, float]] = field(default_factory=dict)
    is_asked_for_packages: bool = False
    # How many more times to look here for earlier leaders' workers, some of which may still be starting.
    sweeps_left: int = 0
    # It has said itself that it is draining, which the executor's list of nodes shows only a moment later.
    has_notice: bool = False

    @property
    def is_draining(self) -> bool:
        return self.has_notice or self.info.is_draining

    @property
    def is_open(self) -> bool:
        return not (self.is_silent or self.is_draining)

    def count(self, worker: Worker, sign: int) -> None:
        if units_of(worker.sched_class.request) and not worker.fills_gap:
            self.settled_workers += sign
            self.firm_workers += sign * (not worker.sched_class.tenant.is_preemptible)

    def reserved_against(self, sched_class: SchedulingClass) -> frozenset[str]:
        """What a scheduling class needs here, and has to leave to a more urgent one."""
        if self.reservation is None or sched_class in self.reservation.exempt:
            return frozenset()
        return self.reservation.resources.intersection(units_of(sched_class.request))

    def taken_by_others(self, sched_class: SchedulingClass) -> set[str]:
        """What the scheduling class needs here, and work that Rayflow did not place seems to hold."""
        if (available := self.info.available) is None:
            return set()
        needed = units_of(sched_class.request).items()
        return {name for name, units in needed if round(available.get(name, 0) * UNIT) - self.newly_taken[name] < units}

    def would_keep_waiting(self, sched_class: SchedulingClass) -> bool:
        """A worker says at once if its GPUs are taken, and does not ask Ray for the CPUs that it lends."""
        never_awaited = {"GPU"} if sched_class.request.lend == "nothing" else {"GPU", "CPU"}
        return bool(self.taken_by_others(sched_class) - never_awaited)

    def note_taken(self, sched_class: SchedulingClass, count: int) -> None:
        for name, units in units_of(sched_class.request).items():
            self.newly_taken[name] += count * units
