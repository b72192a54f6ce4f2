"""A move from a real Airflow. `conftest.py` makes it, and these look at what came of it."""

import re
from datetime import datetime, timedelta
from itertools import pairwise

from tests.deployment import RunView, eventually
from tests.real_airflow import installation
from tests.real_airflow.conftest import MORE_DAYS
from tests.real_airflow.installation import LAST_DAY


def listed(output, heading):
    """The names under the heading that has these words."""
    section = next((part for part in output.split("\n\n") if heading in part.partition("\n")[0]), "")
    return [line.strip() for line in section.splitlines()[1:]]


def ended_runs(rayflow, dag_id, count):
    def found():
        runs = rayflow.get(f"/dags/{dag_id}/dagRuns", order_by="logical_date")["dag_runs"]
        return runs if len(runs) >= count and all(run["end_date"] for run in runs) else None

    return eventually(found)


def test_every_ended_run_and_its_task_instances_are_as_airflow_has_them(move):
    index = "region_index" if move.airflow.version >= "3.4" else "map_index"
    query = f"SELECT dag_id, run_id, task_id, {index}, state FROM task_instance WHERE dag_id NOT IN ('stuck', 'shapes')"
    ours = move.rayflow.get("/dags/~/dagRuns/~/taskInstances", limit=1000)["task_instances"]
    found = {(one["dag_id"], one["dag_run_id"], one["task_id"], one["map_index"], one["state"]) for one in ours}
    theirs = set(map(tuple, move.airflow.rows(query)))
    assert len(theirs) > 20 and theirs <= found
    assert {run.get()["run_type"] for run in move.rayflow.runs("backfilled")} >= {"backfill"}


def test_dags_that_airflow_was_scheduling_stayed_paused_until_it_had_stopped(move):
    assert {"daily", "every_ten_hours"} <= set(listed(move.said.first, "Airflow is scheduling"))
    unpaused = listed(move.said.second, "unpaused here and in Airflow")
    assert "every_ten_hours" in unpaused and "daily" not in unpaused
    assert move.rayflow.get("/dags/stuck")["is_paused"]


def test_unfinished_run_is_named_and_left_out(move):
    assert listed(move.said.second, "unfinished") == ["stuck never_started (queued)"]
    assert move.rayflow.runs("stuck") == []


def test_catch_up_goes_on_where_airflow_ended_and_sees_its_runs(move):
    runs = ended_runs(move.rayflow, "daily", LAST_DAY + 1 + MORE_DAYS)
    views = [RunView(move.rayflow, "daily", run["dag_run_id"]) for run in runs]
    assert [view.value("count", "days") for view in views] == list(range(1, LAST_DAY + 2 + MORE_DAYS))
    # Each returns its `prev_data_interval_end_success`.
    ends = [datetime.fromisoformat(run["data_interval_end"]) for run in runs]
    assert [datetime.fromisoformat(view.value("count")) for view in views[1:]] == ends[:-1]


def test_interval_of_a_timedelta_keeps_its_rhythm_and_other_dags_get_no_second_run(move):
    dates = [datetime.fromisoformat(run["logical_date"]) for run in ended_runs(move.rayflow, "every_ten_hours", 11)]
    assert {later - earlier for earlier, later in pairwise(dates)} == {timedelta(hours=10)}
    assert [len(move.rayflow.runs(dag_id)) for dag_id in ("once", "lately", "on_orders")] == [1, 1, 1]


def test_dry_run_lists_what_differs_and_nothing_else(move):
    lines = listed(move.said.dry_run, "Compared 12 DAGs")
    subjects = [line.partition(":")[0] for line in lines]
    timed = ["end_date", "next run"]
    assert subjects == ["daily", *timed, "every_ten_hours", *timed, "retired", "missing here"]


def test_run_that_was_cleared_in_airflow_has_all_its_tries_with_their_logs(move):
    assert "imported 1 changed run," in move.said.second
    run = RunView(move.rayflow, "shapes", "by_hand")
    assert [(one["try_number"], one["state"]) for one in run.tries("total")][::2] == [(1, "failed"), (3, "success")]
    assert all(f"this is try {number}" in run.log("total", number) for number in (1, 2, 3))
    assert "RuntimeError: the first try fails" in run.log("total", 1)
    assert (run.get()["note"], run.instance("total")["note"]) == ("a note on the run", "a note on the task")
    assert "this is try 3" in move.command("tasks", "logs", "shapes", "total", "by_hand")


