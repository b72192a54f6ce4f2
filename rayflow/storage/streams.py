"""Reading a file in a way that outlasts outages, and writing one so that an interruption publishes nothing."""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from rayflow.storage.failures import http_status
from rayflow.storage.filesystems import is_object_store

# A reader of small pieces gets this much with each request, and a reader of large ones at most the second.
READ_AHEAD_BYTES, LARGEST_REQUEST = 8 * 2**20, 32 * 2**20
RANGE_NOT_SATISFIABLE = 416
# A store may ignore a range whose end it cannot parse.
LARGEST_OFFSET = 2**62


def read_range(filesystem: Any, path: str, start: int, end: int | None) -> bytes:
    """Read what a slice would give, with one request."""
    # S3 would answer an empty range with the whole object.
    if end is not None and end <= start:
        return b""
    try:
        return bytes(filesystem.cat_file(path, start=start, end=end if end and end < LARGEST_OFFSET else None))
    except Exception as error:
        if http_status(error) == RANGE_NOT_SATISFIABLE:
            return b""
        raise


def open_by_ranges(size: int, read: Callable[[int, int], bytes]) -> IO[bytes]:
    """Open a remote file, of which `read` gives any range. It holds no connection, so it serves a forked child too."""
    return io.BufferedReader(_RemoteFile(size, read), max(min(size, READ_AHEAD_BYTES), 1))


def open_mounted(path: Path, retry: Callable[[Callable[[], int]], int]) -> IO[bytes]:
    """Open a file in a folder. `retry` repeats a read that fails, which then opens the file anew."""
    return io.BufferedReader(_MountedFile(path, retry))


def abandon(upload: Any) -> None:
    """End the upload of one of fsspec's files, and publish nothing."""
    from fsspec.spec import AbstractBufferedFile

    with suppress(Exception):
        if isinstance(upload, AbstractBufferedFile):
            # Closing it, as the garbage collector would, makes adlfs commit what it has so far.
            upload.closed = True
        else:
            upload.close()
    # A store that is down keeps the parts, which no reader sees.
    with suppress(Exception):
        upload.discard()


def upload_with(filesystem: Any, path: str, fill: Callable[[IO[bytes]], object]) -> None:
    # Any other store writes a draft for as long as it is told not to commit.
    commits_on_close = is_object_store(filesystem)
    upload = filesystem.open(path, "wb", autocommit=commits_on_close)
    try:
        fill(cast(IO[bytes], writer := _Writer(upload)))
        writer.raise_any_failure()
        upload.close()
        if not commits_on_close:
            upload.commit()
    except BaseException:
        abandon(upload)
        raise


class _Writer:
    """Writes to an upload, and repeats the first failure. tarfile writes more as it fails, which would hide that."""

    def __init__(self, upload: Any) -> None:
        self._upload = upload
        self._failure: BaseException | None = None

    def write(self, data: bytes | memoryview) -> int:
        self.raise_any_failure()
        try:
            self._upload.write(data)
        except BaseException as error:
            self._failure = error
            raise
        return len(data)

    def raise_any_failure(self) -> None:
        if self._failure:
            raise self._failure


class _PositionedFile(io.RawIOBase):
    """A file to read, whose position is kept here, so that a read that has failed can be repeated."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if origin + offset < 0:
            raise OSError("Cannot seek before the start of a file")
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        count = self._fill(view) if view else 0
        self._position += count
        return count

    def readall(self) -> bytes:
        # The inherited one reads 8 KiB at a time.
        return b"".join(iter(lambda: self.read(min(max(self._size - self._position, 0), LARGEST_REQUEST)), b""))

    def _fill(self, view: memoryview) -> int:
        raise NotImplementedError


class _RemoteFile(_PositionedFile):
    def __init__(self, size: int, read: Callable[[int, int], bytes]) -> None:
        super().__init__(size)
        self._read = read

    def _fill(self, view: memoryview) -> int:
        data = self._read(self._position, self._position + min(len(view), LARGEST_REQUEST))
        view[: len(data)] = data
        return len(data)


class _MountedFile(_PositionedFile):
    _file: io.FileIO | None = None

    def __init__(self, path: Path, retry: Callable[[Callable[[], int]], int]) -> None:
        self._path, self._retry = path, retry
        # It is held open, so that it can be read to its end even if it is removed meanwhile.
        self._file = io.FileIO(path)
        super().__init__(os.fstat(self._file.fileno()).st_size)

    def close(self) -> None:
        self._let_go()
        super().close()

    def _fill(self, view: memoryview) -> int:
        return self._retry(lambda: self._read_once(view))

    def _read_once(self, view: memoryview) -> int:
        self._file = self._file or io.FileIO(self._path)
        try:
            return os.preadv(self._file.fileno(), [view], self._position)
        except OSError:
            self._let_go()
            raise

    def _let_go(self) -> None:
        if file := self._file:
            self._file = None
            with suppress(OSError):
                file.close()
