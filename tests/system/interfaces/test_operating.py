"""What an operator does to running work, through the real commands."""

import subprocess
import sys

from tests.deployment import eventually, is_alive

SLOW_AT_FIRST = """
    @task(retries=3)
    def slow(ti):
        with (SCRATCH / "pids").open("a") as pids:
            print(os.getpid(), file=pids)
        time.sleep(600 if ti.try_number == 1 else 0)
    slow() >> EmptyOperator(task_id="after")
"""


def command(rayflow, *arguments):
    line = [sys.executable, "-P", "-m", "rayflow", *arguments, "--url", rayflow.url]
    return subprocess.run(line, env=rayflow.environ, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def pids(folder):
    return (folder / "pids").read_text().split() if (folder / "pids").exists() else []


def test_clearing_a_running_task_gives_exactly_one_new_attempt(rayflow, start, tmp_path):
    run = start(SLOW_AT_FIRST)
    eventually(lambda: pids(tmp_path))
    run.wait_for("slow", "running")
    cleared = command(rayflow, "tasks", "clear", run.dag_id, "--only-running", "--yes")
    assert "restarting" in cleared.stdout, cleared.stderr
    assert run.wait() == "success"
    assert (len(pids(tmp_path)), [one["try_number"] for one in run.tries("slow")]) == (2, [1, 2])


def test_marking_a_running_task_stops_it(rayflow, start, tmp_path):
    run = start(SLOW_AT_FIRST.replace("os.getpid()", "subprocess.Popen(['sleep', '600']).pid"))
    (child,) = eventually(lambda: pids(tmp_path))
    assert command(rayflow, "tasks", "mark", run.dag_id, "slow", run.run_id, "success").returncode == 0
    assert run.wait() == "success"
    eventually(lambda: not is_alive(int(child)) and run.tries("slow")[0]["end_date"])
    assert (run.states(), len(pids(tmp_path))) == ({"slow": "success", "after": "success"}, 1)


def test_a_backfill_runs_to_its_end_and_its_status_says_how(rayflow, deploy):
    body = """
        @task
        def day(ds, ti):
            assert ds != "2023-12-30" or ti.try_number > 1
            return ds
        day()
    """
    dag_id = deploy(body, "schedule='@daily', start_date=datetime(2024, 1, 1)", unpause=False)
    backfill = ("dags", "backfill", "--start-date", "2023-12-29", "--end-date", "2024-01-01", dag_id)
    first = command(rayflow, *backfill)
    assert (first.returncode, "3 succeeded, 1 failed" in first.stdout) == (1, True), first.stderr
    assert command(rayflow, *backfill, "--reprocess-behavior", "failed").returncode == 0
    assert [run.value("day")[-2:] for run in rayflow.runs(dag_id)] == ["29", "30", "31", "01"]


def test_a_custom_timetable_makes_its_runs_past_the_end_of_each_forecast(rayflow, deploy):
    timetable = """
        import rayflow.timetables.planner
        from rayflow.timetables import DagRunInfo, Timetable
        rayflow.timetables.planner.MOST_FORECAST = 2

        class Doubling(Timetable):
            def next_dagrun_info(self, *, last_automated_data_interval, restriction):
                start = last_automated_data_interval.end if last_automated_data_interval else restriction.earliest
                return DagRunInfo.interval(start, start.add(days=start.day)) if start.month == 1 else None
    """
    dag_id = deploy("EmptyOperator(task_id='a')", "schedule=Doubling(), start_date=datetime(2024, 1, 1)", timetable)
    eventually(lambda: len(rayflow.runs(dag_id)) == 5)
    assert [(run.wait(), int(run.get()["logical_date"][8:10])) for run in rayflow.runs(dag_id)] == [
        ("success", day) for day in (1, 2, 4, 8, 16)
    ]


def test_a_posted_event_is_the_upstream_event_of_the_run_that_it_starts(rayflow, deploy, tmp_path):
    dag_id = deploy("EmptyOperator(task_id='a')", "schedule=Asset(str(SCRATCH))")
    assert command(rayflow, "assets", "create-event", "--name", str(tmp_path)).returncode == 0
    (run,) = eventually(lambda: rayflow.runs(dag_id))
    (event,) = run.get("/upstreamAssetEvents")["asset_events"]
    assert [one["run_id"] for one in event["created_dagruns"]] == [run.run_id]
