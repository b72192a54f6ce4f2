"""Encoding a value for the record. No file is stored for it, and what came from storage keeps its reference."""

import base64
from typing import Any

from rayflow.sdk.secrets.masking import hide_in_objects
from rayflow.sdk.values import encoding
from rayflow.sdk.values.encoding import _dumps, _file, _Flattener, _NotATree, _tagged

LARGEST = 16 << 20


class TooLarge(Exception):
    pass


def note_origins() -> None:
    """Remember from now on what each decoded file or pickle was made from."""
    encoding.origins = {}


def forget_origins() -> None:
    encoding.origins = None


def describe(value: Any) -> str:
    """Return text that decodes to the value."""
    if type(value) is int and value.bit_length() < 64:
        return str(value)
    try:
        flat = _Describer().flatten(value, 0)
    except _NotATree:
        flat = _Describer().pickle(value, is_whole=True)
    if len(text := _dumps(flat)) > LARGEST:
        raise TooLarge
    return text


class _Describer(_Flattener):
    def flatten(self, value: Any, depth: int) -> Any:
        if encoding.origins and (origin := encoding.origins.get(id(value))):
            return self._as_it_came(origin[1])
        return super().flatten(value, depth)

    def _as_it_came(self, tagged: dict[str, Any]) -> dict[str, Any]:
        """Encode again the files within a tagged value, which were decoded before it."""
        if "files" in tagged:
            return tagged | {"files": [self.flatten(file, 1) for file in tagged["files"]]}
        return tagged | {"value": self.flatten(tagged["value"], 1)}

    def pickle(self, value: Any, *, is_whole: bool) -> dict[str, Any]:
        from rayflow.sdk.values import pickles

        pickled = pickles.Pickled(value, as_file=lambda one: _file(one) and self.flatten(one, 1))
        if pickled.size > LARGEST:
            raise TooLarge
        hide_in_objects(pickled.objects())
        facts = pickles.outline(value) | ({"files": pickled.files} if pickled.files else {})
        return _tagged("pickle", base64.b64encode(b"".join(pickled.chunks())).decode()) | facts
