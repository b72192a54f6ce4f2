"""The accounts by which waiting work takes turns: teams, their users, those users' files, and each file's DAGs."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol
from weakref import WeakValueDictionary

from rayflow.core.queueing.durations import SHORTEST_SECONDS
from rayflow.core.queueing.run_queue import run_queue_of
from rayflow.core.runs.run import Run
from rayflow.model.protocol.cluster import SchedulingClass


class Level(IntEnum):
    ALL = 0
    TEAM = 1
    # The runs that no person started count as those of one user.
    USER = 2
    # A file's DAGs get one turn between them, or a file that generates thousands would get them all.
    FILE = 3
    # A backfill's runs, or all the other runs of a DAG.
    DAG = 4


class Holder(Protocol):
    """Where an account's work waits, which is always a `FairQueue`."""

    def reconsider(self, account: "Account") -> None: ...


@dataclass(eq=False)
class Account:
    level: Level
    # From the root down to its parent.
    above: tuple["Account", ...] = ()
    # On its parent's clock, which each turn moves on by what it costs, as in self-clocked fair queueing.
    last_turn: float = 0
    clock: float = 0
    queues: set[Holder] = field(default_factory=set)
    # Of a file: how many of its DAGs' usages have attempts in flight.
    busy: Counter[SchedulingClass] = field(default_factory=Counter)

    def count_turn(self, seconds: float) -> None:
        # The clocks always move on, so that a tie goes to the one that was served first.
        account = self
        for parent in reversed(self.above):
            parent.clock = account.last_turn = max(parent.clock + SHORTEST_SECONDS, account.last_turn + seconds)
            account = parent


@dataclass(eq=False)
class Tally:
    in_flight: int = 0


@dataclass(eq=False)
class Usage:
    """A DAG's attempts of one scheduling class in one pool. What it holds elsewhere does not count here."""

    account: Account
    sched_class: SchedulingClass
    # The same for its team and for its user.
    of_team: Tally
    of_user: Tally
    in_flight: int = 0

    @property
    def file(self) -> Account:
        return self.account.above[Level.FILE]

    def add(self) -> None:
        if not self.in_flight:
            self.file.busy[self.sched_class] += 1
        self.in_flight += 1
        self.of_team.in_flight += 1
        self.of_user.in_flight += 1

    def remove(self) -> None:
        self.in_flight -= 1
        self.of_team.in_flight -= 1
        self.of_user.in_flight -= 1
        if not self.in_flight:
            self.file.busy -= Counter({self.sched_class: 1})


class Accounts:
    """Each lasts for as long as some work that waits or is in flight refers to it."""

    def __init__(self) -> None:
        self.root = Account(Level.ALL)
        self._accounts: WeakValueDictionary[tuple[Account, Hashable], Account] = WeakValueDictionary()
        self._usages: WeakValueDictionary[Hashable, Usage] = WeakValueDictionary()
        self._tallies: WeakValueDictionary[Hashable, Tally] = WeakValueDictionary()

    def usage(self, run: Run, pool: str | None, sched_class: SchedulingClass) -> Usage:
        names = run.row.team, run.row.user, run.graph.header.file, run_queue_of(run.row)
        if (usage := self._usages.get((names, pool, sched_class))) is None:
            account = self.root
            for name in names:
                account = self._below(account, name)
            of_team, of_user = (
                self._tallies.setdefault((account.above[level], pool, sched_class), Tally())
                for level in (Level.TEAM, Level.USER)
            )
            usage = self._usages[names, pool, sched_class] = Usage(account, sched_class, of_team, of_user)
        return usage

    def _below(self, parent: Account, name: Hashable) -> Account:
        if (account := self._accounts.get((parent, name))) is None:
            account = Account(Level(parent.level + 1), (*parent.above, parent), parent.clock)
            self._accounts[parent, name] = account
        return account
