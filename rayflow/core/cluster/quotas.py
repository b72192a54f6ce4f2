"""What each team may hold, what it is owed, and how strong its claim to an idle GPU is.

A team's GPUs of one type count against its share of that type first, and the rest against its share of any type.
Work of no team, or of a team that does not exist, has no share and no ceiling.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from cachetools import cachedmethod

from rayflow.core.cluster.capacity import UNIT
from rayflow.core.cluster.team_usage import Gpus, GpuType, TeamName, TeamUsage
from rayflow.core.cluster.workers import NodeState
from rayflow.model.protocol.cluster import Tenant
from rayflow.model.teams import Quota, Team

NO_TEAM, NO_QUOTA = Team(""), Quota()
WITHIN_SHARE, BELOW_SHARE, BORROWING = range(3)

# Lower goes first.
Standing = tuple[int, float]
Method = TypeVar("Method", bound=Callable[..., Any])


class Ask(NamedTuple):
    """The GPUs that one more worker or gang would take."""

    kind: GpuType
    units: int


class Limit(NamedTuple):
    """What keeps a team from taking more, however much is free."""

    # The GPUs that it may have, of one type or of any.
    gpus: float
    kind: GpuType
    # Otherwise it is the limit on work that cannot be preempted.
    is_ceiling: bool


def _cached(method: Method) -> Method:
    """A plan asks the same for each of a team's requests."""
    cached: Any = cachedmethod(lambda self: self.usage.cache, lambda _, *arguments: (method, arguments))(method)
    return cast(Method, cached)


