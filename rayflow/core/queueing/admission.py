"""Choosing which scheduled work to queue: by priority, within every limit, and only onto workers that are free.

Work waits in ready queues, one for each task of each run. One that cannot move is parked at the limit that stops it,
and costs nothing until that limit has room, so blocked work never delays the rest.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from rayflow.core.changes import Changes
from rayflow.core.cluster.capacity import units_of
from rayflow.core.cluster.fair_share import QueueHead
from rayflow.core.cluster.placement import TURN_SECONDS, Placement
from rayflow.core.cluster.registry import LARGEST_BATCH
from rayflow.core.cluster.workers import Worker
from rayflow.core.queueing.accounts import Account, Accounts, Level, Usage
from rayflow.core.queueing.durations import WHOLE_TURN_SECONDS, Durations
from rayflow.core.queueing.fair_queue import FairQueue
from rayflow.core.queueing.limits import ConcurrencyLimit, ConcurrencyLimits, SlotCosts, with_gpus
from rayflow.core.queueing.ready_queue import Ready, ReadyKey, ReadyQueue, TaskKey
from rayflow.core.queueing.scheduling_classes import class_of
from rayflow.core.runs import attempts
from rayflow.core.runs.run import Run
from rayflow.model.dag_spec import DEFAULT_POOL
from rayflow.model.protocol.cluster import SchedulingClass
from rayflow.model.resources import ResourceRequest
from rayflow.model.rows import AttemptRow, InstanceRow
from rayflow.model.states import TaskState

# More waiting attempts than this would not make any more workers start in one go.
LARGEST_DEMAND = 256
# A file gets no spare while this many of its DAGs have a worker or wait for one, or it could take every spare.
MOST_BUSY_DAGS_OF_A_FILE = 4

ChangesOf = Callable[[Run], Changes]
# What a ready queue may wait for: slots, or a worker.
Bottleneck = ConcurrencyLimit | SchedulingClass


@dataclass(slots=True)
class Dispatch:
    """Attempts that are to be sent to a worker. For a gang, that is rank 0's, and each rank has one attempt."""

    worker: Worker
    run: Run
    attempts: list[AttemptRow]


class Hold(NamedTuple):
    """What an attempt in flight counts against."""

    costs: SlotCosts
    # None for a task that is deferred.
    usage: Usage | None
    is_lent: bool = False


@dataclass(slots=True)
class LimitQueue:
    """The ready queues that are parked at one limit."""

    ready_queues: FairQueue = field(default_factory=FairQueue)
    # Those of child tasks, which may use more of it.
    children: FairQueue = field(default_factory=FairQueue)
    # Those that need more than its whole capacity, kept apart so that they hold up no others.
    oversized: FairQueue = field(default_factory=FairQueue)


@dataclass(slots=True)
class WorkerQueue:
    """The ready queues that wait for a worker of one scheduling class."""

    # Its turn among the scheduling classes of equal priority, and when it was first served in that turn.
    turn: int
    served_at: float | None = None
    # How many of their items the limits would let start, as of the last count.
    admissible: int = 0
    ready_queues: FairQueue = field(default_factory=FairQueue)


