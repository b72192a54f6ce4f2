"""What a plan decides, and the steps by which it is drafted."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from rayflow.core.cluster.capacity import units_of
from rayflow.core.cluster.node_selection import NodeFilter, Slot
from rayflow.core.cluster.preemption.victims import Scene
from rayflow.core.cluster.quotas import Limit
from rayflow.core.cluster.workers import NodeState, Worker
from rayflow.model.protocol.cluster import SchedulingClass


class OverQuota(NamedTuple):
    limit: Limit
    # The request would pass it even if its team held nothing.
    is_alone: bool


@dataclass(slots=True)
class Plan:
    """The workers to start, to end and to give notice to."""

    start: list[Worker] = field(default_factory=list)
    end: list[Worker] = field(default_factory=list)
    preempt: list[Worker] = field(default_factory=list)
    # Demand that has to wait for capacity, and why some of it will wait until the cluster grows.
    unmet: dict[SchedulingClass, int] = field(default_factory=dict)
    impossible: dict[SchedulingClass, str] = field(default_factory=dict)
    # Demand for which no more capacity would do anything.
    over_quota: dict[SchedulingClass, OverQuota] = field(default_factory=dict)
    # How many workers or gangs only wait for preempted ones to end, and which those are.
    claims: Counter[SchedulingClass] = field(default_factory=Counter)
    awaited: dict[SchedulingClass, set[Worker]] = field(default_factory=dict)
    # Until when no victims are sought.
    pauses: dict[SchedulingClass, float] = field(default_factory=dict)

    def what_still_holds(self) -> "Plan":
        """Its findings on the requests that reserve something, for a plan that leaves those out."""
        unmet = {one: count for one, count in self.unmet.items() if units_of(one.request)}
        impossible = {one: reason for one, reason in self.impossible.items() if units_of(one.request)}
        return Plan([], [], [], unmet, impossible, self.over_quota, self.claims, self.awaited, self.pauses)


class Draft:
    """A plan in the making. Each step counts in the registry at once, so that the next allows for it."""

    def __init__(self, scene: Scene, plan: Plan) -> None:
        self.scene, self.plan, self._registry = scene, plan, scene.registry
        # They stand in for the workers that will follow the preempted, so that nothing else takes that room.
        self.placeholders: list[tuple[Worker, NodeState]] = []

    def allowed(self, sched_class: SchedulingClass) -> NodeFilter:
        """The open nodes on which the team's limits let one more worker start."""
        if not (asks := self._registry.asks_of(sched_class)):
            return lambda node: node.is_open
        quotas = self._registry.quotas
        kinds = {kind for kind, ask in asks.items() if not quotas.limit_now(sched_class.tenant, ask)}
        return lambda node: node.gpu_type in kinds and node.is_open

    def start(self, sched_class: SchedulingClass, place: list[Slot], fills_gap: bool = False) -> list[Worker]:
        ids, now = self._registry.worker_ids, self.scene.now
        workers = [Worker(next(ids), sched_class, node.info.id, devices, since=now) for node, devices in place]
        for worker, (node, _) in zip(workers, place, strict=True):
            if sched_class.request.num_workers:
                worker.gang = workers
            worker.started_at, worker.fills_gap = now, fills_gap
            worker.is_behind_others = node.would_keep_waiting(sched_class)
            node.note_taken(sched_class, 1)
            self._registry.add(worker)
        self._registry.set_starting(workers[0])
        self.plan.start += workers
        return workers

    def end(self, worker: Worker) -> None:
        for member in worker.members:
            self._registry.remove(member)
            self.plan.end.append(member)

    def hold(self, sched_class: SchedulingClass, place: list[Slot]) -> None:
        """Keep a place from all else until `close`."""
        for node, devices in place:
            self._registry.charge(placeholder := Worker("", sched_class, node.info.id, devices), node)
            self.placeholders.append((placeholder, node))

    def close(self) -> None:
        for worker, node in self.placeholders:
            self._registry.discharge(worker, node)
