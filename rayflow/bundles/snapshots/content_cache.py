"""Reading snapshots through a machine's cache, so that it fetches only what a new one has changed."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import IO

import msgspec

from rayflow.bundles.snapshots.manifests import Manifest, read_content, read_manifest
from rayflow.settings import settings
from rayflow.storage.files import Storage
from rayflow.storage.node_cache import NodeCache

# The cache's bound, in snapshots of the largest size.
ROOM = 4


class ContentCache:
    def __init__(self, storage: Storage, folder: Path) -> None:
        self._storage = storage
        self._cache = NodeCache(folder, ROOM * settings().dag_processor.max_snapshot_mib << 20)
        self._folder = folder

    def manifest(self, snapshot_id: str) -> Manifest:
        def fetch(file: IO[bytes]) -> None:
            file.write(msgspec.json.encode(read_manifest(self._storage, snapshot_id)))

        # Kept even from a storage on this disk, since attempts read it, and most have no other use for the storage.
        with self._cache.open(f"{snapshot_id}.json", fetch) as file:
            return msgspec.json.decode(file.read(), type=Manifest)

    def fetch(self, digests: Iterable[str]) -> None:
        """Fetch these files into the cache, several at a time."""
        if not self._is_on_this_disk:
            self._storage.each(lambda digest: self._open(digest).close(), list(digests))

    def read(self, digest: str) -> bytes:
        if self._is_on_this_disk:
            return read_content(self._storage, digest)
        with self._open(digest) as file:
            return file.read()

    @cached_property
    def _is_on_this_disk(self) -> bool:
        """Whether the storage is on this disk, and so as quick as a cache would be."""
        self._folder.mkdir(parents=True, exist_ok=True)
        root = self._storage.local_path("")
        return root is not None and root.stat().st_dev == self._folder.stat().st_dev

    def _open(self, digest: str) -> IO[bytes]:
        return self._cache.open(digest, lambda file: file.write(read_content(self._storage, digest)))
