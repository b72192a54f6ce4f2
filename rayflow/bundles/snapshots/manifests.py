"""Immutable snapshots of code. Each is a manifest of files, and both are stored under the hash of their content."""

import fcntl
import hashlib
import os
import shutil
import stat
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from rayflow.model.bundles import OPTIONS_FILE, BundleOptions
from rayflow.model.errors import NotFoundError
from rayflow.storage.files import TRANSFERS, Storage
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


class Snapshot(Struct, frozen=True):
    id: str
    files: Manifest


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def folders_of(names: Iterable[str]) -> set[str]:
    """Every folder on the way to these files, with the empty name for the root."""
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
    """Remembers the files that it has seen, so that a snapshot costs about what changed since the last."""

    def __init__(self, storage: Storage, options: BundleOptions | None = None) -> None:
        self._storage = storage
        self._options = msgspec.json.encode(options) if options and options != BundleOptions() else None
        self._last: Snapshot | None = None
        self._known: dict[tuple[int, int, int, int, int], Entry] = {}

    def write(self, listing: "Listing") -> Snapshot:
        """Store the listed files. Those that turn out to be unreadable are added to `listing.left_out`."""
        settled = time.time_ns() - SETTLED_AFTER_NS
        if self._last and not self._storage.exists(manifest_name(self._last.id)):
            return self._write_afresh(listing)
        files, known, contents, held = {}, {}, {}, 0
        if self._options:
            files[OPTIONS_FILE] = Entry(digest_of(self._options), executable=False)
            contents[digest_of(self._options)] = self._options
        for name, (path, status) in sorted(listing.files.items()):
            identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if not (entry := self._known.get(identity)):
                try:
                    content = Path(path).read_bytes()
                except OSError as error:
                    listing.report_unreadable(name, path, error)
                    continue
                entry = Entry(digest_of(content), executable=bool(status.st_mode & stat.S_IXUSR))
                contents[entry.digest] = content
                if (held := held + len(content)) > MOST_HELD_BYTES:
                    pin(self._storage, list(map(content_name, contents)))
                    self._store(contents)
                    contents, held = {}, 0
            files[name] = entry
            if status.st_ctime_ns < settled:
                known[identity] = entry
        if self._last is None or files != self._last.files:
            pin_snapshot(self._storage, files)
            if self._last and not self._storage.exists(manifest_name(self._last.id)):
                return self._write_afresh(listing)
            self._store(contents)
            self._last = Snapshot(write_manifest(self._storage, files), files)
        self._known = known
        return self._last

    def _store(self, contents: dict[str, bytes]) -> None:
        self._storage.write_all(CONTENTS, {one: contents[one] for one in lacking(self._storage, contents)})

    def _write_afresh(self, listing: "Listing") -> Snapshot:
        """`db clean` has removed the last snapshot, and so perhaps the files that are known from it."""
        self._known, self._last = {}, None
        return self.write(listing)


def pin_snapshot(storage: Storage, files: Manifest) -> None:
    """To be called before looking which of its files are stored already."""
    own = manifest_name(digest_of(msgspec.json.encode(files)))
    pin(storage, {own, *(content_name(entry.digest) for entry in files.values())})


def lacking(storage: Storage, digests: Iterable[str]) -> list[str]:
    found = storage.each(storage.exists, list(map(content_name, asked := list(digests))))
    return [digest for digest, exists in zip(asked, found, strict=True) if not exists]


def write_manifest(storage: Storage, files: Manifest) -> str:
    """Return its id."""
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


def materialize(storage: Storage, snapshot_id: str, cache: Path) -> Path:
    """The snapshot's root on local disk, with dags/ and plugins/ in it. Any number of processes may ask at once."""
    root = cache / snapshot_id
    if root.is_dir():
        return root
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.is_dir():
            partial = cache / ".partial"
            shutil.rmtree(partial, ignore_errors=True)
            _unpack(storage, read_manifest(storage, snapshot_id), partial)
            partial.rename(root)
    return root


def _unpack(storage: Storage, files: Manifest, root: Path) -> None:
    for folder in {"dags", "plugins", *folders_of(files)}:
        (root / folder).mkdir(parents=True, exist_ok=True)

    def fetch(name: str) -> None:
        # Read-only, since every run of the snapshot on this machine shares the copy.
        mode = 0o555 if files[name].executable else 0o444
        with os.fdopen(os.open(root / name, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            file.write(read_content(storage, files[name].digest))

    with ThreadPoolExecutor(TRANSFERS) as pool:
        list(pool.map(fetch, files))
