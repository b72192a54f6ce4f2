"""Creating runs."""

from collections.abc import Sequence
from datetime import datetime
from functools import cache, partial

import msgspec
from sqlalchemy import Connection

from rayflow.core.runs import deadlines
from rayflow.model.dag_spec import DagSpec
from rayflow.model.protocol.planning import PlannedRun
from rayflow.model.rows import CHARACTERS_IN_A_ROW, InstanceRow, RunRow
from rayflow.model.run_ids import dated_run_id, default_run_id
from rayflow.model.states import RunType
from rayflow.store.coordination import outbox
from rayflow.store.db import dialects
from rayflow.store.db.dialects import CHUNK, LARGEST_WRITE, chunks
from rayflow.store.db.schema import dag_run, task_instance
from rayflow.store.runs import dag_runs


def create_run(conn: Connection, run: RunRow, spec: DagSpec) -> bool:
    """Insert a queued run with its task instances, and set `run.id`. False if its run id or logical date is taken."""
    _insert(conn, [run], spec)
    outbox.send(conn, outbox.Subject.RUN, filter(None, [run.id]))
    return bool(run.id)


def insert_planned(conn: Connection, pattern: RunRow, planned: Sequence[PlannedRun], spec: DagSpec) -> list[RunRow]:
    """Insert planned runs, each like the pattern, and return those whose logical dates were free.

    The scheduler is not told of them.
    """
    usual_ids = [dated_run_id(pattern.run_type, spec.header, one) for one in planned]
    runs = [
        msgspec.structs.replace(
            pattern,
            run_id=one.run_id or usual_id,
            logical_date=one.interval[0],
            data_interval_start=one.interval[0],
            data_interval_end=one.interval[1],
            run_after=one.run_after,
        )
        for one, usual_id in zip(planned, usual_ids, strict=True)
    ]
    _insert(conn, runs, spec)
    # A timetable may give two runs one id, or make two due at once, and neither may be lost.
    if refused := [run for run in runs if not run.id]:
        for run in refused:
            run.run_id = _spare_id(run.run_type, run.logical_date or run.run_after)
        _insert(conn, refused, spec)
    return [run for run in runs if run.id]


def _spare_id(run_type: RunType, logical_date: datetime) -> str:
    return f"{default_run_id(run_type, logical_date)}_2"


def _insert(conn: Connection, runs: Sequence[RunRow], spec: DagSpec) -> None:
    average_runtime = cache(partial(dag_runs.average_runtime, conn, spec.header.dag_id))
    statement = dialects.insert(conn, dag_run).on_conflict_do_nothing()
    statement = statement.returning(*dag_run.c["id", "run_id", "logical_date"])  # type: ignore[assignment]
    rows_of_each = len(spec.tasks) + max((len(run.conf) for run in runs), default=0) // CHARACTERS_IN_A_ROW
    for some in chunks(runs, min(CHUNK, LARGEST_WRITE // (rows_of_each + 1) + 1)):
        values = []
        for run in some:
            deadlines.arm(run, spec.header.deadlines, average_runtime)
            values.append(msgspec.structs.asdict(run))
            del values[-1]["id"]
        ids = {(run_id, date): id for id, run_id, date in conn.execute(statement, values)}
        instances = []
        for run in some:
            run.id = ids.get((run.run_id, run.logical_date), 0)
            tasks = spec.tasks_at(run.logical_date) if run.id else ()
            instances += [InstanceRow(run.id, task.task_id, max_tries=task.retries) for task in tasks]
        dialects.upsert(conn, (task_instance, instances))
