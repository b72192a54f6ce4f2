"""Setup and teardown tasks: the `with` block that wraps work in them, and the scope of each setup."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from rayflow.sdk.definitions import definition_context
from rayflow.sdk.definitions.edges import Linkables, link, linkables

if TYPE_CHECKING:
    from rayflow.sdk.definitions.abstract_operator import Task


class SetupBlock:
    """`with create() >> delete():` puts the tasks made inside it between the two."""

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

    def add_task(self, task: Linkables) -> None:
        self._work += [member for item in linkables(task) for member in {*item.roots, *item.leaves}]

    def __enter__(self) -> Self:
        definition_context.setups.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        definition_context.setups.pop()
        work = [task for task in self._work if task not in self._setups and task not in self._teardowns]
        inside = {task.task_id for task in work}
        # As in Airflow, other setups and teardowns are wrapped only when they have a block of their own.
        wrapped = [task for task in work if task in self._of_inner_blocks or not (task.is_setup or task.is_teardown)]
        link(self._setups, [task for task in wrapped if inside.isdisjoint(task.upstream_task_ids)])
        link([task for task in wrapped if inside.isdisjoint(task.downstream_task_ids)], self._teardowns)
        if definition_context.setups:
            definition_context.setups[-1]._work += [*work, *self._setups, *self._teardowns]
            definition_context.setups[-1]._of_inner_blocks |= self._setups | self._teardowns


def setups_by_task(ordered: Sequence["Task"]) -> dict[str, tuple[str, ...]]:
    """What `TaskSpec.setups` holds, for tasks given with the upstream ones first.

    A task is in a setup's scope when it comes after the setup and before one of its teardowns, if it has any.
    """
    setups = [task for task in ordered if task.is_setup]
    if not setups:
        return {}
    # Sets of setups are bit masks, so that passing them along every edge stays cheap.
    bit = {setup.task_id: 1 << index for index, setup in enumerate(setups)}
    endless = sum(bit[s.task_id] for s in setups if not any(task.is_teardown for task in s.downstream_list))

    def direct(task: "Task") -> int:
        return sum(bit.get(task_id, 0) for task_id in task.upstream_task_ids)

    def spread(tasks: Any, neighbours: str, own: dict[str, int]) -> dict[str, int]:
        reached: dict[str, int] = {}
        for task in tasks:
            reached[task.task_id] = 0
            for other in getattr(task, neighbours):
                reached[task.task_id] |= reached[other] | own.get(other, 0)
        return reached

    started = spread(ordered, "upstream_task_ids", bit)
    to_end = spread(reversed(ordered), "downstream_task_ids", {t.task_id: direct(t) for t in ordered if t.is_teardown})
    found = {}
    for task in ordered:
        in_scope = started[task.task_id] & (to_end[task.task_id] | endless) & ~direct(task)
        mask, names = direct(task) if task.is_teardown else in_scope, []
        while mask:
            names.append(setups[mask.bit_length() - 1].task_id)
            mask ^= 1 << (mask.bit_length() - 1)
        found[task.task_id] = tuple(sorted(names))
    return found
