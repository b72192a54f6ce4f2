"""Importing a large Airflow, beside `pg_dump | psql` of the same database. `make test-airflow` installs the Airflow.

Real Airflow makes the tables and serializes the DAGs. SQL then fills in a history like the one that it would write.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from sqlalchemy import text

from benchmarks import report
from rayflow.store.db.database import Database
from tests.deployment import environment
from tests.postgres import find_programs, throwaway_postgres
from tests.real_airflow.installation import OLD_KEY, Airflow

DAGS = """
from datetime import datetime
from releases import DAG, task

for number in range({dags}):
    with DAG(f"pipeline_{{number}}", schedule="@hourly", start_date=datetime(2020, 1, 1), catchup=True) as dag:
        steps = [task(lambda: None, task_id=f"step_{{step}}", retries=1)() for step in range({tasks})]
        for earlier, later in zip(steps, steps[1:]):
            earlier >> later
    globals()[dag.dag_id] = dag
"""
# Every table is filled in the order of time, so that the DAGs' rows are mixed as they are in a real one.
RUNS = """
INSERT INTO dag_run (dag_id, run_id, run_type, state, conf, {date}, data_interval_start, data_interval_end, queued_at,
    start_date, end_date, updated_at, clear_number, log_template_id {columns})
SELECT dag_id, 'scheduled__' || to_char(at, 'YYYY-MM-DD"T"HH24:MI:SS+00:00'), 'scheduled', 'success', {conf},
    at, at, at, at, at + '1 s', at + '10 min', at + '10 min', 0, (SELECT max(id) FROM log_template) {values}
FROM dag, generate_series(0, :runs - 1) AS hour,
    LATERAL (SELECT timestamptz '2020-01-01Z' + hour * interval '1 h') AS made(at)
ORDER BY at
"""
INSTANCES = """
INSERT INTO task_instance (dag_id, run_id, task_id, map_index, state, try_number, max_tries, queued_dttm, start_date,
    end_date, updated_at, duration, hostname, unixname, pool, pool_slots, queue, priority_weight, operator, pid,
    executor_config, task_display_name {columns})
SELECT dag_id, run_id, 'step_' || step, -1, 'success', 1 + ((id + step) % 20 = 0)::int, 1, at, at + '1.25 s',
    at + '7 s', at + '7 s', 5.75, 'worker-' || id % 16 || '.airflow.svc.cluster.local', 'airflow', 'default_pool', 1,
    'default', step, '_PythonDecoratedOperator', id % 30000, '\\x80057d942e', 'step_' || step {values}
FROM dag_run, generate_series(0, :tasks - 1) AS step, LATERAL (SELECT start_date + step * interval '7 s') AS made(at)
ORDER BY id
"""
EARLIER_TRIES = """
INSERT INTO task_instance_history (dag_id, run_id, task_id, map_index, state, try_number, max_tries, queued_dttm,
    start_date, end_date, hostname, pool, pool_slots, operator {columns})
SELECT dag_id, run_id, task_id, -1, 'failed', 1, 1, queued_dttm - interval '5 s', start_date - interval '5 s',
    start_date, hostname, pool, 1, operator {values}
FROM task_instance WHERE try_number = 2
"""
XCOMS = """
INSERT INTO xcom (dag_run_id, dag_id, run_id, task_id, map_index, key, timestamp, value)
SELECT id, dag_id, run_id, 'step_' || step, -1, 'return_value', end_date, {value}
FROM dag_run, generate_series(0, :tasks - 1, 2) AS step,
    LATERAL (SELECT json_build_object('rows', id * step, 'path', 's3://lake/' || id)::text) AS made(value)
