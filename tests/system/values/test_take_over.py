"""Resuming a run with new code, for a project whose author edits it between submissions."""

import json
import textwrap
import uuid

import pytest

from rayflow import Client
from rayflow.model.errors import NotFoundError
from tests.deployment import PASSWORD, RunView, eventually
from tests.projects import Project

SCRIPT = """
import json, os, sys, time
from pathlib import Path
from rayflow import *
from rayflow import Client

with DAG({dag_id!r}, params={{"depth": {depth}}}) as dag:
{tasks}

if __name__ == "__main__":
    try:
        print(json.dumps(Client().submit(dag, **json.loads(sys.argv[1])).run_id))
    except Exception as error:
        print(json.dumps([type(error).__name__, str(error)]))
"""


class Lab:
    def __init__(self, rayflow, folder):
        self.rayflow, self.project = rayflow, Project(folder / "project")
        self.dag_id, self.client = f"lab_{uuid.uuid4().hex[:8]}", Client(rayflow.url, password=PASSWORD)
        self.run = None

    def start(self, tasks, depth=1, **options):
        body = textwrap.indent(textwrap.dedent(tasks), "    ")
        self.project.write({"train.py": SCRIPT.format(dag_id=self.dag_id, depth=depth, tasks=body)})
        path = str(self.project.root / "src")
        answer = json.loads(self.project.python(self.rayflow, "train.py", json.dumps(options), PYTHONPATH=path))
        if isinstance(answer, str):
            self.run, self.view = self.client.attach(self.dag_id, answer), RunView(self.rayflow, self.dag_id, answer)
        return answer

    def submit(self, tasks, ends="success", **options):
        answer = self.start(tasks, **options)
        assert isinstance(answer, str), answer
        assert self.view.wait() == ends, [one["error"] for one in self.view.instances()]
        return self.run

    def resume(self, tasks, ends="success", **options):
        """Resume the latest run. Return why each task instance that was not taken over was not."""
        earlier = self.run.run_id
        self.report = self.submit(tasks, ends, resume=earlier, **options).resume_report()
        return {name: why.replace(earlier, "RUN") for name, why in self.report.not_taken_over.items()}


@pytest.fixture
def lab(rayflow, tmp_path, request):
    if request.node.get_closest_marker("slow"):
        rayflow.require_ray()
    return Lab(rayflow, tmp_path)


PIPELINE = """
    SCALE = 2

    @task
    def glue(params):
        return [params["depth"] * SCALE, time.time()]

    @task
    def prepare():
        Path("rows.txt").write_text(str(time.time()))
        return {"file": Path("rows.txt"), "big": os.urandom(200_000)}

    @task(num_gpus=1)
    def fit(numbers, data):
        log_metric("loss", 0.5)
        return [numbers, data["file"].read_text(), len(data["big"])]

    @task
    def report(model):
        return model[1 / 0]

    report(fit(glue(), prepare()))
"""


def test_a_bug_is_mended_in_the_last_task_and_all_before_it_is_taken_over(lab):
    first = lab.submit(PIPELINE, "failed", conf={"depth": 5})
    with pytest.raises(NotFoundError, match="no successful run"):
        lab.client.latest(lab.dag_id)

    assert lab.resume(PIPELINE.replace("1 / 0", "0")) == {"report": "it failed in RUN."}
    assert lab.report.taken_over == ["fit", "glue", "prepare"]
    assert lab.client.latest(lab.dag_id).result("report") == first.result("glue")
    assert (first.result("glue")[0], lab.run.info().resumed_from) == (10, first.run_id)
    assert lab.run.result("prepare")["file"].read_text() == first.result("fit")[1]
    assert [one["gpus"] for one in lab.view.attempts("fit")] == [None]
    assert lab.view.get("/taskInstances/fit/metrics")["metrics"][0]["values"] == [0.5]
    assert f"Taken over from {first.run_id}" in lab.view.log("fit")
    lab.client.delete("dags", lab.dag_id, "dagRuns", first.run_id)
    assert len(lab.run.result("prepare")["big"]) == 200_000


