"""Telling a mapped task's items apart by what they are, so that saved state follows an item and not its index."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

DEEPEST = 12
ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def identity_among(forms: Sequence[Any], index: int) -> str:
    """`forms` has the items as plain data. Equal ones are numbered in order."""
    return f"{forms[:index].count(forms[index])} {forms[index]!r}"


def describe(value: Any, depth: int = DEEPEST) -> str:
    """For an item that is written in the DAG file: a text that is the same in every process, as a pickle is not."""
    kind = type(value)
    if kind in (str, int, float):
        return repr(value)
    if hasattr(value, "__qualname__") or not depth:
        return str(getattr(value, "__qualname__", kind.__qualname__))
    if isinstance(value, Mapping):
        parts = sorted(describe(pair, depth - 1) for pair in value.items())
    elif isinstance(value, set | frozenset):
        parts = sorted(describe(item, depth - 1) for item in value)
    elif isinstance(value, list | tuple):
        parts = [describe(item, depth - 1) for item in value]
    elif dataclasses.is_dataclass(value):
        parts = [describe(getattr(value, field.name, None), depth - 1) for field in dataclasses.fields(value)]
    elif kind.__repr__ is object.__repr__:  # type: ignore[comparison-overlap]
        parts = [describe(getattr(value, "__dict__", None), depth - 1)]
    elif hasattr(value, "tolist"):  # The text of a large array leaves out its middle.
        parts = [describe(value.tolist(), depth - 1)]
    else:
        parts = [ADDRESS.sub("", repr(value))]
    return f"{kind.__qualname__}({', '.join(parts)})"
