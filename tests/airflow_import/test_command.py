"""What the command refuses, what it does with keys and entries, and what a dry run finds."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from cryptography.fernet import Fernet
from sqlalchemy import func, literal, select

from rayflow.airflow_import import handover
from rayflow.store.airflow.connecting import AirflowDatabase
from rayflow.store.airflow.source import Source
from tests.airflow_import.stand_in import KEY
from tests.scheduler.harness import day

OTHER_KEY = Fernet.generate_key().decode()
only_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("airflow.db", "not a database's URL"),
        ("mysql://me:hunter2@db/airflow", "not from mysql"),
        ("postgresql://me:hunter2@x@db/airflow", "second @"),
        ("postgresql+asyncpg://me:hunter2@/airflow?host=/nowhere&sslpassword=hunter2", "Cannot read Airflow's"),
        ("sqlite:////nowhere/airflow.db", "No such file"),
        (f"sqlite:///{__file__}", "not a database"),
    ],
)
def test_bad_url_is_explained_without_its_password(rayflow, url, cause):
    result = rayflow("db", "import-airflow", url, "--yes")
    assert result.exit_code == 1 and cause in result.stderr and "hunter2" not in result.output


@pytest.mark.parametrize(
    ("change", "key", "cause"),
    [
        ("UPDATE alembic_version SET version_num = 'c804e5c76e3e'", KEY, "unknown schema c804e5c76e3e"),
        ("DROP TABLE alembic_version", KEY, "not an Airflow's database"),
        ("ALTER TABLE xcom DROP COLUMN map_index", KEY, "lacks the column xcom.map_index"),
        ("SELECT 1", OTHER_KEY, "is the wrong key for the Variable v"),
        ("SELECT 1", None, "is not set"),
        ("SELECT 1", "hunter2", "is not a Fernet key"),
    ],
    ids=range(6),
)
def test_unknown_schema_and_wrong_key_are_named_before_anything_is_made(
    airflow, run_import, tmp_path, change, key, cause
):
    airflow.set_variable("v", "1"), airflow.execute(change)
    assert cause in run_import(status=1, AIRFLOW__CORE__FERNET_KEY=key)
    assert list(tmp_path.iterdir()) == [airflow.file]


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
def test_postgres_without_airflows_tables_may_have_them_in_another_schema(rayflow, database_url):
    assert "search_path" in rayflow("db", "import-airflow", database_url, "--yes").stderr


def test_nothing_is_imported_without_a_yes_and_the_source_is_only_read(airflow, rayflow, run_import, tmp_path):
    airflow.add_dag("d"), airflow.add_run("d", 1)
    airflow.execute("PRAGMA journal_mode=WAL"), airflow.close()
    before = airflow.file.read_bytes()
    asked = rayflow("db", "import-airflow", airflow.url, typed="n")
    assert (asked.exit_code, "would import 1 run" in asked.stdout, list(tmp_path.iterdir())) == (
        1,
        True,
        [airflow.file],
    )
    assert "imported 1 run" in run_import()
    assert (airflow.file.read_bytes(), list(tmp_path.glob("airflow.db-*"))) == (before, [])


@only_sqlite
@pytest.mark.parametrize("key_before", ["none", "its own", "Airflow's"])
def test_every_secret_opens_whether_airflows_key_stays_set_or_not(database, airflow, rayflow, run_import, key_before):
    with_key = {"AIRFLOW__CORE__FERNET_KEY": f"{OTHER_KEY},{KEY}"}
    expected = {"old": "1", "new": "***", "while set": "3"}
    if key_before != "none":
        rayflow(
            "variables", "set", "own", expected.setdefault("own", "4"), **with_key if key_before == "Airflow's" else {}
        )
    airflow.set_variable("old", "1"), airflow.set_variable("new", "***", OTHER_KEY)
    run_import(**with_key)
    rayflow("variables", "set", "while set", "3", **with_key)
    for environ in ({}, with_key):
        assert json.loads(rayflow("variables", "export", "-", **environ).stdout) == expected


@only_sqlite
def test_import_that_lacks_rayflows_own_key_is_refused(database, airflow, rayflow, run_import):
    rayflow("variables", "set", "own", "1", AIRFLOW__CORE__FERNET_KEY=OTHER_KEY)
    assert "Give that as RAYFLOW__CORE__FERNET_KEY" in run_import(status=1)


@only_sqlite
def test_entries_follow_airflow_unless_they_have_been_changed_here(database, airflow, rayflow, run_import):
    names = ("there", "here", "both", "deleted")
    for name in names:
        airflow.set_variable(name, "first")
    airflow.add("slot_pool", pool="default_pool", slots=128, description="Theirs", include_deferred=False)
    assert "4 Variables, 1 pool" in run_import()
    for name in ("here", "both"):
        rayflow("variables", "set", name, "ours")
    rayflow("variables", "delete", "deleted"), rayflow("rotate-fernet-key")
    airflow.set_variable("there", "theirs"), airflow.set_variable("both", "theirs")
    said = run_import()
    assert "get its values here:\n  the Variable there\n" in said and said.endswith("  the Variable both\n")
    assert json.loads(rayflow("variables", "export", "-").stdout) == {"there": "theirs", "here": "ours", "both": "ours"}


@pytest.mark.parametrize(("age", "beats", "is_running"), [(0, True, True), (29.9, False, False), (60, True, False)])
def test_scheduler_is_running_only_if_its_heartbeat_goes_on(airflow, monkeypatch, age, beats, is_running):
    monkeypatch.setattr(handover, "LOOK_SECONDS", 0.02)
    airflow.add(
        "job", job_type="SchedulerJob", state="running", latest_heartbeat=datetime.now(UTC) - timedelta(seconds=age)
    )

    def while_waiting(*_):
        airflow.execute("UPDATE job SET latest_heartbeat = ? WHERE ?", datetime.now(UTC), beats)

    assert handover.is_scheduler_running(AirflowDatabase(airflow.url), while_waiting) is is_running


def test_scheduler_that_waits_for_its_task_is_running(airflow):
    airflow.add("job", job_type="SchedulerJob", state="running", latest_heartbeat=day(1))
    airflow.add("job", job_type="LocalTaskJob", state="running", latest_heartbeat=datetime.now(UTC))

    def while_waiting(*_):
        airflow.execute("UPDATE job SET latest_heartbeat = ? WHERE job_type = 'LocalTaskJob'", datetime.now(UTC))

    assert handover.is_scheduler_running(AirflowDatabase(airflow.url), while_waiting)
    airflow.execute("UPDATE job SET state = 'success' WHERE job_type = 'SchedulerJob'")
    assert not handover.is_scheduler_running(AirflowDatabase(airflow.url), while_waiting)


def test_copy_of_a_running_airflows_database_is_warned_of_and_can_leave_the_dags_paused(airflow, rayflow):
    def preview(*options):
        return rayflow("db", "import-airflow", airflow.url, *options, typed="n").stdout

    airflow.add_dag("d", paused=False)
    airflow.add("job", job_type="SchedulerJob", state="running", latest_heartbeat=day(1))
    assert "needs --airflow-is-running:\n  its last heartbeat was at 2024-01-01" in preview()
    assert "Airflow is scheduling these DAGs, so they are paused here" in preview("--airflow-is-running")
    airflow.execute("UPDATE job SET state = 'success'")
    assert "WARNING" not in preview()


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
def test_reading_ahead_gives_each_row_once_though_other_queries_come_between(database_url):
    source = Source.__new__(Source)
    with AirflowDatabase(database_url).snapshot() as source.conn:
        for size in (1, 2, 3, 4):
            batches = source.batches(select(func.generate_series(1, 3)), size)
            assert [source.conn.scalar(select(literal(one))) for batch in batches for (one,) in batch] == [1, 2, 3]


FILE = """
from datetime import datetime
from airflow.sdk import DAG, Variable
from airflow.providers.standard.operators.bash import BashOperator

