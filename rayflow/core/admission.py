"""Choosing which scheduled work to queue: by priority, within every limit, and only onto hosts that are free.

Work waits in lanes, one for each task of each run. A lane that cannot move is parked at the gate that stops
it and costs nothing until that gate has room, so blocked work never delays the rest.
"""

import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from rayflow.core import attempts
from rayflow.core.changes import Changes
from rayflow.core.gates import Gate, Gates, Tolls
from rayflow.core.hosts import Host
from rayflow.core.placement import BATCH_SECONDS, LARGEST_BATCH, Placement
from rayflow.core.run import Run
from rayflow.model.cluster import Shape
from rayflow.model.dag import DEFAULT_POOL, TaskSpec
from rayflow.model.requests import Request
from rayflow.model.rows import AttemptRow, InstanceRow
from rayflow.model.states import TaskState

# More waiting attempts than this would not make any more hosts start in one go.
LARGEST_DEMAND = 256

Rank = tuple[float, ...]
Entry = tuple[Rank, "Lane"]
LaneKey = tuple[str, int | None, bool] | int


@dataclass(slots=True, eq=False)
class Lane:
    run: Run
    # A task id with the shape of these instances of it, or the id of a callback's order.
    key: LaneKey
    shape: Shape
    rank: Rank
    tolls: Tolls
    items: deque[InstanceRow | AttemptRow] = field(default_factory=deque)

    @property
    def closed_gate(self) -> Gate | None:
        """The limit that holds it back, if any does."""
        for gate, slots in self.tolls.items():
            if gate.room < slots:
                return gate
        return None


@dataclass(slots=True)
class Dispatch:
    """For a gang, the host is that of rank 0, and there is one attempt for each rank."""

    host: Host
    run: Run
    attempts: list[AttemptRow]


