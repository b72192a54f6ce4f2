import re
from pathlib import Path

import pytest

from rayflow.core.changes import Changes
from rayflow.core.runs.transitions import OVERRIDES, TRANSITIONS, IllegalTransitionError
from rayflow.model.states import TaskState
from tests.core.harness import NOW, dag, new_run, task


def test_an_illegal_transition_is_refused_and_changes_nothing():
    run, changes = new_run(dag("d", task("a")), states={"a": TaskState.FAILED}), Changes(NOW, iter(()))
    instance = run.instance("a", -1)
    with pytest.raises(IllegalTransitionError, match="'a' cannot go from failed to success"):
        run.set_state(instance, TaskState.SUCCESS, changes)
    with pytest.raises(IllegalTransitionError):
        run.override_state(instance, TaskState.RUNNING, changes)
    assert (instance.state, changes.has_writes) == ("failed", False)


def test_the_table_has_every_state_and_all_that_the_manual_draws():
    assert TRANSITIONS.keys() == {None, *TaskState}
    states = {"none": None} | {state.value: state for state in TaskState}
    arrows = re.findall(r"(\w+) --> (\w+)", (Path(__file__).parents[3] / "docs/concepts.md").read_text())
    assert len(arrows) > 20
    for old, new in arrows:
        assert states[new] in TRANSITIONS[states[old]] or (new == "restarting" and states[new] in OVERRIDES)
