"""Choosing which scheduled work to queue: by priority, within every limit, and only onto workers that are free.

Work waits in ready queues, one for each task of each run. A ready queue that cannot move is parked at the limit that stops
it and costs nothing until that limit has room, so blocked work never delays the rest.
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

from rayflow.core.changes import Changes
from rayflow.core.cluster.placement import BATCH_SECONDS, LARGEST_BATCH, Placement
from rayflow.core.cluster.workers import Worker
from rayflow.core.queueing.fair_queue import FairQueue, FileShare, ReadyKey, ReadyQueue, Share, Usage
from rayflow.core.queueing.limits import ConcurrencyLimit, ConcurrencyLimits, SlotCosts
from rayflow.core.queueing.run_queue import RunQueueKey, run_queue_of
from rayflow.core.runs import attempts
from rayflow.core.runs.run import Run
from rayflow.model.dag_spec import DEFAULT_POOL, TaskSpec
from rayflow.model.protocol.cluster import SchedulingClass
from rayflow.model.resources import ResourceRequest
from rayflow.model.rows import AttemptRow, InstanceRow
from rayflow.model.states import TaskState

# More waiting attempts than this would not make any more workers start in one go.
LARGEST_DEMAND = 256
# How long a scheduling class keeps its place once it is served. A shorter turn would go on starting workers.
TURN_SECONDS = 3
# What a turn costs at most. Quicker tasks get as many turns as add up to this, for each of a longer one's.
WHOLE_TURN_SECONDS = 2 * BATCH_SECONDS
SHORTEST_SECONDS = BATCH_SECONDS / LARGEST_BATCH
MOST_TIMED_TASKS = 50_000
# A file gets no spare while this many of its DAGs have a worker or wait for one, or it could take every spare.
CROWD = 4

Ready = Mapping[ReadyKey, list[InstanceRow | AttemptRow]]
ChangesOf = Callable[[Run], Changes]


@dataclass(slots=True)
class Dispatch:
    """For a gang, the worker is that of rank 0, and there is one attempt for each rank."""

    worker: Worker
    run: Run
    attempts: list[AttemptRow]


class Hold(NamedTuple):
    costs: SlotCosts
    # None for a task that is deferred.
    usage: Usage | None


@dataclass(slots=True)
class WorkerQueue:
    """The ready queues that wait for a worker of one scheduling class, and that scheduling class's turn among those of equal priority."""

    turn: int
    served_at: float = math.inf
    ready_queues: FairQueue = field(default_factory=FairQueue)


