"""Values that pass between tasks, as JSON text. What JSON cannot hold is tagged, and comes back as it went in."""

import base64
import dataclasses
import io
import json
import math
import pkgutil
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

from rayflow.sdk.runtime import current_runtime
from rayflow.settings import settings
from rayflow.storage.files import Storage

TAG = "__rayflow__"
# Python refuses to convert much longer integers to and from decimal text.
LONGEST_INT_BITS = 10_000
# Anything bigger goes to storage.
LARGEST_PICKLE = 64 * 1024
LARGEST_TEXT = 2**20

PLAIN_KINDS = frozenset(
    {"bytes", "date", "datetime", "dict", "float", "frozenset", "pendulum", "set", "stored_json", "time", "timedelta"}
    | {"tuple", "zoned"}
)
# Whether this process has decoded anything else, whose loading or use may have run any code.
has_built_objects = False

_target: ContextVar[Storage | None] = ContextVar("storage", default=None)

# Escaping everything but ASCII keeps NULs and lone surrogates, which Postgres refuses, out of the text.
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(value: Any) -> str:
    """During an attempt, whatever is big goes to storage, and the text refers to it."""
    text = encode_whole(value, _storage())
    if len(text) <= LARGEST_TEXT or (storage := _storage()) is None:
        return text
    from rayflow.sdk import blobs

    storage.write(name := blobs.new_name(), [text.encode()])
    return _dumps(_tagged("stored_json", name) | blobs.outline(value) | {"bytes": len(text)})


def encode_parts(whole: Mapping[str, Any], parts: Mapping[str, str]) -> str:
    """As `encode`, given its items already encoded, so that what is big is not stored a second time."""
    text = "{" + ",".join(f"{_dumps(key)}:{part}" for key, part in parts.items()) + "}"
    is_plain = type(whole) is dict and TAG not in whole and all(type(key) is str for key in whole)
    return text if is_plain and len(text) <= LARGEST_TEXT else encode(whole)


def encode_whole(value: Any, storage: Storage | None = None) -> str:
    token = _target.set(storage)
    try:
        return _dumps(_flatten(value))
    except RecursionError:
        # A value that contains itself has no JSON form.
        return _dumps(_pickled(value))
    finally:
        _target.reset(token)


def decode(text: str, storage: Storage | None = None) -> Any:
    if TAG not in text:
        return json.loads(text)
    token = _target.set(storage or _target.get())
    try:
        return json.loads(text, object_hook=_untag)
    finally:
        _target.reset(token)


def is_stored_json(text: str) -> bool:
    return text.startswith(f'{{"{TAG}":"stored_json"')


def inlined(text: str, storage: Storage) -> str:
    """The same value, with its JSON in place of a reference to that."""
    return storage.read(json.loads(text)["value"]).decode() if is_stored_json(text) else text


def is_plain_collection(text: str) -> bool:
    """Whether `EncodedItems` can split it without building anything."""
    return text.startswith(("[", f'{{"{TAG}":"tuple"')) or (text.startswith("{") and not text.startswith(f'{{"{TAG}"'))


def _storage() -> Storage | None:
    storage: Storage | None = _target.get() or getattr(current_runtime(), "storage", None)
    return storage


def _source() -> Storage:
    return _storage() or Storage(settings().storage_url)


class EncodedItems:
    """The items of an encoded collection, parsed once. Each read gives a new copy of one item."""

    def __init__(self, text: str) -> None:
        flat = json.loads(text)
        if isinstance(flat, dict) and flat.get(TAG) == "stored_json":
            flat = json.loads(_source().read(flat["value"]))
        if isinstance(flat, dict) and flat.get(TAG) == "tuple":
            flat = flat["value"]  # So that each instance loads only its own item.
        if isinstance(flat, dict) and TAG in flat:
            whole = _rebuild(flat)
            self._items = [_flatten(item) for item in (whole.items() if isinstance(whole, dict) else _ordered(whole))]
        elif isinstance(flat, dict):
            self._items = [_tagged("tuple", list(pair)) for pair in flat.items()]
        else:
            self._items = flat

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Any:
        return _rebuild(self._items[index])


def _ordered(items: Any) -> Any:
    """A set's own order differs between processes, and every worker must agree on which item has which index."""
    return sorted(items, key=encode_whole) if isinstance(items, set | frozenset) else items


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {TAG: kind, "value": value}


