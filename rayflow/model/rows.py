"""The state of runs, as the core changes it and the store keeps it. A field's encoded name is its column's."""

from datetime import datetime

from msgspec import Struct, field

from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.states import CallbackKind, Cause, RunState, RunType, TaskState

# Reading or writing this much text takes about as long as a row does.
CHARACTERS_IN_A_ROW = 2000


class RunRow(Struct, kw_only=True):
    """A DAG run."""

    id: int = 0
    dag_id: str
    run_id: str
    run_type: RunType
    state: RunState = RunState.QUEUED
    # Raised by everyone but the scheduler when they change the run, which tells the scheduler to reload it.
    revision: int = 0
    version_id: int
    snapshot_id: str
    conf: str = "{}"
    logical_date: datetime | None = None
    data_interval_start: datetime | None = None
    data_interval_end: datetime | None = None
    run_after: datetime
    queued_at: datetime
    start_date: datetime | None = None
    end_date: datetime | None = None
    clear_number: int = 0
    triggered_by: str | None = None
    note: str | None = None
    # What a person marked it, while its teardowns still have to run.
    verdict: RunState | None = None
    # The backfill whose limit it counts against, in place of its DAG's.
    backfill_id: int | None = None
    # A JSON list with the time of each of the DAG's deadlines, or null for one that is over. And the earliest.
    deadlines: str | None = None
    deadline_at: datetime | None = None
    # Its own environment variables, as an encrypted JSON object.
    env: str | None = None
    # A JSON list.
    tags: str | None = None
    # The id of the run of its DAG whose results it takes over.
    resumed_from: str | None = None
    # Whose share its GPUs count against, and its place among that team's runs.
    team: str | None = None
    priority: int = 0

    @property
    def user(self) -> str | None:
        return user_in(self.triggered_by)


def user_in(triggered_by: str | None) -> str | None:
    """The user who started a run. None for one that a schedule or a task did."""
    way, _, who = (triggered_by or "").partition(":")
    return who if who and way != "operator" else None


class RunHead(Struct, gc=False):
    """As much of a run as it takes to keep its place in the queue."""

    id: int
    dag_id: str
    backfill_id: int | None
    state: RunState
    revision: int
    version_id: int
    logical_date: datetime | None
    run_after: datetime
    deadline_at: datetime | None
    team: str | None
    priority: int
    # What reading it whole costs, in rows. Counting stops once that is past a pass's budget.
    size: int
    has_attempts: bool = False
    # The scheduler has to read the run again, whatever its revision.
    is_outdated: bool = False

    @classmethod
    def of(cls, row: RunRow, instances: int) -> "RunHead":
        return cls(
            id=row.id,
            dag_id=row.dag_id,
            backfill_id=row.backfill_id,
            state=row.state,
            revision=row.revision,
            version_id=row.version_id,
            logical_date=row.logical_date,
            run_after=row.run_after,
            deadline_at=row.deadline_at,
            team=row.team,
            priority=row.priority,
            size=instances + len(row.conf) // CHARACTERS_IN_A_ROW,
        )


class InstanceRow(Struct, gc=False):
    """A task instance. Until a mapped task is expanded, one unmapped instance stands in for it."""

    run: int
    task_id: str
    map_index: int = UNMAPPED
    state: TaskState | None = None
    try_number: int = 0
    max_tries: int = 0
    # The latest attempt. Reports about any other change nothing here.
    attempt_id: int | None = None
    start_date: datetime | None = None
    end_date: datetime | None = None
    # When it is next to be scheduled.
    due_at: datetime | None = None
    map_label: str | None = None
    # Why the scheduler ended it without an attempt, or why it cannot start.
    reason: str | None = None
    # When its first attempt since the last clear started. A sensor's timeout counts from here.
    first_start: datetime | None = None
    # The JSON of a `Resumption`, from when it defers until its next attempt ends.
    resumption: str | None = None
    # Counted apart from retries: how often it was cleared, and run again since for the infrastructure's sake.
    clears: int = 0
    infra_retries: int = field(default=0, name="reruns")
    # What it asks for in place of its own request, after running out of memory.
    memory: int | None = None
    checkpoints_after: int | None = None
    # The JSON of the outcome that a gang will have once all its ranks have ended.
    gang_outcome: str | None = field(default=None, name="verdict")
    note: str | None = None
    # It is skipped only because its run was stopped, so its work is still to be done.
    was_stopped: bool | None = None


