"""Foreseeing the order in which waiting work will be served, for a person who asks."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable

from rayflow.core.queueing.accounts import Account, Level
from rayflow.core.queueing.ready_queue import Place, ReadyQueue


def in_turns(ready_queues: Iterable[ReadyQueue]) -> list[ReadyQueue]:
    """Put ready queues in the order in which they would get their first turns."""
    by_dag: dict[Account, list[ReadyQueue]] = defaultdict(list)
    for ready_queue in sorted(ready_queues, key=lambda ready_queue: ready_queue.rank):
        by_dag[ready_queue.usage.account].append(ready_queue)
    rounds: dict[ReadyQueue, Place] = {}
    for of_dag in by_dag.values():
        # No ready queue goes before one that its own DAG puts first.
        for turn, (ready_queue, urgency) in enumerate(
            zip(of_dag, itertools.accumulate(map(_urgency, of_dag), max), strict=True)
        ):
            rounds[ready_queue] = (urgency, turn, ready_queue.usage.in_flight)
    # In each round, the files take turns to send one of their DAGs.
    sent, places = Counter[object](), {}
    for ready_queue in sorted(rounds, key=lambda ready_queue: ready_queue.place_among(Level.DAG)):
        key = ready_queue.usage.file, rounds[ready_queue]
        places[ready_queue] = (rounds[ready_queue], sent[key], ready_queue.place_among(Level.FILE))
        sent[key] += 1
    ordered = sorted(places, key=places.__getitem__)
    # Then users take turns among equal priorities, and teams whatever the priority.
    for level in (Level.USER, Level.TEAM):
        sent.clear()
        turns = {}
        for ready_queue in ordered:
            tier = rounds[ready_queue][0] if level is Level.USER else ()
            key = ready_queue.usage.account.above[level], tier
            turns[ready_queue] = tier, sent[key]
            sent[key] += 1
        ordered.sort(key=turns.__getitem__)
    return ordered


def count_ahead(ready_queue: ReadyQueue, position: int, earlier: Iterable[tuple[ReadyQueue, int]]) -> int:
    """How many items go before one, given the earlier ready queues with their sizes.

    Another team, user or DAG that is no more urgent gets only one turn for each of this DAG's.
    """
    ours, own, higher, equal = ready_queue.usage.account, position, 0, Counter[Account]()
    for other, size in earlier:
        theirs = other.usage.account
        if theirs is ours:
            own += size
        elif theirs.above[Level.TEAM] is not ours.above[Level.TEAM]:
            equal[theirs.above[Level.TEAM]] += size
        elif _urgency(other) < _urgency(ready_queue):
            higher += size
        else:
            equal[theirs if theirs.above[Level.USER] is ours.above[Level.USER] else theirs.above[Level.USER]] += size
    return own + higher + sum(min(size, own + 1) for size in equal.values())


def _urgency(ready_queue: ReadyQueue) -> tuple[int, int]:
    return -ready_queue.run.row.priority, -ready_queue.priority
