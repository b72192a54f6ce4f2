"""The format of files that are values, and reading it.

All the paths in one value make one pack, so that thousands of small files cost no more requests than one large file.
A pack is a run of bytes, kept in storage as parts of equal size that travel in parallel. Each path has a stretch of it:
a listing, with one line of JSON for each entry, and then the contents of its files in the same order.
"""

import io
import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from rayflow.model.errors import NotFoundError
from rayflow.storage.files import Storage

PART_BYTES = 8 * 2**20
# A file system can share blocks between copies only if both start on a block.
BLOCK_BYTES = 4096
PIECE_BYTES = 4 * 2**20


class Entry(NamedTuple):
    # From the top, whose own path is empty. A folder comes before what is in it.
    path: str
    kind: Literal["file", "folder", "link"]
    mode: int = 0
    size: int = 0
    modified_ns: int = 0
    # Where a link points.
    target: str = ""
    # Of a file's contents, from the start of all contents.
    offset: int = 0


class StoredPath(NamedTuple):
    """What a value holds in place of a file or a folder."""

    pack: str
    name: str
    is_folder: bool
    files: int
    bytes: int
    listing_start: int
    listing_end: int
    contents_start: int


class Span(NamedTuple):
    """The bytes that a stretch has in one part."""

    part: int
    in_part: int
    in_stretch: int
    size: int


def part_name(pack: str, part: int) -> str:
    return f"{pack}-{part}"


def spans(start: int, size: int) -> Iterator[Span]:
    done = 0
    while done < size:
        part, in_part = divmod(start + done, PART_BYTES)
        yield Span(part, in_part, done, count := min(size - done, PART_BYTES - in_part))
        done += count


def listing_of(entries: Iterable[Entry]) -> bytes:
    return "".join(f"{json.dumps(entry, separators=(',', ':'))}\n" for entry in entries).encode()


def entries_in(lines: Iterable[bytes]) -> Iterator[Entry]:
    return (Entry(*json.loads(line)) for line in lines)


def gone(stored: StoredPath) -> NotFoundError:
    return NotFoundError(f"The contents of {stored.name!r} are gone from storage. Run the task that made it again.")


def read_entries(storage: Storage, stored: StoredPath) -> Iterator[Entry]:
    """Yield a stored path's entries. Only as much of the listing is read as is used."""
    listing = pieces(storage, stored, stored.listing_start, stored.listing_end - stored.listing_start)
    return entries_in(stream_of(listing))


def pieces(storage: Storage, stored: StoredPath, start: int, size: int) -> Iterator[bytes]:
    for span in spans(start, size):
        name, end = part_name(stored.pack, span.part), span.in_part + span.size
        for first in range(span.in_part, end, PIECE_BYTES):
            last = min(first + PIECE_BYTES, end)
            try:
                piece = storage.read(name, first, last)
            except FileNotFoundError:
                raise gone(stored) from None
            if len(piece) != last - first:
                raise gone(stored)
            yield piece


def stream_of(chunks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Chunks(chunks))


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
