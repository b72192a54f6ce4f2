import itertools
import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from rayflow.core.changes import Changes
from rayflow.core.runs import advance
from rayflow.core.runs.graph import Graph
from rayflow.core.runs.run import Run
from rayflow.model.dag_spec import DagHeader, DagSpec, Schedule, TaskSpec, TimetableSpec
from rayflow.model.rows import InstanceRow, RunRow
from rayflow.model.states import RunType, TaskState, TriggerRule

ROWS = [
    json.loads(line)
    for line in (Path(__file__).parents[1] / "conformance/trigger_rules.jsonl").read_text().splitlines()
]
NOW = datetime(2024, 1, 1, tzinfo=UTC)
STATES = {"run": "scheduled", "wait": None}


def state_after(rule, upstream_states):
    """Start a run in which every upstream task is running, and then give each its state."""
    names = [f"upstream_{number}" for number in range(len(upstream_states))]
    tasks = (*(TaskSpec(name, "Test") for name in names), TaskSpec("it", "Test", tuple(names), TriggerRule(rule)))
    graph = Graph(DagSpec(DagHeader("d", "d.py", Schedule(TimetableSpec("NullTimetable"))), tasks))
    row = RunRow(
        dag_id="d", run_id="r", run_type=RunType.MANUAL, version_id=1, snapshot_id="", run_after=NOW, queued_at=NOW
    )
    run = Run(row, graph, [*(InstanceRow(0, name, state=TaskState.RUNNING) for name in names), InstanceRow(0, "it")])
    changes = Changes(NOW, itertools.count())
    advance.start(run, changes)
    for name, state in zip(names, upstream_states, strict=True):
        if state in set(TaskState):
            run.set_state(run.instance(name, -1), TaskState(state), changes)
    advance.settle(run, changes)
    return run.instance("it", -1).state


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['rule']}-{'-'.join(map(str, row['upstream']))}")
def test_verdict_is_the_one_recorded_from_airflow(row):
    for order in set(itertools.permutations(row["upstream"])):
        assert state_after(row["rule"], order) == STATES.get(row["expected"], row["expected"])
