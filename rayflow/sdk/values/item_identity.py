"""Telling a mapped task's items apart by what they are, so that saved state follows an item and not its index."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rayflow.model.value_tags import STORED_NAME, STORED_PATH, TAG
from rayflow.sdk.runtime import task_runtime
from rayflow.storage import packs

DEEPEST = 12
# In a default `repr`. It differs in each process.
ADDRESS = re.compile(r" at 0x[0-9a-f]+")
# Beyond this, files count by their names and sizes, as data at a URL counts by that.
SAMPLED_BYTES = 4 << 20


def identity_of_encoded(items: Sequence[Any], index: int) -> str:
    """Return the identity of an item of a task's value, given as JSON's types."""
    return _identity(json.dumps(items[index], sort_keys=True), items, index)


def identity_of_text(texts: Sequence[str], index: int) -> str:
    """Return the identity of one of several encoded values."""
    return _identity(texts[index], texts, index)


def _identity(text: str, items: Sequence[Any], index: int) -> str:
    """Return the identity of an item with this text. Equal items are numbered in order."""
    if not STORED_NAME.search(text):
        return f"{items[:index].count(items[index])} {text}"
    # Names in storage are random, and reading all the items to find the equal ones would take too long.
    return f"at {index} {json.dumps(json.loads(text, object_hook=_by_contents), sort_keys=True)}"


def _by_contents(flat: dict[str, Any]) -> Any:
    storage, digest = task_runtime().storage, hashlib.sha256()
    if flat.get(TAG) == STORED_PATH:
        path = packs.StoredPath(**flat["value"])
        for piece in packs.pieces(storage, path, path.contents_start, min(path.bytes, SAMPLED_BYTES)):
            digest.update(piece)
        return [path.name, path.files, path.bytes, digest.hexdigest()]
    if flat.get(TAG) in ("stored", "stored_json"):
        with storage.open(flat["value"]) as file:
            while piece := file.read(SAMPLED_BYTES):
                digest.update(piece)
        return flat | {"value": digest.hexdigest()}
    return flat


def identity_of_written(items: list[Any], index: int) -> str:
    """Return the identity of an item in the DAG file. Only plain data can be compared with the items before it."""
    place = f"at {index}"
    with suppress(TypeError, ValueError):
        json.dumps(items[index], allow_nan=False)
        place = str(items[:index].count(items[index]))
    return f"{place} {describe(items[index])}"


def describe(value: Any, depth: int = DEEPEST) -> str:
    """Describe a value in a text that is the same in every process, as a pickle is not."""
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
