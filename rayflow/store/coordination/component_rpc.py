"""Request and reply between components, through the table `inquiry`."""

import time
from collections.abc import Collection, Mapping
from datetime import UTC, datetime, timedelta
from typing import Literal

from sqlalchemy import Connection, delete, insert, select, update

from rayflow.store.coordination import outbox
from rayflow.store.db import dialects
from rayflow.store.db.database import Database
from rayflow.store.db.schema import inquiry

Component = Literal["scheduler", "processor"]
# The row of an asker that was killed stays no longer than this.
EXPIRES_AFTER = timedelta(hours=1)


def post(conn: Connection, component: Component, request: str) -> int:
    """Insert a request, wake the component that is to answer it, and return the request's id."""
    row = {"component": component, "question": request, "asked_at": datetime.now(UTC)}
    request_id: int = conn.execute(insert(inquiry).returning(inquiry.c.id), row).scalar_one()
    if component == "scheduler":
        outbox.send(conn, outbox.Subject.RPC, [""])
    else:
        dialects.notify(conn, component)
    return request_id


def ask(database: Database, component: Component, request: str, timeout: float) -> str | None:
    """Send a request and wait for its answer. Return None if none comes in time."""
    now = datetime.now(UTC)
    with database.write_unaudited() as conn:
        asked = inquiry.c.id == post(conn, component, request)
    answer: str | None = None
    deadline, pause = time.monotonic() + timeout, 0.002
    while answer is None and time.monotonic() < deadline:
        time.sleep(pause := min(pause * 1.3, 0.05))
        with database.read() as conn:
            answer = conn.scalar(select(inquiry.c.answer).where(asked))
    with database.write_unaudited() as conn:
        conn.execute(delete(inquiry).where(asked | (inquiry.c.asked_at < now - EXPIRES_AFTER)))
    return answer


def unanswered(conn: Connection, component: Component) -> dict[int, str]:
    query = select(inquiry.c.id, inquiry.c.question).where(inquiry.c.component == component, inquiry.c.answer.is_(None))
    return {row.id: row.question for row in conn.execute(query.order_by(inquiry.c.id))}


def answer(conn: Connection, answers: Mapping[int, str]) -> None:
    """Write answers, by the id of their request. A locked request is skipped, since its sender is deleting it."""
    for request_id, text in answers.items():
        free = select(inquiry.c.id).where(inquiry.c.id == request_id).with_for_update(skip_locked=True)
        conn.execute(update(inquiry).where(inquiry.c.id.in_(free)).values(answer=text))


def remove(conn: Connection, ids: Collection[int]) -> None:
    """Delete requests whose senders wait for no answer."""
    for some in dialects.chunks(list(ids)):
        conn.execute(delete(inquiry).where(inquiry.c.id.in_(some)))
