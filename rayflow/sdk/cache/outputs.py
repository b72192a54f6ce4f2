"""The files and URLs that a result names. It can be reused only while those stay as the task left them."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from rayflow.model.protocol.work import Pushed
from rayflow.model.value_tags import STORED_NAME, TAG
from rayflow.sdk.cache.state import outside_files
from rayflow.sdk.cache.tracing.file_reads import FileReads
from rayflow.sdk.read_notes import Kind
from rayflow.sdk.values.encoding import inlined
from rayflow.storage.files import Storage
from rayflow.storage.pins import pin_values

_ABSOLUTE_TEXT = re.compile(r'(?<!\\)"/(?:[^"\\]|\\.){1,4096}"')
_REFERENCE = re.compile(rf'(?:"stored(?:_json)?","value"|"pack"):"({STORED_NAME.pattern})"')


def named_by(values: Iterable[Pushed], storage: Storage, files: FileReads) -> Iterator[tuple[Kind, str]]:
    for text in (inlined(value.data, storage) for value in values):
        if TAG in text:
            yield from _tagged_places(text)
        # Text that merely looks like a folder, such as "/", is not taken for one unless the task wrote there.
        for path in map(json.loads, set(_ABSOLUTE_TEXT.findall(text))):
            if files.is_outside(path) and (outside_files.size_of_file(path) is not None or files.has_written_in(path)):
                yield Kind.OUTSIDE_TREE, path


def _tagged_places(text: str) -> list[tuple[Kind, str]]:
    found: list[tuple[Kind, str]] = []

    def look_at(flat: dict[str, Any]) -> dict[str, Any]:
        kind, place = flat.get(TAG), flat.get("value")
        if kind == "path":
            found.append((Kind.OUTSIDE_TREE, flat["value"]))
        elif kind in ("file", "dir") and isinstance(place, str):
            found.append((Kind.DATA, json.dumps([kind == "dir", place, flat.get("conn_id")])))
        return flat

    json.loads(text, object_hook=look_at)
    return found


def pin_stored(values: Iterable[Pushed], storage: Storage) -> bool:
    """Keep what a result has in storage from `db clean`. Return whether all of that is still there."""
    try:
        texts = [text for value in values for text in (value.data, inlined(value.data, storage))]
    except FileNotFoundError:
        return False
    names = {name for text in texts for name in _REFERENCE.findall(text)}
    return not names or pin_values(storage, names)
