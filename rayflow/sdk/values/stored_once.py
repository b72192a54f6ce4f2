"""Storing a big value once, however many child tasks are given it."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

from rayflow.storage.spills import new_name


class StoredOnce:
    """Gives equal contents one name in storage, for the length of one attempt."""

    def __init__(self) -> None:
        self._names = defaultdict[bytes, str](new_name)

    def name_for(self, chunks: Sequence[bytes | memoryview]) -> str:
        digest = hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
        return self._names[digest.digest()]
