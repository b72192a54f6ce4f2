"""Clearing and marking runs and task instances."""

from collections.abc import Collection

from rayflow.core.changes import InstanceKey, key_of
from rayflow.core.runs import advance, clear_and_mark
from rayflow.core.runs.instances import interrupt
from rayflow.core.runs.relatives import widen
from rayflow.core.runs.run import Run
from rayflow.model.api.rest import Change
from rayflow.model.errors import ConflictError
from rayflow.model.rows import InstanceRow
from rayflow.model.states import FAILURES, FINISHED, IN_FLIGHT, RunState, TaskState
from rayflow.operations.checks.text import check_text
from rayflow.operations.lookups import find_run
from rayflow.operations.runs.assigned_users import check_may_pass
from rayflow.operations.runs.edits import Edit
from rayflow.operations.runs.scopes import Choice, Chooser, Scope
from rayflow.store.db.database import Connection
from rayflow.store.runs import live


def clear(
    conn: Connection,
    scope: Scope,
    *,
    states: Collection[TaskState | None] | None = None,
    only_new: bool = False,
    latest: bool | None = None,
    resume: bool = False,
    refuse_running: bool = False,
    note: str | None = None,
    dry_run: bool = False,
) -> dict[InstanceKey, Change]:
    """Run tasks again, or only those that have one of `states`. With `latest` None, their DAG says on which code."""
    check_text("A note", note)
    states = () if only_new else states
    edit = Edit(conn, Chooser(conn, for_clear=True, latest=only_new or latest), scope, dry_run)

    def is_wanted(instance: InstanceRow) -> bool:
        # What a stop skipped counts with what failed.
        return states is None or (TaskState.FAILED if instance.was_stopped else instance.state) in states

    for run, chosen in edit.open(is_wanted, for_new=only_new):
        if refuse_running and (busy := next((i for i in chosen if i.state in IN_FLIGHT), None)):
            raise ConflictError(f"The task {busy.task_id!r} is running in {run.row.run_id!r}")
        for instance in chosen:
            instance.note = instance.note if note is None else note or None
        edit.clear(run, chosen, resume=resume)
    return edit.changed


def mark(
    conn: Connection, scope: Scope, state: TaskState | None, by: str, *, note: str | None = None, dry_run: bool = False
) -> dict[InstanceKey, Change]:
    """Give tasks a finished state, a note or both. What failed downstream of them gets another chance.

    An empty note removes the note.
    """
    check_text("A note", note)
    edit = Edit(conn, Chooser(conn, for_clear=False), scope, dry_run)

    def differs(instance: InstanceRow) -> bool:
        return instance.state is not state or bool(instance.was_stopped)

    for run, chosen in edit.open(lambda instance: note is not None or differs(instance)):
        for instance in chosen:
            instance.note = instance.note if note is None else note or None
            edit.changes.save(instance)
            edit.changed[key_of(instance)] = "marked"
        if state and (changing := list(filter(differs, chosen))):
            check_may_pass(conn, run, changing, state, by)
            _mark_instances(edit, run, changing, state, f"{by} marked it {state}.")
    return edit.changed


def mark_run(
    conn: Connection, dag_id: str, run_id: str, state: RunState | None, by: str, note: str | None = None
) -> None:
    """Give a run a state, a note or both. Marking a finished run as queued lets whatever has not run in it go ahead."""
    check_text("A note", note)
    if note is not None:
        live.change_runs(conn, [find_run(conn, dag_id, run_id).id], note=note or None)
    if state is None:
        return
    edit = Edit(conn, Chooser(conn, for_clear=False), Scope(dag_id, run_id), dry_run=False)
    for run, _ in edit.open(None):
        if state is RunState.SUCCESS:
            undone = [one for one in run.instances() if one.state not in FINISHED - FAILURES or one.was_stopped]
            check_may_pass(conn, run, undone, TaskState.SUCCESS, by)
        if state in (RunState.SUCCESS, RunState.FAILED):
            clear_and_mark.mark_run(run, state, f"{by} marked the run {state}.", edit.changes)
        elif run.row.end_date:
            edit.clear(run, ())


def _mark_instances(edit: Edit, run: Run, instances: list[InstanceRow], state: TaskState, reason: str) -> None:
    for instance in instances:
        interrupt(run, instance, state, reason, edit.changes)
    marked = {(instance.task_id, instance.map_index) for instance in instances}
    after = Choice(run.graph, 0, None, widen(run.graph, marked, upstream=False, downstream=True))
    undone = (i for i in run.instances() if i.state in FAILURES or (i.was_stopped and state not in FAILURES))
    released = [i for i in undone if after.has(i.task_id, i.map_index) and (i.task_id, i.map_index) not in marked]
    # Whoever marked the run a success has done without what that skipped.
    is_settled = run.row.state is RunState.SUCCESS and bool(run.stopped()) and state is not TaskState.FAILED
    if released and not is_settled:
        edit.clear(run, released)
    elif run.row.end_date and not is_settled:
        advance.finish_if_done(run, edit.changes)
