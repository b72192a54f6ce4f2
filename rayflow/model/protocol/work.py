"""What the scheduler asks of a worker, and what comes back. Values are JSON text that only the SDK decodes."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from rayflow.model.assets import AssetUpdate
from rayflow.model.dag_spec import Extensions
from rayflow.model.deferral import Deferral, Resumption
from rayflow.model.envelopes import DataKey
from rayflow.model.protocol.callbacks import CallbackRequest
from rayflow.model.protocol.children import ChildCall
from rayflow.model.states import Cause, RunType, TaskState

# A worker starts no more of a batch once its outcomes come to this.
REPLY_BYTES = 1 << 20

# A task that was cleared refreshes its result. A probe only looks it up, and holds no resources.
CacheMode = Literal["use", "refresh", "probe"]


class RunInfo(Struct, frozen=True):
    """A run, as its tasks see it."""

    id: int
    dag_id: str
    run_id: str
    run_type: RunType
    run_after: datetime
    snapshot_id: str = ""
    file: str = ""
    # A JSON object or its envelope, kept as text so that each attempt decodes a copy of its own.
    conf: str = "{}"
    logical_date: datetime | None = None
    data_interval_start: datetime | None = None
    data_interval_end: datetime | None = None
    start_date: datetime | None = None
    clear_number: int = 0
    has_env: bool = False
    # Whether its attempts record what a resume compares, and the id of the run that this one resumes.
    is_resumable: bool = False
    resumed_from: str | None = None
    # What has loaded or computed something with one team's secrets never serves another.
    team: str | None = None
    extensions: Extensions = Extensions()
    # The way, and after a colon who.
    triggered_by: str | None = None


class Rank(Struct, frozen=True):
    """An attempt's place in its gang."""

    # The same for all its ranks: the id of the attempt of rank 0.
    gang_id: int
    rank: int
    # The variables that `torchrun` would set.
    environment: dict[str, str]


class Usage(Struct, array_like=True, gc=False):
    """What an attempt used of its node."""

    peak_memory: int
    cpu_seconds: float
    # The mean over the attempt's devices and its duration, from 0 to 1.
    gpu_utilization: float | None = None
    peak_gpu_memory: int | None = None


class Metric(Struct, array_like=True, gc=False):
    name: str
    step: int
    # None for NaN and the infinities.
    value: float | None
    at: datetime


# No task can log this name. A point that has it says, by its step, which earlier attempt's curves this one continues.
CONTINUES = ""


class CurveEnd(Struct):
    """Where an attempt's metrics have got to."""

    next_steps: dict[str, int] = {}
    # Those that were logged before the task's first checkpoint. Any other may be logged just after each.
    leading: frozenset[str] = frozenset()
    # They are lost if it is killed now.
    unsent: list[Metric] = []


class Order(Struct, array_like=True, gc=False):
    """One attempt to make. A failure is retried while `try_number <= max_tries`."""

    attempt_id: int
    map_index: int
    try_number: int
    max_tries: int
    # Opens the Task Execution API while the attempt lasts.
    token: str = ""
    # When set, it runs in place of the task.
    callback: CallbackRequest | None = None
    # When the first attempt since the last clear started, and the first of this try. None if that is this one.
    first_started_at: datetime | None = None
    try_started_at: datetime | None = None
    resumption: Resumption | None = None
    rank: Rank | None = None
    # Checkpoints up to this attempt are from before a clear.
    checkpoints_after: int = 0
    # None for a task that is not cached, in a run that resumes no other.
    cache: CacheMode | None = None
    # Set for a child task, whose DAG does not have it.
    call: ChildCall | None = None

    @property
    def lead_id(self) -> int:
        """The id by which its task instance knows it: its gang's, or else its own."""
        return self.rank.gang_id if self.rank else self.attempt_id


class Input(Struct, array_like=True):
    """The values of a finished upstream task under one key, by map index."""

    task_id: str
    key: str
    # Changes whenever the values may have, so a worker can cache what it fetches.
    stamp: int
    # None when they are too large to send along.
    values: dict[int, str] | None
    # False when `values` has only the indexes of this assignment's orders.
    complete: bool = True


class Assignment(Struct, array_like=True):
    """Attempts of one task in one run."""

    run: RunInfo
    # None for a callback of the run itself.
    task_id: str | None
    inputs: list[Input]
    orders: list[Order]
    # To seal values with, so that an attempt can end while the API server is down.
    data_key: DataKey | None = None
    # Those of the task's values that the scheduler must hear of, since other tasks take them.
    needed_keys: tuple[str, ...] = ()


