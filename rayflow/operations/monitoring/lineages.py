"""Which attempts a task instance's params, metrics and artifacts come from.

An attempt continues the one whose checkpoint it loaded, and the one with which its try last began to wait. A task that
resumes by its own means shows that by starting at a later step. One that reused a result stands for the attempt that
computed it. Any other attempt starts afresh.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from rayflow.model.rows import lead_id
from rayflow.model.states import SUSPENDED, TaskState
from rayflow.store.db.database import Connection
from rayflow.store.runs import metrics, trials
from rayflow.store.runs.trials import Attempt

WAITING = SUSPENDED | {TaskState.UP_FOR_RESCHEDULE}
# Of one request, which has them all in memory, though not their points.
MOST_CURVES = 200_000


class Lineage(NamedTuple):
    """An attempt, or one rank of the gang that it stands for, with the ids of all that it goes on from."""

    attempt: Attempt
    rank: int | None
    # Its own too. The newest is first.
    ids: list[int]
    # How many of the first of those have reused a result.
    hits: int = 0


def of_latest(conn: Connection, attempts: Sequence[Attempt], try_number: int | None = None) -> list[Lineage]:
    """Trace each instance's last attempt in a try or, with none given, since it was last cleared.

    `attempts` are all that the instances have, in order. A gang has a lineage for each rank.
    """
    latest: dict[tuple[int, str, int], list[Attempt]] = {}
    for one in attempts:
        if one.try_number == try_number if try_number else _is_since_clear(one):
            if one.rank:
                latest.setdefault(one.key, []).append(one)
            else:
                latest[one.key] = [one]
    return of(conn, attempts, [one for ranks in latest.values() for one in ranks])


def of(conn: Connection, attempts: Sequence[Attempt], wanted: Sequence[Attempt]) -> list[Lineage]:
    known = {one.id: one for one in attempts}
    hits = [one for one in wanted if one.reused]
    while hits:
        unread = {one.reused for one in hits if one.reused} - known.keys()
        known |= {one.id: one for one in trials.attempts_beside(conn, list(unread))}
        hits = [origin for one in hits if (origin := _origin(one, known)) and origin.reused]
    continued = _continued(conn, sorted(known.values(), key=lambda one: one.id))
    return [lineage for one in wanted for lineage in _traced(one, known, continued)]


def _origin(hit: Attempt, known: dict[int, Attempt]) -> Attempt | None:
    # An origin is always older, so a chain of them cannot go round.
    return known.get(hit.reused) if hit.reused and hit.reused < hit.id else None


def _traced(attempt: Attempt, known: dict[int, Attempt], continued: dict[int, list[int]]) -> Iterator[Lineage]:
    hits, source = [], attempt
    while origin := _origin(source, known):
        hits.append(source.id)
        source = origin
    yield Lineage(attempt, source.rank, hits + _ancestors(source.id, continued), len(hits))
    if hits and source.rank == 0:
        rank = 1
        while (member := known.get(source.id + rank)) and member.rank == rank:
            yield Lineage(attempt, rank, _ancestors(member.id, continued))
            rank += 1


def _continued(conn: Connection, attempts: Sequence[Attempt]) -> dict[int, list[int]]:
    """Find which earlier attempts each continues. An item that has moved continues attempts of another index."""
    continued: dict[int, list[int]] = defaultdict(list)
    last_wait: dict[object, int] = {}
    for one in attempts:
        if (key := (one.key, one.try_number, one.rank)) in last_wait:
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


def _resumed_by_own_means(conn: Connection, attempts: Sequence[Attempt]) -> Iterator[tuple[int, int]]:
    """Yield each attempt that takes up the longest curve after its first step, with the one that logged before."""
    in_turn: dict[object, list[int]] = defaultdict(list)
    for one in attempts:
        in_turn[one.key, one.rank, _is_since_clear(one)].append(one.id)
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


def _is_since_clear(attempt: Attempt) -> bool:
    return lead_id(attempt.id, attempt.rank) > (attempt.instance.checkpoints_after or 0)


def _ancestors(attempt_id: int, continued: dict[int, list[int]]) -> list[int]:
    found, pending = {attempt_id}, [attempt_id]
    while pending:
        pending += (new := set(continued.get(pending.pop(), ())) - found)
        found |= new
    return sorted(found, reverse=True)
