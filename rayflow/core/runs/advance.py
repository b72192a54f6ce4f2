"""Moving a run forward: starting it, releasing the tasks whose dependencies are met, and judging it."""

from datetime import datetime, timedelta

import msgspec

from rayflow.core.changes import Changes, OverBudgetError
from rayflow.core.runs import mapping
from rayflow.core.runs.run import Run, TaskRunState
from rayflow.core.runs.trigger_rules import ANY_FAILURE, PENDING, RUN, SKIP, SKIPPED, WAIT, verdict
from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.protocol.deferral import Fired, Resumption
from rayflow.model.protocol.work import Outcome
from rayflow.model.rows import AttemptRow, InstanceRow
from rayflow.model.states import FINISHED, IN_FLIGHT, SUSPENDED, Callback, Cause, RunState, TaskState


def start(run: Run, changes: Changes) -> None:
    run.row.state, run.row.start_date = RunState.RUNNING, changes.now
    changes.runs[run.row.id] = run.row
    _resume_instances(run, changes)


def is_stalled(run: Run) -> bool:
    """Whether nothing in it is under way, or will be without news from another run."""
    return not (run.attempts or run.to_review) and all(
        task_run.own.count(PENDING) == task_run.waiting for task_run in run.task_runs.values()
    )


def requeue(run: Run, changes: Changes) -> None:
    """Have the run wait for its turn again."""
    run.row.state, run.row.start_date, run.row.end_date = RunState.QUEUED, None, None
    changes.runs[run.row.id] = run.row


def resume(run: Run, changes: Changes) -> None:
    """Work out, from the rows of a run that was just loaded, everything that it is waiting for."""
    for attempt in run.attempts.values():
        if attempt.state is TaskState.SCHEDULED:
            changes.ready.append(attempt)
        elif not is_wanted(run, attempt):
            changes.stops.append(attempt)
    if run.row.state is RunState.RUNNING:
        _resume_instances(run, changes)


def is_wanted(run: Run, attempt: AttemptRow) -> bool:
    if attempt.callback:
        return attempt.cause is not Cause.STOPPED
    instance = instance_of(run, attempt)
    verdict = instance and instance.verdict and msgspec.json.decode(instance.verdict, type=Outcome)
    return instance is not None and not (verdict and verdict.state is not TaskState.SUCCESS)


def _resume_instances(run: Run, changes: Changes) -> None:
    for instance in run.unfinished_instances():
        if instance.state is TaskState.SCHEDULED:
            changes.ready.append(instance)
            if instance.reason:  # It is given again if it still holds.
                run.set_state(instance, TaskState.SCHEDULED, changes)
        if instance.due_at:
            changes.timers.append((instance.due_at, run.row.id, instance))
    if limit := _time_limit(run):
        changes.timers.append((limit, run.row.id, None))
    run.to_review.clear()
    for task_run in run.task_runs.values():
        task_run.is_past_met = task_run.is_past_met or None
        run.to_review.append((task_run, None))


def instance_of(run: Run, attempt: AttemptRow) -> InstanceRow | None:
    """The task instance that is waiting for this attempt, unless it has moved on."""
    instance = run.instance(attempt.task_id, attempt.map_index)
    return instance if instance and instance.attempt_id == attempt.lead_id and instance.state in IN_FLIGHT else None


def on_timer(run: Run, instance: InstanceRow | None, changes: Changes) -> None:
    """A timer may be out of date by now, so the rows decide."""
    if run.row.state is not RunState.RUNNING:
        return
    if instance is None:
        if (limit := _time_limit(run)) and limit <= changes.now:
            reason = f"The run exceeded its dagrun_timeout of {run.graph.header.dagrun_timeout:g} s."
            for unfinished in list(run.unfinished_instances()):
                stop(run, unfinished, reason, changes)
            finish(run, RunState.FAILED, "timed_out", changes)
    elif (current := run.instance(instance.task_id, instance.map_index)) and _is_due(current, changes.now):
        if current.state in SUSPENDED:
            on_fired(run, current, Fired(timed_out=True), changes)
        elif current.state is TaskState.SCHEDULED:
            _give_up_waiting(run, current, changes)
        else:
            _schedule(run, current, changes)


def make_ready(run: Run, instance: InstanceRow, changes: Changes) -> None:
    """Put an instance in the queue for its next attempt."""
    patience = run.task_runs[instance.task_id].spec.policy.queue_timeout
    instance.due_at = None if patience is None else changes.now + timedelta(seconds=patience)
    if instance.due_at:
        changes.timers.append((instance.due_at, run.row.id, instance))
    run.set_state(instance, TaskState.SCHEDULED, changes)
    changes.ready.append(instance)


