"""Intervals tile, including where Airflow's do not."""

from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import pairwise
from zoneinfo import ZoneInfo, available_timezones

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayflow.model.dag_spec import Schedule
from rayflow.timetables import (
    CronDataIntervalTimetable,
    CronTriggerTimetable,
    DataInterval,
    MultipleCronTriggerTimetable,
    to_spec,
)
from tests.timetables.asking import manual_interval, next_run

NEW_YORK = "America/New_York"


def at(text):
    return datetime.fromisoformat(text).astimezone(UTC)


def intervals(timetable, count, *, start, now=None, last=None):
    """With no `now`, the DAG catches up."""
    schedule = Schedule(to_spec(timetable), start_date=start, catchup=now is None)
    return [last := next_run(schedule, last, now).data_interval for _ in range(count)]


@pytest.mark.parametrize("start", ["2024-04-07T00:00+11:00", "2024-10-06T00:00+10:30"])
def test_half_hour_clock_change_gives_one_interval_of_ninety_minutes(start):
    found = intervals(CronDataIntervalTimetable("@hourly", "Australia/Lord_Howe"), 4, start=at(start))
    assert [(end - start) / timedelta(minutes=1) for start, end in found] == [60, 90, 60, 60]


def test_interval_that_ends_in_the_skipped_hour_is_neither_lost_nor_empty():
    timetable, now = CronDataIntervalTimetable("30 2 * * *", NEW_YORK), at("2024-03-10T09:00Z")
    expected = (at("2024-03-09T02:30-05:00"), at("2024-03-10T03:30-04:00"))
    assert intervals(timetable, 1, start=at("2024-01-01T00:00Z"), now=now) == [expected]
    assert timetable.infer_manual_data_interval(run_after=now) == expected


def test_overdue_run_comes_first_during_the_first_pass_of_a_repeated_hour():
    timetable = CronTriggerTimetable("30 1 * * *", timezone=NEW_YORK)
    found = intervals(timetable, 2, start=at("2024-01-01T00:00Z"), now=at("2024-11-03T01:45-04:00"))
    assert [end for _, end in found] == [at("2024-11-02T01:30-04:00"), at("2024-11-03T01:30-05:00")]


def test_two_crons_with_a_long_interval_miss_no_tick():
    timetable = MultipleCronTriggerTimetable("0 6 * * *", "0 18 * * *", timezone="UTC", interval=timedelta(days=1))
    found = intervals(timetable, 2, start=at("2024-01-01T00:00Z"), now=at("2024-05-10T12:00Z"))
    assert [end for _, end in found] == [at("2024-05-10T06:00Z"), at("2024-05-10T18:00Z")]


def test_catch_up_honours_a_start_date_that_was_moved_later():
    timetable, last = CronTriggerTimetable("0 6 * * *", timezone="UTC"), DataInterval.exact(at("2024-05-01T06:00Z"))
    assert intervals(timetable, 1, start=at("2024-06-01T00:00Z"), last=last)[0].end == at("2024-06-01T06:00Z")


@pytest.mark.parametrize(("cron", "end"), [("0 6 * * *", "2024-05-04T06:00Z"), ("@monthly", "2024-06-01T00:00Z")])
def test_changed_cron_continues_where_the_last_interval_ended(cron, end):
    last = DataInterval(at("2024-05-03T00:00Z"), at("2024-05-04T00:00Z"))
    assert intervals(CronDataIntervalTimetable(cron, "UTC"), 1, start=last.start, last=last) == [(last.end, at(end))]


def test_change_from_triggers_to_intervals_reuses_no_logical_date():
    last = DataInterval.exact(at("2024-05-03T00:00Z"))
    found = intervals(CronDataIntervalTimetable("@daily", "UTC"), 1, start=last.start, last=last)
    assert found[0].start == at("2024-05-04T00:00Z")


@cache
def eves_of_clock_changes(zone, year):
    days = [datetime(year, 1, 1, tzinfo=UTC) + timedelta(days=day) for day in range(366)]
    offset = {day: day.astimezone(ZoneInfo(zone)).utcoffset() for day in days}
    return [day for day, following in pairwise(days) if offset[day] != offset[following]] or days[:1]


@st.composite
def zones_and_starts(draw):
    awkward = ["Australia/Lord_Howe", "America/Santiago", "Pacific/Apia", "Antarctica/Troll", "Europe/Dublin"]
    zone = draw(st.sampled_from(awkward) | st.sampled_from(sorted(available_timezones() - {"localtime"})))
    eve = draw(st.sampled_from(eves_of_clock_changes(zone, draw(st.just(2011) | st.integers(1990, 2035)))))
    return zone, eve + draw(st.timedeltas(timedelta(hours=-6), timedelta(hours=24)))


def field(low, high):
    number = st.integers(low, high)
    listed = st.lists(number, min_size=1, max_size=4, unique=True).map(lambda values: ",".join(map(str, values)))
    return st.just("*") | listed | st.integers(2, high).map("*/{}".format)


expressions = st.tuples(
    field(0, 59), field(0, 23) | field(0, 3), st.just("*") | field(1, 28), st.just("*"), st.just("*") | field(0, 6)
).map(" ".join)


@pytest.mark.slow
@settings(max_examples=300, deadline=None)
@given(expressions, zones_and_starts(), st.floats(0, 0.999))
def test_intervals_tile_and_are_the_same_from_every_direction(expression, zone_and_start, fraction):
    zone, start = zone_and_start
    timetable = CronDataIntervalTimetable(expression, zone)
    found = intervals(timetable, 8, start=start)
    assert start <= found[0].start
    for earlier, later in pairwise(found):
        assert earlier.start < earlier.end == later.start
        now = later.start + (later.end - later.start) * fraction
        assert manual_interval(Schedule(to_spec(timetable)), now) == earlier
        assert intervals(timetable, 2, start=start, now=now) == [earlier, later]