for dag_id in ("same", "other"):
    with DAG(dag_id, schedule=Variable.get("schedule"), start_date=datetime(2024, 1, 1)):
        BashOperator(task_id="a", bash_command="") >> BashOperator(task_id="b", bash_command="")
"""


def test_dry_run_reads_files_as_that_airflow_with_its_variables_and_lists_the_differences(
    airflow, run_import, tmp_path
):
    (dags := tmp_path / "dags").mkdir()
    (dags / "both.py").write_text(FILE), (dags / "broken.py").write_text("from airflow import DAG\nimport lacking")
    airflow.set_variable("schedule", "@daily"), airflow.add_dag("broken")
    airflow.add_dag("same", tasks={"a": "b", "b": ""}), airflow.add_run("same", 3)
    airflow.add_dag("other", tasks={"a": "c", "c": ""}, schedule_interval="0 6 * * *", catchup=False)
    dates = "next_dagrun_data_interval_start = ?, next_dagrun_data_interval_end = ?, next_dagrun_create_after = ?"
    airflow.execute(f"UPDATE dag SET {dates}", day(4), day(5), day(5))
    # Airflow 2 stores no retries that come from its settings.
    said = run_import("--dry-run", AIRFLOW__CORE__DEFAULT_TASK_RETRIES="2")
    assert said.partition("with differences:\n")[2].splitlines()[:-2] == [
        "  broken",
        "    missing here, since dags/broken.py does not load: ModuleNotFoundError: No module named 'lacking'",
        "  other",
        "    schedule: CronDataIntervalTimetable(expression='0 6 * * *', timezone='UTC') in Airflow, "
        "and CronDataIntervalTimetable(expression='0 0 * * *', timezone='UTC') here",
        "    catchup: False in Airflow, and True here",
        "    next run: 2024-01-04T00:00:00+00:00 to 2024-01-05T00:00:00+00:00 in Airflow, "
        "and 2024-01-01T00:00:00+00:00 to 2024-01-02T00:00:00+00:00 here",
        "    tasks only in Airflow: c",
        "    tasks only here: b",
        "    edges only in Airflow: a >> c",
        "    edges only here: a >> b",
    ]
    assert set(tmp_path.iterdir()) == {airflow.file, dags}
