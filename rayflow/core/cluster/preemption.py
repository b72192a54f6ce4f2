"""Making room for a request: which workers have to go, so that it can start and the least work is lost."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from rayflow.core.cluster import matching
from rayflow.core.cluster.capacity import UNIT, units_of
from rayflow.core.cluster.node_selection import NodeFilter, Slot, room_on
from rayflow.core.cluster.quotas import Ask
from rayflow.core.cluster.registry import WorkerRegistry
from rayflow.core.cluster.reservations import Reservations
from rayflow.core.cluster.team_usage import Gpus
from rayflow.core.cluster.workers import NodeState, Worker
from rayflow.model.protocol.cluster import SchedulingClass

# What it costs to start an attempt again, though it has lost no work.
RESTART_SECONDS = 10


class Ground(IntEnum):
    """Why a worker may be made to go. Those on an earlier ground go first."""

    IDLE = 0
    PREEMPTED_ALREADY = 1
    # It costs the most to bring back.
    IDLE_REPLICA = 2
    FILLS_GAP = 3
    BORROWS = 4
    # It borrows only a part of what it holds, so its team drops below its share.
    BORROWS_IN_PART = 5
    LOWER_PRIORITY = 6


class Reach(Enum):
    """Which workers a search may make go. A wider one is tried only where the one before has found nothing."""

    UNUSED = auto()
    # Also its team's less urgent work and, for as much as the team is owed as things are, what others borrow.
    EITHER = auto()
    # Also what others borrow, for as much as the team is owed once its less urgent work has gone.
    BOTH = auto()
    # Only its team's less urgent work, whose place it takes on a node that is held for another team's borrowing.
    IN_PLACE = auto()

    @classmethod
    def worth_trying(cls, registry: WorkerRegistry, sched_class: SchedulingClass) -> Iterator["Reach"]:
        if registry.preempted or any(registry.idle.values()):
            yield cls.UNUSED
        if any(registry.preemptible.values()):
            yield cls.EITHER
            if registry.asks_of(sched_class):
                yield cls.BOTH
            if registry.quotas.teams:
                yield cls.IN_PLACE


class Cost(NamedTuple):
    ground: Ground
    # How many lower priorities its team has among the candidates.
    seniority: int = 0
    seconds: float = 0


class Room(NamedTuple):
    """The slots that a worker or gang gets once the victims have gone. A gang is one victim, by its first rank."""

    victims: dict[Worker, Ground]
    place: list[Slot]


class Moment(NamedTuple):
    now: float
    grace_seconds: float


def seconds_at_stake(worker: Worker, moment: Moment) -> float:
    """The work that preempting an attempt loses, plus how long its resources are waited for."""
    if (unsaved := worker.unsaved) is None:
        return 0
    age = moment.now - unsaved.since
    if not unsaved.has_checkpoint:
        return RESTART_SECONDS + age
    # One that is long overdue says nothing of when it will save.
    if unsaved.interval is not None and age < 2 * unsaved.interval and unsaved.interval - age < moment.grace_seconds:
        return RESTART_SECONDS + max(unsaved.interval - age, 0)
    return RESTART_SECONDS + age + 2 * moment.grace_seconds


class RoomSearch:
    """Finds room for one worker or gang of a scheduling class after another, within one plan. It changes nothing.

    It tries workers out by counting them as gone, node by node and the cheapest first.
    """

    def __init__(
        self,
        registry: WorkerRegistry,
        reservations: Reservations,
        sched_class: SchedulingClass,
        moment: Moment,
        reach: Reach,
    ) -> None:
        self._registry, self._quotas, self._reservations = registry, registry.quotas, reservations
        self._sched_class, self._request, self._tenant = sched_class, sched_class.request, sched_class.tenant
        self._asks, self._reach = registry.asks_of(sched_class), reach
        self._costs = {} if reach is Reach.IN_PLACE else dict(self._unused())
        # What the team would keep without the work that has to give way to this.
        self._rest = +self._quotas.usage.held[self._tenant.team].staying
        self._firm_rest = +self._quotas.usage.held[self._tenant.team].firm
        self._subtract_own([one for one in self._costs if self._is_own(one) and registry.is_idle(one)])
        if reach is not Reach.UNUSED:
            self._add_victims(moment)
        self._candidates: dict[NodeState, list[Worker]] = defaultdict(list)
        for worker in sorted(self._costs, key=self._cost_for_each_gpu):
            for node in dict.fromkeys(node for _, node in registry.ranks_of(worker)):
                self._candidates[node].append(worker)
        self._gone: dict[Worker, Ground] = {}
        # The nodes that are worth a look, each with no more than what room costs there.
        suited = set(registry.nodes_for(sched_class)) if self._costs else set()
        self._nodes = [
            (min(map(self._costs.__getitem__, workers)), number, node)
            for number, (node, workers) in enumerate(self._candidates.items())
            if node in suited
        ]
        heapq.heapify(self._nodes)

    def find(self) -> Room | None:
        if not self._costs:
            return None
        kinds = {kind for kind, ask in self._asks.items() if not self._is_limited(ask)}
        if self._asks and not kinds:
            return None

        def is_usable(node: NodeState) -> bool:
            if not node.is_open or (self._asks and node.gpu_type not in kinds):
                return False
            if self._reach is Reach.IN_PLACE and self._reservations.is_only_for_another_borrower(
                self._sched_class, node
            ):
                return True
            return not self._reservations.holder_against(self._sched_class, node)

        try:
            return self._find(is_usable)
        finally:
            for worker in list(self._gone):
                self._bring_back(worker)

    def _find(self, usable: NodeFilter) -> Room | None:
        is_gang = bool(self._request.num_workers)
        # A single worker can have room as things are only if a limit of its team was what held it back.
        place = next(self._registry.selector.places(self._sched_class, usable), None) if self._asks else None
        nodes = list(filter(usable, self._registry.nodes_for(self._sched_class))) if is_gang else []
        while not place:
            if (node := self._clear_cheapest_node(usable)) is None:
                return None
            place = self._place_on(nodes if is_gang else [node])
        nodes = list(dict.fromkeys(slot.node for slot in place))
        own = (worker for worker in self._costs if worker.gpus and self._is_own(worker))
        for worker in () if self._is_allowed(nodes) else sorted(own, key=self._cost_for_each_gpu):
            if worker not in self._gone and self._registry.ranks_of(worker):
                self._take_away(worker, self._ground_of(worker))
                if self._is_allowed(nodes):
                    break
        if not self._is_allowed(nodes):
            return None
        for worker, ground in reversed(list(self._gone.items())):
            self._bring_back(worker)
            if not (self._place_on(nodes) and self._is_allowed(nodes)):
                self._take_away(worker, ground)
        place = self._with_devices(self._place_on(nodes))
        freed = sum(member.gpus for worker in self._gone for member, _ in self._registry.ranks_of(worker))
        if self._reach is Reach.IN_PLACE and freed < sum(node.free.gpus_for(self._request) for node, _ in place):
            return None
        return Room(dict(self._gone), place)

    def _clear_cheapest_node(self, usable: NodeFilter) -> NodeState | None:
        while self._nodes:
            _, number, node = heapq.heappop(self._nodes)
            if not usable(node) or (cleared := self._clear(node)) is None:
                continue
            cost = self._cost_of(cleared)
            is_cheapest = not self._nodes or cost <= self._nodes[0][0]
            # What these leave over may do for the next worker too.
            heapq.heappush(self._nodes, (Cost(Ground.IDLE) if is_cheapest else cost, number, node))
            if is_cheapest:
                return node
            for worker in cleared:
                self._bring_back(worker)
        return None

    def _clear(self, node: NodeState) -> list[Worker] | None:
        """Take away as few workers as give the node room for one more rank, or for all that must be together."""
        request, room = self._request, room_on(node, self._sched_class)
        needed = (
            request.processes if request.placement_strategy == "STRICT_PACK" or not request.num_workers else room + 1
        )
        if needed > (1 if request.placement_strategy == "STRICT_SPREAD" else request.processes):
            return None
        cleared = []
        for worker in self._candidates[node]:
            if not (lacking := node.free.lacks(request, needed)):
                break
            if worker in self._gone or not self._registry.ranks_of(worker):
                continue
            ground = self._ground_of(worker)
            if lacking & units_of(worker.sched_class.request).keys() and self._may_take(worker, ground, node):
                self._take_away(worker, ground)
                cleared.append(worker)
        has_room = room_on(node, self._sched_class) >= needed
        for worker in reversed(cleared.copy()):
            ground = self._gone[worker]
            self._bring_back(worker)
            if has_room and room_on(node, self._sched_class) < needed:
                self._take_away(worker, ground)
            else:
                cleared.remove(worker)
        return cleared if has_room else None

    def _place_on(self, nodes: list[NodeState]) -> list[Slot]:
        counts = matching.ranks_per_node(self._request, [room_on(node, self._sched_class) for node in nodes])
        return [Slot(node) for node, count in zip(nodes, counts or (), strict=False) for _ in range(count)]

    def _with_devices(self, place: list[Slot]) -> list[Slot]:
        slots = [Slot(node, node.free.take(self._request)) for node, _ in place]
        for node, devices in slots:
            node.free.give_back(self._request, devices)
        return slots

    def _is_allowed(self, nodes: list[NodeState]) -> bool:
        """Whether the team keeps to its limits there, and to its share if it takes from another."""
        held = self._quotas.usage.held[self._tenant.team]
        reclaims = any(ground in (Ground.BORROWS, Ground.BORROWS_IN_PART) for ground in self._gone.values())
        return not any(
            self._quotas.limit_on(self._tenant, ask, held.staying, held.firm)
            or (reclaims and not self._quotas.is_owed(self._tenant.team, ask))
            for node in nodes
            if (ask := self._asks.get(node.gpu_type))
        )

    def _is_limited(self, ask: Ask) -> bool:
        return self._quotas.limit_on(self._tenant, ask, self._rest, self._firm_rest) is not None

    def _may_take(self, worker: Worker, ground: Ground, node: NodeState) -> bool:
        if ground < Ground.FILLS_GAP or self._is_own(worker):
            return True
        ask = self._asks.get(node.gpu_type)
        if ground is not Ground.FILLS_GAP and not (ask and self._is_owed(ask)):
            return False
        # Work without GPUs is in no team's share.
        return not worker.gpus or self._reclaimable(worker, node) > 0

    def _is_owed(self, ask: Ask) -> bool:
        if self._reach is Reach.BOTH:
            return self._quotas.is_within_share(self._tenant.team, ask, self._rest)
        return self._quotas.is_owed(self._tenant.team, ask)

    def _reclaimable(self, worker: Worker, node: NodeState) -> int:
        return self._quotas.reclaimable(worker.sched_class.tenant.team, node.gpu_type, self._tenant.team)

    def _competes(self, other: SchedulingClass) -> bool:
        return not units_of(other.request).keys().isdisjoint(units_of(self._request))

    def _is_own(self, worker: Worker) -> bool:
        return worker.sched_class.tenant.team == self._tenant.team

    def _take_away(self, worker: Worker, ground: Ground) -> None:
        self._gone[worker] = ground
        for member, node in self._registry.ranks_of(worker):
            node.free.give_back(member.sched_class.request, member.devices)
            self._quotas.usage.set_leaving(member, node, True)

    def _bring_back(self, worker: Worker) -> None:
        del self._gone[worker]
        for member, node in self._registry.ranks_of(worker):
            node.free.take(member.sched_class.request, member.devices)
            self._quotas.usage.set_leaving(member, node, member.notice is not None)

    def _ground_of(self, worker: Worker) -> Ground:
        return Ground.PREEMPTED_ALREADY if worker.notice else self._costs[worker].ground

    def _cost_of(self, workers: list[Worker]) -> Cost:
        costs = [Cost(Ground.PREEMPTED_ALREADY) if one.notice else self._costs[one] for one in workers]
        return max(costs, default=Cost(Ground.IDLE))._replace(seconds=sum(cost.seconds for cost in costs))

    def _cost_for_each_gpu(self, worker: Worker) -> Cost:
        """For each that is of use to the request."""
        useful = min(worker.gpus, max(self._request.num_gpus, 1) * self._request.processes) or 1
        return (cost := self._costs[worker])._replace(seconds=cost.seconds / useful)

    def _unused(self) -> Iterator[tuple[Worker, Cost]]:
        """The workers whose going costs no work. Of the idle, the one that has been so for longest goes first."""
        for other, workers in self._registry.idle.items():
            if workers and self._competes(other) and not other.request.num_workers:
                ground = Ground.IDLE_REPLICA if other.request.replicas else Ground.IDLE
                yield from ((worker, Cost(ground, round(worker.since))) for worker in workers)
        for worker in self._registry.preempted:
            if self._competes(worker.sched_class):
                yield worker.members[0], Cost(Ground.PREEMPTED_ALREADY)

    def _subtract_own(self, workers: list[Worker]) -> None:
        for worker in workers:
            for member, node in self._registry.ranks_of(worker):
                gpus = Gpus({node.gpu_type: round(member.gpus * UNIT)})
                self._rest -= gpus
                if not member.sched_class.tenant.is_preemptible:
                    self._firm_rest -= gpus

    def _add_victims(self, moment: Moment) -> None:
        own = dict(self._grounds_in(self._tenant.team, is_owed=False))
        self._subtract_own(list(own))
        is_owed = any(map(self._is_owed, self._asks.values()))
        others = (team for team in self._registry.preemptible if team != self._tenant.team)
        foreign = (
            [] if self._reach is Reach.IN_PLACE else [dict(self._grounds_in(one, is_owed=is_owed)) for one in others]
        )
        for grounds in (own, *foreign):
            priorities = sorted({worker.sched_class.tenant.priority for worker in grounds})
            for worker, ground in grounds.items():
                ranks = self._registry.ranks_of(worker)
                # It may have had notice from an earlier leader, and then nobody else need go.
                if any(node.is_open and one.started_at is None and one.unsaved is None for one, node in ranks):
                    self._costs = {}
                    return
                seconds = seconds_at_stake(ranks[0][0], moment) * sum(member.gpus or 1 for member, _ in ranks)
                self._costs[worker] = Cost(ground, priorities.index(worker.sched_class.tenant.priority), seconds)

    def _grounds_in(self, team: str | None, *, is_owed: bool) -> Iterator[tuple[Worker, Ground]]:
        """A team's workers that could be preempted for the request."""
        if team != self._tenant.team and not (is_owed or self._reservations.had_any_for(self._sched_class)):
            return
        for worker in self._registry.preemptible[team]:
            first, tenant = worker.members[0], worker.sched_class.tenant
            if first in self._costs or not self._competes(worker.sched_class):
                continue
            if self._reservations.was_passed_by(self._sched_class, worker) and (
                team != self._tenant.team or tenant.priority <= self._tenant.priority
            ):
                yield first, Ground.FILLS_GAP
            elif team == self._tenant.team and tenant.priority < self._tenant.priority:
                yield first, Ground.LOWER_PRIORITY
            elif is_owed and (node := self._registry.node_of(worker)):
                reclaimable = self._reclaimable(worker, node)
                if reclaimable >= worker.share * len(worker.devices) * len(worker.members):
                    yield first, Ground.BORROWS
                elif reclaimable > 0:
                    yield first, Ground.BORROWS_IN_PART
