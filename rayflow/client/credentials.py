"""Logging in with what the environment, `rayflow login` and the settings give."""

import os
from datetime import UTC, datetime
from typing import TypedDict

from rayflow.client import saved_logins
from rayflow.client.saved_logins import plain_url
from rayflow.model.access import ADMIN
from rayflow.model.errors import InvalidError, UnauthorizedError
from rayflow.settings import settings


class Credentials(TypedDict):
    username: str
    password: str | None
    token: str | None


def log_in_to(url: str, username: str | None = None) -> Credentials:
    token, password = os.environ.get("RAYFLOW_TOKEN") or None, os.environ.get("RAYFLOW_PASSWORD") or None
    username = username or os.environ.get("RAYFLOW_USERNAME")
    if not (token or password) and (saved := saved_logins.find(url)) and username in (None, "", saved.username):
        if saved.expires_at <= datetime.now(UTC):
            raise UnauthorizedError(f"The login of {saved.username} has expired. Log in again: rayflow login {url}")
        token = saved.access_token
    own = settings()
    # The admin's password goes only to the server that it belongs to.
    is_own_server = plain_url(url) in map(plain_url, (own.api_url, own.api_url + own.api.prefix, own.public_url))
    password = password or (own.api.admin_password if is_own_server else None)
    if not password and is_own_server and own.admin_password_file.exists():
        password = own.admin_password_file.read_text().strip()
    if not (token or password):
        raise InvalidError(
            f"To use {url}, set RAYFLOW_PASSWORD (and RAYFLOW_USERNAME) or RAYFLOW_TOKEN, or run: rayflow login {url}"
        )
    return {"username": username or ADMIN, "password": password, "token": token}
