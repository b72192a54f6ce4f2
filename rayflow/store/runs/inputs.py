"""Reading what attempts were given."""

from collections.abc import Collection

from sqlalchemy import Connection, func, select

from rayflow.store.db.paging import Record
from rayflow.store.db.schema import attempt

own = attempt.c


def latest_attempts(conn: Connection, run: int, task_id: str, indexes: Collection[int]) -> dict[int, Record]:
    """Return each task instance's last attempt that has started, by map index. Of a gang, that is rank 0's."""
    latest = select(func.max(own.id)).where(
        own.run == run,
        own.task_id == task_id,
        own.map_index.in_(indexes),
        own.callback.is_(None),
        own.start_date.is_not(None),
        func.coalesce(own.rank, 0) == 0,
    )
    query = select(*own["map_index", "inputs", "try_number", "snapshot_id", "version_id"])
    rows = conn.execute(query.where(own.id.in_(conn.scalars(latest.group_by(own.map_index)).all())))
    return {row.map_index: row for row in rows}
