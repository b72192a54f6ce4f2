"""Writing the task instances of imported runs, and an attempt for each of their tries."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from rayflow.airflow_import.report import Progress
from rayflow.airflow_import.values import json_text
from rayflow.model.masking import Redactor, may_hold_secrets
from rayflow.model.states import FINISHED, TaskState
from rayflow.store import imports
from rayflow.store.airflow.runs import Page
from rayflow.store.airflow.source import ROWS_AT_ONCE
from rayflow.store.db import bulk, schema
from rayflow.store.db.bulk import Stamp
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record

INSTANCE_COLUMNS = (
    *("run", "task_id", "map_index", "state", "try_number", "max_tries", "attempt_id", "start_date", "end_date"),
    *("map_label", "reason", "note", "clears", "reruns"),
)
ATTEMPT_COLUMNS = (
    *("id", "run", "task_id", "map_index", "try_number", "state", "snapshot_id", "version_id", "queued_at"),
    *("start_date", "end_date", "host", "executor", "error", "rendered", "log"),
)
_ENDED = frozenset(state.value for state in FINISHED)
_FAILED = TaskState.FAILED.value
NO_RECORD = "Airflow kept no record of how this try ended."
# A try as `Page` gives it: its number, its state, when it was queued, began and ended, its machine and its executor.
Try = tuple[int, str | None, Stamp | None, Stamp | None, Stamp | None, str | None, str | None]
Row = tuple[Any, ...]


class PlacedRun(NamedTuple):
    """An imported run, as the rows within it refer to it."""

    id: int
    version_id: int
    snapshot_id: str
    ended: Stamp
    name: str


def storable(text: str | None) -> str | None:
    """Replace NUL, which SQLite can hold and Postgres cannot."""
    return text and text.replace("\0", "\\0")


class InstanceWriter:
    def __init__(self, conn: Connection, progress: Progress) -> None:
        self._conn, self._progress, self._written = conn, progress, 0
        self._ids = itertools.count(imports.first_attempt_id(conn), imports.ATTEMPT_STEP)

    def write(self, page: Page, runs: Mapping[int, PlacedRun]) -> None:
        # Earlier tries first, so that each instance's attempts have rising ids.
        earlier = self._earlier_attempts(page.earlier_tries(), runs)
        while some := list(itertools.islice(earlier, ROWS_AT_ONCE)):
            bulk.insert(self._conn, schema.attempt, ATTEMPT_COLUMNS, some)
        bulk.insert_all(self._conn, (self._latest(batch, runs) for batch in page.instances()))

    def _latest(self, batch: Iterable[Record], runs: Mapping[int, PlacedRun]) -> list[bulk.Batch]:
        """Make the rows of task instances, and of their latest attempts."""
        instances, attempts = [], []
        for row in batch:
            run, task_id, index, latest = runs[row[0]], row[1], row[2], row[3:10]
            number, state, queued, start, end, host, _ = latest
            max_tries, label, note, rendered = row[10:]
            attempt_id = reason = None
            # Airflow's scheduler ends some tasks by itself, as Rayflow's does, and then there is no attempt.
            if number and (queued or host or state == _FAILED):
                attempts.append(attempt := self._attempt(run, task_id, index, latest, rendered))
                attempt_id = attempt[0]
            if state and state not in _ENDED:
                state, reason = None, f"It was {state} in Airflow when its run ended."
            progress = state, number or 0, max(max_tries or 0, 0), attempt_id, start, end
            instances.append((run.id, task_id, index, *progress, storable(label), reason, storable(note), 0, 0))
        self._written += len(instances)
        self._progress(f"Task instances: {self._written:,}", False)
        return [(schema.task_instance, INSTANCE_COLUMNS, instances), (schema.attempt, ATTEMPT_COLUMNS, attempts)]

    def _earlier_attempts(self, rows: Iterable[Record], runs: Mapping[int, PlacedRun]) -> Iterator[Row]:
        """Yield an attempt for every try but the latest. One that is not on record may still have a log."""
        for (theirs, task_id, index, latest, began), own in itertools.groupby(rows, lambda row: row[:5]):
            recorded: dict[int, Any] = {row[5]: row[5:] for row in own if len(row) > 5}
            for number in range(1, latest):
                found = recorded.get(number) or (number, None, began, None, None, None, None)
                yield self._attempt(runs[theirs], task_id, index, found, None)

    def _attempt(self, run: PlacedRun, task_id: str, index: int, made: Any, rendered: Any) -> Row:
        """Make the row for a `Try`. Its log is empty until one is copied."""
        number, state, queued, start, end, host, executor = made
        error = None
        if state not in _ENDED:
            state, error = _FAILED, None if state == TaskState.UP_FOR_RETRY else NO_RECORD
        if rendered is not None:
            rendered = _masked(json_text(rendered))
        # An attempt with no end would be taken for one that is running.
        end = end or start or queued or run.ended
        named = next(self._ids), run.id, task_id, index, number, state, run.snapshot_id, run.version_id
        return *named, queued or start or end, start, end, host or None, executor, error, rendered, ""


def _masked(fields: str) -> str | None:
    if not fields.startswith("{"):
        return None
    return Redactor().json(fields) if may_hold_secrets(fields) else fields
