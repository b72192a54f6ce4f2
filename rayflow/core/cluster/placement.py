"""Which workers exist, where, and which of them takes the next attempts. Times are seconds on any steady clock."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from rayflow.core.cluster import matching
from rayflow.core.cluster.capacity import Capacity, units_of
from rayflow.core.cluster.workers import NodeState, Worker
from rayflow.model.protocol.cluster import NodeInfo, SchedulingClass

# A batch should be over before anyone could notice that it delayed something.
BATCH_SECONDS = 0.025
LARGEST_BATCH = 250
LARGEST_POOL = 32
WARM_WORKERS = 2
MOST_SPARES = 16
IDLE_SECONDS = 60
RESERVING_IDLE_SECONDS = 3


@dataclass(slots=True)
class Plan:
    start: list[Worker] = field(default_factory=list)
    end: list[Worker] = field(default_factory=list)
    # Demand that has to wait for capacity, and why some of it will wait until the cluster grows.
    unmet: dict[SchedulingClass, int] = field(default_factory=dict)
    impossible: dict[SchedulingClass, str] = field(default_factory=dict)


class Placement:
    def __init__(self, worker_ids: Iterator[str]) -> None:
        self._worker_ids = worker_ids
        self.sites: dict[tuple[str, str], NodeState] = {}
        self._workers: dict[SchedulingClass, set[Worker]] = defaultdict(set)
        # Used as ordered sets. The worker that was busy last goes first, so the others can time out.
        self._idle: dict[SchedulingClass, dict[Worker, None]] = defaultdict(dict)
        # The first worker of each gang, or single worker, that was still starting at the last plan.
        self._starting: dict[SchedulingClass, list[Worker]] = {}
        self._filling: dict[SchedulingClass, list[Worker]] = defaultdict(list)
        self._promised: list[NodeState] = []
        self._matches: dict[SchedulingClass, tuple[list[NodeState], str | None]] = {}

    def set_machines(self, executor: str, machines: Iterable[NodeInfo]) -> list[Worker]:
        """Return the workers whose node is gone."""
        self._matches.clear()
        current = {(executor, machine.id): machine for machine in machines}
        for key, machine in current.items():
            self.sites.setdefault(key, NodeState(machine, Capacity(machine))).machine = machine
        gone = [key for key in self.sites if key[0] == executor and key not in current]
        return [worker for key in gone for worker in self.sites.pop(key).workers]

    def site_of(self, worker: Worker) -> NodeState | None:
        return self.sites.get((worker.sched_class.executor, worker.node))

    def add(self, worker: Worker) -> None:
        if site := self.site_of(worker):
            site.workers.add(worker)
            self._workers[worker.sched_class].add(worker)
            worker.devices = site.free.take(worker.sched_class.request, worker.devices)

    def remove(self, worker: Worker) -> None:
        self._idle[worker.sched_class].pop(worker, None)
        self._workers[worker.sched_class].discard(worker)
        if not self._workers[worker.sched_class]:
            del self._workers[worker.sched_class], self._idle[worker.sched_class]
            self._starting.pop(worker.sched_class, None)
        if (site := self.site_of(worker)) and worker in site.workers:
            site.workers.remove(worker)
            site.free.give_back(worker.sched_class.request, worker.devices)

    def is_idle(self, worker: Worker) -> bool:
        return worker in self._idle.get(worker.sched_class, ())

    def set_busy(self, worker: Worker) -> None:
        del self._idle[worker.sched_class][worker]

    def has_idle(self, sched_class: SchedulingClass) -> bool:
        return bool(self._idle.get(sched_class))

    def set_idle(self, worker: Worker, now: float, *, is_new: bool = False) -> bool:
        """False if the worker has to end instead: its node is going, or something more urgent needs the room."""
        site = self.site_of(worker)
        if (
            site is None
            or worker not in site.workers
            or site.machine.is_draining
            or (site.must_yield(worker.sched_class) and not is_new)
        ):
            return False
        worker.is_parked, worker.since = False, now
        self._idle[worker.sched_class][worker] = None
        return True

    def has_room(self, sched_class: SchedulingClass, seconds: float) -> bool:
        return self.has_idle(sched_class) or any(worker.budget >= seconds for worker in self._filling[sched_class])

    def take(self, sched_class: SchedulingClass, seconds: float, wanted: int) -> tuple[Worker, int]:
        """A worker, and how many attempts of about `seconds` each to add to its next batch. Needs `has_room`."""
        if self._idle[sched_class]:
            worker = self._idle[sched_class].popitem()[0]
            worker.budget = 0 if sched_class.is_single_use else BATCH_SECONDS
            self._filling[sched_class].append(worker)
        else:
            worker = max(self._filling[sched_class], key=lambda worker: worker.budget)
        count = max(1, min(wanted, int(worker.budget / seconds)))
        worker.budget -= count * seconds
        return worker, count

    def close_batches(self) -> None:
        self._filling.clear()

    def plan(self, demand: Iterable[tuple[SchedulingClass, int]], now: float) -> Plan:
        """Start and end workers for the attempts that wait for one, given most urgent first."""
        plan, seen = Plan(), set()
        while self._promised:
            self._promised.pop().scarce = frozenset()
        for sched_class, count in demand:
            seen.add(sched_class)
            sites, reason = self._match(sched_class)
            if reason:
                plan.impossible[sched_class], plan.unmet[sched_class] = reason, count
                continue
            count -= self._count_starting(sched_class)
            if replicas := sched_class.request.replicas:
                count = min(
                    count, replicas.count - len(self._workers.get(sched_class, ())) // sched_class.request.processes
                )
            usable = [site for site in sites if site.is_open and not site.must_yield(sched_class)]
            for place in itertools.islice(self._places(sched_class, usable, plan), max(count, 0)):
                self._start(sched_class, place, now, plan)
                count -= 1
            if count > 0 and units_of(sched_class.request):
                plan.unmet[sched_class] = count
                self._promise(sched_class, usable, frozenset(seen))
            elif count > 0 and sched_class.is_plain:
                self._keep_spare(sched_class.spare, usable, now, plan)
        self._end_idle(now, plan)
        return plan

    def warm_up(self, sched_class: SchedulingClass, now: float) -> Plan:
        """Start the workers that make the first attempts as quick as later ones."""
        return self.plan([(sched_class, WARM_WORKERS)], now)

    def workers_of(self, sched_class: SchedulingClass) -> Collection[Worker]:
        return self._workers.get(sched_class, ())

    def sites_for(self, sched_class: SchedulingClass) -> list[NodeState]:
        """The nodes that could hold it if they were empty."""
        return self._match(sched_class)[0]

    def _keep_spare(self, spare: SchedulingClass, sites: list[NodeState], now: float, plan: Plan) -> None:
        """One is to be idle, or about to be, whenever the usual workers are all taken."""
        workers = self.workers_of(spare)
        if self.has_idle(spare):
            next(reversed(self._idle[spare])).since = now
        elif len(workers) < MOST_SPARES and all(worker.is_parked for worker in workers):
            with_memory = [site for site in sites if not site.is_short_of_memory]
            if place := next(self._places(spare, with_memory, plan), None):
                self._start(spare, place, now, plan)

    def _count_starting(self, sched_class: SchedulingClass) -> int:
        if sched_class in self._starting:
            live = self._workers[sched_class]
            self._starting[sched_class] = [
                worker for worker in self._starting[sched_class] if worker.is_starting and worker in live
            ]
        return len(self._starting.get(sched_class, ()))

    def _match(self, sched_class: SchedulingClass) -> tuple[list[NodeState], str | None]:
        if sched_class not in self._matches:
            sites = [site for (executor, _), site in self.sites.items() if executor == sched_class.executor]
            suited = [site for site in sites if matching.suits(site.machine, sched_class)]
            # Nodes without GPUs first, which keeps the others' CPUs and memory for GPU work.
            suited.sort(key=lambda site: (site.is_suspect, site.is_taken_by_others(sched_class), site.machine.gpus))
            self._matches[sched_class] = suited, matching.why_impossible(sched_class, [site.machine for site in sites])
        return self._matches[sched_class]

    def _places(self, sched_class: SchedulingClass, sites: list[NodeState], plan: Plan) -> Iterator[list[NodeState]]:
        """The node of each rank of one more worker or gang, again and again. Idle workers are ended if that makes room."""
        request = sched_class.request
        while True:
            counts = None
            if request.num_workers:
                counts = matching.ranks_per_node(request, [self._room(sched_class, site) for site in sites])
            else:
                for site in sites:
                    while self._room(sched_class, site):
                        yield [site]
            if not (counts := counts or self._evict_for(sched_class, sites, plan)):
                return
            yield [site for site, count in zip(sites, counts, strict=True) for _ in range(count)]

    def _start(self, sched_class: SchedulingClass, place: list[NodeState], now: float, plan: Plan) -> None:
        workers = [Worker(next(self._worker_ids), sched_class, site.machine.id, since=now) for site in place]
        for worker in workers:
            worker.gang = workers if sched_class.request.num_workers else []
            self.add(worker)
        self._starting.setdefault(sched_class, []).append(workers[0])
        plan.start += workers

    def _room(self, sched_class: SchedulingClass, site: NodeState) -> int:
        request = sched_class.request
        room = site.free.fits(request, request.processes)
        if request.num_cpus or request.num_gpus or request.resources or request.replicas or not room:
            return room
        # Nothing that it asks for bounds the number of its processes, so they grow only while they wait.
        pool = [worker for worker in site.workers if worker.sched_class == sched_class]
        parked = [] if site.is_short_of_memory else [worker for worker in pool if worker.is_parked]
        cores = max(int(site.machine.cpus), request.processes)
        size = min(len(parked) + max(cores, len(parked)), max(LARGEST_POOL, cores) + sum(h.pokes for h in parked))
        # More starts at once than there are cores would be no sooner, and would slow all that runs there.
        return max(min(room, size - len(pool), cores - sum(worker.ready is None for worker in pool)), 0)

    def _evict_for(self, sched_class: SchedulingClass, sites: list[NodeState], plan: Plan) -> list[int] | None:
        request = sched_class.request
        usable = set(sites if units_of(request) else ())
        idle = [
            (site, worker)
            for other, workers in self._idle.items()
            if other.request.competes_with(request) and not other.request.num_workers
            for worker in workers
            if (site := self.site_of(worker)) and site in usable
        ]
        # A replica goes last, since it costs the most to bring back.
        idle.sort(key=lambda pair: (pair[1].sched_class.request.replicas is not None, pair[1].since))
        freed, counts = [], None
        for site, worker in idle:
            if (
                counts is None
                and site.free.lacks(request, request.processes) & units_of(worker.sched_class.request).keys()
            ):
                site.free.give_back(worker.sched_class.request, worker.devices)
                freed.append((site, worker))
                counts = matching.ranks_per_node(request, [self._room(sched_class, one) for one in sites])
        for site, worker in freed:
            site.free.take(worker.sched_class.request, worker.devices)
            if counts and counts[sites.index(site)]:
                self._end(worker, plan)
        return counts

    def _promise(
        self, sched_class: SchedulingClass, sites: list[NodeState], entitled: frozenset[SchedulingClass]
    ) -> None:
        """Keep less urgent work off the nodes where the request will fit soonest, or small requests would starve it."""
        request = sched_class.request
        sites = sorted((site for site in sites if not site.scarce), key=lambda site: len(site.workers))
        # Each of them suits the scheduling class, so a single worker needs only the first.
        sites = sites if request.num_workers else sites[:1]
        room_when_empty = [Capacity(site.machine).fits(request, request.processes) for site in sites]
        for site, count in zip(sites, matching.ranks_per_node(request, room_when_empty) or (), strict=False):
            # A gang also keeps what is free now on one node, while it waits for another.
            if count and (request.num_workers or site.free.lacks(request)):
                site.scarce = frozenset(units_of(request)) if request.num_workers else site.free.lacks(request)
                site.entitled = entitled
                self._promised.append(site)

    def _end(self, worker: Worker, plan: Plan) -> None:
        for member in worker.members:
            self.remove(member)
            plan.end.append(member)

    def _end_idle(self, now: float, plan: Plan) -> None:
        for sched_class, idle in list(self._idle.items()):
            request = sched_class.request
            patience: float = RESERVING_IDLE_SECONDS if units_of(request) or request.num_workers else IDLE_SECONDS
            if request.replicas:
                patience = request.replicas.idle_timeout
            overdue = list(itertools.takewhile(lambda worker: now - worker.since > patience, idle))  # noqa: B023
            for worker in overdue:
                if not (sched_class.is_plain and len(idle) <= WARM_WORKERS and self._may_stay_warm(worker)):
                    self._end(worker, plan)

    def _may_stay_warm(self, worker: Worker) -> bool:
        """Not on a node with GPUs that an autoscaler could otherwise give back."""
        site = self.site_of(worker)
        return (
            site is not None
            and not worker.sched_class.is_spare
            and (site.machine.serves_every_queue or not site.machine.gpus)
        )
