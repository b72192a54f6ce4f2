"""Faults that take a whole installation of their own."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

from tests.deployment import UNSHARE, Deployment, eventually, is_alive
from tests.server.site import dag_source

pytestmark = pytest.mark.slow

DAG = """
import os, time
from pathlib import Path
from rayflow import DAG, task

@task
def step(name, ti):
    print(name, file=Path({folder!r}, "executions").open("a"), flush=True)
    while name == "long" and not Path({folder!r}, "go").exists():
        time.sleep(0.05)

with DAG("d"):
    step.override(task_id="first")("first") >> step.override(task_id="long")("long")
"""


@pytest.fixture
def install(own_postgres, tmp_path):
    def install(**settings):
        rayflow = Deployment(
            tmp_path, database__sql_alchemy_conn=own_postgres.new_database(), ray__dashboard=False, **settings
        )
        rayflow.write("d.py", DAG.format(folder=str(tmp_path)))
        return rayflow

    return install


def start_run(rayflow):
    rayflow.unpause("d")
    run = rayflow.trigger("d")
    run.wait_for("long", "running")
    return run


def finish(run, folder):
    """Return what was executed, and the try and cause of each attempt of the long task."""
    (folder / "go").touch()
    assert run.wait() == "success"
    return (folder / "executions").read_text().split(), [(a["try_number"], a["cause"]) for a in run.attempts("long")]


RERUN = (["first", "long", "long"], [(1, "node_lost"), (1, None)])
UNDISTURBED = (["first", "long"], [(1, None)])


def test_when_the_ray_head_is_replaced_finished_work_stays_and_the_rest_reruns(install, tmp_path):
    with install() as rayflow:
        run = start_run(rayflow)
        rayflow.processes("/gcs_server ")[0].kill()
        eventually(lambda: len(run.attempts("long")) == 2, 120)
        assert finish(run, tmp_path) == RERUN


@pytest.mark.parametrize("executor", ["RayExecutor", "LocalExecutor"])
@pytest.mark.parametrize("victims", ["everything", "the_supervisor"])
def test_the_standalone_is_killed_and_started_again(install, tmp_path, executor, victims):
    with install(core__executor=executor) as rayflow:
        run = start_run(rayflow)
        doomed = rayflow.processes() if victims == "everything" else [psutil.Process(rayflow.pid("standalone"))]
        # By descent, since a process can hide the environment by which the others are found.
        family = psutil.Process(rayflow.pid("standalone")).children(recursive=True)
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in doomed:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        rayflow.process.wait()
        eventually(lambda: not rayflow.is_answering())
        rayflow.__enter__()
        assert finish(run, tmp_path) == (RERUN if victims == "everything" else UNDISTURBED)
    assert not rayflow.processes()
    assert not [process for process in family if process.is_running() and is_alive(process.pid)]


FEW_WORKERS_FOR_A_GATEWAY = """
import sys
if sys.orig_argv[-1] == "scheduler":
    from rayflow.executors.ray import executor
    executor.MOST_ENDED_WORKERS = 3
    if {is_far}:
        executor.worker_socket = lambda *_: "/nowhere"
"""


@pytest.mark.parametrize("is_far", [False, True], ids=["over_a_socket", "by_rays_calls"])
def test_what_ray_keeps_of_ended_workers_goes_with_a_process_that_is_not_the_scheduler(install, tmp_path, is_far):
    (tmp_path / "hook").mkdir()
    (tmp_path / "hook/sitecustomize.py").write_text(FEW_WORKERS_FOR_A_GATEWAY.format(is_far=is_far))
    rayflow = install()
    rayflow.environ["PYTHONPATH"] = str(tmp_path / "hook")
    with rayflow:
        run = start_run(rayflow)
        scheduler = psutil.Process(rayflow.pid("scheduler"))
        (first_gateway,) = scheduler.children()
        rayflow.write(
            "fresh.py", dag_source("fresh", body="task(lambda n: n, task_id='t', num_workers=1).expand(n=[0] * 8)")
        )
        rayflow.unpause("fresh")
        fresh = rayflow.trigger("fresh")
        assert fresh.wait() == "success"
        assert [len(fresh.attempts("t", index)) for index in range(8)] == [1] * 8
        eventually(lambda: not is_alive(first_gateway.pid))
        assert not [one for one in scheduler.memory_maps() if "_raylet" in one.path]
        assert rayflow.output().count("Leading") == 1 and "has stopped" not in rayflow.output()
        assert finish(run, tmp_path) == UNDISTURBED
    assert not rayflow.processes()


@pytest.mark.alone
def test_with_default_settings_a_standby_replaces_a_frozen_leader_within_15_seconds(install, tmp_path):
    with install(core__executor="LocalExecutor") as rayflow:
        run = start_run(rayflow)
        rayflow.spawn("scheduler")
        eventually(lambda: "Standing by" in rayflow.output("scheduler"))
        os.kill(frozen := rayflow.pid("scheduler"), signal.SIGSTOP)
        eventually(lambda: "Leading" in rayflow.output("scheduler"), 15)
        os.kill(frozen, signal.SIGCONT)
        eventually(lambda: "Another scheduler has taken over" in rayflow.output())
        assert finish(run, tmp_path) == UNDISTURBED


def test_airflows_heartbeat_settings_fail_a_sleeping_task(install):
    rayflow, prefix = install(core__executor="LocalExecutor"), "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT"
    rayflow.environ |= {f"{prefix}_SEC": "600", f"{prefix}_TIMEOUT": "2", f"{prefix}_TIMEOUT_DETECTION_INTERVAL": "5"}
    rayflow.write(
        "nap.py", "from rayflow import *\nwith DAG('nap'): BashOperator(task_id='t', bash_command='sleep 600')"
    )
    with rayflow:
        rayflow.unpause("nap")
        run = rayflow.trigger("nap")
        assert (run.wait(), run.instance("t")["cause"]) == ("failed", "heartbeat_missed")
        eventually(lambda: not [one for one in rayflow.processes() if one.name() == "sleep"])


def test_a_full_storage_fails_only_the_task_whose_value_does_not_fit(install, tmp_path):
    (small := tmp_path / "small").mkdir()
    mount = [
        *UNSHARE,
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=2m none "$0" && exec "$@"',
        small,
    ]
    rayflow = install(wrapper=mount, core__executor="LocalExecutor", core__storage=small)
    rayflow.write(
        "full.py",
        """
        from rayflow import DAG, task
        with DAG("full"):
            big = task(lambda: b"x" * 2**22, task_id="big")()
            loud = task(lambda: print("line\\n" * 2**20 + "last"), task_id="loud", trigger_rule="all_done")()
            big >> loud >> task(lambda: b"x" * 2**17, task_id="modest")()
    """,
    )
    with rayflow:
        rayflow.unpause("full")
        run = rayflow.trigger("full")
        run.wait()
        assert run.states() == {"big": "failed", "loud": "success", "modest": "success"}
        assert "No space left on device" in run.instance("big")["error"]
        assert run.log("loud").startswith("Only the end of this log was kept") and run.log("loud").endswith("last")
