"""Each attempt's own working folder.

A worker keeps a copy of a snapshot under a path that stays the same, since its runners have loaded code from there. An
attempt's fork moves the copy to a path of its own and leaves a link behind. When it has ended, the worker moves the
copy back and undoes whatever was done to it. Proved attempts touch no files, so none of this happens for them.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rayflow.bundles.layout import read_options
from rayflow.bundles.snapshots.checkouts import Checkout, Checkouts, remove_path
from rayflow.bundles.snapshots.content_cache import ContentCache
from rayflow.model.phrases import first_few
from rayflow.model.protocol.work import Assignment
from rayflow.storage.files import Storage
from rayflow.worker.folders import NodeFolder, WorkerFolder
from rayflow.worker.trash import Trash, throw_away

MOST_NAMED = 10


def describe_removal(written: list[str]) -> str:
    return f"Removed with the working folder: {first_few(written, MOST_NAMED)}. Returned paths are kept.\n"


def move_to_attempt(root: Path, folder: WorkerFolder, attempt_id: int) -> None:
    root.symlink_to(root.rename(folder.attempts / str(attempt_id)))


class WorkingFolders:
    def __init__(self, node: NodeFolder, folder: WorkerFolder, storage: Storage, extra_files: Path | None) -> None:
        """`extra_files` is the `working_dir` of its `runtime_env`, whose files each working folder gets too."""
        self._node, self._folder, self._extra_files = node, folder, extra_files
        self._contents = ContentCache(storage, node.contents)
        self._trash = Trash(folder.trash)
        self._checkouts = Checkouts(folder.checkouts, self._contents, self._trash.add)
        self._root: Path | None = None
        folder.attempts.mkdir(exist_ok=True)

    def has(self, snapshot_id: str) -> bool:
        return self._checkouts.has(snapshot_id)

    def prepare(self, assignment: Assignment) -> Path:
        """Make the worker's copy of the assignment's snapshot, and return its root."""
        snapshot_id, order = assignment.run.snapshot_id, assignment.orders[0]
        if order.rank:
            return self._join_gang(snapshot_id, order.rank.gang_id)
        if self._root is None or self._root.name != snapshot_id:
            self._root = None
            self._root = self._with_extra_files(self._checkouts.get(snapshot_id).path)
            self._trash.empty()
        return self._root

    def reset(self) -> list[str]:
        """Undo what code that has ended did to its folder, and return the paths that it had written."""
        with suppress(OSError):
            self._trash.add(self._folder.scratch)
        root, self._root = self._root, None
        written = self._reset(root) if root else []
        self._trash.empty()
        return written

    def _reset(self, root: Path) -> list[str]:
        for moved in self._folder.attempts.iterdir():
            with suppress(OSError):  # Then the copy is made anew.
                remove_path(root)
                moved.rename(root)
            remove_path(moved)
        if not (written := [name for name in self._checkouts.reset(root.name) if not name.endswith("__pycache__/")]):
            return []
        prefix = f"{read_options(root).working_folder}/"
        written = [name.removeprefix(prefix) for name in written]
        return [name for name in written if not (self._extra_files and (self._extra_files / name).exists())]

    def _with_extra_files(self, root: Path) -> Path:
        if self._extra_files:
            shutil.copytree(self._extra_files, root / read_options(root).working_folder, dirs_exist_ok=True)
        return root

    def _join_gang(self, snapshot_id: str, gang_id: int) -> Path:
        """Find the folder that a node's ranks share, as under `torchrun`. One often prepares it for the others."""
        shared = self._node.gangs / str(gang_id)
        with _locked(self._node.gangs):
            shared.mkdir(exist_ok=True)
            self._folder.gang.write_text(shared.name)
        with _locked(shared):
            if not (shared / snapshot_id).exists():
                remove_path(shared / "draft")
                checkout = Checkout(shared / "draft", self._contents)
                checkout.switch(self._contents.manifest(snapshot_id))
                self._with_extra_files(checkout.path)
                checkout.move(shared / snapshot_id)
        return shared / snapshot_id


def remove_ended_gangs(node: NodeFolder) -> None:
    """Remove the folders of the gangs that have no worker left on the node."""
    with _locked(node.gangs):
        if ended := {path.name for path in node.gangs.iterdir()}:
            for worker in node.all_workers():
                with suppress(FileNotFoundError):
                    ended.discard(worker.gang.read_text())
        for name in ended:
            throw_away(node, node.gangs / name)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
