"""Which nodes could ever run a scheduling class, and what is missing when none can."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

from rayflow.core.cluster.capacity import Capacity
from rayflow.model.cards import GPU_MEMORY_LABEL, label_problem
from rayflow.model.protocol.cluster import ACCELERATOR_LABEL, DEFAULT_QUEUE, NodeInfo, SchedulingClass
from rayflow.model.resources import ResourceRequest, describe_amount, describe_size

# On a node that was started from an image of its own. With the second it also takes the tasks that name no image.
IMAGE_LABEL, DEFAULT_IMAGE_LABEL = "rayflow/image", "rayflow/default-image"
LONGEST_LABEL = 63
SELECTOR = re.compile(r"(!?)(?:in\((.*)\)|(.*))", re.DOTALL)

Condition = tuple[str, Callable[[NodeInfo], bool]]


@lru_cache(maxsize=1024)
def selects(selector: str, value: str | None) -> bool:
    """Whether a label's value matches a selector in one of Ray's forms: `a`, `!a`, `in(a,b)` and `!in(a,b)`."""
    match = SELECTOR.fullmatch(selector)
    assert match is not None
    negated, several, one = match.groups()
    return (value in ([one] if several is None else [part.strip() for part in several.split(",")])) != bool(negated)


def queues_of(node: NodeInfo) -> set[str]:
    """The queues that a node serves. A label holds one value, so for several it has a label `queue.NAME` for each."""
    names = {key.removeprefix("queue.") for key in node.labels if key.startswith("queue.")}
    return names | {node.labels["queue"]} if "queue" in node.labels else names or {DEFAULT_QUEUE}


def image_label(image: str) -> str:
    """An image's name as the value of a label, which has few characters to choose from and a limit on its length."""
    value = re.sub(r"[^A-Za-z0-9_.-]", "-", image).strip("_.-")
    if len(value) <= LONGEST_LABEL:
        return value
    return f"{value[: LONGEST_LABEL - 9]}-{hashlib.sha256(image.encode()).hexdigest()[:8]}"


def has_image(image: str, node: NodeInfo) -> bool:
    """Whether the node itself was started from the image, so that a worker there needs no container."""
    return node.labels.get(IMAGE_LABEL) == image_label(image)


def has_default_image(node: NodeInfo) -> bool:
    return IMAGE_LABEL not in node.labels or node.labels.get(DEFAULT_IMAGE_LABEL) == "true"


def constraints(request: ResourceRequest, queue: str) -> Iterator[Condition]:
    """What a node has to be, whatever its size. Conditions that have the same description are the same."""
    yield f"the label queue={queue}", lambda node: node.serves_every_queue or queue in queues_of(node)
    if image := request.image:
        yield f"the image {image} (the label {IMAGE_LABEL}={image_label(image)})", partial(_can_run, image)
    else:
        yield "the default image", has_default_image
    if request.accelerator_types:
        yield with_accelerator(request.accelerator_types)
    for key, selector in request.label_selector:
        yield f"the label {key}={selector}", partial(_has_label, key, selector)
    if not (request.uses_gpus or request.resources):
        # That is how a head keeps tasks off itself.
        yield "any CPUs", lambda node: node.cpus > 0


def with_accelerator(kinds: Sequence[str]) -> Condition:
    return f"the accelerator {' or '.join(kinds)}", partial(_has_accelerator, kinds)


def with_any(resource: str) -> Condition:
    return f"the resource {resource}", lambda node: resource in node.resources


def _sizes(request: ResourceRequest) -> Iterator[Condition]:
    """How much a node has to have."""
    for name, amount in request.amounts.items():
        is_any_gpu = name == "GPU" and not request.num_gpus
        yield "a GPU" if is_any_gpu else describe_amount(name, amount), partial(_has_resource, name, amount)
    if request.gpu_memory:
        yield _describe_card(request), lambda node: has_card_for(request, node.card_memory)


def has_card_for(request: ResourceRequest, card_memory: int | None) -> bool:
    return (card_memory or 0) >= request.gpu_memory


def _describe_card(request: ResourceRequest) -> str:
    return f"a GPU with {describe_size(request.gpu_memory)} of memory"


def _conditions(sched_class: SchedulingClass) -> list[Condition]:
    """All that a node has to have, each with its description."""
    return [*constraints(sched_class.request, sched_class.queue), *_sizes(sched_class.request)]


