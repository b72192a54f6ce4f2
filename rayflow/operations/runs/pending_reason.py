"""What a task instance is waiting for, in sentences."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from rayflow.core.queueing.limits import missing_pool
from rayflow.core.runs.graph import Graph
from rayflow.core.runs.run import Run, TaskRunState
from rayflow.core.runs.trigger_rules import WAIT, verdict
from rayflow.model.bundles import SUBMITTED, split_key
from rayflow.model.phrases import first_few
from rayflow.model.rows import InstanceRow, RunRow
from rayflow.model.states import FINISHED, Cause, RunState, TaskState
from rayflow.operations.lookups import find_dag, find_instance
from rayflow.store import pools
from rayflow.store.coordination import component_rpc
from rayflow.store.db.database import Connection, Database
from rayflow.store.definitions import versions
from rayflow.store.runs import attempts, backfills, dag_runs, depends_on_past, live, waits

SCHEDULER_TIMEOUT = 2
MOST_NAMED = 5


class Reason(NamedTuple):
    name: str
    sentence: str


def why(database: Database, dag_id: str, run_id: str, task_id: str, map_index: int) -> list[Reason]:
    """List what a task instance waits for.

    The list is empty for one that is running or has finished, unless a failure upstream has finished it.
    """
    with database.read() as conn:
        (row,) = live.run_rows(conn, [find_instance(conn, dag_id, run_id, task_id, map_index).run])
        instances, out = live.instance_rows(conn, [row.id]), live.unfinished_attempts(conn, [row.id])
        graph = Graph(versions.get_spec(conn, row.version_id))
        run = live.with_children(conn, row, graph, instances[row.id], out[row.id])
        instance = run.instance(task_id, map_index)
        if instance and instance.state is TaskState.UPSTREAM_FAILED and (failed := _failures_before(run, instance)):
            return [Reason("Upstream", f"It was not run, since {first_few(failed, MOST_NAMED)} failed.")]
        if instance and instance.state is TaskState.QUEUED:
            return [Reason("Worker", "Its worker is ending other attempts, or loading its code and libraries.")]
        if instance is None or instance.state in FINISHED or instance.state is TaskState.RUNNING:
            return []
        preemption = list(_of_preemption(conn, instance))
        if reasons := [*_of_run(conn, row), *_of_instance(conn, run, instance)]:
            return preemption + reasons
    question = msgspec.json.encode([row.id, task_id, map_index]).decode()
    if answer := component_rpc.ask(database, "scheduler", question, SCHEDULER_TIMEOUT):
        return [*preemption, Reason("Queue", answer)]
    return [Reason("Scheduler", "Nothing holds it back, but no scheduler is answering. Start one: rayflow scheduler")]


def _of_preemption(conn: Connection, instance: InstanceRow) -> Iterator[Reason]:
    if instance.state is TaskState.SCHEDULED and instance.attempt_id:
        for last in attempts.attempts_in_full(conn, instance.run, instance.task_id, instance.map_index)[-1:]:
            if last.cause is Cause.PREEMPTED and last.try_number == instance.try_number:
                yield Reason("Preempted", last.error)


def _of_run(conn: Connection, row: RunRow) -> Iterator[Reason]:
    is_by_team = False
    if row.backfill_id:
        (backfill,) = backfills.backfill_limits(conn, [row.backfill_id])
        limit, owner, is_paused = backfill.max_active_runs, f"backfill {backfill.id}", backfill.is_paused
        is_paused &= row.state is RunState.QUEUED
    else:
        dag = find_dag(conn, row.dag_id)
        header = versions.get_spec(conn, dag.version_id).header
        limit, is_by_team = header.max_active_runs, split_key(dag.file)[0] == SUBMITTED
        owner, is_paused = f"DAG {row.dag_id!r}", dag.is_paused
    if is_paused:
        yield Reason("Paused", f"The {owner} is paused.")
    if row.end_date:
        yield Reason("Run", f"Its run has ended as {row.state}. Clear the task to run it.")
    elif row.state is RunState.QUEUED and row.run_after > datetime.now(UTC):
        yield Reason("Run", f"Its run is not due until {_time(row.run_after)}.")
    elif (
        row.state is RunState.QUEUED
        and len(others := dag_runs.running_beside(conn, row, is_by_team=is_by_team)) >= limit
    ):
        named = first_few(others, MOST_NAMED)
        yield Reason("Run", f"Its run is queued, since the {owner} has max_active_runs={limit} and is running {named}.")


def _of_instance(conn: Connection, run: Run, instance: InstanceRow) -> Iterator[Reason]:
    task_run, due = run.task_runs[instance.task_id], _time(instance.due_at)
    match instance.state:
        case None:
            yield from _upstream(run, task_run, instance.map_index)
            stopping = run.still_stopping(task_run, instance.map_index) if task_run.spec.is_teardown else ()
            if names := sorted({repr(one.task_id) for one in stopping if not run.instance_of(one)}):
                yield Reason("Upstream", f"It waits for {first_few(names, MOST_NAMED)} to stop.")
            if task_run.spec.depends_on_past and (
                blocker := depends_on_past.blocker(conn, run.row, run.graph, instance.task_id)
            ):
                where = f"the previous run, {blocker.run_id}, where it is {blocker.state}"
                yield Reason("Previous run", f"It needs {blocker.task_id!r} to succeed in {where}.")
        case TaskState.SCHEDULED if not pools.table.get(conn, task_run.spec.pool):
            yield Reason("Pool", missing_pool(task_run.spec.pool))
        case TaskState.SCHEDULED if instance.reason:
            yield Reason("Resources", instance.reason)
            if find_dag(conn, run.row.dag_id).version_id != run.row.version_id:
                yield Reason("Code", "The DAG has changed since this run began. Clear the task to use the new code.")
        case TaskState.UP_FOR_RETRY:
            yield Reason("Retry", f"Try {instance.try_number} failed, and the next is due at {due}.")
        case TaskState.UP_FOR_RESCHEDULE if instance.reason:
            yield Reason("Reschedule", f"{instance.reason} It runs again at {due}.")
        case TaskState.UP_FOR_RESCHEDULE:
            yield Reason("Reschedule", f"The sensor pokes again at {due}.")
        case TaskState.RESTARTING:
            yield Reason("Restart", "It was cleared while it ran, and starts again once that attempt has stopped.")
        case TaskState.AWAITING_INPUT:
            yield Reason("Input", f"It waits for a person to answer{due and f', until {due}'}.")
        case TaskState.DEFERRED if wait := waits.get_wait(conn, instance.attempt_id or 0):
            unowned = "" if wait.owner else " No triggerer has taken it up. Start one: rayflow triggerer"
            yield Reason("Trigger", f"It waits for the trigger {wait.classpath}{due and f', until {due}'}.{unowned}")


def _upstream(run: Run, task_run: TaskRunState, map_index: int) -> Iterator[Reason]:
    is_decided = verdict(task_run.spec.trigger_rule, *run.upstream_states(task_run, map_index)) is not WAIT
    needed = dict.fromkeys(
        task_run.task.sources if is_decided else (*task_run.task.awaited, *task_run.spec.setups, *task_run.task.sources)
    )
    waits_for = []
    for other in run.present(needed):
        is_aligned = other.task.aligned_with(task_run.task) and map_index in other.instances
        instances = [other.instances[map_index]] if is_aligned else other.instances.values()
        if states := [instance.state or "waiting" for instance in instances if instance.state not in FINISHED]:
            count = f"{len(states):,} of {len(instances):,} unfinished"
            waits_for.append(f"{other.spec.task_id!r} ({count if len(instances) > 1 else states[0]})")
    if waits_for:
        named = first_few(waits_for, MOST_NAMED)
        yield Reason("Upstream", f"It waits for {named}, under the trigger rule {task_run.spec.trigger_rule}.")


def _failures_before(run: Run, instance: InstanceRow) -> list[str]:
    """Find the tasks that failed by themselves, back along the edges that passed a failure on."""
    failed, seen, to_visit = [], {instance.task_id}, [run.task_runs[instance.task_id]]
    while to_visit:
        spec = to_visit.pop().spec
        for other in run.present(name for name in (*spec.upstream, *spec.setups) if name not in seen):
            seen.add(other.spec.task_id)
            states = {one.state for one in other.instances.values()}
            if TaskState.FAILED in states:
                failed.append(repr(other.spec.task_id))
            if TaskState.UPSTREAM_FAILED in states:
                to_visit.append(other)
    return sorted(failed)


def _time(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC" if moment else ""
