"""Work that is too large for a pass. A thread does it beside the passes, each piece in a transaction of its own.

The thread has the run to itself until it is done, so nothing here needs a lock in memory.
"""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

from rayflow.core.changes import Changes
from rayflow.core.queueing.ready_queue import Ready, by_ready_queue
from rayflow.core.runs import advance, callbacks
from rayflow.core.runs.graph import Graph
from rayflow.model.rows import RunHead, RunRow
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.scheduler.error_boundary import RunErrorBoundary
from rayflow.scheduler.run_creation import create_for_events
from rayflow.scheduler.runs import saving
from rayflow.scheduler.runs.steps import Step
from rayflow.store.coordination import lease
from rayflow.store.db import dialects
from rayflow.store.db.database import Database, LockedError
from rayflow.store.definitions import schedules
from rayflow.store.runs import live

T = TypeVar("T")

LOCK_SECONDS = 2


class Done(NamedTuple):
    step: Step
    ready: Ready


class LargeSteps:
    """Does large steps one at a time. A result is None if someone else has changed or locked the run meanwhile."""

    def __init__(
        self, database: Database, secrets_store: SecretsStore, generation: int, wake: Callable[[], None]
    ) -> None:
        self._database = database
        self._secrets_store = secrets_store
        self._generation = generation
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "large-steps")

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def load(self, head: RunHead, graph: Graph, may_start: bool) -> Future[Done | None]:
        return self._submit(lambda: self._load(head, graph, may_start))

    def finish(self, step: Step) -> Future[Done | None]:
        return self._submit(lambda: self._finish(step))

    def create_for_events(self, entry: schedules.Entry) -> Future[RunRow | None]:
        return self._submit(lambda: self._create_for_events(entry))

    def _submit(self, work: Callable[[], T]) -> Future[T]:
        future = self._thread.submit(work)
        future.add_done_callback(lambda _: self._wake())
        return future

    def _load(self, head: RunHead, graph: Graph, may_start: bool) -> Done | None:
        with RunErrorBoundary(head.id), self._database.read() as reader:
            rows = [row for row in live.run_rows(reader, [head.id]) if row.revision == head.revision]
            if not rows:
                return None
            out, instances = live.unfinished_attempts(reader, [head.id]), live.instance_rows(reader, [head.id])
            run = live.with_children(reader, rows[0], graph, instances.pop(head.id, ()), out[head.id])
            # A change that came between two pages would have left half of each version.
            if live.revisions(reader, [head.id]) != {head.id: head.revision}:
                return None
            live.load_values(reader, run)
            step = Step(run, Changes(datetime.now(UTC), callbacks.placeholder_ids()))
            step.resume(reader, may_start)
        return self._finish(step)

    def _finish(self, step: Step) -> Done | None:
        run, changes = step.run, step.changes
        changes.most_instances = math.inf
        with RunErrorBoundary(run.row.id), suppress(LockedError):
            advance.settle(run, changes)
            if not changes.has_writes or self._commit(step):
                return Done(step, by_ready_queue(run, changes.ready))
        return None

    def _commit(self, step: Step) -> bool:
        row = step.run.row
        saving.seal_triggers(self._secrets_store, step)
        with self._database.write() as conn:
            dialects.limit_lock_waits(conn, LOCK_SECONDS, only_this_one=True)
            if live.revisions(conn, [row.id], lock=True) != {row.id: row.revision}:
                return False
            saving.save(conn, [step])
            # Last, since every pass needs this row too.
            lease.renew(conn, self._generation)
        return True

    def _create_for_events(self, entry: schedules.Entry) -> RunRow | None:
        with suppress(LockedError), self._database.write() as conn:
            dialects.limit_lock_waits(conn, LOCK_SECONDS, only_this_one=True)
            row = create_for_events(conn, entry, datetime.now(UTC))
            lease.renew(conn, self._generation)
            return row
        return None
