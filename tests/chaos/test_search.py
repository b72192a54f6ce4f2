"""The example of a search over child tasks, on two nodes, while its parent and the scheduler are killed."""

import os
import signal
from pathlib import Path

import pytest

from rayflow.worker.folders import WorkerFolder
from rayflow.worker.journal import read_journal
from tests.deployment import eventually

pytestmark = pytest.mark.slow
pytest.importorskip("optuna")

EXAMPLE = Path(__file__).parents[2] / "examples/search/search.py"
TRIALS = 10


def trials_of(run, *states):
    return [one for one in run.instances() if one["parent_task_id"] and (not states or one["state"] in states)]


def await_trial(run, number):
    eventually(lambda: any(one["map_index"] >= number for one in trials_of(run, "running")), 120)


def test_no_trial_runs_twice_and_poor_ones_are_stopped(rayflow):
    rayflow.write("optuna_search.py", EXAMPLE.read_text())
    rayflow.unpause("optuna_search")
    run = rayflow.trigger("optuna_search", conf={"trials": TRIALS})

    await_trial(run, 2)
    (folder,) = Path("/tmp").glob(f"rayflow-*/*/{run.instance('search')['hostname']}")
    os.kill(read_journal(WorkerFolder(folder)).pids[-1], signal.SIGKILL)
    await_trial(run, 5)
    os.kill(rayflow.pid("scheduler"), signal.SIGKILL)

    assert run.wait() == "success"
    assert [one["cause"] for one in run.attempts("search")] == ["worker_died", None]
    best = run.value("search")
    assert best["trials"] == TRIALS and best["accuracy"] > 0.95
    trials = trials_of(run)
    assert [one["rendered_fields"]["op_args"] for one in trials] == [[number] for number in range(TRIALS)]
    assert {len(run.attempts("search.fit", one["map_index"])) for one in trials} == {1}
    assert {one["state"] for one in trials} == {"success", "skipped"}
    assert any(run.attempts("search.fit", one["map_index"])[0]["cause"] == "stopped" for one in trials)
