"""Showing a run in a terminal as it goes: what its tasks print, and what becomes of them."""

import sys
from collections import Counter, defaultdict

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rayflow.model.dag_spec import instance_name
from rayflow.model.states import FINISHED, Cause, TaskState
from rayflow.storage.files import Storage
from rayflow.storage.logs import read_log
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.runs import attempts, task_instances

MOST_ROWS = 15
STYLES = {"success": "green", "failed": "red", "upstream_failed": "red", "running": "cyan", "up_for_retry": "yellow"}


class RunDisplay:
    def __init__(self, run: int, storage: Storage, console: Console) -> None:
        self._run, self._storage, self._console = run, storage, console
        # Every attempt up to this one has been shown whole. Of later ones, so many bytes, or None for all.
        self._shown_up_to = 0
        self._shown: dict[int, int | None] = {}
        self._tasks: dict[str, Counter[TaskState | None]] = {}
        self._printed: set[tuple[str, str]] = set()

    def update(self, conn: Connection) -> bool:
        """Print what is new, and return whether any attempt or callback is still out."""
        counts = task_instances.state_counts(conn, self._run)
        is_unbroken = True
        for attempt in attempts.attempts_with_output(conn, self._run, self._shown_up_to):
            self._show_output(attempt)
            if is_unbroken := is_unbroken and attempt.end_date is not None:
                self._shown_up_to = attempt.id
        self._tasks = defaultdict(Counter)
        for task_id, state, count, reason in counts:
            self._tasks[task_id][state] = count
            if reason:
                self._print_once(task_id, Text(reason, "yellow"))
        for task_id, states in self._tasks.items():
            if states.keys() <= FINISHED:
                self._print_once(task_id, _summary(states))
        return not is_unbroken

    def __rich__(self) -> Table:
        table = Table.grid(padding=(0, 2))
        active = [(name, states) for name, states in self._tasks.items() if states.keys() - FINISHED - {None}]
        for task_id, states in active[:MOST_ROWS]:
            table.add_row(Text(task_id, "bold"), _summary(states))
        done = sum(states.keys() <= FINISHED for states in self._tasks.values())
        table.add_row(Text(f"{done} of {len(self._tasks)} tasks done", "dim"))
        return table

    def _show_output(self, attempt: Record) -> None:
        if (offset := self._shown.get(attempt.id, 0)) is None:
            return
        if attempt.log is None:
            new = read_log(self._storage, attempt.id, offset, sys.maxsize if attempt.end_date else 2**24)
        else:
            new = attempt.log.encode()[offset:]
        self._shown[attempt.id] = None if attempt.end_date else offset + len(new)
        lines = new.decode(errors="replace").splitlines()
        # An exception is in the log already.
        if attempt.error and attempt.cause not in (None, Cause.EXCEPTION):
            lines.append(attempt.error)
        name = instance_name(attempt.task_id or attempt.callback, attempt.map_index)
        if lines:
            self._console.print(Text("\n").join(Text.assemble((f"{name} | ", "dim"), line) for line in lines))

    def _print_once(self, task_id: str, text: Text) -> None:
        if (task_id, text.plain) not in self._printed:
            self._printed.add((task_id, text.plain))
            self._console.print(Text.assemble((task_id, "bold"), ": ", text))


def _summary(states: Counter[TaskState | None]) -> Text:
    parts = []
    for state, count in states.items():
        name = state or "waiting"
        parts.append(Text(f"{count} {name}" if states.total() > 1 else name, STYLES.get(name, "")))
    return Text(", ").join(parts)
