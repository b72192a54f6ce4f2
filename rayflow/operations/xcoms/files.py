"""The files and folders in tasks' values, as people list and download them. Nothing is decoded or unpickled."""

import json
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

from rayflow.model.errors import NotFoundError
from rayflow.model.value_tags import STORED_NAME, STORED_PATH, STORED_PATH_MARK, TAG
from rayflow.operations.lookups import InstanceName, missing
from rayflow.operations.xcoms.values import find_xcom, whole_text
from rayflow.operations.xcoms.values import shown as shown_value
from rayflow.storage import packs
from rayflow.storage.files import Storage
from rayflow.storage.packs import Entry, StoredPath
from rayflow.storage.spills import unspilled
from rayflow.store.db.database import Connection

_TAR_TYPES = {"file": tarfile.REGTYPE, "folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}


def find_value(conn: Connection, storage: Storage, name: InstanceName, key: str) -> str:
    """Return the text of an XCom as it is shown."""
    return shown_value(key, unspilled(storage, find_xcom(conn, name, key).data))


def paths_in(storage: Storage, text: str) -> list[StoredPath]:
    """List the files and folders in a value, each once, in the order in which the value has them."""
    found: dict[StoredPath, None] = {}

    def note(flat: dict[str, Any]) -> dict[str, Any]:
        if flat.get(TAG) == STORED_PATH and (stored := as_stored_path(flat.get("value"))):
            found[stored] = None
        return flat

    if text.endswith('"has_files":true}'):
        text = whole_text(storage, text)
    if STORED_PATH_MARK in text:
        json.loads(text, object_hook=note)
    return list(found)


def as_stored_path(fields: Any) -> StoredPath | None:
    """Convert fields that a task wrote to a stored path, or return None if they could name anything else in storage."""
    with suppress(KeyError, TypeError, msgspec.ValidationError):
        stored = msgspec.convert([fields[name] for name in StoredPath._fields], StoredPath)
        return stored if STORED_NAME.fullmatch(stored.pack) else None
    return None


def numbered(paths: list[StoredPath], number: int) -> StoredPath:
    if number >= len(paths):
        raise NotFoundError(f"The value has no file or folder with the number {number}. It has {len(paths)}, from 0.")
    return paths[number]


def shown(name: str) -> str:
    """Escape a file's name, which need not be valid UTF-8 as a page and a URL must be."""
    return name.encode(errors="backslashreplace").decode()


def files_of(storage: Storage, stored: StoredPath, offset: int, limit: int) -> list[Entry]:
    files = (entry for entry in packs.read_entries(storage, stored) if entry.kind == "file")
    return list(islice(files, offset, offset + limit))


def find_file(storage: Storage, stored: StoredPath, path: str) -> Entry:
    """Find a file by its path as it is shown, which is empty for a stored path that is itself a file."""
    found = (one for one in packs.read_entries(storage, stored) if one.kind == "file" and shown(one.path) == path)
    return next(found, None) or missing("file", path, repr(shown(stored.name)))


def contents(storage: Storage, stored: StoredPath, entry: Entry) -> Iterator[bytes]:
    return packs.pieces(storage, stored, stored.contents_start + entry.offset, entry.size)


def archive(storage: Storage, stored: StoredPath) -> Iterator[bytes]:
    """Yield a folder as a tar file, which unlike a zip file keeps modes, links and any name."""
    piece = bytearray()
    for small in _archive_pieces(storage, stored):
        piece += small
        if len(piece) >= packs.PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


def _archive_pieces(storage: Storage, stored: StoredPath) -> Iterator[bytes]:
    # One pass over all the contents, so that small files do not take a request each.
    end = max(entry.offset + entry.size for entry in packs.read_entries(storage, stored))
    stream, position = packs.stream_of(packs.pieces(storage, stored, stored.contents_start, end)), 0
    for entry in packs.read_entries(storage, stored):
        member = tarfile.TarInfo(f"{stored.name}/{entry.path}")
        member.type, member.mode, member.linkname = _TAR_TYPES[entry.kind], entry.mode, entry.target
        member.size, member.mtime = entry.size, entry.modified_ns // 10**9
        yield member.tobuf(tarfile.PAX_FORMAT, "utf-8")
        if entry.size:
            stream.read(entry.offset - position)
            for done in range(0, entry.size, packs.PIECE_BYTES):
                yield stream.read(min(entry.size - done, packs.PIECE_BYTES))
            yield bytes(-entry.size % tarfile.BLOCKSIZE)
            position = entry.offset + entry.size
    yield bytes(2 * tarfile.BLOCKSIZE)
