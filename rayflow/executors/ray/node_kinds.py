"""The kinds of node that would suit a scheduling class, in the terms of Ray's autoscaler."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from rayflow.core.cluster import matching
from rayflow.core.cluster.capacity import UNIT, need_of
from rayflow.core.cluster.matching import IMAGE_LABEL
from rayflow.executors.ray.card_kinds import CardKinds
from rayflow.executors.ray.nodes import is_on_kubernetes
from rayflow.model.protocol.cluster import DEFAULT_QUEUE, NodeInfo, SchedulingClass
from rayflow.model.resources import Pairs, ResourceRequest

NODE_ID_LABEL = "ray.io/node-id"


class NodeKind(NamedTuple):
    """What one process, or one gang that is packed strictly, needs of a node.

    Ray's selectors have no "or", so each way to suit it is a kind of its own.
    """

    bundle: tuple[tuple[str, float], ...]
    selector: Pairs


def none_of(values: Iterable[str]) -> str:
    return f"!in({','.join(sorted(values))})"


def ranks_shown(request: ResourceRequest) -> int:
    """How many bundles stand for a gang, or 0 for one that is no placement group. Ranks that have to share a node are
    shown as one, since the autoscaler fails to add up bundles whose selectors have several labels.
    """
    return request.num_workers if request.may_span_nodes else 0


def _bundle_of(request: ResourceRequest, card_memory: int | None) -> dict[str, float]:
    bundle = dict(request.amounts)
    if request.shares_cores:
        # A whole gang of these fits wherever there is a CPU.
        bundle["CPU"] = 1 / request.processes
    if request.shares_a_gpu:
        # The autoscaler adds fractions up, as if one could lie across two cards.
        bundle["GPU"] = 1 / (UNIT // need_of(request, card_memory).share)
    if request.num_workers and not request.may_span_nodes:
        bundle = {name: round(amount * request.num_workers, 6) for name, amount in bundle.items()}
        if bundle.get("GPU", 0) > 1:
            bundle["GPU"] = math.ceil(bundle["GPU"])
    return {name: math.floor(round(amount * UNIT, 2)) / UNIT for name, amount in bundle.items()}


class NodeKinds:
    """A selector cannot ask for a label to be absent, and the autoscaler does not publish its node types. So the labels
    that keep the usual tasks off a node are learned from the nodes that have been seen.
    """

    def __init__(self) -> None:
        self._other_queues: dict[str, set[str]] = defaultdict(set)
        self._other_images: set[str] = set()
        self._images: set[str] = set()
        self.cards = CardKinds()

    def learn(self, node: NodeInfo) -> None:
        if DEFAULT_QUEUE not in matching.queues_of(node):
            for key, value in node.labels.items():
                if key.partition(".")[0] == "queue":
                    self._other_queues[key].add(value)
        if label := node.labels.get(IMAGE_LABEL):
            self._images.add(label)
            if not matching.has_default_image(node):
                self._other_images.add(label)

    def has_seen(self, image: str) -> bool:
        return matching.image_label(image) in self._images

    def suited_to(self, sched_class: SchedulingClass) -> list[NodeKind]:
        """The kinds, the most usual first. There is none for a task that names its nodes by their ids."""
        request, own_labels = sched_class.request, dict(sched_class.request.label_selector)
        if not own_labels.get(NODE_ID_LABEL, "!").startswith("!"):
            return []
        cards = self.cards.suited_to(request)
        ways = itertools.product(self._for_queue(sched_class.queue), self._for_image(request.image), cards)
        return [
            NodeKind(
                tuple((_bundle_of(request, card.memory) | card.resources).items()),
                tuple((queue | image | card.labels | own_labels).items()),
            )
            for queue, image, card in ways
        ]

    def _for_queue(self, queue: str) -> list[dict[str, str]]:
        among_several = {f"queue.{queue}": "true"}
        if queue != DEFAULT_QUEUE:
            return [{"queue": queue}, among_several]
        no_other = {key: none_of(values) for key, values in self._other_queues.items()}
        return [no_other, among_several] if no_other else [{}]

    def _for_image(self, image: str | None) -> list[dict[str, str]]:
        default = {IMAGE_LABEL: none_of(self._other_images)} if self._other_images else {}
        if image is None:
            return [default]
        own = {IMAGE_LABEL: matching.image_label(image)}
        return [own] if is_on_kubernetes() else [own, default]
