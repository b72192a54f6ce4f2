from datetime import UTC, datetime, timedelta

import pytest

from rayflow.model.dag_spec import DagHeader, Schedule
from rayflow.model.errors import InvalidError
from rayflow.model.protocol.planning import BackfillRuns, NextRuns
from rayflow.timetables import CronDataIntervalTimetable, DagRunInfo, DataInterval, Timetable, to_spec
from rayflow.timetables.planner import MOST_FORECAST, Planner

START, DAY = datetime(2024, 1, 5, tzinfo=UTC), timedelta(days=1)


def planner(timetable, start=START, **header):
    schedule = Schedule(to_spec(timetable), start_date=start, catchup=True)
    return Planner(DagHeader("d", "d.py", schedule, **header), timetable)


class Late(CronDataIntervalTimetable):
    def __init__(self):
        super().__init__("@daily", "UTC")

    def next_dagrun_info(self, *, last_automated_data_interval, restriction):
        info = super().next_dagrun_info(
            last_automated_data_interval=last_automated_data_interval, restriction=restriction
        )
        return info and DagRunInfo(info.run_after.add(hours=8), info.data_interval)


def test_a_subclass_of_a_built_in_timetable_is_obeyed():
    runs = planner(Late()).answer(BackfillRuns(START - DAY, START, 10))
    assert [(run.interval[0].day, run.run_after.hour, type(run.run_after)) for run in runs] == [
        (4, 8, datetime),
        (5, 8, datetime),
    ]


def test_a_forecast_has_what_is_due_up_to_a_bound_and_then_one_run_more():
    assert 0 < len(planner(Late(), START.replace(year=1990)).forecast(None).runs) <= MOST_FORECAST
    forecast = planner(Late(), datetime.now(UTC) - 5 * DAY).forecast(None)
    assert [run.run_after > forecast.made_at for run in forecast.runs][-2:] == [False, True]


class NamedAsIn2(Late):
    def generate_run_id(self, *, run_type, logical_date, data_interval, **extra):
        return "x" + super().generate_run_id(
            run_type=run_type, logical_date=logical_date, data_interval=data_interval, **extra
        )


class NamedAsIn3(Late):
    def generate_run_id(self, *, run_type, run_after, data_interval, **extra):
        return f"{run_type.value}_{run_after.format('ddd_HH')}"


@pytest.mark.parametrize(
    "timetable, run_id",
    [(Late(), None), (NamedAsIn2(), "xscheduled__2024-01-05T00:00:00+00:00"), (NamedAsIn3(), "scheduled_Sat_08")],
)
def test_a_timetable_names_its_runs_with_either_airflows_arguments(timetable, run_id):
    assert planner(timetable).answer(NextRuns(None, 1))[0].run_id == run_id


@pytest.mark.parametrize(
    "answer, cause",
    [
        (DagRunInfo.exact(START), "does not come after"),
        (DagRunInfo.interval(START + DAY, START), "ends before it starts"),
        (DagRunInfo(START, DataInterval(START.date(), START.date())), "where two datetimes belong"),
        (DagRunInfo(START, DataInterval.exact(START), partition_key="k"), "without a partition"),
        (START, "not a DagRunInfo"),
    ],
)
def test_an_answer_that_cannot_be_a_run_is_refused_with_its_cause(answer, cause):
    class Stuck(Timetable):
        def next_dagrun_info(self, **_):
            return answer

    with pytest.raises(InvalidError, match=f"Stuck.next_dagrun_info.*{cause}"):
        planner(Stuck()).answer(NextRuns(None, 2))
