"""Reading the tags with which Airflow writes what JSON cannot hold."""

from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import pendulum

from rayflow.sdk.values.airflow_objects import AirflowObject


def _zone(name: Any) -> tzinfo | None:
    """Read a time zone: its name or its offset in seconds, alone or at the start of a tuple."""
    name = name[0] if isinstance(name, tuple | list) else name
    if isinstance(name, int):
        return timezone(timedelta(seconds=name))
    return name and (UTC if name == "UTC" else ZoneInfo(name))


def _datetime(data: dict[str, Any]) -> datetime:
    return datetime.fromtimestamp(data["timestamp"], _zone(data.get("tz")))


def _pendulum(data: dict[str, Any]) -> datetime:
    moment = _datetime(data)
    return moment if isinstance(moment.tzinfo, timezone) and moment.utcoffset() else pendulum.instance(moment)


_PLAIN: dict[str, Callable[[Any], Any]] = {
    **{name: kind for kind in (tuple, set, frozenset) for name in (kind.__name__, f"builtins.{kind.__name__}")},
    "datetime.datetime": _datetime,
    "pendulum.datetime.DateTime": _pendulum,
    "datetime.date": date.fromisoformat,
    "pendulum.date.Date": date.fromisoformat,
    "datetime.timedelta": lambda seconds: timedelta(seconds=float(seconds)),
    "decimal.Decimal": lambda number: Decimal(str(number)),
}


def untagged(flat: dict[str, Any]) -> Any:
    """An object hook. It makes plain data, and gives an `AirflowObject` for anything else."""
    if flat.keys() >= {"__classname__", "__version__"} and isinstance(flat["__classname__"], str):
        name, version, data = flat["__classname__"], flat["__version__"], flat.get("__data__")
    elif flat.keys() == {"__type", "__var"} and flat["__type"] in ("tuple", "set", "frozenset"):
        name, version, data = flat["__type"], 0, flat["__var"]
    else:
        return flat
    try:
        return _PLAIN[name](data)
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, OSError):
        return AirflowObject(name, version, data)
