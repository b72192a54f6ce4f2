"""Choosing which scheduled work to queue: by priority, within every limit, and only onto hosts that are free.

Work waits in lanes, one for each task of each run. A lane that cannot move is parked at the gate that stops
it and costs nothing until that gate has room, so blocked work never delays the rest.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec
from cachetools import LRUCache

from rayflow.core import attempts
from rayflow.core.changes import Changes
from rayflow.core.fair_queue import FairQueue, FileShare, Lane, LaneKey, Share, Usage
from rayflow.core.gates import Gate, Gates, Tolls
from rayflow.core.hosts import Host
from rayflow.core.placement import BATCH_SECONDS, LARGEST_BATCH, Placement
from rayflow.core.run import Run
from rayflow.core.turns import LineKey, line_of
from rayflow.model.cluster import Shape
from rayflow.model.dag import DEFAULT_POOL, TaskSpec
from rayflow.model.requests import Request
from rayflow.model.rows import AttemptRow, InstanceRow
from rayflow.model.states import TaskState

# More waiting attempts than this would not make any more hosts start in one go.
LARGEST_DEMAND = 256
# How long a shape keeps its place once it is served. A shorter turn would go on starting workers.
TURN_SECONDS = 3
# What a turn costs at most. Quicker tasks get as many turns as add up to this, for each of a longer one's.
WHOLE_TURN_SECONDS = 2 * BATCH_SECONDS
SHORTEST_SECONDS = BATCH_SECONDS / LARGEST_BATCH
MOST_TIMED_TASKS = 50_000
# A file gets no spare while this many of its DAGs have a worker or wait for one, or it could take every spare.
CROWD = 4

Ready = Mapping[LaneKey, list[InstanceRow | AttemptRow]]
ChangesOf = Callable[[Run], Changes]


@dataclass(slots=True)
class Dispatch:
    """For a gang, the host is that of rank 0, and there is one attempt for each rank."""

    host: Host
    run: Run
    attempts: list[AttemptRow]


class Hold(NamedTuple):
    tolls: Tolls
    # None for a task that is deferred.
    usage: Usage | None


@dataclass(slots=True)
class WorkerQueue:
    """The lanes that wait for a worker of one shape, and that shape's turn among those of equal priority."""

    turn: int
    served_at: float = math.inf
    lanes: FairQueue = field(default_factory=FairQueue)


