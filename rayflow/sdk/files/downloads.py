"""Copying the data that a `File` or a `Dir` names, through the node's cache."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from fsspec.implementations.local import LocalFileSystem

from rayflow.model.errors import ConflictError, InvalidError
from rayflow.sdk.files.local_copies import LocalCopies
from rayflow.sdk.files.object_storage import connection_options
from rayflow.sdk.files.transfers import PIECE_BYTES, THREADS, copy_range, in_parallel
from rayflow.sdk.runtime import running
from rayflow.storage import packs
from rayflow.storage.failures import ATTEMPT_OUTAGE_SECONDS, wait_out
from rayflow.storage.filesystems import OBJECT_STORES, is_object_store, open_filesystem, protocols_of
from rayflow.storage.streams import read_range

T = TypeVar("T")

TRIES = 3
# Small objects take a request each, and most of its time is spent waiting.
THREADS_FOR_SMALL_FILES = 32
# These serve any range of a file, to several threads at once. Others are read from start to end.
RANGED = OBJECT_STORES | {"file", "memory"}
# What each store calls a fact that changes with the contents. The first that it gives is used.
STAMPS = ("ETag", "etag", "generation", "md5Hash", "Content-MD5", "Digest", "sha", "blob_id")
TIMES = ("mtime", "LastModified", "last_modified", "Last-Modified", "updated", "modify", "modification_time", "created")


class Item(NamedTuple):
    """A file at the source."""

    path: str
    size: int | None
    # None if the store gives nothing by which to tell that it has changed.
    stamp: str | None
    mode: int | None = None


# A file's path from the top, the file, and where in it the block starts.
Block = tuple[str, Item, int]


class Listing(NamedTuple):
    # Both by their paths from the top, whose own is empty.
    files: dict[str, Item]
    folders: list[str]


class Remote:
    def __init__(self, url: str, conn_id: str | None, *, is_folder: bool) -> None:
        self._url, self._conn_id, self._is_folder = url, conn_id, is_folder
        self._options = connection_options(url.partition("://")[0], conn_id) if conn_id else {}
        filesystem, self.path = open_filesystem(url, **self._options)
        self._opened = os.getpid(), filesystem
        self._is_local = isinstance(self.filesystem, LocalFileSystem)
        self._has_ranges = not RANGED.isdisjoint(protocols_of(filesystem))
        self.is_object_store = is_object_store(filesystem)

    @property
    def filesystem(self) -> Any:
        """That of this process, since an open file may be read in a forked child."""
        if self._opened[0] != os.getpid():
            self._opened = os.getpid(), open_filesystem(self._url, **self._options)[0]
        return self._opened[1]

    def info(self) -> dict[str, Any]:
        try:
            return self._patiently(lambda: dict(self.filesystem.info(self.path)))
        except FileNotFoundError:
            raise FileNotFoundError(f"There is nothing at {self._url}") from None

    def read(self, path: str, start: int, end: int) -> bytes:
        return self._patiently(lambda: read_range(self.filesystem, path, start, end))

    def version(self) -> str:
        files, folders = self.listing()
        if any(item.stamp is None for item in files.values()):
            return uuid.uuid4().hex
        facts = [(name, item.size, item.stamp) for name, item in files.items()]
        return hashlib.sha256(ascii((facts, folders)).encode()).hexdigest()[:32]

    def listing(self) -> Listing:
        top = self.info()
        is_folder = Path(self.path).is_dir() if self._is_local else top["type"] == "directory"
        if is_folder and not self._is_folder:
            raise IsADirectoryError(f"{self._url} is a folder. Name it with Dir, not File.")
        if self._is_folder and not is_folder:
            raise NotADirectoryError(f"{self._url} is a file. Name it with File, not Dir.")
        if self._is_local:
            found = dict(_walk_local(Path(self.path), "", ()))
        else:
            found = dict(self._walk_remote()) if is_folder else {"": _item(self.path, top)}
        files = {name: item for name in sorted(found) if (item := found[name])}
        return Listing(files, sorted(found.keys() - files.keys()))

    def copy_to(self, top: Path, copies: LocalCopies) -> None:
        """Copy the data to a local path, again if it changes meanwhile, so that each file is of one version."""
        listing = self.listing()
        for _ in range(TRIES):
            failure = None
            try:
                self._copy(listing, top, copies)
            except (OSError, EOFError) as error:
                failure = error
            before, listing = listing, self.listing()
            if not (changed := [item for name, item in before.files.items() if listing.files.get(name) != item]):
                if failure:
                    raise failure
                return
            for item in changed:
                for start in self._starts(item):
                    copies.cache.discard(self._key(item, start))
            if self._is_folder:
                shutil.rmtree(top)
            else:
                top.unlink()
        raise ConflictError(f"{self._url} kept changing while it was being fetched")

    def _patiently(self, action: Callable[[], T]) -> T:
        """In a task, wait out an object store's outage. Any other host that does not answer may be misspelled."""
        return wait_out(self._url, ATTEMPT_OUTAGE_SECONDS, action) if running and self.is_object_store else action()

    def _walk_remote(self) -> Iterator[tuple[str, Item | None]]:
        yield "", None
        prefix = self.path.rstrip("/") + "/"
        found = self._patiently(lambda: self.filesystem.find(self.path, withdirs=True, detail=True))
        for path, info in found.items():
            if not path.startswith(prefix) or not (name := path.removeprefix(prefix).rstrip("/")):
                continue
            if not {"", ".", ".."}.isdisjoint(name.split("/")):
                raise InvalidError(f"{self._url} has an object named {name!r}, which no local file can be")
            # An object whose name ends in a slash stands for a folder.
            yield name, None if info["type"] == "directory" or path.endswith("/") else _item(path, info)

    def _copy(self, listing: Listing, top: Path, copies: LocalCopies) -> None:
        for name in listing.folders:
            (top / name).mkdir(parents=True, exist_ok=True)
        for name in listing.files:
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).touch()

        def copy_block(block: Block) -> None:
            name, item, start = block
            with (top / name).open("r+b") as target:
                if self._is_local and copies.is_on_disk_of(Path(item.path)):
                    with Path(item.path).open("rb") as source:
                        copy_range(source.fileno(), start, target.fileno(), start, _end(item, start) - start)
                elif item.stamp is None:
                    target.seek(start)
                    self._download(item, start, target)
                else:
                    with copies.cache.open(self._key(item, start), partial(self._download, item, start)) as source:
                        copy_range(source.fileno(), 0, target.fileno(), start, os.fstat(source.fileno()).st_size)
            copies.show_progress()

        small: list[Block] = []
        large: list[Block] = []
        for name, item in listing.files.items():
            blocks = small if (item.size or 0) <= PIECE_BYTES else large
            blocks += [(name, item, start) for start in self._starts(item)]
        is_parallel = self._has_ranges or self.filesystem.async_impl
        in_parallel(copy_block, large, THREADS if is_parallel else 1)
        in_parallel(copy_block, small, THREADS_FOR_SMALL_FILES if self.filesystem.async_impl else 1)
        for name, item in listing.files.items():
            if item.mode is not None:
                (top / name).chmod(item.mode)

    def _starts(self, item: Item) -> range:
        return range(0, item.size or 0, packs.PART_BYTES) if self._has_ranges else range(1)

    def _key(self, item: Item, start: int) -> str:
        """Return a block's key in the cache, the same whether its file is fetched by itself or with its folder."""
        store = self._url.split("/")[:3], self._url.partition("::")[2], self._conn_id
        return ascii((store, item, start))

    def _download(self, item: Item, start: int, file: IO[bytes]) -> None:
        if self._has_ranges:
            wanted = _end(item, start) - start
            count = file.write(self.read(item.path, start, start + wanted))
        else:
            # With no blocks, HTTP makes one request and needs no support for ranges.
            options = {"block_size": 0} if self._url.startswith(("http://", "https://")) else {}
            with self.filesystem.open(item.path, "rb", **options) as source:
                shutil.copyfileobj(source, file, PIECE_BYTES)
            wanted, count = item.size or 0, file.tell()
        if count < wanted:
            raise EOFError(f"The download of {self._url} ended early")


def _end(item: Item, start: int) -> int:
    return min(start + packs.PART_BYTES, item.size or 0)


def _item(path: str, info: dict[str, Any]) -> Item:
    stamp = next((str(info[name]) for name in (*STAMPS, *TIMES) if info.get(name)), None)
    return Item(path, info.get("size"), stamp)


def _walk_local(place: Path, name: str, above: tuple[Path, ...]) -> Iterator[tuple[str, Item | None]]:
    """Yield the files and folders at a local path. Unlike fsspec, it follows links and has exact times."""
    if place.is_dir():
        if (resolved := place.resolve()) in above:
            raise InvalidError(f"The link {place} leads to a folder that it is in, so it cannot be copied")
        yield name, None
        for child in place.iterdir():
            yield from _walk_local(child, f"{name}/{child.name}" if name else child.name, (*above, resolved))
    elif place.is_file():
        status = place.stat()
        stamp = f"{status.st_mtime_ns} {status.st_ctime_ns}"
        yield name, Item(str(place), status.st_size, stamp, status.st_mode & 0o777 | 0o600)
    else:
        raise InvalidError(f"{place} is a broken link, a pipe, a socket or a device, so it cannot be copied")
