"""The closed vocabularies that every component shares. Values are Airflow's."""

from enum import StrEnum


class TaskState(StrEnum):
    """The state of a task instance. One that is still waiting for its upstream tasks has `None`."""

    SCHEDULED = "scheduled"
    QUEUED = "queued"
    RUNNING = "running"
    RESTARTING = "restarting"
    UP_FOR_RETRY = "up_for_retry"
    UP_FOR_RESCHEDULE = "up_for_reschedule"
    DEFERRED = "deferred"
    AWAITING_INPUT = "awaiting_input"
    SUCCESS = "success"
    FAILED = "failed"
    UPSTREAM_FAILED = "upstream_failed"
    SKIPPED = "skipped"
    REMOVED = "removed"


FAILURES = frozenset({TaskState.FAILED, TaskState.UPSTREAM_FAILED})
FINISHED = FAILURES | {TaskState.SUCCESS, TaskState.SKIPPED, TaskState.REMOVED}
IN_FLIGHT = frozenset({TaskState.QUEUED, TaskState.RUNNING})
# Waiting, with no worker, for a trigger to fire or a person to answer.
SUSPENDED = frozenset({TaskState.DEFERRED, TaskState.AWAITING_INPUT})


class RunState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCESS = "success"
    FAILED = "failed"


LIVE = frozenset({RunState.QUEUED, RunState.RUNNING})


class RunType(StrEnum):
    MANUAL = "manual"
    SCHEDULED = "scheduled"
    BACKFILL_JOB = "backfill"
    ASSET_TRIGGERED = "asset_triggered"
    OPERATOR_TRIGGERED = "operator_triggered"
    ASSET_MATERIALIZATION = "asset_materialization"


class TriggerRule(StrEnum):
    ALL_SUCCESS = "all_success"
    ALL_FAILED = "all_failed"
    ALL_DONE = "all_done"
    ALL_DONE_MIN_ONE_SUCCESS = "all_done_min_one_success"
    ALL_DONE_SETUP_SUCCESS = "all_done_setup_success"
    ALL_SKIPPED = "all_skipped"
    ONE_SUCCESS = "one_success"
    ONE_FAILED = "one_failed"
    ONE_DONE = "one_done"
    NONE_FAILED = "none_failed"
    NONE_FAILED_MIN_ONE_SUCCESS = "none_failed_min_one_success"
    NONE_SKIPPED = "none_skipped"
    ALWAYS = "always"


class Cause(StrEnum):
    """Why an attempt failed."""

    EXCEPTION = "exception"
    TIMEOUT = "timeout"
    STOPPED = "stopped"
    WORKER_DIED = "worker_died"
    HEARTBEAT_MISSED = "heartbeat_missed"
    STALLED = "stalled"
    OUT_OF_MEMORY = "out_of_memory"
    # Its node ran out of memory while it was within its share.
    EVICTED = "evicted"
    NODE_LOST = "node_lost"
    PREEMPTED = "preempted"


# No fault of the task's, so they cost it no retry.
INFRASTRUCTURE = frozenset({Cause.NODE_LOST, Cause.PREEMPTED, Cause.EVICTED})


class CallbackKind(StrEnum):
    """Which of its user's callbacks a row of `attempt` stands for. `core/runs/callbacks.py` has the rest of the row."""

    TASK_SUCCESS = "task_success"
    TASK_FAILURE = "task_failure"
    TASK_RETRY = "task_retry"
    DAG_SUCCESS = "dag_success"
    DAG_FAILURE = "dag_failure"
    DEADLINE = "deadline"
    LISTENERS = "listeners"
