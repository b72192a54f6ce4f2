"""On which node, and on which of its GPUs, the next worker of a scheduling class goes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from rayflow.core.cluster import matching
from rayflow.core.cluster.capacity import UNIT
from rayflow.core.cluster.packing import ranking
from rayflow.core.cluster.packing.node_index import NodeIndex
from rayflow.core.cluster.packing.node_matcher import NodeMatcher
from rayflow.core.cluster.packing.ranking import Candidate, Suited
from rayflow.core.cluster.workers import NodeKey, NodeState
from rayflow.model.cards import LARGEST_MEMORY
from rayflow.model.protocol.cluster import SchedulingClass

LARGEST_POOL = 32

NodeFilter = Callable[[NodeState], bool]


class Slot(NamedTuple):
    """Where one worker goes."""

    node: NodeState
    # With none, the node's capacity chooses them.
    devices: tuple[int, ...] = ()


class NodeSelector:
    """Finds room among the nodes as they are. It changes nothing there."""

    def __init__(self, nodes: Mapping[NodeKey, NodeState]) -> None:
        self._nodes = nodes
        # Both by executor.
        self._indexes: dict[str, NodeIndex] = defaultdict(NodeIndex)
        self._matchers: dict[str, NodeMatcher] = {}

    def on_nodes_listed(self) -> None:
        """Hear that the nodes, or what they say of themselves, may have changed."""
        listed: dict[str, list[NodeState]] = defaultdict(list, {executor: [] for executor in self._indexes})
        for key, node in self._nodes.items():
            listed[key.executor].append(node)
        for executor, nodes in listed.items():
            if self._indexes[executor].set_nodes(nodes):
                self._matchers[executor] = NodeMatcher(executor, self._indexes[executor])

    def on_worker_added(self, sched_class: SchedulingClass) -> None:
        """Hear of a worker that was started or adopted."""
        if sched_class.request.uses_gpus:
            suited = {one.node_type for tier in self._tiers(sched_class) for one in tier}
            self._indexes[sched_class.executor].note_request(sched_class.request, suited)

    def nodes_for(self, sched_class: SchedulingClass) -> list[NodeState]:
        """The nodes that could hold it if they were empty."""
        return self._matcher(sched_class.executor).nodes_for(sched_class.request, sched_class.queue)

    def room_when_empty(self, sched_class: SchedulingClass) -> Mapping[NodeState, int]:
        """How many of a gang's ranks each of `nodes_for` would hold."""
        return self._matcher(sched_class.executor).room_when_empty(sched_class.request, sched_class.queue)

    def most_gpus_for(self, sched_class: SchedulingClass) -> float:
        """How many GPUs each of its processes takes on the smallest card that suits it.

        While none does, it is the least that they could take, so that no limit hides the demand for a node.
        """
        cards = (one.node_type.card_memory for tier in self._tiers(sched_class) for one in tier)
        return sched_class.request.gpus_on(min(filter(None, cards), default=LARGEST_MEMORY))

    def why_impossible(self, sched_class: SchedulingClass) -> str | None:
        return self._matcher(sched_class.executor).why_impossible(sched_class.request, sched_class.queue)

    def places(self, sched_class: SchedulingClass, is_usable: NodeFilter) -> Iterator[list[Slot]]:
        """Yield the slot of each rank of one more worker or gang, for as long as the caller fills them."""
        request = sched_class.request
        if request.shares_cores and not request.num_workers:
            # It takes too little for packing to matter.
            for node, _ in _available(map(Candidate, self.nodes_for(sched_class)), sched_class, is_usable):
                while room_on(node, sched_class):
                    yield [Slot(node)]
            return
        place = self._place_gang if request.num_workers else self._place_worker
        while slots := place(sched_class, self._tiers(sched_class), is_usable):
            yield slots

    def _place_worker(
        self, sched_class: SchedulingClass, tiers: list[list[Suited]], is_usable: NodeFilter
    ) -> list[Slot]:
        self._indexes[sched_class.executor].catch_up()
        ranked = chain.from_iterable(ranking.by_loss(sched_class.request, tier) for tier in tiers)
        for node, gap in _available(ranked, sched_class, is_usable):
            return [Slot(node, (node.free.device_with(gap),) if gap else ())]
        return []

    def _place_gang(self, sched_class: SchedulingClass, tiers: list[list[Suited]], is_usable: NodeFilter) -> list[Slot]:
        self._indexes[sched_class.executor].catch_up()
        # Ranks wait for the slowest, so a gang mixes the types that it names only if none of them holds it alone.
        mixed = [tiers] if len(tiers) > 1 else []
        alone = [[tier] for tier in tiers] if sched_class.request.accelerator_types or not mixed else []
        for allowed in alone + mixed:
            if slots := _on_one_node(sched_class, allowed, is_usable) or _across_nodes(sched_class, allowed, is_usable):
                return slots
        return []

    def _tiers(self, sched_class: SchedulingClass) -> list[list[Suited]]:
        return self._matcher(sched_class.executor).tiers(sched_class.request, sched_class.queue)

    def _matcher(self, executor: str) -> NodeMatcher:
        if executor not in self._matchers:
            self._matchers[executor] = NodeMatcher(executor, self._indexes[executor])
        return self._matchers[executor]


