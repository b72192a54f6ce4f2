"""Clearing, marking and backfilling over REST. No scheduler runs, so each change stays as the route left it."""

import pytest

from tests.server.history import add_try, add_wait, end_run

CHAIN = "EmptyOperator(task_id='a') >> EmptyOperator(task_id='b') >> EmptyOperator(task_id='c')"
DAILY = "schedule='@daily', start_date=__import__('datetime').datetime(2024, 1, 1)"


@pytest.fixture
def runs(site, request):
    """Three days on which a succeeded and b failed."""
    dag_id = f"dag_{len(site.get('/dags', limit=1000)['dags'])}"
    site.add_dag(dag_id, DAILY, CHAIN)
    made = [site.trigger(dag_id, dag_run_id=f"r{n}", logical_date=f"2024-01-0{n}T00:00:00Z") for n in (1, 2, 3)]
    for run in made:
        for task_id, state in zip("abc", ("success", "failed", "upstream_failed"), strict=True):
            add_try(site, run, task_id, state)
        end_run(site, run)
    return made


def names(reply):
    return " ".join(one["dag_run_id"][1] + one["task_id"] for one in reply["task_instances"])


def clear(site, run, **body):
    return site.call("POST", f"/dags/{run.dag_id}/clearTaskInstances", body)


def test_a_clear_is_a_preview_of_failed_tasks_unless_told_otherwise(site, runs):
    assert names(clear(site, runs[0])) == "1b 1c 2b 2c 3b 3c"
    assert names(clear(site, runs[0], dag_run_id="r2", task_ids=["b"], include_past=True)) == "1b 2b"
    assert names(clear(site, runs[0], end_date="2024-01-01T00:00Z", task_regex="a", only_failed=False)) == "1a"
    assert runs[1].states()["b"] == "failed"
    done = clear(site, runs[0], dag_run_id="r2", dry_run=False, note="again")
    assert [(one["state"], one["note"]) for one in done["task_instances"]] == [(None, "again")] * 2
    assert [run.get()["state"] for run in runs] == ["success", "queued", "success"]


def test_a_preview_lists_the_tasks_that_the_latest_version_adds(site, runs):
    run = runs[0]
    site.add_dag(run.dag_id, DAILY, f"{CHAIN} >> BashOperator(task_id='d', bash_command='true')")
    site.until(lambda: site.dag(run.dag_id)["latest_dag_version"]["version_number"] == 2)
    preview = clear(site, run, dag_run_id="r1")
    assert (names(preview), preview["task_instances"][-1]["operator"]) == ("1b 1c 1d", "BashOperator")
    assert names(clear(site, run, dag_run_id="r1", run_on_latest_version=False)) == "1b 1c"
    assert names(site.call("POST", f"{run.path}/clear", {"only_new": True})) == "1d"
    assert "d" not in run.states()
    site.call("POST", f"{run.path}/clear", {"only_new": True, "dry_run": False})
    assert run.states() == {"a": "success", "b": "failed", "c": "upstream_failed", "d": None}


def test_several_runs_are_cleared_together_or_not_at_all(site, runs):
    path = f"/dags/{runs[0].dag_id}/clearDagRuns"
    body = {"dry_run": False, "dag_runs": [{"dag_run_id": name} for name in ("r1", "r3", "nope")]}
    assert (site.http.post(path, json=body).status_code, runs[0].get()["state"]) == (404, "success")
    assert site.call("POST", path, body | {"dag_runs": body["dag_runs"][:2]})["total_entries"] == 2
    assert [run.get()["state"] for run in runs] == ["queued", "success", "queued"]


def test_marking_a_task_frees_what_failed_after_it_and_says_why_that_waits(site, runs):
    run, body = runs[1], {"new_state": "SUCCESS", "include_future": True, "note": "checked"}
    assert names(site.call("PATCH", f"{run.path}/taskInstances/b/dry_run", body)) == "2b 2c 3b 3c"
    assert run.states()["b"] == "failed"
    site.call("PATCH", f"{run.path}/taskInstances/b", body)
    assert (run.states(), run.instance("b")["note"]) == ({"a": "success", "b": "success", "c": None}, "checked")
    assert [one["name"] for one in run.get("/taskInstances/c/dependencies")["dependencies"]] == ["Paused"]
    assert site.http.patch(f"{run.path}/taskInstances/b", json={"new_state": "success"}).status_code == 409


def test_marking_a_run_keeps_what_has_finished_and_ends_a_wait(site, runs):
    run = site.trigger(runs[0].dag_id)
    add_try(site, run, "a", "failed")
    wait = add_wait(site, run, "b", classpath="my.Trigger")
    trigger = run.instance("b")["trigger"]
    assert (trigger["id"], trigger["classpath"], trigger["kwargs"]) == (wait, "my.Trigger", "{}")
    assert site.call("PATCH", run.path, {"state": "success", "note": "fine"})["note"] == "fine"
    assert (run.states(), run.instance("b")["trigger"]) == ({"a": "failed", "b": "success", "c": "skipped"}, None)
    assert site.call("PATCH", run.path, {"note": None})["note"] is None


def test_a_bad_clear_names_its_cause_and_changes_nothing(site, runs):
    for body, status, cause in [
        ({"task_regex": "("}, 400, "is invalid"),
        ({"task_regex": "zzz"}, 404, "no task that matches 'zzz'"),
        ({"task_ids": ["b", "nope"]}, 404, "no task 'nope'"),
        ({"task_ids": []}, 422, "at least 1"),
        ({"dag_run_id": "nope"}, 404, "no run 'nope'"),
        ({"dag_run_id": "r1", "end_date": "2024-01-01T00:00Z"}, 422, "not both"),
        ({"start_date": "2024-01-02T00:00Z", "end_date": "2024-01-01T00:00Z"}, 422, "after end_date"),
        ({"only_failed": True, "only_running": True}, 422, "cannot both"),
    ]:
        reply = site.http.post(f"/dags/{runs[0].dag_id}/clearTaskInstances", json=body | {"dry_run": False})
        assert (reply.status_code, cause in reply.text) == (status, True), reply.text
    assert {run.get()["state"] for run in runs} == {"success"}


def test_a_backfill_is_previewed_created_paused_and_cancelled(site, runs):
    dag_id = runs[0].dag_id
    body = {"dag_id": dag_id, "from_date": "2023-12-30T00:00Z", "to_date": "2024-01-01T00:00Z", "run_backwards": True}
    preview = site.call("POST", "/backfills/dry_run", body)
    assert [date["logical_date"][:10] for date in preview["backfills"]] == ["2023-12-31", "2023-12-30"]
    created = site.call("POST", "/backfills", body)
    assert site.get("/backfills", dag_id=dag_id)["backfills"] == [created]
    assert (created["progress"]["queued"], created["left_alone"]["success"], created["completed_at"]) == (2, 1, None)
    assert site.http.post("/backfills", json=body).status_code == 409
    assert site.call("PUT", f"/backfills/{created['id']}/pause")["is_paused"]
    assert site.call("PUT", f"/backfills/{created['id']}/cancel")["completed_at"]
    assert [site.http.put(f"/backfills/{id}/unpause").status_code for id in (created["id"], 99, 2**70)] == [
        409,
        404,
        422,
    ]


def test_a_dag_refuses_the_kinds_of_run_that_it_does_not_allow(site):
    assert not site.add_dag("strict", f"{DAILY}, allowed_run_types=['scheduled']")["is_backfillable"]
    reply = site.http.post("/dags/strict/dagRuns", json={})
    assert (reply.status_code, "allows no manual runs" in reply.text) == (400, True)
