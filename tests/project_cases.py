"""What must hold of a shipped project wherever its workers are. The modules that import these supply `rayflow`.

Its servers and workers have `tests/installed` on their path.
"""

import os
import shutil
from pathlib import Path

import pytest

from tests.deployment import PASSWORD
from tests.projects import WITH_INSTALLED, Project

EXAMPLE = Path(__file__).parents[1] / "examples" / "digits"
SECRET = "s3cret-of-this-run"
LAB = {
    ".gitignore": "outputs/\n",
    ".env": "TOKEN=kept at home",
    "configs/small.yaml": "size: 1",
    "src/lab/__init__.py": "",
    "src/lab/model.py": "from pathlib import Path\nBRANCH = 'mine'\nCONFIG = Path('configs/small.yaml').read_text()",
    "src/company/shared.py": "BRANCH = 'mine'",
    "tools/prepare.py": "import lab.model\nprint(lab.model.BRANCH, open('configs/small.yaml').read())",
}
LAB_SCRIPT = """
    import lab.model
    ROOT = Path(__file__).resolve().parents[1]
    OUT, HERE = ROOT / "outputs", os.path.dirname(os.path.abspath(__file__))

    def branch():
        import lab.model
        return lab.model.BRANCH

    @task
    def code():
        import multiprocessing
        from company import installed_only, shared
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            spawned = pool.apply(branch)
        return [lab.model.BRANCH, shared.BRANCH, installed_only.BRANCH, spawned, python("-m", "tools.prepare")]

    @task.external_python(python=sys.executable)
    def external():
        import lab.model
        return lab.model.BRANCH

    @task
    def trial(number):
        config, before = Path("configs/small.yaml"), sorted(os.listdir())
        seen = [config.read_text(), (ROOT / config).read_text(), lab.model.CONFIG, Path(lab.model.__file__).is_file()]
        config.write_text(f"size: {number}")
        OUT.mkdir()
        (OUT / "model").write_text(str(number))
        Path(HERE, "note").touch(exist_ok=False)
        Path(lab.model.__file__).write_text("BRANCH = 'spoiled'")
        Path("tools/prepare.py").unlink()
        return {"seen": [before, *seen], "folder": os.getcwd(), "model": Path("outputs/model").read_text()}

    @task
    def look(trials, as_text):
        return open(trials[0]["folder"] + "/outputs/model" if as_text else "outputs/model").read()

    @task
    def secret():
        print("It is", os.environ["LAB_KEY"])
        return [os.environ["LAB_KEY"][::-1], python("-c", "import os; print(os.environ['LAB_KEY'][::-1])")]

    with DAG("lab") as made:
        trials = trial.expand(number=[2, 3, 4])
        shell = BashOperator(task_id="shell", bash_command=f"{sys.executable} -m tools.prepare", env={})
        trials >> [code(), external(), shell]
        look.partial(trials=trials).expand(as_text=[False, True])
        secret()
        task(lambda: print(os.environ["LAB_KEY"]), task_id="glue")()

    run = Client().submit(made, env={"LAB_KEY": os.environ["KEY_AT_HOME"]})
    results = {name: run.result(name) for name in ("code", "trial", "shell", "external", "secret")}
    errors = [one.error for one in run.task_instances("look")]
    show(**results, errors=errors, logs=list(run.logs()), info=vars(run.info()))
"""


@pytest.fixture(scope="module")
def lab(rayflow, tmp_path_factory):
    """One run of a project whose package is also installed, in another version."""
    project = Project(tmp_path_factory.mktemp("lab"), LAB | {"scripts/submit.py": ""})
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        project.git(*command)
    before = project.contents()
    path = os.pathsep.join([str(project.root / "src"), WITH_INSTALLED["PYTHONPATH"]])
    facts = project.script(rayflow, LAB_SCRIPT, "scripts/submit.py", PYTHONPATH=path, KEY_AT_HOME=SECRET)
    changed = {name for name, _ in project.contents().items() ^ before.items()}
    return facts | {"changed": changed, "commit": project.git("rev-parse", "HEAD")}


def test_the_projects_modules_come_before_installed_ones(lab):
    assert lab["code"] == ["mine", "mine", "installed", "mine", "mine size: 1"]
    assert (lab["shell"], lab["external"]) == ("mine size: 1", "mine")


