"""A task's inputs, and running it at the desk with them."""

import os
import subprocess
import sys
import uuid
from datetime import date

import pytest

from rayflow import Client, dag, task
from rayflow.client.inputs import NotRecorded
from rayflow.model.errors import ConflictError, NotFoundError
from tests.deployment import PASSWORD, eventually
from tests.projects import Project

SECRET = "s3cr3t-of-the-lab"


def new_id():
    return f"desk_{uuid.uuid4().hex[:8]}"


@pytest.fixture
def client(rayflow):
    with Client(rayflow.url, password=PASSWORD) as client:
        yield client


@pytest.mark.slow
def test_inputs_are_the_whole_arguments_by_name_even_after_their_source_is_cleared(rayflow, client, monkeypatch):
    @task
    def prepare():
        import os
        from pathlib import Path

        Path("rows.txt").write_text("rows")
        return {"file": Path("rows.txt"), "blob": bytearray(os.urandom(100_000)), "day": date(2027, 1, 2)}

    @task
    def words():
        import os

        return [os.urandom(10).hex() for _ in range(500)]

    @task
    def fit(data, lr, depth, *rest, text, nested, ti, params, api_key):
        return lr

    @task
    def best(losses, listed):
        import os

        os._exit(1)

    @task
    def never(value): ...

    @dag(new_id())
    def training(depth=3, api_key=""):
        data = prepare()
        fixed = {"text": "{{ params.depth }}" + "x" * 9000, "nested": [(data, range(2))], "api_key": api_key}
        fit.override(task_id="single")(data, 0.5, depth, 1, 2, **fixed)
        never(best(fit.partial(data=None, depth=depth, **fixed).expand(lr=[0.1, 0.2]), words()))

    run = client.submit(training(), {"depth": 7, "api_key": SECRET}, project=False)
    given, made = run.inputs("single"), run.result("prepare")
    assert given == {
        "data": made,
        "lr": 0.5,
        "depth": 7,
        "rest": (1, 2),
        "text": "7" + "x" * 9000,
        "nested": [(made, range(2))],
        "params": {"depth": 7, "api_key": SECRET},
        "api_key": SECRET,
    }
    assert given["data"]["file"].read_text() == "rows"
    monkeypatch.setattr("rayflow.client.inputs.MOST_INDEXES", 1)
    assert ([one["lr"] for one in run.inputs("fit")], run.inputs("fit", map_index=1)["lr"]) == ([0.1, 0.2], 0.2)
    assert run.inputs("best") == {"losses": [0.1, 0.2], "listed": run.result("words")}
    with pytest.raises(NotFoundError, match="no attempt got as far"):
        run.inputs("never")

    client.add_user(name := new_id(), PASSWORD)
    seen = Client(rayflow.url, username=name, password=PASSWORD).attach(run.dag_id, run.run_id).inputs("single")
    assert (seen["api_key"], seen["params"]["api_key"], seen["data"]["blob"]) == ("***", "***", made["blob"])

    client.clear(run.dag_id, dag_run_id=run.run_id, task_ids=["prepare", "words"], only_failed=False, dry_run=False)
    eventually(lambda: run.state == "failed")
    assert run.inputs("single")["data"]["blob"] == made["blob"] != run.result("prepare")["blob"]
    with pytest.raises(ConflictError, match="'words' has been cleared"):
        run.inputs("best")


@pytest.mark.slow
def test_children_operators_and_what_cannot_be_pickled_have_inputs_too(rayflow, client):
    rayflow.require_ray()
    source = """
        import threading
        from rayflow import DAG, BashOperator, task

        @task
        def child(values, scale): return len(values)
        @task
        def parent(lock): return child.submit(bytearray(200_000), scale=2).result()

        with DAG("ID"):
            parent(threading.Lock())
            BashOperator(task_id="shell", bash_command="echo {{ dag.dag_id }}")
    """
    rayflow.write(f"{(dag_id := new_id())}.py", source.replace("ID", dag_id))
    rayflow.unpause(dag_id)
    run = client.trigger(dag_id).wait()
    assert run.inputs("parent.child", 0) == {"values": bytearray(200_000), "scale": 2}
    assert run.inputs("shell")["bash_command"] == f"echo {dag_id}"
    assert isinstance(run.inputs("parent")["lock"], NotRecorded)

    status, output = debug(rayflow, rayflow.folder, dag_id, "parent.child")
    assert (status, "It returned 200000" in output) == (0, True), output
    assert "It returned 200000" in debug(rayflow, rayflow.folder, dag_id, "parent")[1]
    assert f'It returned "{dag_id}"' in debug(rayflow, rayflow.folder, dag_id, "shell")[1]


