"""Attempts' logs. A running attempt's log grows in segments; one whole file replaces them when it ends.

Every segment but the last is full, and the last is written again as it grows. So an offset says which file has it, and
following a log needs no listing.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count, islice
from typing import NamedTuple

from rayflow.storage.files import TRANSFERS, Storage

# Stored logs are read by it, so it cannot change. An object store is sent half of it with the average write.
SEGMENT_BYTES = 256 * 1024


class Stretch(NamedTuple):
    name: str
    start: int
    end: int


class GrowingLog:
    """Writes the log of a running attempt."""

    def __init__(self, storage: Storage, attempt_id: int) -> None:
        self._storage, self._attempt_id = storage, attempt_id
        # The segment that is not full, and what it has so far.
        self._number, self._text = 0, b""
        self._marked = 0

    def append(self, text: bytes) -> None:
        """Add to the log, with one request for each segment that grows. If it raises, it can be repeated."""
        storage, attempt_id = self._storage, self._attempt_id
        text, written, last = self._text + text, len(self._text), self._number
        for last, start in enumerate(range(0, len(text), SEGMENT_BYTES), self._number):
            storage.extend(_segment(attempt_id, last), text[start : start + SEGMENT_BYTES], 0 if start else written)
        if last > self._marked:
            storage.write(_marker(attempt_id), [str(last).encode()])
            self._marked = last
        full = len(text) // SEGMENT_BYTES
        self._number, self._text = self._number + full, text[full * SEGMENT_BYTES :]


def write_whole(storage: Storage, attempt_id: int, read: Callable[[], Iterable[bytes]]) -> None:
    """Write the log of an attempt that has ended. After an outage, `read` is asked for it again."""
    storage.write_with(_whole(attempt_id), lambda file: sum(map(file.write, read())))


def retire_segments(storage: Storage, attempt_id: int) -> None:
    """Remove a log's segments, joining them first if there is no whole file.

    A short log travels in its outcome, which may never arrive. So what was shipped of it stays too.
    """
    if not _has(storage, _whole(attempt_id)) and (size := _size_so_far(storage, attempt_id)):
        write_whole(storage, attempt_id, lambda: _read_so_far(storage, attempt_id, 0, size))
    storage.remove_folder(_folder(attempt_id))


def log_size(storage: Storage, attempt_id: int) -> int:
    whole = _whole(attempt_id)
    size = 0 if _has(storage, whole) else _size_so_far(storage, attempt_id)
    # The whole may have replaced the segments meanwhile.
    return size or (storage.size(whole) if _has(storage, whole) else 0)


def read_log(storage: Storage, attempt_id: int, offset: int, limit: int) -> bytes:
    """Read up to `limit` bytes from `offset`, of a log that was too long to keep in its attempt's row."""
    end = offset + limit
    with suppress(FileNotFoundError):
        return storage.read(_whole(attempt_id), offset, end)
    return b"".join(_read_so_far(storage, attempt_id, offset, end))


def _size_so_far(storage: Storage, attempt_id: int) -> int:
    last = int(_read_if_there(storage, _marker(attempt_id), 0, None) or 0)
    with suppress(FileNotFoundError):
        if last or _has(storage, _segment(attempt_id, 0)):
            return last * SEGMENT_BYTES + storage.size(_segment(attempt_id, last))
    return max((start + size for start, size in _released_parts(storage, attempt_id).items()), default=0)


def _read_so_far(storage: Storage, attempt_id: int, start: int, end: int) -> Iterator[bytes]:
    """Yield a running attempt's log, from `start` until `end` or as far as it goes."""
    segments = (
        (_segment(attempt_id, one), one * SEGMENT_BYTES, SEGMENT_BYTES) for one in count(start // SEGMENT_BYTES)
    )
    pieces = _read_stretches(storage, _stretches(segments, start, end))
    if (first := next(pieces, None)) is not None:
        yield first
        yield from pieces
        return
    parts = ((_part(attempt_id, offset), offset, size) for offset, size in _released_parts(storage, attempt_id).items())
    yield from _read_stretches(storage, _stretches(parts, start, end))


def _stretches(files: Iterable[tuple[str, int, int]], start: int, end: int) -> Iterator[Stretch]:
    """Yield what to read of each file, up to any gap. A file is given by its name, its offset and its size."""
    for name, offset, size in files:
        if offset > start or start >= end:
            return
        if start < (stop := min(offset + size, end)):
            yield Stretch(name, start - offset, stop - offset)
            start = stop


def _read_stretches(storage: Storage, stretches: Iterator[Stretch]) -> Iterator[bytes]:
    """Read until a file is missing or falls short: few at first, since a follower is seldom a segment behind."""
    at_once = 1
    while some := list(islice(stretches, at_once)):
        for stretch, piece in zip(some, storage.each(lambda one: _read_if_there(storage, *one), some), strict=True):
            if piece is None:
                return
            yield piece
            if len(piece) < stretch.end - stretch.start:
                return
        at_once = min(2 * at_once, TRANSFERS)


def _released_parts(storage: Storage, attempt_id: int) -> dict[int, int]:
    """Return sizes by offset. Release 0.1.0 wrote a part for each write, and those of a lost node are still there."""
    if not _has(storage, _part(attempt_id, 0)):
        return {}
    return {int(name): size for name, size in storage.sizes(_folder(attempt_id)).items() if name.isdecimal()}


def _has(storage: Storage, name: str) -> bool:
    # Where there is no such file, `exists` goes on to look for a folder, with a listing.
    return _read_if_there(storage, name, 0, 1) is not None


def _read_if_there(storage: Storage, name: str, start: int, end: int | None) -> bytes | None:
    with suppress(FileNotFoundError):
        return storage.read(name, start, end)
    return None


def _whole(attempt_id: int) -> str:
    # Ids count microseconds, so this is a folder for about every three hours.
    return f"logs/{attempt_id // 10**10}/{attempt_id}.log"


def _folder(attempt_id: int) -> str:
    return f"logs/running/{attempt_id}"


def _segment(attempt_id: int, number: int) -> str:
    return f"{_folder(attempt_id)}/segment-{number:06}"


def _marker(attempt_id: int) -> str:
    """Return the name of the file that has the number of the last segment, once that is not the first."""
    return f"{_folder(attempt_id)}/last"


def _part(attempt_id: int, offset: int) -> str:
    return f"{_folder(attempt_id)}/{offset:015}"
