"""Refusing an edit of something that has changed since the editor read it. One that names no version is let through."""

import hashlib

from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.errors import ConflictError
from rayflow.operations.lookups import find_instance, find_run
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.runs import live


def version_of(row: Record) -> str:
    """Digest a row, to tell whether it has changed. Its secrets are encrypted, so this cannot reveal them."""
    return hashlib.sha256(ascii(tuple(row)).encode()).hexdigest()[:16]


def require_version(subject: str, row: Record, version: str | None) -> None:
    """Refuse an edit if a row, which must be locked, no longer has the version that the editor read."""
    if version is not None and version != version_of(row):
        raise _conflict(subject)


def require_note(
    conn: Connection,
    previous: str | None,
    dag_id: str,
    run_id: str,
    task_id: str | None = None,
    index: int | None = None,
) -> None:
    """Refuse an edit if the note of a run or a task instance is no longer `previous`. An empty note stands for none."""
    if previous is None:
        return
    (run,) = live.run_rows(conn, [find_run(conn, dag_id, run_id).id], lock=True)
    holder = find_instance(conn, dag_id, run_id, task_id, UNMAPPED if index is None else index) if task_id else run
    if (holder.note or "") != previous:
        raise _conflict("The note")


def _conflict(subject: str) -> ConflictError:
    return ConflictError(
        f"{subject} has changed since it was read, so nothing was saved. Open it again, and redo the edit."
    )
