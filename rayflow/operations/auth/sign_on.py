"""The accounts of people who sign in at an identity provider, and the logins that they confirm for a command line."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from rayflow.model.access import ADMIN, Action, NewToken, User
from rayflow.model.errors import ForbiddenError
from rayflow.model.login_codes import code_for
from rayflow.operations.auth import audit
from rayflow.operations.auth.accounts import issue_token
from rayflow.operations.auth.claims import Claims, user_from
from rayflow.operations.teams import require_team
from rayflow.settings import Oidc, Settings
from rayflow.store import accounts, teams
from rayflow.store.db.database import Connection, Database

# The command that waits for it asks every second or two.
CONFIRMED_FOR = timedelta(minutes=1)


def log_in(database: Database, settings: Settings, claims: Claims, address: str | None, code: str | None) -> NewToken:
    """Bring an account in line with verified claims, and issue a token. `code` confirms a command's login too."""
    # Only this pair is the person's for good. A name can be changed, or given to someone else.
    identity = f"{claims['iss']} {claims['sub']}"
    try:
        with database.write() as conn:
            user = _save_account(conn, settings.oidc, identity, claims)
            details = {"identity": identity, "role": user.role, "may_submit": user.may_submit, "team": user.team}
            audit.record(conn, Action("login", user.username, address, details | {"for_command": bool(code)}))
            if code:
                now = datetime.now(UTC)
                accounts.confirm_code(conn, code, user.username, now, now + CONFIRMED_FOR)
            return issue_token(conn, user.username, "login", settings.api_auth.jwt_expiration_time)
    except ForbiddenError as refusal:
        with database.write() as conn:
            if known := accounts.with_identity(conn, identity):
                accounts.remove_tokens(conn, username=known.username)
            owner = known.username if known else identity
            audit.record(conn, Action("login_refused", owner, address, {"reason": str(refusal)}))
        raise


def collect_token(database: Database, settings: Settings, secret: str) -> NewToken | None:
    """Give a command its token, once, if someone has confirmed the code that its secret makes."""
    code, now = code_for(secret), datetime.now(UTC)
    # Anyone may ask, so only a code that has been confirmed leads to a write.
    with database.read() as conn:
        if not accounts.is_confirmed(conn, code, now):
            return None
    with database.write() as conn:
        username = accounts.take_code(conn, code)
        return issue_token(conn, username, "rayflow login", settings.api_auth.jwt_expiration_time) if username else None


def _save_account(conn: Connection, rules: Oidc, identity: str, claims: Claims) -> User:
    user = user_from(rules, claims, [team.name for team in teams.all_teams(conn)])
    require_team(conn, user.team)
    if user.username.casefold() != ADMIN:
        accounts.table.add(conn, vars(user) | {"identity": identity, "password_hash": ""})
    if (known := accounts.with_identity(conn, identity)) is None:
        raise ForbiddenError(
            f"The name {user.username!r} is that of another account. An admin can delete that one, "
            "or choose another [oidc] username_claim."
        )
    user = replace(user, username=known.username, team=user.team if rules.sets_teams else known.team)
    accounts.table.put(conn, known._asdict() | vars(user))
    return user
