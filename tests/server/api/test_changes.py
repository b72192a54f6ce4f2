import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from rayflow.store.db.dialects import is_postgres
from tests.deployment import eventually
from tests.server.history import add_try, end_run


def events(reply):
    lines = (line.partition(": ")[2] for line in reply.iter_lines() if line.startswith(("event", "data")))
    return ((name, json.loads(next(lines))) for name in lines)


def until(stream, wanted):
    return next(data for name, data in stream if name == wanted)


def test_stream_tells_of_new_runs_their_tasks_and_their_end(site):
    site.add_dag("watched")
    with site.http.stream("GET", "/changes") as everything:
        until(overall := events(everything), "ready")
        run = site.trigger("watched")
        assert until(overall, "run")["dag_run_id"] == run.run_id
        with site.http.stream("GET", "/changes", params={"dag_id": "watched", "dag_run_id": run.run_id}) as one:
            assert until(own := events(one), "task")["counts"] == {"none": 1}
            add_try(site, run, "only", "running")
            assert until(own, "task")["counts"] == {"running": 1}
        assert (
            'rayflow_task_instances{dag_id="watched",state="running"} 1.0' in site.http.get(f"{site.url}/metrics").text
        )
        assert site.http.delete(run.path).status_code == 409
        end_run(site, run)
        assert until(overall, "run")["state"] == "success"


def test_slow_regex_and_unknown_filter_are_refused(site):
    site.add_dag("long_ids", body="EmptyOperator(task_id='a' * 200)")
    site.trigger("long_ids")
    for pattern, cause in ((r"^(a|aa)+\1[^a]", "Simplify"), ("(a{9999}){9999}", "repeats")):
        reply = site.http.post("/dags/long_ids/clearTaskInstances", json={"task_regex": pattern})
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text
    assert "Cannot filter by 'is_favorite'" in site.http.get("/dags", params={"is_favorite": True}).text


def test_requests_that_wait_for_a_lock_leave_the_rest_served(site):
    if not is_postgres(site.database.engine):
        pytest.skip("SQLite has no row locks")
    site.add_dag("locked")
    run = site.trigger("locked")

    def waiting():
        with site.database.read() as conn:
            mine = "datname = current_database() AND wait_event_type = 'Lock'"
            return conn.scalar(text(f"SELECT count(*) FROM pg_stat_activity WHERE {mine}"))

    with ThreadPoolExecutor(60) as pool, site.database.write() as conn:
        conn.execute(text("SELECT FROM dag_run WHERE dag_id = 'locked' FOR UPDATE"))
        for _ in range(60):
            pool.submit(site.http.patch, run.path, json={"note": "mine"})
        eventually(lambda: waiting() >= 3)
        assert site.http.get("/monitor/health", timeout=10).is_success
        assert site.http.post("/dags/locked/dagRuns", json={"logical_date": None}, timeout=10).is_success
        assert waiting() <= 3