class Admission:
    def __init__(self, placement: Placement, executors: list[str], parallelism: int) -> None:
        """The first of `executors` is the default."""
        self._placement = placement
        self._executors = executors
        self.gates = Gates(parallelism)
        self._lanes: dict[int, dict[LaneKey, Lane]] = {}
        # By run, and then by attempt.
        self._held: dict[int, dict[int, Tolls]] = defaultdict(dict)
        self._seconds: dict[tuple[str, str | None], float] = {}
        self._order = itertools.count()
        # A lane with items is in exactly one place: here, at a gate, or in the wait for a host.
        self._movable: list[tuple[Rank, Lane, Gate | Shape | None]] = []
        self._hostless: dict[Shape, list[Entry]] = {}
        self._opened: set[Gate] = set()

    def add(self, run: Run, item: InstanceRow | AttemptRow) -> None:
        """Add a scheduled task instance or callback."""
        key = _lane_key(run, item) if isinstance(item, InstanceRow) else item.id
        lanes = self._lanes.setdefault(run.row.id, {})
        if key not in lanes:
            lane = lanes[key] = self._new_lane(run, item)
            heapq.heappush(self._movable, (lane.rank, lane, None))
        lanes[key].items.append(item)

    def hold(self, run: Run) -> None:
        """Count the attempts of a run that was just loaded."""
        for attempt in run.attempts.values():
            if attempt.callback is None and attempt.task_id in run.nodes:
                self._charge(run, attempt.lead_id, self.gates.tolls(run, run.nodes[attempt.task_id].spec))
        for instance in run.instances():
            if instance.state is TaskState.DEFERRED:
                self.hold_deferred(run, instance)

    def hold_deferred(self, run: Run, instance: InstanceRow) -> None:
        assert instance.attempt_id is not None
        tolls = self.gates.tolls(run, run.nodes[instance.task_id].spec)
        if kept := {gate: slots for gate, slots in tolls.items() if gate.counts_deferred}:
            self._charge(run, instance.attempt_id, kept)

    def release(self, run_id: int, attempt_id: int) -> None:
        for gate, slots in self._held.get(run_id, {}).pop(attempt_id, {}).items():
            gate.used -= slots
            if gate.parked:
                self._opened.add(gate)

    def forget(self, run: Run) -> None:
        for lane in self._lanes.pop(run.row.id, {}).values():
            lane.items.clear()
        for attempt_id in list(self._held[run.row.id]):
            self.release(run.row.id, attempt_id)
        del self._held[run.row.id]

    def observe(self, dag_id: str, task_id: str, seconds: float) -> None:
        """Learn how long a task takes, which sets how many of its attempts go in a batch."""
        usual = self._seconds.get((dag_id, task_id), seconds)
        self._seconds[dag_id, task_id] = 0.7 * min(usual, 4 * BATCH_SECONDS) + 0.3 * seconds

    def admit(self, changes: Changes) -> list[Dispatch]:
        dispatches: list[Dispatch] = []
        while self.gates.set_free:
            heapq.heappush(self._movable, (*self.gates.set_free.pop(), None))
        sources: list[Gate | Shape] = [*self._opened, *self._hostless]
        for source in sources:
            self._unpark_one(source)
        self._opened.clear()
        while self._movable:
            _, lane, came_from = heapq.heappop(self._movable)
            if dispatch := self._serve(lane, changes):
                dispatches.append(dispatch)
            if came_from is not None:
                self._unpark_one(came_from)
        self._placement.close_batches()
        return dispatches

    def demand(self) -> list[tuple[Shape, int]]:
        """How many attempts only a host is missing for, most urgent shape first."""
        for shape, lanes in list(self._hostless.items()):
            # Only the first few are counted, so those that cannot move any more must not hide the rest.
            if any(lane.closed_gate or not _has_work(lane) for _, lane in lanes[:LARGEST_DEMAND]):
                lanes[:] = [entry for entry in lanes if not self._set_aside(entry[1])]
                heapq.heapify(lanes)
            if not lanes:
                del self._hostless[shape]
        waiting = sorted((lanes[0][0], shape) for shape, lanes in self._hostless.items())
        return [(shape, count) for _, shape in waiting if (count := self._count_admissible(self._hostless[shape]))]

    def lanes(self) -> list[Lane]:
        return [lane for lanes in self._lanes.values() for lane in lanes.values() if _has_work(lane)]

    def waiting_for(self, shape: Shape) -> Iterator[Lane]:
        return (lane for _, lane in self._hostless.get(shape, ()) if lane.items)

    def holders(self, gate: Gate) -> list[tuple[int, int]]:
        """The run and the attempt of each that has slots there. This looks at all that is in flight."""
        return [(run_id, id) for run_id, held in self._held.items() for id, tolls in held.items() if gate in tolls]

    def _count_admissible(self, entries: list[Entry]) -> int:
        taken: Tolls = {}
        total = 0
        for _, lane in entries[:LARGEST_DEMAND]:
            rooms = ((gate.room - taken.get(gate, 0)) / slots for gate, slots in lane.tolls.items())
            count = max(int(min(len(lane.items), LARGEST_DEMAND, *rooms)), 0)
            for gate, slots in lane.tolls.items():
                taken[gate] = taken.get(gate, 0) + count * slots
            if (total := total + count) >= LARGEST_DEMAND:
                break
        return total

    def _unpark_one(self, source: Gate | Shape) -> None:
        """Let the best lane that waits at a gate, or for a host, try again. The next follows if there is still room."""
        if isinstance(source, Gate):
            parked = source.parked
            may_move = bool(parked) and parked[0][1].tolls[source] <= source.room
        else:
            parked = self._hostless[source]
            may_move = bool(parked) and self._placement.has_room(source, self._expected_seconds(parked[0][1]))
        if may_move or (parked and not parked[0][1].items):
            heapq.heappush(self._movable, (*heapq.heappop(parked), source))

    def _serve(self, lane: Lane, changes: Changes) -> Dispatch | None:
        if self._set_aside(lane):
            return None
        items = lane.items
        wanted = min(len(items), LARGEST_BATCH, *(gate.room / slots for gate, slots in lane.tolls.items()))
        seconds = self._expected_seconds(lane)
        if not self._placement.has_room(lane.shape, seconds):
            heapq.heappush(self._hostless.setdefault(lane.shape, []), (lane.rank, lane))
            return None
        host, count = self._placement.take(lane.shape, seconds, int(wanted))
        host.pokes = isinstance(lane.key, tuple) and lane.run.nodes[lane.key[0]].spec.pokes
        queued: list[AttemptRow] = []
        while items and len(queued) < count:
            if (item := items.popleft()).state is TaskState.SCHEDULED:
                queued += attempts.queue(lane.run, item, host, changes)
                self._charge(lane.run, queued[-1].lead_id, lane.tolls)
        heapq.heappush(self._movable, (lane.rank, lane, None))
        return Dispatch(host, lane.run, queued)

    def _set_aside(self, lane: Lane) -> bool:
        """Close it if it is empty, or park it at the gate that stops it. Return False if neither is so."""
        if not _has_work(lane):
            self._close(lane)
        elif gate := lane.closed_gate:
            heapq.heappush(gate.oversized if lane.tolls[gate] > gate.capacity else gate.parked, (lane.rank, lane))
        else:
            return False
        return True

    def _close(self, lane: Lane) -> None:
        lanes = self._lanes.get(lane.run.row.id, {})
        if lanes.get(lane.key) is lane:
            del lanes[lane.key]

    def _expected_seconds(self, lane: Lane) -> float:
        """Work of unknown length fills a batch by itself."""
        task_id = lane.key[0] if isinstance(lane.key, tuple) else None
        seconds = self._seconds.get((lane.run.row.dag_id, task_id), 2 * BATCH_SECONDS)
        return max(seconds, BATCH_SECONDS / LARGEST_BATCH)

    def _charge(self, run: Run, attempt_id: int, tolls: Tolls) -> None:
        """A gang is charged once, under the id of rank 0."""
        if self._held[run.row.id].setdefault(attempt_id, tolls) is not tolls:
            return
        for gate, slots in tolls.items():
            gate.used += slots

    def _new_lane(self, run: Run, item: InstanceRow | AttemptRow) -> Lane:
        if isinstance(item, AttemptRow):
            return Lane(run, item.id, Shape(self._executors[0]), (-math.inf, next(self._order)), {})
        task, row = run.graph.tasks[item.task_id], run.row
        rank = (-task.priority, (row.logical_date or row.run_after).timestamp(), next(self._order))
        executor, key = task.spec.executor or self._executors[0], _lane_key(run, item)
        if run.needs_probe(item):
            spec = msgspec.structs.replace(task.spec, request=Request(), pool=DEFAULT_POOL)
            return Lane(run, key, Shape(executor, queue=spec.queue), rank, self.gates.tolls(run, spec))
        return Lane(run, key, _shape(run, task.spec, executor, item.memory), rank, self.gates.tolls(run, task.spec))


def _shape(run: Run, task: TaskSpec, executor: str, memory: int | None) -> Shape:
    request = msgspec.structs.replace(task.request, memory=memory) if memory else task.request
    sharing = f"run {run.row.id} {run.row.snapshot_id}" if run.row.env else run.row.snapshot_id
    return Shape(executor, request, task.queue, sharing if request.replicas else None)


def _has_work(lane: Lane) -> bool:
    while lane.items and lane.items[0].state is not TaskState.SCHEDULED:
        lane.items.popleft()
    return bool(lane.items)


def _lane_key(run: Run, instance: InstanceRow) -> LaneKey:
    return instance.task_id, instance.memory, run.needs_probe(instance)