def _on_one_node(sched_class: SchedulingClass, tiers: list[list[Suited]], is_usable: NodeFilter) -> list[Slot]:
    """Put a gang on the fullest node that holds all of it."""
    request, size = sched_class.request, sched_class.request.processes
    if "PACK" in request.placement_strategy:
        ranked = chain.from_iterable(ranking.by_room(request, tier, size, most_first=False) for tier in tiers)
        for node, _ in _available(ranked, sched_class, is_usable, size):
            return [Slot(node)] * size
    return []


def _across_nodes(sched_class: SchedulingClass, tiers: list[list[Suited]], is_usable: NodeFilter) -> list[Slot]:
    """Pack a gang onto the emptiest nodes, so that they are few, or spread it over the fullest."""
    request = sched_class.request
    if not request.may_span_nodes:
        return []
    packs = request.placement_strategy == "PACK"
    ranked = chain.from_iterable(ranking.by_room(request, tier, 1, most_first=packs) for tier in tiers)
    room: dict[NodeState, int] = {}
    ranks = 0
    for node, _ in _available(ranked, sched_class, is_usable):
        if node not in room:
            room[node] = room_on(node, sched_class)
            ranks += room[node] if packs else 1
        if ranks >= request.processes:
            break
    counts = matching.ranks_per_node(request, list(room.values())) or ()
    return [Slot(node) for node, count in zip(room, counts, strict=False) for _ in range(count)]


def _available(
    candidates: Iterable[Candidate], sched_class: SchedulingClass, is_usable: NodeFilter, ranks: int = 1
) -> Iterator[Candidate]:
    """The candidates that have room and may be used. Those where a start may fail or wait come last."""
    behind_others, suspect = [], []
    for candidate in candidates:
        node = candidate.node
        if room_on(node, sched_class) < ranks or not is_usable(node):
            continue
        taken = node.taken_by_others(sched_class)
        if 0 < candidate.gap < UNIT:
            # Rayflow already holds that device, all of which Ray counts as taken.
            taken.discard("GPU")
        if node.is_suspect:
            suspect.append(candidate)
        elif taken:
            behind_others.append(candidate)
        else:
            yield candidate
    yield from behind_others
    yield from suspect


def room_on(node: NodeState, sched_class: SchedulingClass) -> int:
    """How many more of its workers may start on the node."""
    request = sched_class.request
    room = node.free.fits(request, request.processes)
    if not request.shares_cores or request.replicas or not room:
        return room
    # Nothing that it asks for bounds the number of its processes, so they grow only while they wait.
    pool = [worker for worker in node.workers if worker.sched_class == sched_class]
    blocked = [] if node.is_short_of_memory else [worker for worker in pool if worker.is_blocked]
    cores = max(int(node.info.cpus), request.processes)
    largest = max(LARGEST_POOL, cores) + sum(worker.pokes for worker in blocked)
    size = min(len(blocked) + max(cores, len(blocked)), largest)
    # More starts at once than there are cores would be no sooner, and would slow all that runs there.
    return max(min(room, size - len(pool), cores - sum(worker.ready is None for worker in pool)), 0)
