"""What a task saves as it goes, so that its next attempt need not start over.

A checkpoint's name starts with its attempt's id, and the last by name is the one that counts. So an attempt that was
given up for lost, and still runs, cannot displace anything that its successor has saved. Beside it, each rank that
logs metrics leaves a file that says where their curves had got to, and likewise each that has child tasks.
"""

import hashlib
import itertools
import time
from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import msgspec

from rayflow.model.protocol.work import CurveEnd, Order, RunInfo
from rayflow.sdk.exceptions import Preempted
from rayflow.sdk.runtime import TaskRuntime, current_attempt
from rayflow.storage.files import Storage

FOLDER_ENDING, OBJECT_ENDING, LINK_ENDING = ".tar", ".pickle", ".link"
# It names a checkpoint of the run that this one resumes, and counts as older than any attempt's own.
LINK = f"{1:020}-{0:09}{LINK_ENDING}"


class Observer(Protocol):
    """Hears of an attempt's checkpoints, each by its name in storage without the ending."""

    def on_saving(self, name: str) -> None: ...

    def on_loaded(self, name: str) -> None: ...


observers: list[Observer] = []


def folder_of_task(run: int, dag_id: str, run_id: str, run_after: datetime, task_id: str) -> str:
    # Installations may share a storage root, so a run's number alone does not tell it from all others.
    names = (dag_id, run_id, run_after.timestamp(), task_id)
    return f"checkpoints/{run}/{hashlib.sha256(repr(names).encode()).hexdigest()[:24]}"


def latest_in(storage: Storage, folder: str) -> str | None:
    """Return the name of the last checkpoint that was saved in a task instance's folder."""
    saved = [name for name in storage.sizes(folder) if name.endswith((FOLDER_ENDING, OBJECT_ENDING))]
    return saved[-1] if saved else None