def fail(run: Run, instance: InstanceRow, error: str | None, changes: Changes, *, notify: bool) -> None:
    """Fail an instance for good."""
    run.set_state(instance, TaskState.FAILED, changes, instance.reason)
    if notify and run.task_runs[instance.task_id].spec.notifies_on_failure:
        order_callback(run, instance, Callback.TASK_FAILURE, error, changes)
    reason = f"{instance.task_id!r} failed, and the DAG has fail_fast set."
    for task_run in run.task_runs.values() if run.graph.header.fail_fast else ():
        for other in () if task_run.is_finished or task_run.spec.is_teardown else task_run.instances.values():
            if other.state in IN_FLIGHT:
                interrupt(run, other, TaskState.FAILED, reason, changes)
            elif other.state not in FINISHED:
                stop(run, other, reason, changes)


def refuse(run: Run, instance: InstanceRow, reason: str, changes: Changes) -> None:
    """Fail a scheduled instance that cannot be given a worker."""
    instance.reason = reason
    fail(run, instance, reason, changes, notify=True)


def _give_up_waiting(run: Run, instance: InstanceRow, changes: Changes) -> None:
    task_run = run.task_runs[instance.task_id]
    spec, cause = task_run.spec, task_run.obstacle or f"It asks for {task_run.spec.request}."
    refuse(
        run, instance, f"It did not start within its queue_timeout of {spec.policy.queue_timeout:g} s. {cause}", changes
    )


def on_fired(run: Run, instance: InstanceRow, fired: Fired, changes: Changes) -> None:
    """The wait of a suspended instance is over. It goes on in the same try, with the values that it has pushed."""
    assert instance.resumption is not None
    resumption = msgspec.json.decode(instance.resumption, type=Resumption)
    instance.resumption = msgspec.json.encode(msgspec.structs.replace(resumption, fired=fired)).decode()
    make_ready(run, instance, changes)


def on_past_met(run: Run, task_id: str) -> None:
    task_run = run.task_runs[task_id]
    task_run.is_past_met = True
    run.to_review.append((task_run, None))


def _is_due(instance: InstanceRow, now: datetime) -> bool:
    return instance.due_at is not None and instance.due_at <= now


def settle(run: Run, changes: Changes) -> bool:
    """Draw every consequence of the state changes since the last call. False if the budget did not allow them all."""
    if run.row.state is not RunState.RUNNING:
        return True
    while run.to_review:
        task_run, map_index = run.to_review[0]
        try:
            if task_run.waiting and task_run.is_counted:
                _review(run, task_run, map_index, changes)
            elif task_run.waiting:
                _review_uncounted(run, task_run, changes)
        except OverBudgetError:
            return False
        run.to_review.popleft()
    judge(run, changes)
    return True


def judge(run: Run, changes: Changes) -> None:
    """Finish the run if all its tasks have."""
    if not run.everything.states & PENDING:
        if run.row.verdict:
            finish(run, run.row.verdict, None, changes)
        elif run.stopped() or any(_fails_run(run, task_run) for task_run in run.task_runs.values()):
            finish(run, RunState.FAILED, "task_failure", changes)
        else:
            finish(run, RunState.SUCCESS, "success", changes)


def _fails_run(run: Run, task_run: TaskRunState) -> bool:
    """A failure decides the run, unless a task after it has run in spite of it or has taken the failure on."""
    if not (task_run.own.states & ANY_FAILURE and task_run.task.counts_for_run):
        return False
    successors = (other for other in run.present(task_run.task.downstream) if other.task.counts_for_run)
    return not any(other.own.states & ~SKIPPED for other in successors)


def finish(run: Run, state: RunState, reason: str | None, changes: Changes) -> None:
    """The reason is for its callbacks. A run that a person ends has none, and they are not called."""
    run.row.state, run.row.end_date, run.row.verdict = state, changes.now, None
    changes.runs[run.row.id] = run.row
    header = run.graph.header
    if state is RunState.SUCCESS:
        run.row.deadlines = run.row.deadline_at = None
    if reason and state is RunState.SUCCESS and header.notifies_on_success:
        order_callback(run, None, Callback.DAG_SUCCESS, reason, changes)
    elif reason and state is RunState.FAILED and header.notifies_on_failure:
        order_callback(run, None, Callback.DAG_FAILURE, reason, changes)