class Admission:
    def __init__(self, placement: Placement, executors: list[str], parallelism: int) -> None:
        """The first of `executors` is the default."""
        self._placement = placement
        self._executors = executors
        self.limits = ConcurrencyLimits(parallelism)
        self._ready_queues: dict[int, dict[ReadyKey, ReadyQueue]] = {}
        # By run, and then by attempt.
        self._held: dict[int, dict[int, Hold]] = defaultdict(dict)
        self._seconds = LRUCache[tuple[str, str | None], float](MOST_TIMED_TASKS)
        self._order = itertools.count()
        self._clock = 0.0
        self._files: WeakValueDictionary[str, FileShare] = WeakValueDictionary()
        self._shares: WeakValueDictionary[RunQueueKey, Share] = WeakValueDictionary()
        self._usages: WeakValueDictionary[tuple[Share, str | None, SchedulingClass], Usage] = WeakValueDictionary()
        # A ready queue with items is in exactly one place: here, at a limit, or in the wait for a worker.
        self._movable = FairQueue()
        self._workerless: dict[SchedulingClass, WorkerQueue] = {}
        self._opened: set[ConcurrencyLimit] = set()
        self._relieved: set[Share] = set()
        # The ready queues that have got items, or have come to wait somewhere else, since the leader last took them.
        self.moved: set[ReadyQueue] = set()

    def add(self, run: Run, ready: Ready) -> None:
        for key, items in ready.items():
            ready_queues = self._ready_queues.setdefault(run.row.id, {})
            if key not in ready_queues:
                ready_queues[key] = self._new_ready_queue(run, key, items[0])
                self._movable.push(ready_queues[key])
            ready_queues[key].items += items
            self.moved.add(ready_queues[key])

    def hold(self, run: Run) -> None:
        """Count the attempts of a run that was just loaded, in place of those that were counted for it."""
        self.forget(run.row.id)
        for attempt in run.attempts.values():
            if attempt.callback is None and (task_run := run.task_runs.get(attempt.task_id)):
                usage = self._usage(run, task_run.spec.pool, self._sched_class(run, task_run.spec, None))
                self._charge(run, attempt.lead_id, Hold(self.limits.costs(run, task_run.spec), usage))
        for instance in run.unfinished_instances():
            if instance.state is TaskState.DEFERRED:
                self.hold_deferred(run, instance)

    def hold_deferred(self, run: Run, instance: InstanceRow) -> None:
        assert instance.attempt_id is not None
        if self.limits.counts_deferred((spec := run.task_runs[instance.task_id].spec).pool):
            kept = {limit: slots for limit, slots in self.limits.costs(run, spec).items() if limit.counts_deferred}
            self._charge(run, instance.attempt_id, Hold(kept, None))

    def release(self, run_id: int, attempt_id: int) -> None:
        if (hold := self._held.get(run_id, {}).pop(attempt_id, None)) is None:
            return
        for limit, slots in hold.costs.items():
            limit.used -= slots
            if limit.parked:
                self._opened.add(limit)
        if hold.usage:
            hold.usage.remove()
            self._relieved.add(hold.usage.share)

    def withdraw(self, run_id: int) -> Iterable[ReadyQueue]:
        """Take a run's ready queues out of the queue. Its attempts keep their slots."""
        ready_queues = self._ready_queues.pop(run_id, {}).values()
        for ready_queue in ready_queues:
            # It may have held up others that need fewer slots.
            self._opened.update(limit for limit in ready_queue.costs if ready_queue.queue is limit.parked)
            if ready_queue.queue is not None:
                ready_queue.queue.remove(ready_queue)
            self.moved.discard(ready_queue)
        return ready_queues

    def restore(self, ready_queues: Iterable[ReadyQueue]) -> None:
        for ready_queue in ready_queues:
            self._ready_queues.setdefault(ready_queue.run.row.id, {})[ready_queue.key] = ready_queue
            self._movable.push(ready_queue)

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
        for queue in self.limits.take_reopened():
            while queue:
                self._movable.push(queue.pop())
        came_from: dict[ReadyQueue, ConcurrencyLimit | SchedulingClass] = {}
        sources: list[ConcurrencyLimit | SchedulingClass] = [*self._opened, *self._workerless]
        for source in sources:
            self._unpark_one(source, came_from)
        self._opened.clear()
        dispatches = []
        while self._movable:
            if not self._set_aside(ready_queue := self._movable.pop()):
                if self._placement.has_room(
                    ready_queue.sched_class, self._expected_seconds(ready_queue.run, ready_queue.key)
                ):
                    dispatches.append(self._serve(ready_queue, ready_queue.sched_class, changes_of, self._movable))
                    if waiting := self._workerless.get(ready_queue.sched_class):
                        waiting.served_at = min(waiting.served_at, now)
                else:
                    self._wait_for_worker(ready_queue)
            if ready_queue in came_from:
                self._unpark_one(came_from.pop(ready_queue), came_from)
        dispatches += self._use_spares(changes_of)
        self._placement.close_batches()
        return dispatches

    def demand(self, now: float) -> list[tuple[SchedulingClass, int]]:
        """How many attempts only a worker is missing for, most urgent scheduling class first."""
        counts = {
            sched_class: self._count_admissible(waiting.ready_queues)
            for sched_class, waiting in self._workerless.items()
        }
        self._workerless = {
            sched_class: waiting for sched_class, waiting in self._workerless.items() if waiting.ready_queues
        }
        if len(self._workerless) > 1:
            for waiting in self._workerless.values():
                if now - waiting.served_at > TURN_SECONDS:
                    waiting.turn, waiting.served_at = next(self._order), math.inf
        return [
            (sched_class, counts[sched_class])
            for sched_class in sorted(self._workerless, key=self._place_of)
            if counts[sched_class]
        ]

    def sched_classes_before(self, sched_class: SchedulingClass) -> list[SchedulingClass]:
        return [other for other in self._workerless if self._place_of(other) < self._place_of(sched_class)]

    def _place_of(self, sched_class: SchedulingClass) -> tuple[float, float]:
        waiting = self._workerless.get(sched_class)
        return (
            (-waiting.ready_queues.first().priority, waiting.turn)
            if waiting and waiting.ready_queues
            else (math.inf, 0)
        )

    def ready_queues(self) -> list[ReadyQueue]:
        return [
            ready_queue
            for ready_queues in self._ready_queues.values()
            for ready_queue in ready_queues.values()
            if _has_work(ready_queue)
        ]

    def waiting_for(self, sched_class: SchedulingClass) -> Iterable[ReadyQueue]:
        return self._workerless[sched_class].ready_queues if sched_class in self._workerless else ()

    def waits_for_worker(self, ready_queue: ReadyQueue) -> bool:
        return (
            ready_queue.sched_class in self._workerless
            and ready_queue.queue is self._workerless[ready_queue.sched_class].ready_queues
        )

    def holders(self, limit: ConcurrencyLimit) -> list[tuple[int, int]]:
        """The run and the attempt of each that has slots there. This looks at all that is in flight."""
        return [(run, id) for run, held in self._held.items() for id, hold in held.items() if limit in hold.costs]

    def _count_admissible(self, ready_queues: FairQueue) -> int:
        """Ready queues that cannot move any more go where they belong, so that they do not hide the rest."""
        taken: SlotCosts = {}
        total, stuck = 0, []
        for counted, ready_queue in enumerate(ready_queues):
            if ready_queue.closed_limit or not _has_work(ready_queue):
                stuck.append(ready_queue)
                continue
            rooms = ((limit.room - taken.get(limit, 0)) / slots for limit, slots in ready_queue.costs.items())
            count = max(int(min(len(ready_queue.items), LARGEST_DEMAND, *rooms)), 0)
            for limit, slots in ready_queue.costs.items():
                taken[limit] = taken.get(limit, 0) + count * slots
            if max(total := total + count, counted - len(stuck)) >= LARGEST_DEMAND:
                break
        for ready_queue in stuck:
            ready_queues.remove(ready_queue)
            self._set_aside(ready_queue)
        return total

    def _unpark_one(
        self,
        source: ConcurrencyLimit | SchedulingClass,
        came_from: dict[ReadyQueue, ConcurrencyLimit | SchedulingClass],
    ) -> None:
        """Let the best ready queue that waits at a limit, or for a worker, try again. The next follows if there is still room."""
        parked = source.parked if isinstance(source, ConcurrencyLimit) else self._workerless[source].ready_queues
        if not parked:
            return
        ready_queue = parked.first()
        if isinstance(source, ConcurrencyLimit):
            may_move = ready_queue.costs[source] <= source.room
        else:
            may_move = self._placement.has_room(source, self._expected_seconds(ready_queue.run, ready_queue.key))
        if may_move or not _has_work(ready_queue):
            parked.remove(ready_queue)
            self._movable.push(ready_queue)
            came_from[ready_queue] = source

    def _wait_for_worker(self, ready_queue: ReadyQueue) -> None:
        if ready_queue.sched_class not in self._workerless:
            self._workerless[ready_queue.sched_class] = WorkerQueue(next(self._order))
        self._workerless[ready_queue.sched_class].ready_queues.push(ready_queue)
        self.moved.add(ready_queue)

    def _use_spares(self, changes_of: ChangesOf) -> Iterator[Dispatch]:
        """A DAG that has no worker need not wait for another's long attempts to end."""
        for sched_class, waiting in self._workerless.items():
            while waiting.ready_queues and sched_class.is_plain and self._placement.has_idle(sched_class.spare):
                if (ready_queue := waiting.ready_queues.first_without_attempts(sched_class, CROWD)) is None:
                    break
                waiting.ready_queues.remove(ready_queue)
                if not self._set_aside(ready_queue):
                    yield self._serve(ready_queue, sched_class.spare, changes_of, waiting.ready_queues)

    def _serve(
        self, ready_queue: ReadyQueue, sched_class: SchedulingClass, changes_of: ChangesOf, back_to: FairQueue
    ) -> Dispatch:
        items, changes, hold = (
            ready_queue.items,
            changes_of(ready_queue.run),
            Hold(ready_queue.costs, ready_queue.usage),
        )
        wanted = min(len(items), LARGEST_BATCH, *(limit.room / slots for limit, slots in ready_queue.costs.items()))
        worker, count = self._placement.take(
            sched_class, self._expected_seconds(ready_queue.run, ready_queue.key), int(wanted)
        )
        worker.pokes = isinstance(ready_queue.key, tuple) and ready_queue.run.task_runs[ready_queue.key[0]].spec.pokes
        queued: list[AttemptRow] = []
        while items and len(queued) < count:
            if (item := items.popleft()).state is TaskState.SCHEDULED:
                queued += attempts.queue(ready_queue.run, item, worker, changes)
                self._charge(ready_queue.run, queued[-1].lead_id, hold)
        share, seconds = ready_queue.usage.share, min(len(queued) * ready_queue.seconds, WHOLE_TURN_SECONDS)
        # The clocks always move on, so that a tie goes to the one that was served first.
        file = share.file
        file.clock = share.last_turn = max(file.clock + SHORTEST_SECONDS, share.last_turn + seconds)
        self._clock = file.last_turn = max(self._clock + SHORTEST_SECONDS, file.last_turn + seconds)
        if items:
            back_to.push(ready_queue)
        else:
            self._close(ready_queue)
        return Dispatch(worker, ready_queue.run, queued)

    def _set_aside(self, ready_queue: ReadyQueue) -> bool:
        """Close it if it is empty, or park it at the limit that stops it. Return False if neither is so."""
        if not _has_work(ready_queue):
            self._close(ready_queue)
        elif limit := ready_queue.closed_limit:
            (limit.oversized if ready_queue.costs[limit] > limit.capacity else limit.parked).push(ready_queue)
            self.moved.add(ready_queue)
        else:
            return False
        return True

    def _close(self, ready_queue: ReadyQueue) -> None:
        del self._ready_queues[ready_queue.run.row.id][ready_queue.key]
        self.moved.discard(ready_queue)

    def _expected_seconds(self, run: Run, key: ReadyKey) -> float:
        """Work of unknown length fills a batch by itself, and takes a whole turn."""
        seconds = self._seconds.get((run.row.dag_id, key[0] if isinstance(key, tuple) else None), WHOLE_TURN_SECONDS)
        return min(max(seconds, SHORTEST_SECONDS), WHOLE_TURN_SECONDS)

    def _charge(self, run: Run, attempt_id: int, hold: Hold) -> None:
        """A gang is charged once, under the id of rank 0."""
        if attempt_id in (held := self._held[run.row.id]):
            return
        held[attempt_id] = hold
        for limit, slots in hold.costs.items():
            limit.used += slots
        if hold.usage:
            hold.usage.add()

    def _new_ready_queue(self, run: Run, key: ReadyKey, item: InstanceRow | AttemptRow) -> ReadyQueue:
        seconds = self._expected_seconds(run, key)
        if isinstance(item, AttemptRow):
            sched_class, first = SchedulingClass(self._executors[0]), (-math.inf, next(self._order))
            return ReadyQueue(
                run,
                key,
                sched_class,
                self._usage(run, None, sched_class),
                run.graph.highest_priority,
                first,
                {},
                seconds,
            )
        task, row = run.graph.tasks[item.task_id], run.row
        rank = (-task.priority, (row.logical_date or row.run_after).timestamp(), next(self._order))
        spec, memory = task.spec, item.memory
        if run.needs_probe(item):
            spec, memory = msgspec.structs.replace(spec, request=ResourceRequest(), pool=DEFAULT_POOL), None
        sched_class = self._sched_class(run, spec, memory)
        usage = self._usage(run, spec.pool, sched_class)
        return ReadyQueue(
            run, key, sched_class, usage, task.stated_priority, rank, self.limits.costs(run, spec), seconds
        )

    def _usage(self, run: Run, pool: str | None, sched_class: SchedulingClass) -> Usage:
        if (share := self._shares.get(line := run_queue_of(run.row))) is None:
            file = self._files.setdefault(run.graph.header.file, FileShare(self._clock))
            share = self._shares[line] = Share(file, file.clock)
        return self._usages.get(key := (share, pool, sched_class)) or self._usages.setdefault(
            key, Usage(share, sched_class)
        )

    def _sched_class(self, run: Run, task: TaskSpec, memory: int | None) -> SchedulingClass:
        request = msgspec.structs.replace(task.request, memory=memory) if memory else task.request
        sharing = f"run {run.row.id} {run.row.snapshot_id}" if run.row.env else run.row.snapshot_id
        return SchedulingClass(
            task.executor or self._executors[0], request, task.queue, sharing if request.replicas else None
        )


def by_ready_queue(run: Run, items: Iterable[InstanceRow | AttemptRow]) -> Ready:
    """Scheduled task instances and callbacks, as `Admission.add` takes them."""
    ready = defaultdict(list)
    for item in items:
        key = (item.task_id, item.memory, run.needs_probe(item)) if isinstance(item, InstanceRow) else item.id
        ready[key].append(item)
    return ready


def _has_work(ready_queue: ReadyQueue) -> bool:
    while ready_queue.items and ready_queue.items[0].state is not TaskState.SCHEDULED:
        ready_queue.items.popleft()
    return bool(ready_queue.items)
