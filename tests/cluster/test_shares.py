"""Two teams' users submit work to a node of two GPUs, of which each team is promised one."""

import os
import subprocess
import sys
import time

import pytest

from tests.deployment import PASSWORD, RunView, eventually

pytestmark = pytest.mark.slow

SCRIPT = """
import sys, time
from pathlib import Path
from rayflow import Client, dag, task

@task(num_gpus=1, max_reruns=0)
def fit(number, folder, checkpoint):
    step = checkpoint.load() or 0
    while not Path(folder, "end").exists():
        if checkpoint.is_draining:
            Path(folder, f"draining-{number}").touch()
        if not Path(folder, "hold").exists():
            step += 1
            with Path(folder, f"steps-{number}").open("a") as steps:
                print(step, file=steps)
            Path(folder, f"saved-{number}").touch()
            checkpoint.save(step)
        time.sleep(0.1)
    return step

@task(num_gpus=1)
def urgent(folder):
    Path(folder, "started").touch()

@dag
def sweep(folder):
    fit.partial(folder=folder).expand(number=[0, 1])

@dag
def job(folder):
    urgent(folder)

if __name__ == "__main__":
    user, name, folder = sys.argv[1:]
    print(Client(username=user).submit(globals()[name](folder)).run_id)
"""


@pytest.fixture
def submit(rayflow, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "work.py").write_text(SCRIPT)
    environ = os.environ | {"RAYFLOW_URL": rayflow.url, "RAYFLOW_PASSWORD": PASSWORD, "RAYFLOW_HOME": str(tmp_path)}
    for user, team in (("ann", "nlp"), ("bob", "vision")):
        rayflow.call("PUT", f"/teams/{team}", {"gpus": 1})
        rights = {"role": "operator", "may_submit": True, "team": team}
        rayflow.call("POST", "/users", {"username": user, "password": PASSWORD, **rights})

    def submit(user, name):
        command = [sys.executable, "-B", "work.py", user, name, str(tmp_path)]
        return RunView(rayflow, name, subprocess.check_output(command, cwd=project, env=environ, text=True).strip())

    yield submit
    (tmp_path / "end").touch()
    # Or the other tests' work, which is of no team and cannot be preempted, would get no GPU.
    for team in ("nlp", "vision"):
        rayflow.call("PUT", f"/teams/{team}", {"gpus": 0})


def test_a_borrower_gives_way_at_its_next_save_keeps_its_own_and_repeats_no_step(submit, tmp_path):
    sweep = submit("ann", "sweep")
    eventually(lambda: len(list(tmp_path.glob("saved-*"))) == 2)
    (tmp_path / "hold").touch()
    job = submit("bob", "job")
    (draining,) = eventually(lambda: list(tmp_path.glob("draining-*")))
    victim = int(draining.name[-1])
    assert job.instance("urgent")["state"] == "scheduled"

    (tmp_path / "hold").unlink()
    released_at = time.time()
    assert job.wait() == "success"
    print(f"The owner's task began {(tmp_path / 'started').stat().st_mtime - released_at:.2f} s after the next save")
    eventually(lambda: (tmp_path / f"saved-{victim}").stat().st_mtime > (tmp_path / "started").stat().st_mtime)
    (tmp_path / "end").touch()
    assert sweep.wait() == "success"

    first, second = sweep.attempts("fit", victim)
    assert (first["cause"], second["cause"], second["try_number"]) == ("preempted", None, 1)
    assert "of bob, since the team vision took back its share" in first["error"]
    assert first["error"] in sweep.log("fit", map_index=victim)
    assert len(sweep.attempts("fit", 1 - victim)) == 1
    for number in (0, 1):
        steps = list(map(int, (tmp_path / f"steps-{number}").read_text().split()))
        assert steps == list(range(1, sweep.value("fit", map_index=number) + 1))
