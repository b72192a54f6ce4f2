"""The metrics that tasks log."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Connection, Select, and_, func, literal_column, select, tuple_

from rayflow.model.protocol.work import CONTINUES, Metric
from rayflow.model.rows import MetricRow
from rayflow.store.db import dialects
from rayflow.store.db.database import Database
from rayflow.store.db.paging import Record, pages_by_key
from rayflow.store.db.schema import attempt, metric, task_instance

point = metric.c
# A step and a value.
Point = tuple[int, float | None]


class Stretch(NamedTuple):
    """What one attempt has logged under one name, from its first step up to `last`."""

    attempt: int
    name: str
    # With those after `last`.
    size: int
    first: int
    last: int


def save(conn: Connection, attempt_id: int, batch: Iterable[Metric]) -> None:
    rows = {(one.name, one.step): MetricRow(attempt_id, one.name, one.step, one.value, one.at) for one in batch}
    dialects.upsert(conn, (metric, list(rows.values())))


def attempts_of(conn: Connection, run: int, task_id: str, map_index: int | None) -> Sequence[Record]:
    """Return a task's attempts, oldest first, each with its task instance's label and `checkpoints_after`."""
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


def continuations(conn: Connection, attempt_ids: Sequence[int]) -> Iterator[Record]:
    """Yield pairs of an attempt and the earlier one that it says it continues."""
    query = select(point.attempt, point.step).where(point.name == CONTINUES)
    for some in dialects.chunks(attempt_ids):
        yield from conn.execute(query.where(point.attempt.in_(some)))


def extents(conn: Connection, attempt_ids: Sequence[int], name: str | None, most: int) -> Iterator[Stretch]:
    """Yield the whole stretch that each attempt has logged under each name, or under one. Stop after `most`."""
    query = select(point.attempt, point.name, func.count(), func.min(point.step), func.max(point.step))
    query = query.where(point.name != CONTINUES if name is None else point.name == name)
    for some in dialects.chunks(attempt_ids):
        rows = conn.execute(query.where(point.attempt.in_(some)).group_by(point.attempt, point.name).limit(most)).all()
        yield from (Stretch(*row) for row in rows)
        if not (most := most - len(rows)):
            return


def short_stretches(conn: Connection, stretches: Sequence[Stretch]) -> dict[Stretch, list[Point]]:
    """Read the points of many stretches with one query."""
    logged: dict[tuple[int, str], list[Point]] = {(one.attempt, one.name): [] for one in stretches}
    # The first two conditions let SQLite use the index.
    query = select(point.attempt, point.name, point.step, point.value).where(
        point.attempt.in_({one.attempt for one in stretches}),
        point.name.in_({one.name for one in stretches}),
        tuple_(point.attempt, point.name).in_(list(logged)),
    )
    for attempt_id, name, step, value in conn.execute(query.order_by(point.step)):
        logged[attempt_id, name].append((step, value))
    return {one: [found for found in logged[one.attempt, one.name] if found[0] <= one.last] for one in stretches}


def pages(database: Database, stretch: Stretch) -> Iterator[list[Point]]:
    for rows in pages_by_key(database, _points_of(stretch), [point.step]):
        yield [(step, value) for step, value in rows]


def outline(conn: Connection, stretch: Stretch, most: int) -> list[Point]:
    """Return about `most` points that plot like the whole: the extremes of each span of steps, and the last."""
    width = 2 * (stretch.last - stretch.first) // most + 1
    ends = func.min(point.step), func.min(point.value), func.max(point.step), func.max(point.value)
    span = (point.step - literal_column(str(stretch.first))) // literal_column(str(width), BigInteger)
    points: list[Point] = []
    for first, least, last, greatest in conn.execute(
        _points_of(stretch).with_only_columns(*ends).group_by(span).order_by(span)
    ):
        is_falling = points and greatest is not None and (points[-1][1] or 0) >= greatest
        points += [(first, greatest), (last, least)] if is_falling else [(first, least), (last, greatest)]
    return points + [
        (step, value) for step, value in conn.execute(_points_of(stretch).order_by(point.step.desc()).limit(1))
    ]


def _points_of(stretch: Stretch) -> Select[*tuple[Any, ...]]:
    query = select(point.step, point.value).where(point.attempt == stretch.attempt, point.name == stretch.name)
    return query.where(point.step <= stretch.last)
