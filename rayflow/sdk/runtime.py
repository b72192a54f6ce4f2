"""How DAG code reaches the world. Whoever loads or runs that code supplies a runtime."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from rayflow.model.assets import AssetRef, AssetSpec
from rayflow.model.protocol.children import ChildRequest, ChildResponse
from rayflow.model.protocol.resume import EarlierRun
from rayflow.model.protocol.task_queries import DagOutline, EventFilter, RunFilter, SeenEvent, SeenInstance, StateOwner
from rayflow.model.protocol.work import (
    ConnectionRecord,
    CurveEnd,
    InstanceSummary,
    Metric,
    Order,
    Pushed,
    RunRequest,
    RunSummary,
)
from rayflow.model.records import Records
from rayflow.sdk.child_keys import ChildKeys
from rayflow.storage.sealed_values import SealingStorage


class WorkingFolder(NamedTuple):
    """Where an attempt starts, within its own copy of its snapshot."""

    # With links resolved, as is `root`.
    path: Path
    # The top of the copy. None in `dag.test()`, which has no snapshot and works in its caller's folder.
    root: Path | None = None
    # A link to `root`. `__file__`, `sys.path` and PYTHONPATH go through it, since they outlast the attempt.
    alias: Path | None = None
    # Where its modules are found before installed ones.
    import_paths: tuple[str, ...] = ()

    @property
    def spellings(self) -> list[str]:
        """Each way of writing the top of the copy, the longest first."""
        return sorted({str(one) for one in (self.root, self.alias) if one}, key=len, reverse=True)

    @property
    def is_project(self) -> bool:
        """Whether the code was shipped as a project, and not as a DAG folder."""
        return bool(self.import_paths)


class VariableStore(Protocol):
    def get_variable(self, key: str) -> str | None: ...

    def set_variable(self, key: str, value: str, description: str | None) -> None: ...


class Runtime(VariableStore, Protocol):
    """What is available wherever DAG code runs, at import time too. It covers the store, not the environment."""

    def delete_variable(self, key: str) -> None: ...

    def get_connection(self, conn_id: str) -> ConnectionRecord | None: ...

    def hide(self, secret: str) -> None:
        """Mask this text in logs, errors and rendered fields."""


class TaskRuntime(Runtime, Protocol):
    """What is available during an attempt. Requests that cannot be met raise a `RayflowError`."""

    storage: SealingStorage
    # Its name. Several may share a storage root, and so a cache.
    installation: str
    # What the run was given as `env=`. The process has these variables too.
    run_environment: Mapping[str, str]
    # Whether `request_children` itself runs the children that are submitted, on the caller's thread.
    runs_children_inline: bool

    def get_variable_with_origin(self, key: str) -> tuple[str, str | None] | None:
        """Return a Variable, with the trigger input that the task which set it had read, if any."""

    def set_variable(self, key: str, value: str, description: str | None, origin: str | None = None) -> None: ...

    def working_folder(self) -> WorkingFolder: ...

    def snapshot_files(self) -> Mapping[str, str]:
        """Return the digest of each of the author's files, by path from the root. A pickled DAG is left out."""

    def scratch_folder(self) -> Path:
        """Return a folder that is on the local disk, and removed when the attempt ends."""

    def cache_folder(self) -> Path:
        """Return a folder that is on the local disk, and shared by the machine's attempts. It may not exist yet."""

    def show_progress(self) -> None: ...

    def log_metric(self, metric: Metric) -> None:
        """Record a point of a curve. A negative step stands for the next."""

    def report_records(self, new: Records) -> None:
        """Add to the attempt's params and artifacts."""

    def curve_end(self) -> CurveEnd | None:
        """Return where the attempt's curves have got to, or None if it has no metrics."""

    def continue_curves(self, attempt_id: int, end: CurveEnd) -> None:
        """Go on with an earlier attempt's metrics from there."""

    def is_draining(self) -> bool: ...

    def preemption_notice(self) -> str | None:
        """Return for whom the attempt is to give up its resources, as a sentence, or None if it need not."""

    def has_grace_ended(self) -> bool:
        """Return whether the attempt has been cut short after such a notice, by SIGTERM or as it saved."""

    def end_grace(self) -> None:
        """Note for all the attempt's threads and processes that it has been cut short."""

    def note_checkpoint(self, interval: float | None) -> None:
        """Show that the attempt has saved after so many seconds or, for None, has begun to use its checkpoint."""

    def pull(self, dag_id: str, run_id: str, task_id: str | None, key: str, map_index: int | None) -> Mapping[int, str]:
        """Return encoded values by map index, in order: of one instance or, for None, of all.

        With no task id, the value that any task of the run pushed last under that key. With an empty key, what was
        pushed last under any.
        """

    def pull_prior(self, dag_id: str, run_id: str, task_id: str, key: str) -> Mapping[int, str]:
        """As `pull`, from the latest run, up to and including this one, that has such a value."""

    def push(self, value: Pushed) -> None:
        """Publish a value before the attempt ends. It is kept however the attempt ends."""

    def report_inputs(self, inputs: str) -> None:
        """Record the attempt's arguments, which are sealed already."""

    def report_rendered(self, fields: Mapping[str, Any], map_label: str | None) -> None:
        """Record the rendered template fields. They may be any objects: the runtime masks and shortens them."""

    def request_children(self, request: ChildRequest) -> ChildResponse: ...

    def child_metrics(
        self, dag_id: str, run_id: str, task_id: str, map_index: int
    ) -> dict[str, dict[int, float | None]]:
        """Return a task instance's curves: by name, the values by step."""

    def trigger_run(self, request: RunRequest) -> RunSummary: ...

    def reset_run(self, request: RunRequest) -> RunSummary:
        """Clear the run that has the request's id or, failing that, its logical date."""

    def get_run(self, dag_id: str, run_id: str) -> RunSummary | None: ...

    def get_run_conf(self, dag_id: str, run_id: str) -> str:
        """Return a run's conf as it is stored."""

    def previous_run(self, dag_id: str, run_id: str, state: str | None) -> RunSummary | None: ...

    def task_instances(self, dag_id: str, run_id: str) -> list[InstanceSummary]: ...

    def find_runs(self, wanted: RunFilter) -> list[RunSummary]: ...

    def find_instances(self, wanted: RunFilter, task_ids: list[str] | None, group_id: str | None) -> list[SeenInstance]:
        """Return the instances of the named tasks and of the group's. With neither, all that the runs have."""

    def outline_dag(self, dag_id: str) -> DagOutline | None: ...

    def earlier_runs(self, key: str) -> list[EarlierRun]:
        """Return what the runs that this one resumes have for this task instance, the nearest first."""

    def first_computed(self, task_ids: list[str]) -> str | None:
        """Return one of these tasks that has run in this run, and not only reused a result."""

    def claim_checkpoint(self, saved_by: int) -> bool:
        """Return whether this task instance may go on from what an attempt of an earlier run has saved."""

    def count_reschedules(self) -> int:
        """Return how often this try has been rescheduled."""

    def close_question(self) -> str | None:
        """Answer this task's question with its defaults, if it has any and no answer. Return its answer, as JSON."""

    def find_asset(self, ref: AssetRef) -> AssetSpec | None: ...

    def asset_events(self, wanted: EventFilter) -> list[SeenEvent]: ...

    def triggering_events(self, run: int) -> list[SeenEvent]: ...

    def get_state(self, owner: StateOwner, key: str) -> str | None: ...

    def set_state(self, owner: StateOwner, key: str, value: str, expires_at: datetime | None) -> None: ...

    def delete_state(self, owner: StateOwner, key: str | None) -> None:
        """Delete a key or, for None, all that the owner has."""


