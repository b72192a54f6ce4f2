"""The nodes by their type of GPU and by what is free on them, so that a decision looks at few."""

import math
from collections.abc import Container, Iterable
from functools import partial
from typing import NamedTuple

from rayflow.core.cluster.capacity import UNIT, Free, need_of
from rayflow.core.cluster.matching import has_card_for
from rayflow.core.cluster.packing.fragmentation import Fragmentation
from rayflow.core.cluster.packing.workload import SHARE_STEP, Workload
from rayflow.core.cluster.workers import NodeState
from rayflow.model.protocol.cluster import NodeInfo
from rayflow.model.resources import ResourceRequest


class Group:
    """The nodes of one type on which the same is free. One score serves them all."""

    __slots__ = ("cpus", "free", "gaps", "gpus", "loss", "memory", "nodes", "scored_by", "usable", "whole")

    def __init__(self, free: Free) -> None:
        self.free = free
        self.cpus, self.memory, self.gpus = free.cpus, free.memory, sum(free.devices)
        self.whole = free.devices.count(UNIT)
        # For each step of size, the most that is free on a device of that step.
        self.gaps = {gap // SHARE_STEP: gap for gap in free.devices}
        # With each node's place in its executor's list.
        self.nodes: dict[NodeState, int] = {}
        self.scored_by: Fragmentation | None = None
        self.usable = self.loss = 0.0

    def score(self, fragmentation: Fragmentation) -> None:
        self.scored_by = fragmentation
        self.usable = self.whole * UNIT + sum([fragmentation.usable(gap) for gap in self.free.devices if gap < UNIT])
        self.loss = fragmentation.stranded(self.usable, self.cpus, self.memory) + fragmentation.among_devices(
            self.whole
        )


class Card(NamedTuple):
    accelerator_type: str | None
    memory: int | None


class NodeType:
    """The nodes that have the same card, or none, with the requests that they suit."""

    def __init__(self, card: Card | None) -> None:
        self.has_gpus = card is not None
        self.card_memory = card.memory if card else None
        self.most_gpus = 0
        self.nodes: set[NodeState] = set()
        self.groups: dict[Free, Group] = {}
        # For each step of size, the groups that have a device with that much free. Used as ordered sets.
        self.by_gap: dict[int, dict[Group, None]] = {}
        self.workload = Workload()
        self.fragmentation = Fragmentation(self.workload)

    def can_run(self, request: ResourceRequest) -> bool:
        return not request.uses_gpus or (self.has_gpus and has_card_for(request, self.card_memory))

    def learn(self) -> None:
        """Score by the workload as it is now."""
        self.workload.fade()
        self.fragmentation = Fragmentation(self.workload)

    def join(self, node: NodeState, place: int) -> Group:
        free = node.free.state()
        if (group := self.groups.get(free)) is None:
            group = self.groups[free] = Group(free)
            for step in group.gaps:
                self.by_gap.setdefault(step, {})[group] = None
        group.nodes[node] = place
        return group

    def leave(self, node: NodeState, group: Group) -> None:
        del group.nodes[node]
        if not group.nodes:
            del self.groups[group.free]
            for step in group.gaps:
                del self.by_gap[step][group]
                if not self.by_gap[step]:
                    del self.by_gap[step]


class _Entry(NamedTuple):
    info: NodeInfo
    node_type: NodeType
    place: int


class NodeIndex:
    """One executor's nodes. It hears from each node's capacity, and catches up when it is next asked."""

    def __init__(self) -> None:
        # A type outlasts its nodes, so that those of a cluster that grows again start with what was learnt.
        self.types: dict[Card | None, NodeType] = {}
        self._entries: dict[NodeState, _Entry] = {}
        self._groups: dict[NodeState, Group] = {}
        self._changed: dict[NodeState, None] = {}
        self._places = 0

    @property
    def nodes(self) -> Iterable[NodeState]:
        return self._entries

    def set_nodes(self, nodes: list[NodeState]) -> bool:
        """Return whether any came or went, or now suits other requests."""
        kept = {node for node in nodes if (entry := self._entries.get(node)) and _is_unchanged(entry, node)}
        if len(kept) == len(nodes) == len(self._entries):
            return False
        for node in [node for node in self._entries if node not in kept]:
            self._remove(node)
        for node in nodes:
            if node not in kept:
                self._add(node)
        return True

    def catch_up(self) -> None:
        for node in self._changed:
            if entry := self._entries.get(node):
                entry.node_type.leave(node, self._groups[node])
                self._groups[node] = entry.node_type.join(node, entry.place)
        self._changed.clear()

    def note_request(self, request: ResourceRequest, suited: Container[NodeType]) -> None:
        """Count one process of a request for GPUs towards each type's workload."""
        together = request.processes if "PACK" in request.placement_strategy else 1
        types = [node_type for node_type in self.types.values() if node_type.has_gpus]
        for node_type in types:
            need = need_of(request, node_type.card_memory)
            if node_type in suited and need.devices <= node_type.most_gpus:
                width = math.ceil(need.devices * need.share * together / UNIT)
                node_type.workload.add(need, min(width, node_type.most_gpus))
            else:
                node_type.workload.add_elsewhere(need)
        # One at a time, so that no decision pays for them all.
        if due := [node_type for node_type in types if node_type.workload.has_news]:
            max(due, key=lambda node_type: node_type.workload.news).learn()

    def _add(self, node: NodeState) -> None:
        card = Card(node.info.accelerator_type, node.free.card_memory) if node.info.gpus else None
        if (node_type := self.types.get(card)) is None:
            node_type = self.types[card] = NodeType(card)
        node_type.nodes.add(node)
        node_type.most_gpus = max(node_type.most_gpus, node.info.gpus)
        self._places += 1
        self._entries[node] = _Entry(node.info, node_type, self._places)
        self._groups[node] = node_type.join(node, self._places)
        node.free.on_change = partial(self._changed.__setitem__, node, None)

    def _remove(self, node: NodeState) -> None:
        node_type = self._entries.pop(node).node_type
        node_type.nodes.remove(node)
        node_type.leave(node, self._groups.pop(node))
        self._changed.pop(node, None)


def _is_unchanged(entry: _Entry, node: NodeState) -> bool:
    before, now = entry.info, node.info
    if entry.node_type.has_gpus and entry.node_type.card_memory != node.free.card_memory:
        return False
    return before is now or (
        before.resources == now.resources
        and before.labels == now.labels
        and before.gpu_memory == now.gpu_memory
        and before.runs_containers == now.runs_containers
        and before.serves_every_queue == now.serves_every_queue
    )
