"""Dates with time zones, as in Airflow's `timezone` module. Pendulum is imported at first use, since it is slow to."""

import datetime as dt
from typing import TYPE_CHECKING, Any

from rayflow.settings import settings

if TYPE_CHECKING:
    from pendulum import DateTime

utc = dt.UTC


def parse_timezone(name: str | int) -> dt.tzinfo:
    import pendulum

    return (pendulum.now().tzinfo or utc) if name == "system" else pendulum.timezone(name)


def default_timezone() -> dt.tzinfo:
    return parse_timezone(settings().core.default_timezone)


def utcnow() -> dt.datetime:
    return dt.datetime.now(utc)


def is_localized(value: dt.datetime) -> bool:
    return value.utcoffset() is not None


def is_naive(value: dt.datetime) -> bool:
    return value.utcoffset() is None


def make_aware(value: dt.datetime, timezone: dt.tzinfo | None = None) -> dt.datetime:
    if is_localized(value):
        raise ValueError(f"make_aware needs a datetime without a time zone, not {value}")
    return value.replace(tzinfo=timezone or default_timezone(), fold=1)


def make_naive(value: dt.datetime, timezone: dt.tzinfo | None = None) -> dt.datetime:
    if is_naive(value):
        raise ValueError(f"make_naive needs a datetime with a time zone, not {value}")
    return value.astimezone(timezone or default_timezone()).replace(tzinfo=None)


def coerce_datetime(value: dt.datetime, tz: dt.tzinfo | None = None) -> "DateTime":
    import pendulum

    return pendulum.instance(value if is_localized(value) else make_aware(value, tz))


def convert_to_utc(value: dt.datetime) -> "DateTime":
    return coerce_datetime(value).in_timezone("UTC")


def datetime(*args: Any, **kwargs: Any) -> dt.datetime:
    return dt.datetime(*args, **{"tzinfo": default_timezone(), **kwargs})


def parse(text: str, timezone: dt.tzinfo | None = None, *, strict: bool = False) -> "DateTime":
    import pendulum

    moment = pendulum.parse(text, tz=timezone or default_timezone(), strict=strict)
    if not isinstance(moment, pendulum.DateTime):
        raise ValueError(f"{text!r} is not a date and time")
    return moment


def from_timestamp(timestamp: float, tz: str = "UTC") -> "DateTime":
    import pendulum

    return pendulum.from_timestamp(timestamp, tz=tz)


def days_ago(n: float, hour: int = 0, minute: int = 0, second: int = 0, microsecond: int = 0) -> dt.datetime:
    today = dt.datetime.now(default_timezone())
    return today.replace(hour=hour, minute=minute, second=second, microsecond=microsecond) - dt.timedelta(days=n)


def as_moment(value: Any, tz: dt.tzinfo | None = None) -> "DateTime":
    """Read a start or end date in any of the forms that DAG files give it."""
    if isinstance(value, str):
        return parse(value, tz)
    if isinstance(value, dt.datetime):
        return coerce_datetime(value, tz)
    if isinstance(value, dt.date):
        return coerce_datetime(dt.datetime.combine(value, dt.time()), tz)
    raise TypeError(f"must be a datetime, not {value!r}")
