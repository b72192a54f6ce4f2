"""Every attempt runs in a worker: a process that holds one request, and may be reused for others of the same scheduling class."""

from dataclasses import dataclass, field

from rayflow.core.cluster.capacity import Capacity, units_of
from rayflow.model.protocol.cluster import NodeInfo, SchedulingClass, WorkerReady


@dataclass(slots=True, eq=False)
class Worker:
    id: str
    sched_class: SchedulingClass
    node: str
    devices: tuple[int, ...] = ()
    # All the workers of its gang, by rank. Only the first is ever idle, and it stands for them all.
    gang: list["Worker"] = field(default_factory=list)
    # None while it starts.
    ready: WorkerReady | None = None
    # Since when it has been starting, or idle.
    since: float = 0
    # Its attempt sleeps or is a long one, so it no longer counts against the node's cores.
    is_parked: bool = False
    # Its attempt is a sensor's, which waits for something that other workers may have to do.
    pokes: bool = False
    # The seconds of work that its next batch can still take.
    budget: float = 0

    @property
    def members(self) -> list["Worker"]:
        return self.gang or [self]

    @property
    def is_starting(self) -> bool:
        return any(member.ready is None for member in self.members)


@dataclass(slots=True, eq=False)
class NodeState:
    """A node and its workers."""

    machine: NodeInfo
    free: Capacity
    workers: set[Worker] = field(default_factory=set)
    is_short_of_memory: bool = False
    # Its node agent does not answer, so it may be lost, though Ray has yet to say so.
    is_silent: bool = False
    # Since when a question to its node agent has had no answer.
    asked_at: float | None = None
    # When its node agent was last needed. None once that has been ended, and before it is first asked.
    watched_at: float | None = None
    # Whether it has each package that it was asked about, and when it said so.
    packages: dict[str, tuple[bool, float]] = field(default_factory=dict)
    is_asked_for_packages: bool = False
    # How many more times to look here for earlier leaders' workers, some of which may still be starting.
    sweeps_owed: int = 4
    # A worker has failed to start here, so other nodes go first for a while.
    is_suspect: bool = False
    # What a waiting request is short of here, and the scheduling classes that need not give it up: itself and more urgent ones.
    scarce: frozenset[str] = frozenset()
    entitled: frozenset[SchedulingClass] = frozenset()

    @property
    def is_open(self) -> bool:
        return not (self.is_silent or self.machine.is_draining)

    def must_yield(self, sched_class: SchedulingClass) -> bool:
        return (
            bool(self.scarce)
            and sched_class not in self.entitled
            and not self.scarce.isdisjoint(units_of(sched_class.request))
        )

    def is_taken_by_others(self, sched_class: SchedulingClass) -> bool:
        """Whether work that Rayflow did not place seems to hold what the scheduling class needs."""
        available = self.machine.available
        return available is not None and any(available.get(n, 0) < a for n, a in sched_class.request.amounts.items())
