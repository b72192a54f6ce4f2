"""Every attempt runs in a host: a process that holds one request, and may be reused for others of the same shape."""

from dataclasses import dataclass, field

from rayflow.core.capacity import Capacity, units_of
from rayflow.model.cluster import Greeting, Machine, Shape


@dataclass(slots=True, eq=False)
class Host:
    id: str
    shape: Shape
    node: str
    devices: tuple[int, ...] = ()
    # All the hosts of its gang, by rank. Only the first is ever idle, and it stands for them all.
    gang: list["Host"] = field(default_factory=list)
    # None while it starts.
    greeting: Greeting | None = None
    # Since when it has been starting, or idle.
    since: float = 0
    # Its attempt sleeps or is a long one, so it no longer counts against the node's cores.
    is_parked: bool = False
    # Its attempt is a sensor's, which waits for something that other hosts may have to do.
    pokes: bool = False
    # The seconds of work that its next batch can still take.
    budget: float = 0

    @property
    def members(self) -> list["Host"]:
        return self.gang or [self]

    @property
    def is_starting(self) -> bool:
        return any(member.greeting is None for member in self.members)


@dataclass(slots=True, eq=False)
class Site:
    """A node and its hosts."""

    machine: Machine
    free: Capacity
    hosts: set[Host] = field(default_factory=set)
    is_short_of_memory: bool = False
    # Its watcher does not answer, so it may be lost, though Ray has yet to say so.
    is_silent: bool = False
    # Since when a question to its watcher has had no answer.
    asked_at: float | None = None
    # When its watcher was last needed. None once that has been ended, and before it is first asked.
    watched_at: float | None = None
    # Whether it has each package that it was asked about, and when it said so.
    packages: dict[str, tuple[bool, float]] = field(default_factory=dict)
    is_asked_for_packages: bool = False
    # How many more times to look here for earlier leaders' hosts, some of which may still be starting.
    sweeps_owed: int = 4
    # A host has failed to start here, so other nodes go first for a while.
    is_suspect: bool = False
    # What a waiting request is short of here, and the shapes that need not give it up: itself and more urgent ones.
    scarce: frozenset[str] = frozenset()
    entitled: frozenset[Shape] = frozenset()

    @property
    def is_open(self) -> bool:
        return not (self.is_silent or self.machine.is_draining)

    def must_yield(self, shape: Shape) -> bool:
        return bool(self.scarce) and shape not in self.entitled and not self.scarce.isdisjoint(units_of(shape.request))

    def is_taken_by_others(self, shape: Shape) -> bool:
        """Whether work that Rayflow did not place seems to hold what the shape needs."""
        available = self.machine.available
        return available is not None and any(available.get(n, 0) < a for n, a in shape.request.amounts.items())
