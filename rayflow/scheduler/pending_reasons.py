"""Saying what scheduled task instances wait for, which only the leader knows."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import cache, cached_property

from rayflow.core.admission import Admission
from rayflow.core.capacity import units_of
from rayflow.core.fair_queue import Lane, Share
from rayflow.core.gates import Gate
from rayflow.core.hosts import Host, Site
from rayflow.core.placement import Placement
from rayflow.core.run import Run
from rayflow.model.cluster import Shape
from rayflow.model.dag import UNMAPPED
from rayflow.model.requests import describe_amount
from rayflow.model.rows import AttemptRow, InstanceRow
from rayflow.model.states import TaskState

MOST_NAMED = 3


class PendingReasons:
    """For one moment. It looks at the whole queue, so it is only for when a person asks."""

    def __init__(self, runs: Mapping[int, Run], admission: Admission, placement: Placement) -> None:
        self._runs = runs
        self._admission = admission
        self._placement = placement
        self._short_of = cache(self._find_shortages)
        self._holding = cache(_by_attempt)
        self._size = cache(lambda lane: sum(item.state is TaskState.SCHEDULED for item in lane.items))

    @cached_property
    def lanes(self) -> list[Lane]:
        """In the order in which they would get their first turns."""
        by_share, rounds = defaultdict(list), {}
        for lane in sorted(self._admission.lanes(), key=lambda lane: lane.rank):
            by_share[lane.usage.share].append(lane)
        for lanes in by_share.values():
            # No lane goes before one that its own DAG puts first.
            priorities = itertools.accumulate((lane.priority for lane in lanes), min)
            for turn, (lane, priority) in enumerate(zip(lanes, priorities, strict=True)):
                rounds[lane] = (-priority, turn, lane.usage.in_flight)
        # In each round, the files take turns to send one of their DAGs.
        sent, places = Counter[object](), {}
        for lane in sorted(rounds, key=lambda lane: lane.place_in_file):
            key = lane.usage.share.file, rounds[lane]
            places[lane] = (rounds[lane], sent[key], lane.place)
            sent[key] += 1
        return sorted(places, key=places.__getitem__)

    def explain(self, run_id: int, task_id: str, map_index: int) -> str:
        instance = self._runs[run_id].instance(task_id, map_index) if run_id in self._runs else None
        for lane in self.lanes if instance and instance.state is TaskState.SCHEDULED else ():
            if lane.run.row.id == run_id and lane.items[0].task_id == task_id:
                before = list(itertools.takewhile(lambda item: item is not instance, lane.items))
                if len(before) < len(lane.items):
                    return self.of_lane(lane, sum(item.state is TaskState.SCHEDULED for item in before))
        return "It is about to start."

    def of_lane(self, lane: Lane, position: int = 0) -> str:
        gate = _decisive_gate(lane)
        if gate and gate.why_shut:
            return gate.why_shut
        if gate and lane.tolls[gate] > gate.capacity:
            unit = "GPUs" if gate.counts_gpus else "slots"
            return f"It needs {lane.tolls[gate]:g} of the {unit} of {gate.name}, which has only {gate.capacity:g}."
        earlier = list(itertools.takewhile(lambda other: other is not lane, self.lanes))
        if gate:
            rivals = (other for other in earlier if _decisive_gate(other) is gate and _can_fit(other))
            return f"{self._at_gate(gate)} {_place(self._ahead(lane, position, rivals))}"
        if obstacle := getattr(lane.items[0], "reason", None):
            return str(obstacle)
        alike = self._ahead(lane, position, (one for one in earlier if one.shape == lane.shape and _is_movable(one)))
        if alike < len(starting := self._starting(lane.shape)):
            return f"Its worker is starting on {self._node_names(starting)}."
        shapes = self._admission.shapes_before(lane.shape)
        others = (
            one for shape in shapes if self._compete(lane.shape, shape) for one in self._admission.waiting_for(shape)
        )
        return f"{self._for_worker(lane.shape)} {_place(alike + self._ahead(lane, 0, filter(_is_movable, others)))}"

    def _ahead(self, lane: Lane, position: int, earlier: Iterable[Lane]) -> int:
        """Another DAG of the same priority gets only one turn for each of this DAG's."""
        own, higher, equal = position, 0, Counter[Share]()
        for other in earlier:
            if other.usage.share is lane.usage.share:
                own += self._size(other)
            elif other.priority > lane.priority:
                higher += self._size(other)
            else:
                equal[other.usage.share] += self._size(other)
        return own + higher + sum(min(size, own + 1) for size in equal.values())

    def _at_gate(self, gate: Gate) -> str:
        holders = [self._holder(*held) for held in self._admission.holders(gate)]
        taken = f"{round(gate.used, 4):g} of {gate.capacity:g} {'GPUs' if gate.counts_gpus else 'slots'}"
        return f"It waits for {gate.name}, where {taken} are taken{_held_by(holders)}."

    def _holder(self, run_id: int, attempt_id: int) -> str:
        if (run := self._runs.get(run_id)) is None:
            return "a run that is being changed"
        return _name(run, self._holding(run)[attempt_id])

    def _for_worker(self, shape: Shape) -> str:
        request = shape.request
        if request.replicas and self._has_all_replicas(shape):
            actor, busy = (
                request.replicas.key.rpartition("-")[0],
                _held_by(self._users(self._placement.hosts_of(shape))),
            )
            return f"It waits for a replica of {actor}, which has at most {request.replicas.count}{busy}."
        sites = self._placement.sites_for(shape)
        if sites and not any(site.is_open for site in sites):
            return "Every node that could run it is draining or does not answer."
        if not (shortages := self._short_of(shape)):
            return "It waits for a worker to become free."
        short = frozenset[str]().union(*shortages.values())
        each = ", ".join(describe_amount(name, amount) for name, amount in request.amounts.items() if name in short)
        wanted = f"{each} for each of {request.num_workers} ranks" if request.num_workers else each
        holding = (
            h for site, names in shortages.items() for h in site.hosts if names & units_of(h.shape.request).keys()
        )
        holders = self._users(holding)
        if "GPU" in short and any(site.free.has_withheld for site in shortages):
            holders.add("other users of Ray")
        is_reserved = any(site.must_yield(shape) for site in shortages)
        reserved = " What is free is reserved for a more urgent request." * is_reserved
        return f"It waits for {wanted} to be free{_held_by(holders)}.{reserved}"

    def _find_shortages(self, shape: Shape) -> dict[Site, frozenset[str]]:
        """On each node that suits it, what there is too little of for it."""
        request, found = shape.request, {}
        for site in () if self._has_all_replicas(shape) else self._placement.sites_for(shape):
            reserved = site.scarce & units_of(request).keys() if site.must_yield(shape) else frozenset()
            if site.is_open and (names := site.free.lacks(request, request.processes) | reserved):
                found[site] = names
        return found

    def _has_all_replicas(self, shape: Shape) -> bool:
        replicas = shape.request.replicas
        return bool(replicas and len(self._placement.hosts_of(shape)) >= replicas.count * shape.request.processes)

    def _compete(self, one: Shape, other: Shape) -> bool:
        """Whether they wait on one node, and either is short there of something that the other takes too."""
        ours, theirs = self._short_of(one), self._short_of(other)
        shared = units_of(one.request).keys() & units_of(other.request).keys()
        return any(shared & (names | theirs[site]) for site, names in ours.items() if site in theirs)

    def _starting(self, shape: Shape) -> list[Host]:
        return [host for host in self._placement.hosts_of(shape) if host.is_starting and host is host.members[0]]

    def _node_names(self, hosts: Iterable[Host]) -> str:
        sites = filter(None, map(self._placement.site_of, hosts))
        return " or ".join(sorted({site.machine.name or site.machine.id for site in sites})[:MOST_NAMED])

    def _users(self, hosts: Iterable[Host]) -> set[str]:
        names: set[str] = set()
        for host in hosts:
            names.update(self._running.get(host.id) or [f"{'a starting' if host.is_starting else 'an idle'} worker"])
        return names

    @cached_property
    def _running(self) -> dict[str | None, list[str]]:
        """By worker."""
        names = defaultdict(list)
        for run in self._runs.values():
            for attempt in run.attempts.values():
                names[attempt.host].append(_name(run, attempt))
        return names


