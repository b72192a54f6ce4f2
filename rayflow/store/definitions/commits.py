"""The git commits that runs' code came from.

Shipped code has its commit in its version. A bundle's DAG keeps its version while only its tasks' code changes, so
there the commit goes with the snapshot.
"""

from datetime import datetime

from sqlalchemy import Connection, delete, false, func, select

from rayflow.store.db import dialects
from rayflow.store.db.schema import dag_file, dag_run, dag_version, snapshot_commit

own = snapshot_commit.c
_is_of_run = own.snapshot_id == dag_run.c.snapshot_id
# For a query of runs that joins their versions.
RUN_COLUMNS = (
    func.coalesce(dag_version.c.git_commit, select(own.git_commit).where(_is_of_run).scalar_subquery()).label(
        "git_commit"
    ),
    func.coalesce(dag_version.c.git_dirty, select(false()).where(_is_of_run).scalar_subquery()).label("git_dirty"),
)


def record(conn: Connection, snapshot_id: str, commit: str, now: datetime) -> None:
    """Of several commits with the same files the first is kept, so that what a run shows does not change."""
    statement = dialects.insert(conn, snapshot_commit).values(snapshot_id=snapshot_id, git_commit=commit, seen_at=now)
    conn.execute(statement.on_conflict_do_update(index_elements=[own.snapshot_id], set_={"seen_at": now}))


def delete_unused(conn: Connection, before: datetime) -> None:
    if old := conn.scalars(select(own.snapshot_id).where(own.seen_at < before)).all():
        in_use = select(dag_file.c.snapshot_id).union(select(dag_run.c.snapshot_id))
        for some in dialects.chunks(sorted(set(old).difference(conn.scalars(in_use)))):
            conn.execute(delete(snapshot_commit).where(own.snapshot_id.in_(some), own.seen_at < before))
