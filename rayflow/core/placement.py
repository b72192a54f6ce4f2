"""Which hosts exist, where, and which of them takes the next attempts. Times are seconds on any steady clock."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from rayflow.core import matching
from rayflow.core.capacity import Capacity, units_of
from rayflow.core.hosts import Host, Site
from rayflow.model.cluster import Machine, Shape

# A batch should be over before anyone could notice that it delayed something.
BATCH_SECONDS = 0.025
LARGEST_BATCH = 250
LARGEST_POOL = 32
WARM_HOSTS = 2
MOST_SPARES = 16
IDLE_SECONDS = 60
RESERVING_IDLE_SECONDS = 3


@dataclass(slots=True)
class Plan:
    start: list[Host] = field(default_factory=list)
    end: list[Host] = field(default_factory=list)
    # Demand that has to wait for capacity, and why some of it will wait until the cluster grows.
    unmet: dict[Shape, int] = field(default_factory=dict)
    impossible: dict[Shape, str] = field(default_factory=dict)


class Placement:
    def __init__(self, host_ids: Iterator[str]) -> None:
        self._host_ids = host_ids
        self.sites: dict[tuple[str, str], Site] = {}
        self._hosts: dict[Shape, set[Host]] = defaultdict(set)
        # Used as ordered sets. The host that was busy last goes first, so the others can time out.
        self._idle: dict[Shape, dict[Host, None]] = defaultdict(dict)
        # The first host of each gang, or single host, that was still starting at the last plan.
        self._starting: dict[Shape, list[Host]] = {}
        self._filling: dict[Shape, list[Host]] = defaultdict(list)
        self._promised: list[Site] = []
        self._matches: dict[Shape, tuple[list[Site], str | None]] = {}

    def set_machines(self, executor: str, machines: Iterable[Machine]) -> list[Host]:
        """Return the hosts whose node is gone."""
        self._matches.clear()
        current = {(executor, machine.id): machine for machine in machines}
        for key, machine in current.items():
            self.sites.setdefault(key, Site(machine, Capacity(machine))).machine = machine
        gone = [key for key in self.sites if key[0] == executor and key not in current]
        return [host for key in gone for host in self.sites.pop(key).hosts]

    def site_of(self, host: Host) -> Site | None:
        return self.sites.get((host.shape.executor, host.node))

    def add(self, host: Host) -> None:
        if site := self.site_of(host):
            site.hosts.add(host)
            self._hosts[host.shape].add(host)
            host.devices = site.free.take(host.shape.request, host.devices)

    def remove(self, host: Host) -> None:
        self._idle[host.shape].pop(host, None)
        self._hosts[host.shape].discard(host)
        if not self._hosts[host.shape]:
            del self._hosts[host.shape], self._idle[host.shape]
            self._starting.pop(host.shape, None)
        if (site := self.site_of(host)) and host in site.hosts:
            site.hosts.remove(host)
            site.free.give_back(host.shape.request, host.devices)

    def is_idle(self, host: Host) -> bool:
        return host in self._idle.get(host.shape, ())

    def set_busy(self, host: Host) -> None:
        del self._idle[host.shape][host]

    def has_idle(self, shape: Shape) -> bool:
        return bool(self._idle.get(shape))

    def set_idle(self, host: Host, now: float, *, is_new: bool = False) -> bool:
        """False if the host has to end instead: its node is going, or something more urgent needs the room."""
        site = self.site_of(host)
        if (
            site is None
            or host not in site.hosts
            or site.machine.is_draining
            or (site.must_yield(host.shape) and not is_new)
        ):
            return False
        host.is_parked, host.since = False, now
        self._idle[host.shape][host] = None
        return True

    def has_room(self, shape: Shape, seconds: float) -> bool:
        return self.has_idle(shape) or any(host.budget >= seconds for host in self._filling[shape])

    def take(self, shape: Shape, seconds: float, wanted: int) -> tuple[Host, int]:
        """A host, and how many attempts of about `seconds` each to add to its next batch. Needs `has_room`."""
        if self._idle[shape]:
            host = self._idle[shape].popitem()[0]
            host.budget = 0 if shape.is_single_use else BATCH_SECONDS
            self._filling[shape].append(host)
        else:
            host = max(self._filling[shape], key=lambda host: host.budget)
        count = max(1, min(wanted, int(host.budget / seconds)))
        host.budget -= count * seconds
        return host, count

    def close_batches(self) -> None:
        self._filling.clear()

    def plan(self, demand: Iterable[tuple[Shape, int]], now: float) -> Plan:
        """Start and end hosts for the attempts that wait for one, given most urgent first."""
        plan, seen = Plan(), set()
        while self._promised:
            self._promised.pop().scarce = frozenset()
        for shape, count in demand:
            seen.add(shape)
            sites, reason = self._match(shape)
            if reason:
                plan.impossible[shape], plan.unmet[shape] = reason, count
                continue
            count -= self._count_starting(shape)
            if replicas := shape.request.replicas:
                count = min(count, replicas.count - len(self._hosts.get(shape, ())) // shape.request.processes)
            usable = [site for site in sites if site.is_open and not site.must_yield(shape)]
            for place in itertools.islice(self._places(shape, usable, plan), max(count, 0)):
                self._start(shape, place, now, plan)
                count -= 1
            if count > 0 and units_of(shape.request):
                plan.unmet[shape] = count
                self._promise(shape, usable, frozenset(seen))
            elif count > 0 and shape.is_plain:
                self._keep_spare(shape.spare, usable, now, plan)
        self._end_idle(now, plan)
        return plan

    def warm_up(self, shape: Shape, now: float) -> Plan:
        """Start the hosts that make the first attempts as quick as later ones."""
        return self.plan([(shape, WARM_HOSTS)], now)

    def hosts_of(self, shape: Shape) -> Collection[Host]:
        return self._hosts.get(shape, ())

    def sites_for(self, shape: Shape) -> list[Site]:
        """The nodes that could hold it if they were empty."""
        return self._match(shape)[0]

    def _keep_spare(self, spare: Shape, sites: list[Site], now: float, plan: Plan) -> None:
        """One is to be idle, or about to be, whenever the usual workers are all taken."""
        hosts = self.hosts_of(spare)
        if self.has_idle(spare):
            next(reversed(self._idle[spare])).since = now
        elif len(hosts) < MOST_SPARES and all(host.is_parked for host in hosts):
            with_memory = [site for site in sites if not site.is_short_of_memory]
            if place := next(self._places(spare, with_memory, plan), None):
                self._start(spare, place, now, plan)

    def _count_starting(self, shape: Shape) -> int:
        if shape in self._starting:
            live = self._hosts[shape]
            self._starting[shape] = [host for host in self._starting[shape] if host.is_starting and host in live]
        return len(self._starting.get(shape, ()))

    def _match(self, shape: Shape) -> tuple[list[Site], str | None]:
        if shape not in self._matches:
            sites = [site for (executor, _), site in self.sites.items() if executor == shape.executor]
            suited = [site for site in sites if matching.suits(site.machine, shape)]
            # Nodes without GPUs first, which keeps the others' CPUs and memory for GPU work.
            suited.sort(key=lambda site: (site.is_suspect, site.is_taken_by_others(shape), site.machine.gpus))
            self._matches[shape] = suited, matching.why_impossible(shape, [site.machine for site in sites])
        return self._matches[shape]

    def _places(self, shape: Shape, sites: list[Site], plan: Plan) -> Iterator[list[Site]]:
        """The node of each rank of one more host or gang, again and again. Idle hosts are ended if that makes room."""
        request = shape.request
        while True:
            counts = None
            if request.num_workers:
                counts = matching.ranks_per_node(request, [self._room(shape, site) for site in sites])
            else:
                for site in sites:
                    while self._room(shape, site):
                        yield [site]
            if not (counts := counts or self._evict_for(shape, sites, plan)):
                return
            yield [site for site, count in zip(sites, counts, strict=True) for _ in range(count)]

    def _start(self, shape: Shape, place: list[Site], now: float, plan: Plan) -> None:
        hosts = [Host(next(self._host_ids), shape, site.machine.id, since=now) for site in place]
        for host in hosts:
            host.gang = hosts if shape.request.num_workers else []
            self.add(host)
        self._starting.setdefault(shape, []).append(hosts[0])
        plan.start += hosts

    def _room(self, shape: Shape, site: Site) -> int:
        request = shape.request
        room = site.free.fits(request, request.processes)
        if request.num_cpus or request.num_gpus or request.resources or request.replicas or not room:
            return room
        # Nothing that it asks for bounds the number of its processes, so they grow only while they wait.
        pool = [host for host in site.hosts if host.shape == shape]
        parked = [] if site.is_short_of_memory else [host for host in pool if host.is_parked]
        cores = max(int(site.machine.cpus), request.processes)
        size = min(len(parked) + max(cores, len(parked)), max(LARGEST_POOL, cores) + sum(h.pokes for h in parked))
        # More starts at once than there are cores would be no sooner, and would slow all that runs there.
        return max(min(room, size - len(pool), cores - sum(host.greeting is None for host in pool)), 0)

    def _evict_for(self, shape: Shape, sites: list[Site], plan: Plan) -> list[int] | None:
        request = shape.request
        usable = set(sites if units_of(request) else ())
        idle = [
            (site, host)
            for other, hosts in self._idle.items()
            if other.request.competes_with(request) and not other.request.num_workers
            for host in hosts
            if (site := self.site_of(host)) and site in usable
        ]
        # A replica goes last, since it costs the most to bring back.
        idle.sort(key=lambda pair: (pair[1].shape.request.replicas is not None, pair[1].since))
        freed, counts = [], None
        for site, host in idle:
            if counts is None and site.free.lacks(request, request.processes) & units_of(host.shape.request).keys():
                site.free.give_back(host.shape.request, host.devices)
                freed.append((site, host))
                counts = matching.ranks_per_node(request, [self._room(shape, one) for one in sites])
        for site, host in freed:
            site.free.take(host.shape.request, host.devices)
            if counts and counts[sites.index(site)]:
                self._end(host, plan)
        return counts

    def _promise(self, shape: Shape, sites: list[Site], entitled: frozenset[Shape]) -> None:
        """Keep less urgent work off the nodes where the request will fit soonest, or small requests would starve it."""
        request = shape.request
        sites = sorted((site for site in sites if not site.scarce), key=lambda site: len(site.hosts))
        # Each of them suits the shape, so a single host needs only the first.
        sites = sites if request.num_workers else sites[:1]
        room_when_empty = [Capacity(site.machine).fits(request, request.processes) for site in sites]
        for site, count in zip(sites, matching.ranks_per_node(request, room_when_empty) or (), strict=False):
            # A gang also keeps what is free now on one node, while it waits for another.
            if count and (request.num_workers or site.free.lacks(request)):
                site.scarce = frozenset(units_of(request)) if request.num_workers else site.free.lacks(request)
                site.entitled = entitled
                self._promised.append(site)

    def _end(self, host: Host, plan: Plan) -> None:
        for member in host.members:
            self.remove(member)
            plan.end.append(member)

    def _end_idle(self, now: float, plan: Plan) -> None:
        for shape, idle in list(self._idle.items()):
            request = shape.request
            patience: float = RESERVING_IDLE_SECONDS if units_of(request) or request.num_workers else IDLE_SECONDS
            if request.replicas:
                patience = request.replicas.idle_timeout
            overdue = list(itertools.takewhile(lambda host: now - host.since > patience, idle))  # noqa: B023
            for host in overdue:
                if not (shape.is_plain and len(idle) <= WARM_HOSTS and self._may_stay_warm(host)):
                    self._end(host, plan)

    def _may_stay_warm(self, host: Host) -> bool:
        """Not on a node with GPUs that an autoscaler could otherwise give back."""
        site = self.site_of(host)
        return (
            site is not None and not host.shape.is_spare and (site.machine.serves_every_queue or not site.machine.gpus)
        )
