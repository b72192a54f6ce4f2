"""Who may do what."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any

from rayflow.model.api.selection import Condition
from rayflow.model.errors import ForbiddenError

ADMIN = "admin"
USERNAME_PATTERN = r"^[\w.@+-]+$"


class Role(StrEnum):
    VIEWER = "viewer"
    OPERATOR = "operator"
    ADMIN = "admin"


class Right(StrEnum):
    """A permission that a request may need. Each value says who has it."""

    VIEW = "any user"
    OPERATE = "the role operator or admin"
    # Tasks put Variables into commands, and a Connection can name a program, so editing them can run code.
    CONFIGURE = "the role admin, or operator with the right to submit code"
    # Of values and confs. Those who have it could have a task read any secret for them.
    READ_SECRETS = "the right to read secrets, which admins and those who may submit code have"
    SUBMIT = "the right to submit code"
    ADMINISTER = "the role admin"


def team_phrase(team: str | None) -> str:
    return "no team" if team is None else f"the team {team!r}"


@dataclass(frozen=True)
class Reach:
    """Whose things a user, a task or a DAG file may touch. Having no team counts as a team of its own."""

    team: str | None
    is_unlimited: bool = False
    who: str = "this code"

    def owns(self, team: str | None) -> bool:
        return self.is_unlimited or team == self.team

    def sees(self, team: str | None) -> bool:
        """Whether it may read what is private to a team. What has no team is private to none."""
        return team is None or self.owns(team)

    def seen(self) -> tuple[Condition, ...]:
        """Narrow a list to the rows that it `sees`."""
        return () if self.is_unlimited else (Condition("team", "in", [None, self.team]),)

    def owned(self) -> tuple[Condition, ...]:
        return () if self.is_unlimited else (Condition("team", "in", [self.team]),)

    def require(self, team: str | None, what: str, if_teamless: str = "") -> None:
        """Refuse what is not the team's. `if_teamless` says how it can come by a team, if it has none."""
        if self.owns(team):
            return
        problem = f"{what} belongs to {team_phrase(team)}, and {self.who} to {team_phrase(self.team)}."
        if team is not None:
            raise ForbiddenError(f"{problem} Ask that team or an admin.")
        raise ForbiddenError(f"{problem} Ask an admin or a user with no team. {if_teamless}".rstrip())


# For admins, and for whoever has opened the database itself.
UNLIMITED = Reach(None, is_unlimited=True)
NO_TEAM = Reach(None)


@dataclass(frozen=True)
class User:
    username: str
    role: Role
    may_submit: bool
    team: str | None = None

    def has(self, right: Right) -> bool:
        operates, administers = self.role is not Role.VIEWER, self.role is Role.ADMIN
        submits = operates and self.may_submit
        return {
            Right.VIEW: True,
            Right.OPERATE: operates,
            Right.CONFIGURE: administers or submits,
            Right.READ_SECRETS: administers or submits,
            Right.SUBMIT: submits,
            Right.ADMINISTER: administers,
        }[right]

    def require(self, right: Right) -> None:
        if not self.has(right):
            raise ForbiddenError(f"This needs {right}, which {self.username} ({self.role}) does not have")

    def may(self, right: Right, team: str | None) -> bool:
        return self.has(right) and self.reach.owns(team)

    @property
    def reach(self) -> Reach:
        return Reach(self.team, is_unlimited=self.role is Role.ADMIN, who=self.username)


@dataclass
class TokenInfo:
    id: int
    username: str
    name: str
    created_at: datetime
    expires_at: datetime


@dataclass
class NewToken(TokenInfo):
    access_token: str


@dataclass
class LoginMethods:
    # Where the code of `rayflow login` is typed. None if there is no single sign-on.
    command_page: str | None


@dataclass
class EventLog:
    event_log_id: int
    when: datetime
    event: str
    owner: str
    address: str | None
    dag_id: str | None
    run_id: str | None
    task_id: str | None
    map_index: int | None
    extra: str | None


@dataclass
class Action:
    """What someone is doing, for the audit log."""

    event: str
    owner: str
    address: str | None
    details: dict[str, Any]
