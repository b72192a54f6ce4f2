"""Keeping what becomes free for a large request, which smaller ones would starve, and letting those fill the gaps."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from rayflow.core.cluster import matching
from rayflow.core.cluster.capacity import units_of
from rayflow.core.cluster.lending import counted_as_free
from rayflow.core.cluster.node_selection import NodeFilter
from rayflow.core.cluster.registry import WorkerRegistry
from rayflow.core.cluster.team_usage import GpuType, TeamName
from rayflow.core.cluster.workers import NodeState, Reservation, Worker
from rayflow.model.protocol.cluster import SchedulingClass

# What work that is to end in time is allowed for starting its worker and loading its code.
START_SECONDS = 5


class QuotaReservation(NamedTuple):
    """Keeps what a team gives up of its own quota, on some types of GPU, from the team's smaller requests."""

    holder: SchedulingClass
    units: int
    kinds: frozenset[GpuType]
    # Those on which only work that has begun since it came is still in its way. Only there does it hold against its own
    # priority, or one task that runs for weeks would keep the whole team waiting with it.
    near: frozenset[GpuType]
    exempt: frozenset[SchedulingClass]


class Reservations:
    """Each plan makes them anew, and they stand until the next."""

    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self.nodes: list[NodeState] = []
        self._quotas: dict[TeamName, QuotaReservation] = {}
        # The nodes, and the teams, that the plan before held for each scheduling class.
        self._before: dict[SchedulingClass, set[NodeState | TeamName]] = {}
        # The requests for GPUs that it held nodes for and that are still unmet, each with those that it let pass.
        self.holders: dict[SchedulingClass, frozenset[SchedulingClass]] = {}
        # Those that have been offered a worker since, and so are not starving.
        self.had_a_worker: set[SchedulingClass] = set()
        self._free_by: dict[SchedulingClass, float] = {}
        # Since when each request for GPUs has gone without a new worker, as of this plan and of the one before.
        self._waiting_since: dict[SchedulingClass, float] = {}
        self._waited_before: dict[SchedulingClass, float] = {}

    def __bool__(self) -> bool:
        return bool(self.nodes or self._quotas)

    def renew(self) -> None:
        self._before = {held.holder: {team} for team, held in self._quotas.items()}
        self.holders = {}
        for node in self.nodes:
            assert node.reservation is not None
            self._before.setdefault(holder := node.reservation.holder, set()).add(node)
            if holder.request.uses_gpus and holder not in self.had_a_worker:
                self.holders[holder] = node.reservation.exempt
            node.reservation = None
        self.nodes, self._quotas, self._free_by, self.had_a_worker = [], {}, {}, set()
        self._waited_before, self._waiting_since = self._waiting_since, {}

    def reserve_nodes(
        self, sched_class: SchedulingClass, usable: NodeFilter, exempt: set[SchedulingClass], *, is_owed: bool
    ) -> None:
        """Keep less urgent work off the nodes where the request will fit soonest."""
        request = sched_class.request
        if not is_owed and any(_is_held_for_its_like(node, sched_class) for node in self.nodes):
            return
        # What a team is owed it need not wait for, unless that cannot be preempted.
        in_the_way = attrgetter("firm_workers", "settled_workers") if is_owed else attrgetter("settled_workers")
        ranked = sorted(self._registry.nodes_for(sched_class), key=in_the_way)
        free = (node for node in ranked if not node.reservation or (is_owed and not node.reservation.is_owed))
        for node, count in self._ranks_when_empty(sched_class, filter(usable, free)):
            # A gang also keeps what is free now on one node, while it waits for another.
            if count and (
                resources := frozenset(units_of(request)) if request.num_workers else node.free.lacks(request)
            ):
                if not node.reservation:
                    self.nodes.append(node)
                node.reservation = Reservation(sched_class, count, resources, frozenset(exempt), is_owed)

    def _ranks_when_empty(
        self, sched_class: SchedulingClass, nodes: Iterator[NodeState]
    ) -> Iterable[tuple[NodeState, int]]:
        """How many ranks would go on each of the first of the nodes. It takes no more of them than could matter."""
        request = sched_class.request
        if not request.num_workers:
            return [(node, 1) for node in islice(nodes, 1)]
        room = self._registry.selector.room_when_empty(sched_class)
        # No node is better for it than one that holds this many.
        most = max(room.values(), default=0) if "PACK" in request.placement_strategy else 1
        taken, best = [], 0
        for node in nodes:
            taken.append(node)
            best += most if room[node] >= most else 0
            if best >= request.processes:
                break
        return zip(taken, matching.ranks_per_node(request, [room[node] for node in taken]) or (), strict=False)

    def reserve_quota(self, sched_class: SchedulingClass, exempt: set[SchedulingClass], now: float) -> None:
        """Reserve it if the team's own work is all that keeps the request from its share, or from its limits."""
        quotas, tenant = self._registry.quotas, sched_class.tenant
        if not (asks := self._registry.asks_of(sched_class)):
            return
        since = self._waiting_since[sched_class] = self._waited_before.get(sched_class, now)
        if tenant.team in self._quotas:
            return
        held = quotas.usage.held[tenant.team]
        possible = [ask for ask in asks.values() if not quotas.limit_alone(tenant, ask)]
        blocked = {ask: its for ask in possible if (its := quotas.in_the_way(tenant, ask, held.in_all, held.firm))}
        if blocked:
            older, units = quotas.usage.held_since(tenant.team, since), max(ask.units for ask in blocked)
            near = frozenset(chain(*(blocked[ask] for ask in blocked if not quotas.in_the_way(tenant, ask, *older))))
            kinds = frozenset(chain(*blocked.values()))
            self._quotas[tenant.team] = QuotaReservation(sched_class, units, kinds, near, frozenset(exempt))

    def on_served(self, sched_class: SchedulingClass) -> None:
        self._waited_before.pop(sched_class, None)
        self.holders.pop(sched_class, None)

    def holds_a_node(self, sched_class: SchedulingClass) -> bool:
        return any(node.reservation and node.reservation.holder == sched_class for node in self.nodes)

    def holder_against(self, sched_class: SchedulingClass, node: NodeState) -> SchedulingClass | None:
        """The more urgent scheduling class to which it has to leave what it needs on a node."""
        return self._of_quota(sched_class, node) or self._of_node(sched_class, node)

    def is_only_for_another_borrower(self, sched_class: SchedulingClass, node: NodeState) -> bool:
        """Whether all that is held against it there is held for another team, beyond that team's share."""
        held = node.reservation
        is_borrowers = held is not None and not held.is_owed and held.holder.tenant.team != sched_class.tenant.team
        return is_borrowers and not self._of_quota(sched_class, node)

    def may_fill(self, sched_class: SchedulingClass, node: NodeState, now: float) -> bool:
        """Whether it may start on a node that is reserved against it, since it will be gone when that matters."""
        tenant = sched_class.tenant
        if self._of_quota(sched_class, node) and not tenant.is_preemptible:
            return False
        if (holder := self._of_node(sched_class, node)) is None:
            return True
        # Work within a team's share is never preempted for another team.
        if tenant.is_preemptible and (holder.tenant.team == tenant.team or not self._is_owed(sched_class, node)):
            return True
        limit = tenant.execution_timeout
        return limit is not None and now + START_SECONDS + limit <= self._surely_free_by(holder) < math.inf

    def had_any_for(self, sched_class: SchedulingClass) -> bool:
        return sched_class in self._before

    def was_passed_by(self, sched_class: SchedulingClass, worker: Worker) -> bool:
        """Whether a worker fills a gap in what the last plan held for the scheduling class."""
        if not (worker.fills_gap and worker.sched_class.request != sched_class.request):
            return False
        team = worker.sched_class.tenant.team
        places = (team, *(node for _, node in self._registry.ranks_of(worker)))
        return not self._before.get(sched_class, set()).isdisjoint(places)

    def _of_node(self, sched_class: SchedulingClass, node: NodeState) -> SchedulingClass | None:
        if not (node.reservation and node.reserved_against(sched_class)):
            return None
        holder, tenant = node.reservation.holder, sched_class.tenant
        if node.reservation.is_owed or not self._is_owed(sched_class, node):
            return holder
        if holder.tenant.team != tenant.team:
            return None
        # Other owners may keep the node for ever, and the team's share would lie idle as long.
        is_passed = holder.tenant.priority <= tenant.priority and self._has_other_owners(node, tenant.team)
        return None if is_passed else holder

    def _has_other_owners(self, node: NodeState, team: TeamName) -> bool:
        others = {worker.sched_class.tenant.team for worker in node.workers if worker.gpus} - {team}
        return not all(self._registry.quotas.reclaimable(one, node.gpu_type, team) for one in others)

    def _of_quota(self, sched_class: SchedulingClass, node: NodeState) -> SchedulingClass | None:
        held = self._quotas.get(sched_class.tenant.team)
        if held is None or node.gpu_type not in held.kinds or sched_class in held.exempt:
            return None
        if node.gpu_type not in held.near and held.holder.tenant.priority <= sched_class.tenant.priority:
            return None
        own, holders = (self._registry.asks_of(one).get(node.gpu_type) for one in (sched_class, held.holder))
        return held.holder if own and own.units < (holders.units if holders else held.units) else None

    def _is_owed(self, sched_class: SchedulingClass, node: NodeState) -> bool:
        ask = self._registry.asks_of(sched_class).get(node.gpu_type)
        return ask is not None and self._registry.quotas.is_owed(sched_class.tenant.team, ask)

    def _surely_free_by(self, holder: SchedulingClass) -> float:
        """When time limits will have made room on all its nodes. Infinite if work with none is in the way."""
        if holder not in self._free_by:
            held = ((node, node.reservation) for node in self.nodes)
            self._free_by[holder] = max(_free_by(node, one) for node, one in held if one and one.holder == holder)
        return self._free_by[holder]


def _is_held_for_its_like(node: NodeState, sched_class: SchedulingClass) -> bool:
    """Requests for as many GPUs wait in line for one node. With one each, they could keep a cluster idle."""
    assert node.reservation is not None
    ours, theirs = sched_class.request, node.reservation.holder.request
    is_as_large = ours.uses_gpus and (ours.num_gpus, ours.gpu_memory) == (theirs.num_gpus, theirs.gpu_memory)
    is_alike = is_as_large and not (ours.num_workers or theirs.num_workers)
    return (
        is_alike and node.reservation.holder.executor == sched_class.executor and matching.suits(node.info, sched_class)
    )


def _free_by(node: NodeState, reservation: Reservation) -> float:
    ends = {worker: worker.ends_by for worker in node.workers if worker.ends_by is not None}
    # These go as soon as the holder can start.
    ends |= {worker: 0 for worker in node.workers if worker.fills_gap and worker.sched_class.tenant.is_preemptible}
    for moment in sorted({0, *ends.values()}):
        with counted_as_free({worker: node for worker, end in ends.items() if end <= moment}):
            if not node.free.lacks(reservation.holder.request, reservation.ranks):
                return moment
    return math.inf
