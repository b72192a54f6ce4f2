import os
import signal

from tests.deployment import eventually

SLEEPER = """
@task({})
def sleeper(ti):
    print("going to sleep")
    ti.xcom_push("pid", os.getpid())
    time.sleep(600)
sleeper()
"""


def pid_of(run, task_id="sleeper"):
    eventually(lambda: run.get(f"/taskInstances/{task_id}/xcomEntries")["total_entries"])
    return run.value(task_id, "pid")


def test_a_killed_worker_fails_the_attempt_with_its_cause_and_keeps_its_log(start):
    run = start(SLEEPER.format(""))
    os.kill(pid_of(run), signal.SIGKILL)
    assert run.wait() == "failed"
    failed = run.instance("sleeper")
    assert failed["cause"] == "worker_died"
    assert "killed" in failed["error"]
    assert "going to sleep" in run.log("sleeper")


def test_a_crash_in_c_leaves_the_stack_in_the_log(start):
    run = start("task(lambda: ctypes.string_at(0), task_id='crash')()")
    assert run.wait() == "failed"
    assert "Segmentation fault" in run.log("crash")


def test_callbacks_fire_once_when_the_worker_was_killed(start, tmp_path):
    run = start(
        """
        @task(retries=1, retry_delay=0, on_retry_callback=note("retry"), on_failure_callback=note("failure"))
        def doomed():
            os.kill(os.getpid(), signal.SIGKILL)
        doomed()
        """,
        options="on_failure_callback=note('dag')",
        before="""
        def note(what):
            return lambda context: print(what, file=(SCRATCH / "calls").open("a"), flush=True)
        """,
    )
    assert run.wait() == "failed"
    calls = tmp_path / "calls"
    eventually(lambda: calls.exists() and sorted(calls.read_text().split()) == ["dag", "failure", "retry"])
    assert [one["state"] for one in run.tries("doomed")] == ["failed", "failed"]


def test_a_worker_that_dies_mid_batch_fails_only_the_attempt_it_was_running(start, tmp_path):
    run = start("""
        @task
        def item(number):
            with (SCRATCH / "started").open("a") as file:
                print(number, file=file)
            if number == 80:
                os._exit(3)
        item.expand(number=range(120))
    """)
    assert run.wait() == "failed"
    assert [name for name, state in run.states().items() if state != "success"] == ["item[80]"]
    assert sorted(map(int, (tmp_path / "started").read_text().split())) == list(range(120))


def test_a_slow_item_does_not_hold_up_its_batch(start, tmp_path):
    run = start("""
        @task
        def item(number):
            while number == 60 and not (SCRATCH / "go").exists():
                time.sleep(0.05)
        item.expand(number=range(120))
    """)
    eventually(lambda: run.get("/taskInstances", state="success", limit=1)["total_entries"] == 119)
    (tmp_path / "go").touch()
    assert run.wait() == "success"


def test_dagrun_timeout_stops_the_task_through_on_kill(start, tmp_path):
    run = start(
        """
        class Patient(BaseOperator):
            def execute(self, context):
                time.sleep(600)
            def on_kill(self):
                (SCRATCH / "killed").touch()
        Patient(task_id="patient")
        """,
        options="dagrun_timeout=timedelta(seconds=3)",
    )
    assert run.wait() == "failed"
    eventually((tmp_path / "killed").exists)
