"""Reading the curves of a task instance, which may be put together from those of several attempts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rayflow.model.api.usage import Series
from rayflow.model.errors import InvalidError
from rayflow.operations.lookups import find_run
from rayflow.operations.monitoring import lineages
from rayflow.operations.monitoring.lineages import MOST_CURVES, Lineage
from rayflow.store.db.database import Connection, Database
from rayflow.store.db.dialects import chunks
from rayflow.store.runs import metrics, trials
from rayflow.store.runs.attempts import unfinished_attempt
from rayflow.store.runs.metrics import Point, Stretch

# Short curves are read together, up to this many and this many points.
CURVES_AT_ONCE, POINTS_AT_ONCE = 300, 5000

# The points of one curve, in order.
Pages = Iterable[list[Point]]


class Curve(NamedTuple):
    """A `Series` that has the locations of its points in place of the points."""

    name: str
    map_index: int
    rank: int | None
    rendered_map_index: str | None
    try_number: int
    stretches: list[Stretch]

    @property
    def size(self) -> int:
        return sum(one.size for one in self.stretches)

    @property
    def last(self) -> float | None:
        return self.stretches[-1].value


def find(
    conn: Connection,
    dag_id: str,
    run_id: str,
    task_id: str,
    map_index: int | None,
    name: str | None = None,
    try_number: int | None = None,
) -> list[Curve]:
    """Find the curves of each instance's last attempt in a try or, with none given, since it was last cleared."""
    attempts = trials.attempts_of(conn, find_run(conn, dag_id, run_id).id, task_id, map_index)
    found = [
        Curve(
            metric, one.attempt.map_index, one.rank, one.attempt.instance.map_label, one.attempt.try_number, stretches
        )
        for one, by_name in stretches_of(conn, lineages.of_latest(conn, attempts, try_number), name)
        for metric, stretches in by_name.items()
    ]
    return sorted(found, key=lambda one: (one.name, one.map_index, one.rank or 0))


def with_points(database: Database, curves: Iterable[Curve]) -> Iterator[tuple[Curve, Pages]]:
    """Yield each curve with the pages of its points."""
    for batch in _batches(curves):
        if batch[0].size > POINTS_AT_ONCE:
            yield batch[0], (page for one in batch[0].stretches for page in metrics.pages(database, one))
            continue
        with database.read() as conn:
            points = metrics.short_stretches(conn, [stretch for curve in batch for stretch in curve.stretches])
        for curve in batch:
            yield curve, [points[stretch] for stretch in curve.stretches]


def series(database: Database, curves: Sequence[Curve], most: int) -> Iterator[Series]:
    """Yield curves for plots. The database thins each longer stretch to about `most` points."""
    for batch in chunks(curves, CURVES_AT_ONCE):
        stretches = list({stretch for curve in batch for stretch in curve.stretches})
        with database.read() as conn:
            found = metrics.short_stretches(conn, [one for one in stretches if one.size <= most])
            found |= metrics.outlines(conn, [one for one in stretches if one.size > most], most)
        for curve in batch:
            if points := [point for stretch in curve.stretches for point in found[stretch]]:
                yield Series(*curve[:-1], [step for step, _ in points], [value for _, value in points])


def _batches(curves: Iterable[Curve]) -> Iterator[list[Curve]]:
    """Group short curves to be read together. A long curve is a group by itself."""
    batch, size = list[Curve](), 0
    for curve in curves:
        if batch and (len(batch) == CURVES_AT_ONCE or size + curve.size > POINTS_AT_ONCE):
            yield batch
            batch, size = [], 0
        batch.append(curve)
        size += curve.size
    if batch:
        yield batch


def next_steps(conn: Connection, attempt_id: int, earlier_id: int | None) -> dict[str, int]:
    """Return the next step of each curve of a running attempt, or of an earlier attempt of the same task instance."""
    own = unfinished_attempt(conn, attempt_id)
    attempts = trials.attempts_of(conn, *own) if own else []
    rank = next((one.rank or 0 for one in attempts if one.id == attempt_id), 0)
    wanted = attempt_id if earlier_id is None else earlier_id + rank
    found = stretches_of(conn, lineages.of(conn, attempts, [one for one in attempts if one.id == wanted]))
    return {name: stretches[-1].last + 1 for _, by_name in found for name, stretches in by_name.items()}


def stretches_of(
    conn: Connection, wanted: Sequence[Lineage], name: str | None = None
) -> Iterator[tuple[Lineage, dict[str, list[Stretch]]]]:
    """Yield each lineage with its stretches by name. An attempt replaces what it continues, from its first step on."""
    logged = _extents(conn, list({attempt_id for one in wanted for attempt_id in one.ids}), name)
    for one in wanted:
        by_name: dict[str, list[Stretch]] = defaultdict(list)
        for attempt_id in one.ids:
            for own in logged.get(attempt_id, ()):
                if not (later := by_name[own.name]):
                    later.append(own)
                elif own.first < later[0].first:
                    later.insert(0, own._replace(last=min(own.last, later[0].first - 1)))
        yield one, by_name


def _extents(conn: Connection, attempt_ids: Sequence[int], name: str | None) -> dict[int, list[Stretch]]:
    by_attempt: dict[int, list[Stretch]] = defaultdict(list)
    for count, stretch in enumerate(metrics.extents(conn, attempt_ids, name, MOST_CURVES + 1)):
        if count == MOST_CURVES:
            raise InvalidError(f"The task has more than {MOST_CURVES:,} curves. Ask for one name or one map index.")
        by_attempt[stretch.attempt].append(stretch)
    return by_attempt
