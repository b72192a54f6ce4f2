"""Putting a task instance's metrics together from those of its attempts.

An attempt continues the one whose checkpoint it loaded, and the one with which its try last began to wait. A task that
resumes by its own means shows that by starting at a later step. Any other attempt starts curves of its own.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from rayflow.model.api.usage import Series
from rayflow.model.errors import InvalidError
from rayflow.model.rows import lead_id
from rayflow.model.states import SUSPENDED, TaskState
from rayflow.operations.lookups import find_run
from rayflow.store.db.database import Connection, Database
from rayflow.store.db.paging import Record
from rayflow.store.runs import metrics
from rayflow.store.runs.attempts import unfinished_attempt
from rayflow.store.runs.metrics import Point, Stretch

WAITING = SUSPENDED | {TaskState.UP_FOR_RESCHEDULE}
# Of one request, which has them all in memory, though not their points.
MOST_CURVES = 200_000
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
    attempts = metrics.attempts_of(conn, find_run(conn, dag_id, run_id).id, task_id, map_index)
    shown = {
        (one.map_index, one.rank): one
        for one in attempts
        if (one.try_number == try_number if try_number else _is_since_clear(one))
    }
    found = [
        Curve(metric, one.map_index, one.rank, one.map_label, one.try_number, stretches)
        for one, by_name in _stretches(conn, attempts, shown.values(), name)
        for metric, stretches in by_name.items()
    ]
    return sorted(found, key=lambda one: (one.name, one.map_index, one.rank or 0))


def with_points(database: Database, curves: Iterable[Curve], most: int | None = None) -> Iterator[tuple[Curve, Pages]]:
    """Yield each curve with the pages of its points. With `most`, a longer stretch is given in outline."""
    for batch in _batches(curves):
        if batch[0].size > POINTS_AT_ONCE:
            yield batch[0], _long_pages(database, batch[0], most)
            continue
        with database.read() as conn:
            points = metrics.short_stretches(conn, [stretch for curve in batch for stretch in curve.stretches])
        for curve in batch:
            yield curve, [points[stretch] for stretch in curve.stretches]


def series(database: Database, curves: Iterable[Curve], most: int) -> Iterator[Series]:
    """Yield curves with about `most` points in each stretch, for plots."""
    for curve, pages in with_points(database, curves, most):
        points = [point for page in pages for point in page]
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


def _long_pages(database: Database, curve: Curve, most: int | None) -> Iterator[list[Point]]:
    for stretch in curve.stretches:
        if most is None or stretch.size <= most:
            yield from metrics.pages(database, stretch)
            continue
        with database.read() as conn:
            points = metrics.outline(conn, stretch, most)
        yield points


def next_steps(conn: Connection, attempt_id: int, earlier_id: int | None) -> dict[str, int]:
    """Return the next step of each curve of a running attempt, or of an earlier attempt of the same task instance."""
    own = unfinished_attempt(conn, attempt_id)
    attempts = metrics.attempts_of(conn, *own) if own else []
    rank = next((one.rank or 0 for one in attempts if one.id == attempt_id), 0)
    wanted = attempt_id if earlier_id is None else earlier_id + rank
    found = _stretches(conn, attempts, [one for one in attempts if one.id == wanted], None)
    return {name: stretches[-1].last + 1 for _, by_name in found for name, stretches in by_name.items()}


def _stretches(
    conn: Connection, attempts: Sequence[Record], wanted: Collection[Record], name: str | None
) -> Iterator[tuple[Record, dict[str, list[Stretch]]]]:
    """Yield each wanted attempt with its stretches by name. An attempt replaces what it continues, from its first step
    on.
    """
    continued = _continued(conn, attempts)
    logged = _extents(conn, list({earlier for one in wanted for earlier in _lineage(one.id, continued)}), name)
    for one in wanted:
        by_name: dict[str, list[Stretch]] = defaultdict(list)
        for attempt_id in sorted(_lineage(one.id, continued), reverse=True):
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


def _continued(conn: Connection, attempts: Sequence[Record]) -> dict[int, list[int]]:
    """Find which earlier attempts each continues. An item that has moved continues attempts of another index."""
    continued: dict[int, list[int]] = defaultdict(list)
    last_wait: dict[tuple[int, int, int | None], int] = {}
    for one in attempts:
        if (key := (one.map_index, one.try_number, one.rank)) in last_wait:
            continued[one.id].append(last_wait[key])
        if one.state in WAITING:
            last_wait[key] = one.id
    ranks = {one.id: one.rank or 0 for one in attempts}
    unread = list(ranks)
    while unread:
        marks, unread = list(metrics.continuations(conn, unread)), []
        for attempt_id, gang_id in marks:
            continued[attempt_id].append(earlier := gang_id + ranks[attempt_id])
            if earlier not in ranks:
                ranks[earlier] = ranks[attempt_id]
                unread.append(earlier)
    for attempt_id, earlier in _resumed_by_own_means(conn, attempts):
        if attempt_id not in continued:
            continued[attempt_id].append(earlier)
    return continued


def _resumed_by_own_means(conn: Connection, attempts: Sequence[Record]) -> Iterator[tuple[int, int]]:
    """Yield each attempt that takes up the longest curve after its first step, with the one that logged before."""
    in_turn: dict[tuple[int, int | None, bool], list[int]] = defaultdict(list)
    for one in attempts:
        in_turn[one.map_index, one.rank, _is_since_clear(one)].append(one.id)
    extents: dict[int, dict[str, tuple[int, int]]] = defaultdict(dict)
    repeated = [attempt_id for ids in in_turn.values() if len(ids) > 1 for attempt_id in ids]
    for stretch in metrics.extents(conn, repeated, None, MOST_CURVES):
        extents[stretch.attempt][stretch.name] = stretch.size, stretch.first
    for ids in in_turn.values():
        so_far: dict[str, tuple[int, int]] = {}
        for earlier, later in pairwise(filter(extents.__contains__, ids)):
            so_far = extents[earlier] | so_far
            longest = max(sorted(so_far.keys() & extents[later].keys()), key=lambda name: so_far[name][0], default=None)
            if longest is not None and extents[later][longest][1] > so_far[longest][1]:
                yield later, earlier
            else:
                so_far = {}


def _is_since_clear(attempt: Record) -> bool:
    return bool(lead_id(attempt.id, attempt.rank) > (attempt.checkpoints_after or 0))


def _lineage(attempt_id: int, continued: dict[int, list[int]]) -> set[int]:
    found, pending = {attempt_id}, [attempt_id]
    while pending:
        pending += (new := set(continued.get(pending.pop(), ())) - found)
        found |= new
    return found
