"""Telling whether two attempts have given a child the same value."""

import hashlib
import json
from typing import Any

from cachetools import LRUCache

from rayflow.model.value_tags import STORED_PATH, STORED_PATH_MARK, TAG
from rayflow.sdk.runtime import TaskRuntime
from rayflow.sdk.values.encoding import inlined
from rayflow.storage import packs

# Neither a pickle nor a name in storage is the same in each process.
OPAQUE = tuple(f'"{TAG}":"{kind}"' for kind in ("pickle", "stored", "stored_json"))
REMEMBERED = 256


class Identities:
    """Gives texts that are equal only for equal values. They are equal for those too, unless one cannot be compared."""

    def __init__(self, runtime: TaskRuntime) -> None:
        self._runtime = runtime
        self._of_objects = LRUCache[str, str](REMEMBERED)
        self._of_paths: dict[packs.StoredPath, str] = {}

    def of(self, value: Any, text: str) -> str:
        """`text` is the value as it was encoded."""
        if not any(mark in text for mark in OPAQUE):
            return json.dumps(json.loads(text, object_hook=self._by_contents)) if STORED_PATH_MARK in text else text
        if (known := self._of_objects.get(text)) is None:
            known = self._of_objects[text] = self._fingerprint(value, text)
        return known

    def _fingerprint(self, value: Any, text: str) -> str:
        # Slow to import.
        from rayflow.sdk.cache.state.fingerprints import Fingerprint, Uncacheable
        from rayflow.sdk.cache.state.loaded_modules import LoadedModules
        from rayflow.sdk.cache.state.project import Project

        project = Project(self._runtime)
        try:
            digest = Fingerprint(project, LoadedModules(project), str(self._runtime.scratch_folder()), {}).of(value)
        except Uncacheable:
            return text
        # The fingerprint knows a file of the working folder only as the project has it.
        return repr((digest.hex(), self._files_in(inlined(text, self._runtime.storage))))

    def _files_in(self, text: str) -> list[Any]:
        files = []

        def note(flat: dict[str, Any]) -> dict[str, Any]:
            if flat.get(TAG) == STORED_PATH:
                files.append(self._by_contents(flat))
            return flat

        if STORED_PATH_MARK in text:
            json.loads(text, object_hook=note)
        return files

    def _by_contents(self, flat: dict[str, Any]) -> Any:
        if flat.get(TAG) != STORED_PATH:
            return flat
        if (path := packs.StoredPath(**flat["value"])) not in self._of_paths:
            storage = self._runtime.storage
            listing = b"".join(packs.pieces(storage, path, path.listing_start, path.listing_end - path.listing_start))
            entries = [entry._replace(modified_ns=0) for entry in packs.entries_in(listing.splitlines())]
            digest = hashlib.sha256(packs.listing_of(entries))
            for piece in packs.pieces(storage, path, path.contents_start, path.bytes):
                digest.update(piece)
            self._of_paths[path] = digest.hexdigest()
        return [path.name, self._of_paths[path]]
