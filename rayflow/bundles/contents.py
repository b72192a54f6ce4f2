"""A machine's cache of snapshots' files, by digest, so that it fetches only what a new snapshot has changed."""

import os
import time
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from rayflow.bundles.snapshots import TRANSFERS, Manifest, digest_of, read_content, read_manifest
from rayflow.settings import settings
from rayflow.storage.files import Storage

# Its bound, in snapshots of the largest size.
ROOM = 4
TRIM_SECONDS = 60


class ContentCache:
    """Any number of processes may share the folder."""

    def __init__(self, storage: Storage, folder: Path) -> None:
        self._storage, self._folder = storage, folder

    def manifest(self, snapshot_id: str) -> Manifest:
        return read_manifest(self._storage, snapshot_id)

    def fetch(self, digests: Iterable[str]) -> None:
        """Make reading these quick."""
        if absent := [digest for digest in digests if not os.access(f"{self._folder}/{digest}", os.F_OK)]:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._trim()
            with ThreadPoolExecutor(TRANSFERS) as pool:
                list(pool.map(self._keep, absent))

    def read(self, digest: str) -> bytes:
        # Nothing here is synced, so a crash of the machine may have cut a file short.
        with suppress(FileNotFoundError), open(f"{self._folder}/{digest}", "rb", buffering=0) as file:  # noqa: PTH123
            if digest_of(content := file.readall()) == digest:
                return content
        return read_content(self._storage, digest)

    def _keep(self, digest: str) -> None:
        draft = self._folder / f".{uuid.uuid4().hex}"
        draft.write_bytes(read_content(self._storage, digest))
        draft.replace(self._folder / digest)

    def _trim(self) -> None:
        """Remove what was fetched longest ago."""
        stamp = self._folder / ".trimmed"
        with suppress(FileNotFoundError):
            if time.time() - stamp.stat().st_mtime < TRIM_SECONDS:
                return
        stamp.touch()
        room = ROOM * settings().dag_processor.max_snapshot_mib << 20
        with suppress(FileNotFoundError):  # Another process is at work here, and the next look will do.
            found = [(entry.stat(), entry.name) for entry in os.scandir(self._folder) if entry.name[0] != "."]
            for status, name in sorted(found, key=lambda one: -one[0].st_mtime):
                if (room := room - status.st_blocks * 512) < 0:
                    (self._folder / name).unlink()
