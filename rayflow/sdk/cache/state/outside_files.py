"""The states of files outside the project. A state is empty for what does not exist."""

import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from rayflow.sdk.read_notes import Kind

# A file this small counts by its contents, so that writing it again as it was, or on another node, changes nothing.
LARGEST_HASHED = 16 * 2**20
MOST_HASHED_BYTES = 64 * 2**20
MOST_HASHED_FILES = 1000
MOST_FILES = 100_000


class TooManyFiles(Exception):
    pass


class HashBudget:
    """Bounds the time that a lookup spends on reading files. The rest count by their size and time."""

    def __init__(self) -> None:
        self._bytes = self._files = 0

    def allows(self, size: int) -> bool:
        if size > LARGEST_HASHED or self._bytes + size > MOST_HASHED_BYTES or self._files >= MOST_HASHED_FILES:
            return False
        self._bytes += size
        self._files += 1
        return True


def status_of(path: str) -> os.stat_result | None:
    try:
        return Path(path).stat()
    except (OSError, ValueError):
        return None


def size_of_file(path: str) -> int | None:
    """Return the size of a regular file, and None for anything else."""
    status = status_of(path)
    return status.st_size if status and stat.S_ISREG(status.st_mode) else None


def presence(path: str) -> str:
    status = status_of(path)
    return str(stat.S_IFMT(status.st_mode)) if status else ""


def version(path: str) -> str:
    status = status_of(path)
    return f"{status.st_size} {status.st_mtime_ns}" if status and stat.S_ISREG(status.st_mode) else presence(path)


def contents(path: str) -> str:
    if size_of_file(path) is None:
        return presence(path)
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return version(path)


def listing(path: str) -> str:
    try:
        return repr(sorted(entry.name for entry in Path(path).iterdir()))
    except OSError:
        return presence(path)


def tree(path: str, budget: HashBudget | None) -> str:
    """Digest a file, or all that is beneath a folder. With no budget, every file counts by its contents."""
    digest = hashlib.sha256()
    for count, file in enumerate(_walk(path, frozenset())):
        if budget and count > MOST_FILES:
            raise TooManyFiles(f"there are more than {MOST_FILES:,} files under {path}")
        is_hashed = budget is None or budget.allows(size_of_file(file) or 0)
        digest.update(ascii((file.removeprefix(path), contents(file) if is_hashed else version(file))).encode())
    return digest.hexdigest()


def _walk(path: str, above: frozenset[tuple[int, int]]) -> Iterator[str]:
    """Yield a path and all beneath it, in order of name. Links are followed, but not in circles."""
    yield path
    status = status_of(path)
    if status and stat.S_ISDIR(status.st_mode) and (identity := (status.st_dev, status.st_ino)) not in above:
        for name in sorted(entry.name for entry in Path(path).iterdir()):
            yield from _walk(f"{path}/{name}", above | {identity})


OUTSIDE = {
    Kind.OUTSIDE_CONTENTS: contents,
    Kind.OUTSIDE_VERSION: version,
    Kind.OUTSIDE_PRESENCE: presence,
    Kind.OUTSIDE_LISTING: listing,
}
