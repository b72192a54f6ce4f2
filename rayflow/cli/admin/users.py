"""`rayflow users`, `rayflow tokens` and `rayflow audit`."""

import secrets
from itertools import islice
from typing import Annotated

from typer import Argument, BadParameter, Option, Typer, prompt

from rayflow.cli.options import Format, NoTeam, Output, Team, Url, client, read_team
from rayflow.cli.output import say, show
from rayflow.model.access import EventLog, NewToken, Role, TokenInfo
from rayflow.model.errors import InvalidError

app = Typer(help="Keep users.", no_args_is_help=True)
tokens = Typer(help="Make and revoke tokens.", no_args_is_help=True)

COLUMNS = ("username", "role", "may_submit", "team")
# What Airflow calls them.
ROLES = {"op": Role.OPERATOR, "user": Role.OPERATOR} | {role.value: role for role in Role}

Name = Annotated[str | None, Argument(metavar="[NAME]", show_default=False)]
Username = Annotated[str | None, Option("--username", "-u", help="The same as NAME.")]
RoleName = Annotated[str | None, Option("--role", "-r", help="viewer, operator or admin.")]
Password = Annotated[str | None, Option("--password", "-p", help="Asked for if left out.")]
Random = Annotated[bool, Option("--use-random-password", help="Make a password, and print it.")]
MaySubmit = Annotated[bool | None, Option("--submit/--no-submit", help="The right to submit code.")]
Unused = Annotated[str | None, Option("--firstname", "-f", "--lastname", "-l", "--email", "-e", hidden=True)]


@app.command("list")
def list_users(output: Output = Format.TABLE, url: Url = None) -> None:
    """List the users."""
    show(client(url).users(), output, COLUMNS, if_empty="No users yet. The API server creates admin when it starts.")


@app.command()
def create(
    name: Name = None,
    username: Username = None,
    role: RoleName = "viewer",
    password: Password = None,
    is_random: Random = False,
    may_submit: MaySubmit = None,
    team: Team = None,
    as_in_airflow: Unused = None,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Create a user."""
    username = _one_name(name, username)
    chosen, password = _role(role) or Role.VIEWER, _password(password, is_random, output)
    show([client(url).add_user(username, password, chosen, may_submit=bool(may_submit), team=team)], output, COLUMNS)


@app.command()
def edit(
    name: Name = None,
    username: Username = None,
    role: RoleName = None,
    may_submit: MaySubmit = None,
    team: Team = None,
    no_team: NoTeam = False,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Change a user's role, team, or right to submit code."""
    username, moved = _one_name(name, username), read_team("team", team, no_team)
    show([client(url).edit_user(username, role=_role(role), may_submit=may_submit, **moved)], output, COLUMNS)


@app.command()
def reset_password(
    name: Name = None, username: Username = None, password: Password = None, is_random: Random = False, url: Url = None
) -> None:
    """Set a user's password, which revokes the user's tokens."""
    client(url).edit_user(_one_name(name, username), password=_password(password, is_random, Format.TABLE))


@app.command()
def delete(name: Name = None, username: Username = None, url: Url = None) -> None:
    """Delete a user."""
    client(url).delete("users", _one_name(name, username))


@tokens.command("create")
def create_token(
    username: Annotated[str, Option("--username", "-u")],
    name: Annotated[str, Option(help="What it is for.")] = "",
    days: Annotated[float, Option(help="How long it lasts.")] = 90,
    url: Url = None,
) -> None:
    """Print a new token. It cannot be shown again."""
    body = {"username": username, "name": name, "expires_in": days * 86400}
    print(client(url).request(NewToken, "POST", "/api/v2/tokens", body).access_token)


@tokens.command("list")
def list_tokens(output: Output = Format.TABLE, url: Url = None) -> None:
    """List the tokens that are in force."""
    found = list(client(url).all_of(TokenInfo, "/api/v2/tokens", "tokens"))
    show(found, output, ("id", "username", "name", "created_at", "expires_at"), if_empty="No tokens.")


@tokens.command()
def revoke(token_id: Annotated[int, Argument(metavar="ID")], url: Url = None) -> None:
    """Revoke a token."""
    client(url).delete("tokens", str(token_id))


def audit(
    dag_id: Annotated[str | None, Option("--dag-id", "-d")] = None,
    owner: Annotated[str | None, Option("--username", "-u")] = None,
    limit: Annotated[int, Option(min=1)] = 50,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Show who changed what, newest first."""
    query = {name: value for name, value in (("dag_id", dag_id), ("owner", owner), ("order_by", "-id")) if value}
    events = list(islice(client(url).all_of(EventLog, "/api/v2/eventLogs", "event_logs", query), limit))
    show(events, output, ("when", "owner", "event", "dag_id", "run_id", "task_id"), if_empty="No events.")


def _one_name(name: str | None, username: str | None) -> str:
    if (chosen := name or username) and not (name and username):
        return chosen
    raise BadParameter("Give the user's name once, as NAME or with --username")


def _role(name: str | None) -> Role | None:
    if name is not None and name.lower() not in ROLES:
        raise InvalidError(f"There is no role {name!r}. Choose from {', '.join(Role)}.")
    return ROLES[name.lower()] if name else None


def _password(given: str | None, is_random: bool, output: Format) -> str:
    if is_random:
        say(f"Password: {(given := secrets.token_urlsafe(16))}", output)
    return str(prompt("Password", hide_input=True, confirmation_prompt=True, err=True)) if given is None else given
