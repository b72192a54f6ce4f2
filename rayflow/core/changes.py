"""What the core's steps produce: rows to write in one transaction, and effects to carry out after it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from rayflow.core.timers import Timer
from rayflow.model.assets import AssetUpdate, EventSource
from rayflow.model.rows import (
    AttemptRow,
    ChildRow,
    ChildTaskRow,
    InstanceRow,
    MetricRow,
    QuestionRow,
    RunRow,
    TriggerRow,
    XComRow,
)

InstanceKey = tuple[int, str, int]


def key_of(row: InstanceRow | AttemptRow | XComRow) -> InstanceKey:
    return row.run, row.task_id, row.map_index


class OverBudgetError(Exception):
    """A step would change more task instances than the pass allows. It has changed nothing yet."""


@dataclass(slots=True)
class Changes:
    """Collects what steps do to a run. The steps themselves touch nothing but memory."""

    now: datetime
    # From `callbacks.placeholder_ids`.
    callback_ids: Iterator[int]
    # `advance.settle` stops short of a step that would change more instances than this in all.
    most_instances: float = math.inf

    # Deletions are carried out first.
    deleted_instances: list[InstanceKey] = field(default_factory=list)
    deleted_attempts: list[int] = field(default_factory=list)
    deleted_values: list[InstanceKey] = field(default_factory=list)
    # Each with its run.
    deleted_triggers: dict[int, int] = field(default_factory=dict)
    runs: dict[int, RunRow] = field(default_factory=dict)
    instances: dict[InstanceKey, InstanceRow] = field(default_factory=dict)
    attempts: dict[int, AttemptRow] = field(default_factory=dict)
    values: dict[InstanceKey, dict[str, XComRow]] = field(default_factory=dict)
    triggers: dict[int, TriggerRow] = field(default_factory=dict)
    child_tasks: dict[tuple[int, str], ChildTaskRow] = field(default_factory=dict)
    children: dict[InstanceKey, ChildRow] = field(default_factory=dict)
    questions: list[QuestionRow] = field(default_factory=list)
    metrics: list[MetricRow] = field(default_factory=list)
    asset_updates: list[tuple[AssetUpdate, EventSource]] = field(default_factory=list)

    # A crash loses these, so `advance.resume` can work each of them out again from the rows.
    ready: list[InstanceRow | AttemptRow] = field(default_factory=list)
    timers: list[Timer] = field(default_factory=list)
    stops: list[AttemptRow] = field(default_factory=list)
    # The tasks, by run, that need to know how they fared in the run before.
    depends_on_past_checks: list[tuple[int, str]] = field(default_factory=list)

    def afford(self, instances: int) -> None:
        if len(self.instances) + instances > self.most_instances:
            raise OverBudgetError

    def save(self, instance: InstanceRow) -> None:
        self.instances[instance.run, instance.task_id, instance.map_index] = instance

    def wake_when_due(self, instance: InstanceRow) -> None:
        if instance.due_at:
            self.timers.append(Timer(instance.due_at, instance.run, instance))

    def delete_instance(self, instance: InstanceRow) -> None:
        self.instances.pop(key_of(instance), None)
        self.deleted_instances.append(key_of(instance))

    def delete_attempt(self, attempt: AttemptRow) -> None:
        self.attempts.pop(attempt.id, None)
        self.deleted_attempts.append(attempt.id)

    def delete_values(self, instance: InstanceRow) -> None:
        self.values.pop(key_of(instance), None)
        self.deleted_values.append(key_of(instance))

    def delete_trigger(self, instance: InstanceRow) -> None:
        assert instance.attempt_id is not None
        self.triggers.pop(instance.attempt_id, None)
        self.deleted_triggers[instance.attempt_id] = instance.run

    @property
    def has_writes(self) -> bool:
        return bool(self.instances or self.attempts or self.runs or self.values or self.deleted_attempts)


def rows_of_all(parts: Sequence[Changes]) -> Changes:
    """What is to be written for several runs, without the effects."""
    if len(parts) == 1:
        return parts[0]
    whole = Changes(parts[0].now, iter(()))
    for part in parts:
        whole.deleted_instances += part.deleted_instances
        whole.deleted_attempts += part.deleted_attempts
        whole.deleted_values += part.deleted_values
        whole.deleted_triggers |= part.deleted_triggers
        whole.runs |= part.runs
        whole.instances |= part.instances
        whole.attempts |= part.attempts
        whole.values |= part.values
        whole.triggers |= part.triggers
        whole.child_tasks |= part.child_tasks
        whole.children |= part.children
        whole.questions += part.questions
        whole.metrics += part.metrics
        whole.asset_updates += part.asset_updates
    return whole
