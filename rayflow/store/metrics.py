"""The metrics that tasks log."""

from collections.abc import Iterable, Iterator, Sequence

from sqlalchemy import Connection, and_, func, select

from rayflow.model.rows import MetricRow
from rayflow.model.work import CONTINUES, Metric
from rayflow.store import dialects
from rayflow.store.paging import Record
from rayflow.store.schema import attempt, metric, task_instance


def save(conn: Connection, attempt_id: int, batch: Iterable[Metric]) -> None:
    rows = {(one.name, one.step): MetricRow(attempt_id, one.name, one.step, one.value, one.at) for one in batch}
    dialects.upsert(conn, (metric, list(rows.values())))


def attempts_of(conn: Connection, run: int, task_id: str, map_index: int | None) -> Sequence[Record]:
    """Oldest first, each with its task instance's label and `checkpoints_after`."""
    own, instance = attempt.c, task_instance.c
    same = (instance.run == own.run, instance.task_id == own.task_id, instance.map_index == own.map_index)
    query = (
        select(*own["id", "map_index", "rank", "try_number", "state"], *instance["map_label", "checkpoints_after"])
        .join_from(attempt, task_instance, and_(*same))
        .where(own.run == run, own.task_id == task_id, own.callback.is_(None))
    )
    return conn.execute(
        (query if map_index is None else query.where(own.map_index == map_index)).order_by(own.id)
    ).all()


def points(conn: Connection, attempt_ids: Sequence[int], name: str | None) -> Iterator[Record]:
    """Attempt, name, step and value."""
    query = select(*metric.c["attempt", "name", "step", "value"])
    query = query.where(metric.c.name != CONTINUES if name is None else metric.c.name == name)
    for some in dialects.chunks(attempt_ids):
        yield from conn.execute(query.where(metric.c.attempt.in_(some)))


def extents(conn: Connection, attempt_ids: Sequence[int]) -> Iterator[Record]:
    """Attempt, name, the number of its points, and its first step."""
    groups = metric.c["attempt", "name"]
    query = select(*groups, func.count(), func.min(metric.c.step)).where(metric.c.name != CONTINUES).group_by(*groups)
    for some in dialects.chunks(attempt_ids):
        yield from conn.execute(query.where(metric.c.attempt.in_(some)))
