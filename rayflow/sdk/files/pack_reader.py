"""Making a reader's own copy of a stored file or folder."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from rayflow.model.errors import InvalidError
from rayflow.sdk.files.listings import scan
from rayflow.sdk.files.local_copies import LocalCopies, current_copies
from rayflow.sdk.files.transfers import PIECE_BYTES, copy_range, in_parallel
from rayflow.storage import packs
from rayflow.storage.files import Storage
from rayflow.storage.packs import Entry, Span, StoredPath


def receive(stored: StoredPath, storage: Storage) -> Path:
    """Return a local copy of a stored path. Asked again, it gives the same copy, unless that was seen to change."""
    copies = current_copies()
    source = _Source(stored, storage, copies)
    with copies.lock(stored):
        try:
            entries = source.entries()
            if not (stored in copies.paths and _is_listed_as(copies.paths[stored], entries)):
                with copies.new_copy(stored, stored.name) as top:
                    source.unpack(entries, top)
                copies.origins[top] = stored
        except EOFError:
            raise packs.gone(stored) from None
        return copies.paths[stored]


def is_copy_of(stored: StoredPath, storage: Storage, top: Path, entries: list[Entry]) -> bool:
    """Return whether a local path still is what was stored.

    The contents are compared too, since a write through a memory map may leave a file's times as they were.
    """
    source = _Source(stored, storage, current_copies())
    return source.entries() == entries and source.has_contents_of(entries, top)


def _is_listed_as(top: Path, entries: list[Entry]) -> bool:
    with suppress(OSError, InvalidError):
        return scan(top, lambda _: False) == entries
    return False


class _Source:
    def __init__(self, stored: StoredPath, storage: Storage, copies: LocalCopies) -> None:
        self._stored, self._storage, self._copies = stored, storage, copies

    def entries(self) -> list[Entry]:
        stored, listing = self._stored, bytearray()
        for span in packs.spans(stored.listing_start, stored.listing_end - stored.listing_start):
            with self._open(span.part) as part:
                listing += os.pread(part.fileno(), span.size, span.in_part)
        if len(listing) != stored.listing_end - stored.listing_start:
            raise packs.gone(stored)
        return list(packs.entries_in(bytes(listing).splitlines()))

    def unpack(self, entries: list[Entry], top: Path) -> None:
        for entry in entries:
            if entry.kind == "folder":
                (top / entry.path).mkdir()
            elif entry.kind == "link":
                (top / entry.path).symlink_to(entry.target)
            elif not entry.size:
                (top / entry.path).touch()

        def copy_part(number: int) -> None:
            with self._open(number) as part:
                for entry, span in by_part[number]:
                    target = os.open(top / entry.path, os.O_WRONLY | os.O_CREAT, 0o600)
                    try:
                        copy_range(part.fileno(), span.in_part, target, span.in_stretch, span.size)
                    finally:
                        os.close(target)
            self._copies.show_progress()

        in_parallel(copy_part, by_part := self._by_part(entries))
        for entry in entries:
            if entry.kind != "link":
                (path := top / entry.path).chmod(entry.mode)
            if entry.kind == "file":
                os.utime(path, ns=(entry.modified_ns, entry.modified_ns))

    def has_contents_of(self, entries: list[Entry], top: Path) -> bool:
        differing: list[Entry] = []

        def compare_part(number: int) -> None:
            if differing:
                return
            with self._open(number) as part:
                for entry, span in by_part[number]:
                    with (top / entry.path).open("rb", buffering=0) as file:
                        if not _are_equal(part.fileno(), file.fileno(), span):
                            differing.append(entry)
            self._copies.show_progress()

        in_parallel(compare_part, by_part := self._by_part(entries))
        return not differing

    def _by_part(self, entries: Iterable[Entry]) -> dict[int, list[tuple[Entry, Span]]]:
        by_part = defaultdict(list)
        for entry in entries:
            for span in packs.spans(self._stored.contents_start + entry.offset, entry.size):
                by_part[span.part].append((entry, span))
        return by_part

    def _open(self, number: int) -> IO[bytes]:
        name = packs.part_name(self._stored.pack, number)
        try:
            if (local := self._storage.local_path(name)) and self._copies.is_on_disk_of(local):
                return local.open("rb")
            return self._copies.cache.open(name, lambda file: file.write(self._storage.read(name)))
        except FileNotFoundError:
            raise packs.gone(self._stored) from None


def _are_equal(part: int, file: int, span: Span) -> bool:
    for done in range(0, span.size, PIECE_BYTES):
        size = min(span.size - done, PIECE_BYTES)
        if os.pread(part, size, span.in_part + done) != os.pread(file, size, span.in_stretch + done):
            return False
    return True
