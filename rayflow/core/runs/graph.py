"""A DAG version, indexed for scheduling. All its runs share one graph."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

from rayflow.model.dag_spec import CombinedLength, DagSpec, Length, TaskSpec, ValueLength, ValueRef
from rayflow.model.states import TriggerRule

DEFAULT_WEIGHT = 1


@dataclass(slots=True, eq=False)
class Task:
    spec: TaskSpec
    priority: int = 0
    # What counts against other DAGs. A sum would put every long DAG before every short one, though nobody said so.
    stated_priority: int = DEFAULT_WEIGHT
    # The tasks whose values give the number of its instances.
    sources: tuple[str, ...] = ()
    downstream: list[str] = field(default_factory=list)
    # The tasks whose states its trigger rule counts: those upstream and, for a teardown, all the work in its scope.
    awaited: tuple[str, ...] = ()
    # Who has to know when it changes state.
    awaited_by: list[str] = field(default_factory=list)
    set_up: list[str] = field(default_factory=list)
    expands: list[str] = field(default_factory=list)
    # Keys of its values that other tasks are known to need.
    needed_keys: set[str] = field(default_factory=set)
    # Whether its failure can fail the run.
    counts_for_run: bool = True

    def aligned_with(self, other: "Task") -> bool:
        """Whether only instances with equal map indexes depend on each other."""
        return self.spec.mapped_group is not None and self.spec.mapped_group == other.spec.mapped_group


class Graph:
    def __init__(self, spec: DagSpec, max_map_length: float = math.inf) -> None:
        self.spec = spec
        self.max_map_length = max_map_length
        self.header = spec.header
        self.tasks = {task.task_id: Task(task) for task in spec.tasks}
        self.mapped_groups: dict[str, list[str]] = defaultdict(list)
        scopes = _teardown_scopes(spec.tasks)
        for task in self.tasks.values():
            task.awaited = tuple(dict.fromkeys((*task.spec.upstream, *scopes.get(task.spec.task_id, ()))))
            self._link(task)
        for task in self.tasks.values():
            task.counts_for_run = not task.spec.is_teardown or task.spec.on_failure_fail_dagrun
        if not any(task.counts_for_run for task in self.tasks.values()):
            for task in self.tasks.values():
                task.counts_for_run = not task.downstream
        self._set_priorities()
        self.highest_priority = max((task.stated_priority for task in self.tasks.values()), default=DEFAULT_WEIGHT)

    def _link(self, task: Task) -> None:
        spec = task.spec
        refs = list(_value_refs(spec.expansion))
        task.sources = tuple(dict.fromkeys(ref.task_id for ref in refs))
        for name in spec.upstream:
            self.tasks[name].downstream.append(spec.task_id)
        for name in task.awaited:
            self.tasks[name].awaited_by.append(spec.task_id)
        for name in spec.setups:
            self.tasks[name].set_up.append(spec.task_id)
        for name in task.sources:
            self.tasks[name].expands.append(spec.task_id)
        for ref in (*refs, *spec.inputs):
            if ref.task_id in self.tasks:
                self.tasks[ref.task_id].needed_keys.add(ref.key)
        if spec.mapped_group:
            self.mapped_groups[spec.mapped_group].append(spec.task_id)

    def _set_priorities(self) -> None:
        tasks = list(self.tasks.values())
        for task in tasks:
            task.priority = task.stated_priority = task.spec.priority_weight
        _add_weights_of_relatives("downstream", tasks[::-1], lambda task: task.downstream)
        _add_weights_of_relatives("upstream", tasks, lambda task: task.spec.upstream)


def _teardown_scopes(tasks: Sequence[TaskSpec]) -> dict[str, list[str]]:
    """For each teardown, the tasks between its setups and itself. One without setups has all that comes before it."""
    teardowns = [task for task in tasks if task.trigger_rule is TriggerRule.ALL_DONE_SETUP_SUCCESS and task.is_teardown]
    if not teardowns:
        return {}
    # Sets of tasks are bit masks, or a long chain would be slow.
    bit = {task.task_id: 1 << position for position, task in enumerate(tasks)}
    before, after = dict.fromkeys(bit, 0), dict.fromkeys(bit, 0)
    for task in tasks:
        for name in task.upstream:
            before[task.task_id] |= before[name] | bit[name]
    for task in reversed(tasks):
        for name in task.upstream:
            after[name] |= after[task.task_id] | bit[task.task_id]
    scopes: dict[str, list[str]] = defaultdict(list)
    for task in teardowns:
        scope = before[task.task_id] & (reduce(or_, (after[name] for name in task.setups)) if task.setups else ~0)
        while scope:
            position = scope.bit_length() - 1
            scopes[task.task_id].append(tasks[position].task_id)
            scope ^= 1 << position
    return scopes


def _value_refs(length: Length | None) -> Iterator[ValueRef]:
    if isinstance(length, ValueLength):
        yield length.source
    elif isinstance(length, CombinedLength):
        for part in length.parts:
            yield from _value_refs(part)


def _add_weights_of_relatives(rule: str, tasks: list[Task], neighbours: Callable[[Task], Sequence[str]]) -> None:
    """`tasks` lists each task after its neighbours. Sets of tasks are bit masks, or a long chain would be slow."""
    if not any(task.spec.weight_rule == rule for task in tasks):
        return
    with_weight: dict[int, int] = defaultdict(int)
    closure: dict[str, int] = {}
    for position, task in enumerate(tasks):
        relatives = 0
        for name in neighbours(task):
            relatives |= closure[name]
        if task.spec.weight_rule == rule:
            counts = {weight: (relatives & mask).bit_count() for weight, mask in with_weight.items()}
            task.priority += sum(weight * count for weight, count in counts.items())
            weights = {task.spec.priority_weight, *(weight for weight, count in counts.items() if count)}
            task.stated_priority = max(weights - {DEFAULT_WEIGHT}, default=DEFAULT_WEIGHT)
        closure[task.spec.task_id] = relatives | 1 << position
        with_weight[task.spec.priority_weight] |= 1 << position
