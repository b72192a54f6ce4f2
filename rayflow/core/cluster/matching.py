"""Which nodes could ever run a scheduling class, and what is missing when none can."""

import re
from collections.abc import Callable, Iterator, Sequence

from rayflow.core.cluster.capacity import Capacity
from rayflow.model.protocol.cluster import DEFAULT_QUEUE, NodeInfo, SchedulingClass
from rayflow.model.resources import ResourceRequest, describe_amount

ACCELERATOR_LABEL = "ray.io/accelerator-type"
SELECTOR = re.compile(r"(!?)(?:in\((.*)\)|(.*))", re.DOTALL)

Condition = tuple[str, Callable[[NodeInfo], bool]]


def selects(selector: str, value: str | None) -> bool:
    """Ray's forms: `a`, `!a`, `in(a,b)` and `!in(a,b)`."""
    match = SELECTOR.fullmatch(selector)
    assert match is not None
    negated, several, one = match.groups()
    return (value in ([one] if several is None else [part.strip() for part in several.split(",")])) != bool(negated)


def queues_of(machine: NodeInfo) -> set[str]:
    """A label holds one value, so a node that serves several queues has a label `queue.NAME` for each."""
    names = {key.removeprefix("queue.") for key in machine.labels if key.startswith("queue.")}
    return names | {machine.labels["queue"]} if "queue" in machine.labels else names or {DEFAULT_QUEUE}


def _conditions(sched_class: SchedulingClass) -> Iterator[Condition]:
    request = sched_class.request
    yield f"the label queue={sched_class.queue}", lambda m: m.serves_every_queue or sched_class.queue in queues_of(m)
    if kind := request.accelerator_type:
        yield (
            f"the accelerator {kind}",
            lambda m: f"accelerator_type:{kind}" in m.resources or m.labels.get(ACCELERATOR_LABEL) == kind,
        )
    for key, selector in request.label_selector:
        yield f"the label {key}={selector}", lambda m, k=key, s=selector: selects(s, m.labels.get(k))  # type: ignore[misc]
    if not (request.num_gpus or request.resources):
        # That is how a head keeps tasks off itself.
        yield "any CPUs", lambda m: m.cpus > 0
    for name, amount in request.amounts.items():
        yield describe_amount(name, amount), lambda m, n=name, a=amount: m.resources.get(n, 0) >= a  # type: ignore[misc]


def suits(machine: NodeInfo, sched_class: SchedulingClass) -> bool:
    return all(holds(machine) for _, holds in _conditions(sched_class))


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


def why_impossible(sched_class: SchedulingClass, machines: Sequence[NodeInfo]) -> str | None:
    request = sched_class.request
    if not machines:
        return f"{sched_class.executor} has no nodes."
    met: list[str] = []
    for wanted, holds in _conditions(sched_class):
        if not (left := [machine for machine in machines if holds(machine)]):
            among = f" with {' and '.join(met)}" * bool(met)
            return f"No node{among} has {wanted}.{_most(wanted, request, machines)}"
        met += [wanted] * (len(left) < len(machines))
        machines = left
    room = [Capacity(machine).fits(request, request.processes) for machine in machines]
    if ranks_per_node(request, room) is None:
        return (
            f"It asks for {request}, placed as {request.placement_strategy}. The {len(room)} nodes that suit it "
            f"can hold {sum(room)} ranks in all, and at most {max(room)} on one."
        )
    return None


def _most(wanted: str, request: ResourceRequest, machines: Sequence[NodeInfo]) -> str:
    for name, amount in request.amounts.items():
        if describe_amount(name, amount) == wanted and (most := max(m.resources.get(name, 0) for m in machines)):
            return f" The most is {describe_amount(name, most)}."
    return ""
