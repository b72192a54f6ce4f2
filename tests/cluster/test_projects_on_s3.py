"""Projects with storage on S3, and workers on other nodes than the server's."""

import pytest

from tests.extras import needs
from tests.project_cases import *  # noqa: F403
from tests.projects import Project

pytestmark = [pytest.mark.slow, needs("moto", "s3fs")]


@pytest.fixture(scope="module")
def rayflow(rayflow_on_s3):
    return rayflow_on_s3


def test_after_an_edit_only_that_file_travels(rayflow, s3, tmp_path):
    project = Project(tmp_path / "project", {f"data/{number}.txt": f"row {number}" for number in range(80)})
    script = """
        with DAG("edited") as made:
            task(lambda: open("data/7.txt").read(), task_id="read", label_selector={"zone": "b"})()
        show(read=Client().submit(made).result("read"))
    """

    def submit():
        before = [len(s3.requests(method, "storage/code/files/")) for method in ("PUT", "GET")]
        read = project.script(rayflow, script)["read"]
        return read, *(
            len(s3.requests(method, "storage/code/files/")) - n
            for method, n in zip(("PUT", "GET"), before, strict=True)
        )

    first = submit()
    project.write({"data/7.txt": "edited"})
    second = submit()
    assert (first[0], second[0]) == ("row 7", "edited") and min(first[1:]) > 80
    # The file and the pickled DAG's three, which the processor and the node each fetch.
    assert second[1] <= 4 and second[2] <= 8


def test_a_package_that_only_the_server_has_is_refused_before_a_run_exists(rayflow, tmp_path):
    (rayflow.folder / "packages" / "only_on_the_server.py").touch()
    facts = Project(tmp_path / "project", {"training.py": "import only_on_the_server"}).script(
        rayflow,
        """
        def train():
            import training

        def submit(**options):
            with DAG("needy") as made:
                task(train, **options)()
            return Client().submit(made)

        try:
            submit(num_gpus=1)
        except RayflowError as error:
            dags = [one.dag_id for one in Client().dags()]
            show(error=error, dags=dags, local=submit(executor="LocalExecutor").wait().state)
        """,
    )
    assert "'train' imports only_on_the_server, which the workers lack on" in facts["error"]
    assert "needy" not in facts["dags"] and facts["local"] == "success"


@needs("torch")
def test_a_cached_model_is_reused_from_another_node_whatever_else_the_run_is_given(rayflow, s3, tmp_path):
    s3.put("lake/size.txt", b"3")
    project = Project(tmp_path / "project")
    script = """
        @task(cache=True, num_gpus=1)
        def fit(size):
            import torch
            model = torch.nn.Linear(int(size.open().read()), 1)
            torch.optim.Adam(model.parameters()).step()
            torch.save(model.state_dict(), "model.pt")
            return Path("model.pt")

        with DAG("cached_on_s3") as made:
            fit(File("s3://rayflow/lake/size.txt"))
        run = Client().submit(made, env={os.environ["NAME"]: "of this run"})
        show(model=run.result("fit").read_bytes().hex(), reason=run.task_instances()[0].cache_reason)
    """
    first, again = (project.script(rayflow, script, NAME=name) for name in ("ONE", "TWO"))
    s3.put("lake/size.txt", b"4")
    changed = project.script(rayflow, script, NAME="TWO")
    assert first["model"] == again["model"] != changed["model"], again["reason"]
    assert "its argument size has changed" in changed["reason"]
