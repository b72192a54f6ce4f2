"""Which workers exist, where, and which of them takes the next attempts. Times are seconds on any steady clock."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from rayflow.core.cluster import matching
from rayflow.core.cluster.capacity import Capacity, units_of
from rayflow.core.cluster.lending import Lenders, counted_as_free
from rayflow.core.cluster.node_selection import NodeFilter, NodeSelector, Slot, room_on
from rayflow.core.cluster.workers import NodeKey, NodeState, Reservation, Worker
from rayflow.model.protocol.cluster import NodeInfo, SchedulingClass

# A batch should be over before anyone could notice that it delayed something.
BATCH_SECONDS = 0.025
LARGEST_BATCH = 250
WARM_WORKERS = 2
MOST_SPARES = 16
IDLE_SECONDS = 60
RESERVING_IDLE_SECONDS = 3
# A worker that was placed behind other users' work, and has not started within this, counts as having no room.
BEHIND_OTHERS_SECONDS = 5
SLOW_SECONDS = 20


@dataclass(slots=True)
class Plan:
    """The workers to start and to end."""

    start: list[Worker] = field(default_factory=list)
    end: list[Worker] = field(default_factory=list)
    # Demand that has to wait for capacity, and why some of it will wait until the cluster grows.
    unmet: dict[SchedulingClass, int] = field(default_factory=dict)
    impossible: dict[SchedulingClass, str] = field(default_factory=dict)


def is_held_up(worker: Worker, now: float) -> bool:
    """Whether a worker, or a rank of its gang, seems to wait in Ray for what other users hold."""
    is_behind = any(member.is_behind_others and member.ready is None for member in worker.members)
    return is_behind and now - worker.since > BEHIND_OTHERS_SECONDS


def _is_usable(sched_class: SchedulingClass, node: NodeState) -> bool:
    return node.is_open and not node.reserved_against(sched_class)


class Placement:
    """Decides on which node each worker runs, and counts what it takes there. The caller starts and ends them."""

    def __init__(self, worker_ids: Iterator[str]) -> None:
        self._worker_ids = worker_ids
        self.nodes: dict[NodeKey, NodeState] = {}
        self._workers: dict[SchedulingClass, set[Worker]] = defaultdict(set)
        # Used as ordered sets. The worker that was busy last goes first, so the others can time out.
        self._idle: dict[SchedulingClass, dict[Worker, None]] = defaultdict(dict)
        # The first worker of each gang, or single worker, that was still starting at the last plan.
        self._starting: dict[SchedulingClass, list[Worker]] = {}
        # The workers whose next batch is being put together.
        self._filling: dict[SchedulingClass, list[Worker]] = defaultdict(list)
        self._lenders = Lenders()
        self._reserved_nodes: list[NodeState] = []
        self._selector = NodeSelector(self.nodes)
        # How many attempts each scheduling class has been given, since whoever reads this last cleared it.
        self.taken = Counter[SchedulingClass]()

    def set_nodes(self, executor: str, listed: Iterable[NodeInfo]) -> list[Worker]:
        """Take an executor's list of its nodes, and return the workers whose node is gone."""
        self._selector.on_nodes_listed()
        current = {NodeKey(executor, info.id): info for info in listed}
        for key, info in current.items():
            node = self.nodes.setdefault(key, NodeState(info, Capacity(info)))
            node.info = info
            node.newly_taken.clear()
        gone = [key for key in self.nodes if key.executor == executor and key not in current]
        return [worker for key in gone for worker in self.nodes.pop(key).workers]

    def node_of(self, worker: Worker) -> NodeState | None:
        """A worker's node. None if the worker has been ended, or the node is gone."""
        node = self.nodes.get(worker.node_key)
        return node if node and worker in node.workers else None

    def add(self, worker: Worker) -> None:
        if node := self.nodes.get(worker.node_key):
            node.workers.add(worker)
            self._workers[worker.sched_class].add(worker)
            worker.devices = node.free.take(worker.sched_class.request, worker.devices)
            worker.gpus = node.free.gpus_for(worker.sched_class.request)
            self._selector.on_worker_added(worker.sched_class)

    def remove(self, worker: Worker) -> None:
        self._lenders.discard(worker)
        self._idle[worker.sched_class].pop(worker, None)
        self._workers[worker.sched_class].discard(worker)
        if not self._workers[worker.sched_class]:
            del self._workers[worker.sched_class], self._idle[worker.sched_class]
            self._starting.pop(worker.sched_class, None)
        if node := self.node_of(worker):
            node.workers.remove(worker)
            if worker.ready:
                node.note_taken(worker.sched_class, -1)
            node.free.give_back(worker.sched_class.request, worker.devices)

    def is_idle(self, worker: Worker) -> bool:
        return worker in self._idle.get(worker.sched_class, ())

    def set_busy(self, worker: Worker) -> None:
        del self._idle[worker.sched_class][worker]

    def has_idle(self, sched_class: SchedulingClass) -> bool:
        return self._next_idle(sched_class) is not None

    def _next_idle(self, sched_class: SchedulingClass) -> Worker | None:
        for worker in reversed(self._idle.get(sched_class, {})):
            if not sched_class.family or all(map(self._lenders.may_work, worker.members)):
                return worker
        return None

    def set_waiting(self, worker: Worker, family: str | None) -> None:
        """Note that a worker's attempt waits for the child tasks of a family or, for None, that it no longer does."""
        if family and self.node_of(worker):
            worker.is_blocked = worker.pokes = True
            if units_of(worker.sched_class.request):
                self._lenders.add(worker, family)
        else:
            self._lenders.discard(worker)

    def set_idle(self, worker: Worker, now: float, *, is_new: bool = False) -> bool:
        """Offer a worker for a batch. False if it has to end: its node is going, or a reservation needs the room."""
        node = self.node_of(worker)
        if node is None or node.is_draining or (node.reserved_against(worker.sched_class) and not is_new):
            return False
        worker.is_blocked, worker.since = False, now
        self._idle[worker.sched_class][worker] = None
        return True

    def has_room(self, sched_class: SchedulingClass, seconds: float) -> bool:
        return self.has_idle(sched_class) or any(
            worker.seconds_left >= seconds for worker in self._filling[sched_class]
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

    def plan(self, demand: Iterable[tuple[SchedulingClass, int]], now: float) -> Plan:
        """Start and end workers for the attempts that wait for one, given most urgent first."""
        plan, seen = Plan(), set()
        while self._reserved_nodes:
            self._reserved_nodes.pop().reservation = None
        for sched_class, count in demand:
            seen.add(sched_class)
            reason = self._selector.why_impossible(sched_class)
            count -= self._count_starting(sched_class)
            if replicas := sched_class.request.replicas:
                existing = len(self.workers_of(sched_class)) // sched_class.request.processes
                count = min(count, replicas.count - existing)
            if reason:
                plan.impossible[sched_class], plan.unmet[sched_class] = reason, max(count, 0)
                continue
            usable = partial(_is_usable, sched_class)
            for place in itertools.islice(self._places(sched_class, usable, plan), max(count, 0)):
                self._start(sched_class, place, now, plan)
                count -= 1
            if count > 0 and sched_class.family:
                count -= self._borrow(sched_class, self._lenders.of({sched_class.family}), count, now, plan)
            if held_up := self._move_held_up(sched_class, usable, now, plan):
                plan.unmet[sched_class] = held_up
            if count <= 0:
                continue
            plan.unmet[sched_class] = count + held_up
            if units_of(sched_class.request):
                self._reserve(sched_class, list(filter(usable, self.nodes_for(sched_class))), frozenset(seen))
            elif sched_class.is_plain:
                self._keep_spare(sched_class.spare, usable, now, plan)
        if len(self._lenders) > 1:
            self._break_deadlock(now, plan)
        self._end_idle(now, plan)
        return plan

    def warm_up(self, sched_class: SchedulingClass, now: float) -> Plan:
        """Start the workers that make the first attempts as quick as later ones."""
        return self.plan([(sched_class, WARM_WORKERS)], now)

    def workers_of(self, sched_class: SchedulingClass) -> Collection[Worker]:
        return self._workers.get(sched_class, ())

    def nodes_for(self, sched_class: SchedulingClass) -> list[NodeState]:
        """The nodes that could hold it if they were empty."""
        return self._selector.nodes_for(sched_class)

    def _borrow(self, sched_class: SchedulingClass, lenders: list[Worker], most: int, now: float, plan: Plan) -> int:
        """Start workers on what parents hold while they wait, and return how many.

        No reservation counts, since the request that it is for may well be waiting for those parents to end.
        """
        if not lenders:
            return 0
        count = 0
        with counted_as_free({worker: node for worker in lenders if (node := self.node_of(worker))}):
            for place in itertools.islice(self._places(sched_class, lambda node: node.is_open, plan), most):
                for worker in self._start(sched_class, place, now, plan):
                    worker.lenders = tuple(one for one in lenders if one.node_key == worker.node_key)
                    worker.is_behind_others &= not worker.lenders
                    for lender in worker.lenders:
                        lender.has_lent = True
                count += 1
        return count

    def _break_deadlock(self, now: float, plan: Plan) -> None:
        """Where families can go on only with what each other's parents hold, let the most urgent borrow from them."""
        stuck = [one for one in plan.unmet if one.family and one not in plan.impossible and self._is_stuck(one)]
        lenders = self._lenders.of({one.family for one in stuck})
        for sched_class in stuck:
            if self._borrow(sched_class, lenders, 1, now, plan):
                return

    def _is_stuck(self, sched_class: SchedulingClass) -> bool:
        if not all(self.is_idle(one) or self._lenders.is_waiting(one) for one in self.workers_of(sched_class)):
            return False
        nodes = [node for node in self.nodes_for(sched_class) if node.is_open]
        family = sched_class.family
        return bool(self._lenders.of({family})) and self._lenders.leave_no_room(sched_class.request, nodes, family)

    def _keep_spare(self, spare: SchedulingClass, usable: NodeFilter, now: float, plan: Plan) -> None:
        """Keep one spare worker idle, or about to be, while the usual ones are all taken."""
        workers = self.workers_of(spare)
        if self.has_idle(spare):
            next(reversed(self._idle[spare])).since = now
        elif len(workers) < MOST_SPARES and all(worker.is_blocked for worker in workers):
            places = self._places(spare, lambda node: usable(node) and not node.is_short_of_memory, plan)
            if place := next(places, None):
                self._start(spare, place, now, plan)

    def _move_held_up(self, sched_class: SchedulingClass, usable: NodeFilter, now: float, plan: Plan) -> int:
        """Start the workers that wait behind other users' work on nodes that are free. Return how many wait on."""
        starting = self._starting.get(sched_class, ())
        # The others may have come since the node was last read. Building an environment takes this long by itself.
        if not sched_class.request.runtime_env:
            for worker in (one for first in starting if now - first.since > SLOW_SECONDS for one in first.members):
                node = self.node_of(worker)
                worker.is_behind_others |= node is not None and node.would_keep_waiting(sched_class)
        held_up = [worker for worker in starting if is_held_up(worker, now)]
        while held_up:
            places = self._places(
                sched_class, lambda node: usable(node) and not node.taken_by_others(sched_class), plan
            )
            if not (place := next(places, None)):
                break
            self._end(held_up.pop(), plan)
            self._start(sched_class, place, now, plan)
        return len(held_up)

    def _count_starting(self, sched_class: SchedulingClass) -> int:
        if sched_class in self._starting:
            live = self._workers[sched_class]
            self._starting[sched_class] = [
                worker for worker in self._starting[sched_class] if worker.is_starting and worker in live
            ]
        return len(self._starting.get(sched_class, ()))

    def _places(self, sched_class: SchedulingClass, usable: NodeFilter, plan: Plan) -> Iterator[list[Slot]]:
        """Yield the slots of one more worker or gang. Idle workers are ended if that makes room."""
        while True:
            yield from self._selector.places(sched_class, usable)
            nodes = list(filter(usable, self.nodes_for(sched_class)))
            if not (counts := self._evict_for(sched_class, nodes, plan)):
                return
            yield [Slot(node) for node, count in zip(nodes, counts, strict=True) for _ in range(count)]

    def _start(self, sched_class: SchedulingClass, place: list[Slot], now: float, plan: Plan) -> list[Worker]:
        workers = [Worker(next(self._worker_ids), sched_class, node.info.id, on, since=now) for node, on in place]
        for worker, (node, _) in zip(workers, place, strict=True):
            if sched_class.request.num_workers:
                worker.gang = workers
            worker.is_behind_others = node.would_keep_waiting(sched_class)
            node.note_taken(sched_class, 1)
            self.add(worker)
        self._starting.setdefault(sched_class, []).append(workers[0])
        plan.start += workers
        return workers

    def _evict_for(self, sched_class: SchedulingClass, nodes: list[NodeState], plan: Plan) -> list[int] | None:
        """End the idle workers that are in the way of one more worker or gang. Return its ranks on each node."""
        request = sched_class.request
        if not units_of(request):
            return None
        usable = set(nodes)
        idle = [
            (node, worker)
            for other, workers in self._idle.items()
            if other.request.competes_with(request) and not other.request.num_workers
            for worker in workers
            if (node := self.node_of(worker)) and node in usable
        ]
        # A replica goes last, since it costs the most to bring back.
        idle.sort(key=lambda pair: (pair[1].sched_class.request.replicas is not None, pair[1].since))
        freed, counts = [], None
        for node, worker in idle:
            if counts:
                break
            if node.free.lacks(request, request.processes) & units_of(worker.sched_class.request).keys():
                node.free.give_back(worker.sched_class.request, worker.devices)
                freed.append((node, worker))
                counts = matching.ranks_per_node(request, [room_on(one, sched_class) for one in nodes])
        for node, worker in freed:
            node.free.take(worker.sched_class.request, worker.devices)
            if counts and counts[nodes.index(node)]:
                self._end(worker, plan)
        return counts

    def _reserve(
        self, sched_class: SchedulingClass, nodes: list[NodeState], exempt: frozenset[SchedulingClass]
    ) -> None:
        """Keep less urgent work off the nodes where the request will fit soonest."""
        request = sched_class.request
        nodes = sorted((node for node in nodes if not node.reservation), key=lambda node: len(node.workers))
        # Each of them suits the scheduling class, so a single worker needs only the first.
        nodes = nodes if request.num_workers else nodes[:1]
        room_when_empty = [Capacity(node.info).fits(request, request.processes) for node in nodes]
        for node, count in zip(nodes, matching.ranks_per_node(request, room_when_empty) or (), strict=False):
            # A gang also keeps what is free now on one node, while it waits for another.
            if count and (request.num_workers or node.free.lacks(request)):
                resources = frozenset(units_of(request)) if request.num_workers else node.free.lacks(request)
                if resources:
                    node.reservation = Reservation(resources, exempt)
                    self._reserved_nodes.append(node)

    def _end(self, worker: Worker, plan: Plan) -> None:
        for member in worker.members:
            self.remove(member)
            plan.end.append(member)

    def _end_idle(self, now: float, plan: Plan) -> None:
        for sched_class, idle in list(self._idle.items()):
            request = sched_class.request
            timeout: float = RESERVING_IDLE_SECONDS if units_of(request) or request.num_workers else IDLE_SECONDS
            if request.replicas:
                timeout = request.replicas.idle_timeout
            overdue = list(itertools.takewhile(lambda worker: now - worker.since > timeout, idle))  # noqa: B023
            for worker in overdue:
                if not (sched_class.is_plain and len(idle) <= WARM_WORKERS and self._may_stay_warm(worker)):
                    self._end(worker, plan)

    def _may_stay_warm(self, worker: Worker) -> bool:
        """Whether an idle worker may stay. Not on a node that could otherwise be given back, as any with GPUs may."""
        node = self.node_of(worker)
        if node is None or worker.sched_class.is_spare:
            return False
        return node.info.serves_every_queue or not (node.info.gpus or node.info.is_removable)
