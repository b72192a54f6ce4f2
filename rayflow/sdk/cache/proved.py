"""What goes into the result of a task that is proved to only compute, and to read Variables and the environment.

Such attempts share a process and take microseconds, so all that they have in common is digested once.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from cachetools import LRUCache

from rayflow.model.protocol.work import Pushed
from rayflow.sdk import read_notes
from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.cache import keys
from rayflow.sdk.cache.entries import Digests
from rayflow.sdk.cache.history import States
from rayflow.sdk.cache.inputs import Inputs
from rayflow.sdk.cache.keys import Key
from rayflow.sdk.cache.state.environment import FROM_REQUEST
from rayflow.sdk.cache.state.loaded_modules import LoadedModules
from rayflow.sdk.cache.state.project import Project
from rayflow.sdk.cache.tracing.callers import Caller, find_caller
from rayflow.sdk.cache.tracker import change_since
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.read_notes import Kind
from rayflow.sdk.values import encoding

KEPT_TASKS = 256
_ENVIRON: Any = type(os.environ)


class SharedProcess:
    """What the proved attempts of one process have in common."""

    # Set while an attempt runs whose task is proved.
    current: "SharedProcess | None" = None

    def __init__(self) -> None:
        self._start: _Start | None = None
        self._keys = LRUCache[tuple[str, str, str | None], Key](KEPT_TASKS)

    def __enter__(self) -> None:
        SharedProcess.current = self

    def __exit__(self, *error: object) -> None:
        SharedProcess.current = None

    def track(self, task: BaseOperator, context: Context) -> "ProvedTracker | None":
        """Work out the attempt's key, or raise `Uncacheable`. None if it was given objects, which may do anything."""
        if encoding.has_built_objects:
            return None
        start = self._start = self._start or _Start(task, context)
        given = task._given_key_parts(context)
        keys.refuse_ties_to_run(given)
        # The children that share a task id may be of different functions.
        name = task.dag_id, task.task_id, call.function if (call := context.ti.order.call) else None
        if (shared := self._keys.get(name)) is None:
            shared, parts = start.key.branch(), keys.parts_of(task, context, start.project)
            shared.add({label: value for label, value in parts.items() if label not in given})
            self._keys[name] = shared
        key = shared.branch()
        key.add(given)
        return ProvedTracker(key.finish(), start, context)


class _Start:
    """The process as its file left it."""

    def __init__(self, task: BaseOperator, context: Context) -> None:
        self.project = project = Project(context.dag_run.runtime)
        self.loaded = loaded = LoadedModules(project)
        self.key = Key(project, loaded, keys.new_fingerprint(task, context, project, loaded))
        place = Kind.UNSEEN_ENVIRONMENT, ""
        self.reads = Digests.of({place: Inputs(context, project, loaded).present_state(*place)})


class ProvedTracker:
    """Stands in for a `Tracker`, with no hook that would outlast the attempt."""

    def __init__(self, key: Key, start: _Start, context: Context) -> None:
        self.key, self._start, self._context = key, start, context
        self._states: States = {}

    def change_since(self, reads: Iterable[Digests | None]) -> str | None:
        inputs = Inputs(self._context, self._start.project, self._start.loaded)
        return change_since(reads, self.key, inputs, self._context.dag_run.runtime.storage)

    def read_at_import(self) -> dict[str, str]:
        return {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        read = _ENVIRON.__getitem__

        def noting(environ: object, name: object) -> object:
            value = None
            try:
                return (value := read(environ, name))
            finally:
                if isinstance(name, str) and find_caller()[0] is Caller.AUTHOR:
                    self._on_variable(name, value)

        read_notes.listeners.append(self._on_note)
        _ENVIRON.__getitem__ = noting
        try:
            yield
        finally:
            _ENVIRON.__getitem__ = read
            read_notes.listeners.pop()

    def reads(self, values: Iterable[Pushed]) -> list[Digests]:
        return [Digests.of(self._states), self._start.reads] if self._states else [self._start.reads]

    def _on_variable(self, name: str, value: str | None) -> None:
        # Its request is in the key.
        if name not in FROM_REQUEST or name in self._context.dag_run.runtime.run_environment:
            self._on_note(Kind.ENVIRONMENT, name, self._start.project.relocate(read_notes.state_of(value)))

    def _on_note(self, kind: Kind, name: str, state: str | None) -> None:
        self._states.setdefault((kind, name), "unknown" if state is None else state)