def test_each_attempt_starts_from_the_project_and_leaves_nothing(lab):
    listing = [".gitignore", "configs", "pyproject.toml", "scripts", "src", "tools"]
    assert [trial["seen"] for trial in lab["trial"]] == [[listing, "size: 1", "size: 1", "size: 1", True]] * 3
    assert [trial["model"] for trial in lab["trial"]] == ["2", "3", "4"]
    folders = {Path(trial["folder"]) for trial in lab["trial"]}
    assert len(folders) == 3 and not any(map(Path.exists, folders))
    assert lab["changed"] == {"scripts/submit.py"}
    removed = "Removed with the working folder: configs/small.yaml, outputs/, scripts/note, src/lab/model.py."
    assert sum(removed in line for line in lab["logs"]) == 3


def test_looking_for_an_earlier_tasks_file_says_to_return_it(lab):
    assert len(lab["errors"]) == 2
    assert all("FileNotFoundError" in error and "return its Path" in error for error in lab["errors"])


def test_the_run_records_its_commit(lab):
    assert (lab["info"]["git_commit"], lab["info"]["git_dirty"]) == (lab["commit"], True)


def test_a_runs_variables_reach_its_tasks_and_nobody_else(lab, rayflow, start):
    assert lab["secret"] == [SECRET[::-1]] * 2
    assert {"secret | It is ***", "glue | ***"} <= set(lab["logs"])
    events = rayflow.get("/eventLogs", dag_id="lab")["event_logs"]
    assert "LAB_KEY" in str(events) and SECRET not in str([lab, events])
    other = start("task(lambda: os.environ.get('LAB_KEY', 'unset'), task_id='look')()")
    assert (other.wait(), other.value("look")) == ("success", "unset")


def test_each_user_keeps_their_own_code(rayflow, tmp_path):
    for name in ("one", "two"):
        rayflow.call("POST", "/users", {"username": name, "password": PASSWORD, "role": "operator", "may_submit": True})
    facts = Project(tmp_path / "project").script(
        rayflow,
        """
        one, two = (Client(username=name, password=os.environ["RAYFLOW_PASSWORD"]) for name in ("one", "two"))

        def saying(word, dag_id="contested"):
            Path("word.txt").write_text(word)
            with DAG(dag_id) as made:
                task(lambda: open("word.txt").read(), task_id="say")()
            return made

        def cleared(run):
            two.request(object, "POST", f"/api/v2/dags/{run.dag_id}/dagRuns/{run.run_id}/clear", {"dry_run": False})
            return run.result("say")

        first = one.submit(saying("one's first")).wait()
        one.submit(saying("one's second"))
        two.submit(saying("two's"))
        said = [cleared(first), one.trigger("contested").result("say")]
        two.deploy(saying("deployed by two"))
        try:
            one.deploy(saying("deployed by one"))
        except RayflowError as error:
            refusal = error
        said += [cleared(first), one.trigger("contested").result("say")]
        one.deploy(saying("deployed by one"), replace=True)
        show(said=[*said, two.trigger("contested").result("say")], refusal=refusal)
        """,
    )
    assert facts["said"] == [*["one's second"] * 3, "deployed by two", "deployed by one"]
    assert "was deployed by two" in facts["refusal"] and "replace=True" in facts["refusal"]
    last = rayflow.get("/eventLogs", dag_id="contested", event="deploy_dag")["event_logs"][-1]
    assert last["owner"] == "one" and '"replaced_user": "two"' in last["extra"]


@pytest.mark.slow
def test_the_example_runs_by_itself_and_submitted(rayflow, tmp_path):
    project = Project(tmp_path / "digits")
    shutil.copytree(EXAMPLE, project.root, dirs_exist_ok=True)
    assert "accuracy is 0.9" in project.python(rayflow, "train.py")
    before = project.contents()
    best = Path(project.python(rayflow, "sweep.py").split()[-1])
    assert {path.name: path.read_bytes() for path in best.iterdir()}.keys() == {"config.json", "weights.pickle"}
    assert (best / "config.json").read_bytes() == before["outputs/model/config.json"]
    assert project.contents() == before


@pytest.mark.slow
def test_ray_work_that_a_task_starts_has_the_project_too(rayflow, tmp_path):
    if rayflow.environ["RAYFLOW__CORE__EXECUTOR"] == "LocalExecutor":
        pytest.skip("It is about Ray")
    facts = Project(tmp_path / "project", LAB).script(
        rayflow,
        """
        @task
        def spread(_):
            import ray

            @ray.remote
            def piece():
                import lab.model
                from company import installed_only, shared
                Path("mark").touch(exist_ok=False)
                return [lab.model.BRANCH, lab.model.CONFIG, shared.BRANCH, installed_only.BRANCH]

            return ray.get(piece.remote())

        with DAG("spreading") as made:
            spread.expand(_=[0, 0])
        show(pieces=Client().submit(made).result("spread"))
        """,
    )
    assert facts["pieces"] == [["mine", "size: 1", "mine", "installed"]] * 2