def _decisive_gate(lane: Lane) -> Gate | None:
    """One that it could never pass comes before one that is only full."""
    return next((gate for gate, slots in lane.tolls.items() if slots > gate.capacity), None) or lane.closed_gate


def _by_attempt(run: Run) -> dict[int | None, InstanceRow | AttemptRow]:
    """What may hold slots, by the id that they are held under: a deferred instance, or any rank of an attempt."""
    return {
        **{instance.attempt_id: instance for instance in run.unfinished_instances()},
        **{attempt.lead_id: attempt for attempt in run.attempts.values()},
    }


def _is_movable(lane: Lane) -> bool:
    return bool(lane.items) and not (lane.closed_gate or getattr(lane.items[0], "reason", None))


def _can_fit(lane: Lane) -> bool:
    return all(slots <= gate.capacity for gate, slots in lane.tolls.items())


def _place(ahead: int) -> str:
    return f"{ahead:,} more are ahead of it." if ahead else "It is next."


def _name(run: Run, row: InstanceRow | AttemptRow) -> str:
    return f"{run.row.dag_id}.{row.task_id}{f'[{row.map_index}]' * (row.map_index != UNMAPPED)} ({run.row.run_id})"


def _held_by(holders: Iterable[str]) -> str:
    names = sorted(holders)
    rest = f" and {len(names) - MOST_NAMED:,} more" * (len(names) > MOST_NAMED)
    return f", held by {', '.join(names[:MOST_NAMED])}{rest}" * bool(names)
