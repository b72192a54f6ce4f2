import os
import signal
import time

import pytest

from tests.chaos.conftest import IS_LONG
from tests.deployment import eventually, is_alive

pytestmark = pytest.mark.slow

WAIT = """
def wait_for(name, ti):
    print(ti.id, file=(SCRATCH / "executions").open("a"), flush=True)
    while not (SCRATCH / name).exists():
        time.sleep(0.05)
"""


def test_a_database_that_is_down_past_the_heartbeat_timeout_fails_no_task(rayflow, own_postgres, start, tmp_path):
    run = start(
        """
        @task
        def work(until, ti):
            wait_for(until, ti)
            return until
        work.expand(until=["during", "after"])
        """,
        before=WAIT,
    )
    eventually(lambda: list(run.states().values()) == ["running"] * 2)
    own_postgres.stop()
    (tmp_path / "during").touch()
    time.sleep(60 if IS_LONG else 12)
    own_postgres.start()
    eventually(lambda: run.states() == {"work[0]": "success", "work[1]": "running"})
    (tmp_path / "after").touch()
    assert (run.wait(), run.value("work", map_index=0)) == ("success", "during")
    assert len((tmp_path / "executions").read_text().split()) == 2


def test_a_task_that_returns_a_secret_ends_while_the_api_server_is_down(rayflow, start, tmp_path):
    run = start(
        """
        @task
        def make(ti):
            wait_for("go", ti)
            return {"password": "hunter22"}
        task(lambda made: (SCRATCH / made["password"]).touch(), task_id="use")(make())
        """,
        before=WAIT,
    )
    run.wait_for("make", "running")
    os.kill(rayflow.pid("standalone"), signal.SIGSTOP)
    try:
        os.kill(rayflow.pid("api-server"), signal.SIGKILL)
        (tmp_path / "go").touch()
        eventually((tmp_path / "hunter22").exists)
    finally:
        os.kill(rayflow.pid("standalone"), signal.SIGCONT)
    eventually(rayflow.is_answering)
    assert (run.wait(), run.value("make")) == ("success", {"password": "***"})


def test_tasks_read_variables_and_write_logs_while_the_api_server_is_down(rayflow, start, tmp_path):
    rayflow.call("POST", "/variables", {"key": "colour", "value": "green"})
    run = start(
        """
        @task
        def read(ti):
            wait_for("go", ti)
            print("x" * 100_000)
            (SCRATCH / "asking").touch()
            log_metric("loss", 1)
            return Variable.get("colour")
        read()
        """,
        before=WAIT,
    )
    run.wait_for("read", "running")
    # With its supervisor stopped, nothing brings it back.
    os.kill(rayflow.pid("standalone"), signal.SIGSTOP)
    os.kill(rayflow.pid("api-server"), signal.SIGKILL)
    (tmp_path / "go").touch()
    eventually((tmp_path / "asking").exists)
    time.sleep(2)
    os.kill(rayflow.pid("standalone"), signal.SIGCONT)
    eventually(rayflow.is_answering)
    assert (run.wait(), run.value("read")) == ("success", "green")
    assert "x" * 100_000 in run.log("read") and "Waiting for the API server" in run.log("read")


def test_a_log_and_a_value_outlive_their_node(rayflow, cluster, start, tmp_path):
    node = cluster.add_node(num_cpus=0, resources={"doomed": 2})
    run = start(
        """
        @task(resources={"doomed": 1}, max_reruns=0)
        def talk(data):
            while True:
                print(time.time())
                time.sleep(0.1)

        data = task(lambda: b"x" * 2**23, task_id="produce", resources={"doomed": 1})()
        size = task(lambda data: len(data), task_id="consume", trigger_rule="all_done")(data)
        talk(data) >> size
        """
    )
    run.wait_for("talk", "running")
    eventually(lambda: len(run.log("talk").split()) > 20)
    killed_at = time.time()
    cluster.kill_node(node)
    assert (run.wait(), run.value("consume"), run.instance("talk")["cause"]) == ("success", 2**23, "node_lost")
    assert float(run.log("talk").split()[-1]) > killed_at - 2


def test_a_task_that_floods_its_log_succeeds_and_the_log_is_whole(rayflow, start):
    megabytes = 1000 if IS_LONG else 50
    run = start(f"""
        @task
        def flood():
            for _ in range({megabytes}):
                sys.stdout.write(("x" * 999 + "\\n") * 1000)
        flood()
    """)
    assert run.wait() == "success"
    (attempt,) = run.attempts("flood")
    assert next(rayflow.home.glob(f"storage/logs/*/{attempt['id']}.log")).stat().st_size == megabytes * 10**6
    assert run.log("flood").startswith("x" * 999)
    eventually(lambda: not (rayflow.home / "storage/logs/running" / attempt["id"]).exists())


def test_a_daemon_does_not_outlive_a_worker_that_was_killed(start):
    run = start("""
        @task
        def leave(ti):
            ti.xcom_push("pid", int(subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True)))
            os.kill(os.getpid(), signal.SIGKILL)
        leave()
    """)
    assert run.wait() == "failed"
    eventually(lambda: not is_alive(run.value("leave", "pid")))
