"""A worker's record of its current batch, from which the node agent knows what started and what finished.

The scheduler sends a worker its next batch only after committing the last one's outcomes, so a batch may start
the journal afresh. It does once the journal has grown, since truncating a file costs as much as a short attempt.

The fencing token lets the node agent revoke attempts without a lock: none with an id at or below it may start. A
worker records a start and then reads the token; the node agent raises the token and then reads the journal. So either
the worker sees that it must not start, or the node agent sees that it has.
"""

import os
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import IntEnum

import msgspec
import psutil

from rayflow.model.protocol.work import Outcome, Progress, Pushed
from rayflow.model.records import Records
from rayflow.model.states import Cause, TaskState
from rayflow.worker.folders import WorkerFolder


class Entry(IntEnum):
    STARTED = 1
    REFUSED = 2
    PUSHED = 3
    RENDERED = 4
    FINISHED = 5
    # The attempt runs in a fork of the process that started it.
    FORKED = 6
    # Its code has ended. What it came to is for the worker to finish.
    RESULT = 7
    RECORDED = 8
    GIVEN = 9


HEADER = struct.Struct("<BqI")
# The time, and the pid of the process that writes it.
START = struct.Struct("<dI")
FORK = struct.Struct("<II")
FENCING_TOKEN_BYTES = 8
SMALL_BYTES = 8192
# The node agent reads all of it at each look. Past this, what an attempt pushes or records waits for its outcome.
LARGEST_PROGRESS = 2**20


class Journal:
    """Writes the journal, for a worker and for its runners, of which one at a time writes."""

    def __init__(self, folder: WorkerFolder) -> None:
        self._file = os.open(folder.journal, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._fencing_token = os.open(folder.fencing_token, os.O_RDONLY | os.O_CREAT, 0o600)

    def make_room(self) -> None:
        if os.lseek(self._file, 0, os.SEEK_END) > SMALL_BYTES:
            os.ftruncate(self._file, 0)

    def append(self, entry: Entry, attempt_id: int, body: bytes = b"") -> None:
        if entry in (Entry.PUSHED, Entry.RECORDED) and os.lseek(self._file, 0, os.SEEK_END) > LARGEST_PROGRESS:
            return
        record = HEADER.pack(entry, attempt_id, len(body)) + body
        while record:
            record = record[os.write(self._file, record) :]

    def try_start(self, attempt_id: int, now: float) -> bool:
        """Record that an attempt starts. False if it has been revoked, and so must not."""
        self.append(Entry.STARTED, attempt_id, START.pack(now, os.getpid()))
        if not self.is_revoked(attempt_id):
            return True
        self.append(Entry.REFUSED, attempt_id)
        return False

    def is_revoked(self, attempt_id: int) -> bool:
        return attempt_id <= int.from_bytes(os.pread(self._fencing_token, FENCING_TOKEN_BYTES, 0))

    def note_fork(self, attempt_id: int) -> None:
        self.append(Entry.FORKED, attempt_id, FORK.pack(os.getppid(), os.getpid()))

    def finish(self, outcome: Outcome) -> msgspec.Raw:
        """Record an outcome, and return it as it was encoded."""
        outcome.ended_at = datetime.now(UTC)
        self.append(Entry.FINISHED, outcome.attempt_id, encoded := msgspec.msgpack.encode(outcome))
        return msgspec.Raw(encoded)


def raise_fencing_token(folder: WorkerFolder, attempt_id: int) -> None:
    with folder.fencing_token.open("r+b", buffering=0) as file:
        if attempt_id > int.from_bytes(file.read(FENCING_TOKEN_BYTES)):
            os.pwrite(file.fileno(), attempt_id.to_bytes(FENCING_TOKEN_BYTES), 0)


@dataclass
class JournalState:
    """What a journal says of its worker's batch."""

    size: int
    # When it was last written to.
    written: float
    running: Progress | None = None
    # When the running attempt's `execution_timeout` began to count.
    rendered_at: float | None = None
    finished: dict[int, bytes] = field(default_factory=dict)
    # Of the running attempt: its runner and then its fork, if it has one, and what it has left for the worker.
    pids: list[int] = field(default_factory=list)
    result: bytes | None = None

    def processes(self) -> list[psutil.Process]:
        """Those of `pids` that are alive. A pid that is another process's by now has started too late."""
        found = []
        for pid in self.pids:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                is_alive = process.status() != psutil.STATUS_ZOMBIE
                if self.running and is_alive and process.create_time() < self.written + 2:
                    found.append(process)
        return found

    def outcome_if_died(self) -> Outcome:
        """The outcome, but for its log, of a running attempt whose process has died."""
        assert self.running is not None
        return Outcome(
            self.running.attempt_id,
            TaskState.FAILED,
            self.running.values,
            cause=Cause.WORKER_DIED,
            started_at=self.running.started_at,
            rendered=self.running.rendered,
            map_label=self.running.map_label,
            notified=False,
            records=self.running.records,
            inputs=self.running.inputs,
        )

    def outcome(self, attempt_id: int) -> Outcome:
        return msgspec.msgpack.decode(self.finished[attempt_id], type=Outcome)


def read_journal(folder: WorkerFolder) -> JournalState:
    data = folder.journal.read_bytes()
    journaled, position = JournalState(len(data), folder.journal.stat().st_mtime), 0
    pushed: dict[str, Pushed] = {}
    recorded: list[bytes] = []
    while position + HEADER.size <= len(data):
        entry, attempt_id, length = HEADER.unpack_from(data, position)
        position += HEADER.size + length
        if position > len(data):
            break  # It is still being written.
        body = data[position - length : position]
        if entry == Entry.STARTED:
            started, pid = START.unpack(body.ljust(START.size, b"\0"))  # One left by 0.1.0 has no pid.
            journaled.running = Progress(attempt_id, datetime.fromtimestamp(started, UTC))
            journaled.rendered_at, journaled.pids, journaled.result = None, [pid], None
            pushed.clear()
            recorded.clear()
        elif entry == Entry.FORKED:
            journaled.pids, journaled.result = list(FORK.unpack(body)), None
        elif entry == Entry.RESULT:
            journaled.result = body
        elif entry == Entry.REFUSED:
            journaled.running = None
        elif entry == Entry.FINISHED:
            journaled.running, journaled.finished[attempt_id] = None, body
        elif journaled.running and entry == Entry.PUSHED:
            value = msgspec.msgpack.decode(body, type=Pushed)
            pushed[value.key] = value
        elif entry == Entry.RECORDED:
            recorded.append(body)
        elif journaled.running and entry == Entry.GIVEN:
            journaled.running.inputs = body.decode()
        elif running := journaled.running:
            running.rendered, running.map_label, moment = msgspec.msgpack.decode(body)
            journaled.rendered_at = journaled.rendered_at or moment
    if journaled.running:
        journaled.running.values = tuple(pushed.values())
        journaled.running.records = _merged(recorded) if recorded else None
    return journaled


def _merged(recorded: list[bytes]) -> str:
    records = Records()
    for body in recorded:
        records.update(msgspec.msgpack.decode(body, type=Records))
    return msgspec.json.encode(records).decode()
