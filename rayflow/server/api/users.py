"""Users, their tokens, and the audit log."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from rayflow.model.access import USERNAME_PATTERN, EventLog, NewToken, Right, Role, TokenInfo, User
from rayflow.model.api.selection import Condition
from rayflow.operations.auth import accounts, audit
from rayflow.server.auth.permissions import needs
from rayflow.server.auth.sessions import end_session, token_of
from rayflow.server.auth.team_guard import checks_team
from rayflow.server.inputs import Body, Id, Listing, MapIndex, Moment, Pattern, Text, Words
from rayflow.server.services import ServicesDep

router = APIRouter(tags=["Access"])

DAY = 86400


class UserBody(Body):
    username: Annotated[str, Field(pattern=USERNAME_PATTERN)]
    password: str
    role: Role = Role.VIEWER
    may_submit: bool = False
    team: Text | None = None


class UserPatch(Body):
    password: str | None = None
    role: Role | None = None
    may_submit: bool | None = None
    team: Annotated[Text | None, Field(description="Null takes the user out of their team")] = None


class TokenBody(Body):
    username: Text
    name: Annotated[Text, Field(max_length=250)] = ""
    expires_in: Annotated[float, Field(gt=0, le=3660 * DAY, description="Seconds")] = 90 * DAY


class EventListing(Listing):
    special = ("before", "after", "included_events", "excluded_events")

    dag_id: str | None = None
    run_id: str | None = None
    task_id: str | None = None
    map_index: MapIndex | None = None
    owner: str | None = None
    event: str | None = None
    dag_id_pattern: Pattern | None = None
    run_id_pattern: Pattern | None = None
    task_id_pattern: Pattern | None = None
    owner_pattern: Pattern | None = None
    event_pattern: Pattern | None = None
    before: Moment | None = None
    after: Moment | None = None
    included_events: Words = []
    excluded_events: Words = []


@dataclass
class Users:
    users: list[User]
    total_entries: int


@dataclass
class Tokens:
    tokens: list[TokenInfo]
    total_entries: int


@dataclass
class EventLogs:
    event_logs: list[EventLog]
    total_entries: int


@router.get("/auth/me")
async def get_me(http: Request) -> User:
    user: User = http.auth
    return user


@router.post("/auth/logout", status_code=204)
@needs(Right.VIEW)
@checks_team
def logout(services: ServicesDep, http: Request, response: Response) -> None:
    """Revokes the token that it is sent with."""
    with services.database.write() as conn:
        accounts.log_out(conn, token_of(http))
    end_session(response)


@router.get("/users")
@needs(Right.ADMINISTER)
def get_users(services: ServicesDep, query: Annotated[Listing, Query()]) -> Users:
    with services.database.read() as conn:
        return Users(*accounts.list_users(conn, query.selection(services)))


@router.post("/users", status_code=201)
@needs(Right.ADMINISTER)
def post_user(services: ServicesDep, body: UserBody) -> User:
    user = User(body.username, body.role, body.may_submit, body.team)
    return accounts.add_user(services.database, user, body.password)


@router.patch("/users/{username}")
@needs(Right.ADMINISTER)
def patch_user(services: ServicesDep, username: str, body: UserPatch) -> User:
    return accounts.edit_user(services.database, username, body.model_dump(exclude_unset=True))


@router.delete("/users/{username}", status_code=204)
@needs(Right.ADMINISTER)
def delete_user(services: ServicesDep, username: str) -> None:
    with services.database.write() as conn:
        accounts.delete_user(conn, username)


@router.get("/tokens")
def get_tokens(services: ServicesDep, http: Request, query: Annotated[Listing, Query()]) -> Tokens:
    """The caller's own or, for an admin, everyone's."""
    with services.database.read() as conn:
        return Tokens(*accounts.list_tokens(conn, http.auth, query.selection(services)))


@router.post("/tokens", status_code=201)
@needs(Right.ADMINISTER)
def post_token(services: ServicesDep, body: TokenBody) -> NewToken:
    """For scripts. Only an admin may, or a stolen token could keep renewing itself."""
    with services.database.write() as conn:
        return accounts.issue_token(conn, body.username, body.name, body.expires_in)


@router.delete("/tokens/{id}", status_code=204)
@needs(Right.VIEW)
@checks_team
def revoke_token(services: ServicesDep, http: Request, id: Id) -> None:
    with services.database.write() as conn:
        accounts.revoke_token(conn, http.auth, id)


@router.get("/eventLogs", tags=["Event Log"])
@needs(Right.ADMINISTER)
def get_event_logs(services: ServicesDep, query: Annotated[EventListing, Query()]) -> EventLogs:
    tests = (
        Condition("at", "lt", query.before),
        Condition("at", "gt", query.after),
        Condition("event", "in", query.included_events),
    )
    selection = query.selection(services, *(test for test in tests if test.value))
    with services.database.read() as conn:
        return EventLogs(*audit.list_events(conn, selection, query.excluded_events))


@router.get("/eventLogs/{event_log_id}", tags=["Event Log"])
@needs(Right.ADMINISTER)
def get_event_log(services: ServicesDep, event_log_id: Id) -> EventLog:
    with services.database.read() as conn:
        return audit.show_event(conn, event_log_id)
