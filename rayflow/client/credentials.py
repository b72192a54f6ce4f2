"""Logging in with what the environment and the settings give."""

import os
from typing import TypedDict

from rayflow.model.access import ADMIN
from rayflow.model.errors import InvalidError
from rayflow.settings import settings


class Credentials(TypedDict):
    username: str
    password: str | None
    token: str | None


def log_in_to(url: str, username: str | None = None) -> Credentials:
    token, password = os.environ.get("RAYFLOW_TOKEN") or None, os.environ.get("RAYFLOW_PASSWORD") or None
    own = settings()
    # The admin's password goes only to the server that it belongs to.
    is_own_server = _plain(url) in map(_plain, (own.api_url, own.api_url + own.api.prefix, own.public_url))
    password = password or (own.api.admin_password if is_own_server else None)
    if not password and is_own_server and own.admin_password_file.exists():
        password = own.admin_password_file.read_text().strip()
    if not (token or password):
        raise InvalidError(f"To use {url}, set RAYFLOW_PASSWORD (and RAYFLOW_USERNAME) or RAYFLOW_TOKEN")
    return {"username": username or os.environ.get("RAYFLOW_USERNAME") or ADMIN, "password": password, "token": token}


def _plain(url: str) -> str:
    return url.rstrip("/").replace("//localhost:", "//127.0.0.1:")
