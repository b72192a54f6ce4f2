"""The legal changes of a task instance's state. `Run.set_state` checks every change against this table."""

from rayflow.model.states import TaskState as State

# An attempt that ends quickly is never seen running, so the same can follow queued and running.
_AFTER_DISPATCH = {
    State.RUNNING,
    State.SUCCESS,
    State.SKIPPED,
    State.FAILED,
    State.UP_FOR_RETRY,
    State.UP_FOR_RESCHEDULE,
    State.DEFERRED,
    State.AWAITING_INPUT,
    # It was revoked, missed the cache, lost its node, or needs more memory.
    State.SCHEDULED,
}

TRANSITIONS: dict[State | None, set[State | None]] = {
    # Success is for an empty task, and failed for a mapped one that cannot be expanded.
    None: {State.SCHEDULED, State.SUCCESS, State.SKIPPED, State.UPSTREAM_FAILED, State.FAILED, State.REMOVED},
    # It is scheduled anew when its reason for waiting changes, and skipped when a branch rules it out.
    State.SCHEDULED: {State.QUEUED, State.SCHEDULED, State.SKIPPED, State.FAILED},
    State.QUEUED: {*_AFTER_DISPATCH},
    State.RUNNING: {*_AFTER_DISPATCH},
    # Success is for a task that a new version of its DAG has made an empty one.
    State.UP_FOR_RETRY: {State.SCHEDULED, State.SUCCESS},
    State.UP_FOR_RESCHEDULE: {State.SCHEDULED, State.SUCCESS},
    State.DEFERRED: {State.SCHEDULED},
    State.AWAITING_INPUT: {State.SCHEDULED},
    State.RESTARTING: {None},
    State.REMOVED: {None},
    State.SUCCESS: set(),
    State.FAILED: set(),
    State.UPSTREAM_FAILED: set(),
    State.SKIPPED: set(),
}

# What any state can be overridden with: by a clear, a mark or a stop, or when a mapped task loses an index.
OVERRIDES = {None, State.RESTARTING, State.SUCCESS, State.FAILED, State.SKIPPED, State.REMOVED}


class IllegalTransitionError(Exception):
    def __init__(self, task_id: str, old: State | None, new: State | None) -> None:
        super().__init__(f"The task {task_id!r} cannot go from {old or 'none'} to {new or 'none'}")
