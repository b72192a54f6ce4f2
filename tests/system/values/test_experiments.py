"""Params, metrics and artifacts, from a task to the client."""

import pytest

from rayflow import Client, dag, log_artifact, log_metrics, log_params, task
from rayflow.model.errors import InvalidError, NotFoundError
from tests.deployment import eventually


@pytest.fixture
def client(rayflow):
    with Client(rayflow.url, token=rayflow.http.headers["Authorization"].split()[1]) as client:
        yield client


def test_a_submitted_sweep_is_compared_by_its_inputs_and_last_metrics(client):
    @task
    def fit(data, lr, seed=3):
        log_params({"rows": len(data)})
        for epoch in range(3):
            log_metrics({"loss": lr * (3 - epoch)}, step=epoch)
        log_artifact("errors/worst", [{"lr": lr}])

    @task
    def load():
        return list(range(100))

    @dag
    def compared_sweep(depth=1, width=2):
        fit.partial(data=load()).expand(lr=[0.5, 0.25])

    run = client.submit(compared_sweep(depth=7), {"width": 4}, tags=["baseline"], project=False).wait()
    assert client.compare(run.dag_id, runs=run) == [
        {"run_id": run.run_id, "task_id": "fit", "map_index": index, "user": "admin", "tags": ["baseline"]}
        | {"params.depth": 7, "params.width": 4, "params.lr": lr, "params.seed": 3, "params.rows": 100}
        | {"metrics.loss": lr}
        for index, lr in enumerate([0.5, 0.25])
    ]
    assert (run.params, run.tags) == ({"depth": 7, "width": 4}, ["baseline"])
    assert (run.metrics("fit"), run.metrics("load")) == ([{"loss": 0.5}, {"loss": 0.25}], {})
    assert [point["value"] for point in run.curves("fit", "loss", 1)] == [0.75, 0.5, 0.25]
    assert run.artifact("fit", "errors/worst", map_index=1) == [{"lr": 0.25}]
    with pytest.raises(NotFoundError, match="It has 'errors/worst'"):
        run.artifact("fit", "best", 0)
    with pytest.raises(NotFoundError, match="is mapped"):
        run.artifact("fit", "errors/worst")
    with pytest.raises(InvalidError, match="A tag must be printable"):
        client.trigger(run.dag_id, tags=["a\nb"])


@pytest.mark.slow
def test_records_show_while_a_task_runs_and_outlast_its_death_only_with_a_checkpoint(client, deploy, tmp_path):
    dag_id = deploy("""
        @task(retries=1, retry_delay=0)
        def fit(resumes, ti, checkpoint):
            if ti.try_number == 1:
                log_params({"first": True})
                log_artifact("early", "before")
                log_metrics({"warmup": 1, "loss": 9})
                checkpoint.save(1)
                while not (SCRATCH / "go").exists():
                    time.sleep(0.02)
                os.kill(os.getpid(), signal.SIGKILL)
            if resumes:
                checkpoint.load()
            log_metrics({"loss": 2})
        fit.expand(resumes=[True, False])
    """)
    run = client.trigger(dag_id)
    eventually(lambda: [row.get("params.first") for row in client.compare(dag_id)] == [True, True])
    (tmp_path / "go").touch()
    run.wait()
    assert [{name: row[name] for name in row if "." in name} for row in client.compare(dag_id)] == [
        {"params.resumes": True, "params.first": True, "metrics.loss": 2, "metrics.warmup": 1},
        {"params.resumes": False, "metrics.loss": 2},
    ]
    assert [run.artifacts("fit", index) for index in (0, 1)] == [["early"], []]
    assert run.artifact("fit", "early", 1, try_number=1) == "before"


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "num_workers=2"])
def test_a_cache_hit_shows_what_its_origin_recorded_even_once_that_run_is_deleted(client, deploy, options):
    dag_id = deploy(f"""
        @task(cache=True, {options})
        def fit(lr, name):
            rank = int(os.environ.get("RANK", 0))
            log_params({{"lr": lr * 2}})
            log_metrics({{"loss": 1 + rank, f"of_{{rank}}": 5}})
            log_artifact("report", f"<p>rank {{rank}}")
        fit(0.1, dag.dag_id + str(SCRATCH))
    """)
    first = client.trigger(dag_id).wait()
    hit = client.trigger(dag_id).wait()
    assert [row["was_cached"] for row in client.compare(dag_id, details=True)] == [True, False]
    curves = first.curves("fit")
    client.delete("dags", dag_id, "dagRuns", first.run_id)
    (row,) = client.compare(dag_id)
    assert (row["params.lr"], row["metrics.loss"], "metrics.of_1" in row) == (0.2, 1, bool(options))
    assert (hit.curves("fit"), hit.artifact("fit", "report")) == (curves, "<p>rank 0")
