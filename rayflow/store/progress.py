"""Following one run."""

from collections.abc import Sequence

from sqlalchemy import Connection, func, select

from rayflow.store.db.paging import Record
from rayflow.store.db.schema import attempt, task_instance


def state_counts(conn: Connection, run: int) -> Sequence[Record]:
    """Task id, state, how many instances have it, and one of their reasons."""
    groups = (task_instance.c.task_id, task_instance.c.state)
    query = select(*groups, func.count(), func.max(task_instance.c.reason)).where(task_instance.c.run == run)
    return conn.execute(query.group_by(*groups)).all()


def attempts_with_output(conn: Connection, run: int, after: int) -> Sequence[Record]:
    """Oldest first. Those that have not ended are among them, since they may yet have some."""
    has_output = attempt.c.log.is_distinct_from("") | attempt.c.error.is_not(None)
    query = select(attempt).where(attempt.c.run == run, attempt.c.id > after, has_output)
    return conn.execute(query.order_by(attempt.c.id)).all()
