import os
import signal

import psutil
import pytest

from tests.deployment import eventually

# The trigger notes its runner's pid in a file, and does as `how` says until there is a flag for all or for that pid.
WAITS = """
import asyncio

class Waits(BaseTrigger):
    def __init__(self, name, how="", secret=None):
        self.name, self.how, self.secret = name, how, secret

    async def run(self):
        (SCRATCH / f"draft-{self.name}").write_text(str(os.getpid()))
        (SCRATCH / f"draft-{self.name}").replace(SCRATCH / self.name)
        exec(self.how)
        while not ((SCRATCH / "flag").exists() or (SCRATCH / f"flag-{os.getpid()}").exists()):
            await asyncio.sleep(0.05)
        yield TriggerEvent(self.task_instance.task_id)

    async def cleanup(self):
        (SCRATCH / f"cleaned-{os.getpid()}-{self.name}").touch()

    async def on_kill(self):
        (SCRATCH / f"killed-{self.name}").write_text(Variable.get("absent", "reached the store"))

class Blocks(Waits):
    pass

class Defers(BaseOperator):
    def __init__(self, how="", kind=Waits, timeout=None, **kwargs):
        super().__init__(**kwargs)
        self.how, self.kind, self.timeout = how, kind, timeout

    def execute(self, context):
        mask_secret("known to the task")
        context["ti"].xcom_push("before", 1)
        trigger = self.kind(f"{self.task_id}{context['ti'].map_index}", self.how, "known to the task")
        self.defer(trigger=trigger, method_name="resume", timeout=self.timeout)

    def resume(self, context, event):
        with (SCRATCH / "resumed").open("a") as file:
            file.write(f"{self.task_id}{context['ti'].map_index}\\n")
        return event
"""


def runner_of(scratch, name):
    eventually((scratch / name).exists)
    return int((scratch / name).read_text())


def test_a_trigger_has_connections_and_no_credentials_and_logs_with_its_task(rayflow, start, tmp_path):
    rayflow.call("POST", "/connections", {"connection_id": "lake", "conn_type": "s3", "password": "hunter22"})
    how = """
password = BaseHook.get_connection("lake").password
print("printed", password, len(password), self.secret)
self.log.info("credentials: %s", [name for name in os.environ if name.endswith(("_CONN", "_PASSWORD"))])
"""
    run = start(f"Defers(task_id='wait', how={how!r})", before=WAITS)
    eventually(lambda: run.instance("wait")["state"] == "deferred" and "credentials: []" in run.log("wait"))
    assert run.get("/taskInstances/wait/logs/1")["continuation_token"]
    (tmp_path / "flag").touch()
    assert run.wait() == "success"
    assert "printed *** 8 ***" in run.log("wait")
    assert (run.value("wait"), run.value("wait", "before"), run.instance("wait")["try_number"]) == ("wait", 1, 1)


def test_a_trigger_runs_the_code_of_its_own_run(rayflow, deploy, tmp_path):
    module = tmp_path.name
    source = f"""
        import asyncio, os
        from rayflow import BaseTrigger, TriggerEvent
        class Versioned(BaseTrigger):
            async def run(self):
                while not os.path.exists({str(tmp_path / "flag")!r}):
                    await asyncio.sleep(0.05)
                from {module} import VERSION
                yield TriggerEvent(VERSION)
        VERSION = """
    body = f"""
        from {module} import VERSION, Versioned
        class Defers(BaseOperator):
            def execute(self, context, event=None):
                return event or self.defer(trigger=Versioned(), method_name="execute")
        Defers(task_id="wait")
        dag.description = str(VERSION)
    """
    runs = []
    for version in "12":
        rayflow.write(f"{module}.py", source + version)
        dag_id = deploy(body)
        eventually(lambda: rayflow.get(f"/dags/{dag_id}")["description"] == version)  # noqa: B023
        runs.append(rayflow.trigger(dag_id))
        runs[-1].wait_for("wait", "deferred")
    (tmp_path / "flag").touch()
    assert [(run.wait(), run.value("wait")) for run in runs] == [("success", 1), ("success", 2)]


