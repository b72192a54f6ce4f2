"""Workers that cannot start, and callbacks that do not end."""

import shutil
import socket
from pathlib import Path

import pytest

from tests.deployment import eventually, is_alive


def test_a_task_whose_python_cannot_start_fails_and_says_where_and_why(start):
    run = start("task(lambda: 1, task_id='a', runtime_env={'env_vars': {'PYTHONHOME': '/nowhere'}})()")
    assert run.wait() == "failed"
    error = run.instance("a")["error"]
    assert f"could not be started on {socket.gethostname()}" in error and "encodings" in error


@pytest.mark.slow
def test_a_gang_whose_python_cannot_start_is_not_run_again(start):
    run = start("task(lambda: 1, task_id='a', num_workers=2, runtime_env={'env_vars': {'PYTHONHOME': '/nowhere'}})()")
    assert (run.wait(), len(run.attempts("a"))) == ("failed", 2)


def test_ray_is_not_asked_to_start_a_python_that_does_not_exist(rayflow, start):
    rayflow.require_ray()
    run = start("task(lambda: 1, task_id='a', runtime_env={'py_executable': '/nowhere/python'})()")
    assert run.wait() == "failed"
    assert "/nowhere/python: not found" in run.instance("a")["reason"]


@pytest.mark.slow
def test_a_task_fails_when_no_process_starts_in_the_environment_that_ray_has_built(rayflow, start, tmp_path):
    rayflow.require_ray()
    shutil.make_archive(tmp_path / "extra", "zip", Path(__file__).parents[2] / "installed")
    run = start("""
        setup = {"working_dir": f"file://{SCRATCH}/extra.zip", "config": {"setup_timeout_seconds": 5}}
        task(lambda: 1, task_id='a', num_cpus=1, runtime_env={"py_executable": "/bin/false", **setup})()
    """)
    eventually(lambda: "Its worker is starting on" in str(run.get("/taskInstances/a/dependencies")))
    assert run.wait() == "failed"
    assert "under its runtime_env's py_executable" in run.instance("a")["reason"]


@pytest.mark.slow
def test_hung_callbacks_run_out_of_time(start, tmp_path):
    run = start(
        "task(lambda: 1 / 0, task_id='a', on_failure_callback=[lambda _: time.sleep(600), page])()",
        "on_failure_callback=hold_the_interpreter",
        """
        def page(context):
            (SCRATCH / "paged").touch()
        def hold_the_interpreter(context):
            (SCRATCH / f"pid-{os.getpid()}").touch()
            sum(range(10**14))
        """,
    )
    assert run.wait() == "failed"
    assert (tmp_path / "paged").exists() and "callback_timeout" in run.log("a")
    pid = int(eventually(lambda: next(tmp_path.glob("pid-*"), None)).name.removeprefix("pid-"))
    eventually(lambda: not is_alive(pid))
