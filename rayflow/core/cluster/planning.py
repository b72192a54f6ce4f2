"""One plan: starting workers for the demand, most urgent first, and making or reserving room for the rest."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rayflow.core.cluster.capacity import UNIT, units_of
from rayflow.core.cluster.child_placement import borrow, break_deadlock
from rayflow.core.cluster.fair_share import FairOrder, Want, standing_of
from rayflow.core.cluster.held_up import move_held_up
from rayflow.core.cluster.node_selection import NodeFilter
from rayflow.core.cluster.plan import Draft, OverQuota
from rayflow.core.cluster.preemption.consolidation import can_all_move
from rayflow.core.cluster.preemption.room_search import Room, RoomSearch
from rayflow.core.cluster.preemption.victims import Ground, Reach
from rayflow.core.cluster.quotas import WITHIN_SHARE, Ask
from rayflow.core.cluster.workers import NodeState
from rayflow.model.protocol.cluster import SchedulingClass

MOST_SPARES = 16
# After a search among more workers than this has found no room, the next waits so long for each of them.
LARGE_SEARCH, PAUSE_SECONDS = 200, 0.001


class Planner:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._plan, scene = draft, draft.plan, draft.scene
        self._registry, self._quotas, self._reservations = scene.registry, scene.registry.quotas, scene.reservations
        self._scene, self._now = scene, scene.now
        # The scheduling classes whose turn is over, and which no later reservation holds against.
        self._served: set[SchedulingClass] = set()
        self._searches: dict[tuple[SchedulingClass, Reach], RoomSearch] = {}

    def meet(self, wants: list[Want], claims: Counter[SchedulingClass]) -> None:
        """Those with `claims` from the plan before go first, or others would get what was preempted for them."""
        for want in wants:
            self._size_up(want)
        by_class = {want.sched_class: want for want in wants}
        for sched_class, count in claims.items():
            if (claimant := by_class.get(sched_class)) and claimant.is_open:
                self._serve(claimant, min(count, claimant.count), is_its_turn=False)
        for want, count in FairOrder(self._registry, self._reservations, wants):
            self._serve(want, count, is_its_turn=True)
        for want in wants:
            move_held_up(self._draft, want.sched_class)
        if len(self._registry.lenders) > 1:
            break_deadlock(self._draft)
        self._draft.close()

    def _size_up(self, want: Want) -> None:
        """Leave out the workers that are on their way, or that could never be."""
        sched_class, request = want.sched_class, want.sched_class.request
        want.count -= len(self._registry.starting(sched_class))
        if request.replicas:
            existing = len(self._registry.workers_of(sched_class)) // request.processes
            want.count = min(want.count, request.replicas.count - existing)
        if reason := self._registry.selector.why_impossible(sched_class):
            self._plan.impossible[sched_class], want.is_stuck = reason, True
            self._leave_unmet(want)
        elif want.count <= 0:
            self._served.add(sched_class)

    def _serve(self, want: Want, count: int, *, is_its_turn: bool) -> None:
        sched_class = want.sched_class
        left = count - self._start_in_free_room(sched_class, count)
        if left and sched_class.family:
            left -= borrow(self._draft, sched_class, self._registry.lenders.of({sched_class.family}), left)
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
            allowed = self._draft.allowed(sched_class)

            def is_gap(node: NodeState) -> bool:
                return allowed(node) and self._reservations.may_fill(sched_class, node, self._now)

            started += self._start_some(sched_class, is_gap, most - started, fills_gap=True)
        return started

    def _start_some(self, sched_class: SchedulingClass, usable: NodeFilter, most: int, fills_gap: bool = False) -> int:
        started = 0
        for place in self._registry.selector.places(sched_class, usable):
            self._draft.start(sched_class, place, fills_gap)
            # Each changes what its team may still take, which `usable` does not know.
            if (started := started + 1) == most or self._registry.asks_of(sched_class):
                break
        return started

    def _usable(self, sched_class: SchedulingClass) -> NodeFilter:
        allowed, reservations = self._draft.allowed(sched_class), self._reservations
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
            self._plan.pauses.setdefault(sched_class, self._now + looked_at * PAUSE_SECONDS)
        return False

    def _searches_for(self, sched_class: SchedulingClass) -> Iterator[RoomSearch]:
        for reach in Reach.worth_trying(self._registry, sched_class):
            if reach is not Reach.UNUSED and sched_class in self._plan.pauses:
                return
            if (sched_class, reach) not in self._searches:
                self._searches[sched_class, reach] = RoomSearch(self._scene, sched_class, reach)
            yield self._searches[sched_class, reach]

    def _take(self, room: Room, want: Want) -> None:
        sched_class, registry, awaited = want.sched_class, self._registry, set()
        for victim, ground in room.victims.items():
            if registry.is_idle(victim) or victim.is_starting:
                self._draft.end(victim)
                continue
            for member, _ in registry.ranks_of(victim):
                awaited.add(member)
                if not member.notice:
                    registry.preempt(member, _notice(want, ground))
                    self._plan.preempt.append(member)
        allowed = self._draft.allowed(sched_class)
        if not awaited and all(allowed(slot.node) for slot in room.place):
            self._draft.start(sched_class, room.place)
            return
        self._plan.claims[sched_class] += 1
        self._plan.awaited.setdefault(sched_class, set()).update(awaited)
        self._draft.hold(sched_class, room.place)

    def _leave_unmet(self, want: Want) -> None:
        """Note what is left as held back by its team's quota, or else as short of capacity."""
        sched_class, tenant, count = want.sched_class, want.sched_class.tenant, max(want.count, 0)
        request, asks = sched_class.request, list(self._registry.asks_of(sched_class).values())
        if self._quotas.teams and request.uses_gpus and not asks:
            # No node suits it, and none should be added for work that could not use it.
            units = max(round(request.num_gpus * UNIT), 1) * request.processes
            kinds: Sequence[str | None] = request.accelerator_types or [None, *self._quotas.types_of(tenant.team)]
            asks = [Ask(kind, units) for kind in kinds]
        limits = [self._quotas.limit_now(tenant, ask) for ask in asks]
        if limits and all(limits):
            alone = [self._quotas.limit_alone(tenant, ask) for ask in asks]
            limit = next(filter(None, alone if all(alone) else limits))
            self._plan.over_quota[sched_class] = OverQuota(limit, is_alone=all(alone))
        else:
            rooms = (self._quotas.room_below_ceilings(tenant.team, ask, count) for ask in asks)
            self._plan.unmet[sched_class] = max(rooms, default=count)

    def _reserve(self, sched_class: SchedulingClass) -> None:
        if units_of(sched_class.request):
            if sched_class in self._plan.unmet:
                is_owed = standing_of(self._registry, sched_class)[0] == WITHIN_SHARE
                self._reservations.reserve_nodes(sched_class, self._usable(sched_class), self._served, is_owed=is_owed)
            self._reservations.reserve_quota(sched_class, self._served, self._now)
        elif sched_class.is_plain:
            self._keep_spare(sched_class.spare)

    def _keep_spare(self, spare: SchedulingClass) -> None:
        """Keep one spare worker idle, or about to be, while the usual ones are all taken."""
        workers = self._registry.workers_of(spare)
        if self._registry.has_idle(spare):
            next(reversed(self._registry.idle[spare])).since = self._now
        elif len(workers) < MOST_SPARES and all(worker.is_blocked for worker in workers):
            self._start_some(spare, lambda node: node.is_open and not node.is_short_of_memory, 1)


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
