"""The outbox, which is the table `signal`: whoever changes what the scheduler holds in memory adds a row that says so.

The row commits with the change. A notification only wakes the scheduler.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

from sqlalchemy import Connection, delete, func, insert, select, union_all

from rayflow.store.db import dialects
from rayflow.store.db.schema import signal

SCHEDULER_CHANNEL = "scheduler"
# Notified whenever a run finishes.
RUNS_CHANNEL = "runs"
# Notified whenever a wait begins or ends, and when a DAG changes, since it may have asset watchers.
TRIGGERS_CHANNEL = "triggers"
MOST_AT_ONCE = 500
# More keys than this are sent in bulk: so many to a row, each followed by a line break. A pass takes one such row of
# each subject, so that they hold up nobody else's messages.
KEYS_IN_A_ROW = 200


class Subject(StrEnum):
    RUN = "run"  # The key is the run's row id.
    DAG = "dag"  # It has a new version, or was paused, unpaused or found stale.
    POOL = "pool"
    TEAM = "team"
    BACKFILL = "backfill"  # Its limit has changed, or it was paused or resumed.
    TRIGGER = "trigger"  # It has fired.
    ASSET = "asset"  # The key is a DAG for which an event was queued.
    RPC = "inquiry"  # A request waits for the scheduler.


def send(conn: Connection, subject: Subject, keys: Iterable[object]) -> None:
    texts = list(map(str, keys))
    if len(texts) > KEYS_IN_A_ROW:
        texts = ["\n".join(some) + "\n" for some in dialects.chunks(texts, KEYS_IN_A_ROW)]
    if texts:
        conn.execute(insert(signal), [{"subject": subject.value, "key": text} for text in texts])
        dialects.notify(conn, SCHEDULER_CHANNEL)
        if subject is Subject.DAG:
            dialects.notify(conn, TRIGGERS_CHANNEL)


@dataclass
class Pending:
    ids: list[int] = field(default_factory=list)
    keys: dict[Subject, set[str]] = field(default_factory=lambda: defaultdict(set))
    has_more: bool = False


_IS_BULK = signal.c.key.contains("\n")
_PENDING = union_all(
    select(signal).where(~_IS_BULK).order_by(signal.c.id).limit(MOST_AT_ONCE).subquery().select(),
    select(signal).where(signal.c.id.in_(select(func.min(signal.c.id)).where(_IS_BULK).group_by(signal.c.subject))),
)


def pending(conn: Connection) -> Pending:
    found = Pending()
    for row in conn.execute(_PENDING):
        found.ids.append(row.id)
        found.keys[Subject(row.subject)].update(row.key.removesuffix("\n").split("\n"))
        found.has_more |= "\n" in row.key or len(found.ids) >= MOST_AT_ONCE
    return found


def acknowledge(conn: Connection, handled: Pending) -> None:
    if handled.ids:
        conn.execute(delete(signal).where(signal.c.id.in_(handled.ids)))
