import os
import pty
import subprocess
import sys

import pytest

from tests.cli.running import as_json
from tests.server.history import add_try, add_wait, end_run

pytestmark = [
    pytest.mark.parametrize("site", ["sqlite"], indirect=True),
    pytest.mark.parametrize("rayflow", ["url"], indirect=True),
]

DATES = "start_date=__import__('datetime').datetime(2024, 1, 1), end_date=__import__('datetime').datetime(2024, 1, 31)"
CHAIN = "EmptyOperator(task_id='extract') >> EmptyOperator(task_id='load', outlets=[Asset('sales')])"


@pytest.fixture
def dag_id(site, request):
    return site.add_dag(request.node.originalname[5:40], f"schedule='@daily', {DATES}", CHAIN)["dag_id"]


def finished_run(site, dag_id, date):
    run = site.trigger(dag_id, logical_date=date, dag_run_id=f"r{date[8:13]}")
    add_try(site, run, "extract", "success")
    add_try(site, run, "load", "failed")
    end_run(site, run)
    return run


def test_unpause_says_first_which_runs_it_creates(rayflow, site, dag_id):
    finished_run(site, dag_id, "2024-01-02T00:00Z")
    assert rayflow("dags", "next-execution", dag_id, "-n", "2").stdout.split() == [
        "2024-01-01T00:00:00+00:00",
        "2024-01-02T00:00:00+00:00",
    ]
    lines = rayflow("dags", "unpause", dag_id).stdout.splitlines()
    assert "creates 30 scheduled runs, at most 16 at a time" in lines[0]
    assert [line[:10] for line in (*lines[2:4], *lines[12:14])] == ["2024-01-01", "2024-01-03", "...", "2024-01-31"]
    assert not site.dag(dag_id)["is_paused"]


def test_unpause_asks_on_a_terminal(rayflow, site, dag_id):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    command = [sys.executable, "-m", "rayflow", "dags", "unpause", dag_id, "--url", site.url]
    result = subprocess.run(command, stdin=terminal, capture_output=True, text=True, env=site.environ)
    os.close(keyboard), os.close(terminal)
    assert (result.returncode, "Unpause it?" in result.stderr, site.dag(dag_id)["is_paused"]) == (1, True, True)


def test_clear_shows_what_it_takes_in_and_needs_a_yes(rayflow, site, dag_id):
    runs = [finished_run(site, dag_id, f"2024-01-{date}:00Z") for date in ("01T00", "02T00", "02T06")]
    command = ("tasks", "clear", dag_id, "--task-regex", "^ex", "-d", "--start-date", "2024-01-01", "-e", "2024-01-02")
    for typed, extra, status in [("n\n", (), 1), ("", (), 1), ("", ("--dry-run",), 0)]:
        result = rayflow(*command, *extra, typed=typed)
        assert (result.exit_code, "4 task instances in 2 runs would be cleared" in result.stdout) == (status, True)
    assert [run.get()["state"] for run in runs] == ["success"] * 3
    assert "dags unpause" in rayflow(*command, typed="y\n").stderr
    assert [run.get()["state"] for run in runs] == ["queued", "queued", "success"]
    cleared = as_json(rayflow("tasks", "clear", dag_id, "--run-id", "2024-01-02T06:00", "-f", "-y", "-o", "json"))
    assert [(one["dag_run_id"], one["task_id"]) for one in cleared] == [("r02T06", "load")]


def test_tasks_and_runs_are_marked_and_a_waiting_task_is_explained(rayflow, site, dag_id):
    run = site.trigger(dag_id, logical_date="2024-01-05T00:00Z")
    assert "It waits for 'extract'" in rayflow("tasks", "why", dag_id, "load").stdout
    assert "no task 'lode'" in rayflow("tasks", "why", dag_id, "lode").stderr
    assert rayflow("tasks", "mark", dag_id, "extract", "2024-01-05", "success").exit_code == 0
    assert "admin marked it success" in rayflow("tasks", "why", dag_id, "extract", run.run_id).stdout
    assert as_json(rayflow("dags", "mark", dag_id, run.run_id, "failed", "-o", "json"))[0]["state"] == "failed"
    assert run.states() == {"extract": "success", "load": "skipped"}


def test_backfills_are_previewed_listed_and_cancelled(rayflow, site, dag_id):
    finished_run(site, dag_id, "2024-01-01T00:00Z")
    command = ("backfill", "create", "--dag-id", dag_id, "--from-date", "2023-12-30", "--to-date", "2024-01-01")
    assert "have 2 runs. It leaves alone 1 existing run: 1 succeeded" in rayflow(*command, "--dry-run").stdout
    number = str(as_json(rayflow(*command, "-o", "json"))[0]["id"])
    for action, state in [("pause", "paused"), ("unpause", "running"), ("cancel", "cancelled")]:
        assert rayflow("backfill", action, number).exit_code == 0
        assert state in rayflow("backfill", "list", "--dag-id", dag_id).stdout.splitlines()[1]
    watched = rayflow("backfill", "watch", number)
    assert (watched.exit_code, "was cancelled: 2 failed" in watched.stdout) == (1, True)
    again = rayflow("dags", "backfill", "--start-date", "2023-12-30", "--end-date", "2024-01-01", dag_id)
    assert (again.exit_code, "2 left failed" in again.stdout) == (1, True)


def test_pools_are_kept(rayflow, site):
    assert rayflow("pools", "set", "db", "2", "The warehouse", "--include-deferred").exit_code == 0
    (pool,) = as_json(rayflow("pools", "set", "db", "-1", "-o", "json"))
    assert (pool["slots"], pool["description"], pool["include_deferred"]) == (-1, "The warehouse", True)
    assert rayflow("pools", "set", "db", "3", "--include-defered").exit_code == 2
    assert [rayflow("pools", action, "db").exit_code for action in ("get", "delete", "get")] == [0, 0, 1]


def test_assets_are_listed_and_updated(rayflow, site, dag_id):
    assert f"{dag_id}.load" in rayflow("assets", "list").stdout
    assert rayflow("assets", "create-event", "--name", "sales", "--extra", '{"rows": 3}').exit_code == 0
    assert '"rows": 3' in rayflow("assets", "events", "--uri", "sales").stdout
    assert as_json(rayflow("assets", "details", "--name", "sales", "-o", "json"))[0]["last_asset_event"]
    assert "no asset 'sale'" in rayflow("assets", "materialize", "--name", "sale").stderr


def test_a_question_is_shown_and_answered(rayflow, site, dag_id):
    run = site.trigger(dag_id)
    add_wait(site, run, "load", question={"subject": "Ship\x1b[2J it?", "options": ["Approve", "Reject"]})
    names = (dag_id, "load", run.run_id)
    assert "Ship [2J it?" in rayflow("approvals", "list").stdout
    assert "Choose one of: Approve, Reject" in rayflow("approvals", "show", *names).stdout
    assert "is for question 0" in rayflow("approvals", "answer", *names, "Approve", "--question", "0").stderr
    assert [rayflow("approvals", "answer", *names, word).exit_code for word in ("Yes", "Approve", "Reject")] == [
        1,
        0,
        1,
    ]
    assert rayflow("approvals", "list").stdout == "No questions.\n"
