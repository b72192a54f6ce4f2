"""The released code writes a home, and the present code takes it over."""

import ast
import compileall
import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from rayflow import Asset, Client, stable_names
from tests.deployment import PASSWORD, Deployment, RunView

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

RELEASED = "37ea628"
HERE = Path(__file__).parent
DATE = "2024-01-01T00:00:00+00:00"
# No DAG or value of the release refers to these, so they were free to go.
INTERNAL = [
    *("cache.Entry", "cache.Memo", "configuration.Section", "context.Deferred", "fingerprints.Fingerprint"),
    "utilities.LineageLog",
]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The folder that has the released package."""
    archive = subprocess.run(["git", "archive", RELEASED, "rayflow", "dags"], cwd=HERE.parents[1], capture_output=True)
    if archive.returncode:
        problem = f"The released commit {RELEASED} is not in this checkout: {archive.stderr.decode()}"
        if os.environ.get("CI"):
            pytest.fail(problem)
        pytest.skip(problem)
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    # Each of its processes would otherwise compile it anew, wherever Python is told to write no bytecode.
    compileall.compile_dir(folder / "rayflow", quiet=1)
    return folder


def test_every_class_of_the_release_is_found_by_its_stable_name(released):
    missing = []
    for package in ("compat", "operators", "sdk", "timetables"):
        for file in (released / "rayflow" / package).glob("*.py"):
            classes = [node.name for node in ast.parse(file.read_text()).body if isinstance(node, ast.ClassDef)]
            for name in classes:
                try:
                    stable_names.load(f"rayflow.{package}.{file.stem}", name)
                except (ImportError, AttributeError):
                    missing.append(f"{file.stem}.{name}")
    assert sorted(missing) == INTERNAL


def answer(site, run, task_id, option):
    site.call("PATCH", f"{run.path}/taskInstances/{task_id}/-1/hitlDetails", {"chosen_options": [option]})


def write_home(site, released):
    """Leave a run of each DAG waiting."""
    site.environ["PYTHONPATH"] = str(released)
    where = [sys.executable, "-P", "-c", "import rayflow; print(rayflow.__file__)"]
    assert subprocess.check_output(where, env=site.environ, text=True).startswith(str(released))
    shutil.copy(HERE / "folder_dag.py", site.dags / "stored.py")
    script = shutil.copy(HERE / "deploy_script.py", site.folder)
    with site:
        site.call("POST", "/variables", {"key": "api_secret", "value": "variable-secret"})
        site.call("POST", "/connections", {"connection_id": "db", "conn_type": "http", "password": "connection-secret"})
        subprocess.run([sys.executable, script, site.url, PASSWORD], env=site.environ, cwd=site.folder, check=True)
        for dag_id in ("stored", "gate", "deployed"):
            site.unpause(dag_id)
        stored = site.trigger("stored", dag_run_id="old", logical_date=DATE)
        deployed = site.trigger("deployed", dag_run_id="old")
        for task_id in ("small", "big", "long_text", "cached"):
            stored.wait_for(task_id, "success")
        stored.wait_for("deferred", "deferred")
        stored.wait_for("approval", "awaiting_input")
        stored.wait_for("resumes", "awaiting_input")
        deployed.wait_for("numbers", "success")
        deployed.wait_for("approval", "awaiting_input")


def assert_succeeds(run):
    state = run.wait()
    assert state == "success", "\n".join(run.log(one["task_id"], one["try_number"]) for one in failed(run))


def failed(run):
    return [one for one in run.instances() if one["state"] == "failed"]


def check_deployed(run):
    assert_succeeds(run)
    assert [run.value("scale", map_index=index) for index in (0, 1)] == [10, 20]
    assert [run.value("pairs.add", map_index=index) for index in (0, 1)] == [-1, -2]
    assert (run.value("echo"), run.value("predict"), run.value("policy")) == ("3", "A", ["policy", 1])
    assert set(run.states().values()) == {"success"}


def test_the_present_code_takes_over_a_home_of_the_release(released, database_url, tmp_path):
    options = {"database__sql_alchemy_conn": database_url, "core__executor": "LocalExecutor"}
    write_home(Deployment(tmp_path, **options), released)

    site = Deployment(tmp_path, **options)
    subprocess.run([sys.executable, "-P", "-m", "rayflow", "db", "migrate"], env=site.environ, check=True)
    with site, Client(site.url, password=PASSWORD) as client:
        stored, deployed = RunView(site, "stored", "old"), RunView(site, "deployed", "old")
        assert "A line from before the upgrade" in stored.log("small")
        assert f"line {0:0100}" in stored.log("long_text")

        site.trigger("gate", logical_date=DATE)
        answer(site, stored, "approval", "Approve")
        answer(site, stored, "resumes", "yes")
        answer(site, deployed, "approval", "Approve")
        assert_succeeds(stored)
        assert (stored.value("reads"), stored.value("resumes")) == ("all read", [7, "saved"])
        assert client.attach("stored", "old").result("cached") == Asset("cached")
        check_deployed(deployed)

        for run in (stored, deployed):
            site.call("POST", f"{run.path}/clear", {"dry_run": False, "run_on_latest_version": False})
            run.wait_for("approval", "awaiting_input")
            answer(site, run, "approval", "Approve")
        stored.wait_for("resumes", "awaiting_input")
        answer(site, stored, "resumes", "yes")
        assert_succeeds(stored)
        assert (stored.value("reads"), stored.instance("reads")["try_number"]) == ("all read", 2)
        check_deployed(deployed)
        assert site.get("/importErrors")["import_errors"] == []
    assert "Traceback" not in site.output()
