"""Keeping `db clean` from removing an old file that is about to be used again, before any row refers to it.

Whoever reuses files writes a pin and then looks for notices of removal. `db clean` writes a notice and then looks for
pins. So either it sees the pin and keeps the files, or the other waits until they are gone and finds that they are.
"""

import hashlib
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

import msgspec
from msgspec import Struct

from rayflow.storage import packs
from rayflow.storage.files import Storage

PINS, NOTICES = "pins", "removals"
# A notice whose writer has died holds others up for this long. Its writer acts on it for half as long.
NOTICE_SECONDS = 60
PAUSE_SECONDS = 0.05


class Notice(Struct):
    expires_at: float
    names: set[str]


def pin(storage: Storage, names: Collection[str]) -> None:
    """Keep these files from `db clean`.

    Those of the files that exist once this returns stay for as long as one that was just written.
    """
    listed = msgspec.json.encode(sorted(names))
    # With the hour in its name, a pin that is old enough to be removed is never written again.
    storage.write(f"{PINS}/{int(time.time() // 3600)}-{hashlib.sha256(listed).hexdigest()[:32]}", [listed])
    for name in storage.sizes(NOTICES):
        with suppress(FileNotFoundError):
            notice = msgspec.json.decode(storage.read(path := f"{NOTICES}/{name}"), type=Notice)
            while not notice.names.isdisjoint(names) and time.time() < notice.expires_at and storage.exists(path):
                time.sleep(PAUSE_SECONDS)


def pin_values(storage: Storage, names: Collection[str]) -> bool:
    """Pin big values and packs of files, and return whether they all still exist."""
    pin(storage, names)
    # The first part of a pack is the first to be removed.
    return all(storage.each(lambda name: storage.exists(packs.part_name(name, 0)) or storage.exists(name), list(names)))


def read_pin(storage: Storage, name: str) -> list[str]:
    with suppress(FileNotFoundError):
        return msgspec.json.decode(storage.read(name), type=list[str])
    return []


@contextmanager
def notice_of_removal(storage: Storage, names: set[str]) -> Iterator[Callable[[], bool]]:
    """Announce that these files are to be removed. Yields a function that says whether that may still be done."""
    notice = Notice(time.time() + NOTICE_SECONDS, names)
    storage.write(path := f"{NOTICES}/{uuid.uuid4().hex}", [msgspec.json.encode(notice)])
    try:
        yield lambda: time.time() < notice.expires_at - NOTICE_SECONDS / 2
    finally:
        storage.remove(path)
