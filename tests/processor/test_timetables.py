"""Custom timetables, which the API server reaches only through the processor."""

import pytest

from tests.server.site import on_one_database

pytestmark = on_one_database

WEEKDAYS = """
    from datetime import timedelta
    from airflow.timetables.base import DagRunInfo, DataInterval, Timetable

    class Weekdays(Timetable):
        description = "After each weekday"
        summary = "weekdays"

        def infer_manual_data_interval(self, run_after):
            if run_after.year == 2001:
                raise ValueError("not that year")
            return DataInterval(run_after.start_of("week"), run_after)

        def next_dagrun_info(self, *, last_automated_data_interval, restriction):
            start = last_automated_data_interval.end if last_automated_data_interval else restriction.earliest
            while start.weekday() > 4:
                start += timedelta(days=1)
            return DagRunInfo.interval(start, start.add(days=1)) if start <= restriction.latest else None

        def generate_run_id(self, *, run_type, run_after, data_interval, **extra):
            return f"{run_type}-{run_after:%a-%d}"
"""
USER = """
    from datetime import datetime
    from rayflow import DAG, EmptyOperator
    from weekdays import Weekdays

    {changes}
    with DAG({dag_id!r}, schedule=Weekdays(), start_date=datetime(2024, 1, 4), end_date=datetime(2024, 1, 9)):
        EmptyOperator(task_id="only")
"""


@pytest.fixture(scope="module", autouse=True)
def dags(site):
    site.write("weekdays.py", WEEKDAYS)
    site.write("office.py", USER.format(dag_id="office", changes=""))
    site.until(lambda: site.dag("office"))


def test_it_describes_itself_and_says_what_unpausing_would_create(site):
    dag, preview = site.dag("office"), site.get("/dags/office/unpausePreview")
    assert (dag["timetable_summary"], dag["timetable_description"]) == ("weekdays", "After each weekday")
    assert [run["logical_date"][8:10] for run in preview["first_due"]] == ["04", "05", "08", "09"]


def test_it_gives_manual_and_backfill_runs_their_intervals_and_ids(site):
    dates = dict.fromkeys(("logical_date", "run_after"), "2023-06-07T12:00:00Z")
    run = site.call("POST", "/dags/office/dagRuns", dates)
    assert (run["dag_run_id"], run["data_interval_start"]) == ("manual-Wed-07", "2023-06-05T00:00:00Z")
    site.call(
        "POST", "/backfills", {"dag_id": "office", "from_date": "2023-12-01T00:00Z", "to_date": "2023-12-04T00:00Z"}
    )
    assert [run.run_id for run in site.runs("office")[1:]] == ["backfill-Sat-02", "backfill-Tue-05"]


def test_a_question_that_it_fails_on_is_refused_and_leaves_the_dag_alone(site):
    reply = site.http.post("/dags/office/dagRuns", json={"logical_date": "2001-01-01T00:00:00Z"})
    assert (reply.status_code, "ValueError: not that year" in reply.text) == (400, True)
    assert site.dag("office")


@pytest.mark.parametrize("body, cause", [("1 / 0", "ZeroDivisionError"), ("__import__('time').sleep(60)", "timed out")])
def test_one_that_raises_or_hangs_is_an_import_error_with_its_line(site, body, cause):
    name = cause[:4]
    site.write(f"{name}.py", USER.format(dag_id=name, changes=f"Weekdays.next_dagrun_info = lambda *_, **__: {body}"))
    error = site.error_in(f"{name}.py")
    assert cause in error
    assert f'{name}.py", line 6' in error
    assert not site.dag(name)
