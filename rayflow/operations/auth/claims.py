"""From what an identity provider says of a person to their name, role and team."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from rayflow.model.access import USERNAME_PATTERN, Role, User
from rayflow.model.errors import ForbiddenError
from rayflow.operations.checks.text import LONGEST_NAME
from rayflow.operations.teams import no_such_team
from rayflow.settings import Oidc

Claims = Mapping[str, Any]

# In place of a group: whoever the provider signs in.
EVERYONE = "*"


def claim(claims: Claims, name: str) -> Any:
    """Return a claim, or None. Unless one has that very name, dots in it lead into nested ones."""
    if name in claims:
        return claims[name]
    outer, _, inner = name.partition(".")
    return claim(nested, inner) if isinstance(nested := claims.get(outer), dict) else None


def needed_claims(rules: Oidc) -> set[str]:
    needed = {rules.username_claim, rules.groups_claim, rules.team_claim or rules.groups_claim}
    return needed | {"email_verified"} if rules.username_claim == "email" else needed


def user_from(rules: Oidc, claims: Claims, known_teams: Collection[str]) -> User:
    """Apply the rules, and refuse a person whom none admits."""
    name, groups = _username(rules, claims), _values(claims, rules.groups_claim) | {EVERYONE}
    may_submit = not groups.isdisjoint(rules.submitters)
    if not groups.isdisjoint(rules.admins):
        role = Role.ADMIN
    elif may_submit or not groups.isdisjoint(rules.operators):
        role = Role.OPERATOR
    elif not groups.isdisjoint(rules.viewers):
        role = Role.VIEWER
    else:
        raise ForbiddenError(f"{name} is in no group that may use Rayflow, by the claim {rules.groups_claim!r}")
    team = _team(rules, claims, name, known_teams) if rules.sets_teams else None
    # An operator with no team could change what all teams share.
    if rules.sets_teams and team is None and role is Role.OPERATOR:
        raise ForbiddenError(f"{name} is in no team, by the claim {rules.team_claim or rules.groups_claim!r}")
    return User(name, role, may_submit, team)


def _username(rules: Oidc, claims: Claims) -> str:
    name = claim(claims, rules.username_claim)
    if not (isinstance(name, str) and len(name) <= LONGEST_NAME and re.fullmatch(USERNAME_PATTERN, name)):
        raise ForbiddenError(
            f"The claim {rules.username_claim!r}, which is [oidc] username_claim, must be a name of letters, digits "
            f"and _ . @ + -, and is {name!r:.80}"
        )
    if rules.username_claim == "email" and claims.get("email_verified") in (False, "false"):
        raise ForbiddenError(f"The identity provider has not verified the address {name}")
    return name


def _team(rules: Oidc, claims: Claims, name: str, known_teams: Collection[str]) -> str | None:
    values = _values(claims, rules.team_claim or rules.groups_claim)
    if rules.teams:
        team = next((team for value, team in rules.teams.items() if value in values), None)
        if team is not None and team not in known_teams:
            raise ForbiddenError(no_such_team(team))
        return team
    if len(found := sorted(values.intersection(known_teams))) > 1:
        raise ForbiddenError(f"{name} is in the teams {', '.join(found)}. [oidc] teams can say which comes first.")
    return found[0] if found else None


def _values(claims: Claims, name: str) -> set[str]:
    given = claim(claims, name)
    return {one for one in (given if isinstance(given, list) else [given]) if isinstance(one, str)}
