"""Which workers exist, where, and which of them takes the next attempts. Times are seconds on any steady clock."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator

from rayflow.core.cluster.capacity import UNIT, Capacity, units_of
from rayflow.core.cluster.lending import Lenders
from rayflow.core.cluster.node_selection import NodeSelector
from rayflow.core.cluster.quotas import Ask, Quotas
from rayflow.core.cluster.team_usage import GpuType
from rayflow.core.cluster.workers import NodeKey, NodeState, Worker
from rayflow.model.protocol.cluster import NodeInfo, SchedulingClass

# A batch should be over before anyone could notice that it delayed something.
BATCH_SECONDS = 0.025
LARGEST_BATCH = 250


class WorkerRegistry:
    """Counts what each worker takes of its node and of its team's quota."""

    def __init__(self, worker_ids: Iterator[str]) -> None:
        self.worker_ids = worker_ids
        self.nodes: dict[NodeKey, NodeState] = {}
        self.selector = NodeSelector(self.nodes)
        self.quotas = Quotas()
        self.lenders = Lenders()
        self._workers: dict[SchedulingClass, set[Worker]] = defaultdict(set)
        # Used as ordered sets. Of the idle, the one that was busy last goes first, so the others can time out.
        self.idle: dict[SchedulingClass, dict[Worker, None]] = defaultdict(dict)
        self.preemptible: dict[SchedulingClass, dict[Worker, None]] = {}
        self.gap_fillers: dict[Worker, None] = {}
        self.preempted: dict[Worker, None] = {}
        # The first worker of each gang, or single worker, that was still starting when that was last asked.
        self._starting: dict[SchedulingClass, list[Worker]] = {}
        # The workers whose next batch is being put together.
        self._filling: dict[SchedulingClass, list[Worker]] = defaultdict(list)
        self._asks: dict[SchedulingClass, dict[GpuType, Ask]] = {}
        # Raised whenever something happens that could let a request for resources fare better.
        self.changes = 0
        # How many attempts each scheduling class has been given, since whoever reads this last cleared it.
        self.taken = Counter[SchedulingClass]()

    def set_nodes(self, executor: str, listed: Iterable[NodeInfo]) -> list[Worker]:
        """Take an executor's list of its nodes, and return the workers whose node is gone."""
        current = {NodeKey(executor, info.id): info for info in listed}
        for key, info in current.items():
            if key not in self.nodes:
                self.nodes[key] = NodeState(info, Capacity(info))
            node = self.nodes[key]
            node.info, node.gpu_type = info, info.accelerator_type
            node.newly_taken.clear()
            # A node may say late what its cards have.
            is_news = info.gpus and info.card_memory != node.free.card_memory
            if is_news and not any(worker.sched_class.request.gpu_memory for worker in node.workers):
                node.free.set_card_memory(info.card_memory)
        gone = [key for key in self.nodes if key.executor == executor and key not in current]
        lost = [worker for key in gone for worker in self.nodes[key].workers]
        for worker in lost:
            self.remove(worker)
        for key in gone:
            del self.nodes[key]
        self.selector.on_nodes_listed()
        self.quotas.set_nodes(self.nodes.values())
        self._asks.clear()
        self.changes += 1
        return lost

    def node_of(self, worker: Worker) -> NodeState | None:
        """A worker's node. None if the worker has been ended, or the node is gone."""
        node = self.nodes.get(worker.node_key)
        return node if node and worker in node.workers else None

    def ranks_of(self, worker: Worker) -> list[tuple[Worker, NodeState]]:
        """The worker or, for a gang, each rank that is left, with its node."""
        return [(member, node) for member in worker.members if (node := self.node_of(member))]

    def workers_of(self, sched_class: SchedulingClass) -> Collection[Worker]:
        return self._workers.get(sched_class, ())

    def nodes_for(self, sched_class: SchedulingClass) -> list[NodeState]:
        """The nodes that could hold it if they were empty."""
        return self.selector.nodes_for(sched_class)

    def asks_of(self, sched_class: SchedulingClass) -> dict[GpuType, Ask]:
        """What one more worker or gang would take on each type of GPU. Nothing, if no team's quota is concerned."""
        request = sched_class.request
        if not (self.quotas.teams and request.uses_gpus):
            return {}
        if sched_class not in self._asks:
            gpus: dict[GpuType, float] = {}
            for node in self.nodes_for(sched_class):
                gpus[node.gpu_type] = max(gpus.get(node.gpu_type, 0), node.free.gpus_for(request))
            asks = {kind: Ask(kind, round(each * UNIT) * request.processes) for kind, each in gpus.items()}
            self._asks[sched_class] = asks
        return self._asks[sched_class]

    def add(self, worker: Worker) -> None:
        if (node := self.nodes.get(worker.node_key)) is None:
            return
        node.workers.add(worker)
        node.count(worker, 1)
        self._workers[worker.sched_class].add(worker)
        self.charge(worker, node)
        self.note_change(worker)
        self.selector.on_worker_added(worker.sched_class)
        if worker.sched_class.tenant.is_preemptible:
            self.preemptible.setdefault(worker.sched_class, {})[worker] = None
            if worker.fills_gap:
                self.gap_fillers[worker] = None

    def remove(self, worker: Worker) -> None:
        self.lenders.discard(worker)
        self.preempted.pop(worker, None)
        self._drop_candidate(worker)
        self.idle[worker.sched_class].pop(worker, None)
        self._workers[worker.sched_class].discard(worker)
        if not self._workers[worker.sched_class]:
            del self._workers[worker.sched_class], self.idle[worker.sched_class]
            self._starting.pop(worker.sched_class, None)
        if node := self.node_of(worker):
            node.workers.remove(worker)
            node.count(worker, -1)
            if worker.ready:
                node.note_taken(worker.sched_class, -1)
            self.discharge(worker, node)
            self.note_change(worker)

    def note_change(self, worker: Worker) -> None:
        self.changes += bool(units_of(worker.sched_class.request))

    def charge(self, worker: Worker, node: NodeState) -> None:
        """Count a worker against its node and its team. A plan also does so for workers that are yet to be."""
        worker.devices = node.free.take(worker.sched_class.request, worker.devices)
        worker.gpus = node.free.gpus_for(worker.sched_class.request)
        self.quotas.usage.add(worker, node)

    def discharge(self, worker: Worker, node: NodeState) -> None:
        node.free.give_back(worker.sched_class.request, worker.devices)
        self.quotas.usage.remove(worker, node)

    def count_as_gone(self, worker: Worker, node: NodeState) -> None:
        """To try out what its going would allow. `count_as_there` has to follow within the same plan."""
        node.free.give_back(worker.sched_class.request, worker.devices)
        self.quotas.usage.set_leaving(worker, node, True)

    def count_as_there(self, worker: Worker, node: NodeState) -> None:
        node.free.take(worker.sched_class.request, worker.devices)
        self.quotas.usage.set_leaving(worker, node, worker.notice is not None)

    def preempt(self, worker: Worker, notice: str) -> None:
        """Note that a worker has been given notice. It holds its resources until it has ended."""
        if not worker.notice and (node := self.node_of(worker)):
            worker.notice, self.preempted[worker] = notice, None
            self._drop_candidate(worker)
            self.quotas.usage.set_leaving(worker, node, True)
            self.note_change(worker)

    def set_starting(self, worker: Worker) -> None:
        self._starting.setdefault(worker.sched_class, []).append(worker)

    def starting(self, sched_class: SchedulingClass) -> list[Worker]:
        if sched_class in self._starting:
            live = self._workers[sched_class]
            self._starting[sched_class] = [
                worker for worker in self._starting[sched_class] if worker.is_starting and worker in live
            ]
        return self._starting.get(sched_class, [])

    def set_waiting(self, worker: Worker, family: str | None) -> None:
        """Note that a worker's attempt waits for the child tasks of a family or, for None, that it no longer does."""
        self.note_change(worker)
        if family and self.node_of(worker):
            worker.is_blocked = worker.pokes = True
            if units_of(worker.sched_class.request):
                self.lenders.add(worker, family)
        else:
            self.lenders.discard(worker)

    def is_idle(self, worker: Worker) -> bool:
        return worker in self.idle.get(worker.sched_class, ())

    def set_busy(self, worker: Worker) -> None:
        del self.idle[worker.sched_class][worker]

    def has_idle(self, sched_class: SchedulingClass) -> bool:
        return self._next_idle(sched_class) is not None

    def has_room(self, sched_class: SchedulingClass, seconds: float) -> bool:
        return self.has_idle(sched_class) or any(
            worker.seconds_left >= seconds for worker in self._filling.get(sched_class, ())
        )

    def take(self, sched_class: SchedulingClass, seconds: float, wanted: int) -> tuple[Worker, int]:
        """A worker, and how many attempts of about `seconds` each to add to its next batch. Needs `has_room`."""
        if worker := self._next_idle(sched_class):
            self.set_busy(worker)
            worker.seconds_left = 0 if sched_class.is_single_use else BATCH_SECONDS
            self._filling[sched_class].append(worker)
        else:
            worker = max(self._filling[sched_class], key=lambda worker: worker.seconds_left)
        count = max(1, min(wanted, int(worker.seconds_left / seconds)))
        worker.seconds_left -= count * seconds
        self.taken[sched_class] += count
        return worker, count

    def close_batches(self) -> None:
        self._filling.clear()

    def _drop_candidate(self, worker: Worker) -> None:
        self.gap_fillers.pop(worker, None)
        if workers := self.preemptible.get(worker.sched_class):
            workers.pop(worker, None)
            if not workers:
                del self.preemptible[worker.sched_class]

    def _next_idle(self, sched_class: SchedulingClass) -> Worker | None:
        for worker in reversed(self.idle.get(sched_class, {})):
            if not sched_class.family or all(map(self.lenders.may_work, worker.members)):
                return worker
        return None
