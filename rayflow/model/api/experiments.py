"""Replies about the params, metrics and artifacts of task instances, and about comparing them."""

from dataclasses import dataclass
from typing import Any

from rayflow.model.records import Kind
from rayflow.model.states import TaskState

PARAMS, METRICS = "params.", "metrics."
# The columns that every row has, and those that it has if asked.
IDENTITY = ("run_id", "task_id", "map_index", "user", "tags")
DETAILS = ("label", "parent", "state", "duration", "was_cached", "git_commit", "git_dirty")


@dataclass(slots=True)
class Trial:
    """A task instance that has metrics."""

    run_id: str
    task_id: str
    map_index: int
    # Who started its run. None if no person did.
    user: str | None
    tags: list[str]
    # From its `map_index_template`.
    label: str | None
    # Of a child task: the task instance that submitted it, such as `search[2]`.
    parent: str | None
    state: TaskState | None
    # In seconds, once it has ended.
    duration: float | None
    was_cached: bool
    git_commit: str | None
    git_dirty: bool | None
    # Its run's and, over those, its own.
    params: dict[str, Any]
    # The value at each curve's last step. Null stands for NaN or an infinity.
    metrics: dict[str, float | None]

    def get(self, column: str) -> Any:
        if column.startswith(PARAMS):
            return self.params.get(column.removeprefix(PARAMS))
        if column.startswith(METRICS):
            return self.metrics.get(column.removeprefix(METRICS))
        return getattr(self, column)


@dataclass
class Comparison:
    trials: list[Trial]
    total_entries: int
    # The names that any of the trials has, whether or not it passed the conditions.
    params: list[str]
    metrics: list[str]

    def columns(self, *, details: bool = False) -> list[str]:
        named = [PARAMS + name for name in self.params] + [METRICS + name for name in self.metrics]
        return [*IDENTITY, *(DETAILS if details else ()), *named]

    def rows(self, *, details: bool = False) -> list[dict[str, Any]]:
        """Return a dict for each trial. It has no key for a param or a metric that the trial lacks."""
        fixed = (*IDENTITY, *DETAILS) if details else IDENTITY
        return [
            {name: getattr(trial, name) for name in fixed}
            | {PARAMS + name: value for name, value in trial.params.items()}
            | {METRICS + name: value for name, value in trial.metrics.items()}
            for trial in self.trials
        ]


@dataclass
class Artifact:
    name: str
    kind: Kind
    # In bytes.
    size: int


@dataclass
class InstanceRecords:
    map_index: int
    # Its own, without its run's.
    params: dict[str, Any]
    metrics: dict[str, float | None]
    artifacts: list[Artifact]


@dataclass
class TaskRecords:
    is_mapped: bool
    instances: list[InstanceRecords]
