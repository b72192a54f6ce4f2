"""Setup and teardown tasks: the `with` block that wraps work in them, and the scope of each setup."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from rayflow.model import task_sets
from rayflow.sdk.definitions import definition_context
from rayflow.sdk.definitions.edges import Linkable, Linkables, link, linkables

if TYPE_CHECKING:
    from rayflow.sdk.definitions.abstract_operator import Task


class SetupBlock:
    """Puts the tasks that are made inside `with create() >> delete():` between the two."""

    def __init__(self, tasks: Sequence["Task"]) -> None:
        for task in tasks:
            if not (task.is_setup or task.is_teardown):
                raise ValueError(f"Only a setup or a teardown can open a `with` block, and {task.task_id!r} is neither")
        self._setups = {t for task in tasks for t in (task, *task.upstream_list) if t.is_setup}
        self._teardowns = {t for task in tasks for t in (task, *task.downstream_list) if t.is_teardown}
        # What lies beyond the given tasks belongs to an enclosing block.
        if all(task.is_teardown for task in tasks):
            self._teardowns = set(tasks)
        if all(task.is_setup for task in tasks):
            self._setups = set(tasks)
        self._work: list[Task] = []
        self._of_inner_blocks: set[Task] = set()
        self._follows_airflow = any((dag := task.get_dag()) and dag.airflow_version for task in tasks)
        # Airflow stops noting a block's tasks once an inner block has ended.
        self._work_seen: int | None = None

    def add_task(self, task: Linkables) -> None:
        self._work += [member for item in linkables(task) for member in {*item.roots, *item.leaves}]

    def __enter__(self) -> Self:
        definition_context.setups.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        definition_context.setups.pop()
        if self._follows_airflow:
            self._wrap_as_airflow()
        else:
            self._wrap()

    def _wrap_as_airflow(self) -> None:
        """Airflow joins only the tasks with no edge at all on that side, or else the first and the last one."""
        work = [task for task in self._work[: self._work_seen] if not (task.is_setup or task.is_teardown)]
        link(self._setups, [task for task in work if not task.upstream_task_ids] or work[:1])
        link([task for task in work if not task.downstream_task_ids] or work[-1:], self._teardowns)
        if definition_context.setups:
            outer = definition_context.setups[-1]
            link(outer._setups - self._setups, self._setups - outer._setups)
            link(self._teardowns - outer._teardowns, outer._teardowns - self._teardowns)
            if outer._work_seen is None:
                outer._work_seen = len(outer._work)

    def _wrap(self) -> None:
        work = [task for task in self._work if task not in self._setups and task not in self._teardowns]
        inside = {task.task_id for task in work}
        # As in Airflow, other setups and teardowns are wrapped only when they have a block of their own.
        wrapped = [task for task in work if task in self._of_inner_blocks or not (task.is_setup or task.is_teardown)]
        link(self._setups, [task for task in wrapped if inside.isdisjoint(task.upstream_task_ids)])
        link([task for task in wrapped if inside.isdisjoint(task.downstream_task_ids)], self._teardowns)
        if definition_context.setups:
            definition_context.setups[-1]._work += [*work, *self._setups, *self._teardowns]
            definition_context.setups[-1]._of_inner_blocks |= self._setups | self._teardowns


class SetupList(list[Linkable]):
    """Several setups or teardowns that open one block together, which a plain list cannot."""

    def __enter__(self) -> SetupBlock:
        return SetupBlock([task for item in self for task in item.roots]).__enter__()

    def __exit__(self, *error: object) -> None:
        definition_context.setups[-1].__exit__()


def setups_by_task(ordered: Sequence["Task"]) -> dict[str, tuple[str, ...]]:
    """Return what `TaskSpec.setups` holds, for tasks given with the upstream ones first.

    A task is in a setup's scope when it comes after the setup and before one of its teardowns, if it has any.
    """
    setups = [task for task in ordered if task.is_setup]
    if not setups:
        return {}
    tasks, setup_ids = {task.task_id: task for task in ordered}, [setup.task_id for setup in setups]
    bit = task_sets.bits_of(setup_ids)
    endless = sum(bit[s.task_id] for s in setups if not any(task.is_teardown for task in s.downstream_list))

    def direct(task: "Task") -> int:
        return sum(bit.get(task_id, 0) for task_id in task.upstream_task_ids)

    started = task_sets.reachable(tasks, lambda name: tasks[name].upstream_task_ids, bit)
    ended_by = {task.task_id: direct(task) for task in ordered if task.is_teardown}
    to_end = task_sets.reachable(reversed(tasks), lambda name: tasks[name].downstream_task_ids, ended_by)
    found = {}
    for task in ordered:
        in_scope = started[task.task_id] & (to_end[task.task_id] | endless) & ~direct(task)
        mask = direct(task) if task.is_teardown else in_scope
        found[task.task_id] = tuple(sorted(task_sets.members(mask, setup_ids)))
    return found
