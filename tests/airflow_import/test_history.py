"""Imported runs under a scheduler that is running."""

import json
import pickle
from datetime import UTC, datetime

import pytest

from rayflow.airflow_import import main, run_selection, xcoms
from rayflow.model.assets import AssetGroup, AssetSpec
from rayflow.model.errors import ConflictError
from rayflow.operations.dags import catalog, upcoming
from rayflow.operations.maintenance.history import HistoryCleaner
from rayflow.storage.files import Storage
from rayflow.storage.spills import unspilled
from rayflow.store.coordination import heartbeats
from rayflow.store.db import dialects
from rayflow.store.db.database import LockedError
from rayflow.store.definitions import schedules
from tests.core.harness import task
from tests.scheduler.harness import day, every

only_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def deploy(scheduler, *tasks, **header):
    """The scheduler's clock is on day 10."""
    scheduler.deploy("d", *tasks or [task("a")], schedule=every("@daily", end=day(6)), paused=True, **header)
    scheduler.settle()


def days_run_here(scheduler):
    scheduler.settle()
    return [attempt.run.logical_date.day for attempt in scheduler.executor.started]


def is_paused(scheduler, dag_id="d"):
    return scheduler.rows("dag", dag_id=dag_id)[0].is_paused


def test_schedule_goes_on_after_airflows_last_run_and_waits_for_it_to_be_mended_there(
    scheduler, airflow, run_import, monkeypatch
):
    monkeypatch.setattr(run_selection, "RUNS_IN_A_PAGE", 2)
    airflow.add_dag("d", paused=False)
    # Airflow has cleaned up day 1, and someone has run day 6 by hand.
    airflow.add_run("d", 2), airflow.add_run("d", 3, "failed"), airflow.add_run("d", 6, run_type="manual")
    airflow.add("dag_run_note", dag_run_id=1, content=(note := 'null,"\\n\\\t\r\n\\.\n]\n[é'))
    run_import()
    deploy(scheduler, task("a", depends_on_past=True))
    assert (days_run_here(scheduler), scheduler.runs("d")[0].note) == ([], note)
    airflow.execute("UPDATE dag SET is_paused = 1")
    airflow.set_state("day_3", "success")
    assert "imported 1 changed run, 1 task instance." in run_import()
    assert days_run_here(scheduler) == [4, 5]
    assert [row.try_number for row in scheduler.rows("attempt", run=scheduler.runs("d")[1].id)] == [1, 2]


@only_sqlite
def test_scheduler_that_has_not_heard_of_the_import_does_not_move_the_schedule_back(scheduler, airflow, run_import):
    deploy(scheduler)
    stale = scheduler.leader._runs.run_creator._entries["d"]
    airflow.add_dag("d", paused=False), airflow.add_run("d", 5)
    run_import()
    with scheduler.database.write() as conn:
        assert schedules.snapshot_for_new_runs(conn, stale) is None
        schedules.save(conn, stale)
    assert days_run_here(scheduler) == [6]


@only_sqlite
@pytest.mark.parametrize("earlier", [[2], []])
def test_unfinished_run_holds_its_dag_and_is_not_missed_if_airflow_never_ends_it(
    scheduler, airflow, run_import, earlier
):
    deploy(scheduler)
    airflow.add_dag("d", paused=False)
    for number in (*earlier, 3, 4):
        airflow.add_run("d", number, "running" if number == 3 else "success")
    assert "d day_3 (running)" in run_import()
    assert days_run_here(scheduler) == []
    assert "day_3" in upcoming.on_unpause(scheduler.database, scheduler.settings, "d").warning
    scheduler.do(catalog.set_paused, "d", False)
    assert days_run_here(scheduler) == [3, 5, 6]
    airflow.set_state("day_3", "success")
    assert "a run of its own with that id or logical date:\n  d day_3" in run_import()


