"""The storage root, as a place to put and get whole files."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from rayflow.model.errors import InvalidError
from rayflow.storage import folders, streams
from rayflow.storage.failures import ATTEMPT_OUTAGE_SECONDS, wait_out
from rayflow.storage.filesystems import is_object_store, open_filesystem

T = TypeVar("T")
Item = TypeVar("Item")
TRANSFERS = 8
# A file up to this size is uploaded in one request, and a larger one is handed to the store's client in such pieces.
PIECE_BYTES = 32 * 2**20


class Storage:
    """Reads and writes whole files under the storage root, a folder or any store that fsspec reaches."""

    def __init__(self, url: str, outage_seconds: float = 0) -> None:
        """An outage is waited out for up to `outage_seconds` seconds, and then raises `UnavailableError`."""
        self.url, self._outage_seconds = url, outage_seconds
        # The file system and the root's path in it, by the process that opened them.
        self._locations: dict[int, tuple[Any, str]] = {}

    @classmethod
    def for_attempts(cls, url: str) -> "Storage":
        """Return a storage that waits out long outages, since an attempt loses more by failing than by waiting."""
        return cls(url, ATTEMPT_OUTAGE_SECONDS)

    def write(self, name: str, chunks: Sequence[bytes | memoryview]) -> None:
        """Write a file durably. Readers see all of it or none."""
        filesystem, path = self._resolve(name)
        views = [memoryview(chunk) for chunk in chunks]
        if is_object_store(filesystem) and sum(view.nbytes for view in views) <= PIECE_BYTES:
            self._patiently(partial(filesystem.pipe_file, path, b"".join(chunks)))
            return

        def fill(file: IO[bytes]) -> None:
            for view in views:
                # In pieces, or an upload would first copy all of it.
                for start in range(0, len(view), PIECE_BYTES):
                    file.write(view[start : start + PIECE_BYTES])

        self.write_with(name, fill)

    def write_with(self, name: str, fill: Callable[[IO[bytes]], object]) -> None:
        """Write a file as `write` does. After an outage, `fill` is called again with an empty one.

        Unless the root is a folder, the file has no method but `write`.
        """
        filesystem, path = self._resolve(name)
        if _is_folder(filesystem):
            self._patiently(lambda: folders.write_with(Path(path), fill))
        else:
            self._patiently(lambda: streams.upload_with(filesystem, path, fill))

    def write_all(self, folder: str, contents: Mapping[str, bytes]) -> None:
        """Write several files into a folder. A disk syncs files that are written together far sooner."""
        if place := self.local_path(folder):
            self._patiently(lambda: folders.write_all(place, contents))
        else:
            self.each(lambda name: self.write(f"{folder}/{name}", [contents[name]]), list(contents))

    def put(self, name: str, data: bytes) -> None:
        """Write durably, and sooner than `write` does. Not every store hides it meanwhile, so the name must be new."""
        self.extend(name, data, 0)

    def extend(self, name: str, data: bytes, written: int) -> None:
        """Make a file hold `data`, of which it has the first `written` bytes. Only a folder is spared sending those."""
        filesystem, path = self._resolve(name)
        if _is_folder(filesystem):
            self._patiently(lambda: folders.write_from(Path(path), data, written))
        else:
            self._patiently(lambda: filesystem.pipe_file(path, data))

    def each(self, action: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
        """Call `action` for each item, in parallel on an object store, which answers many requests at once."""
        if len(items) <= 1 or self.local_path(""):
            return list(map(action, items))
        with ThreadPoolExecutor(TRANSFERS) as pool:
            return list(pool.map(action, items))

    def local_path(self, name: str) -> Path | None:
        """Return where the file is or would be, if the root is a folder."""
        filesystem, path = self._resolve(name)
        return Path(path) if _is_folder(filesystem) else None

    def check(self) -> None:
        """Raise if the root cannot be written to, so that it fails now and not in every task."""
        try:
            self.write(".writable", [b""])
        except InvalidError:
            raise
        except Exception as error:  # Each kind of storage has errors of its own.
            raise InvalidError(f"Cannot write to [core] storage: {error}") from None

    def open(self, name: str) -> IO[bytes]:
        """Open a file whose every read waits out outages."""
        filesystem, path = self._resolve(name)
        if _is_folder(filesystem):
            return self._patiently(lambda: streams.open_mounted(Path(path), self._patiently))
        return streams.open_by_ranges(self.size(name), partial(Storage.read, self, name))

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        """Read a file, or a slice of it."""
        filesystem, path = self._resolve(name)
        if _is_folder(filesystem):
            return self._patiently(lambda: folders.read(Path(path), start or 0, end))
        return self._patiently(lambda: streams.read_range(filesystem, path, start or 0, end))

    def size(self, name: str) -> int:
        filesystem, path = self._resolve(name)
        return int(self._patiently(lambda: filesystem.info(path))["size"] or 0)

    def exists(self, name: str) -> bool:
        # Not fsspec's own, which takes any error of a folder for a no.
        with suppress(FileNotFoundError, NotADirectoryError):
            self.size(name)
            return True
        return False

    def sizes(self, folder: str) -> dict[str, int]:
        """Return what is in a folder, in order of name. A folder in it has the size 0."""
        filesystem, path = self._resolve(folder)
        entries: dict[str, int | None] = {}
        if _is_folder(filesystem):
            entries = self._patiently(lambda: folders.entries(Path(path)))
        else:
            with suppress(FileNotFoundError):
                listed = self._patiently(lambda: filesystem.ls(path, detail=True))
                below = (entry for entry in listed if entry["name"].rstrip("/") != path)
                entries = {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in below}
        return {name: entries[name] or 0 for name in sorted(entries) if not name.startswith(".")}

    def files_under(self, folder: str) -> dict[str, int]:
        """Return sizes by name, at any depth."""
        filesystem, path = self._resolve(folder)
        if _is_folder(filesystem):
            return self._patiently(lambda: {f"{folder}/{name}": size for name, size in folders.walk(Path(path))})
        found = self._patiently(lambda: filesystem.find(path, detail=True))
        return {folder + name.removeprefix(path): entry["size"] for name, entry in found.items()}

    def modified(self, name: str) -> datetime:
        filesystem, path = self._resolve(name)
        return cast(datetime, self._patiently(lambda: filesystem.modified(path)))

    def remove(self, name: str) -> None:
        """Remove a file, if it is there."""
        filesystem, path = self._resolve(name)
        # Not `rm`, which first lists, and takes the name for a pattern.
        remove = filesystem.rm_file if is_object_store(filesystem) else partial(filesystem.rm, recursive=True)
        with suppress(FileNotFoundError):
            self._patiently(lambda: remove(path))

    def remove_folder(self, folder: str) -> None:
        if is_object_store(self._resolve(folder)[0]):
            self.each(self.remove, list(self.files_under(folder)))
        else:
            self.remove(folder)

    def _resolve(self, name: str) -> tuple[Any, str]:
        if (pid := os.getpid()) not in self._locations:
            try:
                self._locations = {pid: self._patiently(lambda: open_filesystem(self.url))}
            except (ValueError, ImportError) as error:
                raise InvalidError(f"Cannot use [core] storage: {error}") from None
        filesystem, root = self._locations[pid]
        return filesystem, f"{root.rstrip('/')}/{name}"

    def _patiently(self, action: Callable[[], T]) -> T:
        return wait_out(f"the storage at {self.url}", self._outage_seconds, action)


def _is_folder(filesystem: Any) -> bool:
    return "file" in filesystem.protocol