class Checkpoint:
    """Saves and loads a task instance's progress. A mapped task's is kept under its item, which `item_key` names."""

    def __init__(
        self,
        runtime: TaskRuntime,
        run: RunInfo,
        order: Order,
        task_id: str,
        keep: int,
        item_key: Callable[[], str | None],
    ) -> None:
        self._runtime, self._keep, self._item_key = runtime, keep, item_key
        self._rank = order.rank.rank if order.rank else 0
        self._attempt_id, self._after = order.lead_id, order.checkpoints_after
        self._numbers = itertools.count()
        self._is_gang, self._has_begun = order.rank is not None, False
        self._unsaved_since: float | None = None
        self._tasks_folder = folder_of_task(run.id, run.dag_id, run.run_id, run.run_after, task_id)
        self._index_folder = f"{self._tasks_folder}/{order.map_index}"

    @cached_property
    def _folder(self) -> str:
        item = self._item_key()
        return f"{self._tasks_folder}/{item}" if item else self._index_folder

    @property
    def is_draining(self) -> bool:
        """Whether the task is being preempted, or its node is about to be taken away. It is time to save."""
        self._note_use()
        return self._runtime.is_draining()

    def save(self, state: Any) -> None:
        """Save any object or, given a folder's `Path`, the folder. In a gang, only rank 0's is kept.

        A task that is being preempted ends here, by `Preempted`, and goes on later from what it has saved.
        """
        from rayflow.sdk.ml import checkpoint_files

        if isinstance(state, Path) and not (self._rank or state.is_dir()):
            raise NotADirectoryError(f"{state} is not a folder. Save the folder that the file is in, or its content.")
        self._runtime.show_progress()
        self._has_begun, unsaved_since = True, self._note_use()
        storage, name = self._runtime.storage, f"{self._folder}/{self._attempt_id:020}-{next(self._numbers):09}"
        if curves := self._runtime.curve_end():
            storage.write(f"{name}.curves-{self._rank}", [msgspec.msgpack.encode(curves)])
        if (attempt := current_attempt()) and attempt.child_keys:
            storage.write(f"{name}.children-{self._rank}", [attempt.child_keys.encode()])
        for observer in observers[-1:]:
            observer.on_saving(name)
        if self._rank:
            return
        if isinstance(state, Path):
            checkpoint_files.write_folder(self._runtime, name + FOLDER_ENDING, state)
        else:
            checkpoint_files.write_with_files(self._runtime, name + OBJECT_ENDING, state)
        self._remove_old()
        self._runtime.show_progress()
        self._unsaved_since = time.monotonic()
        self._runtime.note_checkpoint(self._unsaved_since - unsaved_since)
        # Only on rank 0, since the first rank to leave has the others stopped.
        if self._runtime.preemption_notice():
            # The exception may end only a thread or a forked process, and the task then return what it has so far.
            self._runtime.end_grace()
            raise Preempted

    def load(self) -> Any:
        """Return what was saved last, or None. A folder comes as the `Path` of a copy, which lasts as long as the
        attempt.
        """
        from rayflow.sdk.ml import checkpoint_files

        self._note_use()
        is_first, self._has_begun = not self._has_begun, True
        # The other ranks must start from the same one as rank 0 did, even if that has since saved another.
        latest_attempt = self._attempt_id - 1 if self._rank and is_first else self._attempt_id
        # Release 0.1.0 has left an item's checkpoints under its index.
        for folder in dict.fromkeys((self._folder, self._index_folder)):
            files = self._files(folder)
            if names := _checkpoints(files, latest_attempt):
                break
        else:
            return None
        storage, name = self._runtime.storage, names[-1]
        if name == LINK:
            folder, _, name = storage.read(f"{folder}/{LINK}").decode().rpartition("/")
            if name not in (files := list(storage.sizes(folder))):
                return None  # Its run has been deleted.
        with storage.open(f"{folder}/{name}") as file:
            read = checkpoint_files.read_with_files if name.endswith(OBJECT_ENDING) else checkpoint_files.extract
            state = read(self._runtime, file)
        if is_first:
            self._continue_curves(folder, files, _stem(name))
            if (attempt := current_attempt()) and (keys := f"{_stem(name)}.children-{self._rank}") in files:
                attempt.child_keys.restore(storage.read(f"{folder}/{keys}"))
        if _attempt_of(name) != self._attempt_id:
            for observer in observers[-1:]:
                observer.on_loaded(f"{folder}/{_stem(name)}")
        return state

    def _note_use(self) -> float:
        """Show that the task is worth a grace period, and return since when its work is unsaved."""
        if self._unsaved_since is None:
            self._unsaved_since = time.monotonic()
            self._runtime.note_checkpoint(None)
        return self._unsaved_since

    def _link_to(self, name: str | None) -> None:
        """Start from a checkpoint of another run or, for None, from none."""
        storage, link = self._runtime.storage, f"{self._folder}/{LINK}"
        if name:
            storage.write(link, [name.encode()])
        else:
            storage.remove(link)

    def _continue_curves(self, folder: str, files: list[str], stem: str) -> None:
        end = CurveEnd()
        # A rank that does not call `save` itself counts its steps as rank 0 does.
        if found := [rank for rank in (self._rank, 0) if f"{stem}.curves-{rank}" in files]:
            end = msgspec.msgpack.decode(
                self._runtime.storage.read(f"{folder}/{stem}.curves-{found[0]}"), type=CurveEnd
            )
            end.unsent = end.unsent if found[0] == self._rank else []
        self._runtime.continue_curves(_attempt_of(stem), end)

    def _remove_old(self) -> None:
        files = self._files(self._folder)
        kept = _checkpoints(files, self._attempt_id)[-self._keep :]
        # A slower rank may have yet to load the one that this attempt started from.
        needed = list(map(_stem, _checkpoints(files, self._attempt_id - 1)[-1:])) if self._is_gang else []
        for name in files:
            if _stem(name) < _stem(kept[0]) and _stem(name) not in needed:
                self._runtime.storage.remove(f"{self._folder}/{name}")

    def _files(self, folder: str) -> list[str]:
        """List a folder's files in order, without those from before a clear."""
        return [name for name in self._runtime.storage.sizes(folder) if _attempt_of(name) > self._after]


def _checkpoints(files: list[str], up_to_attempt: int) -> list[str]:
    endings = (FOLDER_ENDING, OBJECT_ENDING, LINK_ENDING)
    return [name for name in files if name.endswith(endings) and _attempt_of(name) <= up_to_attempt]


def _attempt_of(name: str) -> int:
    return int(name.partition("-")[0])


def _stem(name: str) -> str:
    return name.partition(".")[0]
