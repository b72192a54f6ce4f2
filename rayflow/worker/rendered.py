"""Rendered template fields, as short and masked JSON for people to read."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from rayflow.model.masking import Masker
from rayflow.sdk.data import Data
from rayflow.worker.output import storable

# In characters, for each field.
LONGEST_FIELD = 4096
DEEPEST = 20
CUT = "…"


def describe_fields(fields: Mapping[str, Any], masker: Masker) -> str:
    return msgspec.json.encode({name: _Shortener(masker).shorten(v, 0) for name, v in fields.items()}).decode()


class _Shortener:
    """Stops when its characters are spent, so a large argument costs no more than a small one."""

    __slots__ = ("_left", "_masker")

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._left = LONGEST_FIELD

    def shorten(self, value: Any, depth: int) -> Any:
        kind = type(value)
        self._left -= 8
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
                shown[self._text(key)] = self.shorten(item, depth + 1)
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
        text, room = self._masker.mask(text), max(self._left, 0)
        self._left -= len(text)
        return storable(text if len(text) <= room else text[:room] + CUT)
