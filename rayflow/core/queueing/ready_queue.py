"""Work that is ready to start."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from msgspec import Struct

from rayflow.core.queueing.accounts import Level, Usage
from rayflow.core.queueing.limits import ConcurrencyLimit, SlotCosts
from rayflow.core.runs.run import Run
from rayflow.model.protocol.cluster import SchedulingClass
from rayflow.model.rows import AttemptRow, InstanceRow
from rayflow.model.states import TaskState

# Lower goes first. No two ready queues have the same rank.
Rank = tuple[float, ...]
Place = tuple[Any, ...]


class TaskKey(Struct, frozen=True, gc=False):
    """Those of a task's instances that ask for the same."""

    task_id: str
    # In place of the task's own request, after running out of memory.
    memory: int | None
    is_probe: bool
    # As in `SchedulingClass`.
    family: str | None = None
    # In place of the task's own, for a retry that a policy moves.
    queue: str | None = None


class CallbackKey(Struct, frozen=True, gc=False):
    row_id: int


ReadyKey = TaskKey | CallbackKey
Ready = Mapping[ReadyKey, list[InstanceRow | AttemptRow]]


def by_ready_queue(run: Run, items: Iterable[InstanceRow | AttemptRow]) -> Ready:
    """Group scheduled task instances and callbacks as `Admission.add` takes them."""
    ready = defaultdict[ReadyKey, list[InstanceRow | AttemptRow]](list)
    for item in items:
        if isinstance(item, InstanceRow):
            is_probe = run.needs_probe(item)
            family = run.family_of(item) if run.children and not is_probe and _may_borrow(run, item) else None
            spec = run.task_runs[item.task_id].spec
            queue = spec.queue_of(item.try_number) if spec.retry_queues else None
            ready[TaskKey(item.task_id, item.memory, is_probe, family, queue)].append(item)
        else:
            ready[CallbackKey(item.id)].append(item)
    return ready


def _may_borrow(run: Run, instance: InstanceRow) -> bool:
    """Whether it needs resources, and an ancestor may hold some."""
    needs_some = instance.memory or run.task_runs[instance.task_id].spec.request.amounts
    ancestors = run.graph.ancestors(instance.task_id)
    return bool(needs_some) and any(task.spec.request.amounts or task.spec.policy.max_memory for task in ancestors)


class Holder(Protocol):
    """Where a ready queue waits, which is always a `FairQueue`."""

    def remove(self, ready_queue: "ReadyQueue") -> None: ...


@dataclass(slots=True, eq=False)
class ReadyQueue:
    """The scheduled instances of one task in one run, or one callback."""

    run: Run
    key: ReadyKey
    sched_class: SchedulingClass
    usage: Usage
    # The first counts against other DAGs, and the second within its own.
    priority: int
    rank: Rank
    costs: SlotCosts
    # What a turn for one of its items is expected to cost.
    seconds: float
    is_child: bool = False
    items: deque[InstanceRow | AttemptRow] = field(default_factory=deque)
    queue: Holder | None = None

    def has_work(self) -> bool:
        """Whether an item is still scheduled. Those at the front that have moved on are dropped."""
        while self.items and self.items[0].state is not TaskState.SCHEDULED:
            self.items.popleft()
        return bool(self.items)

    @property
    def name(self) -> str:
        row = self.run.row
        return f"{row.dag_id}.{self.key.task_id if isinstance(self.key, TaskKey) else 'a callback'} ({row.run_id})"

    def room_at(self, limit: ConcurrencyLimit) -> float:
        return round(limit.room + limit.lent, 4) if self.is_child else limit.room

    @property
    def blocking_limit(self) -> ConcurrencyLimit | None:
        """The limit that holds it back, if any does."""
        for limit, slots in self.costs.items():
            if self.room_at(limit) < slots:
                return limit
        return None

    def place_among(self, level: Level) -> Place:
        """Its place among the best ready queues of the accounts at a level, below the same account."""
        usage = self.usage
        turn = (usage.account if level is Level.DAG else usage.account.above[level]).last_turn + self.seconds
        if level is Level.TEAM:  # No priority counts against another team.
            return usage.of_team.in_flight, turn, self.rank
        in_flight = usage.of_user.in_flight if level is Level.USER else usage.in_flight
        return -self.run.row.priority, -self.priority, in_flight, turn, self.rank
