"""One attempt's use of the cache: looking a result up, recording what the task reads, and keeping what it returns."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from rayflow.model.errors import ConflictError, NotFoundError
from rayflow.model.protocol.work import Pushed, Reused
from rayflow.sdk import read_notes
from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.cache import miss_reasons, outputs
from rayflow.sdk.cache.dependencies import dependencies_of
from rayflow.sdk.cache.entries import Digests, Entries, Entry, salted, unescape
from rayflow.sdk.cache.history import History, SharesHistory
from rayflow.sdk.cache.inputs import Inputs
from rayflow.sdk.cache.keys import Key
from rayflow.sdk.cache.state import outside_files
from rayflow.sdk.cache.state.fingerprints import Fingerprint, Uncacheable
from rayflow.sdk.cache.state.loaded_modules import LoadedModules
from rayflow.sdk.cache.state.project import Project
from rayflow.sdk.cache.tracing.load_recording import recorded_load
from rayflow.sdk.cache.tracing.recording import Recording
from rayflow.sdk.code_analysis import Mentions
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.read_notes import CHILD_NOTES, Kind

log = logging.getLogger("rayflow.task")

LONGEST_REASON = 1000


class TaskCache:
    def __init__(self, task: BaseOperator, context: Context) -> None:
        """Work out the key of a task whose fields have been rendered."""
        ti, self._context, self._runtime = context.ti, context, context.dag_run.runtime
        self._entries, self._project = Entries(self._runtime.storage), Project(self._runtime)
        self._sealer = context.dag_run.sealer
        self._history = task._history() if isinstance(task, SharesHistory) else History()
        self._loaded = self._history.loaded = self._history.loaded or LoadedModules(self._project)
        self._inputs = Inputs(context, self._project, self._loaded)
        self._load = recorded_load(self._runtime)
        if self._load:
            for name in self._load.files.written_within():
                self._project.rewritten[name] = outside_files.tree(f"{self._project.root}/{name}", None)
        self._task = repr((ti.dag_id, ti.task_id, ti.map_index))
        self._reason = ""
        self._key: Key | None = None
        self._recording: Recording | None = None
        try:
            self._key = Key(task, context, self._project, self._loaded)
        except Uncacheable as error:
            self._reason = f"Not cached, because {error}."

    @property
    def reason(self) -> str:
        """Why a result was or was not reused, for people."""
        return "".join(letter if letter.isprintable() else "?" for letter in self._reason[:LONGEST_REASON])

    def find(self) -> Reused | None:
        key, order = self._key, self._context.ti.order
        if key is None:
            return None
        if order.cache == "refresh":
            self._reason = "Missed: it was cleared, which computes a result again."
            return None
        for entry in self._entries.under(key.name):
            if change := self._change_since(entry, key):
                self._reason = self._reason or f"Missed: {change} since {entry.result.origin}."
            elif order.rank:
                # The ranks of a gang must all run or none, so only its probe may end it early.
                self._reason = "Missed: it had no result to reuse when its gang was placed."
                return None
            elif (reused := self._opened(entry.result)) is None:
                self._reason = "Missed: its result holds a secret, which this installation has no key for."
            elif not outputs.pin_stored(reused.values, self._runtime.storage):
                self._reason = f"Missed: the result of {entry.result.origin} has been removed from storage."
            else:
                is_whole = any(kind is Kind.PROJECT for kind, _, _ in entry.dependencies.items)
                same = f"its code, its arguments and {'the whole project' if is_whole else 'all that it read'}"
                self._reason = f"Reused the result of {entry.result.origin}, since {same} are unchanged."
                return reused
        if not self._reason:
            latest = self._entries.read_parts(self._task)
            self._reason = f"Missed: {miss_reasons.how_key_differs(key, self._read_at_import(), latest)}"
        return None

    def _opened(self, result: Reused) -> Reused | None:
        try:
            values = tuple(replace(one, data=self._sealer.unseal(one.data)) for one in result.values)
        except (NotFoundError, ConflictError):
            return None
        return replace(result, values=values)

    def _change_since(self, entry: Entry, key: Key) -> str | None:
        for dependencies in (entry.dependencies, *map(self._entries.read_rank, entry.marks)):
            if dependencies is None:
                return "its gang has not succeeded on every rank"
            fingerprint = key.fingerprint.branch()
            for kind, escaped, then in dependencies.items:
                name = unescape(escaped)
                try:
                    name = self._runtime.storage.open_envelope(name).text if kind is Kind.DATA else name
                except (NotFoundError, ConflictError):
                    return "the key that the URL of its data was sealed with has gone"
                try:
                    now = salted(dependencies.salt, self._inputs.state(kind, name, fingerprint))
                except Uncacheable:
                    now = "unknowable"
                if now != then:
                    return f"{self._inputs.subject(kind, name)} {_how_changed(then, now)}"
        return None

    def _read_at_import(self) -> dict[str, str]:
        if self._load is None:
            return {}
        project, data = self._project, self._project.files.keys() - self._loaded.files()
        read = (name for kind, name in self._load.reads if kind is Kind.FILE)
        return {project.shown(name): project.files[name] for name in read if name in data}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record what the task's own code reads. An actor's instance keeps that even if the call fails."""
        if (key := self._key) is None:
            with self._history.unrecorded_call():
                yield
            return
        fingerprint = key.fingerprint.branch()
        recording = self._recording = self._new_recording(fingerprint)
        if self._load and self._context.ti.order.rank:
            # The other ranks on the node may still be importing from the folders that they all share.
            recording.files.explained |= self._load.files.explained & self._project.folders.keys()
        recording.counted_urls = key.fingerprint.urls
        recording.mention(key.fingerprint.texts)
        from_children = self._runtime.scratch_folder() / f"cache-notes-{self._context.ti.order.attempt_id}"
        os.environ[CHILD_NOTES] = str(from_children)
        try:
            with recording.watching_kernel(self._loaded.files()), recording.watching_python():
                yield
        finally:
            os.environ.pop(CHILD_NOTES, None)
            for kind, name in read_notes.take_from_children(from_children):
                recording.add(kind, name)
            if fingerprint.has_met_c_library:
                recording.note_unseen("it called a C library")
            self._add_what_came_before(recording, key)
            try:
                self._history.add(dependencies_of(recording, self._project, self._inputs, fingerprint))
            except Uncacheable as error:
                self._history.problem = str(error)

    def _new_recording(self, fingerprint: Fingerprint) -> Recording:
        """Make a recording that also notes what the task uses of loaded modules.

        A module that is loaded already opens no file as it is imported, so what it holds counts by value.
        """

        def on_import(module: str, used: Mentions | None) -> None:
            for name in map(":".join, self._loaded.members(module, used, set())):
                try:
                    if (Kind.MEMBER, name) not in recording.reads:
                        recording.add(Kind.MEMBER, name, self._inputs.state(Kind.MEMBER, name, fingerprint))
                except Uncacheable as error:
                    recording.problem = str(error)

        recording = Recording(self._project, self._runtime, on_import)
        return recording

    def _add_what_came_before(self, recording: Recording, key: Key) -> None:
        order = self._context.ti.order
        # What it read before it deferred was recorded in another process, and asset events belong to their run.
        if order.resumption or self._context.has_read("outlet_events"):
            recording.add(Kind.RUN, "")
        if order.first_started_at and self._context.has_read("checkpoint"):
            recording.note_unseen("it may have resumed from a checkpoint")
        if self._history.unseen:
            recording.note_unseen(self._history.unseen)
        if self._load:
            self._load.pass_on(recording, self._loaded.files(), None if recording.unseen else key.effect_lines)

    def keep(self, values: Iterable[Pushed]) -> None:
        if self._key is None or self._recording is None:
            return
        ti, values = self._context.ti, tuple(values)
        try:
            if self._history.problem:
                raise Uncacheable(self._history.problem)
            named = outputs.named_by(values, self._runtime.storage, self._recording.files)
            states = self._history.states | {place: self._inputs.present_state(*place) for place in set(named)}
        except Exception as error:  # Each kind of store has errors of its own.
            self._remark(f"Its result was not kept, because {error}.")
            return
        # A URL may be signed.
        seal = self._runtime.storage.to_envelope
        states = {(kind, seal(name) if kind is Kind.DATA else name): state for (kind, name), state in states.items()}
        if unseen := next((name for kind, name in states if kind is Kind.PROJECT), None):
            self._remark(f"Its result depends on the whole project, since {unseen}.")
        rank, processes = (ti.order.rank.rank, ti.task._resource_request.processes) if ti.order.rank else (0, 1)
        gang = f"cache/ranks/{self._context.dag_run.id}-{ti.order.lead_id}"
        marks = [f"{gang}-{other}.json" for other in range(1, processes)]
        if rank:
            self._entries.write_rank(marks[rank - 1], Digests.of(states))
            return
        result = Reused(
            tuple(map(self._sealer.seal_value, values)),
            tuple(ti.skipped),
            f"{ti.dag_id}.{ti.task_id} in {ti.run_id}",
        )
        self._entries.add(self._key.name, Entry(result, Digests.of(states), marks))
        self._entries.write_parts(
            self._task, result.origin, miss_reasons.explaining_parts(self._key, self._read_at_import())
        )

    def _remark(self, sentence: str) -> None:
        self._reason += f" {sentence}"
        log.info("Cache: %s", sentence)


def _how_changed(then: str, now: str) -> str:
    if not then:
        return "has appeared"
    return "has changed" if now else "has gone"