class Pushed(Struct, array_like=True, gc=False):
    """An XCom that an attempt has pushed."""

    key: str
    data: str
    # Set for a list or a dict, so the scheduler can expand over it without decoding it.
    length: int | None = None


class Reused(Struct):
    """A task's results, as the cache keeps them."""

    values: tuple[Pushed, ...]
    skip: tuple[str, ...]
    # Where they were computed, in words and by the attempt's id. Release 0.1.0 kept no id.
    origin: str
    attempt_id: int | None = None
    # The installation in which that id holds. None for the one that reads this.
    installation: str | None = None


class Outcome(Struct, array_like=True, gc=False):
    """How an attempt ended."""

    attempt_id: int
    state: TaskState
    values: tuple[Pushed, ...] = ()
    # Tasks that a branch or a short circuit rules out.
    skip: tuple[str, ...] = ()
    cause: Cause | None = None
    error: str | None = None
    retryable: bool = True
    # When a rescheduled task is to run again, when a deferred one runs out of time, or when to retry a failed one.
    due_at: datetime | None = None
    deferral: Deferral | None = None
    # Recorded only with a success.
    asset_updates: tuple[AssetUpdate, ...] = ()
    # The rest is filled in by the worker or its node agent.
    started_at: datetime | None = None
    ended_at: datetime | None = None
    rendered: str | None = None
    map_label: str | None = None
    # A short log travels here. None means that it is in storage.
    log: str | None = None
    # False when the attempt died before it could run its failure or retry callbacks.
    notified: bool = True
    usage: Usage | None = None
    # The last few, which it had not sent yet.
    metrics: tuple[Metric, ...] = ()
    was_cached: bool = False
    # Why a cached task's result was or was not reused.
    cache_reason: str | None = None
    is_cache_miss: bool = False
    # The JSON of its `Records`, and the attempt whose result it took in place of computing one.
    records: str | None = None
    reused: int | None = None
    # What a run that resumes this one finds the result by, and what it checks before it takes that over.
    resume_key: str | None = None
    resume_record: str | None = None
    # The JSON of its `RecordedInputs`.
    inputs: str | None = None
    # It was preempted for other work, and not with its node.
    gave_way: bool = False

    @classmethod
    def cache_miss(cls, attempt_id: int) -> "Outcome":
        """How a probe ends that has found nothing in the cache. Its task instance is still to be run."""
        return cls(attempt_id, TaskState.SCHEDULED, is_cache_miss=True)


class Progress(Struct, array_like=True):
    """What is known of an attempt that has started and not ended."""

    attempt_id: int
    started_at: datetime
    values: tuple[Pushed, ...] = ()
    rendered: str | None = None
    map_label: str | None = None
    records: str | None = None
    inputs: str | None = None


class Revoked(Struct, array_like=True, gc=False):
    """An attempt that never started, and never will."""

    attempt_id: int


# All that the scheduler can learn of an attempt.
AttemptEvent = Progress | Outcome | Revoked


class ConnectionRecord(Struct, frozen=True):
    conn_id: str
    conn_type: str | None = None
    description: str | None = None
    host: str | None = None
    schema: str | None = None
    login: str | None = None
    password: str | None = None
    port: int | None = None
    extra: str | None = None


class RunRequest(Struct, frozen=True):
    """A request for a manual run."""

    dag_id: str
    run_id: str | None = None
    logical_date: datetime | None = None
    run_after: datetime | None = None
    data_interval_start: datetime | None = None
    data_interval_end: datetime | None = None
    conf: dict[str, Any] = {}
    note: str | None = None
    # Those that the task which asks knows to be in the conf, under whatever names.
    secrets: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    priority: int = 0


class RunSummary(Struct, frozen=True):
    """Another run, as a task may ask about it."""

    id: int
    dag_id: str
    run_id: str
    run_type: RunType
    state: str
    run_after: datetime
    queued_at: datetime | None = None
    clear_number: int = 0
    note: str | None = None
    logical_date: datetime | None = None
    data_interval_start: datetime | None = None
    data_interval_end: datetime | None = None
    start_date: datetime | None = None
    end_date: datetime | None = None


class InstanceSummary(Struct, frozen=True):
    task_id: str
    map_index: int
    state: TaskState | None
    try_number: int
    start_date: datetime | None = None
    end_date: datetime | None = None