@pytest.mark.slow
def test_whatever_a_task_depends_on_makes_it_run_again_when_it_changes(rayflow, lab):
    tasks = """
        from kit import sizes
        LIMIT = 1
        def helper(): return 1

        @task
        def by_helper(): return helper()
        @task
        def by_constant(): return LIMIT
        @task
        def by_module(): return sizes.width()
        @task
        def by_late_import():
            from kit import late
            return late.VALUE
        @task
        def by_file(): return Path("data.txt").read_text()
        @task
        def by_variable(): return Variable.get("NAME")
        @task
        def by_param(params): return params["depth"]
        @task
        def by_env(): return os.environ.get("MODE")
        @task
        def by_upstream(value): return value
        @task
        def by_equal_upstream(value): return value
        @task
        def untouched(): return time.time()
        @task
        def by_table():
            import psycopg2
            return 2

        by_upstream(by_constant()), by_equal_upstream(by_helper()) >> [untouched(), by_table()]
        by_module(), by_late_import(), by_file(), by_variable(), by_param(), by_env()
    """.replace("NAME", lab.dag_id)
    files = {"src/kit/__init__.py": "", "src/kit/sizes.py": "def width(): return 1", "src/kit/late.py": "VALUE = 1"}
    lab.project.write(files := files | {"data.txt": "1"})
    lab.client.set_variable(lab.dag_id, "1")
    lab.submit(tasks, env={"MODE": "1"})
    assert lab.resume(tasks, env={"MODE": "1"}) == {}

    lab.project.write({name: text.replace("1", "2") for name, text in files.items()})
    lab.client.set_variable(lab.dag_id, "2")
    tasks = tasks.replace("LIMIT = 1", "LIMIT = 2").replace("return 1", "return len('a')")
    reasons = lab.resume(tasks, env={"MODE": "2"}, conf={"depth": 2})
    assert {name: why.partition(" has changed")[0] for name, why in reasons.items()} == {
        "by_helper": "helper in train.py",
        "by_constant": "LIMIT in train.py",
        "by_module": "width in src/kit/sizes.py",
        "by_late_import": "src/kit/late.py",
        "by_file": "data.txt",
        "by_variable": f"the Variable {lab.dag_id}",
        "by_param": "its argument params",
        "by_env": "the environment variable MODE",
        "by_upstream": "its argument value",
        "by_table": "it uses a Connection or a database, which by_helper may have changed as it ran again.",
    }
    assert {int(lab.run.result(name)) for name in reasons.keys() - {"by_helper"}} == {2}
    # The earlier run's conf gives way to a param that the new code sets.
    assert list(lab.resume(tasks, env={"MODE": "2"}, depth=7)) == ["by_param"]
    assert lab.run.result("by_param") == 7


@pytest.mark.slow
def test_each_item_finds_its_own_result_wherever_it_has_moved(lab):
    tasks = """
        @task
        def items(): return ITEMS
        @task
        def draw(item): return [item, time.time_ns()]
        draw.expand(item=items())
    """
    one, again, two = lab.submit(tasks.replace("ITEMS", "[1, 1, 2]")).result("draw")
    reasons = lab.resume(tasks.replace("ITEMS", "[2, 3, 1, 1, 1]"))
    drawn = lab.run.result("draw")
    assert (drawn[0], len(reasons), "draw[1]" in reasons) == (two, 3, True)
    assert one in drawn[2:]
    assert again in drawn[2:]
    assert len({at for _, at in drawn}) == 5


@pytest.mark.slow
def test_a_resumed_run_that_never_came_to_a_task_passes_on_its_result(lab):
    tasks = """
        @task
        def first(): return 1
        @task
        def second(value): return time.time()
        second(first())
    """
    moment = lab.submit(tasks).result("second")
    lab.resume(tasks.replace("return 1", "return 1 / 0"), "failed")
    assert (lab.resume(tasks), lab.run.result("second")) == ({}, moment)
    assert lab.submit(tasks).result("second") != moment


@pytest.mark.slow
def test_what_was_not_computed_from_its_inputs_alone_is_not_taken_over(rayflow, lab):
    tasks = """
        @task
        def marked(): return 1 / 0
        @task
        def edited(): return 1
        @task
        def nosy(ti): return ti.run_id
        @task
        def asks(): return get_current_context()["run_id"]
        @task.sensor
        def waits(): return True
        @setup
        def boot(): pass
        @task.short_circuit
        def gate(): return False
        @task
        def after(): pass

        marked(), edited(), nosy(), asks(), waits(), boot()
        gate() >> [after()]
    """
    first = lab.submit(tasks, "failed")
    lab.client.mark(lab.dag_id, first.run_id, "marked", new_state="success")
    rayflow.call("PATCH", f"{lab.view.path}/taskInstances/edited/xcomEntries/return_value", {"value": 2})
    eventually(lambda: first.state in ("success", "failed"))
    assert lab.resume(tasks.replace("1 / 0", "0").replace("[after()]", "[after(), after()]")) == {
        "marked": "in RUN it was only marked a success.",
        "edited": "a person has changed its values in RUN.",
        "nosy": "it can read anything about its run, through ti, dag_run or its context.",
        "asks": "in RUN, it read its run or added to it.",
        "waits": "what a sensor found may no longer hold.",
        "boot": "setups and teardowns run in every run.",
        "gate": "what comes after it has changed since RUN.",
    }
    assert (lab.run.result("edited"), lab.run.result("nosy")) == (1, lab.run.run_id)
    assert lab.view.states()["after__1"] == "skipped"


