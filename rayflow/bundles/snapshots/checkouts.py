"""Copies of snapshots on local disk. Most are writable, for code that may write where it runs.

Copying a project takes far longer than looking at it. So a copy is used again: whatever was changed in it is reset, and
it becomes another snapshot's by getting the files that differ.
"""

import fcntl
import os
import shutil
import stat
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path

from rayflow.bundles.snapshots.content_cache import ContentCache
from rayflow.bundles.snapshots.manifests import Manifest, Stamp, folders_of, stamp_of
from rayflow.storage.files import Storage

KEPT_CHECKOUTS = 4
FOLDER_MODE = 0o755
# Files are dated this far back, so that a write shows even if it comes within one tick of the clock.
BACKDATING_NS = 2 * 10**9

Discard = Callable[[Path], None]


def remove_path(path: str | Path) -> None:
    """Remove a file or a folder, even one that its owner has made read-only."""
    with suppress(FileNotFoundError):
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            Path(path).unlink()
            return
        shutil.rmtree(path, ignore_errors=True)
        Path(path).chmod(stat.S_IRWXU)
        for entry in list(os.scandir(path)):
            remove_path(entry.path)
        Path(path).rmdir()


class Checkout:
    """One copy of a snapshot, at a path where nothing is yet."""

    def __init__(
        self, path: Path, contents: ContentCache, discard: Discard = remove_path, *, file_mode: int = 0o644
    ) -> None:
        self.path, self._discard, self._file_mode = path, discard, file_mode
        self.files: Manifest = {}
        self._contents = contents
        self._stamps: dict[str, Stamp] = {}
        self._folders: set[str] = set()

    def move(self, path: Path) -> None:
        self.path = self.path.rename(path)

    def switch(self, files: Manifest) -> None:
        """Make it hold these files. Nothing may have been changed in it since it was last reset."""
        folders = folders_of(files)
        for name in [name for name, entry in self.files.items() if files.get(name) != entry]:
            (self.path / name).unlink()
            del self._stamps[name]
        for folder in sorted(self._folders - folders, reverse=True):
            (self.path / folder).rmdir()
        self.files, self._folders = files, self._folders & folders
        self._fill(folders)

    def reset(self) -> list[str]:
        """Undo every change. Return what had been added or written over, each folder with a slash."""
        folders, stamps = self._folders, self._stamps
        self._folders, self._stamps = set(), {}
        written: list[str] = []
        with suppress(FileNotFoundError):
            if stat.S_ISDIR(self.path.lstat().st_mode):
                self._keep_unchanged("", folders, stamps, written)
            else:
                self.path.unlink()
        self._fill(folders)
        return sorted(written)

    def _keep_unchanged(self, folder: str, folders: set[str], stamps: dict[str, Stamp], written: list[str]) -> None:
        path, prefix, inner = f"{self.path}/{folder}", folder and f"{folder}/", []
        os.chmod(path, FOLDER_MODE)  # noqa: PTH101
        self._folders.add(folder)
        # Through a descriptor, the kernel need not walk each file's whole path.
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for entry in list(os.scandir(descriptor)):
                name = prefix + entry.name
                if stamps.get(name) == (stamp := stamp_of(entry.stat(follow_symlinks=False))):
                    self._stamps[name] = stamp
                elif (is_folder := entry.is_dir(follow_symlinks=False)) and name in folders:
                    inner.append(name)
                else:
                    self._discard(self.path / name)
                    written.append(f"{name}/" if is_folder else name)
        finally:
            os.close(descriptor)
        for name in inner:
            self._keep_unchanged(name, folders, stamps, written)

    def _fill(self, folders: set[str]) -> None:
        for folder in sorted(folders - self._folders):
            (self.path / folder).mkdir(FOLDER_MODE)
        self._folders = folders
        if len(self._stamps) == len(self.files):
            return
        lacking = {name: self.files[name] for name in self.files.keys() - self._stamps.keys()}
        self._contents.fetch({entry.digest for entry in lacking.values()})
        date, root = time.time_ns() - BACKDATING_NS, str(self.path)
        for name, entry in lacking.items():
            mode = self._file_mode | 0o111 if entry.executable else self._file_mode
            descriptor = os.open(f"{root}/{name}", os.O_WRONLY | os.O_CREAT, mode)
            with os.fdopen(descriptor, "wb") as file:
                file.write(self._contents.read(entry.digest))
                file.flush()
                os.utime(descriptor, ns=(date, date))
                self._stamps[name] = stamp_of(os.fstat(descriptor))


class Checkouts:
    """A few copies, each in a folder that is named for its snapshot. Threads may work on different snapshots."""

    def __init__(self, folder: Path, contents: ContentCache, discard: Discard = remove_path) -> None:
        self._folder, self._contents, self._discard = folder, contents, discard
        self._kept: OrderedDict[str, Checkout] = OrderedDict()
        self._lock = threading.Lock()

    def has(self, snapshot_id: str) -> bool:
        return snapshot_id in self._kept

    def get(self, snapshot_id: str, in_use: Container[str] = ()) -> Checkout:
        """Return a snapshot's copy. That of any other snapshot that is not `in_use` may be given up for it."""
        with self._lock:
            if snapshot_id in self._kept:
                self._kept.move_to_end(snapshot_id)
                return self._kept[snapshot_id]
        files, path = self._contents.manifest(snapshot_id), self._folder / snapshot_id
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._lock:
            spare = [name for name in reversed(self._kept) if name not in in_use]
            similar = next((name for name in spare if _is_similar(self._kept[name].files, files)), None)
            if similar:
                checkout = self._kept.pop(similar)
                checkout.move(path)
            else:
                checkout = Checkout(path, self._contents, self._discard)
                for name in spare[KEPT_CHECKOUTS - 1 :]:
                    self._discard(self._kept.pop(name).path)
        try:
            checkout.switch(files)
        except BaseException:
            remove_path(checkout.path)
            raise
        with self._lock:
            self._kept[snapshot_id] = checkout
        return checkout

    def reset(self, snapshot_id: str) -> list[str]:
        """Reset a snapshot's copy, as `Checkout.reset` does. One that cannot be reset is given up."""
        try:
            return self._kept[snapshot_id].reset() if snapshot_id in self._kept else []
        except Exception:  # Each kind of storage has errors of its own.
            with self._lock, suppress(OSError):
                remove_path(self._kept.pop(snapshot_id).path)
            return []


def _is_similar(old: Manifest, new: Manifest) -> bool:
    """Return whether two snapshots share most files. A sample is enough, since it is only about speed."""
    sample = list(new)[:: len(new) // 100 + 1]
    return 2 * sum(old.get(name) == new[name] for name in sample) > len(sample) and len(old) < 2 * len(new)


def materialize(storage: Storage, snapshot_id: str, cache: Path) -> Path:
    """Return the root of a read-only copy, with dags/ and plugins/ in it, which any number of processes may share."""
    root = cache / snapshot_id
    if root.is_dir():
        return root
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.is_dir():
            contents = ContentCache(storage, cache / ".contents")
            checkout = Checkout(cache / ".partial", contents, file_mode=0o444)
            remove_path(checkout.path)
            checkout.switch(contents.manifest(snapshot_id))
            for folder in ("dags", "plugins"):
                (checkout.path / folder).mkdir(exist_ok=True)
            checkout.move(root)
    return root