class Admission:
    def __init__(self, placement: Placement, executors: list[str], parallelism: int) -> None:
        """The first of `executors` is the default."""
        self._placement = placement
        self._executors = executors
        self.gates = Gates(parallelism)
        self._lanes: dict[int, dict[LaneKey, Lane]] = {}
        # By run, and then by attempt.
        self._held: dict[int, dict[int, Hold]] = defaultdict(dict)
        self._seconds = LRUCache[tuple[str, str | None], float](MOST_TIMED_TASKS)
        self._order = itertools.count()
        self._clock = 0.0
        self._files: WeakValueDictionary[str, FileShare] = WeakValueDictionary()
        self._shares: WeakValueDictionary[LineKey, Share] = WeakValueDictionary()
        self._usages: WeakValueDictionary[tuple[Share, str | None, Shape], Usage] = WeakValueDictionary()
        # A lane with items is in exactly one place: here, at a gate, or in the wait for a host.
        self._movable = FairQueue()
        self._hostless: dict[Shape, WorkerQueue] = {}
        self._opened: set[Gate] = set()
        self._relieved: set[Share] = set()
        # The lanes that have got items, or have come to wait somewhere else, since the leader last took them.
        self.moved: set[Lane] = set()

    def add(self, run: Run, ready: Ready) -> None:
        for key, items in ready.items():
            lanes = self._lanes.setdefault(run.row.id, {})
            if key not in lanes:
                lanes[key] = self._new_lane(run, key, items[0])
                self._movable.push(lanes[key])
            lanes[key].items += items
            self.moved.add(lanes[key])

    def hold(self, run: Run) -> None:
        """Count the attempts of a run that was just loaded, in place of those that were counted for it."""
        self.forget(run.row.id)
        for attempt in run.attempts.values():
            if attempt.callback is None and (node := run.nodes.get(attempt.task_id)):
                usage = self._usage(run, node.spec.pool, self._shape(run, node.spec, None))
                self._charge(run, attempt.lead_id, Hold(self.gates.tolls(run, node.spec), usage))
        for instance in run.unfinished_instances():
            if instance.state is TaskState.DEFERRED:
                self.hold_deferred(run, instance)

    def hold_deferred(self, run: Run, instance: InstanceRow) -> None:
        assert instance.attempt_id is not None
        if self.gates.counts_deferred((spec := run.nodes[instance.task_id].spec).pool):
            kept = {gate: slots for gate, slots in self.gates.tolls(run, spec).items() if gate.counts_deferred}
            self._charge(run, instance.attempt_id, Hold(kept, None))

    def release(self, run_id: int, attempt_id: int) -> None:
        if (hold := self._held.get(run_id, {}).pop(attempt_id, None)) is None:
            return
        for gate, slots in hold.tolls.items():
            gate.used -= slots
            if gate.parked:
                self._opened.add(gate)
        if hold.usage:
            hold.usage.remove()
            self._relieved.add(hold.usage.share)

    def withdraw(self, run_id: int) -> Iterable[Lane]:
        """Take a run's lanes out of the queue. Its attempts keep their slots."""
        lanes = self._lanes.pop(run_id, {}).values()
        for lane in lanes:
            # It may have held up others that need fewer slots.
            self._opened.update(gate for gate in lane.tolls if lane.queue is gate.parked)
            if lane.queue is not None:
                lane.queue.remove(lane)
            self.moved.discard(lane)
        return lanes

    def restore(self, lanes: Iterable[Lane]) -> None:
        for lane in lanes:
            self._lanes.setdefault(lane.run.row.id, {})[lane.key] = lane
            self._movable.push(lane)

    def forget(self, run_id: int) -> None:
        self.withdraw(run_id)
        for attempt_id in list(self._held[run_id]):
            self.release(run_id, attempt_id)
        del self._held[run_id]

    def observe(self, dag_id: str, task_id: str, seconds: float) -> None:
        """Learn how long a task takes, which sets how many of its attempts go in a batch."""
        usual = self._seconds.get((dag_id, task_id), seconds)
        self._seconds[dag_id, task_id] = 0.7 * min(usual, 4 * BATCH_SECONDS) + 0.3 * seconds

    def admit(self, changes_of: ChangesOf, now: float) -> list[Dispatch]:
        while self._relieved:
            for queue in (share := self._relieved.pop()).queues:
                queue.reconsider(share)
        for queue in self.gates.take_reopened():
            while queue:
                self._movable.push(queue.pop())
        came_from: dict[Lane, Gate | Shape] = {}
        sources: list[Gate | Shape] = [*self._opened, *self._hostless]
        for source in sources:
            self._unpark_one(source, came_from)
        self._opened.clear()
        dispatches = []
        while self._movable:
            if not self._set_aside(lane := self._movable.pop()):
                if self._placement.has_room(lane.shape, self._expected_seconds(lane.run, lane.key)):
                    dispatches.append(self._serve(lane, lane.shape, changes_of, self._movable))
                    if waiting := self._hostless.get(lane.shape):
                        waiting.served_at = min(waiting.served_at, now)
                else:
                    self._wait_for_worker(lane)
            if lane in came_from:
                self._unpark_one(came_from.pop(lane), came_from)
        dispatches += self._use_spares(changes_of)
        self._placement.close_batches()
        return dispatches

    def demand(self, now: float) -> list[tuple[Shape, int]]:
        """How many attempts only a host is missing for, most urgent shape first."""
        counts = {shape: self._count_admissible(waiting.lanes) for shape, waiting in self._hostless.items()}
        self._hostless = {shape: waiting for shape, waiting in self._hostless.items() if waiting.lanes}
        if len(self._hostless) > 1:
            for waiting in self._hostless.values():
                if now - waiting.served_at > TURN_SECONDS:
                    waiting.turn, waiting.served_at = next(self._order), math.inf
        return [(shape, counts[shape]) for shape in sorted(self._hostless, key=self._place_of) if counts[shape]]

    def shapes_before(self, shape: Shape) -> list[Shape]:
        return [other for other in self._hostless if self._place_of(other) < self._place_of(shape)]

    def _place_of(self, shape: Shape) -> tuple[float, float]:
        waiting = self._hostless.get(shape)
        return (-waiting.lanes.first().priority, waiting.turn) if waiting and waiting.lanes else (math.inf, 0)

    def lanes(self) -> list[Lane]:
        return [lane for lanes in self._lanes.values() for lane in lanes.values() if _has_work(lane)]

    def waiting_for(self, shape: Shape) -> Iterable[Lane]:
        return self._hostless[shape].lanes if shape in self._hostless else ()

    def waits_for_worker(self, lane: Lane) -> bool:
        return lane.shape in self._hostless and lane.queue is self._hostless[lane.shape].lanes

    def holders(self, gate: Gate) -> list[tuple[int, int]]:
        """The run and the attempt of each that has slots there. This looks at all that is in flight."""
        return [(run, id) for run, held in self._held.items() for id, hold in held.items() if gate in hold.tolls]

    def _count_admissible(self, lanes: FairQueue) -> int:
        """Lanes that cannot move any more go where they belong, so that they do not hide the rest."""
        taken: Tolls = {}
        total, stuck = 0, []
        for counted, lane in enumerate(lanes):
            if lane.closed_gate or not _has_work(lane):
                stuck.append(lane)
                continue
            rooms = ((gate.room - taken.get(gate, 0)) / slots for gate, slots in lane.tolls.items())
            count = max(int(min(len(lane.items), LARGEST_DEMAND, *rooms)), 0)
            for gate, slots in lane.tolls.items():
                taken[gate] = taken.get(gate, 0) + count * slots
            if max(total := total + count, counted - len(stuck)) >= LARGEST_DEMAND:
                break
        for lane in stuck:
            lanes.remove(lane)
            self._set_aside(lane)
        return total

    def _unpark_one(self, source: Gate | Shape, came_from: dict[Lane, Gate | Shape]) -> None:
        """Let the best lane that waits at a gate, or for a host, try again. The next follows if there is still room."""
        parked = source.parked if isinstance(source, Gate) else self._hostless[source].lanes
        if not parked:
            return
        lane = parked.first()
        if isinstance(source, Gate):
            may_move = lane.tolls[source] <= source.room
        else:
            may_move = self._placement.has_room(source, self._expected_seconds(lane.run, lane.key))
        if may_move or not _has_work(lane):
            parked.remove(lane)
            self._movable.push(lane)
            came_from[lane] = source

    def _wait_for_worker(self, lane: Lane) -> None:
        if lane.shape not in self._hostless:
            self._hostless[lane.shape] = WorkerQueue(next(self._order))
        self._hostless[lane.shape].lanes.push(lane)
        self.moved.add(lane)

    def _use_spares(self, changes_of: ChangesOf) -> Iterator[Dispatch]:
        """A DAG that has no worker need not wait for another's long attempts to end."""
        for shape, waiting in self._hostless.items():
            while waiting.lanes and shape.is_plain and self._placement.has_idle(shape.spare):
                if (lane := waiting.lanes.first_without_attempts(shape, CROWD)) is None:
                    break
                waiting.lanes.remove(lane)
                if not self._set_aside(lane):
                    yield self._serve(lane, shape.spare, changes_of, waiting.lanes)

    def _serve(self, lane: Lane, shape: Shape, changes_of: ChangesOf, back_to: FairQueue) -> Dispatch:
        items, changes, hold = lane.items, changes_of(lane.run), Hold(lane.tolls, lane.usage)
        wanted = min(len(items), LARGEST_BATCH, *(gate.room / slots for gate, slots in lane.tolls.items()))
        host, count = self._placement.take(shape, self._expected_seconds(lane.run, lane.key), int(wanted))
        host.pokes = isinstance(lane.key, tuple) and lane.run.nodes[lane.key[0]].spec.pokes
        queued: list[AttemptRow] = []
        while items and len(queued) < count:
            if (item := items.popleft()).state is TaskState.SCHEDULED:
                queued += attempts.queue(lane.run, item, host, changes)
                self._charge(lane.run, queued[-1].lead_id, hold)
        share, seconds = lane.usage.share, min(len(queued) * lane.seconds, WHOLE_TURN_SECONDS)
        # The clocks always move on, so that a tie goes to the one that was served first.
        file = share.file
        file.clock = share.last_turn = max(file.clock + SHORTEST_SECONDS, share.last_turn + seconds)
        self._clock = file.last_turn = max(self._clock + SHORTEST_SECONDS, file.last_turn + seconds)
        if items:
            back_to.push(lane)
        else:
            self._close(lane)
        return Dispatch(host, lane.run, queued)

    def _set_aside(self, lane: Lane) -> bool:
        """Close it if it is empty, or park it at the gate that stops it. Return False if neither is so."""
        if not _has_work(lane):
            self._close(lane)
        elif gate := lane.closed_gate:
            (gate.oversized if lane.tolls[gate] > gate.capacity else gate.parked).push(lane)
            self.moved.add(lane)
        else:
            return False
        return True

    def _close(self, lane: Lane) -> None:
        del self._lanes[lane.run.row.id][lane.key]
        self.moved.discard(lane)

    def _expected_seconds(self, run: Run, key: LaneKey) -> float:
        """Work of unknown length fills a batch by itself, and takes a whole turn."""
        seconds = self._seconds.get((run.row.dag_id, key[0] if isinstance(key, tuple) else None), WHOLE_TURN_SECONDS)
        return min(max(seconds, SHORTEST_SECONDS), WHOLE_TURN_SECONDS)

    def _charge(self, run: Run, attempt_id: int, hold: Hold) -> None:
        """A gang is charged once, under the id of rank 0."""
        if attempt_id in (held := self._held[run.row.id]):
            return
        held[attempt_id] = hold
        for gate, slots in hold.tolls.items():
            gate.used += slots
        if hold.usage:
            hold.usage.add()

    def _new_lane(self, run: Run, key: LaneKey, item: InstanceRow | AttemptRow) -> Lane:
        seconds = self._expected_seconds(run, key)
        if isinstance(item, AttemptRow):
            shape, first = Shape(self._executors[0]), (-math.inf, next(self._order))
            return Lane(run, key, shape, self._usage(run, None, shape), run.graph.highest_priority, first, {}, seconds)
        task, row = run.graph.tasks[item.task_id], run.row
        rank = (-task.priority, (row.logical_date or row.run_after).timestamp(), next(self._order))
        spec, memory = task.spec, item.memory
        if run.needs_probe(item):
            spec, memory = msgspec.structs.replace(spec, request=Request(), pool=DEFAULT_POOL), None
        shape = self._shape(run, spec, memory)
        usage = self._usage(run, spec.pool, shape)
        return Lane(run, key, shape, usage, task.stated_priority, rank, self.gates.tolls(run, spec), seconds)

    def _usage(self, run: Run, pool: str | None, shape: Shape) -> Usage:
        if (share := self._shares.get(line := line_of(run.row))) is None:
            file = self._files.setdefault(run.graph.header.file, FileShare(self._clock))
            share = self._shares[line] = Share(file, file.clock)
        return self._usages.get(key := (share, pool, shape)) or self._usages.setdefault(key, Usage(share, shape))

    def _shape(self, run: Run, task: TaskSpec, memory: int | None) -> Shape:
        request = msgspec.structs.replace(task.request, memory=memory) if memory else task.request
        sharing = f"run {run.row.id} {run.row.snapshot_id}" if run.row.env else run.row.snapshot_id
        return Shape(task.executor or self._executors[0], request, task.queue, sharing if request.replicas else None)


def by_lane(run: Run, items: Iterable[InstanceRow | AttemptRow]) -> Ready:
    """Scheduled task instances and callbacks, as `Admission.add` takes them."""
    ready = defaultdict(list)
    for item in items:
        key = (item.task_id, item.memory, run.needs_probe(item)) if isinstance(item, InstanceRow) else item.id
        ready[key].append(item)
    return ready


def _has_work(lane: Lane) -> bool:
    while lane.items and lane.items[0].state is not TaskState.SCHEDULED:
        lane.items.popleft()
    return bool(lane.items)
