import itertools
import json
from pathlib import Path

import pytest

from rayflow.core.changes import Changes
from rayflow.core.runs import advance
from rayflow.core.runs.trigger_rules import RULES
from rayflow.model.states import TaskState, TriggerRule
from tests.core.harness import NOW, dag, new_run, task

ROWS = [
    json.loads(line)
    for line in (Path(__file__).parents[2] / "conformance/trigger_rules.jsonl").read_text().splitlines()
]
STATES = {"run": "scheduled", "wait": None}


def state_after(rule, upstream_states):
    """Start a run in which every upstream task is running, and then give each its state."""
    names = [f"upstream_{number}" for number in range(len(upstream_states))]
    spec = dag("d", *map(task, names), task("it", *names, trigger_rule=TriggerRule(rule)))
    run = new_run(spec, states=dict.fromkeys(names, TaskState.RUNNING))
    changes = Changes(NOW, itertools.count())
    advance.start(run, changes)
    for name, state in zip(names, upstream_states, strict=True):
        if state in set(TaskState):
            # Not `set_state`, since no running task can become upstream_failed.
            run._change_state(run.instance(name, -1), TaskState(state), changes, None)
    advance.settle(run, changes)
    return run.instance("it", -1).state


def test_every_rule_has_its_clauses():
    assert RULES.keys() == set(TriggerRule)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['rule']}-{'-'.join(map(str, row['upstream']))}")
def test_verdict_is_the_one_recorded_from_airflow(row):
    for order in set(itertools.permutations(row["upstream"])):
        assert state_after(row["rule"], order) == STATES.get(row["expected"], row["expected"])