def test_task_reads_imported_values_as_they_were_pushed_and_a_sensor_sees_an_imported_run(move):
    reader, watcher = move.rayflow.trigger("reader"), move.rayflow.trigger("watcher", logical_date="2025-01-01T00:00Z")
    assert (reader.wait(), watcher.wait(), reader.value("compare")) == ("success", "success", {})


def test_secrets_come_over_and_are_masked_and_encrypted(move):
    rayflow, run = move.rayflow, RunView(move.rayflow, "shapes", "by_hand")
    assert run.get()["conf"] == {"size": 3, "nested": {"list": [1, None, "é"]}, "api_key": "***"}
    assert run.value("produce", "login") == {"user": "ann", "password": "***"}
    assert installation.PASSWORD in move.command("connections", "export", "-")
    assert rayflow.get("/variables/region")["value"] == "the north"
    assert [rayflow.get("/pools/narrow")[name] for name in ("slots", "include_deferred")] == [3, True]
    stored = b"".join(file.read_bytes() for file in rayflow.home.glob("rayflow.db*"))
    assert not re.search(f"hunter2-in-a-conf|{installation.PASSWORD}".encode(), stored)


def test_event_that_was_waiting_in_airflow_starts_a_run_with_one_from_here(move):
    rayflow = move.rayflow
    (started,) = rayflow.runs("on_orders")
    (event,) = started.get("/upstreamAssetEvents")["asset_events"]
    assert (event["uri"], event["source_run_id"]) == ("s3://lake/orders", "by_hand")
    assert rayflow.runs("on_both") == []
    (refunds,) = rayflow.get("/assets", name_pattern="refunds")["assets"]
    rayflow.call("POST", "/assets/events", {"asset_id": refunds["id"]})
    (run,) = eventually(lambda: rayflow.runs("on_both"))
    assert {one["uri"] for one in run.get("/upstreamAssetEvents")["asset_events"]} == {event["uri"], refunds["uri"]}


def test_pages_show_imported_runs_also_of_a_dag_whose_file_is_gone(move):
    http, url = move.rayflow.http, move.rayflow.url
    for dag_id, task_id in (("shapes", "total"), ("retired", "second")):
        run_id = move.rayflow.runs(dag_id)[0].run_id
        paths = {f"/dags/{dag_id}", f"/dags/{dag_id}/runs/{run_id}", f"/dags/{dag_id}/runs/{run_id}/tasks/{task_id}"}
        for path in paths:
            page = http.get(url + path)
            assert page.status_code == 200 and task_id in page.text, path
            for link in set(re.findall(r'href="([^"#]*[?;]tab=[^"]*)"', page.text)):
                assert http.get(page.url.join(link.replace("&amp;", "&"))).status_code == 200, link


def test_cleared_run_goes_on_with_the_code_here_and_no_later_import_undoes_that(move):
    run = RunView(move.rayflow, "shapes", "by_hand")
    # It expands over what Airflow's `produce` returned, and the branch that Airflow took still rules `left` out.
    body = {"dag_run_id": "by_hand", "task_ids": ["each.double", "left"], "only_failed": False, "dry_run": False}
    move.rayflow.call("POST", "/dags/shapes/clearTaskInstances", body | {"run_on_latest_version": False})
    assert run.wait() == "success"
    again = run.get("/taskInstances/each.double/1")
    assert (again["try_number"], run.value("each.double", map_index=1), run.states()["left"]) == (2, 4, "skipped")
    assert "imported nothing new" in move.run_import("--yes")
    assert run.get("/taskInstances/each.double/1") == again and not move.rayflow.get("/dags/daily")["is_paused"]
    (retired,) = move.rayflow.runs("retired")
    refusal = move.rayflow.http.post(f"{retired.path}/clear", json={"dry_run": False})
    assert refusal.status_code == 409 and "imported from Airflow" in refusal.text
