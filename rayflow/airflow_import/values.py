"""XComs and confs, from the forms in which Airflow stores them into Rayflow's."""

import json
import re
from datetime import date
from typing import Any, NamedTuple

import msgspec

from rayflow.airflow_import.pickles import is_pickle, read_pickle
from rayflow.model.value_tags import TAG
from rayflow.sdk.values.airflow_objects import PICKLED, AirflowObject
from rayflow.sdk.values.airflow_tags import untagged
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
    if type(stored) is str:
        text = stored
    elif isinstance(stored, bytes | memoryview) and is_pickle(stored):
        return _encoded(read_pickle(bytes(stored)))
    else:
        text = json_text(stored)
    try:
        if not _MAY_BE_TAGGED.search(text):
            value = _decode(text)
            return Value(text, len(value) if type(value) in COLLECTIONS else None)
    except (ValueError, RecursionError):
        pass  # It may have NaN, or half a surrogate pair.
    try:
        return _encoded(json.loads(text, object_hook=untagged))
    except json.JSONDecodeError:
        # An XCom backend of Airflow 2 may store any bytes, and needs them back as they were.
        if isinstance(stored, bytes | memoryview):
            return _encoded(bytes(stored))
    except (ValueError, TypeError, RecursionError):
        pass
    return _encoded(text)._replace(is_whole=False)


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