TRAINING = """
    @task(num_workers=WORKERS)
    def fit(checkpoint):
        rate = Path("rate.txt").read_text()
        steps = checkpoint.load() or []
        for step in range(len(steps), 4):
            steps.append(rate + str(time.time_ns()))
            log_metric("loss", step)
            checkpoint.save(steps)
            if step == 1 and Path("HOLD").exists():
                print("holding", *steps, flush=True)
                time.sleep(600)
        return steps

    fit()
"""


@pytest.mark.slow
@pytest.mark.parametrize("workers", [None, 2])
def test_a_task_that_was_cut_off_goes_on_from_its_checkpoint_unless_it_has_changed(lab, tmp_path, workers):
    (hold := tmp_path / "hold").touch()
    # It is looked for only after a save, so that it is no input of the checkpoint that counts.
    tasks = TRAINING.replace("HOLD", str(hold.parent) + '", "hold').replace("WORKERS", str(workers))
    lab.project.write({"rate.txt": "a"})
    running = lab.start(tasks)
    eventually(lambda: lab.view.instance("fit")["state"] == "running" and "holding" in lab.view.log("fit"))
    assert "still running" in lab.start(tasks, resume=running)[1]
    saved, cut_off = lab.view.log("fit").partition("holding ")[2].split()[:2], lab.run
    cut_off.cancel()
    hold.unlink()

    assert lab.resume(tasks) == {"fit": "it failed in RUN. It goes on from its checkpoint in RUN."}
    steps = lab.run.result("fit")
    assert steps[:2] == saved
    assert lab.view.get("/taskInstances/fit/metrics")["metrics"][0]["steps"] == [0, 1, 2, 3]
    assert (lab.resume(tasks), lab.run.result("fit")) == ({}, steps)

    lab.run = cut_off
    lab.resume(tasks.replace("range(len(steps), 4)", "range(len(steps), 3)"))
    assert not set(saved) & set(lab.run.result("fit"))

    lab.run = cut_off
    lab.project.write({"rate.txt": "b"})
    assert "It starts clean, since rate.txt has changed" in lab.resume(tasks)["fit"]
    assert {step[0] for step in lab.run.result("fit")} == {"b"}


SHARED = """
    SHARED, VALUE = "FOLDER", 1

    @task
    def write():
        import sqlite3, numpy, safetensors.numpy
        safetensors.numpy.save_file({"w": numpy.array(VALUE)}, f"{SHARED}/weights")
        Path(SHARED, "rows").write_text(str(VALUE))
        with sqlite3.connect(f"{SHARED}/db") as db:
            db.executescript(f"drop table if exists t; create table t as select {VALUE} x")
    @task
    def by_compiled_code():
        import safetensors.numpy
        return safetensors.numpy.load_file(f"{SHARED}/weights")["w"].item()
    @task
    def in_place():
        Path(SHARED, "rows").write_text((rows := Path(SHARED, "rows").read_text()) + " ")
        return int(rows)
    @task
    def by_sqlite():
        import sqlite3
        with sqlite3.connect(f"{SHARED}/db") as db:
            db.execute(f"create table u{time.time_ns()} (x)")
            return db.execute("select x from t").fetchone()[0]
    @task
    def by_service():
        import socket
        socket.create_connection(("127.0.0.1", PORT)).close()
    @task
    def counting():
        import tempfile
        Path(tempfile.mkdtemp(dir=SHARED), "scratch").write_text("x")
        with open(f"{SHARED}/count", "a") as file: file.write("x")
    @task
    def train(checkpoint):
        import safetensors.numpy
        value = checkpoint.load() or safetensors.numpy.load_file(f"{SHARED}/weights")["w"].item()
        checkpoint.save(value)
        assert os.path.exists(f"{SHARED}/go")
        return value

    write() >> [by_compiled_code(), in_place(), by_sqlite(), by_service(), counting(), train()]
"""


