"""What a file or a folder consists of, as the entries of its listing."""

import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from rayflow.model.errors import InvalidError
from rayflow.storage.packs import BLOCK_BYTES, Entry

# Padding smaller files would cost more than sharing their blocks saves.
SMALLEST_ALIGNED = 2**20


def scan(top: Path, vanishes: Callable[[Path], bool]) -> list[Entry]:
    """List a file or a folder, and give each file its offset.

    `top` has its links resolved. `vanishes` says whether a place ends with the attempt: no link may name one.
    """
    entries, offset = [], 0
    for entry in _walk(top, "", top, vanishes, ()):
        if entry.size:
            offset = aligned(offset, entry.size)
            entry, offset = entry._replace(offset=offset), offset + entry.size
        entries.append(entry)
    return entries


def aligned(offset: int, size: int) -> int:
    return offset + -offset % BLOCK_BYTES if size >= SMALLEST_ALIGNED else offset


def real(path: Path) -> Path:
    """Resolve links. Unlike `Path.resolve`, it does the same with a loop of links in every Python."""
    return Path(os.path.realpath(path))


def _walk(
    place: Path, path: str, top: Path, vanishes: Callable[[Path], bool], above: tuple[Path, ...]
) -> Iterator[Entry]:
    status = place.lstat()
    if stat.S_ISLNK(status.st_mode):
        destination = real(place)
        if destination.is_relative_to(top):
            yield Entry(path, "link", target=os.path.relpath(destination, (top / path).parent))
        elif not vanishes(destination):
            yield Entry(path, "link", target=str(destination))
        elif not destination.exists():
            yield Entry(path, "link", target=str(place.readlink()))
        elif any(folder.is_relative_to(destination) for folder in above):
            raise InvalidError(f"The link {place} leads to a folder that it is in, so it cannot be stored. Remove it.")
        else:
            yield from _walk(destination, path, top, vanishes, above)
    elif stat.S_ISDIR(status.st_mode):
        # A copy must be removable, and a file in it readable, by a user who is not root.
        yield Entry(path, "folder", status.st_mode & 0o777 | 0o700)
        for child in sorted(place.iterdir(), key=str):
            yield from _walk(child, f"{path}/{child.name}" if path else child.name, top, vanishes, (*above, place))
    elif stat.S_ISREG(status.st_mode):
        yield Entry(path, "file", status.st_mode & 0o777 | 0o400, status.st_size, status.st_mtime_ns)
    else:
        raise InvalidError(f"{place} is a pipe, a socket or a device, so it cannot be stored. Remove it.")
