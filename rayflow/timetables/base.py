"""What a timetable is asked, and what it answers."""

from abc import ABC, abstractmethod
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

from rayflow.model.run_ids import default_run_id
from rayflow.model.states import RunType
from rayflow.timetables.moments import as_pendulum, plain_utc


class DataInterval(NamedTuple):
    start: datetime
    end: datetime

    @classmethod
    def exact(cls, at: datetime) -> Self:
        return cls(at, at)


class TimeRestriction(NamedTuple):
    """A DAG's start and end dates, both inclusive, and whether it makes up for runs that it missed."""

    earliest: datetime | None
    latest: datetime | None
    catchup: bool


class DagRunInfo(NamedTuple):
    run_after: datetime
    data_interval: DataInterval
    # Airflow has these two, and a timetable that sets them is refused.
    partition_date: datetime | None = None
    partition_key: str | None = None

    @classmethod
    def exact(cls, at: datetime) -> Self:
        return cls.interval(at, at)

    @classmethod
    def interval(cls, start: datetime, end: datetime) -> Self:
        return cls(end, DataInterval(start, end))

    @property
    def logical_date(self) -> datetime:
        return self.data_interval.start


class Timetable:
    description: str = ""
    periodic: bool = True
    can_be_scheduled: bool = True
    # The most runs that may be active at once, where the timetable itself sets a limit.
    active_runs_limit: int | None = None

    @property
    def summary(self) -> str:
        return type(self).__name__

    def serialize(self) -> dict[str, Any]:
        return {}

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        return cls()

    def validate(self) -> None:
        """Raise if the timetable cannot work. The built-in ones check their arguments as they are made."""

    def next_dagrun_info(
        self, *, last_automated_data_interval: DataInterval | None, restriction: TimeRestriction
    ) -> DagRunInfo | None:
        raise NotImplementedError(f"{type(self).__name__} must define next_dagrun_info")

    def infer_manual_data_interval(self, *, run_after: datetime) -> DataInterval:
        raise NotImplementedError(f"{type(self).__name__} must define infer_manual_data_interval")

    def generate_run_id(self, *, run_type: str, data_interval: DataInterval | None, **dates: Any) -> str:
        """Name a run. Airflow 2 passes `logical_date`, and Airflow 3 `run_after`."""
        return default_run_id(RunType(run_type), dates.get("logical_date") or dates["run_after"])


class BuiltInTimetable(Timetable, ABC):
    """The base of Rayflow's own timetables.

    Works in plain UTC datetimes and is given the time. Airflow's two methods wrap that in pendulum's.
    """

    @abstractmethod
    def next_interval(
        self, last: DataInterval | None, restriction: TimeRestriction, now: datetime
    ) -> DataInterval | None:
        """Return the interval of the run that follows `last`. That run is due when its interval ends."""

    def manual_interval(self, moment: datetime) -> DataInterval:
        return DataInterval.exact(moment)

    def next_dagrun_info(
        self, *, last_automated_data_interval: DataInterval | None, restriction: TimeRestriction
    ) -> DagRunInfo | None:
        found = self.following(last_automated_data_interval, restriction, datetime.now(UTC))
        return found and DagRunInfo.interval(*map(as_pendulum, found))

    def infer_manual_data_interval(self, run_after: datetime) -> DataInterval:
        return DataInterval(*map(as_pendulum, self.manual_interval(plain_utc(run_after))))

    def following(self, last: DataInterval | None, restriction: TimeRestriction, now: datetime) -> DataInterval | None:
        """Call `next_interval`, given datetimes of any class and zone."""
        earliest, latest, catchup = restriction
        try:
            return self.next_interval(
                last and DataInterval(*map(plain_utc, last)),
                TimeRestriction(earliest and plain_utc(earliest), latest and plain_utc(latest), catchup),
                plain_utc(now),
            )
        except OverflowError:  # It would fall outside the calendar.
            return None

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.serialize() == self.serialize()

    def __hash__(self) -> int:
        return hash((type(self), self.summary))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.summary}>"
