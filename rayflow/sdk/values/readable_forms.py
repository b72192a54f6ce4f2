"""The objects that are stored in a form which people can read, and which outlasts changes to the code."""

import base64
import copyreg
import dataclasses
import pkgutil
import sys
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from types import MemberDescriptorType
from typing import Any
from zoneinfo import ZoneInfo

from rayflow.sdk.values import airflow_objects
from rayflow.stable_names import locate, stable_name

LONGEST_BYTES = 64 * 1024
PICKLING_HOOKS = (
    *("__new__", "__reduce__", "__reduce_ex__"),
    *("__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__"),
)


def readable_form(value: Any) -> tuple[str, Any] | None:
    """Return the value's kind, and the plain data that `READERS` makes it from. None if that would lose anything."""
    kind = type(value)
    if kind is bytes and len(value) <= LONGEST_BYTES:
        return "bytes", base64.b64encode(value).decode()
    if kind is Decimal:
        return "decimal", str(value)
    if kind is timedelta:
        return "timedelta", [value.days, value.seconds, value.microseconds]
    if kind is date or (kind in (time, datetime) and not value.fold and _is_only_an_offset(value.tzinfo)):
        return kind.__name__, value.isoformat()
    if kind is datetime and type(value.tzinfo) is ZoneInfo and value.tzinfo.key:
        return "zoned", [value.replace(tzinfo=None).isoformat(), value.tzinfo.key, value.fold]
    if kind.__module__ == "pendulum.datetime" and isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key:
        return "pendulum", [value.isoformat(), value.tzinfo.key, value.fold]
    if kind.__module__ == "numpy" and kind.__name__.startswith(("int", "uint", "bool", "float")):
        return ("numpy", [kind.__name__, number]) if type(number := value.item()) in (int, bool, float) else None
    if kind is airflow_objects.AirflowObject:
        return "airflow", [value.class_name, value.version, value.data]
    if dataclasses.is_dataclass(kind) and _is_only_its_attributes(kind):
        state: Any = object.__getstate__(value)
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        return "dataclass", [*stable_name(kind.__module__, kind.__name__), {**(attributes or {}), **(slots or {})}]
    return None


def _is_only_an_offset(zone: Any) -> bool:
    return zone is None or (type(zone) is timezone and zone.tzname(None) == timezone(zone.utcoffset(None)).tzname(None))


def _is_only_its_attributes(kind: type) -> bool:
    """Return whether a reader can import the class, and pickle would do no more than copy what its instance holds."""
    if kind.__module__ == "__main__" or getattr(sys.modules.get(kind.__module__), kind.__name__, None) is not kind:
        return False
    # A frozen dataclass with slots is given hooks that do just that.
    hooks = (vars(kind)[name] for name in PICKLING_HOOKS if name in vars(kind))
    has_own_hook = any(getattr(hook, "__module__", None) != "dataclasses" for hook in hooks)
    return kind.__bases__ == (object,) and not has_own_hook and kind not in copyreg.dispatch_table


def _pendulum(moment: str, zone: str, fold: int | None = None) -> datetime:
    import pendulum

    written = datetime.fromisoformat(moment)
    if fold is None:  # As 0.1.0 stored it.
        return pendulum.instance(written.astimezone(UTC)).in_timezone(zone)
    return pendulum.DateTime(*written.timetuple()[:6], written.microsecond, pendulum.timezone(zone), fold=fold)


def _dataclass(module: str, name: str, state: dict[str, Any]) -> Any:
    module, name = locate(module, name)
    __import__(module)
    instance = object.__new__(kind := getattr(sys.modules[module], name))
    for field, value in state.items():
        if isinstance(slot := vars(kind).get(field), MemberDescriptorType):
            slot.__set__(instance, value)
        else:
            vars(instance)[field] = value
    return instance


READERS: dict[str, Callable[..., Any]] = {
    "bytes": base64.b64decode,
    "decimal": Decimal,
    "timedelta": lambda parts: timedelta(*parts),
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "datetime": datetime.fromisoformat,
    "zoned": lambda parts: datetime.fromisoformat(parts[0]).replace(tzinfo=ZoneInfo(parts[1]), fold=parts[2]),
    "pendulum": lambda parts: _pendulum(*parts),
    "numpy": lambda parts: pkgutil.resolve_name(f"numpy:{parts[0]}")(parts[1]),
    "dataclass": lambda parts: _dataclass(*parts),
    "airflow": lambda parts: airflow_objects.build(*parts),
}
