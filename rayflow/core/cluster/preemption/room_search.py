"""Making room for a request: the cheapest workers whose going would let it start."""

import heapq
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from rayflow.core.cluster import matching
from rayflow.core.cluster.capacity import units_of
from rayflow.core.cluster.node_selection import Slot, room_on
from rayflow.core.cluster.preemption.victims import Cost, Ground, Reach, Scene, Victims
from rayflow.core.cluster.workers import NodeState, Worker
from rayflow.model.protocol.cluster import SchedulingClass

OF_OTHER_TEAMS = (Ground.BORROWS, Ground.BORROWS_IN_PART)


class Room(NamedTuple):
    """The slots that a worker or gang gets once the victims have gone."""

    victims: dict[Worker, Ground]
    place: list[Slot]


class RoomSearch:
    """Finds room for one worker or gang of a scheduling class after another, within one plan. It changes nothing.

    It tries workers out by counting them as gone, node by node and the cheapest first.
    """

    def __init__(
        self, scene: Scene, sched_class: SchedulingClass, reach: Reach, without: Collection[Worker] = ()
    ) -> None:
        self._registry, self._quotas, self._reservations = scene.registry, scene.registry.quotas, scene.reservations
        self._sched_class, self._request, self._tenant = sched_class, sched_class.request, sched_class.tenant
        self._asks, self._reach = scene.registry.asks_of(sched_class), reach
        self._victims = Victims(scene, sched_class, reach, without)
        self._kinds = {kind for kind, ask in self._asks.items() if self._victims.could_keep_to_limits(ask)}
        self._in_order = sorted(self._victims.costs, key=self._cost_for_each_gpu)
        self._candidates: dict[NodeState, list[Worker]] = defaultdict(list)
        for worker in self._in_order:
            for node in dict.fromkeys(node for _, node in self._registry.ranks_of(worker)):
                self._candidates[node].append(worker)
        self._gone: dict[Worker, Ground] = {}
        # The nodes that are worth a look, each with no more than what room costs there.
        suited = set(self._registry.nodes_for(sched_class)) if self._in_order else set()
        self._nodes = [
            (min(map(self._victims.costs.__getitem__, workers)), number, node)
            for number, (node, workers) in enumerate(self._candidates.items())
            if node in suited
        ]
        heapq.heapify(self._nodes)

    @property
    def size(self) -> int:
        """How many workers it has to choose from."""
        return len(self._in_order) if self._kinds or not self._asks else 0

    def find(self) -> Room | None:
        try:
            return self._find()
        finally:
            for worker in list(self._gone):
                self._bring_back(worker)

    def _find(self) -> Room | None:
        # There may be room as things are, if a limit of its team is what holds it back.
        place = next(self._registry.selector.places(self._sched_class, self._is_usable), None)
        suited = self._registry.nodes_for(self._sched_class) if self._is_gang else []
        with_room = dict.fromkeys(node for node in suited if room_on(node, self._sched_class) and self._is_usable(node))
        while not place:
            if (node := self._clear_cheapest_node()) is None:
                return None
            with_room[node] = None
            place = self._place_on(list(with_room))
        nodes = list(dict.fromkeys(slot.node for slot in place))
        if not self._clear_quota(nodes):
            return None
        for worker, ground in reversed(list(self._gone.items())):
            if ground is Ground.PREEMPTED_ALREADY:
                continue
            self._bring_back(worker)
            if not (self._place_on(nodes) and self._keeps_to_quota(nodes)):
                self._take_away(worker, ground)
        place = self._with_devices(self._place_on(nodes))
        freed = sum(member.gpus for worker in self._gone for member, _ in self._registry.ranks_of(worker))
        if self._reach is Reach.IN_PLACE and freed < sum(node.free.gpus_for(self._request) for node, _ in place):
            return None
        return Room(dict(self._gone), place)

    @property
    def _is_gang(self) -> bool:
        return bool(self._request.num_workers)

    def _is_usable(self, node: NodeState) -> bool:
        if not node.is_open or (self._asks and node.gpu_type not in self._kinds):
            return False
        if self._reach is Reach.IN_PLACE and self._reservations.is_only_for_another_borrower(self._sched_class, node):
            return True
        return not self._reservations.holder_against(self._sched_class, node)

    def _clear_cheapest_node(self) -> NodeState | None:
        while self._nodes:
            _, number, node = heapq.heappop(self._nodes)
            if not self._is_usable(node) or (cleared := self._clear(node)) is None:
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
        request = self._request
        needed = room_on(node, self._sched_class) + 1 if request.may_span_nodes else request.processes
        if needed > (1 if request.placement_strategy == "STRICT_SPREAD" else request.processes):
            return None
        cleared = []
        for worker in self._candidates[node]:
            if not (lacking := node.free.lacks(request, needed)):
                break
            is_of_use = self._is_there(worker) and not lacking.isdisjoint(units_of(worker.sched_class.request))
            if is_of_use and (ground := self._victims.ground_now(worker, node)) is not None:
                self._take_away(worker, ground)
                cleared.append(worker)
        has_room = room_on(node, self._sched_class) >= needed
        for worker in reversed(cleared.copy()):
            ground = self._bring_back(worker)
            if has_room and room_on(node, self._sched_class) < needed:
                self._take_away(worker, ground)
            else:
                cleared.remove(worker)
        return cleared if has_room else None

    def _clear_quota(self, nodes: list[NodeState]) -> bool:
        """Take away the team's own workers, anywhere, until it keeps to its quota on these nodes."""
        for worker in self._in_order:
            if self._keeps_to_quota(nodes):
                return True
            ground = self._victims.costs[worker].ground
            if worker.gpus and self._victims.is_own(worker) and self._is_there(worker) and ground < Ground.CAN_MOVE:
                self._take_away(worker, ground)
        return self._keeps_to_quota(nodes)

    def _keeps_to_quota(self, nodes: list[NodeState]) -> bool:
        """Whether the team keeps to its limits there, and to its share if it takes from another."""
        held = self._quotas.usage.held[self._tenant.team]
        reclaims = any(ground in OF_OTHER_TEAMS for ground in self._gone.values())
        return not any(
            self._quotas.limit_on(self._tenant, ask, held.staying, held.firm)
            or (reclaims and not self._quotas.is_owed(self._tenant.team, ask))
            for node in nodes
            if (ask := self._asks.get(node.gpu_type))
        )

    def _place_on(self, nodes: list[NodeState]) -> list[Slot]:
        counts = matching.ranks_per_node(self._request, [room_on(node, self._sched_class) for node in nodes])
        return [Slot(node) for node, count in zip(nodes, counts or (), strict=False) for _ in range(count)]

    def _with_devices(self, place: list[Slot]) -> list[Slot]:
        slots = [Slot(node, node.free.take(self._request)) for node, _ in place]
        for node, devices in slots:
            node.free.give_back(self._request, devices)
        return slots

    def _is_there(self, worker: Worker) -> bool:
        return worker not in self._gone and bool(self._registry.ranks_of(worker))

    def _take_away(self, worker: Worker, ground: Ground) -> None:
        self._gone[worker] = ground
        for member, node in self._registry.ranks_of(worker):
            self._registry.count_as_gone(member, node)

    def _bring_back(self, worker: Worker) -> Ground:
        for member, node in self._registry.ranks_of(worker):
            self._registry.count_as_there(member, node)
        return self._gone.pop(worker)

    def _cost_of(self, workers: list[Worker]) -> Cost:
        costs = [
            Cost(Ground.PREEMPTED_ALREADY) if one.notice else self._victims.costs[one]._replace(ground=self._gone[one])
            for one in workers
        ]
        return max(costs, default=Cost(Ground.IDLE))._replace(seconds=sum(cost.seconds for cost in costs))

    def _cost_for_each_gpu(self, worker: Worker) -> Cost:
        """For each that is of use to the request."""
        useful = min(worker.gpus, max(self._request.num_gpus, 1) * self._request.processes) or 1
        return (cost := self._victims.costs[worker])._replace(seconds=cost.seconds / useful)
