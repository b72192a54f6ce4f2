"""A DAG version, indexed for scheduling. All its runs share one graph."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

from rayflow.model import task_sets
from rayflow.model.dag_spec import CombinedLength, DagSpec, Length, TaskSpec, ValueLength, ValueRef
from rayflow.model.states import TriggerRule

DEFAULT_WEIGHT = 1


@dataclass(slots=True, eq=False)
class Task:
    """A task with its links to the others, in both directions."""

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
        for task in self.tasks.values():
            for name in task.spec.upstream:
                self.tasks[name].downstream.append(task.spec.task_id)
        scopes = self._teardown_scopes()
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

    def with_children(self, specs: Iterable[TaskSpec]) -> "Graph":
        """The graph of one run that has these child tasks. Those whose parent the DAG no longer has are left out."""
        graph = copy.copy(self)
        tasks = graph.tasks = dict(self.tasks)
        # A child's id begins with its parent's, so parents come first.
        for spec in sorted(specs, key=lambda spec: spec.task_id):
            is_taken = spec.task_id in tasks and tasks[spec.task_id].spec.parent is None
            if (parent := tasks.get(spec.parent or "")) and not is_taken:
                # Before its parent's other instances, which would only add to those that wait.
                priority = parent.priority + max(spec.priority_weight, 1)
                stated = parent.stated_priority if spec.priority_weight == DEFAULT_WEIGHT else spec.priority_weight
                tasks[spec.task_id] = Task(spec, priority, stated, counts_for_run=False)
        return graph

    def ancestors(self, task_id: str) -> list[Task]:
        """A child task's parent, that one's parent, and so on up to a task of the DAG."""
        parent = self.tasks[task_id].spec.parent
        return [self.tasks[parent], *self.ancestors(parent)] if parent else []

    def owner_of(self, task_id: str) -> Task | None:
        """The task of the DAG that has this id, or that this child task descends from."""
        task = self.tasks.get(task_id)
        return self.ancestors(task_id)[-1] if task and task.spec.parent else task

    def _link(self, task: Task) -> None:
        spec = task.spec
        refs = list(_value_refs(spec.expansion))
        task.sources = tuple(dict.fromkeys(ref.task_id for ref in refs))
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

    def _ancestors(self, bits: dict[str, int]) -> dict[str, int]:
        return task_sets.reachable(self.tasks, lambda name: self.tasks[name].spec.upstream, bits)

    def _descendants(self, bits: dict[str, int]) -> dict[str, int]:
        return task_sets.reachable(reversed(self.tasks), lambda name: self.tasks[name].downstream, bits)

    def _teardown_scopes(self) -> dict[str, list[str]]:
        """For each teardown, the tasks between its setups and itself. One without setups has all its ancestors."""
        rule = TriggerRule.ALL_DONE_SETUP_SUCCESS
        teardowns = [task for task in self.spec.tasks if task.is_teardown and task.trigger_rule is rule]
        if not teardowns:
            return {}
        names, bits = list(self.tasks), task_sets.bits_of(self.tasks)
        ancestors, descendants = self._ancestors(bits), self._descendants(bits)
        scopes = {}
        for teardown in teardowns:
            scope = ancestors[teardown.task_id]
            if teardown.setups:
                scope &= reduce(or_, (descendants[name] for name in teardown.setups))
            scopes[teardown.task_id] = task_sets.members(scope, names)
        return scopes

    def _set_priorities(self) -> None:
        """Add to each task's weight those of the relatives that its `weight_rule` names."""
        bits, with_weight = task_sets.bits_of(self.tasks), defaultdict[int, int](int)
        for name, task in self.tasks.items():
            task.priority = task.stated_priority = task.spec.priority_weight
            with_weight[task.spec.priority_weight] |= bits[name]
        for rule, find_relatives in (("downstream", self._descendants), ("upstream", self._ancestors)):
            if tasks := [task for task in self.tasks.values() if task.spec.weight_rule == rule]:
                relatives = find_relatives(bits)
                for task in tasks:
                    _add_weights(task, relatives[task.spec.task_id], with_weight)


def _add_weights(task: Task, relatives: int, with_weight: dict[int, int]) -> None:
    counts = {weight: (relatives & mask).bit_count() for weight, mask in with_weight.items()}
    task.priority += sum(weight * count for weight, count in counts.items())
    weights = {task.spec.priority_weight, *(weight for weight, count in counts.items() if count)}
    task.stated_priority = max(weights - {DEFAULT_WEIGHT}, default=DEFAULT_WEIGHT)


def _value_refs(length: Length | None) -> Iterator[ValueRef]:
    if isinstance(length, ValueLength):
        yield length.source
    elif isinstance(length, CombinedLength):
        for part in length.parts:
            yield from _value_refs(part)