class Admission:
    """Chooses which scheduled task instances and callbacks get a worker next, and counts the slots that they take.

    The first of `executors` is the default.
    """

    def __init__(self, placement: Placement, executors: list[str], parallelism: int) -> None:
        self._placement = placement
        self._executors = executors
        self.limits = ConcurrencyLimits(parallelism)
        self.durations = Durations()
        # Both are by run.
        self._ready_queues: dict[int, dict[ReadyKey, ReadyQueue]] = {}
        self._held: dict[int, dict[int, Hold]] = defaultdict(dict)
        self._order = itertools.count()
        self._accounts = Accounts()
        # A ready queue with items is in exactly one of these three.
        self._runnable = FairQueue()
        self._parked: WeakKeyDictionary[ConcurrencyLimit, LimitQueue] = WeakKeyDictionary()
        self._waiting_for_worker: dict[SchedulingClass, WorkerQueue] = {}
        # Since the last `admit`: the limits that may have room again, and the accounts that have less in flight.
        self._opened: set[ConcurrencyLimit] = set()
        self._relieved: set[Account] = set()
        # The ready queues that have got items, or have come to wait somewhere else, since the leader last took them.
        self.moved: set[ReadyQueue] = set()

    def add(self, run: Run, ready: Ready) -> None:
        for key, items in ready.items():
            ready_queues = self._ready_queues.setdefault(run.row.id, {})
            if (ready_queue := ready_queues.get(key)) is None:
                ready_queue = ready_queues[key] = self._new_ready_queue(run, key)
                self._runnable.push(ready_queue)
            ready_queue.items += items
            self.moved.add(ready_queue)

    def hold(self, run: Run) -> None:
        """Count the attempts of a run that was just loaded, in place of those that were counted for it."""
        self.forget(run.row.id)
        for attempt in run.attempts.values():
            if attempt.callback is None and (task_run := run.task_runs.get(attempt.task_id)):
                usage = self._accounts.usage(run, task_run.spec.pool, class_of(run, task_run.spec, self._executors[0]))
                costs = self.limits.costs(run, task_run.spec)
                if attempt.gpus and (request := task_run.spec.request).gpu_memory:
                    costs = with_gpus(costs, attempt.gpus * request.processes)
                self._charge(run, attempt.lead_id, Hold(costs, usage))
        for instance in run.unfinished_instances():
            if instance.state is TaskState.DEFERRED:
                self.hold_deferred(run, instance)

    def hold_deferred(self, run: Run, instance: InstanceRow) -> None:
        assert instance.attempt_id is not None
        if self.limits.counts_deferred((spec := run.task_runs[instance.task_id].spec).pool):
            kept = {limit: slots for limit, slots in self.limits.costs(run, spec).items() if limit.counts_deferred}
            self._charge(run, instance.attempt_id, Hold(kept, None))

    def release(self, run_id: int, lead_id: int) -> None:
        """Free the slots of an attempt, or of a gang."""
        if (hold := self._held.get(run_id, {}).pop(lead_id, None)) is None:
            return
        for limit, slots in hold.costs.items():
            limit.used -= slots
            if hold.is_lent:
                limit.lent -= slots
        self._opened.update(hold.costs)
        if hold.usage:
            hold.usage.remove()
            self._relieved.update((hold.usage.account, *hold.usage.account.above[Level.TEAM : Level.FILE]))

    def lend(self, run_id: int, lead_id: int, is_lent: bool) -> None:
        """Let child tasks use an attempt's slots, or no longer."""
        hold = self._held.get(run_id, {}).get(lead_id)
        if hold is None or hold.is_lent == is_lent:
            return
        self._held[run_id][lead_id] = hold._replace(is_lent=is_lent)
        for limit, slots in hold.costs.items():
            limit.lent += slots if is_lent else -slots
        self._opened.update(hold.costs)

    def withdraw(self, run_id: int) -> Iterable[ReadyQueue]:
        """Take a run's ready queues out, to be given to `restore` or dropped. Its attempts keep their slots."""
        ready_queues = self._ready_queues.pop(run_id, {}).values()
        for ready_queue in ready_queues:
            # It may have held up others that need fewer slots.
            self._opened.update(ready_queue.costs)
            if ready_queue.queue is not None:
                ready_queue.queue.remove(ready_queue)
            self.moved.discard(ready_queue)
        return ready_queues

    def restore(self, ready_queues: Iterable[ReadyQueue]) -> None:
        for ready_queue in ready_queues:
            self._ready_queues.setdefault(ready_queue.run.row.id, {})[ready_queue.key] = ready_queue
            self._runnable.push(ready_queue)

    def forget(self, run_id: int) -> None:
        self.withdraw(run_id)
        for lead_id in list(self._held[run_id]):
            self.release(run_id, lead_id)
        del self._held[run_id]

    def admit(self, changes_of: ChangesOf, attempt_ids: Iterator[int], now: float) -> list[Dispatch]:
        """Queue all that has both slots and a free worker, most urgent first."""
        came_from = self._unpark()
        dispatches = []
        while self._runnable:
            ready_queue = self._runnable.pop()
            if not self._set_aside(ready_queue):
                sched_class = ready_queue.sched_class
                if self._placement.has_room(sched_class, self._expected_seconds(ready_queue.run, ready_queue.key)):
                    dispatches.append(self._serve(ready_queue, sched_class, changes_of, attempt_ids, self._runnable))
                    if (waiting := self._waiting_for_worker.get(sched_class)) and waiting.served_at is None:
                        waiting.served_at = now
                else:
                    self._wait_for_worker(ready_queue)
            if ready_queue in came_from:
                self._unpark_one(came_from.pop(ready_queue), came_from)
        dispatches += self._use_spares(changes_of, attempt_ids)
        self._placement.close_batches()
        return dispatches

    def demand(self, now: float) -> list[tuple[SchedulingClass, int]]:
        """How many attempts only a worker is missing for, most urgent scheduling class first."""
        queues = self._waiting_for_worker
        for sched_class, waiting in list(queues.items()):
            if not (self._placement.is_resting and units_of(sched_class.request)):
                waiting.admissible = self._count_admissible(waiting.ready_queues)
            if not waiting.ready_queues:
                del queues[sched_class]
        if len(queues) > 1:
            for waiting in queues.values():
                if waiting.served_at is not None and now - waiting.served_at > TURN_SECONDS:
                    waiting.turn, waiting.served_at = next(self._order), None
        return [(one, count) for one in self._in_order() if (count := queues[one].admissible)]

    def head_of(self, sched_class: SchedulingClass) -> QueueHead:
        """Of a scheduling class that is in the demand."""
        first = self._waiting_for_worker[sched_class].ready_queues.first()
        return QueueHead(first.priority, first.name)

    def sched_classes_before(self, sched_class: SchedulingClass) -> list[SchedulingClass]:
        return list(itertools.takewhile(lambda other: other != sched_class, self._in_order()))

    def ready_queues(self) -> list[ReadyQueue]:
        return [queue for of_run in self._ready_queues.values() for queue in of_run.values() if queue.has_work()]

    def waiting_for(self, sched_class: SchedulingClass) -> Iterable[ReadyQueue]:
        waiting = self._waiting_for_worker.get(sched_class)
        return waiting.ready_queues if waiting else ()

    def waits_for_worker(self, ready_queue: ReadyQueue) -> bool:
        waiting = self._waiting_for_worker.get(ready_queue.sched_class)
        return waiting is not None and ready_queue.queue is waiting.ready_queues

    def holders(self, limit: ConcurrencyLimit) -> list[tuple[int, int]]:
        """The run and the attempt of each that has slots there. This looks at all that is in flight."""
        return [(run, id) for run, held in self._held.items() for id, hold in held.items() if limit in hold.costs]

    def _in_order(self) -> Iterator[SchedulingClass]:
        """Each team's scheduling classes go by priority, and those of different teams only by their turns."""
        by_team = defaultdict(list)
        for sched_class, waiting in self._waiting_for_worker.items():
            if waiting.ready_queues:
                first = waiting.ready_queues.first()
                by_team[first.run.row.team].append(
                    (-first.run.row.priority, -first.priority, waiting.turn, sched_class)
                )
        return (sched_class for *_, sched_class in heapq.merge(*map(sorted, by_team.values()), key=itemgetter(2)))

    def _count_admissible(self, ready_queues: FairQueue) -> int:
        """How many of their items the limits would let start. Those that a limit now stops are parked there."""
        taken: SlotCosts = {}
        total, stuck = 0, []
        for counted, ready_queue in enumerate(ready_queues):
            if ready_queue.blocking_limit or not ready_queue.has_work():
                stuck.append(ready_queue)
                continue
            rooms = ((ready_queue.room_at(one) - taken.get(one, 0)) / slots for one, slots in ready_queue.costs.items())
            count = max(int(min(len(ready_queue.items), LARGEST_DEMAND, *rooms)), 0)
            for limit, slots in ready_queue.costs.items():
                taken[limit] = taken.get(limit, 0) + count * slots
            total += count
            if max(total, counted - len(stuck)) >= LARGEST_DEMAND:
                break
        for ready_queue in stuck:
            ready_queues.remove(ready_queue)
            self._set_aside(ready_queue)
        return total

    def _unpark(self) -> dict[ReadyQueue, Bottleneck]:
        """Make runnable what the changes since the last pass may let move. Return where each best one waited."""
        while self._relieved:
            account = self._relieved.pop()
            for holder in account.queues:
                holder.reconsider(account)
        for limit in self.limits.take_resized():
            if parked := self._parked.pop(limit, None):
                for queue in (parked.ready_queues, parked.children, parked.oversized):
                    while queue:
                        self._runnable.push(queue.pop())
        came_from: dict[ReadyQueue, Bottleneck] = {}
        while self._opened:
            if (limit := self._opened.pop()) in self._parked:
                self._unpark_one(limit, came_from)
        for sched_class in self._waiting_for_worker:
            self._unpark_one(sched_class, came_from)
        return came_from

    def _unpark_one(self, bottleneck: Bottleneck, came_from: dict[ReadyQueue, Bottleneck]) -> None:
        """Let the best ready queue that waits there try again. The next follows it if there is still room."""
        if isinstance(bottleneck, ConcurrencyLimit):
            queues = [self._parked[bottleneck].children, self._parked[bottleneck].ready_queues]
        else:
            queues = [self._waiting_for_worker[bottleneck].ready_queues]
        for waiting in filter(None, queues):
            if self._may_move(ready_queue := waiting.first(), bottleneck) or not ready_queue.has_work():
                waiting.remove(ready_queue)
                self._runnable.push(ready_queue)
                came_from[ready_queue] = bottleneck

    def _may_move(self, ready_queue: ReadyQueue, bottleneck: Bottleneck) -> bool:
        if isinstance(bottleneck, ConcurrencyLimit):
            return ready_queue.costs[bottleneck] <= ready_queue.room_at(bottleneck)
        return self._placement.has_room(bottleneck, self._expected_seconds(ready_queue.run, ready_queue.key))

    def _wait_for_worker(self, ready_queue: ReadyQueue) -> None:
        if ready_queue.sched_class not in self._waiting_for_worker:
            self._waiting_for_worker[ready_queue.sched_class] = WorkerQueue(next(self._order))
        self._waiting_for_worker[ready_queue.sched_class].ready_queues.push(ready_queue)
        self.moved.add(ready_queue)

    def _use_spares(self, changes_of: ChangesOf, attempt_ids: Iterator[int]) -> Iterator[Dispatch]:
        """Give spare workers to the DAGs that have none, which then need not wait for another's long attempts."""
        for sched_class, waiting in self._waiting_for_worker.items():
            while waiting.ready_queues and sched_class.is_plain and self._placement.has_idle(sched_class.spare):
                ready_queue = waiting.ready_queues.first_without_attempts(sched_class, MOST_BUSY_DAGS_OF_A_FILE)
                if ready_queue is None:
                    break
                waiting.ready_queues.remove(ready_queue)
                if not self._set_aside(ready_queue):
                    yield self._serve(ready_queue, sched_class.spare, changes_of, attempt_ids, waiting.ready_queues)

    def _serve(
        self,
        ready_queue: ReadyQueue,
        sched_class: SchedulingClass,
        changes_of: ChangesOf,
        attempt_ids: Iterator[int],
        back_to: FairQueue,
    ) -> Dispatch:
        """Give a ready queue one turn: as many attempts as fit its limits and one worker's batch."""
        run, key, items = ready_queue.run, ready_queue.key, ready_queue.items
        changes, hold = changes_of(run), Hold(ready_queue.costs, ready_queue.usage)
        rooms = (ready_queue.room_at(limit) / slots for limit, slots in ready_queue.costs.items())
        wanted = min(len(items), LARGEST_BATCH, *rooms)
        worker, count = self._placement.take(sched_class, self._expected_seconds(run, key), int(wanted))
        worker.pokes = isinstance(key, TaskKey) and run.task_runs[key.task_id].spec.pokes
        if sched_class.request.gpu_memory:
            hold = hold._replace(costs=with_gpus(hold.costs, sum(member.gpus for member in worker.members)))
        queued: list[AttemptRow] = []
        while items and len(queued) < count:
            if (item := items.popleft()).state is TaskState.SCHEDULED:
                queued += attempts.queue(run, item, worker, attempt_ids, changes)
                self._charge(run, queued[-1].lead_id, hold)
        ready_queue.usage.account.count_turn(min(len(queued) * ready_queue.seconds, WHOLE_TURN_SECONDS))
        if items:
            back_to.push(ready_queue)
        else:
            self._close(ready_queue)
        return Dispatch(worker, run, queued)

    def _set_aside(self, ready_queue: ReadyQueue) -> bool:
        """Close a ready queue that is empty, or park it at the limit that stops it. False if neither is so."""
        if not ready_queue.has_work():
            self._close(ready_queue)
            return True
        if (request := ready_queue.sched_class.request).gpu_memory:
            # Its card is not chosen yet, so its pool needs room for the largest share that it could get.
            most = self._placement.selector.most_gpus_for(ready_queue.sched_class)
            ready_queue.costs = with_gpus(ready_queue.costs, most * request.processes)
        if (limit := ready_queue.blocking_limit) is None:
            return False
        if (parked := self._parked.get(limit)) is None:
            parked = self._parked[limit] = LimitQueue()
        if ready_queue.costs[limit] > limit.capacity:
            parked.oversized.push(ready_queue)
        elif ready_queue.is_child:
            parked.children.push(ready_queue)
        else:
            parked.ready_queues.push(ready_queue)
        self.moved.add(ready_queue)
        return True

    def _close(self, ready_queue: ReadyQueue) -> None:
        del self._ready_queues[ready_queue.run.row.id][ready_queue.key]
        self.moved.discard(ready_queue)

    def _expected_seconds(self, run: Run, key: ReadyKey) -> float:
        return self.durations.expected(run.row.dag_id, key.task_id) if isinstance(key, TaskKey) else WHOLE_TURN_SECONDS

    def _charge(self, run: Run, lead_id: int, hold: Hold) -> None:
        """Take an attempt's slots. A gang is charged once."""
        if lead_id in (held := self._held[run.row.id]):
            return
        held[lead_id] = hold
        for limit, slots in hold.costs.items():
            limit.used += slots
        if hold.usage:
            hold.usage.add()

    def _new_ready_queue(self, run: Run, key: ReadyKey) -> ReadyQueue:
        seconds = self._expected_seconds(run, key)
        if not isinstance(key, TaskKey):
            # A callback is under no limit, and goes before all its DAG's tasks.
            sched_class, first = SchedulingClass(self._executors[0]), (-math.inf, next(self._order))
            usage = self._accounts.usage(run, None, sched_class)
            return ReadyQueue(run, key, sched_class, usage, run.graph.highest_priority, first, {}, seconds)
        task, row = run.graph.tasks[key.task_id], run.row
        rank = (-row.priority, -task.priority, (row.logical_date or row.run_after).timestamp(), next(self._order))
        spec, memory = task.spec, key.memory
        if key.queue:
            spec = msgspec.structs.replace(spec, queue=key.queue)
        if key.is_probe:
            spec, memory = msgspec.structs.replace(spec, request=ResourceRequest(), pool=DEFAULT_POOL), None
        sched_class = class_of(run, spec, self._executors[0], memory)
        usage, costs = self._accounts.usage(run, spec.pool, sched_class), self.limits.costs(run, spec)
        if key.family:
            sched_class = msgspec.structs.replace(sched_class, family=key.family)
        return ReadyQueue(run, key, sched_class, usage, task.stated_priority, rank, costs, seconds, bool(spec.parent))
