"""A run in memory: its rows, and the counters that make an event cost only the edges it touches."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator

from rayflow.core.changes import Changes
from rayflow.core.runs.graph import Graph, Task
from rayflow.core.runs.kept_values import Allowance, KeptValues
from rayflow.core.runs.transitions import OVERRIDES, TRANSITIONS, IllegalTransitionError
from rayflow.core.runs.trigger_rules import BIT, PENDING, SKIPPED, Tally
from rayflow.model.dag_spec import TaskSpec, instance_name
from rayflow.model.protocol.callbacks import CallbackRequest
from rayflow.model.rows import AttemptRow, ChildRow, InstanceRow, RunRow
from rayflow.model.states import FINISHED, IN_FLIGHT, SUSPENDED, TaskState


class TaskRunState:
    """One task within one run."""

    __slots__ = (
        "cache_misses",
        "instances",
        "is_expanded",
        "is_past_met",
        "obstacle",
        "own",
        "setups",
        "spec",
        "task",
        "upstream",
        "values",
        "waiting",
    )

    def __init__(self, task: Task, allowance: Allowance) -> None:
        self.task = task
        self.spec = task.spec
        self.instances: dict[int, InstanceRow] = {}
        # How many of them have no state yet.
        self.waiting = 0
        self.own = Tally()
        # These two leave out the tasks of the same mapped group, which count index by index.
        self.upstream = Tally()
        self.setups = Tally() if task.spec.setups else None
        self.values = {key: KeptValues(allowance) for key in task.needed_keys}
        # Whether the number of its instances is known to be right. After a clear, its input may have another length.
        self.is_expanded = task.spec.expansion is None
        # Why no worker can be had for it, as last seen.
        self.obstacle: str | None = None
        # The map indexes that a probe has looked up in vain.
        self.cache_misses: set[int] = set()
        # Whether the previous run lets it go ahead. None until that has been asked.
        self.is_past_met: bool | None = None if task.spec.depends_on_past else True

    @property
    def is_finished(self) -> bool:
        return not self.own.states & PENDING


class Run:
    """A DAG run with its task instances and its unfinished attempts."""

    def __init__(
        self,
        row: RunRow,
        graph: Graph,
        instances: Iterable[InstanceRow],
        attempts: Iterable[AttemptRow] = (),
        children: Iterable[ChildRow] = (),
    ) -> None:
        self.row = row
        self.graph = graph
        # Only the unfinished ones, by id. And those of each gang, by its id.
        self.attempts: dict[int, AttemptRow] = {}
        self._gangs: dict[int, list[AttemptRow]] = {}
        for attempt in attempts:
            self.add_attempt(attempt)
        # How often each callback has been ordered again, since its node was lost.
        self.callback_retries = Counter[CallbackRequest]()
        self.everything = Tally()
        # Whose dependencies to look at again: one instance of a task or, for None, all of them.
        self.to_review: deque[tuple[TaskRunState, int | None]] = deque()
        rows = [instance for instance in instances if instance.task_id in graph.tasks]
        allowance = Allowance()
        self.task_runs = {
            name: TaskRunState(graph.tasks[name], allowance) for name in dict.fromkeys(row.task_id for row in rows)
        }
        for instance in rows:
            self.add(instance)
        # Both are by task id and map index: the child's own, and its parent's followed by its key.
        self.children: dict[tuple[str, int], ChildRow] = {}
        self.children_by_parent: dict[tuple[str, int], dict[str, ChildRow]] = {}
        for child in children:
            if self.instance(child.task_id, child.map_index) and graph.tasks[child.task_id].spec.parent:
                self.add_child(child)

    def instance(self, task_id: str, map_index: int) -> InstanceRow | None:
        task_run = self.task_runs.get(task_id)
        return task_run.instances.get(map_index) if task_run else None

    def instances(self) -> Iterator[InstanceRow]:
        for task_run in self.task_runs.values():
            yield from task_run.instances.values()

    def unfinished_instances(self) -> Iterator[InstanceRow]:
        task_runs = (task_run for task_run in self.task_runs.values() if not task_run.is_finished)
        return (
            instance
            for task_run in task_runs
            for instance in task_run.instances.values()
            if instance.state not in FINISHED
        )

    def put_child_task(self, spec: TaskSpec) -> None:
        """Add a child task, or give one other options."""
        self.graph = self.graph.with_children([spec])
        task = self.graph.tasks[spec.task_id]
        task_run = self.task_runs.setdefault(spec.task_id, TaskRunState(task, Allowance()))
        task_run.task, task_run.spec = task, spec

    def add_child(self, child: ChildRow) -> None:
        self.children[child.task_id, child.map_index] = child
        if child.key:
            self.children_by_parent.setdefault((child.parent_task_id, child.parent_map_index), {})[child.key] = child

    def children_of(self, parent: InstanceRow) -> list[InstanceRow]:
        rows = self.children_by_parent.get((parent.task_id, parent.map_index), {}).values()
        return [self.task_runs[row.task_id].instances[row.map_index] for row in rows]

    def parent_of(self, instance: InstanceRow) -> InstanceRow | None:
        child = self.children.get((instance.task_id, instance.map_index))
        return self.instance(child.parent_task_id, child.parent_map_index) if child else None

    def ends_with_parent(self, instance: InstanceRow) -> bool:
        """Whether it is the child of an unfinished task instance, so that stopping that one stops it."""
        return (parent := self.parent_of(instance)) is not None and parent.state not in FINISHED

    def family_of(self, instance: InstanceRow) -> str:
        """A name that a task instance of the DAG shares with all its descendants."""
        while parent := self.parent_of(instance):
            instance = parent
        return f"{self.row.id} {instance_name(instance.task_id, instance.map_index)}"

    def add_attempt(self, attempt: AttemptRow) -> None:
        self.attempts[attempt.id] = attempt
        if attempt.rank is not None:
            self._gangs.setdefault(attempt.lead_id, []).append(attempt)

    def remove_attempt(self, attempt: AttemptRow) -> None:
        del self.attempts[attempt.id]
        if attempt.rank is not None:
            self._gangs[attempt.lead_id].remove(attempt)
            if not self._gangs[attempt.lead_id]:
                del self._gangs[attempt.lead_id]

    def is_in_flight(self, lead_id: int) -> bool:
        """Whether an attempt, or any rank of a gang, has yet to end."""
        return lead_id in self.attempts or lead_id in self._gangs

    def attempts_of(self, instance: InstanceRow) -> list[AttemptRow]:
        """Its unfinished attempt or, for a gang, those of its ranks."""
        if instance.attempt_id in self._gangs:
            return list(self._gangs[instance.attempt_id])
        return [self.attempts[instance.attempt_id]] if instance.attempt_id in self.attempts else []

    def instance_of(self, attempt: AttemptRow) -> InstanceRow | None:
        """The task instance that is waiting for this attempt, unless it has moved on."""
        instance = self.instance(attempt.task_id, attempt.map_index)
        if instance and instance.attempt_id == attempt.lead_id and instance.state in IN_FLIGHT:
            return instance
        return None

    def stopped(self) -> list[InstanceRow]:
        """The instances that are skipped only because the run was stopped."""
        task_runs = (task_run for task_run in self.task_runs.values() if task_run.own.states & SKIPPED)
        return [instance for task_run in task_runs for instance in task_run.instances.values() if instance.was_stopped]

    def still_stopping(self, teardown: TaskRunState, map_index: int) -> list[AttemptRow]:
        """The attempts in a teardown's scope that have been given a state from outside, and have yet to end."""
        return [
            attempt
            for attempt in self.attempts.values()
            if attempt.callback is None
            and (task := self.graph.owner_of(attempt.task_id))
            and teardown.spec.task_id in task.awaited_by
            and (
                attempt.map_index == map_index
                or attempt.task_id != task.spec.task_id
                or not task.aligned_with(teardown.task)
            )
        ]

    def needs_probe(self, instance: InstanceRow) -> bool:
        """Whether to look for an earlier result before waiting for resources that reusing it would not need."""
        task_run = self.task_runs[instance.task_id]
        if not (task_run.spec.policy.cache or self.row.resumed_from):
            return False
        if instance.clears or instance.first_start or instance.map_index in task_run.cache_misses:
            return False
        request = task_run.spec.request
        # Outside its own environment, a task's key could not be worked out. A gang has no other way to a hit.
        return bool(request.num_workers or (request.amounts and not request.runtime_env))

    def present(self, task_ids: Iterable[str]) -> list[TaskRunState]:
        """Those of the tasks that this run has."""
        return [self.task_runs[name] for name in task_ids if name in self.task_runs]

    def add(self, instance: InstanceRow) -> None:
        task_run = self.task_runs[instance.task_id]
        task_run.instances[instance.map_index] = instance
        if instance.state is None:
            task_run.waiting += 1
        self._count(task_run, 0, BIT[instance.state])

    def remove(self, instance: InstanceRow) -> None:
        task_run = self.task_runs[instance.task_id]
        del task_run.instances[instance.map_index]
        if instance.state is None:
            task_run.waiting -= 1
        self._count(task_run, BIT[instance.state], 0)

    def set_state(
        self, instance: InstanceRow, state: TaskState | None, changes: Changes, reason: str | None = None
    ) -> None:
        """Move a task instance on, as `transitions.py` allows."""
        if state not in TRANSITIONS[instance.state]:
            raise IllegalTransitionError(instance.task_id, instance.state, state)
        self._change_state(instance, state, changes, reason)

    def override_state(
        self, instance: InstanceRow, state: TaskState | None, changes: Changes, reason: str | None = None
    ) -> None:
        """Give a task instance a state from outside, whichever it has."""
        if state not in OVERRIDES:
            raise IllegalTransitionError(instance.task_id, instance.state, state)
        self._change_state(instance, state, changes, reason)

    def _change_state(
        self, instance: InstanceRow, state: TaskState | None, changes: Changes, reason: str | None
    ) -> None:
        task_run, old = self.task_runs[instance.task_id], instance.state
        instance.state, instance.reason, instance.was_stopped = state, reason, None
        if old is None:
            task_run.waiting -= 1
        if state is None:
            task_run.waiting += 1
        changes.save(instance)
        if old in SUSPENDED:
            changes.delete_trigger(instance)
        if old is None and state in (TaskState.SKIPPED, TaskState.UPSTREAM_FAILED) and instance.try_number:
            # It was cleared and will not run again, so nothing must take its earlier values for new ones.
            self.drop_values(instance, changes)
        if state is TaskState.REMOVED:
            # People can still read its values, but no task is given them.
            self._forget_values(instance)
        if state in FINISHED:
            instance.start_date = instance.start_date or changes.now
            instance.end_date = instance.end_date or changes.now
            instance.due_at = instance.resumption = instance.gang_outcome = None
            if self.children:
                self._stop_children(instance, changes)
        if BIT[old] != BIT[state]:
            self._count(task_run, BIT[old], BIT[state])
            if task_run.spec.mapped_group:
                for follower in self.present((*task_run.task.awaited_by, *task_run.task.set_up)):
                    if follower.task.aligned_with(task_run.task):
                        self.to_review.append((follower, instance.map_index))

    def _stop_children(self, parent: InstanceRow, changes: Changes) -> None:
        reason = f"Its parent, {instance_name(parent.task_id, parent.map_index)}, had ended as {parent.state}."
        for child in self.children_of(parent):
            if child.state not in FINISHED:
                changes.stops += self.attempts_of(child)
                self.override_state(child, TaskState.SKIPPED, changes, reason)

    def drop_values(self, instance: InstanceRow, changes: Changes) -> None:
        changes.delete_values(instance)
        self._forget_values(instance)

    def _forget_values(self, instance: InstanceRow) -> None:
        for kept in self.task_runs[instance.task_id].values.values():
            kept.drop(instance.map_index)

    def _count(self, task_run: TaskRunState, old: int, new: int) -> None:
        before = task_run.own.states
        if not task_run.own.replace(old, new):
            return
        after, task = task_run.own.states, task_run.task
        self.everything.replace(before, after)
        for follower in self.present(task.awaited_by):
            if not follower.task.aligned_with(task) and follower.upstream.replace(before, after):
                self.to_review.append((follower, None))
        for follower in self.present(task.set_up):
            if follower.setups and not follower.task.aligned_with(task) and follower.setups.replace(before, after):
                self.to_review.append((follower, None))
        if task.expands and task_run.is_finished:
            self.to_review.extend((follower, None) for follower in self.present(task.expands))

    def upstream_states(self, task_run: TaskRunState, map_index: int) -> tuple[int, int]:
        """The states that occur among an instance's upstream tasks, and among its setups."""
        upstream, setups = task_run.upstream.states, task_run.setups.states if task_run.setups else 0
        if task_run.spec.mapped_group:
            upstream |= self._aligned_states(task_run, task_run.task.awaited, map_index)
            setups |= self._aligned_states(task_run, task_run.spec.setups, map_index)
        return upstream, setups

    def _aligned_states(self, task_run: TaskRunState, task_ids: Iterable[str], map_index: int) -> int:
        states = 0
        for other in self.present(task_ids):
            if other.task.aligned_with(task_run.task) and map_index in other.instances:
                states |= BIT[other.instances[map_index].state]
        return states
