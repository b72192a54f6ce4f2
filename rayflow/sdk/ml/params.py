"""A task's params: its plain arguments, which are recorded without being asked, and what it logs."""

import argparse
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from enum import Enum
from itertools import islice
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

from rayflow.model.masking import MASK, Masker, Redactor
from rayflow.model.masking.names import is_secret
from rayflow.model.records import DEEPEST, LONGEST_NAME, Records, check_name
from rayflow.sdk.files.data import Data
from rayflow.sdk.ml.metrics import masked_name
from rayflow.sdk.runtime import RunningAttempt, running

MOST_PARAMS = 1000
# In characters: of one value, and of all an attempt's names and values.
LONGEST_VALUE, LONGEST_IN_ALL = 1000, 128_000
# Anything larger is data, and not a setting.
MOST_MEMBERS, MOST_ITEMS = 300, 64
# The arguments leave most of the room to `log_params`.
MOST_ARGUMENTS, LONGEST_ARGUMENTS = 500, 32_000
LONGEST_SECRET = 16_384
NOT_PLAIN: Any = object()


def log_params(params: Any) -> None:
    """Record settings by name, from a dict, a dataclass or an `argparse.Namespace`.

    Nested ones get names such as `optimizer.lr`. Outside a task it does nothing, so scripts still run.
    """
    if (members := _members(params, is_asked=True)) is None:
        raise TypeError(f"log_params takes a dict, a dataclass or a Namespace, not {params!r:.80}")
    leaves = list(islice(_leaves(members, "", 1, is_asked=True), MOST_PARAMS + 1))
    for name, _ in leaves:
        check_name("A param's name", name)
    if not running:
        return
    attempt = running[-1]
    masker, known = attempt.runtime.storage.masker(), attempt.records.params
    new = {masked_name(name, masker): _masked(value, masker) for name, value in leaves}
    whole = known | new
    if len(whole) > MOST_PARAMS or sum(map(_size, whole.items())) > LONGEST_IN_ALL:
        raise ValueError(
            f"A task can have {MOST_PARAMS:,} params, of {LONGEST_IN_ALL:,} characters in all. "
            "Use log_metrics for what changes, and log_artifact for what is large."
        )
    if changed := {name: value for name, value in new.items() if repr(known.get(name, NOT_PLAIN)) != repr(value)}:
        attempt.record(Records(params=changed))


def record_arguments(attempt: RunningAttempt, arguments: Mapping[str, Any]) -> None:
    """Record those of a task's arguments that are plain, as far as there is room."""
    masker, params, room = attempt.runtime.storage.masker(), dict[str, Any](), LONGEST_ARGUMENTS
    for argument in arguments.items():
        leaves = list(islice(_leaves([argument], "", 1, is_asked=False), MOST_MEMBERS + 1))
        for name, value in leaves if len(leaves) <= MOST_MEMBERS else ():
            if value is NOT_PLAIN or len(name) > LONGEST_NAME or not name.isprintable():
                continue
            param = masked_name(name, masker), _masked(value, masker)
            if len(params) < MOST_ARGUMENTS and (size := _size(param)) <= room:
                params[param[0]], room = param[1], room - size
    if params:
        attempt.record(Records(params=params))


def _leaves(
    members: Iterable[tuple[Any, Any]], prefix: str, depth: int, *, is_asked: bool
) -> Iterator[tuple[str, Any]]:
    for key, value in members:
        name = f"{prefix}{key}"
        plain = _plain(value, is_asked=is_asked)
        # A DataFrame has `to_dict` as a config does, but its cells are not settings.
        may_be_config = plain is NOT_PLAIN and depth < DEEPEST and not hasattr(type(value), "__array__")
        inner = _members(value, is_asked=is_asked) if may_be_config else None
        # A name is judged by what would be shown under it.
        if is_secret(key, plain if plain is not NOT_PLAIN else dict(inner or ()) or value):
            yield name, MASK
        elif inner:
            yield from _leaves(inner, f"{name}.", depth + 1, is_asked=is_asked)
        else:
            yield name, str(value) if plain is NOT_PLAIN and is_asked else plain


