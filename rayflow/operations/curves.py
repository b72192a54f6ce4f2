"""Putting a task instance's metrics together from those of its attempts.

An attempt continues the one whose checkpoint it loaded, and the one with which its try last began to wait. A task that
resumes by its own means shows that by starting at a later step. Any other attempt starts curves of its own.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from rayflow.model.states import SUSPENDED, TaskState
from rayflow.model.usage import Series
from rayflow.model.work import CONTINUES
from rayflow.operations.lookups import find_run
from rayflow.store import instance_history, metrics
from rayflow.store.database import Connection
from rayflow.store.paging import Record

WAITING = SUSPENDED | {TaskState.UP_FOR_RESCHEDULE}

Curve = dict[int, float | None]


def series(
    conn: Connection,
    dag_id: str,
    run_id: str,
    task_id: str,
    map_index: int | None,
    name: str | None = None,
    try_number: int | None = None,
) -> list[Series]:
    """Those of each instance's last attempt in that try or, with none given, since it was last cleared."""
    attempts = metrics.attempts_of(conn, find_run(conn, dag_id, run_id).id, task_id, map_index)
    shown = {
        (one.map_index, one.rank): one
        for one in attempts
        if (one.try_number == try_number if try_number else _is_since_clear(one))
    }
    found = [
        Series(metric, *where, one.map_label, one.try_number, steps := sorted(curve), [curve[step] for step in steps])
        for (where, one), curves in zip(shown.items(), _curves(conn, attempts, shown.values(), name), strict=True)
        for metric, curve in curves.items()
    ]
    return sorted(found, key=lambda one: (one.name, one.map_index, one.rank or 0))


def next_steps(conn: Connection, attempt_id: int, earlier_id: int | None) -> dict[str, int]:
    """Those of a running attempt's curves, or of an earlier attempt of the same task instance."""
    own = instance_history.unfinished_attempt(conn, attempt_id)
    attempts = metrics.attempts_of(conn, *own) if own else []
    rank = next((one.rank or 0 for one in attempts if one.id == attempt_id), 0)
    wanted = attempt_id if earlier_id is None else earlier_id + rank
    found = _curves(conn, attempts, [one for one in attempts if one.id == wanted], None)
    return {name: max(curve) + 1 for curves in found for name, curve in curves.items()}


def _curves(
    conn: Connection, attempts: Sequence[Record], wanted: Iterable[Record], name: str | None
) -> list[dict[str, Curve]]:
    """For each wanted attempt, by name. An attempt replaces what it continues, from its own first step on."""
    continued = _continued(conn, attempts)
    lineages = [_lineage(one.id, continued) for one in wanted]
    logged: dict[int, dict[str, Curve]] = defaultdict(lambda: defaultdict(dict))
    for attempt_id, metric, step, value in metrics.points(conn, list(set().union(*lineages)), name):
        logged[attempt_id][metric][step] = value
    found: list[dict[str, Curve]] = []
    for lineage in lineages:
        curves, cuts = dict[str, Curve](), dict[str, int]()
        found.append(curves)
        for attempt_id in sorted(lineage, reverse=True):
            for metric, own in logged[attempt_id].items():
                cut = cuts.get(metric)
                curves.setdefault(metric, {}).update(own if cut is None else {s: v for s, v in own.items() if s < cut})
                cuts[metric] = min(own) if cut is None else min(cut, *own)
    return found


def _continued(conn: Connection, attempts: Sequence[Record]) -> dict[int, list[int]]:
    """Which earlier attempts each continues. An item that has moved continues attempts of another index."""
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
        marks, unread = list(metrics.points(conn, unread, CONTINUES)), []
        for attempt_id, _, lead_id, _ in marks:
            continued[attempt_id].append(earlier := lead_id + ranks[attempt_id])
            if earlier not in ranks:
                ranks[earlier] = ranks[attempt_id]
                unread.append(earlier)
    for attempt_id, earlier in _resumed_by_own_means(conn, attempts):
        if attempt_id not in continued:
            continued[attempt_id].append(earlier)
    return continued


def _resumed_by_own_means(conn: Connection, attempts: Sequence[Record]) -> Iterator[tuple[int, int]]:
    """Each attempt that takes up the longest curve after its first step, with the attempt that logged before it."""
    in_turn: dict[tuple[int, int | None, bool], list[int]] = defaultdict(list)
    for one in attempts:
        in_turn[one.map_index, one.rank, _is_since_clear(one)].append(one.id)
    extents: dict[int, dict[str, tuple[int, int]]] = defaultdict(dict)
    repeated = [attempt_id for ids in in_turn.values() if len(ids) > 1 for attempt_id in ids]
    for attempt_id, name, count, first_step in metrics.extents(conn, repeated):
        extents[attempt_id][name] = count, first_step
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
    return bool(attempt.id - (attempt.rank or 0) > (attempt.checkpoints_after or 0))


def _lineage(attempt_id: int, continued: dict[int, list[int]]) -> set[int]:
    found, pending = {attempt_id}, [attempt_id]
    while pending:
        pending += (new := set(continued[pending.pop()]) - found)
        found |= new
    return found
