import re
import subprocess
import sys

import pytest

from tests.deployment import environment
from tests.projects import Project

SOURCE = """
from rayflow import DAG, Variable, task
from words import GREETING

with DAG("good", schedule="@daily", params={"name": "nobody"}):
    task(lambda params: print(GREETING, params["name"], Variable.get("mark")), task_id="greet")()

with DAG("bad"):
    task(lambda: 1 / 0, task_id="divide")()
"""


@pytest.fixture
def rayflow(tmp_path):
    (tmp_path / "pipeline.py").write_text(SOURCE)
    (tmp_path / "words.py").write_text("GREETING = 'hello'")
    environ = environment(tmp_path / ".state", core__executor="LocalExecutor")

    def run(*arguments):
        command = [sys.executable, "-m", "rayflow", *arguments]
        ended = subprocess.run(command, env=environ, cwd=tmp_path, capture_output=True, text=True)
        return ended.returncode, ended.stdout + ended.stderr

    return run


@pytest.mark.slow
def test_it_runs_once_with_local_modules_conf_and_the_stored_variables(rayflow):
    rayflow("variables", "set", "mark", "!")
    status, output = rayflow("run", "pipeline.py", "good", "--conf", '{"name": "you"}')
    assert (status, output.count("greet | hello you !"), "good: success" in output) == (0, 1, True), output


@pytest.mark.slow
def test_a_failed_run_shows_its_traceback_and_exits_with_1(rayflow):
    status, output = rayflow("run", "pipeline.py", "bad")
    assert (status, "ZeroDivisionError" in output, "bad: failed" in output) == (1, True, True), output


@pytest.mark.slow
def test_it_says_what_is_wrong_with_the_file_or_the_id(rayflow, tmp_path):
    assert "good, bad" in rayflow("run", "pipeline.py")[1]
    (tmp_path / "words.py").write_text("GREETING = ")
    status, output = rayflow("run", "pipeline.py", "good")
    assert (status, "words.py" in output, "SyntaxError" in output) == (1, True, True), output


@pytest.mark.slow
def test_it_ships_the_files_project_whose_modules_come_first(rayflow, tmp_path):
    source = """
        import subprocess, sys
        import yaml
        from rayflow import DAG, task

        def train():
            open("trained", "w").close()
            subprocess.run([sys.executable, "-m", "yaml"])
            print(yaml.WHOSE, open("configs/small.txt").read())

        with DAG("project"):
            task(train)()
    """
    files = {"src/yaml/__init__.py": "WHOSE = 'mine'", "src/yaml/__main__.py": "print('main')", "dags/train.py": source}
    project = Project(tmp_path / "project", files | {"configs/small.txt": "small"})
    before = project.contents()
    status, output = rayflow("run", "project/dags/train.py")
    assert (status, "train | main" in output, "train | mine small" in output) == (0, True, True), output
    assert project.contents() == before


@pytest.mark.slow
def test_it_resumes_a_failed_or_interrupted_run_with_the_mended_file(rayflow, tmp_path):
    source = """
import os, signal, time
from pathlib import Path
from rayflow import DAG, task

with DAG("mended", params={"size": 1}):
    @task
    def prepare(params):
        Path("rows").write_text(f"{params['size']} at {time.time()}")
        print("prepared", Path("rows").read_text())
        return Path("rows")

    @task
    def report(rows):
        print("reported", rows.read_text(), BUG)

    report(prepare())
"""
    assert "There is no run of pipeline.py to resume" in rayflow("run", "pipeline.py", "--resume")[1]
    (tmp_path / "pipeline.py").write_text(source)
    status, output = rayflow("run", "pipeline.py", "--conf", '{"size": 3}')
    rows, run_id = re.search("prepared (.*)", output)[1], re.search(r"--resume (\S+)", output)[1]
    assert (status, rows[0]) == (1, "3")

    stop = (
        "os.kill(__import__('psutil').Process(int(Path(os.environ['RAYFLOW_HOME'], 'run/scheduler.pid').read_text()))"
    )
    (tmp_path / "pipeline.py").write_text(source.replace("BUG", f"{stop}.ppid(), signal.SIGTERM), time.sleep(60)"))
    assert rayflow("run", "--resume", "pipeline.py")[0] == 130

    (tmp_path / "pipeline.py").write_text(source.replace(", BUG", ""))
    for choice in ([], [run_id]):
        status, output = rayflow("run", "pipeline.py", "--resume", *choice)
        assert (status, f"reported {rows}" in output, "prepared" in output) == (0, True, False), output
        assert re.search(r"Took over 1 task instance from \S+: prepare\nDid not take over report: it failed", output)
    assert len(list((tmp_path / ".state/home/local-runs").iterdir())) == 3
