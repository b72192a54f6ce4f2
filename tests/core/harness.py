"""Runs in memory, for tests of the core that need no database."""

from datetime import UTC, datetime

from rayflow.core.runs.graph import Graph
from rayflow.core.runs.run import Run
from rayflow.model.dag_spec import DagHeader, DagSpec, Schedule, TaskSpec, TimetableSpec
from rayflow.model.rows import InstanceRow, RunRow
from rayflow.model.states import RunType

NOW = datetime(2024, 1, 1, tzinfo=UTC)


def task(task_id, *upstream, **fields):
    return TaskSpec(task_id, "Test", upstream, **fields)


def dag(dag_id, *tasks, file=None, **header):
    schedule = Schedule(TimetableSpec("NullTimetable"))
    return DagSpec(DagHeader(dag_id, file or f"{dag_id}.py", schedule, **header), tasks)


def new_run(spec, number=1, states=None):
    row = RunRow(
        id=number,
        dag_id=spec.header.dag_id,
        run_id=f"run_{number}",
        run_type=RunType.MANUAL,
        version_id=1,
        snapshot_id="",
        run_after=NOW,
        queued_at=NOW,
    )
    instances = [
        InstanceRow(number, one.task_id, state=(states or {}).get(one.task_id), max_tries=one.retries)
        for one in spec.tasks
    ]
    return Run(row, Graph(spec), instances)
