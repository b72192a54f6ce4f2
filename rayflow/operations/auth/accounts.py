"""Who may log in, and the tokens that show they did."""

import hashlib
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from pwdlib import PasswordHash

from rayflow.model.access import ADMIN, Action, NewToken, Right, Role, TokenInfo, User
from rayflow.model.api.selection import Condition, Selection
from rayflow.model.errors import ConflictError, InvalidError, TooManyError, UnauthorizedError
from rayflow.operations.auth import audit
from rayflow.operations.checks.text import check_name
from rayflow.operations.lookups import missing
from rayflow.operations.secrets.generated import read_or_generate
from rayflow.operations.teams import require_team
from rayflow.settings import ApiAuth, Settings
from rayflow.store import accounts, audit_log
from rayflow.store.db.database import Connection, Database
from rayflow.store.db.paging import Record

SHORTEST_PASSWORD = 8
# One address, or one user, may fail this many times more often than the two together.
WIDER_LIMIT = 10
LOGIN_FAILED = "login_failed"

_hasher = PasswordHash.recommended()


def ensure_admin(database: Database, settings: Settings) -> str:
    """Give the user admin the configured password, or else the one generated into the home, and return it."""
    password = settings.api.admin_password or read_or_generate(
        settings.admin_password_file, lambda: secrets.token_hex(12)
    )
    with database.read() as conn:
        stored = accounts.table.get(conn, ADMIN)
    if not (stored and _hasher.verify(password, stored.password_hash)):
        row = {"username": ADMIN, "password_hash": _hasher.hash(password), "role": Role.ADMIN, "may_submit": True}
        with database.write() as conn:
            accounts.table.put(conn, row)
            accounts.remove_tokens(conn, username=ADMIN)
    return password


def _as_user(row: Record) -> User:
    return User(row.username, row.role, row.may_submit, row.team)


def list_users(conn: Connection, selection: Selection) -> tuple[list[User], int]:
    rows, total = accounts.table.page(conn, selection)
    return list(map(_as_user, rows)), total


def add_user(database: Database, user: User, password: str) -> User:
    check_name("A user's name", user.username)
    row = vars(_checked(user)) | {"password_hash": _hash(password)}
    with database.write() as conn:
        require_team(conn, user.team)
        if user.username == ADMIN or not accounts.table.add(conn, row):
            raise ConflictError(f"The user {user.username!r} already exists")
    return user


def edit_user(database: Database, name: str, changes: Mapping[str, Any]) -> User:
    """Change a user. None leaves a field as it is, except that it unsets the team. A new password revokes tokens."""
    _refuse_admin(name)
    password, may_submit = changes.get("password"), changes.get("may_submit")
    password_hash = None if password is None else _hash(password)
    with database.write() as conn:
        stored = accounts.table.get(conn, name, lock=True) or missing("user", name)
        if password_hash and stored.identity:
            raise InvalidError(f"{name} signs in at the identity provider, and a password would let them past it")
        role = changes.get("role") or stored.role
        if may_submit is None:
            may_submit = stored.may_submit and role is not Role.VIEWER
        user = User(name, role, may_submit, changes.get("team", stored.team))
        require_team(conn, user.team)
        accounts.table.put(conn, vars(_checked(user)) | {"password_hash": password_hash or stored.password_hash})
        if password_hash:
            accounts.remove_tokens(conn, username=name)
    return user


def delete_user(conn: Connection, name: str) -> None:
    _refuse_admin(name)
    if not accounts.table.remove(conn, name):
        missing("user", name)


def log_in(database: Database, limits: ApiAuth, username: str, password: str, address: str | None) -> NewToken:
    """Check a password, within the limits on failed logins, and issue a token."""
    check_name("A user's name", username)
    with database.read() as conn:
        since = datetime.now(UTC) - timedelta(seconds=limits.login_window)
        failures = audit_log.actors_since(conn, LOGIN_FAILED, since, username, address)
        account = accounts.table.get(conn, username)
    # The narrow limit comes first, so that a stranger's guesses do not lock the user out.
    if max(failures.count((username, address)) * WIDER_LIMIT, len(failures)) >= limits.max_login_failures * WIDER_LIMIT:
        raise TooManyError(f"Too many failed logins. Try again in {limits.login_window:g} seconds.")
    # Either way it hashes once, so that the time taken does not tell which users exist.
    stored = account and account.password_hash
    is_right = _hasher.verify(password, stored) if stored else not _hasher.hash(password)
    with database.write() as conn:
        audit.record(conn, Action("login" if is_right else LOGIN_FAILED, username, address, {}))
        if is_right:
            return issue_token(conn, username, "login", limits.jwt_expiration_time)
    raise UnauthorizedError("Wrong user name or password")


def issue_token(conn: Connection, username: str, name: str, lifetime: float) -> NewToken:
    if accounts.table.get(conn, username) is None:
        missing("user", username)
    secret, now = f"rf_{secrets.token_urlsafe(32)}", datetime.now(UTC)
    dates = {"created_at": now, "expires_at": now + timedelta(seconds=lifetime)}
    row = accounts.add_token(conn, {"digest": _digest(secret), "username": username, "name": name, **dates})
    return NewToken(**row._asdict(), access_token=secret)


def user_of(database: Database, token: str) -> User | None:
    """Return the user of a token, or None unless it is genuine and has neither expired nor been revoked."""
    with database.read() as conn:
        row = accounts.holder_of(conn, _digest(token), datetime.now(UTC))
    return _as_user(row) if row else None


def log_out(conn: Connection, token: str) -> None:
    accounts.remove_tokens(conn, digest=_digest(token))


def list_tokens(conn: Connection, user: User, selection: Selection) -> tuple[list[TokenInfo], int]:
    """List the tokens in force that the user may manage."""
    own = (Condition(column, "is", value) for column, value in _manageable_by(user).items())
    rows, total = accounts.list_tokens(conn, selection.where(Condition("expires_at", "gt", datetime.now(UTC)), *own))
    return [TokenInfo(*row) for row in rows], total


def revoke_token(conn: Connection, user: User, token_id: int) -> None:
    if not accounts.remove_tokens(conn, id=token_id, **_manageable_by(user)):
        missing("token", token_id)


def _manageable_by(user: User) -> dict[str, str]:
    """The columns that a token must match. An admin manages everyone's tokens, and any other user their own."""
    return {} if user.has(Right.ADMINISTER) else {"username": user.username}


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def _hash(password: str) -> str:
    if len(password) < SHORTEST_PASSWORD:
        raise InvalidError(f"A password needs at least {SHORTEST_PASSWORD} characters")
    return _hasher.hash(password)


def _checked(user: User) -> User:
    if user.may_submit and user.role is Role.VIEWER:
        raise InvalidError("A viewer cannot have the right to submit code. Make the user an operator.")
    return user


def _refuse_admin(name: str) -> None:
    if name == ADMIN:
        raise InvalidError(f"The user {ADMIN} is built in. Its password is the setting [api] admin_password.")
