"""The attempts that have held GPUs lately."""

from datetime import datetime

from sqlalchemy import Connection, select

from rayflow.store.db.paging import Record
from rayflow.store.db.schema import attempt, dag_run


def attempts_since(conn: Connection, since: datetime, most: int) -> list[Record]:
    """Return those that are running, and the last `most` that have ended since then, each with its run's team."""
    own = attempt.c["executor", "node", "gpus", "start_date", "end_date"]
    query = select(dag_run.c.team, *own).join(dag_run, dag_run.c.id == attempt.c.run)
    query = query.where(attempt.c.gpus.is_not(None), attempt.c.start_date.is_not(None))
    ended = query.where(attempt.c.end_date > since).order_by(attempt.c.end_date.desc()).limit(most)
    return [*conn.execute(query.where(attempt.c.end_date.is_(None))), *conn.execute(ended)]
