import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from rayflow.storage import logs
from rayflow.storage.files import Storage
from rayflow.store.coordination import outbox
from tests.server.history import add_try, end_attempt, end_run

SALES = """
    from datetime import datetime
    from rayflow import DAG, Param, task

    params = {"rows": Param(10, type="integer", minimum=1)}
    with DAG("sales", schedule="@daily", start_date=datetime(2024, 1, 1), tags=["etl", "money"], params=params):
        @task(retries=2, pool="database")
        def extract(): ...
        @task
        def load(part): ...
        load.expand(part=extract())
"""


@pytest.fixture(scope="module", autouse=True)
def dags(site):
    site.write("sales.py", SALES)
    site.add_dag("other", "tags=['etl']", "EmptyOperator(task_id='only', pool='sensors')")
    site.until(lambda: site.dag("sales"))


def fields(item, *names):
    return tuple(item[name] for name in names)


def outbox_subjects(site, action):
    with site.database.write() as conn:
        outbox.acknowledge(conn, outbox.pending(conn))
    action()
    with site.database.read() as conn:
        return set(outbox.pending(conn).keys)


@pytest.mark.parametrize(
    ("query", "found", "total"),
    [
        ({}, ["other", "sales"], 2),
        ({"order_by": "-dag_id", "limit": 1}, ["sales"], 2),
        ({"offset": 5}, [], 2),
        ({"dag_id_pattern": "ALE"}, ["sales"], 1),
        ({"dag_id_pattern": "'; --\\"}, [], 0),
        ({"tags": ["etl", "money"], "tags_match_mode": "all"}, ["sales"], 1),
        ({"tags": ["etl", "money"]}, ["other", "sales"], 2),
    ],
)
def test_dags_are_filtered_ordered_and_paged(site, query, found, total):
    page = site.get("/dags", **query)
    assert ([dag["dag_id"] for dag in page["dags"]], page["total_entries"]) == (found, total)


def test_dag_and_its_tasks_are_described(site):
    assert fields(site.dag("sales"), "timetable_summary", "catchup", "is_paused") == ("0 0 * * *", True, True)
    tasks = [
        fields(t, "task_id", "retries", "is_mapped", "downstream_task_ids")
        for t in site.get("/dags/sales/tasks")["tasks"]
    ]
    assert tasks == [("extract", 2, False, ["load"]), ("load", 0, True, [])]


def test_scheduler_is_told_of_each_change(site):
    assert outbox_subjects(site, lambda: site.call("PATCH", "/dags/other", {"is_paused": False})) == {"dag"}
    assert site.get("/dags/other")["is_paused"] is False
    assert outbox_subjects(site, lambda: site.trigger("other")) == {"run"}
    assert outbox_subjects(site, lambda: site.call("POST", "/pools", {"name": "spare", "slots": 1})) == {"pool"}


def test_triggered_run_has_its_interval_conf_and_task_instances(site):
    conf = {"rows": 5, "text": "销售 \0 🙂", "big": 2**70, "float": 1.0}
    run = site.trigger("sales", dag_run_id="dated", logical_date="2024-03-05T10:00:00+02:00", conf=conf)
    shown = run.get()
    assert fields(shown, "state", "run_type", "triggering_user_name") == ("queued", "manual", "admin")
    assert json.dumps(shown["conf"]) == json.dumps(conf)
    assert fields(shown, "logical_date", "data_interval_start", "data_interval_end") == (
        "2024-03-05T08:00:00Z",
        "2024-03-04T00:00:00Z",
        "2024-03-05T00:00:00Z",
    )
    assert run.states() == {"extract": None, "load": None}
    again = site.http.post("/dags/sales/dagRuns", json={"logical_date": "2024-03-05T08:00:00Z"})
    assert (again.status_code, "'dated'" in again.text) == (409, True)
    in_march = site.get("/dags/~/dagRuns", logical_date_lt="2024-04-01T00:00:00Z", state="queued")["dag_runs"]
    assert [one["dag_run_id"] for one in in_march] == ["dated"]


def test_of_simultaneous_triggers_with_one_id_one_wins(site):
    def trigger(_):
        return site.http.post("/dags/other/dagRuns", json={"dag_run_id": "race", "logical_date": None}).status_code

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(trigger, range(8))) == [200] + [409] * 7


def test_tries_values_and_mapped_instances_are_served(site):
    run = site.trigger("sales")
    add_try(site, run, "extract", "failed", log="first\n")
    add_try(site, run, "extract", "success", number=2, log="second\n", values={"return_value": "[1,2]", "a/b": '"x"'})
    for index in (0, 1):
        add_try(site, run, "load", "success", map_index=index, values={"return_value": f"{index}.5"})
    assert [fields(one, "try_number", "state") for one in run.tries("extract")] == [(1, "failed"), (2, "success")]
    assert (run.log("extract", 1), run.log("extract", 2)) == ("first", "second")
    assert (run.value("extract"), run.value("extract", "a/b"), run.value("load", map_index=1)) == ([1, 2], "x", 1.5)
    assert run.get("/taskInstances/~/xcomEntries")["total_entries"] == 4
    assert [one["map_index"] for one in run.get("/taskInstances/load/listMapped")["task_instances"]] == [0, 1]
    assert run.get("/taskInstances", state="success")["total_entries"] == 3
    assert run.instance("load/1")["rendered_map_index"] == "1"


def test_growing_log_is_read_in_whole_lines_and_its_task_fills_a_pool(site):
    run, storage = site.trigger("sales"), Storage(str(site.home / "storage"))
    site.call("POST", "/pools", {"name": "database", "slots": 3})
    attempt = add_try(site, run, "extract", "running")
    assert fields(site.get("/pools/database"), "running_slots", "open_slots") == (1, 2)

    logs.GrowingLog(storage, attempt).append(b"one\ntw")
    first = run.get("/taskInstances/extract/logs/1")
    logs.write_whole(storage, attempt, lambda: [b"one\ntwo\n\xffend"])
    end_attempt(site, attempt)
    rest = run.get("/taskInstances/extract/logs/1", token=first["continuation_token"])
    assert first["content"] == [{"event": "one"}]
    assert (rest["content"], rest["continuation_token"]) == ([{"event": "two"}, {"event": "\ufffdend"}], None)


def test_deferred_task_fills_a_pool_only_if_the_pool_says_so(site):
    site.call("POST", "/pools", {"name": "sensors", "slots": 2})
    add_try(site, site.trigger("other"), "only", "deferred")
    assert site.get("/pools/sensors")["open_slots"] == 2
    assert site.call("PATCH", "/pools/sensors", {"include_deferred": True})["open_slots"] == 1


def test_waiting_ends_when_the_run_does(site):
    run = site.trigger("other")
    with site.http.stream("GET", f"{run.path}/wait", params={"interval": 3600, "result": "only"}) as reply:
        lines = map(json.loads, reply.iter_lines())
        assert next(lines) == {"state": "queued"}
        add_try(site, run, "only", "success", values={"return_value": "42"})
        end_run(site, run)
        assert list(lines) == [{"state": "success", "results": {"only": 42}}]
