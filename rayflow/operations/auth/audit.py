"""The audit log: who changed what."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from rayflow.model.access import Action, EventLog
from rayflow.model.api.selection import Condition, Selection
from rayflow.model.masking import MASK, redact, redact_text
from rayflow.operations.checks.text import LONGEST_NAME
from rayflow.operations.lookups import missing
from rayflow.store import audit_log
from rayflow.store.db.database import Connection, PendingWrite, pending_write
from rayflow.store.db.paging import Record

LONGEST_EXTRA = 4000
# Fields that may hold a secret whatever it is called.
NEVER_KEPT = ("value", "extra", "params_input")

_actions: ContextVar[list[Action] | None] = ContextVar("actions", default=None)


def record(conn: Connection, action: Action) -> None:
    details = _without_values(redact(action.details))
    extra, index = json.dumps(details), str(details.get("map_index"))
    names = {"dag_id": "dag_id", "run_id": "dag_run_id", "task_id": "task_id"}
    row = {column: _name(details.get(field)) for column, field in names.items()} | {
        "at": datetime.now(UTC),
        "event": action.event,
        "owner": action.owner[:LONGEST_NAME],
        "address": _name(action.address),
        "map_index": int(index) if index.removeprefix("-").isdecimal() and len(index) < 10 else None,
        "extra": extra if len(extra) <= LONGEST_EXTRA else json.dumps({"begins_with": extra[:LONGEST_EXTRA]}),
    }
    audit_log.add_event(conn, row)


@contextmanager
def auditing() -> Iterator[PendingWrite]:
    """Within the block, have the transaction that commits a change also record the action that `announce` names."""
    actions: list[Action] = []

    def write(conn: Connection) -> None:
        for action in actions:
            record(conn, action)

    entry = PendingWrite(write, is_due=False)
    with ExitStack() as stack:
        stack.callback(_actions.reset, _actions.set(actions))
        stack.callback(pending_write.reset, pending_write.set(entry))
        yield entry


def announce(action: Action) -> None:
    if (actions := _actions.get()) is not None and (entry := pending_write.get()):
        actions.append(action)
        entry.is_due = True


def note(**details: Any) -> None:
    """Add details to the announced action. This must come before the change commits."""
    for action in _actions.get() or ():
        action.details.update(details)


def list_events(conn: Connection, selection: Selection, excluded: Sequence[str] = ()) -> tuple[list[EventLog], int]:
    rows, total = audit_log.list_events(conn, selection, excluded)
    return list(map(_describe, rows)), total


def show_event(conn: Connection, event_id: int) -> EventLog:
    found, _ = list_events(conn, Selection([Condition("id", "is", event_id)]))
    return found[0] if found else missing("event log", event_id)


def _describe(row: Record) -> EventLog:
    # An earlier Rayflow masked fewer names as it recorded.
    fields: dict[str, Any] = row._asdict() | {"extra": row.extra and redact_text(row.extra)}
    return EventLog(event_log_id=fields.pop("id"), when=fields.pop("at"), **fields)


def _name(value: object) -> str | None:
    return value[:LONGEST_NAME].replace("\0", "") if isinstance(value, str) else None


def _without_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: MASK if key in NEVER_KEPT else _without_values(item) for key, item in value.items()}
    return list(map(_without_values, value)) if isinstance(value, list) else value
