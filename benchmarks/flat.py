"""Whether a task costs more in a larger run, or beside much history, many blocked tasks or many DAGs."""

import statistics
import time

import psutil
from sqlalchemy import create_engine, text

from benchmarks import dags, report, ways_in
from benchmarks.dags import Timed
from rayflow.store.db import schema
from tests.deployment import Deployment, eventually

HISTORY_RUNS, TASKS_A_RUN, BLOCKED, DAGS = 30_000, 100, 50_000, 5000
IDLE_SECONDS = 10
# How each copy of one finished run differs from it. Running three million tasks would take ten minutes.
COPIES = {
    schema.dag_run: {"id": "1000000 + n", "run_id": "'old_' || n", "run_after": "run_after - n * interval '1 hour'"},
    schema.task_instance: {"run": "1000000 + n", "attempt_id": "attempt_id - (100000 - n) * 100000000::bigint"},
    schema.attempt: {"run": "1000000 + n", "id": "id - (100000 - n) * 100000000::bigint"},
}
MANY_DAGS = f"""
from datetime import datetime
from rayflow import DAG, EmptyOperator

for number in range({DAGS}):
    with DAG(f"many_{{number}}", schedule="@yearly", start_date=datetime(2100, 1, 1), is_paused_upon_creation=False):
        EmptyOperator(task_id="task")
"""


def add_history(site, url):
    Timed(site, "history", dags.wide_map(TASKS_A_RUN - 2)).once()
    with create_engine(url).begin() as conn:
        run = conn.scalar(text("SELECT id FROM dag_run WHERE dag_id = 'history'"))
        for table, changes in COPIES.items():
            columns = ", ".join(changes.get(name, f'"{name}"') for name in table.c.keys())  # noqa: SIM118
            source = f"generate_series(1, {HISTORY_RUNS}) AS n, {table.name} WHERE {next(iter(changes))} = {run}"
            conn.execute(text(f"INSERT INTO {table.name} SELECT {columns} FROM {source} ORDER BY n"))
        conn.execute(text("ANALYZE"))
    with create_engine(url, isolation_level="AUTOCOMMIT").connect() as conn:
        conn.execute(text("CHECKPOINT"))


def add_blocked(site):
    site.call("POST", "/pools", {"name": "closed", "slots": 0})
    site.write("blocked.py", dags.source("blocked", dags.wide_map(BLOCKED, "pool='closed'")[0]))
    site.unpause("blocked")
    run = site.trigger("blocked")
    eventually(lambda: run.get("/taskInstances", state="scheduled", limit=1)["total_entries"] == BLOCKED)


def add_dags(site):
    site.write("many.py", MANY_DAGS)
    eventually(lambda: site.get("/dags", limit=1)["total_entries"] > DAGS, 300)


def run(folder, postgres, repeats):
    url = postgres.new_database().replace("postgresql:", "postgresql+psycopg2:")
    with Deployment(folder, database__sql_alchemy_conn=url) as site:
        scheduler = psutil.Process(site.pid("scheduler"))
        chain, wide = Timed(site, "chain", dags.chain(500)), Timed(site, "map", dags.wide_map(10_000))

        def costs():
            return [statistics.median(shape.once() for _ in range(repeats)) for shape in (chain, wide)]

        def show(name):
            report.row(name, *(f"{now / before - 1:+.0%}" for now, before in zip(costs(), usual, strict=True)))

        costs()
        usual, before = costs(), scheduler.memory_info().rss
        add_blocked(site)
        each = (scheduler.memory_info().rss - before) / BLOCKED
        report.heading("Change in the time for each task", "Chain", "Map")
        show(f"With {BLOCKED:,} blocked task instances")
        add_dags(site)
        show(f"And {DAGS:,} DAGs")
        add_history(site, url)
        show(f"And {HISTORY_RUNS * TASKS_A_RUN:,} finished task instances")
        report.row(
            "And a map of 100,000", "", f"{Timed(site, 'huge', dags.wide_map(100_000)).once() / 10 / usual[1] - 1:+.0%}"
        )

        report.heading("With all of that", "")
        report.row("Scheduler's memory for each live task instance", f"{each / 1000:.2f} kB")
        scheduler.cpu_percent()
        time.sleep(IDLE_SECONDS)
        report.row("Scheduler's idle load", f"{scheduler.cpu_percent():.1f}% of a core")
        ways_in.run(site)