def test_on_kill_runs_for_a_task_that_is_marked_and_not_for_one_that_times_out(rayflow, start, tmp_path):
    run = start("Defers(task_id='marked')\nDefers(task_id='late', timeout=1)", before=WAITS)
    runner_of(tmp_path, "marked-1")
    run.wait_for("late", "failed")
    rayflow.call("PATCH", f"{run.path}/taskInstances/marked", {"new_state": "failed"})
    eventually(lambda: (tmp_path / "killed-marked-1").exists() and (tmp_path / "killed-marked-1").read_text())
    assert not (tmp_path / "killed-late-1").exists()


@pytest.mark.parametrize("how", ["os._exit(3)", "threading.Timer(0.1, os._exit, [3]).start()"], ids=["loop", "thread"])
def test_a_trigger_that_crashes_its_runner_fails_only_itself(start, tmp_path, how):
    run = start(f"Defers.partial(task_id='wait').expand(how=['', {how!r}, ''])", before=WAITS)
    eventually(lambda: run.states().get("wait[1]") == "failed")
    (tmp_path / "flag").touch()
    run.wait()
    assert run.states() == {"wait[0]": "success", "wait[1]": "failed", "wait[2]": "success"}
    lines = run.get("/taskInstances/wait/logs/1", map_index=1)["content"]
    assert "It crashed the process that ran it: it exited with code 3" in lines[-1]["event"]


@pytest.mark.slow
def test_a_trigger_that_blocks_is_named_and_then_moved_out_of_the_way(rayflow, start, tmp_path):
    run = start(
        """
        Defers(task_id="briefly", how="time.sleep(0.6)")
        later = FileSensor(task_id="later", filepath=str(SCRATCH / "later"), poke_interval=0.05)
        later >> Defers(task_id="forever", how="time.sleep(600)", kind=Blocks)
        """,
        before=WAITS,
    )
    # First, since a line that a runner has not sent when it is killed for blocking is lost with it.
    eventually(
        lambda: run.instance("briefly")["state"] == "deferred" and "blocked the event loop" in run.log("briefly")
    )
    (tmp_path / "later").touch()
    runner_of(tmp_path, "forever-1")
    (tmp_path / "flag").touch()
    run.wait_for("briefly", "success")
    eventually(lambda: f"Blocks of {run.dag_id}.forever ({run.run_id}) has blocked the event loop" in rayflow.output())
    assert f"Waits of {run.dag_id}.briefly ({run.run_id}) blocked the event loop" in rayflow.output()
    rayflow.call("PATCH", run.path, {"state": "failed"})


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_triggerers_share_the_waits_and_take_over_those_of_one_that_is_gone(rayflow, start, tmp_path, fault):
    second = rayflow.spawn("triggerer")
    eventually(lambda: "Running triggers" in rayflow.output("triggerer"))
    run = start("Defers.partial(task_id='wait').expand(how=[''] * 20)", before=WAITS)
    names = [f"wait{index}" for index in range(20)]
    runners = {runner_of(tmp_path, name) for name in names}
    (theirs,) = {child.pid for child in psutil.Process(second.pid).children()} & runners
    assert len(runners) == 2
    moved = [name for name in names if runner_of(tmp_path, name) == theirs]
    second.send_signal(fault)
    if fault == signal.SIGKILL:
        second.wait()
    eventually(lambda: all(runner_of(tmp_path, name) != theirs for name in moved))
    if fault == signal.SIGSTOP:
        # Its runner is alive and fires, too late to count.
        (tmp_path / f"flag-{theirs}").touch()
        eventually(lambda: all((tmp_path / f"cleaned-{theirs}-{name}").exists() for name in moved))
        second.send_signal(signal.SIGCONT)
        eventually(lambda: rayflow.output("triggerer").count("Running triggers") == 2)
        assert set(run.states().values()) == {"deferred"}
    (tmp_path / "flag").touch()
    assert run.wait() == "success"
    second.terminate()
    second.wait()
    assert sorted((tmp_path / "resumed").read_text().split()) == sorted(names)
    assert not list(tmp_path.glob("killed-*"))


def test_waits_outlast_the_triggerer_and_the_scheduler(rayflow, start, tmp_path):
    run = start("Defers(task_id='wait')", before=WAITS)
    first = runner_of(tmp_path, "wait-1")
    for component in ("triggerer", "scheduler"):
        os.kill(rayflow.pid(component), signal.SIGKILL)
    eventually(lambda: runner_of(tmp_path, "wait-1") != first)
    (tmp_path / "flag").touch()
    assert run.wait() == "success"
    assert rayflow.get("/monitor/health")["triggerer"]["status"] == "healthy"
