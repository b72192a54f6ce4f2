"""The ways to ask Ray's autoscaler for a GPU that suits a request. It knows cards' names, and not their memory."""

from collections.abc import Iterable
from typing import NamedTuple

from rayflow.executors.ray.nodes import ACCELERATOR_SHARE
from rayflow.model.cards import GPU_MEMORY_LABEL, KNOWN_MEMORY, LARGEST_MEMORY
from rayflow.model.protocol.cluster import ACCELERATOR_LABEL, NodeInfo
from rayflow.model.resources import ResourceRequest


class CardKind(NamedTuple):
    resources: dict[str, float]
    labels: dict[str, str]
    # What such a card is expected to have.
    memory: int | None = None


class CardKinds:
    """Learns the memory of each kind of card from the nodes that have been seen."""

    def __init__(self) -> None:
        # By accelerator type and memory label. 0 if it is not known.
        self._seen: dict[tuple[str | None, str | None], int] = {}

    def learn(self, nodes: Iterable[NodeInfo]) -> None:
        smallest_last = sorted((node for node in nodes if node.gpus), key=lambda node: -(node.card_memory or 0))
        for node in smallest_last:
            self._seen[node.accelerator_type, node.labels.get(GPU_MEMORY_LABEL)] = node.card_memory or 0

    def suited_to(self, request: ResourceRequest) -> list[CardKind]:
        """In order of preference."""
        if request.accelerator_types:
            return [kind for name in request.accelerator_types for kind in self._of_type(name, request.gpu_memory)]
        return self._of_any_type(request.gpu_memory) if request.gpu_memory else [CardKind({}, {})]

    def _of_type(self, name: str | None, wanted: int) -> list[CardKind]:
        seen = {label: memory for (its_name, label), memory in self._seen.items() if its_name == name}
        if not (wanted and seen):
            # A name can stand for several sizes, and only a node shows which one the cluster has.
            seen = {None: max(KNOWN_MEMORY.get(name or "", 0), wanted)}
        kinds = []
        for label, memory in seen.items():
            if memory >= wanted:
                labels = {GPU_MEMORY_LABEL: label} if label else {}
                if name:
                    kinds.append(CardKind({f"accelerator_type:{name}": ACCELERATOR_SHARE}, labels, memory))
                    kinds.append(CardKind({}, labels | {ACCELERATOR_LABEL: name}, memory))
                elif labels:
                    kinds.append(CardKind({}, labels, memory))
        return kinds

    def _of_any_type(self, wanted: int) -> list[CardKind]:
        names = dict.fromkeys(name for name, _ in self._seen)
        kinds = [kind for name in names for kind in self._of_type(name, wanted)]
        # Cards that have not been seen are taken to be large, since more nodes are asked for if too few come.
        largest = max(LARGEST_MEMORY, wanted)
        if unseen := sorted(name for name, memory in KNOWN_MEMORY.items() if memory >= wanted and name not in names):
            kinds.append(CardKind({}, {ACCELERATOR_LABEL: f"in({','.join(unseen)})"}, largest))
        # Once a card has turned out too small, asking for any would bring more of those.
        if (smallest := min(self._seen.values(), default=largest)) >= wanted:
            kinds.append(CardKind({}, {}, smallest))
        return kinds