def _can_run(image: str, node: NodeInfo) -> bool:
    return has_image(image, node) or (node.runs_containers and has_default_image(node))


def _has_accelerator(kinds: Sequence[str], node: NodeInfo) -> bool:
    for kind in kinds:
        if node.labels.get(ACCELERATOR_LABEL) == kind or f"accelerator_type:{kind}" in node.resources:
            return True
    return False


def _has_label(key: str, selector: str, node: NodeInfo) -> bool:
    return selects(selector, node.labels.get(key))


def _has_resource(name: str, amount: float, node: NodeInfo) -> bool:
    return node.resources.get(name, 0) >= amount


def suits(node: NodeInfo, sched_class: SchedulingClass) -> bool:
    return all(holds(node) for _, holds in _conditions(sched_class))


def ranks_per_node(request: ResourceRequest, room: Sequence[int]) -> list[int] | None:
    """How many of a gang's ranks go on each node, given how many each has room for. None if it does not fit."""
    size, strategy = request.processes, request.placement_strategy
    counts = [0] * len(room)
    if whole := [node for node, fits in enumerate(room) if fits >= size and "PACK" in strategy]:
        counts[whole[0]] = size
    elif strategy == "PACK":
        for node in sorted(range(len(room)), key=lambda node: -room[node]):
            counts[node] = min(room[node], size - sum(counts))
    elif "SPREAD" in strategy:
        turns = 1 if strategy == "STRICT_SPREAD" else size
        for node in [node for turn in range(turns) for node, fits in enumerate(room) if fits > turn][:size]:
            counts[node] += 1
    return counts if sum(counts) == size else None


def rooms_when_empty(request: ResourceRequest, nodes: Sequence[NodeInfo]) -> list[int]:
    """How many of its processes each node would hold. Nodes of one size are counted once."""
    names, rooms = list(request.amounts), []
    by_size: dict[tuple[float | None, ...], int] = {}
    for node in nodes:
        size = (*map(node.resources.get, names), request.gpu_memory and node.card_memory)
        if size not in by_size:
            by_size[size] = Capacity(node).fits(request, request.processes)
        rooms.append(by_size[size])
    return rooms


def why_impossible(sched_class: SchedulingClass, nodes: Sequence[NodeInfo]) -> str | None:
    """Say why these nodes could not hold a scheduling class even if they were empty. None if they could."""
    request = sched_class.request
    if not nodes:
        return f"{sched_class.executor} has no nodes."
    met: list[str] = []
    for wanted, holds in _conditions(sched_class):
        if not (left := [node for node in nodes if holds(node)]):
            # A GPU with some memory is a GPU.
            met = [one for one in met if not wanted.startswith(f"{one} with ")]
            among = f" with {' and '.join(met)}" if met else ""
            return f"No node{among} has {wanted}.{_most(wanted, request, nodes)}"
        if len(left) < len(nodes):
            met.append(wanted)
        nodes = left
    room = rooms_when_empty(request, nodes)
    if ranks_per_node(request, room) is None:
        return (
            f"It asks for {request}, placed as {request.placement_strategy}. The {len(room)} nodes that suit it "
            f"can hold {sum(room)} ranks in all, and at most {max(room)} on one."
        )
    return None


def _most(wanted: str, request: ResourceRequest, nodes: Sequence[NodeInfo]) -> str:
    if wanted == _describe_card(request):
        return _largest_card(nodes)
    for name, amount in request.amounts.items():
        if describe_amount(name, amount) == wanted and (most := max(node.resources.get(name, 0) for node in nodes)):
            return f" The most is {describe_amount(name, most)}."
    return ""


def _largest_card(nodes: Sequence[NodeInfo]) -> str:
    largest = max(node.card_memory or 0 for node in nodes)
    text = f" The largest has {describe_size(largest)}." if largest else ""
    if unknown := [node.name or node.id for node in nodes if not node.card_memory]:
        others = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
        text += (
            f" The memory of the GPUs on {unknown[0]}{others} is not known. Give such a node a label like "
            f"{GPU_MEMORY_LABEL}=24GiB, or ask by num_gpus."
        )
    for problem in {label_problem(node.labels.get(GPU_MEMORY_LABEL)) for node in nodes} - {None}:
        text += f" {problem}"
    return text
