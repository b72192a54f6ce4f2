"""Rendered template fields, as short and masked JSON for people to read."""

import math
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

from rayflow.model.masking import MASK, Masker, Redactor
from rayflow.model.masking.names import is_secret
from rayflow.sdk.files.data import Data
from rayflow.worker.reporting.output import storable

# In characters, for each field.
LONGEST_FIELD = 4096
MOST_FIELDS = 100
DEEPEST = 20
LONGEST_SECRET = 16_384
MOST_UNDER_A_NAME = 20
CUT = "…"


def describe_fields(fields: Mapping[str, Any], masker: Masker, found: set[str]) -> str:
    """Write rendered fields as short JSON, and add the secrets that it masks to `found`."""
    shown = {name: _Shortener(masker, found).shorten(value, 0, name) for name, value in fields.items()}
    return msgspec.json.encode(dict(islice(shown.items(), MOST_FIELDS))).decode()


class _Shortener:
    """Shortens values until its characters are spent, so a large argument costs no more than a small one."""

    __slots__ = ("_found", "_left", "_masker")

    def __init__(self, masker: Masker, found: set[str]) -> None:
        self._masker, self._found = masker, found
        self._left = LONGEST_FIELD

    def shorten(self, value: Any, depth: int, name: object = None) -> Any:
        kind = type(value)
        self._left -= 8
        if name is not None and is_secret(name, value):
            with suppress(RecursionError):
                (redactor := Redactor()).value(value, name)
                self._found.update(islice(redactor.found, MOST_UNDER_A_NAME))
            return MASK
        if value is None or kind is bool:
            return value
        if (kind is int and value.bit_length() < 64) or (kind is float and math.isfinite(value)):
            return value
        if depth >= DEEPEST:
            return CUT
        if isinstance(value, dict):
            shown: dict[str, Any] = {}
            for key, item in value.items():
                if self._left <= 0:
                    return shown | {CUT: CUT}
                shown[self._text(key)] = self.shorten(item, depth + 1, key)
            return shown
        if isinstance(value, list | tuple):
            items: list[Any] = []
            for item in value:
                if self._left <= 0:
                    return [*items, CUT]
                items.append(self.shorten(item, depth + 1))
            return items
        return self._text(value)

    def _text(self, value: Any) -> str:
        try:
            # Its `str` would fetch it.
            text = repr(value) if isinstance(value, Data) else str(value)
        except Exception:
            text = f"<{type(value).__name__}>"
        # Masked before it is cut, or half a secret could show.
        room = max(self._left, 0)
        text = self._masker.mask(text[: room + LONGEST_SECRET], self._found)
        self._left -= len(text)
        return storable(text if len(text) <= room else text[:room] + CUT)
