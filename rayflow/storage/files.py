"""The storage root, as a place to put and get whole files."""

import errno
import os
import socket
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from rayflow.model.errors import InvalidError
from rayflow.storage.outages import OutagePolicy

T = TypeVar("T")
FIRST_PAUSE, LONGEST_PAUSE = 0.2, 5
ATTEMPT_OUTAGE_SECONDS = 900
TRANSFERS = 8
PIECE_BYTES = 64 * 2**20


class Storage:
    """Reads and writes whole files under the storage root, a folder or any store that fsspec reaches."""

    def __init__(self, url: str, outage_seconds: float = 0) -> None:
        """An outage of a remote store is waited out for up to `outage_seconds` seconds."""
        self.url = url
        self._outages = OutagePolicy(f"the storage at {url}", _is_outage, outage_seconds, FIRST_PAUSE, LONGEST_PAUSE)

    @classmethod
    def for_attempts(cls, url: str) -> "Storage":
        """Return a storage that waits out long outages, since an attempt loses more by failing than by waiting."""
        return cls(url, ATTEMPT_OUTAGE_SECONDS)

    @cached_property
    def _location(self) -> tuple[Any, str]:
        import fsspec  # Slow to import, and most attempts never touch storage.

        try:
            return cast(tuple[Any, str], fsspec.url_to_fs(self.url, use_listings_cache=False))
        except (ValueError, ImportError) as error:
            raise InvalidError(f"Cannot use [core] storage: {error}") from None

    def _resolve(self, name: str) -> tuple[Any, str]:
        filesystem, root = self._location
        return filesystem, f"{root}/{name}"

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """Write a file durably. Readers see all of it or none."""
        filesystem, path = self._resolve(name)
        folder = path.rpartition("/")[0]
        if "file" not in filesystem.protocol:
            # An upload to an object store shows only once it is committed.
            upload = filesystem.open(path, "wb", autocommit=False)
            try:
                with upload:
                    yield upload
            except BaseException:
                upload.discard()
                raise
            upload.commit()
            return
        filesystem.makedirs(folder, exist_ok=True)
        draft = Path(folder, f".{uuid.uuid4().hex}")
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        _sync(folder)

    def write_all(self, folder: str, contents: Mapping[str, bytes]) -> None:
        """Write several files into a folder. A disk syncs files that are written together far sooner."""
        if (place := self.local_path(folder)) is None:
            self.each(lambda name: self.write(f"{folder}/{name}", [contents[name]]), list(contents))
            return
        place.mkdir(parents=True, exist_ok=True)
        drafts = {name: place / f".{uuid.uuid4().hex}" for name in contents}
        try:
            for name, draft in drafts.items():
                draft.write_bytes(contents[name])
            with ThreadPoolExecutor(TRANSFERS) as pool:
                list(pool.map(_sync, drafts.values()))
            for name in contents:
                drafts.pop(name).replace(place / name)
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)
        _sync(place)

    def each(self, action: Callable[[str], T], names: Sequence[str]) -> list[T]:
        """Call `action` for each name, in parallel on an object store, which answers many requests at once."""
        if self.local_path(""):
            return list(map(action, names))
        with ThreadPoolExecutor(TRANSFERS) as pool:
            return list(pool.map(action, names))

    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        """Write a file durably. Chunks from an iterator can be read only once, so they are not tried again."""
        write = partial(self._write, name, chunks)
        return write() if isinstance(chunks, Iterator) else self._outages.call(write)

    def _write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        with self.create(name) as file:
            for chunk in (memoryview(one) for one in chunks):
                # In pieces, or an upload would first copy all of it.
                for start in range(0, len(chunk), PIECE_BYTES):
                    file.write(chunk[start : start + PIECE_BYTES])

    def put(self, name: str, data: bytes) -> None:
        """Write durably, and sooner than `write` does. Not every store hides it meanwhile, so the name must be new."""
        filesystem, path = self._resolve(name)
        if "file" not in filesystem.protocol:
            self._outages.call(lambda: filesystem.pipe_file(path, data))
            return
        (file := Path(path)).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
        _sync(file)
        _sync(file.parent)

    def local_path(self, name: str) -> Path | None:
        """Return where the file is or would be, if the root is a folder."""
        filesystem, path = self._resolve(name)
        return Path(path) if "file" in filesystem.protocol else None

    def check(self) -> None:
        """Raise if the root cannot be written to, so that it fails now and not in every task."""
        try:
            self.write(".writable", [b""])
        except InvalidError:
            raise
        except Exception as error:  # Each kind of storage has errors of its own.
            raise InvalidError(f"Cannot write to [core] storage: {error}") from None

    def open(self, name: str) -> IO[bytes]:
        filesystem, path = self._resolve(name)
        return cast(IO[bytes], self._outages.call(lambda: filesystem.open(path, "rb")))

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        filesystem, path = self._resolve(name)
        return cast(bytes, self._outages.call(lambda: filesystem.cat_file(path, start=start, end=end)))

    def exists(self, name: str) -> bool:
        filesystem, path = self._resolve(name)
        return bool(self._outages.call(lambda: filesystem.exists(path)))

    def sizes(self, folder: str) -> dict[str, int]:
        """Return the files in a folder, in order of name."""
        filesystem, path = self._resolve(folder)
        try:
            listed = self._outages.call(lambda: filesystem.ls(path, detail=True))
        except FileNotFoundError:
            return {}
        entries = {entry["name"].rpartition("/")[2]: entry["size"] for entry in listed}
        return {name: entries[name] for name in sorted(entries) if not name.startswith(".")}

    def files_under(self, folder: str) -> dict[str, int]:
        """Return sizes by name, at any depth."""
        filesystem, path = self._resolve(folder)
        filesystem.invalidate_cache(path)
        found = filesystem.find(path, detail=True)
        return {folder + name.removeprefix(path): entry["size"] for name, entry in found.items()}

    def modified(self, name: str) -> datetime:
        filesystem, path = self._resolve(name)
        return cast(datetime, filesystem.modified(path))

    def remove(self, name: str) -> None:
        filesystem, path = self._resolve(name)
        with suppress(FileNotFoundError):
            self._outages.call(lambda: filesystem.rm(path, recursive=True))


def _sync(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_outage(error: BaseException | None) -> bool:
    """Return whether an error comes from a lost connection, which each store's client wraps in errors of its own."""
    while error and not isinstance(error, ConnectionError | TimeoutError | socket.gaierror):
        if getattr(error, "errno", None) in (errno.EBUSY, errno.EHOSTUNREACH, errno.ENETUNREACH):
            return True
        error = error.__cause__ or error.__context__
    return error is not None
