"""The tools that people train with, in tasks of a real installation."""

import textwrap
import uuid
from pathlib import Path

import pytest

from rayflow import Client
from tests.deployment import PASSWORD, RunView
from tests.extras import needs
from tests.projects import Project

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

TRAININGS = (Path(__file__).parents[2] / "integrations/trainings.py").read_text()
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}


@pytest.fixture
def submit(rayflow, tmp_path):
    """Submit a script whose DAG has the given body, and return its run once that has ended."""
    rayflow.require_ray()
    project, dag_id = Project(tmp_path / "lab", {"trainings.py": TRAININGS}), f"tools_{uuid.uuid4().hex[:8]}"

    def submit(body, **options):
        tasks = textwrap.indent(textwrap.dedent(body), "    ")
        ending = f"show(run_id=Client().submit(dag, env={QUIET}, **{options}).run_id)"
        run_id = project.script(rayflow, f"with DAG({dag_id!r}) as dag:\n{tasks}\n{ending}")["run_id"]
        run = Client(rayflow.url, password=PASSWORD).attach(dag_id, run_id)
        run.view = RunView(rayflow, dag_id, run_id)
        run.view.wait()
        return run

    return submit


@needs("lightning", "transformers", "accelerate")
@pytest.mark.parametrize(("library", "workers"), [("lightning", 2), ("transformers", 2)])
def test_a_training_that_is_killed_goes_on_to_the_same_weights_and_has_one_curve(submit, library, workers):
    body = f"""
        @task(retries=1, retry_delay=0, num_workers={workers})
        def fit():
            import trainings

            def on_step(step):
                print("step", step, flush=True)
                if step == 6 and os.environ["AIRFLOW_CTX_TRY_NUMBER"] == "1":
                    os.kill(os.getpid(), 9)

            broken = trainings.with_{library}({{"every_n_steps": 5}}, on_step)
            return broken, trainings.with_{library}(None, lambda _: None)

        fit()
    """
    run = submit(body)
    broken, unbroken = run.result("fit")
    assert broken == unbroken
    steps = [int(line.split()[-1]) for line in run.logs("fit") if line.startswith("step ")]
    assert steps == list(range(5, 12))
    curves = run.view.get("/taskInstances/fit/metrics", name="loss")["metrics"]
    first = int(library == "transformers")
    assert [curve["steps"] for curve in curves] == [list(range(first, first + 12))]
    (row,) = run._client.compare(run.dag_id)
    assert row.get("params.lr") == 0.05 or row["params.learning_rate"] == 0.01


@needs("lightning", "transformers", "accelerate")
def test_a_resume_goes_on_with_a_training_and_then_takes_it_over(submit, tmp_path):
    body = f"""
        @task
        def fit(library):
            import trainings

            def on_step(step):
                print("step", step, flush=True)
                assert step != 6 or Path({str(tmp_path)!r}, "mended").exists()

            return getattr(trainings, library)({{"every_n_steps": 5}}, on_step)

        task(lambda _: 1 / 0, task_id="report")(fit.expand(library=["with_lightning", "with_transformers"]))
    """
    first = submit(body)
    (tmp_path / "mended").touch()
    second = submit(body.replace("1 / 0", "2 / 0"), resume=first.run_id)
    for index in (0, 1):
        steps = [line for line in second.logs("fit", map_index=index) if line.startswith("step ")]
        assert steps[0] == "step 5", second.resume_report()
    third = submit(body.replace("1 / 0", "1"), resume=second.run_id)
    assert (third.state, third.resume_report().taken_over) == ("success", ["fit[0]", "fit[1]"]), third.resume_report()


@needs("mlflow", "tensorboard", "torch")
def test_mlflow_and_tensorboard_code_runs_unchanged_and_loses_nothing(submit, tmp_path):
    body = f"""
        @task
        def train(number, uri=None, log_dir=None):
            import mlflow
            from torch.utils.tensorboard import SummaryWriter

            if uri:
                mlflow.set_tracking_uri(uri)
            assert mlflow.active_run() is None
            mlflow.set_experiment("digits")
            mlflow.log_param("number", number)  # This starts a run, which is never ended.
            writer = SummaryWriter(log_dir)
            for step in range(25):
                mlflow.log_metric("loss", number, step=step, synchronous=step < 20)
                writer.add_scalar("loss", number, step)
            assert number != 2

        @task(trigger_rule="all_done")
        def read(stores, folders):
            import mlflow
            from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

            found = []
            for store in stores:
                client = mlflow.MlflowClient(f"sqlite:///{{store}}/mlflow.db")
                for run in client.search_runs([client.get_experiment_by_name("digits").experiment_id]):
                    points = client.get_metric_history(run.info.run_id, "loss")
                    found.append(("mlflow", run.data.params["number"], len(points)))
            for folder in folders:
                events = EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
                for name in events.Runs():
                    points = events.Scalars(name, "loss")
                    found.append(("tensorboard", f"{{points[0].value:g}}", len(points)))
            return sorted(found)

        place = {str(tmp_path)!r}
        own = [train(number, f"sqlite:///{{place}}/mlflow.db", f"{{place}}/events/{{number}}") for number in (3, 4)]
        usual = [train(number) for number in (1, 2)]
        stores, folders = ([one[key] for one in usual] for key in ("mlflow", "tensorboard"))
        chain(*own, *usual, read([*stores, place], [*folders, f"{{place}}/events"]))
    """
    run = submit(body)
    assert run.result("read") == [(tool, number, 25) for tool in ("mlflow", "tensorboard") for number in "1234"]
