import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import dateutil.tz
import pendulum
import pytest
from dateutil.relativedelta import FR, relativedelta

from rayflow import timetables
from rayflow.model.dag_spec import Schedule
from rayflow.model.errors import InvalidError
from rayflow.timetables import from_schedule, from_spec, to_spec, zone_name
from tests.timetables.asking import next_run


def read(schedule, zone="UTC", intervals=True):
    return from_schedule(schedule, zone, cron_data_intervals=intervals, delta_data_intervals=intervals)


@pytest.mark.parametrize(
    ("schedule", "intervals", "kind"),
    [
        (None, True, "NullTimetable"),
        ("@once", True, "OnceTimetable"),
        ("@continuous", True, "ContinuousTimetable"),
        ("@daily", True, "CronDataIntervalTimetable"),
        ("0 6 * * *", False, "CronTriggerTimetable"),
        (pendulum.duration(hours=1), True, "DeltaDataIntervalTimetable"),
        (relativedelta(months=1, hour=0, weekday=FR(-1)), False, "DeltaTriggerTimetable"),
    ],
)
def test_schedule_becomes_a_timetable_that_survives_storage(schedule, intervals, kind):
    timetable = read(schedule, intervals=intervals)
    assert type(timetable).__name__ == kind
    assert from_spec(to_spec(timetable)) == timetable


@pytest.mark.parametrize(
    ("schedule", "zone", "message"),
    [
        ("61 * * * *", "UTC", "Invalid cron expression '61"),
        ("@fortnightly", "UTC", "five fields"),
        ("0 0 30 2 *", "UTC", "no date matches"),
        ("R * * * *", "UTC", "random"),
        ("@daily", "Mars/Olympus", "Unknown time zone 'Mars/Olympus'"),
        ("@daily", "Europe", "Unknown time zone"),
        (timedelta(), "UTC", "must be positive"),
        (relativedelta(day=15), "UTC", "must be positive"),
        (5, "UTC", "5 is not a schedule"),
    ],
)
def test_bad_schedule_is_refused_with_its_cause(schedule, zone, message):
    with pytest.raises(InvalidError, match=message):
        read(schedule, zone)


@pytest.mark.parametrize(
    ("zone", "name"),
    [
        (ZoneInfo("Europe/Berlin"), "Europe/Berlin"),
        (pendulum.timezone("Europe/Berlin"), "Europe/Berlin"),
        (dateutil.tz.gettz("Europe/Berlin"), "Europe/Berlin"),
        (timezone(-timedelta(hours=3, minutes=30)), "-03:30"),
        (pendulum.FixedTimezone(3600), "+01:00"),
        ("utc", "UTC"),
    ],
)
def test_zones_of_every_library_have_a_name(zone, name):
    assert zone_name(zone) == zone_name(name) == name


def test_continuous_runs_follow_each_other_with_distinct_logical_dates():
    now = datetime(2024, 1, 1, tzinfo=UTC)
    schedule = Schedule(to_spec(read("@continuous")))
    first = next_run(schedule, None, now)
    second = next_run(schedule, first.data_interval, now + timedelta(seconds=5))
    third = next_run(schedule, second.data_interval, now + timedelta(seconds=9))
    assert first.logical_date < second.logical_date < third.logical_date == second.run_after


def test_authors_get_pendulum_and_the_scheduler_plain_datetimes():
    start = pendulum.datetime(2024, 1, 1, tz="Asia/Tokyo")
    restriction = timetables.TimeRestriction(start, None, True)
    info = read("@daily").next_dagrun_info(last_automated_data_interval=None, restriction=restriction)
    plain = next_run(Schedule(to_spec(read("@daily")), start_date=start, catchup=True), None)
    assert info == plain
    assert (type(info.run_after), type(plain.run_after)) == (pendulum.DateTime, datetime)


def test_unscheduled_dag_imports_no_date_library():
    program = (
        "import sys; from rayflow.timetables import *;"
        "to_spec(from_schedule(None, 'UTC', cron_data_intervals=True, delta_data_intervals=True));"
        "print({'croniter', 'pendulum'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
