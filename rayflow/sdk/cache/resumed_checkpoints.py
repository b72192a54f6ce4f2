"""Checkpoints across a resume. Beside each lies what its task had read by then, which must not have changed.

A task's folder also lists, under `keys`, which of its task instances have saved under which key.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
from msgspec import Struct

from rayflow.model.protocol.resume import EarlierRun
from rayflow.sdk.cache import shared_data
from rayflow.sdk.cache.entries import Digests
from rayflow.sdk.cache.state.fingerprints import Uncacheable
from rayflow.sdk.cache.tracker import Tracker
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.logs import attempt_log as log
from rayflow.sdk.ml import checkpoints
from rayflow.storage.files import Storage


class SavedReads(Struct):
    """What one rank had read when it saved."""

    key: str
    reads: list[Digests]
    # From rank 0 of a gang: what counts in place of the reads of a rank that does not call `save`.
    of_other_ranks: Digests | None = None
    # A place where it may have read what an earlier task wrote, which no digest has.
    unseen_source: str = ""


class CheckpointRecorder:
    """Records what an attempt's checkpoints depend on, and what it inherits from the one that it loads."""

    def __init__(self, tracker: Tracker, context: Context) -> None:
        self._tracker, self._context, self._storage = tracker, context, context.dag_run.runtime.storage
        self._is_listed = self._has_loaded_unknown = False
        self._inherited: dict[str, Digests] = {}

    @contextmanager
    def observing(self) -> Iterator[None]:
        checkpoints.observers.append(self)
        try:
            yield
        finally:
            checkpoints.observers.pop()

    def inherited_reads(self) -> list[Digests]:
        """Return what the earlier attempts that this one went on from had read, or raise `Uncacheable`."""
        if self._has_loaded_unknown:
            raise Uncacheable("it went on from a checkpoint that other code or other inputs may have made")
        return list(self._inherited.values())

    def on_loaded(self, name: str) -> None:
        if self._context.ti.task._policy.cache:
            self._tracker.note_unseen("it may have resumed from a checkpoint")
        if not self._context.dag_run.info.is_resumable:
            return
        if (reads := _reads_of(self._storage, name, self._tracker, self._context)) is None:
            self._has_loaded_unknown = True
        self._inherited |= {one.salt: one for one in reads or ()}

    def on_saving(self, name: str) -> None:
        run, ti = self._context.dag_run.info, self._context.ti
        if not run.is_resumable:
            return
        rank, key = ti.order.rank.rank if ti.order.rank else 0, self._tracker.key.name
        try:
            saved = SavedReads(key, [self._tracker.reads_so_far(), *self.inherited_reads()])
            saved.unseen_source = self._tracker.unseen_source().encode(errors="replace").decode()
            if ti.order.rank and not rank:
                saved.of_other_ranks = self._tracker.whole_project("not every rank of its gang saves checkpoints")
        except Uncacheable:
            saved = SavedReads("", [])
        except Exception as error:  # The task may be changing its files as they are looked at.
            log.warning("A resume cannot go on from this checkpoint, since recording raised %r", error)
            saved = SavedReads("", [])
        self._storage.write(f"{name}.reads-{rank}", [msgspec.json.encode(saved)])
        if not (rank or self._is_listed):
            folder = checkpoints.folder_of_task(run.id, run.dag_id, run.run_id, run.run_after, ti.task_id)
            self._storage.write(f"{folder}/keys/{key}/{ti.map_index}", [name.rpartition("/")[0].encode()])
            self._is_listed = True


def adopt(tracker: Tracker, context: Context, runs: list[EarlierRun]) -> str:
    """Have the task instance start from a checkpoint of an earlier run, if one still holds. Return a remark."""
    runtime, order, remark, chosen = context.dag_run.runtime, context.ti.order, "", None
    for run_id, name in _saved_under_key(runtime.storage, tracker, context, runs):
        stem = name.rpartition(".")[0]
        if (reads := _reads_of(runtime.storage, stem, tracker, context)) is None:
            remark = remark or f" It starts clean, since what went into its checkpoint in {run_id} is not known."
        elif change := tracker.change_since(reads):
            remark = remark or f" It starts clean, since {change} since its checkpoint in {run_id}."
        elif doubt := shared_data.possible_change(_unseen_source_of(runtime.storage, stem), context, run_id):
            remark = remark or f" It starts clean, since {doubt}."
        elif runtime.claim_checkpoint(int(stem.rpartition("/")[2].partition("-")[0])):
            remark, chosen = f" It goes on from its checkpoint in {run_id}.", name
            break
    # The ranks of a gang must agree, so they keep to what its probe chose.
    if remark and not order.rank:
        context["checkpoint"]._link_to(chosen)
    return remark


def _saved_under_key(
    storage: Storage, tracker: Tracker, context: Context, runs: list[EarlierRun]
) -> Iterator[tuple[str, str]]:
    """Yield the last checkpoint of each task instance that has saved under this key, with its run's id."""
    ti = context.ti
    for run in runs:
        folder = checkpoints.folder_of_task(run.id, ti.dag_id, run.run_id, run.run_after, ti.task_id)
        indexes = storage.sizes(listing := f"{folder}/keys/{tracker.key.name}")
        for index in sorted(indexes, key=lambda one: one != str(ti.map_index)):
            with suppress(FileNotFoundError):
                if name := checkpoints.latest_in(storage, own := storage.read(f"{listing}/{index}").decode()):
                    yield run.run_id, f"{own}/{name}"


def _unseen_source_of(storage: Storage, name: str) -> str:
    return msgspec.json.decode(storage.read(f"{name}.reads-0"), type=SavedReads).unseen_source


def _reads_of(storage: Storage, name: str, tracker: Tracker, context: Context) -> list[Digests] | None:
    """Return all that a checkpoint depends on. None unless it was saved under this key, for other runs too."""
    reads: list[Digests] = []
    of_other_ranks = None
    for rank in range(context.ti.task._resource_request.processes):
        try:
            saved = msgspec.json.decode(storage.read(f"{name}.reads-{rank}"), type=SavedReads)
        except (FileNotFoundError, msgspec.DecodeError):
            if of_other_ranks is None:
                return None
            reads.append(of_other_ranks)
            continue
        if saved.key != tracker.key.name:
            return None
        of_other_ranks = of_other_ranks or saved.of_other_ranks
        reads += saved.reads
    if any(one.is_tied_to_run for one in reads):
        return None
    return list({one.salt: one for one in reads}.values())