@pytest.mark.slow
def test_what_a_task_may_have_read_unseen_is_read_again_once_a_task_before_it_has_run(lab, tmp_path):
    pytest.importorskip("safetensors")
    (shared := tmp_path / "shared").mkdir()
    tasks = SHARED.replace("FOLDER", str(shared)).replace("PORT", lab.rayflow.url.rpartition(":")[2])
    lab.submit(tasks, ends="failed")
    (shared / "go").touch()
    for scratch in shared.glob("tmp*/scratch"):
        scratch.unlink()

    readers = ["by_compiled_code", "in_place", "by_sqlite", "train"]
    assert lab.resume(tasks.replace('", 1\n', '", 2\n')).keys() == {"write", "by_service", *readers}
    assert [lab.run.result(name) for name in readers] == [2] * 4


@pytest.mark.slow
def test_a_task_is_not_taken_over_from_before_a_run_that_rewrote_what_it_reads_unseen(lab):
    tasks = """
        @task
        def write(): print(1)
        @task
        def gate(): assert True
        @task
        def read(): import psycopg2

        write() >> gate() >> read()
    """
    lab.submit(tasks)
    tasks = tasks.replace("print(1)", "print(2)")
    lab.resume(tasks.replace("True", "False"), ends="failed")
    assert "a task before it may have changed in a run after" in lab.resume(tasks)["read"]


@pytest.mark.slow
def test_a_task_runs_again_if_a_file_that_it_left_has_been_replaced(lab, tmp_path):
    tasks = """
        @task
        def train(): Path("FOLDER", "model").write_text("own")
        @task
        def evaluate(): return Path("FOLDER", "model").read_text()

        train() >> evaluate()
    """.replace("FOLDER", str(tmp_path))
    lab.submit(tasks)
    assert lab.resume(tasks) == {}

    (tmp_path / "model").write_text("another run's")
    assert lab.resume(tasks) == {"train": f"{tmp_path}/model has changed since RUN."}
    assert lab.run.result("evaluate") == "own"


@pytest.mark.slow
def test_actors_and_cached_tasks_are_taken_over_from_a_triggered_run(lab):
    tasks = """
        @actor
        class Judge:
            def __init__(self, base): self.base = base
            def score(self, value): return [self.base + value, time.time()]
        @task(cache=True)
        def base(): return len("SALT")
        Judge(base()).score.expand(value=[1, 2])
    """.replace("SALT", lab.dag_id)
    lab.submit(tasks)
    lab.run = lab.client.trigger(lab.dag_id).wait()
    scores = lab.run.result("score")
    assert (lab.resume(tasks), lab.run.result("score")) == ({}, scores)
    assert len(lab.report.taken_over) == 3


@pytest.mark.slow
def test_a_run_that_cannot_be_resumed_is_named(lab):
    tasks = "task(lambda: 1, task_id='one')()"
    other = lab.submit(tasks).run_id
    assert lab.start(tasks, resume="nope") == ["NotFoundError", f"There is no run 'nope' in DAG {lab.dag_id!r}"]
    lab.dag_id += "_2"
    assert "is of the DAG" in lab.start(tasks, resume=other)[1]
    assert not any(dag.dag_id == lab.dag_id for dag in lab.client.dags())


@pytest.mark.slow
def test_a_search_runs_again_and_takes_over_its_unchanged_children(lab):
    tasks = """
        @task
        def draw(seed): return time.time_ns()
        @task(num_gpus=1)
        def score(value): return [value, 1]
        @task
        def search():
            drawn = [future.result() for future in [draw.submit(seed) for seed in SEEDS]]
            return drawn, score.submit(min(drawn)).result()
        search()
    """
    drawn, _ = lab.submit(tasks.replace("SEEDS", "[0, 0, 1]")).result("search")
    reasons = lab.resume(tasks.replace("SEEDS", "[1, 0, 0, 0]").replace("[value, 1]", "[value, 2]"))
    again, scored = lab.run.result("search")
    assert (len(set(again)), set(drawn) < set(again), scored) == (4, True, [min(drawn), 2])
    assert (len(lab.report.taken_over), reasons["search.score[0]"]) == (3, "its code has changed since RUN.")
