"""A folder of fetched bytes that all of a machine's processes share, with a bound on its size."""

import fcntl
import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO

# What an entry takes besides its contents, so that tiny ones have a bound too.
OVERHEAD_BYTES = 4096
# Making room reads the whole folder, so it makes enough for many entries.
KEPT_FRACTION = 0.8


class NodeCache:
    """Caches bytes by key in a folder, and evicts those that were used longest ago.

    An entry never changes. Its readers hold it open, so it can be evicted at any moment.
    """

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self._most = folder, most_bytes
        self._entries, self._drafts = folder / "entries", folder / "drafts"
        self._has_tidied = False

    def open(self, key: str, fill: Callable[[IO[bytes]], object]) -> IO[bytes]:
        """Open an entry for reading.

        `fill` writes an entry that is missing, while others who want it wait. One past the bound is not kept.
        """
        entry = self._entry(key)
        while not (file := _open_used(entry)):
            self._prepare()
            draft = self._drafts / entry.name
            with draft.open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if _is_at(lock, draft):
                    try:
                        if not entry.exists():
                            return self._add(draft, entry, fill)
                    finally:
                        if _is_at(lock, draft):
                            draft.unlink()
        return file

    def discard(self, key: str) -> None:
        self._entry(key).unlink(missing_ok=True)

    def _entry(self, key: str) -> Path:
        # Entries are not synced, so one from before a crash of the machine may lack its contents.
        return self._entries / hashlib.sha256(ascii((_boot_id(), key)).encode()).hexdigest()[:40]

    def _prepare(self) -> None:
        """Make the folders, which anyone may have removed. The first time, remove the drafts of killed processes."""
        for folder in (self._entries, self._drafts):
            folder.mkdir(parents=True, exist_ok=True)
        if self._has_tidied:
            return
        self._has_tidied = True
        for draft in self._drafts.iterdir():
            with suppress(BlockingIOError, FileNotFoundError), draft.open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if _is_at(lock, draft):
                    draft.unlink()

    def _add(self, draft: Path, entry: Path, fill: Callable[[IO[bytes]], object]) -> IO[bytes]:
        with draft.open("wb") as file:
            fill(file)
        size, filled = draft.stat().st_size + OVERHEAD_BYTES, draft.open("rb")
        if size <= self._most:
            (self._folder / "used").touch()
            with (self._folder / "used").open("r+b", buffering=0) as count:
                fcntl.flock(count, fcntl.LOCK_EX)
                used = int.from_bytes(count.read(8))
                if used + size > self._most:
                    used = self._evict(min(int(self._most * KEPT_FRACTION), self._most - size))
                os.pwrite(count.fileno(), (used + size).to_bytes(8), 0)
                draft.replace(entry)
        return filled

    def _evict(self, most: int) -> int:
        """Remove the entries that were used longest ago, and return the size of the rest."""
        found = []
        for entry in self._entries.iterdir():
            with suppress(FileNotFoundError):
                status = entry.stat()
                found.append((status.st_mtime_ns, status.st_size + OVERHEAD_BYTES, entry))
        used = sum(size for _, size, _ in found)
        for _, size, entry in sorted(found):
            if used <= most:
                break
            entry.unlink(missing_ok=True)
            used -= size
        return used


def _open_used(entry: Path) -> IO[bytes] | None:
    with suppress(FileNotFoundError):
        os.utime(entry)
        return entry.open("rb")
    return None


def _is_at(file: IO[bytes], path: Path) -> bool:
    """Return whether the open file is still at the path. Whoever had the lock before may have moved it."""
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False


@cache
def _boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    import psutil

    return str(psutil.boot_time())