class AttemptRow(Struct, gc=False):
    """One dispatch of a task instance or of a callback. It is unfinished while `end_date` is unset."""

    id: int
    run: int
    task_id: str
    map_index: int
    try_number: int
    state: TaskState
    snapshot_id: str
    queued_at: datetime
    callback: CallbackKind | None = None
    executor: str | None = None
    node: str | None = None
    worker: str | None = field(default=None, name="host")
    start_date: datetime | None = None
    end_date: datetime | None = None
    cause: Cause | None = None
    error: str | None = None
    rendered: str | None = None
    log: str | None = None
    # Its place in its gang. None for an attempt that is in none.
    rank: int | None = None
    # What it reserved, unset for nothing. `devices` are its node's GPUs, by number.
    cpus: float | None = None
    gpus: float | None = None
    memory: int | None = None
    devices: str | None = None
    ray_actor_id: str | None = None
    peak_memory: int | None = None
    cpu_seconds: float | None = None
    gpu_utilization: float | None = None
    peak_gpu_memory: int | None = None
    was_cached: bool | None = None
    # Why the cache had a result for it, or had none.
    cache_reason: str | None = None
    # The version that it ran, which a clear may since have replaced in its run. Unset until it is queued.
    version_id: int | None = None
    # The JSON of its `Records`, and the attempt whose result it took in place of computing one.
    records: str | None = None
    reused: int | None = None
    # The `stored_key` of its outcome's key, and a record that only the SDK reads.
    resume_key: str | None = None
    resume_record: str | None = None
    # The JSON of its `RecordedInputs`.
    inputs: str | None = None
    # It was started on a node that is held for a larger request, which may preempt it.
    fills_gap: bool | None = None

    @property
    def lead_id(self) -> int:
        return lead_id(self.id, self.rank)


def lead_id(attempt_id: int, rank: int | None) -> int:
    """The id by which a task instance knows an attempt: that of rank 0 for a gang, and otherwise the attempt's own.

    No column holds it, since the ranks of a gang are stored under consecutive ids.
    """
    return attempt_id - (rank or 0)


class ChildTaskRow(Struct, gc=False):
    """A child task of one run."""

    run: int
    task_id: str
    # The JSON of its `TaskSpec`.
    spec: str


class ChildRow(Struct, gc=False):
    """What a child task's instance has besides its `InstanceRow`: who submitted it, and what it runs."""

    run: int
    task_id: str
    map_index: int
    parent_task_id: str
    parent_map_index: int
    # By which each attempt of the parent finds it. Empty once another instance has taken its place.
    key: str
    function: str
    arguments: str


class GpuUsageRow(Struct, gc=False):
    """An attempt's GPU time, and whom it is charged to."""

    attempt: int
    dag_id: str
    owner: str
    pool: str
    gpus: float
    start_date: datetime
    end_date: datetime | None
    gpu_utilization: float | None
    team: str | None = None
    # None for a run that a schedule or a task started.
    user: str | None = None


class MetricRow(Struct, gc=False):
    attempt: int
    name: str
    step: int
    value: float | None
    at: datetime


class XComRow(Struct, gc=False):
    """An XCom."""

    run: int
    task_id: str
    key: str
    map_index: int
    data: str
    length: int | None
    pushed_at: datetime


class TriggerRow(Struct, gc=False):
    """A wait, under the id of the attempt that began it. With no class, it is a wait for a person."""

    id: int
    run: int
    task_id: str
    map_index: int
    snapshot_id: str
    classpath: str | None
    # Encrypted in the database, since they often hold credentials.
    kwargs: str | None
    created_at: datetime


class QuestionRow(Struct, gc=False):
    """What a task asks of a person. It has the id of its wait, and outlasts it."""

    id: int
    run: int
    task_id: str
    map_index: int
    details: str
    asked_at: datetime
