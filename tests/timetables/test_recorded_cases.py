"""What Airflow's timetables answered, case by case."""

import json
from datetime import datetime, timedelta
from pathlib import Path

import msgspec
import pytest
import time_machine
from dateutil.relativedelta import relativedelta

from rayflow import timetables
from rayflow.model.dag_spec import Schedule
from rayflow.timetables import DataInterval, TimeRestriction
from tests.timetables.asking import manual_interval, next_run

TABLE = Path(__file__).parents[1] / "conformance" / "timetables.jsonl"
CASES = [pytest.param(case, id=case["id"]) for case in map(json.loads, TABLE.read_text().splitlines())]


def moment(text):
    return text and datetime.fromisoformat(text)


def value(encoded):
    match encoded:
        case {"timedelta": fields}:
            return timedelta(**fields)
        case {"relativedelta": fields}:
            return relativedelta(**fields)
        case {"datetime": text}:
            return moment(text)
        case list():
            return [value(item) for item in encoded]
    return encoded


def build(case):
    recipe = case["timetable"]
    options = {name: value(option) for name, option in recipe["kwargs"].items()}
    return getattr(timetables, recipe["class"])(*value(recipe["args"]), **options)


def check(case, next_after, manual_at):
    last = case["last"] and DataInterval(*map(moment, case["last"]))
    runs = []
    with time_machine.travel(moment(case["now"]), tick=False):
        while len(runs) < 5 and (info := next_after(last)):
            last = info.data_interval
            runs.append([*last, info.run_after])
        manual = manual_at(moment(case["now"]))
    assert runs == [list(map(moment, run)) for run in case["expected"]["runs"]]
    assert list(manual) == list(map(moment, case["expected"]["manual"]))


@pytest.mark.parametrize("case", CASES)
def test_timetable_answers_as_airflows_does(case):
    timetable = build(case)
    restriction = TimeRestriction(moment(case["start_date"]), moment(case["end_date"]), case["catchup"])
    check(
        case,
        lambda last: timetable.next_dagrun_info(last_automated_data_interval=last, restriction=restriction),
        lambda now: timetable.infer_manual_data_interval(run_after=now),
    )


@pytest.mark.parametrize("case", CASES)
def test_stored_schedule_answers_the_same(case):
    dates = {"start_date": moment(case["start_date"]), "end_date": moment(case["end_date"])}
    stored = msgspec.json.encode(Schedule(timetables.to_spec(build(case)), catchup=case["catchup"], **dates))
    schedule = msgspec.json.decode(stored, type=Schedule)
    check(case, lambda last: next_run(schedule, last), lambda now: manual_interval(schedule, now))
