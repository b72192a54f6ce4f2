"""The moments at which a schedule fires.

A cron expression's ticks are one fixed set of instants, whichever moment or direction they are searched from.
That is what makes intervals tile across clock changes.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta, tzinfo

from rayflow.model.errors import InvalidError
from rayflow.timetables.moments import Delta, checked_delta, parse_zone, zone_name

CRON_PRESETS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@quarterly": "0 0 1 */3 *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
# The scheduler reads each of a DAG's expressions again for each of its runs.
LONGEST_EXPRESSION, MOST_EXPRESSIONS = 1000, 100
INSTANT = timedelta(microseconds=1)
# Zones have jumped by a whole day, to cross the date line.
LONGEST_CLOCK_CHANGE = timedelta(hours=25)


class NoMatchingDate(InvalidError):
    """A cron expression is well formed and never due, such as one for February 30."""


class Ticks(ABC):
    summary: str
    description: str

    @abstractmethod
    def after(self, moment: datetime) -> datetime: ...

    @abstractmethod
    def before(self, moment: datetime) -> datetime: ...

    def at_or_after(self, moment: datetime) -> datetime:
        return self.after(moment - INSTANT)

    def at_or_before(self, moment: datetime) -> datetime:
        return self.before(moment + INSTANT)


class DeltaTicks(Ticks):
    """Steps in UTC from wherever it is asked, so every moment counts as a tick."""

    def __init__(self, delta: Delta) -> None:
        self.delta = checked_delta("delta", delta)
        self.summary = str(self.delta)
        self.description = f"Every {self.delta}"
        # The second step catches a relativedelta such as day=15, which moves once and then stands still.
        origin = datetime(2001, 1, 1, tzinfo=UTC)
        if not origin < self.after(origin) < self.after(self.after(origin)):
            raise InvalidError(f"A schedule's delta must be positive, not {delta!r}")

    def after(self, moment: datetime) -> datetime:
        return moment + self.delta

    def before(self, moment: datetime) -> datetime:
        return moment - self.delta

    def at_or_after(self, moment: datetime) -> datetime:
        return moment

    def at_or_before(self, moment: datetime) -> datetime:
        return moment


class CronTicks(Ticks):
    def __init__(self, expression: str, timezone: str | tzinfo) -> None:
        self.timezone = zone_name(timezone)
        self._zone = parse_zone(self.timezone)
        if not isinstance(expression, str):
            raise InvalidError(f"A cron expression must be a string, not {expression!r}")
        self.summary = self.expression = CRON_PRESETS.get(expression.strip().lower(), expression)
        self.description = f"At {self.expression} ({self.timezone})"
        self._fires_every_hour = len(_hours_of(self.expression)) == 24

    def after(self, moment: datetime) -> datetime:
        low, _ = self._offsets_near(moment)
        nearest = None
        for wall in _wall_times(self.expression, (moment + low).replace(microsecond=0), forwards=True):
            for tick in self._instants(wall):
                if moment < tick and (nearest is None or tick < nearest):
                    nearest = tick
            # Around a clock change, a later wall time can be an earlier instant.
            if nearest and wall - self._offsets_near(nearest)[1] >= nearest:
                return nearest
        raise OverflowError(f"{self.expression} has no tick after {moment}")

    def before(self, moment: datetime) -> datetime:
        _, high = self._offsets_near(moment)
        start = (moment + high - INSTANT).replace(microsecond=0) + timedelta(seconds=1)
        nearest = None
        for wall in _wall_times(self.expression, start, forwards=False):
            for tick in self._instants(wall):
                if tick < moment and (nearest is None or tick > nearest):
                    nearest = tick
            if nearest and wall - self._offsets_near(nearest)[0] <= nearest:
                return nearest
        raise OverflowError(f"{self.expression} has no tick before {moment}")

    def _instants(self, wall: datetime) -> tuple[datetime, ...]:
        first, second = (wall.replace(tzinfo=self._zone, fold=fold).astimezone(UTC) for fold in (0, 1))
        if not self._fires_every_hour:
            # A repeated time fires on its second pass, and a skipped one as much later as the clock jumped.
            return (max(first, second),)
        # An hourly rhythm follows the clock: a repeated time fires twice, and a skipped one not at all.
        return (first, second) if first <= second else ()

    def _offsets_near(self, moment: datetime) -> tuple[timedelta, timedelta]:
        """Return the least and greatest UTC offsets that a tick close to this moment may have been read with."""

        def within(reach: timedelta) -> tuple[timedelta, timedelta]:
            offsets = [(moment + shift).astimezone(self._zone).utcoffset() or timedelta() for shift in (-reach, reach)]
            return min(offsets), max(offsets)

        low, high = within(LONGEST_CLOCK_CHANGE)
        return within(high - low) if low < high else (low, high)


class MergedTicks(Ticks):
    def __init__(self, parts: Sequence[Ticks]) -> None:
        self._parts = parts
        self.summary = ", ".join(part.summary for part in parts)
        self.description = ", ".join(part.description for part in parts)

    def after(self, moment: datetime) -> datetime:
        return min(part.after(moment) for part in self._parts)

    def before(self, moment: datetime) -> datetime:
        return max(part.before(moment) for part in self._parts)


def _wall_times(expression: str, start: datetime, *, forwards: bool) -> Iterator[datetime]:
    """Matching clock readings beyond `start`. They are labelled UTC, so that croniter applies no zone rules."""
    from croniter import croniter  # Slow to import, and many DAGs have no cron schedule.

    cron = croniter(expression, start.replace(tzinfo=None))
    while True:
        try:
            wall = cron.get_next(datetime) if forwards else cron.get_prev(datetime)
        except ValueError:
            return
        yield wall.replace(tzinfo=UTC)


def _hours_of(expression: str) -> Sequence[object]:
    """Check an expression, and return the hours of the day in which it fires."""
    from croniter import croniter

    def invalid(reason: object) -> InvalidError:
        return InvalidError(f"Invalid cron expression {expression!r}: {reason}")

    if len(expression) > LONGEST_EXPRESSION:
        raise InvalidError(f"A cron expression can have at most {LONGEST_EXPRESSION:,} characters")
    if len(expression.split()) not in (5, 6):
        presets = ", ".join([*CRON_PRESETS, "@once", "@continuous"])
        raise invalid(f"give five fields (minute, hour, day, month, weekday), six with seconds, or one of {presets}")
    if re.search(r"\b[HR]\b", expression, re.IGNORECASE):
        raise invalid("hashed (H) and random (R) fields are not supported")
    try:
        hours = croniter(expression).expanded[1]
    except ValueError as error:
        raise invalid(error) from None
    if next(_wall_times(expression, datetime(2001, 1, 1), forwards=True), None) is None:
        why = "no date matches it. For a DAG that runs only when triggered, use schedule=None"
        raise NoMatchingDate(str(invalid(why)))
    return range(24) if hours == ["*"] else hours