def debug(rayflow, folder, *arguments, typed=""):
    own = {"RAYFLOW_URL": rayflow.url, "RAYFLOW_PASSWORD": PASSWORD, "RAYFLOW_HOME": f"{folder}-home"}
    command = [sys.executable, "-B", "-P", "-m", "rayflow", "tasks", "debug", *arguments]
    ended = subprocess.run(command, cwd=folder, env=os.environ | own, input=typed, capture_output=True, text=True)
    return ended.returncode, ended.stdout + ended.stderr


SCRIPT = """
from dataclasses import dataclass
sys.path.append("src")
import kit

@dataclass
class Model:
    weight: float
    rows: Path

@task
def train():
    Path("rows.txt").write_text("1 2 3")
    return [Model(2.0, Path("rows.txt")), Model(0.0, Path("rows.txt"))]

@task(cache=True, on_failure_callback=lambda context: print("alarm"))
def score(model, offset, ti, checkpoint):
    total = sum(map(int, model.rows.read_text().split())) + offset + int(Variable.get("ID"))
    ti.xcom_push("total", total)
    log_metric("total", total)
    checkpoint.save(total)
    Variable.set("ID-set", os.getpid())
    assert isinstance(model, Model) and len(ti.xcom_pull("train")) == 2
    return kit.divide(total, model.weight)

@dag("ID")
def scoring(offset=0):
    score.partial(offset=offset).expand(model=train())

run = Client().submit(scoring(), {"offset": 10})
show(run_id=run.run_id)
"""


@pytest.mark.slow
def test_a_task_is_debugged_with_its_inputs_and_the_local_code_and_the_server_is_left_as_it_was(
    rayflow, client, tmp_path
):
    rayflow.require_ray()
    client.set_variable(dag_id := new_id(), "100")
    project = Project(tmp_path / "lab", {"src/kit.py": "def divide(top, bottom):\n    return top / bottom"})
    run_id = project.script(rayflow, SCRIPT.replace("ID", dag_id))["run_id"]
    eventually(lambda: client.run(dag_id, run_id).state == "failed")

    def everything():
        files = {path for path in (rayflow.home / "storage").rglob("*") if "logs" not in path.parts}
        values = rayflow.get(f"/dags/{dag_id}/dagRuns/~/taskInstances/~/xcomEntries")
        return files, values, client.variables(), list(client.runs(dag_id)), client.task_instances(dag_id, run_id)

    before = everything()
    status, output = debug(rayflow, project.root, dag_id, "score", typed="p 'stopped at', top, bottom\nq\n")
    assert (status, "('stopped at', 116, 0.0)" in output, "alarm" in output) == (1, True, False), output

    project.write({"src/kit.py": "def divide(top, bottom):\n    breakpoint()\n    return top / (bottom or 4)"})
    status, output = debug(rayflow, project.root, dag_id, "score", run_id, "--map-index", "1", typed="p -top\nc\n")
    assert (status, "-116" in output, "It returned 29.0" in output) == (0, True, True), output

    # The script now builds its DAG only as it submits it, and lies elsewhere.
    source = (project.root / "submit.py").read_text().partition("@dag")[0]
    project.write({"src/kit.py": "def divide(top, bottom): return top", "other.py": source})
    status, output = debug(rayflow, tmp_path, dag_id, "score", "--map-index", "0", "--file", "lab/other.py")
    assert (status, "It returned 116" in output) == (0, True), output
    assert everything() == before


IN_PACKAGE = """
from rayflow import DAG, Client, task
from .sizes import WIDTH

def main():
    around = 1

    @task
    def inner(value): return value * WIDTH
    @task
    def borrowing(): return around

    with DAG("ID") as dag:
        inner(3), borrowing()
    Client().submit(dag).wait()

if __name__ == "__main__":
    main()
"""


@pytest.mark.slow
def test_a_task_is_found_within_the_main_function_of_a_package_s_module(rayflow, tmp_path):
    rayflow.require_ray()
    source = IN_PACKAGE.replace('ID"', f'{(dag_id := new_id())}"')
    files = {"src/kit/__init__.py": "", "src/kit/sizes.py": "WIDTH = 2", "src/kit/train.py": source}
    project = Project(tmp_path / "lab", files)
    project.python(rayflow, "-m", "kit.train", PYTHONPATH=str(project.root / "src"))
    project.write({"src/kit/sizes.py": "WIDTH = 50"})

    status, output = debug(rayflow, project.root, dag_id, "inner")
    assert (status, "It returned 150" in output) == (0, True), output
    assert "uses around of the function around it" in debug(rayflow, project.root, dag_id, "borrowing")[1]
