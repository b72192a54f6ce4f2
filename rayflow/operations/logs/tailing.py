"""Reading the log of a try a piece at a time, also while it grows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from rayflow.model.api import rest
from rayflow.model.errors import InvalidError
from rayflow.model.states import TaskState
from rayflow.operations.lookups import missing
from rayflow.storage.files import Storage
from rayflow.storage.logs import log_size, read_log
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.runs import attempts, task_instances, waits


@dataclass
class Part:
    """One part of a try's log. Each attempt has two: its own output, and that of the trigger that it deferred to."""

    conn: Connection
    storage: Storage
    attempt_id: int
    of_trigger: bool
    is_open: bool

    @property
    def number(self) -> int:
        return 2 * self.attempt_id + self.of_trigger

    @cached_property
    def _short(self) -> bytes | None:
        text = (waits.log_of if self.of_trigger else attempts.short_log)(self.conn, self.attempt_id)
        return None if text is None else text.encode()

    @cached_property
    def size(self) -> int:
        return log_size(self.storage, self.attempt_id) if self._short is None else len(self._short)

    def read(self, offset: int, limit: int) -> bytes:
        if self._short is None:
            return read_log(self.storage, self.attempt_id, offset, limit)
        return self._short[offset:][:limit]


def parts_of(conn: Connection, storage: Storage, instance: Record, try_number: int, rank: int) -> Iterator[Part]:
    """Yield the parts of a try's log in order. One try can span several attempts."""
    history = task_instances.attempts_of(conn, instance.run, instance.task_id, instance.map_index, rank)
    attempts = [attempt for attempt in history if attempt.try_number == try_number]
    if rank and not attempts:
        missing("rank", rank, f"try {try_number} of task {instance.task_id!r}")
    # A task that the scheduler ended by itself has a try and no log.
    if not attempts and try_number != instance.try_number:
        missing("try", try_number, f"task {instance.task_id!r}, which has had {instance.try_number}")
    for attempt in attempts:
        yield Part(conn, storage, attempt.id, False, attempt.end_date is None)
        if attempt.state is TaskState.DEFERRED:
            yield Part(conn, storage, attempt.id, True, instance.state is TaskState.DEFERRED and attempt is history[-1])


def read_try(
    conn: Connection, storage: Storage, instance: Record, try_number: int, token: str | None, limit: int, rank: int = 0
) -> rest.Log:
    """Read up to `limit` bytes of a try's log, from where the token says."""
    parts = list(parts_of(conn, storage, instance, try_number, rank))
    first, start = _position(token)
    lines: list[rest.LogLine] = []
    for part in (part for part in parts if part.number >= first):
        offset = start if part.number == first else 0
        piece = part.read(offset, limit)
        is_full = len(piece) == limit
        if has_more := is_full or part.is_open:
            # A line is held back until it is whole, unless it fills the piece by itself.
            piece = piece[: piece.rfind(b"\n") + 1] or (piece if is_full else b"")
        lines += [rest.LogLine(event=line.decode(errors="replace")) for line in piece.splitlines()]
        token = f"{part.number}-{offset + len(piece)}"
        if has_more:
            return rest.Log(content=lines, continuation_token=token)
    return rest.Log(content=lines, continuation_token=None, resume_token=token)


def _position(token: str | None) -> tuple[int, int]:
    attempt_id, _, offset = (token or "0-0").partition("-")
    if not all(part.isdecimal() and len(part) < 19 for part in (attempt_id, offset)):
        raise InvalidError("The token is not a continuation_token of this log")
    return int(attempt_id), int(offset)
