"""The cache, for a project that is submitted again and again as its author edits it."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from tests.deployment import PASSWORD, RunView, eventually
from tests.extras import needs

SCRIPT = """
import json, os, subprocess, sys
from pathlib import Path
from rayflow import DAG, BashOperator, Client, Variable, actor, task

with DAG({dag_id!r}) as dag:
{tasks}

if __name__ == "__main__":
    print(Client().submit(dag, env=json.loads(sys.argv[1])).run_id)
"""


class Project:
    def __init__(self, rayflow, folder):
        self._rayflow, self.folder = rayflow, folder
        self.write({"pyproject.toml": "[project]\nname = 'kit'", "src/kit/__init__.py": "", "README.md": "One."})

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(textwrap.dedent(text))

    def submit(self, tasks, **env):
        """Return the ids of the tasks that ran, each with its reason."""
        dag_id = f"{self.folder.parent.name}.{self.folder.name}"
        self.write({"train.py": SCRIPT.format(dag_id=dag_id, tasks=textwrap.indent(textwrap.dedent(tasks), "    "))})
        path = os.pathsep.join(filter(None, [str(self.folder / "src"), os.environ.get("PYTHONPATH")]))
        environ = {"RAYFLOW_URL": self._rayflow.url, "RAYFLOW_PASSWORD": PASSWORD, "PYTHONPATH": path}
        environ["RAYFLOW_HOME"] = str(self.folder.parent / "home")
        command = [sys.executable, "-B", "train.py", json.dumps(env)]
        run_id = subprocess.check_output(command, cwd=self.folder, env=os.environ | environ, text=True).split()[-1]
        self.run = RunView(self._rayflow, dag_id, run_id)
        assert self.run.wait() == "success", [one["error"] for one in self.run.instances()]
        reasons = {one["task_id"]: one["cache_reason"] for one in self.run.instances() if one["cache_reason"]}
        return {name: reason for name, reason in reasons.items() if not reason.startswith("Reused")}


@pytest.fixture
def project(rayflow, tmp_path):
    return Project(rayflow, tmp_path / "project")


@pytest.mark.slow
def test_only_the_tasks_that_an_edit_bears_on_run_again(rayflow, project):
    tasks = """
        from kit import settings

        @task(cache=True)
        def opens(): return open("configs/small.yaml").read()
        @task(cache=True)
        def read_at_import(): return settings.TEXT
        @task(cache=True)
        def reads_env(): return len(os.environ["MODE"])
        @task(cache=True, num_gpus=1)
        def unaffected(): return open("pyproject.toml").read(), os.environ["CUDA_VISIBLE_DEVICES"]

        opens(), read_at_import(), reads_env(), unaffected()
        BashOperator(task_id="shell", bash_command="cat configs/small.yaml", cache=True)
    """
    project.write({"configs/small.yaml": "lr: 1", "src/kit/settings.py": "TEXT = open('configs/small.yaml').read()"})
    assert len(project.submit(tasks, MODE="fast-mode")) == 5
    project.write({"configs/small.yaml": "lr: 2"})
    ran = project.submit(tasks, MODE="slow-mode")
    assert ran.keys() == {"opens", "read_at_import", "reads_env", "shell"}
    assert [(one["was_cached"], one["gpus"]) for one in project.run.attempts("unaffected")] == [(True, None)]
    assert project.run.value("read_at_import") == project.run.value("shell") == "lr: 2"
    assert ran["opens"].startswith("Missed: configs/small.yaml has changed since ")
    assert ran["reads_env"].startswith("Missed: the environment variable MODE has changed since ")
    run = project.run
    assert run.tries("opens")[0]["cache_reason"] == run.attempts("opens")[0]["cache_reason"] == ran["opens"]
    assert ran["opens"] in run.log("opens")
    page = rayflow.http.get(
        f"{rayflow.url}/dags/{run.dag_id}/runs/{run.run_id}/tasks/opens", params={"tab": "attempts"}
    )
    assert page.text.count(ran["opens"]) == 2


@pytest.mark.slow
@needs("pandas", "pyarrow", "safetensors", "sklearn", "torch")
def test_tasks_that_use_libraries_and_processes_hit_and_miss_as_they_should(rayflow, project):
    if rayflow.environ["RAYFLOW__CORE__EXECUTOR"] != "RayExecutor":
        pytest.skip("One executor is enough")
    tasks = """
        import numpy

        @task(cache=True)
        def frame():
            import pandas
            return pandas.read_csv("data/rows.csv")

        @task(cache=True)
        def cluster(rows):
            from sklearn.cluster import KMeans
            from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
            HistGradientBoostingRegressor(max_iter=2).fit(rows, rows.a)
            RandomForestRegressor(2, n_jobs=2).fit(rows, rows.a)
            return KMeans(1).fit(rows).cluster_centers_

        @task(cache=True, num_gpus=1)
        def fit(centers):
            from kit.model import train
            return train(centers)

        @task(cache=True)
        def native():
            import pyarrow.csv
            return pyarrow.csv.read_csv(os.path.join("data", "rows" + os.extsep + "csv")).num_rows

        @task(cache=True)
        def module(): return subprocess.check_output([sys.executable, "-m", "kit.tool"], text=True)

        @task(cache=True)
        def spawned():
            import multiprocessing
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.apply(ask)

        def ask(): return Variable.get("cache_test")

        @task(cache=True, num_workers=2)
        def gang(): return os.environ["RANK"] == "1" and open("data/rows.csv").read()

        @actor(cache=True)
        class Model:
            def __init__(self): self.rows = open("data/rows.csv").read()
            def predict(self, number): return self.rows * number

        BashOperator(task_id="shell", bash_command="cat data/rows.csv", cache=True)
        fit(cluster(frame())), native(), module(), spawned(), gang()
        model = Model()
        model.predict(1) >> model.predict(2)
    """
    model = """
        import tempfile, safetensors.torch, torch
        torch.manual_seed(0)

        def train(centers):
            net = torch.nn.Linear(2, 1)
            optimizer = torch.optim.Adam(net.parameters())
            for batch in torch.utils.data.DataLoader(torch.tensor(centers).float()):
                net(batch).sum().backward()
                optimizer.step()
            torch.save(net.state_dict(), "net.pt")
            with tempfile.TemporaryDirectory() as folder:
                safetensors.torch.save_file(torch.load("net.pt"), f"{folder}/net")
                return safetensors.torch.load_file(f"{folder}/net")
    """
    project.write({"data/rows.csv": "a,b\n1,2\n", "src/kit/model.py": model, "src/kit/tool.py": "print(1)"})
    rayflow.call("POST", "/variables", {"key": "cache_test", "value": "one"})
    everything = project.submit(tasks).keys()
    assert project.submit(tasks) == {}
    rayflow.call("PATCH", "/variables/cache_test", {"key": "cache_test", "value": "two"})
    assert project.submit(tasks, WANDB_API_KEY="a-new-key").keys() == {"module", "shell", "spawned"}
    rayflow.call("PATCH", "/variables/cache_test", {"key": "cache_test", "value": "three"})
    assert project.submit(tasks, WANDB_API_KEY="a-new-key").keys() == {"spawned"}
    project.write({"README.md": "Two.", "src/kit/tool.py": "print(2)", "src/kit/new.py": ""})
    assert project.submit(tasks).keys() == {"module", "shell", "spawned"}
    project.write({"data/rows.csv": "a,b\n1,2\n3,4\n"})
    assert project.submit(tasks).keys() == everything


@pytest.mark.slow
@needs("torch")
def test_an_edit_of_a_later_task_in_a_dag_file_leaves_a_result_that_imported_libraries(rayflow, deploy):
    rayflow.write("cached_model.py", "import torch\ndef fit(): return torch.optim.Adam([torch.ones(1)]).defaults['lr']")
    source = """
        @task(cache=True)
        def fit():
            import cached_model
            return cached_model.fit()
        fit() >> EmptyOperator(task_id="{}")
    """
    for later in ("first", "second"):
        dag_id = deploy(source.format(later))
        eventually(lambda path=f"/dags/{dag_id}/tasks/{later}": rayflow.http.get(path).is_success)
        assert (run := rayflow.trigger(dag_id)).wait() == "success"
    assert run.instance("fit")["cache_reason"].startswith("Reused")


@pytest.mark.slow
def test_ray_work_depends_on_the_whole_project(rayflow, project):
    rayflow.require_ray()
    tasks = """
        @task(cache=True)
        def spread():
            import ray
            return ray.get(ray.remote(lambda: 1).remote())
        spread()
    """
    assert project.submit(tasks)["spread"].endswith("since it started Ray work.")
    assert project.submit(tasks) == {}
    project.write({"README.md": "Two."})
    assert project.submit(tasks).keys() == {"spread"}


@pytest.mark.slow
def test_a_variable_that_a_preloaded_library_read_counts(project):
    tasks = """
        import numpy
        task(lambda: numpy._core.multiarray._get_madvise_hugepage(), task_id="asks", cache=True)()
    """
    for value, ran in (("0", {"asks"}), ("0", set()), ("1", {"asks"})):
        assert project.submit(tasks, NUMPY_MADVISE_HUGEPAGE=value).keys() == ran


@pytest.mark.slow
def test_returned_files_are_reused_and_count_by_their_contents(project):
    tasks = """
        @task
        def make():
            Path("outputs").mkdir()
            Path("outputs/model").write_text(Path("size.txt").read_text().strip())
            return Path("outputs")

        @task(cache=True)
        def read(folder): return (folder / "model").read_text()

        @task(cache=True)
        def ship(): return Path("size.txt")

        @task
        def show(file): return file.read_text()

        read(make()), show(ship())
    """
    for size, ran in (("1", {"read", "ship"}), ("1", set()), ("1 ", {"ship"}), ("2", {"read", "ship"})):
        project.write({"size.txt": size})
        assert project.submit(tasks).keys() == ran
        assert (project.run.value("read"), project.run.value("show")) == (size.strip(), size)
