"""From what an author writes as `schedule=` to a timetable, and to its stored form and back."""

from datetime import timedelta, tzinfo

from dateutil.relativedelta import relativedelta

from rayflow.model.dag_spec import TimetableSpec
from rayflow.model.errors import InvalidError
from rayflow.timetables.base import BuiltInTimetable, Timetable
from rayflow.timetables.events import EventsTimetable
from rayflow.timetables.interval import CronDataIntervalTimetable, DeltaDataIntervalTimetable
from rayflow.timetables.simple import ContinuousTimetable, NullTimetable, OnceTimetable
from rayflow.timetables.trigger import CronTriggerTimetable, DeltaTriggerTimetable, MultipleCronTriggerTimetable

_BUILT_IN: tuple[type[BuiltInTimetable], ...] = (
    NullTimetable,
    OnceTimetable,
    ContinuousTimetable,
    CronDataIntervalTimetable,
    DeltaDataIntervalTimetable,
    CronTriggerTimetable,
    DeltaTriggerTimetable,
    MultipleCronTriggerTimetable,
    EventsTimetable,
)
_KINDS = {kind.__name__: kind for kind in _BUILT_IN}


def from_schedule(
    schedule: object, timezone: str | tzinfo, *, cron_data_intervals: bool, delta_data_intervals: bool
) -> Timetable:
    match schedule:
        case Timetable():
            return schedule
        case None:
            return NullTimetable()
        case "@once":
            return OnceTimetable()
        case "@continuous":
            return ContinuousTimetable()
        case str() if cron_data_intervals:
            return CronDataIntervalTimetable(schedule, timezone)
        case str():
            return CronTriggerTimetable(schedule, timezone=timezone)
        case timedelta() | relativedelta():
            return DeltaDataIntervalTimetable(schedule) if delta_data_intervals else DeltaTriggerTimetable(schedule)
    raise InvalidError(
        f"{schedule!r} is not a schedule. Give None, a cron expression, a preset such as '@daily', "
        "a timedelta, a relativedelta or a timetable."
    )


def to_spec(timetable: Timetable) -> TimetableSpec:
    kind, is_periodic = type(timetable), bool(timetable.periodic)
    if kind in _BUILT_IN:
        return TimetableSpec(kind.__name__, timetable.serialize(), is_periodic)
    timetable.validate()
    names_runs = kind.generate_run_id is not Timetable.generate_run_id
    return TimetableSpec(kind.__qualname__, is_periodic=is_periodic, is_custom=True, names_runs=names_runs)


def from_spec(spec: TimetableSpec) -> BuiltInTimetable:
    assert not spec.is_custom
    return _KINDS[spec.kind].deserialize(spec.arguments)
