import zipfile

import pytest

from tests.project_cases import *  # noqa: F403
from tests.projects import Project


def test_a_dag_folders_attempt_has_its_own_copy_and_its_commands_an_empty_folder(start):
    run = start("""
        @task
        def spoil(number):
            source = Path(__file__).read_text()
            Path("dags/left").touch(exist_ok=False)
            Path(__file__).write_text("raise SystemExit")
            os.chmod("dags", 0)
            return "def spoil" in source
        spoil.expand(number=range(3)) >> BashOperator(task_id="count", bash_command="ls -A | wc -l")
    """)
    assert run.wait() == "success"
    assert [*(run.value("spoil", map_index=index) for index in range(3)), run.value("count")] == [True] * 3 + ["0"]


@pytest.mark.slow
def test_a_nodes_ranks_share_a_folder_and_a_replica_keeps_its_own(start):
    run = start("""
        @task(num_workers=2)
        def ranks():
            Path(f"shard-{os.environ['RANK']}").touch()
            while len(shards := sorted(map(str, Path().glob("shard-*")))) < 2:
                time.sleep(0.01)
            return shards

        @actor
        class Model:
            def __init__(self):
                Path("weights").write_text("loaded")

            def predict(self, _):
                print("a long log" * 2000)
                return Path("weights").read_text()

        Model().predict.expand(_=[0, 1])
        ranks() >> task(lambda: sorted(os.listdir()), task_id="after", num_workers=2)()
    """)
    assert run.wait() == "success"
    assert (run.value("ranks"), run.value("predict", map_index=1)) == (["shard-0", "shard-1"], "loaded")
    assert run.value("after") == ["bundle.json", "dags"]


@pytest.mark.slow
def test_the_files_of_a_runtime_envs_working_dir_are_in_the_working_folder(rayflow, start, tmp_path):
    rayflow.require_ray()
    with zipfile.ZipFile(tmp_path / "extra.zip", "w") as archive:
        archive.writestr("extra/table.txt", "rows")
    run = start("""
        @task(runtime_env={"working_dir": f"file://{SCRATCH}/extra.zip"})
        def read(_):
            text = Path("table.txt").read_text()
            Path("table.txt").write_text("spoiled")
            return text
        read.expand(_=range(3))
    """)
    assert run.wait() == "success"
    assert {run.value("read", map_index=index) for index in range(3)} == {"rows"}


@pytest.mark.slow
def test_code_from_outside_the_project_and_ignored_files_go_when_they_are_needed(rayflow, tmp_path):
    Project(tmp_path / "library", {"lab/__init__.py": "from lab import model", "lab/model.py": "BRANCH = 'sibling'"})
    files = {".gitignore": "data/\nlocal.py", "data/rows.txt": "rows", "local.py": "", "kit.py": "import lab"}
    facts = Project(tmp_path / "project", files | {"needy.py": "import no_such_framework"}).script(
        rayflow,
        """


        def use():
            import kit
            return [kit.lab.model.BRANCH, open("data/rows.txt").read(), os.environ["STAGE"]]

        def ignored():
            import local

        def needy():
            import needy

        def outcome(function, **options):
            with DAG("borrowing") as made:
                task(function, task_id="use")()
            try:
                return Client().submit(made, **options).result("use")
            except RayflowError as error:
                return str(error)

        show(
            used=outcome(use, include=["data"], env={"STAGE": "a"}),
            refusals=[outcome(ignored), outcome(needy), outcome(use, env={"CUDA_VISIBLE_DEVICES": "0"})],
        )
        """,
        PYTHONPATH=str(tmp_path / "library"),
    )
    assert facts["used"] == ["sibling", "rows", "a"]
    causes = ("!/local.py", "lacks packages that the DAG imports: no_such_framework", "cannot set CUDA_VISIBLE_DEVICES")
    assert all(cause in refusal for cause, refusal in zip(causes, facts["refusals"], strict=True)), facts


@pytest.mark.slow
def test_src_may_be_a_package_and_an_asset_may_be_named_by_a_path(rayflow, tmp_path):
    files = {"src/yaml.py": "import yaml\nSIZE = yaml.safe_load('1')", ".gitignore": "data/", "data/rows.csv": ""}
    project = Project(tmp_path / "project", files)
    facts = project.script(
        rayflow,
        """
        import warnings
        DATA = Path(__file__).parent / "data"

        @task(outlets=[Asset(str(DATA / "clean.csv"))])
        def clean():
            from src.yaml import SIZE
            try:
                return list(DATA.glob("*.csv"))
            except Exception as refusal:
                return [SIZE, DATA.exists(), "data, which was not shipped" in str(refusal)]

        with DAG("cleaning") as made:
            clean()
        with warnings.catch_warnings(record=True) as caught:
            show(value=Client().submit(made).result("clean"), warnings=[one.message for one in caught])
        """,
    )
    assert facts["value"] == [1, False, True] and f"{project.root}/data, which is not shipped" in facts["warnings"][0]
    events = rayflow.get("/assets/events", source_dag_id="cleaning")["asset_events"]
    assert [event["name"] for event in events] == [f"{project.root}/data/clean.csv"]