ORDER BY id
"""
VERSION = "(SELECT id FROM dag_version WHERE dag_version.dag_id = {}.dag_id)"


def statements(is_third):
    if not is_third:
        return [
            RUNS.format(date="execution_date", conf="'\\x80057d942e'", columns="", values=""),
            INSTANCES.format(columns="", values=""),
            EARLIER_TRIES.format(columns="", values=""),
            XCOMS.format(value="convert_to(value, 'UTF8')"),
        ]
    of_run = {"columns": ", run_after, created_dag_version_id", "values": f", at, {VERSION.format('dag')}"}
    # Airflow's own ids rise with time too.
    rising_id = "(lpad(to_hex(id), 12, '0') || lpad(to_hex(step), 20, '0'))::uuid"
    return [
        RUNS.format(date="logical_date", conf="'{}'", **of_run),
        INSTANCES.format(columns=", id, dag_version_id", values=f", {rising_id}, created_dag_version_id"),
        EARLIER_TRIES.format(columns=", task_instance_id", values=", gen_random_uuid()"),
        XCOMS.format(value="value::jsonb"),
    ]


def fill(airflow, instances, dags, tasks):
    for file in (airflow.home / "dags").glob("*.py"):
        if file.name != "releases.py":
            file.unlink()
    (airflow.home / "dags/pipelines.py").write_text('"""Airflow DAGs."""' + DAGS.format(dags=dags, tasks=tasks))
    with airflow.user() as do:
        do("command", "db", "migrate")
        do("command", "dags", "reserialize")
    with airflow.engine.execution_options(isolation_level="AUTOCOMMIT").connect() as conn:
        for statement in statements(airflow.is_third):
            conn.execute(text(statement), {"runs": instances // (dags * tasks), "tasks": tasks})
            conn.exec_driver_sql("ANALYZE")
        conn.exec_driver_sql("VACUUM")


def timed(postgres, command, **options):
    """Return a command's seconds and its peak memory in MiB."""
    postgres.execute("CHECKPOINT")
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, **options)
    errors = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, errors.decode()
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def measure(options, instances, folder, postgres):
    source = postgres.new_database()
    airflow = Airflow(options.airflow, folder / "airflow", source)
    fill(airflow, instances, options.dags, options.tasks)
    ((count,),) = airflow.rows("SELECT count(*) FROM task_instance")
    programs = find_programs()
    pipe = f"{programs}/pg_dump '{source}' | {programs}/psql -q -v ON_ERROR_STOP=1 '{postgres.new_database()}'"
    copied, _ = timed(postgres, ["bash", "-o", "pipefail", "-c", pipe])
    for name, url in (("Postgres", postgres.new_database()), ("SQLite", f"sqlite:///{folder}/rayflow.db")):
        environ = environment(folder / name, database__sql_alchemy_conn=url) | {"AIRFLOW__CORE__FERNET_KEY": OLD_KEY}
        command = [sys.executable, "-m", "rayflow", "db", "import-airflow", source, "--yes"]
        (first, memory), (again, _) = (timed(postgres, command, env=environ) for _ in range(2))
        with closing(Database(url)) as database, database.read() as conn:
            assert conn.scalar(text("SELECT count(*) FROM task_instance")) == count
        times = map(report.duration, (copied, first))
        report.row(f"{count:,}", name, *times, f"{first / copied:.2f}x", f"{memory:.0f} MiB", report.duration(again))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instances", nargs="*", type=int, default=[100_000, 1_000_000], help="the sizes to import")
    parser.add_argument("--airflow", type=Path, default=Path(".venv-airflow/3.3.2"), help="the environment that has it")
    parser.add_argument("--dags", type=int, default=100)
    parser.add_argument("--tasks", type=int, default=20, help="of each DAG")
    options = parser.parse_args()
    report.heading("Task instances", "Into", "`pg_dump \\| psql`", "Import", "Ratio", "Peak memory", "Repeated")
    for instances in options.instances:
        with tempfile.TemporaryDirectory() as folder, throwaway_postgres(durable=True) as postgres:
            measure(options, instances, Path(folder), postgres)


if __name__ == "__main__":
    main()
