"""Puts the nodes that have room for a request in the order of how little it adds to their fragmentation."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from rayflow.core.cluster.capacity import UNIT, Need, need_of
from rayflow.core.cluster.packing.node_index import Group, NodeType
from rayflow.core.cluster.packing.workload import SHARE_STEP
from rayflow.core.cluster.workers import NodeState
from rayflow.model.resources import ResourceRequest

# How many groups are scored at a time, and how many of them may have the same type and size of gap.
MOST_SCORED = 96
MOST_ALIKE = 32
# Between nodes that are otherwise nearly equal the fuller one wins, so that others stay empty and can be given back.
EMPTINESS = 0.001


class Suited(NamedTuple):
    """The nodes of one type that meet a request's constraints."""

    node_type: NodeType
    nodes: frozenset[NodeState]

    def fitting(self, groups: Iterable[Group], need: Need, ranks: int = 1) -> list[Group]:
        """Those of the groups that have the CPUs, the memory and the whole devices for this many processes."""
        cpus, memory, whole = need.cpus * ranks, need.memory * ranks, need.share // UNIT * need.devices * ranks
        found = [group for group in groups if group.cpus >= cpus and group.memory >= memory and group.whole >= whole]
        if len(self.nodes) == len(self.node_type.nodes):
            return found
        return [group for group in found if not self.nodes.isdisjoint(group.nodes)]

    def nodes_of(self, group: Group) -> Iterator[NodeState]:
        return filter(self.nodes.__contains__, sorted(group.nodes, key=group.nodes.__getitem__))


class Candidate(NamedTuple):
    node: NodeState
    # What is free on the device to share, if it matters which.
    gap: int = 0


class _Option(NamedTuple):
    """Taking the request's share from gaps of one size, or from no device, on one type of node."""

    # What that adds to the loss on the device, which is known before any node is looked at.
    cost: float
    gap: int
    groups: Iterable[Group]
    suited: Suited
    need: Need


# The cost, the place of the group's first node, and what was scored.
_Scored = tuple[float, int, _Option, Group]


def by_loss(request: ResourceRequest, among: Sequence[Suited]) -> Iterator[Candidate]:
    """Yield every node that may have room for one process, the best first.

    Only an even sample of the best options is scored at a time, which bounds the cost of a decision.
    """
    options = sorted((option for suited in among for option in _options(request, suited)), key=itemgetter(0))
    scored: list[_Scored] = []
    passed_over: list[tuple[_Option, list[Group]]] = []
    for option in options:
        if not (groups := option.suited.fitting(option.groups, option.need)):
            continue
        stride = math.ceil(len(groups) / MOST_ALIKE)
        scored += _score(option, groups[::-stride])
        del groups[::-stride]
        if groups:
            passed_over.append((option, groups))
        if len(scored) >= MOST_SCORED:
            yield from _in_order(scored)
            scored = []
    yield from _in_order(scored)
    for option, groups in passed_over:
        yield from _in_order(_score(option, groups))


def by_room(request: ResourceRequest, among: Sequence[Suited], ranks: int, *, most_first: bool) -> Iterator[Candidate]:
    """Yield every node that may have room for this many ranks, in the order of what is free there."""
    found = []
    for suited in among:
        need = need_of(request, suited.node_type.card_memory)
        gpus = need.devices * need.share * ranks
        groups = suited.fitting(suited.node_type.groups.values(), need, ranks)
        found += [(group.gpus if gpus else 0, group.cpus, suited, group) for group in groups if group.gpus >= gpus]
    for _, _, suited, group in sorted(found, key=itemgetter(0, 1), reverse=most_first):
        yield from map(Candidate, suited.nodes_of(group))


def _options(request: ResourceRequest, suited: Suited) -> Iterator[_Option]:
    node_type, fragmentation = suited.node_type, suited.node_type.fragmentation
    need = need_of(request, node_type.card_memory)
    if not need.devices:
        yield _Option(0, 0, node_type.groups.values(), suited, need)
        return
    price, smallest = fragmentation.price * need.devices * need.share, need.share // SHARE_STEP
    for step in [step for step in node_type.by_gap if step >= smallest]:
        groups: Collection[Group] = node_type.by_gap[step]
        if step == smallest and need.share % SHARE_STEP:
            groups = [group for group in groups if group.gaps[step] >= need.share]
        if groups:
            gap = next(iter(groups)).gaps[step]
            added = fragmentation.on_device(gap - need.share) - fragmentation.on_device(gap)
            yield _Option(price + added + EMPTINESS * gap, gap, groups, suited, need)


def _score(option: _Option, groups: list[Group]) -> list[_Scored]:
    cost, gap, _, suited, need = option
    fragmentation = suited.node_type.fragmentation
    used = need.devices * (fragmentation.usable(gap) - fragmentation.usable(gap - need.share))
    opened = need.devices if gap == UNIT else 0
    scored = []
    for group in groups:
        if group.scored_by is not fragmentation:
            group.score(fragmentation)
        loss = fragmentation.stranded(group.usable - used, group.cpus - need.cpus, group.memory - need.memory)
        loss += fragmentation.among_devices(group.whole - opened)
        total = cost + loss - group.loss + EMPTINESS * group.gpus
        scored.append((total, next(iter(group.nodes.values())), option, group))
    return scored


def _in_order(scored: list[_Scored]) -> Iterator[Candidate]:
    for _, _, option, group in sorted(scored, key=itemgetter(0, 1)):
        gap = group.gaps[option.gap // SHARE_STEP] if 0 < option.need.share < UNIT else 0
        for node in option.suited.nodes_of(group):
            yield Candidate(node, gap)