def _flatten(value: Any) -> Any:
    # Exact types only: a subclass must come back as that subclass.
    kind = type(value)
    if kind is str or kind is bool or value is None:
        return value
    if kind is int and value.bit_length() < LONGEST_INT_BITS:
        return value
    if kind is float:
        return value if math.isfinite(value) else _tagged("float", repr(value))
    if kind is list:
        return [_flatten(item) for item in value]
    if kind is dict:
        if TAG not in value and all(type(key) is str for key in value):
            return {key: _flatten(item) for key, item in value.items()}
        return _tagged("dict", [[_flatten(key), _flatten(item)] for key, item in value.items()])
    if kind in (tuple, set, frozenset):
        return _tagged(kind.__name__, [_flatten(item) for item in _ordered(value)])
    return _readable(value) or _pickled(value)


def _readable(value: Any) -> dict[str, Any] | None:
    """A form that people can read in the UI, and that outlasts changes to the code."""
    kind = type(value)
    if kind is bytes and len(value) <= LARGEST_PICKLE:
        return _tagged("bytes", base64.b64encode(value).decode())
    if kind is Decimal:
        return _tagged("decimal", str(value))
    if kind is timedelta:
        return _tagged("timedelta", [value.days, value.seconds, value.microseconds])
    if kind is date or (kind is time and value.tzinfo is None):
        return _tagged(kind.__name__, value.isoformat())
    if kind is datetime and type(value.tzinfo) in (type(None), timezone):
        return _tagged("datetime", value.isoformat())
    if kind is datetime and type(value.tzinfo) is ZoneInfo and value.tzinfo.key:
        return _tagged("zoned", [value.replace(tzinfo=None).isoformat(), value.tzinfo.key, value.fold])
    if kind.__module__ == "pendulum.datetime" and isinstance(value.tzinfo, ZoneInfo):
        return _tagged("pendulum", [value.isoformat(), value.tzinfo.key])
    if kind.__module__ == "numpy" and value.__class__.__name__.startswith(("int", "uint", "bool", "float")):
        number = value.item()
        if type(number) in (int, bool, float):
            return _tagged("numpy", [kind.__name__, _flatten(number)])
    if dataclasses.is_dataclass(kind) and _is_importable(kind) and kind.__bases__ == (object,):
        state = getattr(value, "__dict__", None) or {f.name: getattr(value, f.name) for f in dataclasses.fields(kind)}
        return _tagged("dataclass", [kind.__module__, kind.__name__, _flatten(state)])
    return None


def _is_importable(kind: type) -> bool:
    return kind.__module__ != "__main__" and getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind


def _pickled(value: Any) -> dict[str, Any]:
    from rayflow.sdk import blobs

    pickled = blobs.Pickled(value)
    if pickled.size > LARGEST_PICKLE and (storage := _target.get()):
        storage.write(name := blobs.new_name(), pickled.chunks())
        return _tagged("stored", name) | blobs.outline(value) | {"bytes": pickled.size}
    return _tagged("pickle", base64.b64encode(b"".join(pickled.chunks())).decode()) | blobs.outline(value)


def _unpickled(data: str) -> Any:
    from rayflow.sdk import blobs

    return blobs.unpickle(io.BytesIO(base64.b64decode(data)))


def _stored(name: str) -> Any:
    from rayflow.sdk import blobs

    with _source().open(name) as file:
        return blobs.unpickle(file)


def _pendulum(moment: str, zone: str) -> datetime:
    import pendulum

    return pendulum.instance(datetime.fromisoformat(moment).astimezone(UTC)).in_timezone(zone)


def _dataclass(module: str, name: str, state: dict[str, Any]) -> Any:
    __import__(module)
    instance = object.__new__(getattr(sys.modules[module], name))
    for field, value in state.items():
        object.__setattr__(instance, field, value)
    return instance


_READERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "dict": dict,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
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
    "pickle": _unpickled,
    "stored": _stored,
    "stored_json": lambda name: decode(_source().read(name).decode()),
}


def _untag(mapping: dict[str, Any]) -> Any:
    global has_built_objects
    if TAG not in mapping:
        return mapping
    has_built_objects = has_built_objects or mapping[TAG] not in PLAIN_KINDS
    return _READERS[mapping[TAG]](mapping["value"])


def _rebuild(flat: Any) -> Any:
    if type(flat) is list:
        return [_rebuild(item) for item in flat]
    if type(flat) is dict:
        return _untag({key: _rebuild(item) for key, item in flat.items()})
    return flat