def _members(value: Any, *, is_asked: bool) -> list[tuple[Any, Any]] | None:
    """Return the named parts of a config, or None if it is not one. Unasked, nothing is read that may be lazy."""
    kind = type(value)
    members: Iterable[tuple[Any, Any]]
    if issubclass(kind, dict):
        # Not its own method, by which a run's conf would count as read.
        members = dict.items(value)
    elif issubclass(kind, Mapping) and (is_asked or kind.__module__.startswith("omegaconf.")):
        members = value.items()
    elif dataclasses.is_dataclass(kind):
        members = ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(kind) if field.repr)
    elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
        members = zip(value._fields, value, strict=True)
    elif hasattr(kind, "__attrs_attrs__"):
        members = ((field.name, getattr(value, field.name, None)) for field in value.__attrs_attrs__ if field.repr)
    elif hasattr(kind, "model_fields"):
        members = ((name, getattr(value, name, None)) for name, field in type(value).model_fields.items() if field.repr)
    elif issubclass(kind, argparse.Namespace | SimpleNamespace):
        members = vars(value).items()
    elif is_asked and callable(getattr(kind, "to_dict", None)):
        members = value.to_dict().items()
    else:
        return None
    found = list(islice(members, (MOST_PARAMS if is_asked else MOST_MEMBERS) + 1))
    return found if is_asked or len(found) <= MOST_MEMBERS else None


def _plain(value: Any, *, is_asked: bool, depth: int = 0) -> Any:
    """Return a scalar or a short list of them as JSON holds it, or else `NOT_PLAIN`."""
    # By type, since a proxy would fetch its value to answer `isinstance`.
    kind = type(value)
    if value is None or kind is bool or kind is str:
        return value
    if issubclass(kind, Enum):
        return str(value.value) if issubclass(kind, str) else value.name
    if issubclass(kind, int):
        return int(value) if value.bit_length() < 64 else (str(value) if value.bit_length() < 1000 else NOT_PLAIN)
    if issubclass(kind, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if kind in (list, tuple, set, frozenset) or kind.__name__ in ("ListConfig", "Size"):
        if len(value) > MOST_ITEMS or depth >= 2:
            return NOT_PLAIN
        items = [_plain(item, is_asked=is_asked, depth=depth + 1) for item in value]
        if any(item is NOT_PLAIN for item in items):
            return NOT_PLAIN
        return sorted(items, key=repr) if kind in (set, frozenset) else items
    if hasattr(kind, "tolist") and (shape := getattr(value, "shape", None)) is not None:
        is_small = len(shape) == 0 or (is_asked and math.prod(shape) <= MOST_ITEMS)
        number = value.tolist() if is_small else value
        return NOT_PLAIN if type(number) is kind else _plain(number, is_asked=is_asked, depth=depth)
    return _named(value)


def _named(value: Any) -> Any:
    """Return the text that stands for a date, a path or a class, or else `NOT_PLAIN`."""
    kind = type(value)
    if issubclass(kind, date | time):
        return value.isoformat()
    if issubclass(kind, Data):
        return str(value.url)
    if issubclass(kind, type | FunctionType | BuiltinFunctionType):
        return value.__name__
    if issubclass(kind, PurePath):
        # The place of the copy of another task's file says nothing, and differs for each attempt.
        is_copy = running and PurePath(value).is_relative_to(running[-1].runtime.scratch_folder())
        return NOT_PLAIN if is_copy else str(value)
    if issubclass(kind, str | timedelta | range) or kind.__name__ in ("Decimal", "UUID", "dtype", "device"):
        return str(value)
    return NOT_PLAIN


def _masked(value: Any, masker: Masker) -> Any:
    if type(value) is list:
        return [_masked(item, masker) for item in Redactor(masker).value(value)]
    if type(value) is not str:
        return Redactor(masker).value(value) if masker.has_secrets else value
    # Masked before it is cut, or half a secret could show.
    text = Redactor(masker).value(value[: LONGEST_VALUE + LONGEST_SECRET])
    text = text.encode(errors="replace").decode().replace("\0", "?")
    return text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}…"


def _size(param: tuple[str, Any]) -> int:
    return len(param[0]) + len(str(param[1]))
