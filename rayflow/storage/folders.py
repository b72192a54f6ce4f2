"""Durable writes, reads and exact listings in a storage root that is a folder."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO

SYNCING_THREADS = 8


def write_with(path: Path, fill: Callable[[IO[bytes]], object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _new_draft(path.parent)
    try:
        with draft.open("wb") as file:
            fill(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    _sync(path.parent)


def write_all(folder: Path, contents: Mapping[str, bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    drafts = {name: _new_draft(folder) for name in contents}
    try:
        for name, draft in drafts.items():
            draft.write_bytes(contents[name])
        with ThreadPoolExecutor(SYNCING_THREADS) as pool:
            list(pool.map(_sync, drafts.values()))
        for name in contents:
            drafts[name].replace(folder / name)
            del drafts[name]
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    _sync(folder)


def write_from(path: Path, data: bytes, start: int) -> None:
    """Make a file hold `data`, of which it has the first `start` bytes already. Readers see it grow."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        # A write that failed may have left more, and someone may have removed the file.
        if (size := file.tell()) > start:
            file.truncate(start)
        file.write(memoryview(data)[min(start, size) :])
        file.flush()
        os.fsync(file.fileno())
    if not start:
        _sync(path.parent)


def entries(folder: Path) -> dict[str, int | None]:
    """Return the sizes of a folder's files, and None for its folders.

    Unlike fsspec, it does not take a folder that cannot be read for an empty one.
    """
    found: dict[str, int | None] = {}
    with suppress(FileNotFoundError), os.scandir(folder) as listing:
        for entry in listing:
            with suppress(FileNotFoundError):
                found[entry.name] = None if entry.is_dir(follow_symlinks=False) else entry.stat().st_size
    return found


def walk(folder: Path) -> Iterator[tuple[str, int]]:
    """Yield the path from the folder and the size of each file, at any depth."""
    for name, size in entries(folder).items():
        if size is None:
            yield from ((f"{name}/{below}", its_size) for below, its_size in walk(folder / name))
        else:
            yield name, size


def read(path: Path, start: int, end: int | None) -> bytes:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        file.seek(min(start, size))
        return file.read(max((size if end is None else min(end, size)) - start, 0))


def _new_draft(folder: Path) -> Path:
    return folder / f".{uuid.uuid4().hex}"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
