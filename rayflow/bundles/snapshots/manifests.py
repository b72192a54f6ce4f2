"""Immutable snapshots of code. Each is a manifest of files, and both are stored under the hash of their content."""

import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from rayflow.model.bundles import OPTIONS_FILE, BundleOptions
from rayflow.model.errors import NotFoundError
from rayflow.storage.files import Storage
from rayflow.storage.pins import pin

if TYPE_CHECKING:
    from rayflow.bundles.listing.folders import Listing

CONTENTS = "code/files"
# Within the resolution of its timestamps, a file can change again without their showing it.
SETTLED_AFTER_NS = 2 * 10**9
# Of the files that have been read and not stored yet.
MOST_HELD_BYTES = 32 * 2**20


class Entry(Struct, frozen=True, array_like=True, gc=False):
    digest: str
    executable: bool


Manifest = dict[str, Entry]
# What changes whenever a file does, and can be had without reading it.
Stamp = tuple[int, ...]


class Snapshot(Struct, frozen=True):
    id: str
    files: Manifest


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def entry_of(content: bytes, mode: int = 0) -> Entry:
    return Entry(digest_of(content), executable=bool(mode & stat.S_IXUSR))


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_mode


def is_settled(status: os.stat_result, now_ns: int) -> bool:
    """Return whether a file last changed so long ago that any further change will show in its stamp."""
    return status.st_ctime_ns < now_ns - SETTLED_AFTER_NS


def folders_of(names: Iterable[str]) -> set[str]:
    """Return every folder on the way to these files, with the empty name for the root."""
    folders = {""}
    for folder in {name.rpartition("/")[0] for name in names}:
        while folder not in folders:
            folders.add(folder)
            folder = folder.rpartition("/")[0]
    return folders


def manifest_name(snapshot_id: str) -> str:
    return f"code/snapshots/{snapshot_id}.json"


def content_name(digest: str) -> str:
    return f"{CONTENTS}/{digest}"


class SnapshotWriter:
    """Writes snapshots. It remembers the files that it has seen, so that each costs about what has changed."""

    def __init__(self, storage: Storage, options: BundleOptions | None = None) -> None:
        self._storage = storage
        self._options = msgspec.json.encode(options) if options and options != BundleOptions() else None
        self._last: Snapshot | None = None
        self._known: dict[Stamp, Entry] = {}

    def write(self, listing: "Listing") -> Snapshot:
        """Store the listed files. Those that turn out to be unreadable are added to `listing.left_out`."""
        now = time.time_ns()
        if self._last and not self._storage.exists(manifest_name(self._last.id)):
            return self._write_afresh(listing)
        files, known, contents, held = {}, {}, {}, 0
        if self._options:
            files[OPTIONS_FILE] = entry_of(self._options)
            contents[digest_of(self._options)] = self._options
        for name, (path, status) in sorted(listing.files.items()):
            stamp = stamp_of(status)
            if not (entry := self._known.get(stamp)):
                try:
                    content = Path(path).read_bytes()
                except OSError as error:
                    listing.report_unreadable(name, path, error)
                    continue
                entry = entry_of(content, status.st_mode)
                contents[entry.digest] = content
                if (held := held + len(content)) > MOST_HELD_BYTES:
                    pin(self._storage, list(map(content_name, contents)))
                    write_contents(self._storage, contents, contents.__getitem__)
                    contents, held = {}, 0
            files[name] = entry
            if is_settled(status, now):
                known[stamp] = entry
        if self._last is None or files != self._last.files:
            pin_snapshot(self._storage, files)
            if self._last and not self._storage.exists(manifest_name(self._last.id)):
                return self._write_afresh(listing)
            write_contents(self._storage, contents, contents.__getitem__)
            self._last = Snapshot(write_manifest(self._storage, files), files)
        self._known = known
        return self._last

    def _write_afresh(self, listing: "Listing") -> Snapshot:
        """Forget all and write again, since `db clean` has removed the last snapshot and perhaps its files."""
        self._known, self._last = {}, None
        return self.write(listing)


def with_options(storage: Storage, snapshot: Snapshot, options: BundleOptions) -> Snapshot:
    """Store a snapshot that has the same files and these options."""
    if options == BundleOptions():
        return snapshot
    entry = entry_of(content := msgspec.json.encode(options))
    files = {OPTIONS_FILE: entry} | {name: one for name, one in snapshot.files.items() if name != OPTIONS_FILE}
    pin_snapshot(storage, files)
    write_contents(storage, [entry.digest], lambda _: content)
    return Snapshot(write_manifest(storage, files), files)


def pin_snapshot(storage: Storage, files: Manifest) -> None:
    """Keep a snapshot's files from `db clean`. Call it before looking which of them are stored already."""
    own = manifest_name(digest_of(msgspec.json.encode(files)))
    pin(storage, {own, *(content_name(entry.digest) for entry in files.values())})


def lacking(storage: Storage, digests: Iterable[str]) -> list[str]:
    found = storage.each(storage.exists, list(map(content_name, asked := list(digests))))
    return [digest for digest, exists in zip(asked, found, strict=True) if not exists]


def write_contents(storage: Storage, digests: Iterable[str], read: Callable[[str], bytes]) -> None:
    """Store those of the files that the storage lacks. `read` gives the content that has a digest."""
    storage.write_all(CONTENTS, {digest: read(digest) for digest in lacking(storage, digests)})


def write_manifest(storage: Storage, files: Manifest) -> str:
    """Store a manifest, and return the snapshot's id."""
    storage.write(manifest_name(snapshot_id := digest_of(manifest := msgspec.json.encode(files))), [manifest])
    return snapshot_id


def read_manifest(storage: Storage, snapshot_id: str) -> Manifest:
    try:
        return msgspec.json.decode(storage.read(manifest_name(snapshot_id)), type=Manifest)
    except FileNotFoundError:
        raise NotFoundError(
            f"The code snapshot {snapshot_id} is not in {storage.url}. "
            "[core] storage must name a place that every machine reaches."
        ) from None


def read_content(storage: Storage, digest: str) -> bytes:
    return storage.read(content_name(digest))
