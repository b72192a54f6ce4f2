"""One plan: starting workers for the demand, most urgent first, and making or reserving room for the rest."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rayflow.core.cluster.capacity import UNIT, units_of
from rayflow.core.cluster.fair_share import FairOrder, Want, standing_of
from rayflow.core.cluster.lending import counted_as_free, on_lent_devices
from rayflow.core.cluster.node_selection import NodeFilter, Slot
from rayflow.core.cluster.preemption.consolidation import can_all_move
from rayflow.core.cluster.preemption.room_search import Room, RoomSearch
from rayflow.core.cluster.preemption.victims import Ground, Reach, Scene
from rayflow.core.cluster.quotas import WITHIN_SHARE, Ask, Limit
from rayflow.core.cluster.workers import NodeState, Worker
from rayflow.model.protocol.cluster import SchedulingClass

MOST_SPARES = 16
# A worker that was placed behind other users' work, and has not started within this, counts as having no room.
BEHIND_OTHERS_SECONDS = 5
SLOW_SECONDS = 20
# After a search among more workers than this has found no room, the next waits so long for each of them.
LARGE_SEARCH, PAUSE_SECONDS = 200, 0.001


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


def is_held_up(worker: Worker, now: float) -> bool:
    """Whether a worker, or a rank of its gang, seems to wait in Ray for what other users hold."""
    is_behind = any(member.is_behind_others and member.ready is None for member in worker.members)
    return is_behind and now - worker.since > BEHIND_OTHERS_SECONDS


class Planner:
    def __init__(self, scene: Scene, plan: Plan) -> None:
        self._registry, self._quotas, self._reservations = scene.registry, scene.registry.quotas, scene.reservations
        self._scene, self._now = scene, scene.now
        self.plan = plan
        # The scheduling classes whose turn is over, and which no later reservation holds against.
        self._served: set[SchedulingClass] = set()
        self._searches: dict[tuple[SchedulingClass, Reach], RoomSearch] = {}
        # They stand in for the workers that will follow the preempted, so that nothing else takes that room.
        self._placeholders: list[tuple[Worker, NodeState]] = []

    def meet(self, wants: list[Want], claims: Counter[SchedulingClass]) -> None:
        """Those with `claims` from the plan before go first, or others would get what was preempted for them."""
        for want in wants:
            self._size_up(want)
        by_class = {want.sched_class: want for want in wants}
        for sched_class, count in claims.items():
            if (claimant := by_class.get(sched_class)) and claimant.is_open:
                self._serve(claimant, min(count, claimant.count), is_its_turn=False)
        for want, count in FairOrder(self._registry, wants):
            self._serve(want, count, is_its_turn=True)
        for want in wants:
            self._move_held_up(want.sched_class)
        if len(self._registry.lenders) > 1:
            self._break_deadlock()
        for worker, node in self._placeholders:
            self._registry.discharge(worker, node)

    def end(self, worker: Worker) -> None:
        for member in worker.members:
            self._registry.remove(member)
            self.plan.end.append(member)

    def _size_up(self, want: Want) -> None:
        """Leave out the workers that are on their way, or that could never be."""
        sched_class, request = want.sched_class, want.sched_class.request
        want.count -= len(self._registry.starting(sched_class))
        if request.replicas:
            existing = len(self._registry.workers_of(sched_class)) // request.processes
            want.count = min(want.count, request.replicas.count - existing)
        if reason := self._registry.selector.why_impossible(sched_class):
            self.plan.impossible[sched_class], want.is_stuck = reason, True
            self._leave_unmet(want)
        elif want.count <= 0:
            self._served.add(sched_class)

    def _serve(self, want: Want, count: int, *, is_its_turn: bool) -> None:
        sched_class = want.sched_class
        left = count - self._start_in_free_room(sched_class, count)
        if left and sched_class.family:
            left -= self._borrow(sched_class, self._registry.lenders.of({sched_class.family}), left)
        while left and self._make_room(want):
            left -= 1
        want.count -= count - left
        if left < count:
            self._reservations.on_served(sched_class)
        want.is_stuck = bool(left) and is_its_turn
        if not want.is_open:
            self._served.add(sched_class)
        if want.is_stuck:
            self._leave_unmet(want)
            self._reserve(sched_class)

    def _start_in_free_room(self, sched_class: SchedulingClass, most: int) -> int:
        tenant, asks = sched_class.tenant, self._registry.asks_of(sched_class).values()
        if asks and all(self._quotas.limit_now(tenant, ask) for ask in asks):
            return 0
        started = self._start_some(sched_class, self._usable(sched_class), most)
        if started < most and self._reservations and (tenant.is_preemptible or tenant.execution_timeout):
            allowed = self._allowed(sched_class)

            def is_gap(node: NodeState) -> bool:
                return allowed(node) and self._reservations.may_fill(sched_class, node, self._now)

            started += self._start_some(sched_class, is_gap, most - started, fills_gap=True)
        return started

    def _start_some(self, sched_class: SchedulingClass, usable: NodeFilter, most: int, fills_gap: bool = False) -> int:
        started = 0
        for place in self._registry.selector.places(sched_class, usable):
            self._start(sched_class, place, fills_gap)
            # Each changes what its team may still take, which `usable` does not know.
            if (started := started + 1) == most or self._registry.asks_of(sched_class):
                break
        return started

    def _allowed(self, sched_class: SchedulingClass) -> NodeFilter:
        """The open nodes on which the team's limits let one more worker start."""
        if not (asks := self._registry.asks_of(sched_class)):
            return lambda node: node.is_open
        kinds = {kind for kind, ask in asks.items() if not self._quotas.limit_now(sched_class.tenant, ask)}
        return lambda node: node.gpu_type in kinds and node.is_open

    def _usable(self, sched_class: SchedulingClass) -> NodeFilter:
        allowed, reservations = self._allowed(sched_class), self._reservations
        if not reservations:
            return allowed
        return lambda node: allowed(node) and not reservations.holder_against(sched_class, node)

    def _make_room(self, want: Want) -> bool:
        """End or preempt workers for one more worker or gang, if that lets it start."""
        sched_class = want.sched_class
        if not units_of(sched_class.request):
            return False
        looked_at = 0
        for search in self._searches_for(sched_class):
            room, looked_at = search.find() if search.size else None, looked_at + search.size
            if room and (Ground.CAN_MOVE not in room.victims.values() or can_all_move(self._scene, sched_class, room)):
                self._take(room, want)
                return True
        if looked_at > LARGE_SEARCH:
            self.plan.pauses.setdefault(sched_class, self._now + looked_at * PAUSE_SECONDS)
        return False

    def _searches_for(self, sched_class: SchedulingClass) -> Iterator[RoomSearch]:
        for reach in Reach.worth_trying(self._registry, sched_class):
            if reach is not Reach.UNUSED and sched_class in self.plan.pauses:
                return
            if (sched_class, reach) not in self._searches:
                self._searches[sched_class, reach] = RoomSearch(self._scene, sched_class, reach)
            yield self._searches[sched_class, reach]

    def _take(self, room: Room, want: Want) -> None:
        sched_class, registry, awaited = want.sched_class, self._registry, set()
        for victim, ground in room.victims.items():
            if registry.is_idle(victim) or victim.is_starting:
                self.end(victim)
                continue
            for member, _ in registry.ranks_of(victim):
                awaited.add(member)
                if not member.notice:
                    registry.preempt(member, _notice(want, ground))
                    self.plan.preempt.append(member)
        allowed = self._allowed(sched_class)
        if not awaited and all(allowed(slot.node) for slot in room.place):
            self._start(sched_class, room.place)
            return
        self.plan.claims[sched_class] += 1
        self.plan.awaited.setdefault(sched_class, set()).update(awaited)
        for node, devices in room.place:
            registry.charge(placeholder := Worker("", sched_class, node.info.id, devices), node)
            self._placeholders.append((placeholder, node))

    def _leave_unmet(self, want: Want) -> None:
        """Note what is left as held back by its team's quota, or else as short of capacity."""
        sched_class, tenant, count = want.sched_class, want.sched_class.tenant, max(want.count, 0)
        request, asks = sched_class.request, list(self._registry.asks_of(sched_class).values())
        if self._quotas.teams and request.uses_gpus and not asks:
            # No node suits it, and none should be added for work that could not use it.
            asks = [Ask(None, max(round(request.num_gpus * UNIT), 1) * request.processes)]
        limits = [self._quotas.limit_now(tenant, ask) for ask in asks]
        if limits and all(limits):
            alone = [self._quotas.limit_alone(tenant, ask) for ask in asks]
            limit = next(filter(None, alone if all(alone) else limits))
            self.plan.over_quota[sched_class] = OverQuota(limit, is_alone=all(alone))
        else:
            rooms = (self._quotas.room_below_ceilings(tenant.team, ask, count) for ask in asks)
            self.plan.unmet[sched_class] = max(rooms, default=count)

    def _reserve(self, sched_class: SchedulingClass) -> None:
        if units_of(sched_class.request):
            if sched_class in self.plan.unmet:
                is_owed = standing_of(self._registry, sched_class)[0] == WITHIN_SHARE
                self._reservations.reserve_nodes(sched_class, self._usable(sched_class), self._served, is_owed=is_owed)
            self._reservations.reserve_quota(sched_class, self._served, self._now)
        elif sched_class.is_plain:
            self._keep_spare(sched_class.spare)

    def _borrow(self, sched_class: SchedulingClass, lenders: list[Worker], most: int) -> int:
        """Start workers on what parents hold while they wait, and return how many.

        No reservation counts, since the request that it is for may well be waiting for those parents to end.
        """
        lent = {worker: node for worker in lenders if (node := self._registry.node_of(worker))}
        if not lent:
            return 0
        allowed, nodes, count = self._allowed(sched_class), set(lent.values()), 0
        with counted_as_free(lent):
            places = self._registry.selector.places(
                sched_class, lambda one: allowed(one) or (one in nodes and one.is_open)
            )
            for place in itertools.islice(places, most):
                if not (slots := self._within_quota(sched_class, place, lenders)):
                    break
                for worker in self._start(sched_class, slots):
                    worker.lenders = tuple(one for one in lenders if one.node_key == worker.node_key)
                    worker.is_behind_others &= not worker.lenders
                    for lender in worker.lenders:
                        lender.has_lent = True
                count += 1
        return count

    def _within_quota(self, sched_class: SchedulingClass, place: list[Slot], lenders: list[Worker]) -> list[Slot]:
        """The slots of a borrower, on lent devices where it can be. None if its team would pass a limit even so."""
        if not self._registry.asks_of(sched_class):
            return place
        held, trials = self._quotas.usage.held[sched_class.tenant.team], list[tuple[Worker, NodeState]]()
        before = held.in_all.copy(), held.firm.copy()
        for node, _ in place:
            others = [*node.workers, *(one for one, its_node in (*trials, *self._placeholders) if its_node is node)]
            devices = on_lent_devices(node.free.gpus_for(sched_class.request), others, lenders)
            self._registry.charge(trial := Worker("", sched_class, node.info.id, devices), node)
            trials.append((trial, node))
        is_over = (held.in_all, held.firm) != before and any(
            self._quotas.limit_now(sched_class.tenant, Ask(node.gpu_type, 0)) for node, _ in place
        )
        for trial, node in trials:
            self._registry.discharge(trial, node)
        return [] if is_over else [Slot(node, trial.devices) for trial, node in trials]

    def _break_deadlock(self) -> None:
        """Where families can go on only with what each other's parents hold, let the most urgent borrow from them."""
        waiting = (one for one in (*self.plan.unmet, *self.plan.over_quota) if one not in self.plan.impossible)
        stuck = [one for one in waiting if one.family and self._is_stuck(one)]
        lenders = self._registry.lenders.of({one.family for one in stuck})
        for sched_class in stuck:
            if self._borrow(sched_class, lenders, 1):
                return

    def _is_stuck(self, sched_class: SchedulingClass) -> bool:
        registry, lenders, family = self._registry, self._registry.lenders, sched_class.family
        is_over_quota = sched_class in self.plan.over_quota
        workers = self._quotas.usage.workers_of(sched_class.tenant.team) if is_over_quota else ()
        if not all(
            registry.is_idle(one) or lenders.is_waiting(one) for one in (*workers, *registry.workers_of(sched_class))
        ):
            return False
        nodes = [node for node in registry.nodes_for(sched_class) if node.is_open]
        return bool(lenders.of({family})) and (
            is_over_quota or lenders.leave_no_room(sched_class.request, nodes, family)
        )

    def _keep_spare(self, spare: SchedulingClass) -> None:
        """Keep one spare worker idle, or about to be, while the usual ones are all taken."""
        workers = self._registry.workers_of(spare)
        if self._registry.has_idle(spare):
            next(reversed(self._registry.idle[spare])).since = self._now
        elif len(workers) < MOST_SPARES and all(worker.is_blocked for worker in workers):
            self._start_some(spare, lambda node: node.is_open and not node.is_short_of_memory, 1)

    def _move_held_up(self, sched_class: SchedulingClass) -> None:
        """Start the workers that wait behind other users' work on nodes that are free. The rest count as unmet."""
        starting = [worker for worker in self._registry.starting(sched_class) if self._now > worker.since]
        # The others may have come since the node was last read. Building an environment takes this long by itself.
        if not sched_class.request.runtime_env:
            for first in (first for first in starting if self._now - first.since > SLOW_SECONDS):
                for worker, node in self._registry.ranks_of(first):
                    worker.is_behind_others |= node.would_keep_waiting(sched_class)
        held_up = [worker for worker in starting if is_held_up(worker, self._now)]
        while held_up and self._move(held_up[-1]):
            held_up.pop()
        if held_up:
            self.plan.unmet[sched_class] = self.plan.unmet.get(sched_class, 0) + len(held_up)

    def _move(self, worker: Worker) -> bool:
        sched_class, ranks = worker.sched_class, self._registry.ranks_of(worker)
        # It counts against its team already, on the types that it has.
        kinds, allowed = {node.gpu_type for _, node in ranks}, self._allowed(sched_class)

        def is_free(node: NodeState) -> bool:
            may_use = allowed(node) or (node.is_open and kinds == {node.gpu_type})
            is_reserved = self._reservations.holder_against(sched_class, node)
            return may_use and not (is_reserved or node.taken_by_others(sched_class))

        if place := next(self._registry.selector.places(sched_class, is_free), None):
            self.end(worker)
            self._start(sched_class, place)
        return bool(place)

    def _start(self, sched_class: SchedulingClass, place: list[Slot], fills_gap: bool = False) -> list[Worker]:
        ids, now = self._registry.worker_ids, self._now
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


def _notice(want: Want, ground: Ground) -> str:
    tenant = want.sched_class.tenant
    whose = f"{want.head.name} of {tenant.user}" if tenant.user else want.head.name
    if ground is Ground.FILLS_GAP:
        return f"It was preempted for {whose}, since it only filled a gap in the room that was held for that."
    if ground is Ground.CAN_MOVE:
        return f"It was preempted for {whose}, which is within its team's share, and goes on in another place."
    if ground is Ground.LOWER_PRIORITY:
        return f"It was preempted for {whose}, whose run has the higher priority {tenant.priority}."
    return f"It was preempted for {whose}, since the team {tenant.team} took back its share."