@only_sqlite
def test_dag_is_left_to_a_running_airflow_until_it_is_moved_and_then_never_paused(scheduler, airflow, run_import):
    deploy(scheduler)
    airflow.add_dag("d", paused=False), airflow.add_run("d", 5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(main, "is_scheduler_running", lambda *_: True)
        assert "Airflow is scheduling these DAGs" in run_import() and is_paused(scheduler)
        assert "will run in both" in upcoming.on_unpause(scheduler.database, scheduler.settings, "d").warning
        scheduler.do(catalog.set_paused, "d", False)
        assert "WARNING: Airflow and Rayflow both schedule" in run_import()
        airflow.execute("UPDATE dag SET is_paused = 1")
        assert "WARNING" not in run_import() and not is_paused(scheduler)
    scheduler.do(catalog.set_paused, "d", True)
    airflow.execute("UPDATE dag SET is_paused = 0")
    run_import()
    assert is_paused(scheduler)


@only_sqlite
def test_backfills_of_airflow_2_move_the_schedule_on_but_not_over_a_gap(scheduler, airflow, run_import):
    airflow.add_dag("d", paused=False), airflow.add_run("d", 1)
    airflow.add_run("d", 2, run_type="backfill"), airflow.add_run("d", 5, run_type="backfill")
    run_import()
    assert scheduler.rows("dag")[0].last_interval_start == day(2)
    deploy(scheduler)
    assert days_run_here(scheduler) == [3, 4, 6]


@only_sqlite
def test_marking_or_clearing_gives_a_run_the_code_here_and_then_it_is_rayflows(scheduler, airflow, run_import):
    airflow.add_dag("d", tasks={"a": "b", "b": ""})
    airflow.add_run("d", 6, "failed", {"a": "failed", "b": "upstream_failed", "gone": "running"})
    run_import()
    (run,) = scheduler.runs("d")
    assert [(row.task_id, row.state) for row in scheduler.rows("task_instance")][2] == ("gone", None)
    assert '"OldOperator"' in scheduler.rows("dag_version", id=run.version_id)[0].spec
    with pytest.raises(ConflictError, match="imported from Airflow"):
        scheduler.mark(run, "a", "success")
    deploy(scheduler, task("a"), task("b", "a"), task("new", "b"))
    scheduler.do(catalog.set_paused, "d", False)
    scheduler.mark(run, "a", "success")
    assert (scheduler.started(), scheduler.state(run)) == (["b", "new"], "success")
    airflow.set_state("day_6", "failed")
    assert "changed both here and in Airflow" in run_import() and scheduler.state(run) == "success"


@only_sqlite
def test_what_either_side_has_cleaned_up_is_neither_lost_nor_brought_back(scheduler, airflow, run_import):
    airflow.add_dag("d"), airflow.add_run("d", 1)
    airflow.add(
        "xcom", dag_run_id=airflow.add_run("d", 2), task_id="a", map_index=-1, key="k", value=b"1", timestamp=day(2)
    )
    run_import()
    assert HistoryCleaner(scheduler.database, lambda _: None).delete_runs(datetime.now(UTC)) == 1
    airflow.execute("DELETE FROM xcom")
    assert "imported nothing new" in run_import()
    assert ([run.run_id for run in scheduler.runs("d")], len(scheduler.rows("xcom"))) == (["day_2"], 1)


def test_failure_in_the_middle_leaves_nothing(scheduler, airflow, run_import, monkeypatch):
    airflow.add_dag("d"), airflow.set_variable("v", "1")
    airflow.add(
        "xcom", dag_run_id=airflow.add_run("d", 1), task_id="a", map_index=-1, key="k", value=b"1", timestamp=day(2)
    )

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(xcoms, "read_xcom", interrupt)
    run_import(status=130)
    assert not any(map(scheduler.rows, ("dag", "dag_run", "task_instance", "attempt", "variable", "imported_run")))


@only_sqlite
def test_odd_ids_long_values_and_secrets_are_stored_as_rayflows_own_would_be(
    scheduler, airflow, run_import, rayflow, tmp_path
):
    airflow.add_dag("d")
    row = airflow.add_run("d", 1, run_id="by ann; $(x)", conf=pickle.dumps({"password": "hunter2-conf"}), end_date=None)
    for key, value in {"long": list(range(5000)), "api_key": "hunter2-value"}.items():
        airflow.add(
            "xcom",
            dag_run_id=row,
            task_id="a",
            map_index=-1,
            key=key,
            value=json.dumps(value).encode(),
            timestamp=day(2),
        )
    airflow.add("log_template", id=1, filename="{{ ti.run_id }}/{{ ti.task_id }}/{{ try_number }}.log")
    (log := tmp_path / "old/by ann; $(x)/a/1.log").parent.mkdir(parents=True)
    log.write_text("a line\n" * 5000), log.with_name("1.log.trigger.7.log").write_text("fired\n")
    assert "d by ann; $(x) is by_ann____x__" in run_import("--logs", tmp_path)
    assert "no log yet" in run_import("--logs", tmp_path)
    assert "no log yet" not in run_import("--logs", tmp_path / "old/../old")
    (run,), (secret, long) = scheduler.runs("d"), scheduler.rows("xcom")
    assert (
        run.end_date and "hunter2" not in run.conf + secret.data and (long.length, len(long.data) < 200) == (5000, True)
    )
    assert rayflow("tasks", "logs", "d", "a", run.run_id).stdout == "a line\n" * 5000 + "fired\n"


@only_sqlite
def test_events_wait_as_in_airflow_and_later_ones_reach_a_dag_that_has_moved(scheduler, airflow, run_import):
    def add_event(number, dataset_id):
        airflow.add("dataset_event", id=number, dataset_id=dataset_id, extra="{}", timestamp=day(number))

    airflow.add_dag("d", schedule_interval=None)
    for number, uri in enumerate("xy", 1):
        airflow.add("dataset", id=number, uri=uri, extra="{}", created_at=day(1))
    add_event(1, 1), add_event(2, 1)
    airflow.add("dataset_dag_run_queue", dataset_id=1, target_dag_id="d", created_at=day(2.5))
    run_import()
    both = AssetGroup("all", (AssetSpec("x", "x"), AssetSpec("y", "y")))
    scheduler.deploy("d", task("a"), schedule=every(None, assets=both))
    scheduler.do(catalog.set_paused, "d", False)
    assert scheduler.runs("d") == []
    add_event(3, 2)
    for _ in range(2):
        run_import()
        scheduler.settle()
    events = {row.id: row.at for row in scheduler.rows("asset_event")}
    assert (len(scheduler.runs("d")), [events[row.event_id] for row in scheduler.rows("run_event")]) == (
        1,
        [day(2), day(3)],
    )


@only_sqlite
def test_passwords_that_tasks_put_into_values_are_masked_unless_they_are_words(scheduler, airflow, run_import):
    airflow.add_dag("d"), airflow.set_variable("api_key", "hunter2-variable")
    for name, password in {"own": 'hunter2"é', "default": "postgres"}.items():
        airflow.add("connection", conn_id=name, password=password)
    airflow.add("slot_pool", pool="any name/é", slots=-1)
    row = airflow.add_run("d", 1)
    values = {"a": 'said hunter2"é', "b": ["hunter2-variable", "x" * 9000], "c": "postgres"}
    for key, value in values.items():
        stored = json.dumps(value).encode()
        airflow.add("xcom", dag_run_id=row, task_id="a", map_index=-1, key=key, value=stored, timestamp=day(2))
    run_import()
    storage = Storage(str(airflow.file.parent / "storage"))
    said, long, word = (unspilled(storage, row.data) for row in scheduler.rows("xcom"))
    assert "said ***" in said and "hunter2" not in said + long and word == '"postgres"'


@only_sqlite
def test_dates_that_someone_wrote_by_hand_into_sqlite_are_the_same_dates(scheduler, airflow, run_import):
    airflow.add_dag("d", paused=False)
    forms = {1: "2024-01-01 00:00:00", 2: "2024-01-02T00:00:00.000000", 3: "2024-01-03 02:00:00+02:00"}
    for number, text in forms.items():
        airflow.add_run("d", number, execution_date=text, data_interval_start=text)
    run_import()
    assert [run.logical_date for run in scheduler.runs("d")] == list(map(day, forms))
    deploy(scheduler)
    assert days_run_here(scheduler) == [4, 5, 6]


@only_sqlite
def test_dag_whose_file_airflow_no_longer_finds_keeps_its_runs_and_waits_while_airflow_is_running(
    scheduler, airflow, run_import
):
    airflow.add_dag("d", paused=False), airflow.add_run("d", 1), airflow.add_run("deleted", 1)
    airflow.execute("UPDATE dag SET is_active = 0"), airflow.execute("DELETE FROM serialized_dag")
    assert run_import("--airflow-is-running").endswith("imported 2 runs, 2 task instances.\n")
    deploy(scheduler)
    assert is_paused(scheduler) and is_paused(scheduler, "deleted")


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
def test_first_processor_waits_for_an_import_which_leaves_no_heartbeat(database):
    def beat():
        with database.write() as conn, dialects.brief_lock_waits(conn, 0.01):
            heartbeats.beat(conn, "dag_processor", datetime.now(UTC))

    with main._only_transaction(database), pytest.raises(LockedError):
        beat()
    with database.read() as conn:
        assert heartbeats.latest(conn) == {}
