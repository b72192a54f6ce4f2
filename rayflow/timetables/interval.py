"""Timetables whose runs each cover the time between two ticks, and start when it ends."""

from abc import abstractmethod
from datetime import UTC, datetime, tzinfo
from typing import Any, Self

from dateutil.relativedelta import relativedelta

from rayflow.timetables.base import BuiltInTimetable, DataInterval, TimeRestriction
from rayflow.timetables.cron_mixin import CronMixin
from rayflow.timetables.moments import Delta, decode_delta, encode_delta
from rayflow.timetables.ticks import CronTicks, DeltaTicks, Ticks

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class _DataIntervalTimetable(BuiltInTimetable):
    def __init__(self, ticks: Ticks) -> None:
        self._ticks = ticks
        self.description = ticks.description

    @property
    def summary(self) -> str:
        return self._ticks.summary

    @abstractmethod
    def _latest_boundary(self, now: datetime, earliest: datetime | None) -> datetime:
        """Return the end of the latest complete interval."""

    def next_interval(
        self, last: DataInterval | None, restriction: TimeRestriction, now: datetime
    ) -> DataInterval | None:
        earliest, latest, catchup = restriction
        # The last end need not be a tick: after a change of schedule, one odd interval closes the gap.
        starts = [last.end] if last else []
        if earliest and not (last and earliest <= last.end):
            starts.append(self._ticks.at_or_after(earliest))
        if not catchup:
            starts.append(self._ticks.before(self._latest_boundary(now, earliest)))
        if not starts:
            return None
        start = max(starts)
        if last and start == last.start:  # The last run had an empty interval, and so has taken this logical date.
            start = self._ticks.after(start)
        if latest and start > latest:
            return None
        return DataInterval(start, self._ticks.after(start))

    def manual_interval(self, moment: datetime) -> DataInterval:
        end = self._ticks.at_or_before(moment)
        return DataInterval(self._ticks.before(end), end)


class CronDataIntervalTimetable(_DataIntervalTimetable, CronMixin):
    _ticks: CronTicks

    def __init__(self, cron: str, timezone: str | tzinfo) -> None:
        super().__init__(CronTicks(cron, timezone))

    def _latest_boundary(self, now: datetime, earliest: datetime | None) -> datetime:
        return self._ticks.at_or_before(now)

    def serialize(self) -> dict[str, Any]:
        return {"expression": self._ticks.expression, "timezone": self._ticks.timezone}

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        return cls(data["expression"], data["timezone"])


class DeltaDataIntervalTimetable(_DataIntervalTimetable):
    _ticks: DeltaTicks

    def __init__(self, delta: Delta) -> None:
        super().__init__(DeltaTicks(delta))

    def _latest_boundary(self, now: datetime, earliest: datetime | None) -> datetime:
        delta = self._ticks.delta
        if isinstance(delta, relativedelta) and (delta.months or delta.years):
            # Months differ in length and clamp the day, so only stepping finds the boundaries that catch-up would.
            boundary = earliest or now
            while (following := boundary + delta) <= now:
                boundary = following
            return boundary
        return now - (now - EPOCH) % (EPOCH + delta - EPOCH)

    def serialize(self) -> dict[str, Any]:
        return {"delta": encode_delta(self._ticks.delta)}

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        return cls(decode_delta(data["delta"]))
