"""What a node has learned about its DAG files, kept in its folder for all its workers."""

import os
import time
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

import msgspec

from rayflow.bundles.layout import hides, read_options
from rayflow.worker.libraries import leading_libraries, package_of
from rayflow.worker.messages import FileProfile, Import
from rayflow.worker.proof.bytecode import leading_imports

MOST_PROFILES = 4000


def read_profile(path: Path) -> FileProfile | None:
    try:
        profile = _read(path, path.stat().st_mtime_ns)
    except FileNotFoundError:
        return None
    return profile if time.time() < profile.expires_at else None


@lru_cache(maxsize=16)
def _read(path: Path, version: int) -> FileProfile:
    return msgspec.msgpack.decode(path.read_bytes(), type=FileProfile)


def write_profile(path: Path, profile: FileProfile) -> None:
    """Save a profile. If two workers write at once, what one has learned is lost and is learned again."""
    if not path.exists() and len(others := list(path.parent.iterdir())) >= MOST_PROFILES:
        with suppress(FileNotFoundError):
            for old in sorted(others, key=os.path.getmtime)[: MOST_PROFILES // 2]:
                old.unlink()
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_bytes(msgspec.msgpack.encode(profile))
    draft.replace(path)
    _read.cache_clear()


def first_profile(root: Path, file: str) -> FileProfile:
    """All that is certain without running the file: the libraries that it begins by importing."""
    try:
        code = compile((root / file).read_bytes(), file, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError):  # Each attempt will report it.
        return FileProfile()
    options = read_options(root)
    modules = takewhile(lambda module: not hides(root, options, package_of(module)), leading_imports(code))
    return FileProfile(load_imports=tuple(map(Import, leading_libraries(modules))))
