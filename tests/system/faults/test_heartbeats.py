"""Missed heartbeats, on an installation of their own, so that no other test depends on a short timeout."""

import pytest

from tests.deployment import Deployment, eventually, is_alive

pytestmark = pytest.mark.slow

TIMEOUT = 6
SETTINGS = {
    "core__killed_task_cleanup_time": 1,
    "scheduler__task_instance_heartbeat_sec": 0.5,
    "scheduler__task_instance_heartbeat_timeout": TIMEOUT,
    "scheduler__task_instance_heartbeat_timeout_detection_interval": 0.2,
    "ray__num_cpus": 2,
    "ray__dashboard": False,
}


@pytest.fixture(scope="module", params=["RayExecutor", "LocalExecutor"])
def rayflow(request, tmp_path_factory):
    deployment = Deployment(tmp_path_factory.mktemp("heartbeats"), core__executor=request.param, **SETTINGS)
    with deployment.watched():
        yield deployment


def test_a_stopped_worker_misses_its_heartbeat_and_is_killed(start, tmp_path):
    run = start("""
        @task
        def frozen():
            (SCRATCH / "pid").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
        frozen()
    """)
    assert run.wait() == "failed"
    assert run.instance("frozen")["cause"] == "heartbeat_missed"
    eventually(lambda: not is_alive(int((tmp_path / "pid").read_text())))


def test_holding_the_gil_is_no_missed_heartbeat_but_a_timeout_still_ends_it(start):
    run = start(f"""
        @task
        def patient():
            ctypes.PyDLL(None).sleep({TIMEOUT + 2})

        @task(execution_timeout=timedelta(seconds=0.5))
        def stuck():
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM, signal.SIGTERM])
            ctypes.PyDLL(None).sleep(600)

        patient(), stuck()
    """)
    run.wait()
    assert run.states() == {"patient": "success", "stuck": "failed"}
    assert run.instance("stuck")["cause"] == "timeout"
