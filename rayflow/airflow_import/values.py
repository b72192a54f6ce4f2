"""XComs and confs, from the forms in which Airflow stores them into Rayflow's."""

import json
import re
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import msgspec
import pendulum

from rayflow.airflow_import.pickles import is_pickle, read_pickle
from rayflow.model.value_tags import TAG
from rayflow.sdk.values.airflow_objects import PICKLED, AirflowObject
from rayflow.sdk.values.encoding import COLLECTIONS, encode_whole

# What a driver gives for a column of bytes or of JSON.
Stored = str | bytes | memoryview | int | float | None
# Airflow's tags, its older ones and Rayflow's own, which plain data must not pass for. Any may be spelled with escapes.
_MAY_BE_TAGGED = re.compile(rf'__classname__|"__var"|{TAG}|\\u00[5-7]')
_LEFT_PICKLED = re.compile(rf'"{TAG}":"airflow","value":\["[^"]*","{PICKLED}"')
_decode = msgspec.json.Decoder().decode


class Value(NamedTuple):
    text: str
    length: int | None
    is_whole: bool = True


def read_xcom(stored: Stored) -> Value:
    if type(stored) is not str:
        if isinstance(stored, bytes | memoryview) and is_pickle(stored):
            return _encoded(read_pickle(bytes(stored)))
        stored = json_text(stored)
    try:
        if not _MAY_BE_TAGGED.search(stored):
            value = _decode(stored)
            return Value(stored, len(value) if type(value) in COLLECTIONS else None)
    except (ValueError, RecursionError):
        pass  # It may have NaN, or half a surrogate pair.
    try:
        return _encoded(json.loads(stored, object_hook=_untagged))
    except (ValueError, TypeError, RecursionError):
        return _encoded(stored)._replace(is_whole=False)


def json_text(stored: Stored) -> str:
    if isinstance(stored, bytes | memoryview):
        return bytes(stored).decode(errors="replace")
    return stored if isinstance(stored, str) else json.dumps(stored)


def _encoded(value: Any) -> Value:
    try:
        text = encode_whole(value)
    except (ValueError, TypeError, ArithmeticError, RecursionError):
        return _encoded(AirflowObject("value", PICKLED))
    return Value(text, len(value) if type(value) in COLLECTIONS else None, not _LEFT_PICKLED.search(text))


def read_object(stored: Stored) -> tuple[dict[str, Any], bool]:
    """Return a conf or an extra as JSON's types, and whether nothing had to be left out."""
    try:
        if isinstance(stored, bytes | memoryview) and is_pickle(stored):
            is_whole = _encoded(found := read_pickle(bytes(stored))).is_whole
            stored = json.dumps(found, default=_described, skipkeys=True)
        else:
            is_whole = True
        # Neither NaN nor half a surrogate pair could be shown.
        text = json.dumps(json.loads(json_text(stored), parse_constant=lambda _: None), ensure_ascii=False)
        plain = json.loads(text.encode(errors="replace"))
    except (ValueError, TypeError, ArithmeticError, RecursionError):
        return {}, False
    return (plain, is_whole) if isinstance(plain, dict) else ({}, not plain)


def _described(item: Any) -> Any:
    if isinstance(item, AirflowObject):
        return f"<a pickled {item.class_name}>"
    if isinstance(item, set | frozenset):
        return sorted(item, key=repr)
    return item.isoformat() if isinstance(item, date) else str(item)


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


def _untagged(flat: dict[str, Any]) -> Any:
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
