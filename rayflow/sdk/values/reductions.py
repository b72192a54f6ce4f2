"""How to pickle the types whose own way loses part of the value."""

import sys
from datetime import datetime, time, timedelta
from typing import Any


def lossless_reduction(value: Any) -> tuple[Any, ...] | None:
    """Return what `__reduce__` should have returned, or None. Pendulum drops a time's fold and a duration's months."""
    pendulum, kind = sys.modules.get("pendulum"), type(value)
    if pendulum is None or not issubclass(kind, datetime | time | timedelta):
        return None
    if kind is pendulum.DateTime:
        return kind, datetime.__reduce_ex__(value, 5)[1]
    if kind is pendulum.Time:
        return kind, time.__reduce_ex__(value, 5)[1]
    if kind is pendulum.Duration:
        # As a timedelta, it counts a year as 365 days and a month as 30.
        rest = timedelta.__sub__(value, timedelta(days=365 * value.years + 30 * value.months))
        return kind, (rest.days, rest.seconds, rest.microseconds, 0, 0, 0, 0, value.years, value.months)
    return None
