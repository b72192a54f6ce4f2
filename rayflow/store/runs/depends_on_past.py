"""Finding what a task with `depends_on_past` waits for in the previous run."""

from typing import NamedTuple

from sqlalchemy import Connection, exists, select

from rayflow.core.runs.graph import Graph
from rayflow.model.rows import RunRow
from rayflow.model.states import RunType, TaskState
from rayflow.store.db.schema import backfill_run, dag_run, task_instance
from rayflow.store.runs.dag_runs import in_history_of

run, instance, date = dag_run.c, task_instance.c, backfill_run.c
BY_HAND = (RunType.MANUAL, RunType.OPERATOR_TRIGGERED, RunType.ASSET_MATERIALIZATION)
GOOD_ENOUGH = (TaskState.SUCCESS, TaskState.SKIPPED, TaskState.REMOVED)


class Blocker(NamedTuple):
    """A task of the previous run that has to succeed first."""

    run: int
    run_id: str
    task_id: str
    state: str


def blocker(conn: Connection, row: RunRow, graph: Graph, task_id: str) -> Blocker | None:
    if row.logical_date is None:
        return None
    task = graph.tasks[task_id]
    earlier = [run.dag_id == row.dag_id, run.logical_date < row.logical_date, in_history_of(row.team)]
    earlier_dates = exists().where(date.backfill_id == row.backfill_id, date.logical_date < row.logical_date)
    if row.backfill_id and not conn.scalar(select(earlier_dates)):
        return None  # A backfill has to start somewhere.
    if graph.header.schedule.catchup:
        earlier.append(run.run_type.not_in(BY_HAND))
    latest = select(*run["id", "run_id", "logical_date"]).where(*earlier).order_by(run.logical_date.desc()).limit(1)
    previous = conn.execute(latest).first()
    if previous is None or previous.logical_date < (task.spec.start_date or previous.logical_date):
        return None
    needed = [task_id, *task.downstream] if task.spec.wait_for_downstream else [task_id]
    query = select(instance.task_id, instance.state).where(instance.run == previous.id, instance.task_id.in_(needed))
    found = conn.execute(query.distinct()).all()
    if not task.spec.ignore_first_depends_on_past and all(name != task_id for name, _ in found):
        return Blocker(previous.id, previous.run_id, task_id, "not part of that run")
    unmet = (
        Blocker(previous.id, previous.run_id, name, state or "waiting")
        for name, state in found
        if state not in GOOD_ENOUGH
    )
    return next(unmet, None)
