"""On which node, and on which of its GPUs, the next worker of a scheduling class goes."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from rayflow.core.cluster import matching
from rayflow.core.cluster.workers import NodeKey, NodeState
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
        self._matches: dict[SchedulingClass, tuple[list[NodeState], str | None]] = {}

    def on_nodes_listed(self) -> None:
        self._matches.clear()

    def on_worker_added(self, sched_class: SchedulingClass) -> None:
        """Hear of a worker that was started or adopted."""

    def nodes_for(self, sched_class: SchedulingClass) -> list[NodeState]:
        """The nodes that could hold it if they were empty."""
        return self._match(sched_class)[0]

    def why_impossible(self, sched_class: SchedulingClass) -> str | None:
        return self._match(sched_class)[1]

    def places(self, sched_class: SchedulingClass, is_usable: NodeFilter) -> Iterator[list[Slot]]:
        """Yield the slot of each rank of one more worker or gang, for as long as the caller fills them."""
        request, nodes = sched_class.request, filter(is_usable, self.nodes_for(sched_class))
        if not request.num_workers:
            for node in nodes:
                while room_on(node, sched_class):
                    yield [Slot(node)]
            return
        usable = list(nodes)
        while counts := matching.ranks_per_node(request, [room_on(node, sched_class) for node in usable]):
            yield [Slot(node) for node, count in zip(usable, counts, strict=True) for _ in range(count)]

    def _match(self, sched_class: SchedulingClass) -> tuple[list[NodeState], str | None]:
        if sched_class not in self._matches:
            nodes = [node for key, node in self._nodes.items() if key.executor == sched_class.executor]
            suited = [node for node in nodes if matching.suits(node.info, sched_class)]
            # Nodes without GPUs first, which keeps the others' CPUs and memory for GPU work.
            suited.sort(key=lambda node: (node.is_suspect, bool(node.taken_by_others(sched_class)), node.info.gpus))
            self._matches[sched_class] = suited, matching.why_impossible(sched_class, [node.info for node in nodes])
        return self._matches[sched_class]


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
