"""`task_instance_mutation_hook`. The scheduler runs no such code, so the hook is asked ahead, as the file is read."""

from collections.abc import Callable
from copy import copy, deepcopy
from typing import Any, NoReturn

from rayflow.model.dag_spec import UNMAPPED
from rayflow.sdk.definitions.abstract_operator import Task
from rayflow.sdk.definitions.options import WeightRule
from rayflow.sdk.unsupported import warn_of_no_effect

HOOK = "task_instance_mutation_hook"
# What a task instance has from its task, and the hook may change.
MUTABLE = ("queue", "pool", "pool_slots", "priority_weight", "executor", "executor_config", "run_as_user")
# Later retries get the queue of the last of these.
MOST_RETRIES_ASKED = 20


class _NeedsARun(BaseException):
    """An `except Exception` in the hook does not swallow it, which would make the hook answer for no run at all."""


class _NoRun:
    def __getattr__(self, name: str) -> NoReturn:
        raise _NeedsARun("dag_run")

    def __bool__(self) -> NoReturn:
        raise _NeedsARun("dag_run")


NO_RUN = _NoRun()


class InstanceAhead:
    """What is known of a task's instances before there is a run."""

    state = None

    def __init__(self, task: Task, tries_so_far: int) -> None:
        self.task, self.task_id, self.dag_id = task, task.task_id, task.dag_id
        self.operator, self.operator_name = task.task_type, task.operator_name
        self.try_number, self.max_tries = tries_so_far, task.retries
        if not (task.is_mapped or (task.task_group and task.task_group.mapped_group)):
            self.map_index = UNMAPPED
        vars(self).update({name: deepcopy(getattr(task, name)) for name in MUTABLE})

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else _NeedsARun(name)


def mutate_ahead(task: Task, hook: Callable[[InstanceAhead], object]) -> None:
    """Give a task what the hook makes of its first try, and the queues that it chooses for its retries.

    As in Airflow's scheduler, the hook sees the number of tries that have been made, which is 0 before the first.
    """
    try:
        retries = range(1, min(max(int(task.retries or 0), 1), MOST_RETRIES_ASKED) + 1)
        later = [_changes(InstanceAhead(copy(task), tries), hook) for tries in retries]
        first = _changes(InstanceAhead(task, 0), hook)
    except _NeedsARun as needed:
        warn_of_no_effect(f"{HOOK}, where it reads {needed},", "it is asked when the file is read, before any run")
        return
    for name in sorted({name for changes in (first, *later) for name in changes} - {*MUTABLE}):
        warn_of_no_effect(f"{HOOK}, where it sets {name},", f"it can set only {', '.join(MUTABLE)}")
    for name in MUTABLE:
        if name != "queue" and any(changes.get(name) != first.get(name) for changes in later):
            warn_of_no_effect(f"{HOOK}, where it sets {name} for a retry,", "only a retry's queue can differ")
    queues = tuple(str(changes.get("queue", task.queue)) for changes in later)
    for name in first.keys() & {*MUTABLE}:
        setattr(task, name, first[name])
    if "priority_weight" in first:
        task.weight_rule = WeightRule.ABSOLUTE  # That of an instance is final.
    if set(queues) != {task.queue}:
        task._retry_queues = queues


def _changes(instance: InstanceAhead, hook: Callable[[InstanceAhead], object]) -> dict[str, Any]:
    before = vars(instance) | {"executor_config": deepcopy(instance.task.executor_config)}
    hook(instance)
    return {name: value for name, value in vars(instance).items() if name not in before or before[name] != value}
