"""What goes into one attempt's result: its key, and what it reads. The cache and a resume both compare by these."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rayflow.model.errors import ConflictError, NotFoundError
from rayflow.model.protocol.work import Pushed
from rayflow.sdk import read_notes
from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.cache import keys, outputs, shared_data
from rayflow.sdk.cache.dependencies import dependencies_of
from rayflow.sdk.cache.entries import Digests, salted, unescape
from rayflow.sdk.cache.history import History, SharesHistory, States
from rayflow.sdk.cache.inputs import Inputs
from rayflow.sdk.cache.keys import Key
from rayflow.sdk.cache.state import outside_files
from rayflow.sdk.cache.state.fingerprints import Fingerprint, Uncacheable
from rayflow.sdk.cache.state.loaded_modules import LoadedModules
from rayflow.sdk.cache.state.project import Project
from rayflow.sdk.cache.tracing import hooks, load_recording
from rayflow.sdk.cache.tracing.recording import Recording
from rayflow.sdk.code_analysis import Mentions
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.read_notes import CHILD_NOTES, Kind
from rayflow.storage.sealed_values import SealingStorage


def history_of(task: BaseOperator) -> History:
    return task._history() if isinstance(task, SharesHistory) else History()


class Tracker:
    """Has an attempt's key, checks what an earlier attempt read, and records what this one reads."""

    def __init__(self, task: BaseOperator, context: Context) -> None:
        """Work out the key of a task whose fields have been rendered, or raise `Uncacheable`."""
        self._context, self._runtime = context, context.dag_run.runtime
        self._project, self._history = Project(self._runtime), history_of(task)
        self._loaded = self._history.loaded = self._history.loaded or LoadedModules(self._project)
        self._inputs = Inputs(context, self._project, self._loaded)
        self._load = load_recording.recorded_load(self._runtime)
        if self._load:
            for name in self._load.files.written_within():
                self._project.rewritten[name] = outside_files.tree(f"{self._project.root}/{name}", None)
        self.key = Key(self._project, self._loaded, keys.new_fingerprint(task, context, self._project, self._loaded))
        self.key.add(keys.parts_of(task, context, self._project), self._history.digests)
        self.key.finish()
        self._fingerprint = self.key.fingerprint.branch()
        self._recording = self._new_recording(self._fingerprint)

    def change_since(self, reads: Iterable[Digests | None]) -> str | None:
        return change_since(reads, self.key, self._inputs, self._runtime.storage)

    def read_at_import(self) -> dict[str, str]:
        """Return the digests of the data files that its modules read as they loaded."""
        if self._load is None:
            return {}
        project, data = self._project, self._project.files.keys() - self._loaded.files()
        read = (name for kind, name in self._load.reads if kind is Kind.FILE)
        return {project.shown(name): project.files[name] for name in read if name in data}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record what the task's own code reads. An actor's instance keeps that even if the call fails."""
        recording = self._recording
        if self._load and self._context.ti.order.rank:
            # The other ranks on the node may still be importing from the folders that they all share.
            recording.files.explained |= self._load.files.explained & self._project.folders.keys()
        recording.counted_urls = self.key.fingerprint.urls
        recording.mention(self.key.fingerprint.texts)
        os.environ[CHILD_NOTES] = str(notes := self._children_notes)
        try:
            with recording.watching_kernel(self._loaded.files()), recording.watching_python():
                yield
        finally:
            os.environ.pop(CHILD_NOTES, None)
            try:
                self._history.add(self._states())
            except Uncacheable as error:
                self._history.problem = str(error)
            except Exception as error:  # The task may have left its files in any state.
                self._history.problem = f"looking at what it read raised {type(error).__name__}"
            notes.unlink(missing_ok=True)

    def reads(self, values: Iterable[Pushed]) -> list[Digests]:
        """Return all that a result depends on, once the recording has ended, or raise `Uncacheable`."""
        if self._history.problem:
            raise Uncacheable(self._history.problem)
        try:
            named = outputs.named_by(values, self._runtime.storage, self._recording.files)
            states = self._history.states | {place: self._inputs.present_state(*place) for place in set(named)}
        except Exception as error:  # Each kind of store has errors of its own.
            raise Uncacheable(str(error)) from None
        return [self._digests(states)]

    def files_left(self) -> list[Digests]:
        """Return the states of the files that it has made outside the project, which later tasks may count on."""
        with hooks.paused():
            states = self._recording.files.left_behind(by_name_too=not self._recording.unseen)
        return [self._digests(states)] if states else []

    def unseen_source(self) -> str:
        """Name a place where it may have read an earlier task's work unseen, or return an empty text."""
        with hooks.paused():
            texts = self.key.fingerprint.texts | self._fingerprint.texts
            return self._runtime.storage.masker().mask(shared_data.unseen_source(self._recording, texts))

    def reads_so_far(self) -> Digests:
        """Return what the running task has read until now, or raise `Uncacheable`."""
        if self._history.problem:
            raise Uncacheable(self._history.problem)
        with hooks.paused():
            self._recording.take_kernel_events()
            return self._digests(self._history.states | self._states())

    def whole_project(self, reason: str) -> Digests:
        """Return what stands for the reads of a process that nothing has recorded."""
        recording = Recording(self._project, self._runtime)
        recording.note_unseen(reason)
        with hooks.paused():
            return self._digests(dependencies_of(recording, self._project, self._inputs, self._fingerprint))

    def note_unseen(self, reason: str) -> None:
        self._recording.note_unseen(reason)

    @property
    def _children_notes(self) -> Path:
        return self._runtime.scratch_folder() / f"cache-notes-{self._context.ti.order.attempt_id}"

    def _digests(self, states: States) -> Digests:
        # A URL may be signed.
        seal = self._runtime.storage.to_envelope
        return Digests.of(
            {(kind, seal(name) if kind is Kind.DATA else name): states[kind, name] for kind, name in states}
        )

    def _states(self) -> States:
        recording = self._recording
        for kind, name in read_notes.told_by_children(self._children_notes):
            recording.add(kind, name)
        if self._fingerprint.has_met_c_library:
            recording.note_unseen("it called a C library")
        self._add_what_came_before(recording)
        return dependencies_of(recording, self._project, self._inputs, self._fingerprint)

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

    def _add_what_came_before(self, recording: Recording) -> None:
        # What it read before it deferred was recorded in another process, and asset events belong to their run.
        if self._context.ti.order.resumption or self._context.has_read("outlet_events"):
            recording.add(Kind.RUN, "")
        if self._history.unseen:
            recording.note_unseen(self._history.unseen)
        if self._load:
            self._load.pass_on(recording, self._loaded.files(), None if recording.unseen else self.key.effect_lines)
        elif load_recording.may_have_read_unseen and self.key.effect_lines != {}:
            recording.note_unseen("its large file configures a library as it loads")


def change_since(reads: Iterable[Digests | None], key: Key, inputs: Inputs, storage: SealingStorage) -> str | None:
    """Say what has changed of all that an earlier attempt read. None stands for a rank that did not succeed."""
    for dependencies in reads:
        if dependencies is None:
            return "its gang has not succeeded on every rank"
        fingerprint = key.fingerprint.branch()
        for kind, escaped, then in dependencies.items:
            name = unescape(escaped)
            try:
                name = storage.open_envelope(name).text if kind is Kind.DATA else name
            except (NotFoundError, ConflictError):
                return "the key that the URL of its data was sealed with has gone"
            try:
                now = salted(dependencies.salt, inputs.state(kind, name, fingerprint))
            except Uncacheable:
                now = "unknowable"
            if now != then:
                return f"{inputs.subject(kind, name)} {_how_changed(then, now)}"
    return None


def _how_changed(then: str, now: str) -> str:
    if not then:
        return "has appeared"
    return "has changed" if now else "has gone"
