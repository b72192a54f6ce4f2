"""What shipping a project has found out about it, kept so that the next time costs about what has changed."""

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from rayflow.bundles.snapshots.manifests import Entry, Stamp, digest_of
from rayflow.settings import Settings
from rayflow.version import __version__

KEPT_SECONDS = 30 * 86400


class ProjectIndex(Struct):
    # The stamp is empty if the file had not settled, and the entry is None if the file holds a key.
    files: dict[str, tuple[Stamp, Entry | None]] = {}
    # For each folder: a digest of its names and rules, and those of the names that are left out.
    ignored: dict[str, tuple[str, set[str]]] = {}
    # By the digest of a module's name and file: what it surely imports, and all that it may.
    imports: dict[str, tuple[list[str], list[str]]] = {}
    # The snapshot that was last made of it, most of whose files a server then need not look for.
    snapshot_id: str | None = None


def read_index(settings: Settings, root: Path) -> ProjectIndex:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.msgpack.decode(_path(settings, root).read_bytes(), type=ProjectIndex)
    return ProjectIndex()


def write_index(settings: Settings, root: Path, index: ProjectIndex) -> None:
    path = _path(settings, root)
    with suppress(OSError, UnicodeError):  # It is only about speed.
        settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(msgspec.msgpack.encode(index))
        draft.replace(path)
        for other in path.parent.iterdir():
            if time.time() - other.stat().st_mtime > KEPT_SECONDS:
                other.unlink()


def _path(settings: Settings, root: Path) -> Path:
    """Return where a project's index is. Each release has its own, since another may leave out other files."""
    return settings.home / "projects" / digest_of(os.fsencode(f"{__version__} {root}"))
