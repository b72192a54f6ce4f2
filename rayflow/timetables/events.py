"""A timetable that is a list of dates."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Self

from rayflow.model.errors import InvalidError
from rayflow.timetables.base import BuiltInTimetable, DataInterval, TimeRestriction
from rayflow.timetables.moments import plain_utc


class EventsTimetable(BuiltInTimetable):
    """Starts a run at each of the given dates.

    With `restrict_to_events`, a manual run takes the date of the latest event. `presorted` changes nothing.
    """

    def __init__(
        self,
        event_dates: Iterable[datetime],
        restrict_to_events: bool = False,
        presorted: bool = False,
        description: str | None = None,
    ) -> None:
        dates = list(event_dates)
        for date in dates:
            if not isinstance(date, datetime):
                raise InvalidError(f"EventsTimetable takes datetimes, not {date!r}")
        self.event_dates = sorted(set(map(plain_utc, dates)))
        self.restrict_to_events = restrict_to_events
        self.description = description or f"{len(self.event_dates)} events"

    @property
    def summary(self) -> str:
        return self.description

    def next_interval(
        self, last: DataInterval | None, restriction: TimeRestriction, now: datetime
    ) -> DataInterval | None:
        dates = self.event_dates
        index = max(
            bisect_right(dates, last.end) if last else 0,
            bisect_left(dates, restriction.earliest) if restriction.earliest else 0,
            0 if restriction.catchup else bisect_left(dates, now),
        )
        if index == len(dates) or (restriction.latest and dates[index] > restriction.latest):
            return None
        return DataInterval.exact(dates[index])

    def manual_interval(self, moment: datetime) -> DataInterval:
        if self.restrict_to_events and self.event_dates:
            moment = self.event_dates[max(bisect_right(self.event_dates, moment) - 1, 0)]
        return DataInterval.exact(moment)

    def serialize(self) -> dict[str, Any]:
        return {
            "event_dates": [date.isoformat() for date in self.event_dates],
            "restrict_to_events": self.restrict_to_events,
            "description": self.description,
        }

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        dates = map(datetime.fromisoformat, data["event_dates"])
        return cls(dates, data["restrict_to_events"], description=data["description"])
