"""The metrics that tasks log."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from sqlalchemy import BigInteger, Connection, Engine, Executable, case, func, literal_column, select, tuple_

from rayflow.model.protocol.work import CONTINUES, Metric
from rayflow.model.rows import MetricRow
from rayflow.store.db import dialects
from rayflow.store.db.database import Database
from rayflow.store.db.paging import Record, pages_by_key
from rayflow.store.db.schema import curve, metric

point, summary = metric.c, curve.c
# A step and a value.
Point = tuple[int, float | None]


class Stretch(NamedTuple):
    """What one attempt has logged under one name, from its first step up to `last`."""

    attempt: int
    name: str
    # No fewer than it has, with those after `last`.
    size: int
    first: int
    last: int
    # Of the attempt's own last point, even if that is after `last`.
    value: float | None


def save(conn: Connection, attempt_id: int, batch: Iterable[Metric]) -> None:
    rows = {(one.name, one.step): MetricRow(attempt_id, one.name, one.step, one.value, one.at) for one in batch}
    save_rows(conn, list(rows.values()))


def save_rows(conn: Connection, rows: Sequence[MetricRow]) -> None:
    """Store points, of which none is given twice, and bring the summaries of their curves up to date."""
    if not rows:
        return
    dialects.upsert(conn, (metric, rows))
    summaries = []
    # In order, since the scheduler and the API server may be storing points of the same curves.
    for key, same in groupby(sorted(rows, key=attrgetter("attempt", "name", "step")), attrgetter("attempt", "name")):
        points = list(same)
        summaries.append(Stretch(*key, len(points), points[0].step, points[-1].step, points[-1].value))
    statement = _merging_summaries(conn.engine)
    conn.execute(statement, [dict(zip(curve.c.keys(), one, strict=True)) for one in summaries])


@lru_cache(4)
def _merging_summaries(engine: Engine) -> Executable:
    statement = dialects.insert(engine, curve)
    new, points = statement.excluded, summary.points + statement.excluded.points
    is_later = new.last_step >= summary.last_step
    first = case((new.first_step < summary.first_step, new.first_step), else_=summary.first_step)
    last = case((is_later, new.last_step), else_=summary.last_step)
    merged = {
        "points": case((points <= last - first, points), else_=last - first + 1),
        "first_step": first,
        "last_step": last,
        "last_value": case((is_later, new.last_value), else_=summary.last_value),
    }
    merging: Executable = statement.on_conflict_do_update(index_elements=curve.primary_key, set_=merged)
    return merging


def continuations(conn: Connection, attempt_ids: Sequence[int]) -> Iterator[Record]:
    """Yield pairs of an attempt and the earlier one that it says it continues."""
    query = select(point.attempt, point.step).where(point.name == CONTINUES)
    for some in dialects.chunks(attempt_ids):
        yield from conn.execute(query.where(point.attempt.in_(some)))


def extents(conn: Connection, attempt_ids: Sequence[int], name: str | None, most: int) -> Iterator[Stretch]:
    """Yield the whole stretch that each attempt has logged under each name, or under one. Stop after `most`."""
    query = select(curve).where(summary.name != CONTINUES if name is None else summary.name == name)
    for some in dialects.chunks(attempt_ids):
        rows = conn.execute(query.where(summary.attempt.in_(some)).limit(most)).all()
        yield from (Stretch(*row) for row in rows)
        if not (most := most - len(rows)):
            return


def short_stretches(conn: Connection, stretches: Sequence[Stretch]) -> dict[Stretch, list[Point]]:
    """Read the points of many stretches with one query."""
    if not stretches:
        return {}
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
    query = select(point.step, point.value).where(point.attempt == stretch.attempt, point.name == stretch.name)
    for rows in pages_by_key(database, query.where(point.step <= stretch.last), [point.step]):
        yield [(step, value) for step, value in rows]


def outlines(conn: Connection, stretches: Sequence[Stretch], most: int) -> dict[Stretch, list[Point]]:
    """Thin each stretch to about `most` points: the extremes of each span of steps, and the last."""
    found: dict[Stretch, list[Point]] = {one: [] for one in stretches}
    # Curves of one name and extent, as those of a sweep tend to be, are read together.
    alike: dict[tuple[str, int, int], dict[int, Stretch]] = defaultdict(dict)
    for one in stretches:
        alike[one.name, one.first, one.last][one.attempt] = one
    ends = func.min(point.step), func.min(point.value), func.max(point.step), func.max(point.value)
    for (name, first, last), by_attempt in alike.items():
        width = 2 * (last - first) // most + 1
        span = (point.step - literal_column(str(first))) // literal_column(str(width), BigInteger)
        own = point.attempt.in_(by_attempt), point.name == name
        edges = select(point.attempt, point.step, point.value).where(*own, point.step.in_([first, last]))
        exact = {(attempt_id, step): value for attempt_id, step, value in conn.execute(edges)}
        spans = select(point.attempt, *ends).where(*own, point.step <= last).group_by(point.attempt, span)
        for attempt_id, start, least, end, greatest in conn.execute(spans.order_by(point.attempt, span)):
            points = found[by_attempt[attempt_id]]
            before = points[-1][1] if points else exact.get((attempt_id, first))
            is_falling = before is not None and greatest is not None and before - least >= greatest - before
            points += [(start, greatest), (end, least)] if is_falling else [(start, least), (end, greatest)]
        for attempt_id, stretch in by_attempt.items():
            if (attempt_id, last) in exact:
                found[stretch].append((last, exact[attempt_id, last]))
    return found
