import os
import subprocess
import sys
import textwrap
import threading
import time
from datetime import datetime

import numpy
import pytest

from rayflow import DAG, BashOperator, Client, RayflowError, TaskFailedError, actor, dag, task
from rayflow.model.errors import InvalidError
from tests.deployment import PASSWORD, eventually
from tests.extras import needs


@pytest.fixture
def client(rayflow):
    with Client(rayflow.url, token=rayflow.http.headers["Authorization"].split()[1]) as client:
        yield client


def python(rayflow, folder, *arguments, typed=None):
    """A process in a folder that the server does not know, with a home of its own."""
    environ = {"RAYFLOW_URL": rayflow.url, "RAYFLOW_PASSWORD": PASSWORD, "RAYFLOW_HOME": folder, "IPYTHONDIR": folder}
    done = subprocess.run(
        [sys.executable, *arguments], input=typed, cwd=folder, env=os.environ | environ, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs("IPython")
def test_dag_from_ipython_with_a_helper_module_returns_its_array(rayflow, tmp_path):
    (tmp_path / "helper.py").write_text(
        "import numpy\ndef grid(n):\n    from 单位 import ONE\n    return numpy.full((n, n), ONE)"
    )
    (tmp_path / "单位.py").write_text("ONE = 1.5")
    cells = """
        import dataclasses, os, helper
        from rayflow import Client, dag, task
        Fit = dataclasses.make_dataclass("Fit", ["total"], namespace={"__module__": "__main__"})
        @task
        def build(n): return helper.grid(n)

        @task
        def fit(grid): return Fit(float(grid.sum()))

        @dag
        def from_a_cell(n=1): fit(build(n))

        client = Client()
        run = client.submit(from_a_cell(), {"n": 1000}); os.remove("helper.py"); os.remove("单位.py")
        print("GOT", run.wait().result("build").shape, run.result("fit") == Fit(1.5e6))
        print("AGAIN", client.attach(run.dag_id, run.run_id).result("fit").total)
    """
    output = python(rayflow, tmp_path, "-m", "IPython", "--simple-prompt", "--no-banner", typed=textwrap.dedent(cells))
    assert "GOT (1000, 1000) True" in output and "AGAIN 1500000.0" in output, output


def test_script_ships_its_template_and_package_and_keeps_its_password(rayflow, tmp_path):
    (tmp_path / "kit").mkdir()
    (tmp_path / "kit" / "word.py").write_text(
        "from pathlib import Path\ndef get(): return Path(__file__).with_suffix('.txt').read_text()"
    )
    (tmp_path / "kit" / "word.txt").write_text("data")
    (tmp_path / "say.sh").write_text("echo {{ 6 * 7 }}")
    script = f"""
        from rayflow import *
        from rayflow import Client
        SEEN = []
        @task
        def note(item):
            from kit import word
            SEEN.append(item)
            return word.get() + str(SEEN)
        with DAG("from_a_script") as made:
            BashOperator(task_id="say", bash_command="say.sh") >> note.expand(item=[1, 2, 3])
        run = Client(password={PASSWORD!r}).submit(made)
        print(run.result("say"), *run.result("note"))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    assert python(rayflow, tmp_path, "script.py") == "42 data[1] data[2] data[3]\n"
    source = rayflow.get("/dagSources/from_a_script")["content"]
    assert "SEEN.append(item)" in source and PASSWORD not in source


@pytest.mark.slow
def test_actors_gangs_and_the_cache_work_in_submitted_code(client):
    @actor
    class Counter:
        def __init__(self):
            self.calls = 0

        def count(self, _):
            self.calls += 1
            return self.calls

    def build(salt):
        with DAG("submitted_ml") as made:
            task(lambda: (salt, time.time_ns()), task_id="cached", cache=True)()
            if salt == 1:
                Counter().count.expand(_=[0, 0])
                task(lambda: os.environ["WORLD_SIZE"], task_id="gang", num_workers=2)()
        return client.submit(made)

    first = build(1)
    assert (sorted(first.result("count")), first.result("gang")) == ([1, 2], "2")
    changed = build(2).result("cached")
    assert build(2).result("cached") == changed != first.result("cached")


def test_failure_carries_the_remote_traceback(client):
    @dag
    def doomed():
        @task
        def divide():
            return numpy.ones(1).size // 0

        divide() >> BashOperator(task_id="after", bash_command="true")

    with pytest.raises(TaskFailedError, match="ZeroDivisionError") as caught:
        client.submit(doomed()).result("after")
    assert caught.value.task_id == "divide" and "numpy.ones(1).size // 0" in caught.value.traceback


def test_log_is_followed_until_the_run_is_cancelled(client):
    with DAG("endless") as made:
        BashOperator(task_id="nap", bash_command="echo 'I am' up; sleep 100")
    run = client.submit(made)
    with pytest.raises(TimeoutError):
        run.wait(0.3, progress=True)
    for line in run.logs("nap", follow=True):
        if "I am up" in line:
            run.cancel()
    with pytest.raises(RayflowError, match="It was cancelled"):
        run.wait()


def test_what_cannot_run_is_refused_before_a_run_exists(client, rayflow, monkeypatch):
    def train():
        import no_such_framework  # noqa: F401

    def submit(function):
        with DAG("refused") as made:
            task(function, task_id="train", num_gpus=1)()
        client.submit(made)

    lock = threading.Lock()
    with pytest.raises(InvalidError, match=r"lacks packages.*no_such_framework"):
        submit(train)
    with pytest.raises(InvalidError, match=r"cannot be shipped.*lock"):
        submit(lambda: lock)
    monkeypatch.setattr("rayflow.client.pickled_dag.PYTHON", (3, 7))
    with pytest.raises(InvalidError, match=r"Python 3\.7, and the server has Python 3\.1"):
        submit(lambda: 1)
    assert rayflow.http.get("/dags/refused").status_code == 404


def test_only_deploy_sets_the_schedule_and_a_submit_leaves_it_alone(client, rayflow):
    def version(word):
        with DAG("nightly_job", schedule="@once", start_date=datetime(2020, 1, 1)) as made:
            task(lambda: word, task_id="say")()
        return made

    assert client.submit(version("trial")).result("say") == "trial"
    assert len(rayflow.runs("nightly_job")) == 1
    client.deploy(version("deployed"))
    scheduled = eventually(lambda: rayflow.runs("nightly_job")[1:])[0]
    assert client.attach("nightly_job", scheduled.run_id).result("say") == "deployed"
    assert client.submit(version("another trial")).result("say") == "another trial"
    assert client.trigger("nightly_job").result("say") == "deployed"
    rayflow.call("DELETE", "/dags/nightly_job")
    assert client.submit(version("anew")).result("say") == "anew"


def test_result_of_a_failed_task_raises_though_its_run_succeeded(client):
    @task
    def invert(number):
        return 1 / number

    with DAG("tolerant") as made:
        tasks = [invert.override(task_id="one")(0), invert.override(task_id="many").expand(number=[1, 0])]
        tasks >> BashOperator(task_id="end", bash_command="true", trigger_rule="all_done")
    run = client.submit(made).wait()
    for task_id in ("one", "many"):
        with pytest.raises(TaskFailedError, match="ZeroDivisionError"):
            run.result(task_id)


def test_submitted_conf_is_refused_where_a_triggers_would_be(client):
    with DAG("configured") as made:
        BashOperator(task_id="only", bash_command="true")
    for value, cause in ((float("nan"), "cannot be sent as JSON"), ("x" * (17 << 20), "max_body_mib")):
        with pytest.raises(RayflowError, match=cause):
            client.submit(made, {"value": value})


def test_conf_takes_what_a_notebook_has_at_hand(client):
    with DAG("numeric") as made:
        task(lambda dag_run: dag_run.conf, task_id="echo")()
    conf = {"lr": numpy.float32(0.5), "sizes": numpy.arange(2), "at": {datetime(2024, 1, 2): numpy.float64(1)}}
    expected = {"lr": 0.5, "sizes": [0, 1], "at": {"2024-01-02T00:00:00": 1}}
    assert client.submit(made, conf).result("echo") == client.trigger("numeric", conf).result("echo") == expected
    with pytest.raises(InvalidError, match="it has a datetime64"):
        client.trigger("numeric", {"at": numpy.datetime64("2024-01-02", "ns")})


def test_too_much_data_in_a_variable_is_named_as_the_cause(client):
    data = bytes(40 << 20)
    with DAG("laden") as made:
        task(lambda: len(data), task_id="only")()
    with pytest.raises(RayflowError, match="refers to 40 MiB of this process's variables"):
        client.submit(made)
