"""Moments, time zones and lengths of time, in the forms that authors give and that JSON can hold."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from dateutil.relativedelta import relativedelta, weekday

from rayflow.model.errors import InvalidError

Delta = timedelta | relativedelta

_RELATIVE_FIELDS = ("years", "months", "days", "leapdays", "hours", "minutes", "seconds", "microseconds")
_ABSOLUTE_FIELDS = ("year", "month", "day", "hour", "minute", "second", "microsecond")


def plain_utc(moment: datetime) -> datetime:
    """Return the same moment in UTC, and never a subclass with arithmetic of its own. A naive one is read as UTC."""
    wall = datetime.combine(moment.date(), moment.time(), UTC)
    return wall - timedelta(seconds=(moment.utcoffset() or timedelta()).total_seconds())


def as_pendulum(moment: datetime) -> datetime:
    import pendulum  # Slow to import, and Rayflow's own processes have no use for it.

    return pendulum.instance(moment).in_timezone("UTC")


def zone_name(zone: str | tzinfo) -> str:
    """Return a name that `parse_zone` reads back: an IANA name, or an offset such as +05:30."""
    if isinstance(zone, str):
        return zone_name(parse_zone(zone))
    # Where zoneinfo and pendulum, pytz, and dateutil each keep the name.
    for attribute in ("key", "zone", "_filename"):
        if name := getattr(zone, attribute, None):
            return str(name).rpartition("zoneinfo/")[2]
    offset = zone.utcoffset(None)
    if offset is None:
        raise InvalidError(f"The time zone {zone!r} has no name. Use zoneinfo.ZoneInfo or pendulum.timezone.")
    return str(timezone(offset)).removeprefix("UTC") or "UTC"


def parse_zone(name: str) -> tzinfo:
    if name.upper() == "UTC":
        return UTC
    try:
        if re.fullmatch(r"[+-][\d:]+", name):
            return timezone(datetime.strptime(name, "%z").utcoffset() or timedelta())
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise InvalidError(f"Unknown time zone {name!r}. Use a name such as 'Europe/Berlin' or 'UTC'.") from None


def checked_delta(name: str, delta: object) -> Delta:
    if isinstance(delta, relativedelta):
        return delta
    if not isinstance(delta, timedelta):
        raise InvalidError(f"A timetable's {name} must be a timedelta or a relativedelta, not {delta!r}")
    return timedelta(seconds=delta.total_seconds())


def encode_delta(delta: Delta) -> float | dict[str, Any]:
    if isinstance(delta, timedelta):
        return delta.total_seconds()
    fields = {name: value for name in _RELATIVE_FIELDS if (value := getattr(delta, name))}
    fields |= {name: value for name in _ABSOLUTE_FIELDS if (value := getattr(delta, name)) is not None}
    if delta.weekday is not None:
        fields["weekday"] = [delta.weekday.weekday, delta.weekday.n]
    return fields


def decode_delta(encoded: float | dict[str, Any]) -> Delta:
    if not isinstance(encoded, dict):
        return timedelta(seconds=encoded)
    fields: dict[str, Any] = {name: weekday(*value) if name == "weekday" else value for name, value in encoded.items()}
    return relativedelta(**fields)
