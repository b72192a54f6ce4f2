"""The scheduler's side of custom timetables, with the test in the processor's place."""

from datetime import UTC, datetime

from rayflow.model.dag_spec import Schedule, TimetableSpec
from rayflow.model.protocol.planning import Forecast, PlannedRun
from rayflow.store.definitions import schedules
from tests.core.harness import task
from tests.scheduler.harness import day


def deploy(scheduler, catchup):
    scheduler.deploy("d", task("a"), schedule=Schedule(TimetableSpec("Mine", is_custom=True), catchup=catchup))


def foresee(scheduler, last, *numbers, run_id=None, is_complete=False):
    runs = [PlannedRun((day(number), day(number + 1)), day(number + 1), run_id) for number in numbers]
    forecast = Forecast(last and (day(last), day(last + 1)), runs, is_complete, datetime.now(UTC))
    scheduler.do(schedules.save_forecast, "d", forecast)


def progress(scheduler):
    return [run.logical_date.day for run in scheduler.runs("d")], len(scheduler.rows("inquiry"))


def test_a_forecast_is_followed_and_another_is_asked_for_when_it_runs_out(scheduler):
    deploy(scheduler, catchup=True)
    foresee(scheduler, None, 2, 5, 10)
    assert progress(scheduler) == ([2, 5], 0)
    scheduler.advance(hours=12)
    assert progress(scheduler) == ([2, 5, 10], 1)
    foresee(scheduler, 5, 10, 11, is_complete=True)
    scheduler.advance(days=3)
    assert progress(scheduler) == ([2, 5, 10, 11], 1)


def test_without_catch_up_an_old_forecast_is_not_acted_on(scheduler):
    deploy(scheduler, catchup=False)
    foresee(scheduler, None, 10)
    scheduler.advance(days=5)
    assert progress(scheduler) == ([], 1)
    foresee(scheduler, None, 14, 15)
    assert progress(scheduler) == ([14], 1)


def test_no_run_is_lost_to_a_timetable_that_repeats_a_run_id(scheduler):
    deploy(scheduler, catchup=True)
    foresee(scheduler, None, 1, 2, run_id="same")
    assert [run.run_id for run in scheduler.runs("d")] == ["same", "scheduled__2024-01-02T00:00:00+00:00_2"]
