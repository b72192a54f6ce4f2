"""Which of an executor's nodes suit a request, remembered until the nodes change."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice

from cachetools import LRUCache

from rayflow.core.cluster import matching
from rayflow.core.cluster.packing.node_index import NodeIndex
from rayflow.core.cluster.packing.ranking import Suited
from rayflow.core.cluster.workers import NodeState
from rayflow.model.protocol.cluster import SchedulingClass
from rayflow.model.resources import ResourceRequest

MOST_REQUESTS = 1024
MOST_GANGS = 128
MOST_CONDITIONS = 64


class NodeMatcher:
    """Requests differ mostly in size and share their constraints, so each of those is put to the nodes only once."""

    def __init__(self, executor: str, index: NodeIndex) -> None:
        self._executor, self._index = executor, index
        # Nodes without GPUs first, which keeps the others' CPUs and memory for GPU work.
        self._in_order = sorted(index.nodes, key=lambda node: node.info.gpus)
        self._largest_first = {
            node_type: sorted(node_type.nodes, key=lambda node: (node.info.gpus, node.info.cpus), reverse=True)
            for node_type in index.types.values()
        }
        self._meeting: LRUCache[str, frozenset[NodeState]] = LRUCache(MOST_CONDITIONS)
        self._suited: LRUCache[tuple[str, ...], list[Suited]] = LRUCache(MOST_CONDITIONS)
        self.tiers = lru_cache(MOST_REQUESTS)(self._tiers)
        self.nodes_for = lru_cache(MOST_REQUESTS)(self._nodes_for)
        self.room_when_empty = lru_cache(MOST_GANGS)(self._room_when_empty)
        self.why_impossible = lru_cache(MOST_REQUESTS)(self._why_impossible)

    def _tiers(self, request: ResourceRequest, queue: str) -> list[list[Suited]]:
        """The nodes that meet its constraints, in tiers of which each is preferred to the next."""
        conditions = [
            *matching.constraints(request, queue),
            *(matching.with_any(name) for name, _ in request.resources),
        ]
        if len(request.accelerator_types) > 1:
            tiers = [self._types([*conditions, matching.with_accelerator([one])]) for one in request.accelerator_types]
        elif request.uses_gpus:
            tiers = [self._types(conditions)]
        else:
            types = self._types(conditions)
            tiers = [[one for one in types if one.node_type.has_gpus == has_gpus] for has_gpus in (False, True)]
        return [[one for one in tier if one.node_type.can_run(request)] for tier in tiers]

    def _nodes_for(self, request: ResourceRequest, queue: str) -> list[NodeState]:
        """The nodes that could hold it if they were empty."""
        found: list[NodeState] = []
        for tier in self.tiers(request, queue):
            suited = set[NodeState]().union(*(one.nodes for one in tier)).difference(found)
            found += [node for node in self._in_order if node in suited]
        return list(_large_enough(found, request))

    def _room_when_empty(self, request: ResourceRequest, queue: str) -> dict[NodeState, int]:
        nodes = self.nodes_for(request, queue)
        return dict(zip(nodes, matching.rooms_when_empty(request, [node.info for node in nodes]), strict=True))

    def _why_impossible(self, request: ResourceRequest, queue: str) -> str | None:
        sched_class = SchedulingClass(self._executor, request, queue)
        suited = dict.fromkeys(one for tier in self.tiers(request, queue) for one in tier)
        few: set[NodeState] = set()
        # A large node of each type for each rank nearly always settles it.
        for one in suited:
            largest = filter(one.nodes.__contains__, self._largest_first[one.node_type])
            few.update(islice(_large_enough(largest, request), request.processes))
            if few and not request.num_workers:
                break
        if matching.why_impossible(sched_class, [node.info for node in few]) is None:
            return None
        return matching.why_impossible(sched_class, [node.info for node in self._index.nodes])

    def _types(self, conditions: list[matching.Condition]) -> list[Suited]:
        key = tuple(description for description, _ in conditions)
        if key not in self._suited:
            nodes = frozenset.intersection(*map(self._nodes_meeting, conditions))
            types = (Suited(node_type, nodes & node_type.nodes) for node_type in self._index.types.values())
            self._suited[key] = [one for one in types if one.nodes]
        return self._suited[key]

    def _nodes_meeting(self, condition: matching.Condition) -> frozenset[NodeState]:
        description, holds = condition
        if description not in self._meeting:
            self._meeting[description] = frozenset([node for node in self._in_order if holds(node.info)])
        return self._meeting[description]


def _large_enough(nodes: Iterable[NodeState], request: ResourceRequest) -> Iterator[NodeState]:
    amounts = request.amounts.items()
    for node in nodes:
        for name, amount in amounts:
            if node.info.resources.get(name, 0) < amount:
                break
        else:
            yield node
