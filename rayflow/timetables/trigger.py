"""Timetables whose runs start on each tick, as cron's jobs do, and cover a fixed length of time before it."""

from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, Self

from rayflow.model.errors import InvalidError
from rayflow.timetables.base import BuiltInTimetable, DataInterval, TimeRestriction
from rayflow.timetables.cron_mixin import CronMixin
from rayflow.timetables.moments import Delta, checked_delta, decode_delta, encode_delta
from rayflow.timetables.ticks import MOST_EXPRESSIONS, CronTicks, DeltaTicks, MergedTicks, Ticks

SHORTEST_GRACE = timedelta(minutes=5)


class _TriggerTimetable(BuiltInTimetable):
    def __init__(self, ticks: Ticks, interval: Delta, run_immediately: bool | timedelta | None) -> None:
        self._ticks = ticks
        self._interval = checked_delta("interval", interval)
        self._run_immediately = run_immediately
        self.description = ticks.description
        origin = datetime(2001, 1, 1, tzinfo=UTC)
        if origin - self._interval > origin:
            raise InvalidError(f"A timetable's interval cannot be negative, as {interval!r} is")

    @property
    def summary(self) -> str:
        return self._ticks.summary

    def next_interval(
        self, last: DataInterval | None, restriction: TimeRestriction, now: datetime
    ) -> DataInterval | None:
        earliest, latest, catchup = restriction
        ticks = [self._ticks.after(last.end)] if last else []
        if earliest:
            ticks.append(self._ticks.at_or_after(earliest))
        if not ticks:
            ticks.append(self._first_tick(now))
        if not catchup:
            ticks.append(self._ticks.at_or_before(now))
        tick = max(ticks)
        return None if latest and tick > latest else self.manual_interval(tick)

    def manual_interval(self, moment: datetime) -> DataInterval:
        return DataInterval(moment - self._interval, moment)

    def _first_tick(self, now: datetime) -> datetime:
        """Return where a DAG with no start date begins: at the last tick if it is recent enough, or else the next."""
        gone, coming = self._ticks.at_or_before(now), self._ticks.at_or_after(now)
        if isinstance(self._run_immediately, timedelta):
            grace = self._run_immediately
        else:
            grace = timedelta.max if self._run_immediately else max((coming - gone) / 10, SHORTEST_GRACE)
        return gone if now - gone <= grace else coming

    def _cron_options(self, timezone: str) -> dict[str, Any]:
        immediately = self._run_immediately
        return {
            "timezone": timezone,
            "interval": encode_delta(self._interval),
            "run_immediately": immediately.total_seconds() if isinstance(immediately, timedelta) else bool(immediately),
        }


def _decode_cron_options(data: dict[str, Any]) -> dict[str, Any]:
    immediately = data["run_immediately"]
    return {
        "timezone": data["timezone"],
        "interval": decode_delta(data["interval"]),
        "run_immediately": immediately if isinstance(immediately, bool) else timedelta(seconds=immediately),
    }


class CronTriggerTimetable(_TriggerTimetable, CronMixin):
    _ticks: CronTicks

    def __init__(
        self,
        cron: str,
        *,
        timezone: str | tzinfo,
        interval: Delta = timedelta(),
        run_immediately: bool | timedelta | None = False,
    ) -> None:
        super().__init__(CronTicks(cron, timezone), interval, run_immediately)

    def serialize(self) -> dict[str, Any]:
        return {"expression": self._ticks.expression, **self._cron_options(self._ticks.timezone)}

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        return cls(data["expression"], **_decode_cron_options(data))


class MultipleCronTriggerTimetable(_TriggerTimetable):
    """Fires whenever any of its expressions does, and once where several agree."""

    def __init__(
        self,
        *crons: str,
        timezone: str | tzinfo,
        interval: Delta = timedelta(),
        run_immediately: bool | timedelta | None = False,
    ) -> None:
        if not crons:
            raise InvalidError("MultipleCronTriggerTimetable needs at least one cron expression")
        if len(crons) > MOST_EXPRESSIONS:
            raise InvalidError(f"MultipleCronTriggerTimetable takes at most {MOST_EXPRESSIONS} cron expressions")
        self._crons = [CronTicks(cron, timezone) for cron in crons]
        super().__init__(MergedTicks(self._crons), interval, run_immediately)

    def serialize(self) -> dict[str, Any]:
        return {"expressions": [cron.expression for cron in self._crons], **self._cron_options(self._crons[0].timezone)}

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        return cls(*data["expressions"], **_decode_cron_options(data))


class DeltaTriggerTimetable(_TriggerTimetable):
    _ticks: DeltaTicks

    def __init__(self, delta: Delta, *, interval: Delta = timedelta()) -> None:
        super().__init__(DeltaTicks(delta), interval, run_immediately=True)

    def serialize(self) -> dict[str, Any]:
        return {"delta": encode_delta(self._ticks.delta), "interval": encode_delta(self._interval)}

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        return cls(decode_delta(data["delta"]), interval=decode_delta(data["interval"]))