class Quotas:
    def __init__(self) -> None:
        self.usage = TeamUsage()
        self.teams: Mapping[TeamName, Team] = {}
        self._capacity = Gpus()
        # The shares of all teams, by type and of any type.
        self._promised, self._promised_of_any = Gpus(), 0

    def set_teams(self, teams: Iterable[Team]) -> None:
        self.usage.cache.clear()
        self.teams = {team.name: team for team in teams}
        self._promised = sum(map(_typed_shares, self.teams.values()), Gpus())
        self._promised_of_any = sum(_units(team.quota.gpus) for team in self.teams.values())

    def set_nodes(self, nodes: Iterable[NodeState]) -> None:
        self.usage.cache.clear()
        self._capacity = Gpus()
        for node in nodes:
            self._capacity[node.gpu_type] += node.info.gpus * UNIT

    def types_of(self, name: TeamName) -> list[str]:
        """The types of GPU of which the team has a share."""
        return [kind for kind, quota in self._team(name).by_type.items() if quota.gpus]

    def limit_on(self, tenant: Tenant, ask: Ask, held: Gpus, firm: Gpus) -> Limit | None:
        """What the tenant would pass with the ask, if its team held these GPUs, and these firmly."""
        team = self._team(tenant.team)
        typed = team.by_type.get(ask.kind or "", NO_QUOTA)
        if typed.max_gpus is not None and held[ask.kind] + ask.units > _units(typed.max_gpus):
            return Limit(typed.max_gpus, ask.kind, is_ceiling=True)
        if team.quota.max_gpus is not None and held.total() + ask.units > _units(team.quota.max_gpus):
            return Limit(team.quota.max_gpus, None, is_ceiling=True)
        return None if tenant.is_preemptible else self._firm_limit(tenant.team, ask, firm)

    @_cached
    def limit_alone(self, tenant: Tenant, ask: Ask) -> Limit | None:
        return self.limit_on(tenant, ask, Gpus(), Gpus())

    @_cached
    def limit_now(self, tenant: Tenant, ask: Ask) -> Limit | None:
        held = self.usage.held[tenant.team]
        return self.limit_on(tenant, ask, held.in_all, held.firm)

    def in_the_way(self, tenant: Tenant, ask: Ask, held: Gpus, firm: Gpus) -> set[GpuType]:
        """The types on which the team's work, if it held these GPUs, would keep the ask from starting or its share."""
        if limit := self.limit_on(tenant, ask, held, firm):
            return {ask.kind} if limit.kind else set(self._capacity)
        if self.is_owed_alone(tenant.team, ask) and not self.is_within_share(tenant.team, ask, held):
            typed = self.types_of(tenant.team)
            return {ask.kind} if ask.kind in typed else self._capacity.keys() - typed
        return set()

    def room_below_ceilings(self, name: TeamName, ask: Ask, most: int) -> int:
        """How many such asks the team could add, up to `most`."""
        team, held = self._team(name), self.usage.held[name].staying
        typed = team.by_type.get(ask.kind or "", NO_QUOTA)
        for ceiling, units in ((typed.max_gpus, held[ask.kind]), (team.quota.max_gpus, held.total())):
            if ceiling is not None:
                most = min(most, max(_units(ceiling) - units, 0) // ask.units)
        return most

    @_cached
    def is_owed(self, name: TeamName, ask: Ask) -> bool:
        """Whether the ask is within the team's share, beside the GPUs that it keeps now."""
        return self.is_within_share(name, ask, self.usage.held[name].staying)

    @_cached
    def is_owed_alone(self, name: TeamName, ask: Ask) -> bool:
        return self.is_within_share(name, ask, Gpus())

    def is_within_share(self, name: TeamName, ask: Ask, held: Gpus) -> bool:
        team = self._team(name)
        rest = _beyond_typed(team, held + _gpus(ask))
        if not rest[ask.kind]:
            return True
        return rest.total() <= _units(team.quota.gpus) and rest[ask.kind] <= self._unpromised(ask.kind)

    def borrowed(self, name: TeamName, held: Gpus) -> int:
        """How much of these GPUs is beyond the team's shares."""
        team = self._team(name)
        rest = _beyond_typed(team, held)
        return max(rest.total() - _units(team.quota.gpus), 0)

    @_cached
    def reclaimable(self, name: TeamName, kind: GpuType, claimant: TeamName) -> int:
        """How much of a team's GPUs of one type may be taken for another team that is owed some."""
        rest = _beyond_typed(self._team(name), self.usage.held[name].staying)[kind]
        excess = self.borrowed(name, self.usage.held[name].staying)
        if self.usage.held[claimant].staying[kind] < _typed_shares(self._team(claimant))[kind]:
            # A share of any type gives no right to the GPUs that are promised by type.
            taken = sum(_beyond_typed(self._team(one), held.staying)[kind] for one, held in self.usage.held.items())
            excess = max(excess, taken - self._unpromised(kind))
        return min(rest, excess)

    @_cached
    def standing(self, name: TeamName, ask: Ask) -> Standing:
        """Teams get their shares first, the emptiest first. The rest goes by what they borrow and lately have."""
        team, held, recent = self._team(name), self.usage.held[name].staying, self.usage.recent[name]
        typed = team.by_type.get(ask.kind or "", NO_QUOTA)
        if self.is_owed(name, Ask(ask.kind, 1)):
            share = _units(team.quota.gpus) + _typed_shares(team).total()
            return WITHIN_SHARE if self.is_owed(name, ask) else BELOW_SHARE, held.total() / share
        if any(ask.kind in other.by_type for other in self.teams.values()):
            share, now, lately = _units(typed.gpus), held[ask.kind], recent.get(ask.kind, 0)
        else:
            share = _units(team.quota.gpus) + _typed_shares(team).total()
            now, lately = held.total(), sum(recent.values())
        # With half of the ask, so that weights count from the first GPU on, and favour no size of team.
        borrowed = max(now - share, 0) + max(lately - share, 0) + min(ask.units, UNIT) / 2
        return BORROWING, borrowed / (typed.weight or team.quota.weight or 1)

    def _firm_limit(self, name: TeamName, ask: Ask, firm: Gpus) -> Limit | None:
        """Work that cannot be preempted gets only its team's share, and the GPUs that are in nobody's."""
        team = self._team(name)
        rest = _beyond_typed(team, firm + _gpus(ask))
        if not (rest[ask.kind] and (self._promised or self._promised_of_any)):
            return None
        others = {one: held.firm for one, held in self.usage.held.items() if one != name}
        if self._promised[ask.kind]:
            taken = sum(_beyond_typed(self._team(one), gpus)[ask.kind] for one, gpus in others.items())
            if rest[ask.kind] > (left := max(self._unpromised(ask.kind) - taken, 0)):
                return Limit((_typed_shares(team)[ask.kind] + left) / UNIT, ask.kind, is_ceiling=False)
        unowned = (self._capacity - self._promised).total() - self._promised_of_any
        left = _units(team.quota.gpus) + max(unowned - sum(map(self.borrowed, others, others.values())), 0)
        if rest.total() > left:
            return Limit((_typed_shares(team).total() + left) / UNIT, None, is_ceiling=False)
        return None

    def _unpromised(self, kind: GpuType) -> int:
        """How much of a type is in no team's share of that type. A cluster may grow, so otherwise there is no end."""
        return max(self._capacity[kind] - self._promised[kind], 0) if self._promised[kind] else sys.maxsize

    def _team(self, name: TeamName) -> Team:
        return self.teams.get(name, NO_TEAM)


def _units(gpus: float) -> int:
    return round(gpus * UNIT)


def _gpus(ask: Ask) -> Gpus:
    return Gpus({ask.kind: ask.units})


def _typed_shares(team: Team) -> Gpus:
    return Gpus({kind: _units(quota.gpus) for kind, quota in team.by_type.items()})


def _beyond_typed(team: Team, held: Gpus) -> Gpus:
    return held - _typed_shares(team) if team.by_type else held
