"""Moving a run forward: starting it, drawing the consequences of each change, and finishing it."""

from datetime import datetime, timedelta

from rayflow.core.changes import Changes, OverBudgetError
from rayflow.core.runs import attempts, callbacks, dependencies, instances
from rayflow.core.runs.run import Run, TaskRunState
from rayflow.core.runs.trigger_rules import ANY_FAILURE, PENDING, SKIPPED
from rayflow.core.timers import Timer
from rayflow.model.protocol.callbacks import DagCallback, ListenerCall
from rayflow.model.states import RunState, TaskState


def start(run: Run, changes: Changes) -> None:
    run.row.state, run.row.start_date = RunState.RUNNING, changes.now
    changes.runs[run.row.id] = run.row
    callbacks.tell_listeners(run, ListenerCall(RunState.RUNNING, "started"), changes)
    _resume_instances(run, changes)


def is_stalled(run: Run) -> bool:
    """Whether nothing in it is under way, or will be without news from another run."""
    return not (run.attempts or run.to_review) and all(
        task_run.own.count(PENDING) == task_run.waiting for task_run in run.task_runs.values()
    )


def requeue(run: Run, changes: Changes) -> None:
    """Put the run back in its run queue."""
    run.row.state, run.row.start_date, run.row.end_date = RunState.QUEUED, None, None
    changes.runs[run.row.id] = run.row


def resume(run: Run, changes: Changes) -> None:
    """Work out, from the rows of a run that was just loaded, everything that it is waiting for."""
    for attempt in run.attempts.values():
        if attempt.state is TaskState.SCHEDULED:
            if callbacks.has_its_turn(run, attempt):
                changes.ready.append(attempt)
        elif not attempts.is_wanted(run, attempt):
            changes.stops.append(attempt)
    if run.row.state is RunState.RUNNING:
        _resume_instances(run, changes)


def _resume_instances(run: Run, changes: Changes) -> None:
    for instance in run.unfinished_instances():
        if instance.state is TaskState.SCHEDULED:
            changes.ready.append(instance)
            if instance.reason:  # It is given again if it still holds.
                run.set_state(instance, TaskState.SCHEDULED, changes)
        changes.wake_when_due(instance)
    if limit := _time_limit(run):
        changes.timers.append(Timer(limit, run.row.id))
    run.to_review.clear()
    for task_run in run.task_runs.values():
        task_run.is_past_met = task_run.is_past_met or None
        run.to_review.append((task_run, None))


def on_timer(run: Run, timer: Timer, changes: Changes) -> None:
    """End the wait of the timer's task instance, or else the run itself if its time is up."""
    if run.row.state is not RunState.RUNNING:
        return
    if timer.instance:
        if current := run.instance(timer.instance.task_id, timer.instance.map_index):
            instances.on_timer(run, current, changes)
    elif (limit := _time_limit(run)) and limit <= changes.now:
        reason = f"The run exceeded its dagrun_timeout of {run.graph.header.dagrun_timeout:g} s."
        for unfinished in [one for one in run.unfinished_instances() if not run.ends_with_parent(one)]:
            instances.stop(run, unfinished, reason, changes)
        finish(run, RunState.FAILED, "timed_out", changes)


def _time_limit(run: Run) -> datetime | None:
    timeout, started = run.graph.header.dagrun_timeout, run.row.start_date
    return started + timedelta(seconds=timeout) if timeout and started else None


def settle(run: Run, changes: Changes) -> bool:
    """Draw every consequence of the state changes since the last call. False if the budget did not allow them all."""
    if run.row.state is not RunState.RUNNING:
        return True
    while run.to_review:
        task_run, map_index = run.to_review[0]
        try:
            dependencies.review(run, task_run, map_index, changes)
        except OverBudgetError:
            return False
        run.to_review.popleft()
    finish_if_done(run, changes)
    return True


def finish_if_done(run: Run, changes: Changes) -> None:
    """Finish the run if all its tasks have."""
    if run.everything.states & PENDING:
        return
    if run.row.verdict:
        finish(run, run.row.verdict, None, changes)
    elif run.stopped() or any(_fails_run(run, task_run) for task_run in run.task_runs.values()):
        finish(run, RunState.FAILED, "task_failure", changes)
    else:
        finish(run, RunState.SUCCESS, "success", changes)


def _fails_run(run: Run, task_run: TaskRunState) -> bool:
    """Whether a task's failure decides the run: no task after it has run in spite of it, or taken the failure on."""
    if not (task_run.own.states & ANY_FAILURE and task_run.task.counts_for_run):
        return False
    successors = (other for other in run.present(task_run.task.downstream) if other.task.counts_for_run)
    return not any(other.own.states & ~SKIPPED for other in successors)


def finish(run: Run, state: RunState, reason: str | None, changes: Changes) -> None:
    """End the run, and order its callbacks with the reason. A run that a person ends has only its listeners."""
    run.row.state, run.row.end_date, run.row.verdict = state, changes.now, None
    changes.runs[run.row.id] = run.row
    if state is RunState.SUCCESS:
        run.row.deadlines = run.row.deadline_at = None
    header = run.graph.header
    has_callbacks = header.notifies_on_success if state is RunState.SUCCESS else header.notifies_on_failure
    if reason and has_callbacks:
        callbacks.order(run, DagCallback(state, reason), changes)
    callbacks.tell_listeners(run, ListenerCall(state, reason or f"It was marked {state}."), changes)
