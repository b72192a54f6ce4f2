"""What tasks have asked of people, and the answers."""

from collections.abc import Collection, Sequence
from datetime import datetime

from sqlalchemy import Connection, and_, select, update

from rayflow.model.api.selection import Selection
from rayflow.store.db.dialects import json_field
from rayflow.store.db.paging import Fields, Page, Record, fetch_page
from rayflow.store.db.schema import attempt, dag_run, question, task_instance

asked, instance = question.c, task_instance.c
_INSTANCE_KEY = ("run", "task_id", "map_index")

_QUESTIONS = select(question).join(dag_run, dag_run.c.id == asked.run)
_QUESTIONS = _QUESTIONS.join(task_instance, and_(*(instance[name] == asked[name] for name in _INSTANCE_KEY)))
_other = question.alias()
_SAME_INSTANCE = select(_other.c.id).where(*(_other.c[name] == asked[name] for name in _INSTANCE_KEY))
_IS_LATEST = ~_SAME_INSTANCE.where(_other.c.id > asked.id).exists()
_FIELDS: Fields = {
    "ti_id": asked.id,
    "created_at": asked.asked_at,
    "responded_at": asked.answered_at,
    "response_received": asked.answer.is_not(None),
    "responded_by_user_id": asked.answered_by,
    "responded_by_user_name": asked.answered_by,
    "task_instance_state": instance.state,
    **{name: dag_run.c[name] for name in ("dag_id", "run_id", "run_after", "team")},
    **{name: instance[name] for name in ("task_id", "map_index", "state")},
    **{name: json_field(asked.details, name) for name in ("subject", "body")},
}


def page(conn: Connection, selection: Selection) -> Page:
    """Return a page of questions, with only the latest of each task instance."""
    return fetch_page(conn, _QUESTIONS.where(_IS_LATEST), selection, _FIELDS, [asked.id])


def latest_of(conn: Connection, row: Record, try_number: int | None = None, *, lock: bool = False) -> Record | None:
    query = select(question).where(*(asked[name] == getattr(row, name) for name in _INSTANCE_KEY))
    if try_number is not None:
        query = query.join(attempt, attempt.c.id == asked.id).where(attempt.c.try_number == try_number)
    query = query.order_by(asked.id.desc()).limit(1)
    return conn.execute(query.with_for_update(of=question) if lock else query).first()


def predecessor_of(conn: Connection, row: Record) -> Record | None:
    """What the same task instance asked before this question, in any try."""
    query = select(question).where(*(asked[name] == getattr(row, name) for name in _INSTANCE_KEY), asked.id < row.id)
    return conn.execute(query.order_by(asked.id.desc()).limit(1)).first()


def with_predecessors(conn: Connection, ids: Collection[int], *, lock: bool = False) -> Sequence[Record]:
    query = select(question).where(asked.id.in_(ids), _SAME_INSTANCE.where(_other.c.id < asked.id).exists())
    return conn.execute(query.order_by(asked.id).with_for_update(of=question) if lock else query).all()


def of_attempt(conn: Connection, attempt_id: int) -> Sequence[Record]:
    """Lock and return all the questions of an attempt's task instance, oldest first."""
    query = select(question).where(attempt.c.id == attempt_id, *(asked[n] == attempt.c[n] for n in _INSTANCE_KEY))
    return conn.execute(query.order_by(asked.id).with_for_update(of=question)).all()


def of_run(conn: Connection, run: int) -> Sequence[Record]:
    """Return the task id and details of each question of a run, oldest first."""
    return conn.execute(select(asked.task_id, asked.details).where(asked.run == run).order_by(asked.id)).all()


def with_answer_containing(conn: Connection, text: str) -> Sequence[Record]:
    return conn.execute(select(question).where(asked.answer.contains(text)).with_for_update()).all()


def record_answer(conn: Connection, question_id: int, answer: str, user: str | None, now: datetime) -> None:
    change(conn, question_id, answer=answer, answered_by=user, answered_at=now)


def change(conn: Connection, question_id: int, **columns: object) -> None:
    conn.execute(update(question).where(asked.id == question_id).values(columns))
