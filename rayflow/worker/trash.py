"""Removing what an attempt has left without holding up its outcome, since gigabytes can take seconds."""

import itertools
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from rayflow.bundles.snapshots.checkouts import remove_path
from rayflow.worker.folders import NodeFolder


class Trash:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._names = (folder / str(number) for number in itertools.count())
        self._added: list[Path] = []
        self._thread = ThreadPoolExecutor(1)
        self._emptying: Future[None] | None = None

    def add(self, path: Path) -> None:
        """Move a path into the trash, so that it is gone from its place at once."""
        try:
            self._added.append(path.rename(next(self._names)))
        except OSError:  # A read-only folder cannot be moved.
            remove_path(path)

    def empty(self) -> None:
        """Empty it in the background, once the last emptying is over, so that attempts cannot outrun the removal."""
        if self._added:
            if self._emptying:
                self._emptying.result()
            self._emptying, self._added = self._thread.submit(_remove_all, self._added), []


def throw_away(node: NodeFolder, path: Path) -> None:
    """Move a path into the node's trash, since the node agent's answers must not wait for the removal."""
    with suppress(OSError):
        path.rename(node.trash / uuid.uuid4().hex)


def empty_trash_of(node: NodeFolder) -> None:
    _remove_all(list(node.trash.iterdir()))


def _remove_all(paths: list[Path]) -> None:
    for path in paths:
        with suppress(OSError):  # Then it goes with the worker's folder, or the next time.
            remove_path(path)
