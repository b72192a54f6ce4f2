import os
import signal

import pytest

from tests.deployment import Deployment, eventually, is_alive

pytestmark = pytest.mark.slow

DAG = """
    from rayflow import dag, task

    @dag
    def brief():
        task(lambda: 1, task_id="one")()

    brief()
"""


def test_the_leader_deletes_history_only_once_told_to_and_leaves_no_process_behind(tmp_path):
    def retention_pids():
        return [one.pid for one in rayflow.processes("rayflow.scheduler.retention")]

    with (rayflow := Deployment(tmp_path, core__executor="LocalExecutor")):
        rayflow.write("brief.py", DAG)
        rayflow.unpause("brief")
        assert rayflow.trigger("brief").wait() == "success"
        assert not retention_pids()

    rayflow.environ["RAYFLOW__RETENTION__DAYS"] = "0.000001"
    with rayflow:
        eventually(lambda: "Deleted 1 run" in rayflow.output())
        assert not rayflow.runs("brief")
        (first,) = retention_pids()
        os.kill(rayflow.pid("scheduler"), signal.SIGKILL)
        eventually(lambda: not is_alive(first) and retention_pids())
    eventually(lambda: not rayflow.processes())
    assert "Traceback" not in rayflow.output()