def interrupt(run: Run, instance: InstanceRow, state: TaskState, reason: str, changes: Changes) -> None:
    """Give an instance a state from outside, and stop its attempt if it has one."""
    changes.stops += run.attempts_of(instance)
    run.set_state(instance, state, changes, reason)


def stop(run: Run, instance: InstanceRow, reason: str, changes: Changes) -> None:
    """Skip an instance since its run is being stopped. A clear of the run takes it up again."""
    give_back_unused_try(instance)
    interrupt(run, instance, TaskState.SKIPPED, reason, changes)
    instance.was_stopped = True


def give_back_unused_try(instance: InstanceRow) -> None:
    if instance.state is TaskState.SCHEDULED and instance.start_date is None and not instance.infra_retries:
        instance.try_number -= 1


def order_callback(
    run: Run,
    instance: InstanceRow | None,
    callback: Callback,
    error: str | None,
    changes: Changes,
    number: int = UNMAPPED,
) -> None:
    """The order is a row, committed with the change that calls for it, so no crash can lose it."""
    task_id, map_index, try_number = (
        (instance.task_id, instance.map_index, instance.try_number) if instance else ("", number, 0)
    )
    attempt = AttemptRow(
        next(changes.attempt_ids),
        run.row.id,
        task_id,
        map_index,
        try_number,
        TaskState.SCHEDULED,
        run.row.snapshot_id,
        changes.now,
        callback,
        error=error,
    )
    run.attempts[attempt.id] = changes.attempts[attempt.id] = attempt
    changes.ready.append(attempt)


def _time_limit(run: Run) -> datetime | None:
    timeout, started = run.graph.header.dagrun_timeout, run.row.start_date
    return started + timedelta(seconds=timeout) if timeout and started else None


def _review(run: Run, task_run: TaskRunState, map_index: int | None, changes: Changes) -> None:
    rule, is_aligned = task_run.spec.trigger_rule, task_run.spec.mapped_group is not None
    # Outside a mapped group, every instance gets the same verdict.
    state = WAIT if is_aligned else verdict(rule, *run.upstream_states(task_run, UNMAPPED))
    if state is WAIT and not is_aligned:
        return
    changes.afford(task_run.waiting if map_index is None else 1)
    for index in task_run.instances if map_index is None else (map_index,):
        instance = task_run.instances.get(index)
        if instance is None or instance.state is not None:
            continue
        if is_aligned:
            state = verdict(rule, *run.upstream_states(task_run, index))
        if state is WAIT or (not task_run.is_past_met and _waits_for_past(run, task_run, state, changes)):
            continue
        if state is not RUN:
            run.set_state(instance, state, changes)
        elif not (task_run.spec.is_teardown and run.still_stopping(task_run, index)):
            _schedule(run, instance, changes)


def _waits_for_past(run: Run, task_run: TaskRunState, state: TaskState, changes: Changes) -> bool:
    if state is not RUN and not (state is SKIP and task_run.spec.wait_for_past_depends_before_skipping):
        return False
    if task_run.is_past_met is None:
        task_run.is_past_met = False
        changes.past_questions.append((run.row.id, task_run.spec.task_id))
    return True


def _review_uncounted(run: Run, task_run: TaskRunState, changes: Changes) -> None:
    in_group = task_run.spec.mapped_group is not None
    state, reason = verdict(task_run.spec.trigger_rule, *run.upstream_states(task_run, UNMAPPED)), None
    # A group expands as one, and as early as it can. A single task waits until it may run.
    if mapping.sources_finished(run, task_run) and (state is RUN or in_group or not task_run.task.sources):
        try:
            mapping.expand(run, task_run, changes)
            return
        except mapping.NoLengthError as error:
            if state is RUN:
                state, reason = error.state, str(error)
    elif state is RUN or in_group:
        return
    if state is WAIT:
        return
    changes.afford(task_run.waiting)
    if reason:
        mapping.give_up(run, task_run, state, reason, changes)
    else:
        for instance in [i for i in task_run.instances.values() if i.state is None]:
            run.set_state(instance, state, changes)


def _schedule(run: Run, instance: InstanceRow, changes: Changes) -> None:
    """Begin a new try, or the next poke of a rescheduled one."""
    if instance.state is not TaskState.UP_FOR_RESCHEDULE:
        instance.try_number += 1
        instance.start_date = instance.resumption = None
    instance.end_date = instance.due_at = None
    if instance.attempt_id is not None:
        run.drop_values(instance, changes)
    if run.task_runs[instance.task_id].spec.is_empty:
        run.set_state(instance, TaskState.SUCCESS, changes)
    else:
        make_ready(run, instance, changes)
