"""Storing the files and folders in a value, which would otherwise vanish with their attempt."""

import io
import os
from collections import defaultdict
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import IO

from rayflow.model.errors import InvalidError, NotFoundError
from rayflow.sdk.files.listings import aligned, real, scan
from rayflow.sdk.files.local_copies import origin_of
from rayflow.sdk.files.pack_reader import is_copy_of
from rayflow.sdk.files.transfers import copy_range, in_parallel
from rayflow.sdk.runtime import TaskRuntime, running
from rayflow.sdk.secrets.masking import hide_in_texts
from rayflow.storage import packs
from rayflow.storage.files import Storage
from rayflow.storage.packs import Entry, Span, StoredPath
from rayflow.storage.pins import pin_values
from rayflow.storage.spills import new_name

# A listing, or the path of a file.
Source = bytes | str
# Files that are looked through for secrets by name and shape. Data and code would give mostly false ones.
SETTINGS_ENDINGS = (
    ".json",
    ".yaml",
    ".yml",
    ".toml",
    ".ini",
    ".cfg",
    ".conf",
    ".env",
    ".properties",
    ".xml",
    ".txt",
    ".pem",
    ".key",
)
LARGEST_SETTINGS, MOST_SETTINGS_FILES = 64 * 1024, 100


def attempt_folders(runtime: TaskRuntime) -> list[Path]:
    """Return the folders that vanish when the attempt ends."""
    return [real(folder) for folder in (runtime.working_folder().root, runtime.scratch_folder()) if folder]


class Pack:
    """Gives each path its place as it is met. Nothing is written until all are known."""

    def __init__(self, runtime: TaskRuntime, storage: Storage) -> None:
        self._runtime, self._storage = runtime, storage
        self._name, self._size = new_name(), 0
        self._folders = attempt_folders(runtime)
        self._parts: dict[int, list[tuple[Source, Span]]] = defaultdict(list)
        self._added: dict[tuple[Path, str], StoredPath] = {}
        self._can_reuse = cache(lambda pack: pin_values(storage, [pack]))
        # A gang's value is that of rank 0, and its other ranks may well name a file that only rank 0 wrote.
        rank = running[-1].order.rank if running else None
        self._is_dropped = bool(rank and rank.rank)

    def add(self, path: Path) -> StoredPath | Path:
        """Return what stands for the path in the value. One that leads elsewhere stays a path, and stays usable."""
        if self._is_dropped:
            return path
        place, folders = real(path), self._folders
        if not path.is_absolute() and (working := self._runtime.working_folder()).root is None:
            folders = [*folders, real(working.path)]

        def vanishes(one: Path) -> bool:
            return any(one.is_relative_to(folder) for folder in folders)

        if not vanishes(place):
            is_lasting = path.is_absolute() and not any(vanishes(real(parent)) for parent in path.parents)
            return path if is_lasting else place
        if not place.exists():
            raise NotFoundError(
                f"The path {str(path)!r} cannot be passed on: it is in this attempt's working folder, so it is stored "
                f"with its contents, and there is nothing at {place}. To pass only a name, use a str or a PurePath."
            )
        name = place.name if path.name in ("", "..") else path.name
        if (place, name) not in self._added:
            entries = scan(place, vanishes)
            self._added[place, name] = self._unchanged(place, name, entries) or self._append(place, name, entries)
        return self._added[place, name]

    def write(self) -> None:
        in_parallel(self._write_part, self._parts)

    def _unchanged(self, place: Path, name: str, entries: list[Entry]) -> StoredPath | None:
        """Return the stored form of an input that is passed on as it came, which need not be stored again."""
        origin = origin_of(place)
        if origin and self._can_reuse(origin.pack):
            with suppress(NotFoundError):
                if is_copy_of(origin, self._storage, place, entries):
                    return origin._replace(name=name)
        return None

    def _append(self, place: Path, name: str, entries: list[Entry]) -> StoredPath:
        files = [entry for entry in entries if entry.kind == "file"]
        small = (place / entry.path for entry in files if entry.size <= LARGEST_SETTINGS)
        settings = islice((path for path in small if path.name.endswith(SETTINGS_ENDINGS)), MOST_SETTINGS_FILES)
        hide_in_texts(path.read_text("utf-8", "replace") for path in settings)
        start, listing, total = self._size, packs.listing_of(entries), sum(entry.size for entry in files)
        self._place(listing, start, len(listing))
        contents_start = aligned(self._size, total)
        for entry in files:
            self._place(str(place / entry.path), contents_start + entry.offset, entry.size)
        return StoredPath(
            pack=self._name,
            name=name,
            is_folder=entries[0].kind == "folder",
            files=len(files),
            bytes=total,
            listing_start=start,
            listing_end=start + len(listing),
            contents_start=contents_start,
        )

    def _place(self, source: Source, start: int, size: int) -> None:
        for span in packs.spans(start, size):
            self._parts[span.part].append((source, span))
        self._size = max(self._size, start + size)

    def _write_part(self, number: int) -> None:
        name, size = packs.part_name(self._name, number), min(self._size - number * packs.PART_BYTES, packs.PART_BYTES)
        if self._storage.local_path(name):
            self._storage.write_with(name, partial(self._copy_part, number, size))
        else:
            # Not every store takes a bytearray, and this gives its bytes without a copy.
            data = io.BytesIO(bytes(size))
            with data.getbuffer() as whole:
                for source, span in self._parts[number]:
                    _read(source, span, whole[span.in_part : span.in_part + span.size])
            self._storage.put(name, data.getvalue())
        self._runtime.show_progress()

    def _copy_part(self, number: int, size: int, file: IO[bytes]) -> None:
        file.truncate(size)
        for source, span in self._parts[number]:
            _copy(source, span, file.fileno())


def _copy(source: Source, span: Span, part: int) -> None:
    if isinstance(source, bytes):
        with open(part, "wb", closefd=False) as file:
            file.seek(span.in_part)
            file.write(source[span.in_stretch : span.in_stretch + span.size])
        return
    opened = os.open(source, os.O_RDONLY)
    try:
        copy_range(opened, span.in_stretch, part, span.in_part, span.size)
    except EOFError:
        raise _shrunk(source) from None
    finally:
        os.close(opened)


def _read(source: Source, span: Span, into: memoryview) -> None:
    if isinstance(source, bytes):
        into[:] = source[span.in_stretch : span.in_stretch + span.size]
        return
    with Path(source).open("rb") as file:
        file.seek(span.in_stretch)
        if file.readinto(into) != span.size:
            raise _shrunk(source)


def _shrunk(path: str) -> InvalidError:
    return InvalidError(f"{path} shrank while it was being stored. Finish writing a file before passing it on.")
