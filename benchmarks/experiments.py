"""Logging points, comparing trials and plotting a long curve, beside MLflow on the same Postgres.

MLflow's client talks to the database itself, which spares it the server that Rayflow's requests go through.
"""

import os
import statistics
import time
from importlib.util import find_spec

from sqlalchemy import text

from benchmarks import report
from rayflow import Client
from rayflow.store.db.database import Database
from tests.deployment import Deployment

QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1", "MLFLOW_LOGGING_LEVEL": "ERROR"}
PARAMS, METRICS, POINTS = 20, 10, 2000
# Of each curve of the second sweep, and of the one that is plotted.
LONGER, LONGEST = 40, 1_000_000
SPIKE = 777
DAGS = f"""
import time
from rayflow import *

with DAG("points"):
    @task
    def ours():
        began = time.perf_counter()
        for step in range({POINTS}):
            log_metric("loss", step / 2, step)
        return (time.perf_counter() - began) / {POINTS}

    @task
    def theirs(params):
        import mlflow

        mlflow.set_tracking_uri(params["url"])
        with mlflow.start_run() as run:
            began = time.perf_counter()
            for step in range({POINTS}):
                mlflow.log_metric("loss", step / 2, step)
            took = time.perf_counter() - began
        assert len(mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")) == {POINTS}
        return took / {POINTS}

    ours() >> theirs()

with DAG("sweep"):
    @task
    def settings(params):
        return [{{f"p{{n}}": trial + n for n in range({PARAMS})}} for trial in range(params["trials"])]

    @task
    def fit(params, **given):
        for step in range(params["steps"]):
            log_metrics({{f"m{{n}}": given["p0"] * n / 2 for n in range({METRICS})}})

    fit.expand_kwargs(settings())

with DAG("long"):
    @task
    def curve():
        for step in range({LONGEST}):
            log_metric("loss", {SPIKE} if step == {LONGEST} // 3 else step % 7)
    curve()
"""


def run(folder, postgres, repeats, trials):
    if not find_spec("mlflow"):
        print("MLflow is not installed, so there is nothing to compare with: pip install mlflow-skinny")
        return
    os.environ.update(QUIET)
    from mlflow import MlflowClient

    our_url, their_url = postgres.new_database(), postgres.new_database().replace("postgresql:", "postgresql+psycopg2:")
    site = Deployment(
        folder, database__sql_alchemy_conn=our_url, core__executor="LocalExecutor", core__max_map_length=trials
    )
    site.write("experiments.py", DAGS)
    mlflow = MlflowClient(their_url)
    experiment = mlflow.create_experiment("sweep", str(folder / "mlflow"))
    with site, Client(site.url, token=site.http.headers["Authorization"].split()[1]) as client:
        for dag_id in ("points", "sweep", "long"):
            site.unpause(dag_id)
        report.heading("", "Rayflow", "MLflow", "Ratio", "Target")
        _log_points(client, their_url, repeats)
        runs = [client.trigger("sweep", {"trials": trials, "steps": steps}).wait() for steps in (1, LONGER)]
        _fill(mlflow, experiment, trials)
        for url in (our_url, their_url):
            _analyze(url)
        theirs = report.seconds_for(lambda: _check(_rows_of_mlflow(mlflow, experiment), trials), repeats)
        for one, curves in zip(runs, ("one point", f"{LONGER} points"), strict=True):
            ours = report.seconds_for(lambda one=one: _check(client.compare("sweep", runs=one), trials), repeats)
            _row(f"Comparing {trials:,} trials whose curves have {curves}", ours, theirs, 0.5)
        _plot(site, client, runs[-1], repeats)


def _row(title, ours, theirs, target):
    ratio = f"{ours / theirs:.2g}" if ours / theirs <= target else f"**{ours / theirs:.2g}**"
    report.row(title, report.duration(ours), report.duration(theirs), ratio, str(target))


def _log_points(client, their_url, repeats):
    runs = [client.trigger("points", {"url": their_url}).wait() for _ in range(repeats)]
    assert all([point["value"] for point in one.curves("ours")] == [n / 2 for n in range(POINTS)] for one in runs)
    ours, theirs = (statistics.median(one.result(task_id) for one in runs) for task_id in ("ours", "theirs"))
    _row("Logging a point", ours, theirs, 0.1)
    # This takes in the wait for the last points to be stored, and all else that an attempt does.
    whole = statistics.median(one.task_instances("ours")[0].duration for one in runs)
    _row("The same, from the whole attempt's time", whole / POINTS, theirs, 0.1)


def _fill(mlflow, experiment, trials):
    from mlflow.entities import Metric, Param

    for trial in range(trials):
        metrics = [Metric(f"m{n}", trial * n / 2, int(time.time() * 1000), 0) for n in range(METRICS)]
        params = [Param(f"p{n}", str(trial + n)) for n in range(PARAMS)]
        mlflow.log_batch(mlflow.create_run(experiment).info.run_id, metrics, params)


def _analyze(url):
    database = Database(url)
    with database.read() as conn:
        conn.execute(text("ANALYZE"))
    database.close()


def _rows_of_mlflow(mlflow, experiment):
    return [
        {f"params.{name}": value for name, value in one.data.params.items()}
        | {f"metrics.{name}": value for name, value in one.data.metrics.items()}
        for one in mlflow.search_runs([experiment], max_results=50_000)
    ]


def _check(rows, trials):
    found = {int(row[f"params.p{PARAMS - 1}"]) - PARAMS + 1: row[f"metrics.m{METRICS - 1}"] for row in rows}
    assert found == {trial: trial * (METRICS - 1) / 2 for trial in range(trials)}


def _plot(site, client, sweep, repeats):
    long = client.trigger("long").wait()
    of_sweep = f"/dags/sweep/runs/{sweep.run_id}/tasks/fit"
    pages = {
        f"The plot of {LONGEST:,} points, with its one spike": (
            f"/dags/long/runs/{long.run_id}/tasks/curve?tab=metrics",
            f">{SPIKE}<",
        ),
        "The sweep's page, with its best index": (of_sweep, 'id="best"'),
        "Its Compare tab, sorted and filtered": (f"{of_sweep}?tab=compare&sort=-m3&q=p0>5", 'id="parallel"'),
        "Its Metrics tab, with every curve": (f"{of_sweep}?tab=metrics", "curve band"),
    }
    report.heading("Page", "Server's time", "Size")
    for title, (path, expected) in pages.items():
        page = site.http.get(site.url + path).text
        assert expected in page, title
        seconds = report.seconds_for(lambda path=path: site.http.get(site.url + path), repeats)
        report.row(title, report.duration(seconds), f"{len(page) >> 10:,} KiB")