@dataclass(eq=False)
class RunningAttempt:
    """An attempt that this process is running, for the parts of the SDK that may not import `Context`."""

    runtime: TaskRuntime
    order: Order
    # Unlike the runtime, it tracks which Variables hold trigger input.
    variables: VariableStore
    dag: Any
    context: Any
    # Its `children.parent.Parent`, once it has submitted a child task.
    parent: Any = None
    child_keys: ChildKeys = field(default_factory=ChildKeys)
    pid: int = field(default_factory=os.getpid)
    records: Records = field(default_factory=Records)

    def record(self, new: Records) -> None:
        self.records.update(new)
        self.runtime.report_records(new)


# Innermost last, since a task may call `dag.test()`. Process-wide, so that the threads of a task find it too.
running: list[RunningAttempt] = []
_current: Runtime | None = None


def use_runtime(runtime: Runtime | None) -> Runtime | None:
    """Make a runtime current for the whole process, threads included, and return the one it replaces."""
    global _current
    previous, _current = _current, runtime
    return previous


def current_runtime() -> Runtime | None:
    return _current


def task_runtime() -> TaskRuntime:
    """Return the current runtime, for code that runs only in a task or a trigger."""
    return cast(TaskRuntime, _current)


def current_attempt() -> RunningAttempt | None:
    """Return the running attempt, unless this process has taken another runtime since it began."""
    return running[-1] if running and running[-1].runtime is _current else None


def require_attempt() -> RunningAttempt:
    if not running:
        raise RuntimeError("get_current_context() works only while a task is running")
    return running[-1]
