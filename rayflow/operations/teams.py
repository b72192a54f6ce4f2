"""Creating, changing and deleting teams."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import asdict, replace

from rayflow.bundles.configured import configured_bundles
from rayflow.model.api.rest_teams import TeamInfo, TypeQuota
from rayflow.model.errors import ConflictError, InvalidError
from rayflow.model.teams import Quota, Team
from rayflow.operations.checks.text import check_name
from rayflow.operations.lookups import missing
from rayflow.settings import Settings
from rayflow.store import teams
from rayflow.store.db.database import Connection

NAME_PATTERN = r"\w[\w.-]{0,49}"
MOST_NAMED = 5
# The scheduler counts in ten-thousandths of a GPU, and must not overflow.
MOST_GPUS = 10**9


def list_teams(conn: Connection) -> list[TeamInfo]:
    members = defaultdict(list)
    for team, username in teams.members(conn):
        members[team].append(username)
    return [
        TeamInfo(
            name=team.name,
            gpus=team.quota.gpus,
            max_gpus=team.quota.max_gpus,
            weight=team.quota.weight or 1,
            by_type=[TypeQuota(accelerator_type=kind, **asdict(one)) for kind, one in sorted(team.by_type.items())],
            members=members[team.name],
        )
        for team in teams.all_teams(conn)
    ]


def show_team(conn: Connection, name: str) -> TeamInfo:
    return next((team for team in list_teams(conn) if team.name == name), None) or missing("team", name)


def require_team(conn: Connection, name: str | None) -> None:
    """Check that a team which is about to be given something exists, and keep it until the transaction ends."""
    if name is not None and not teams.hold(conn, name):
        raise InvalidError(no_such_team(name))


def no_such_team(name: str) -> str:
    return f"There is no team {name!r}. An admin creates it with: rayflow teams set {name} --gpus N"


def set_team(conn: Connection, name: str, accelerator_type: str | None, changes: Mapping[str, float | None]) -> None:
    """Create or change a team. `changes` has fields of its `Quota` for that type, or for any type."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidError(
            f"A team's name must have 1 to 50 letters, digits and _ . -, and not begin with . or -: {name!r:.80}"
        )
    teams.add_if_absent(conn, name)
    team = _locked(conn, name)
    if accelerator_type is None:
        team = replace(team, quota=replace(team.quota, **changes))
    else:
        check_name("An accelerator type", accelerator_type)
        quota = replace(team.by_type.get(accelerator_type, Quota()), **changes)
        team = replace(team, by_type=team.by_type | {accelerator_type: quota})
    _check_quotas(team)
    teams.save(conn, team)


def drop_type(conn: Connection, name: str, accelerator_type: str) -> None:
    team = _locked(conn, name)
    if accelerator_type not in team.by_type:
        missing("quota for", accelerator_type, f"the team {name!r}")
    kept = {kind: quota for kind, quota in team.by_type.items() if kind != accelerator_type}
    teams.save(conn, replace(team, by_type=kept))


def delete_team(conn: Connection, settings: Settings, name: str) -> None:
    _locked(conn, name)
    kept = teams.belongings(conn, name, MOST_NAMED + 1)
    if bundles := [bundle for bundle, origin in configured_bundles(settings).items() if origin.team == name]:
        kept["bundles in the settings"] = bundles
    if kept:
        lists = (
            f"{kind} ({', '.join(names[:MOST_NAMED])}{', ...' if names[MOST_NAMED:] else ''})"
            for kind, names in kept.items()
        )
        raise ConflictError(f"The team {name!r} still has {', '.join(lists)}. Move or delete those first.")
    # No team can have this name, so the secrets in its ended runs do not pass to a later team of the same name.
    teams.remove(conn, name, remembered_as=f"{name} (deleted)")


def _locked(conn: Connection, name: str) -> Team:
    return teams.get_team(conn, name, lock=True) or missing("team", name)


def _check_quotas(team: Team) -> None:
    for kind, quota in [(None, team.quota), *team.by_type.items()]:
        whose = f"of the team {team.name!r}" + (f" for {kind}" if kind else "")
        for what, number in (("share", quota.gpus), ("ceiling", quota.max_gpus)):
            if number is not None and not 0 <= number <= MOST_GPUS:
                raise InvalidError(f"The {what} {whose} must be from 0 to {MOST_GPUS:,} GPUs, not {number:g}")
        if quota.weight is not None and not 0 < quota.weight < math.inf:
            raise InvalidError(f"The weight {whose} must be a finite number above 0, not {quota.weight:g}")
        if quota.max_gpus is not None and quota.max_gpus < quota.gpus:
            raise InvalidError(f"The ceiling {whose}, {quota.max_gpus:g}, is below its share of {quota.gpus:g}")
    shares = round(team.quota.gpus + sum(quota.gpus for quota in team.by_type.values()), 6)
    if team.quota.max_gpus is not None and team.quota.max_gpus < shares:
        raise InvalidError(
            f"The ceiling of the team {team.name!r}, {team.quota.max_gpus:g}, counts GPUs of every type, "
            f"and is below the sum of its shares, {shares:g}"
        )
