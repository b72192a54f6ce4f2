"""Attempts' logs. A running attempt's log grows in parts; one whole file replaces them when it ends."""

import os
from collections.abc import Iterable

from rayflow.storage.files import Storage


def _whole(attempt_id: int) -> str:
    # Ids count microseconds, so this is a folder for about every three hours.
    return f"logs/{attempt_id // 10**10}/{attempt_id}.log"


def _parts(attempt_id: int) -> str:
    return f"logs/running/{attempt_id}"


def write_part(storage: Storage, attempt_id: int, offset: int, text: bytes) -> None:
    storage.write(f"{_parts(attempt_id)}/{offset:015}", [text])


def write_whole(storage: Storage, attempt_id: int, chunks: Iterable[bytes]) -> None:
    storage.write(_whole(attempt_id), chunks)


def retire_parts(storage: Storage, attempt_id: int) -> None:
    """Remove a log's parts, joining them first if there is no whole file.

    A short log travels in its outcome, which may never arrive. So what was shipped of it stays too.
    """
    folder = _parts(attempt_id)
    if not storage.exists(_whole(attempt_id)) and (names := storage.sizes(folder)):
        write_whole(storage, attempt_id, (storage.read(f"{folder}/{name}") for name in names))
    storage.remove(folder)


def log_size(storage: Storage, attempt_id: int) -> int:
    # The parts are looked at first, since they are removed only once the whole is there.
    so_far = max((int(name) + size for name, size in storage.sizes(_parts(attempt_id)).items()), default=0)
    if not storage.exists(_whole(attempt_id)):
        return so_far
    with storage.open(_whole(attempt_id)) as file:
        return file.seek(0, os.SEEK_END)


def read_log(storage: Storage, attempt_id: int, offset: int, limit: int) -> bytes:
    """Read up to `limit` bytes from `offset`, of a log that was too long to keep in its attempt's row."""
    if storage.exists(_whole(attempt_id)):
        with storage.open(_whole(attempt_id)) as file:
            file.seek(offset)
            return file.read(limit)
    found = bytearray()
    for name, size in storage.sizes(_parts(attempt_id)).items():
        start = offset + len(found) - int(name)
        if 0 <= start < size and len(found) < limit:
            try:
                found += storage.read(f"{_parts(attempt_id)}/{name}")[start:]
            except FileNotFoundError:  # The attempt has just ended. The next read finds the whole file.
                break
    return bytes(found[:limit])
