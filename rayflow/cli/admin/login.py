"""`rayflow login` and `rayflow logout`."""

import os
import secrets
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo, prompt

from rayflow.cli.output import plain
from rayflow.model.access import LoginMethods, NewToken
from rayflow.model.errors import RayflowError, UnauthorizedError
from rayflow.model.login_codes import code_for
from rayflow.settings import settings

if TYPE_CHECKING:
    from rayflow.client.rest import Client

POLL_SECONDS = 1
PATIENCE_SECONDS = 600

Server = Annotated[str | None, Argument(metavar="[URL]", help="By default RAYFLOW_URL, or this home's own server.")]
ServerOption = Annotated[str | None, Option("--url", envvar="RAYFLOW_URL", help="The same as URL.")]


def login(
    server: Server = None,
    username: Annotated[str | None, Option("--username", "-u", help="Use this account's password.")] = None,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the address to open.")] = False,
    url: ServerOption = None,
) -> None:
    """Log in to a server, by single sign-on or a password, and keep the token for commands and the Python client."""
    from rayflow.client import saved_logins
    from rayflow.client.rest import Client

    address = server or url or settings().api_url
    with Client(address) as api:
        page = None if username else api.request(LoginMethods, "GET", "/auth/token/methods").command_page
        token = _by_sign_on(api, page, may_open=not no_browser) if page else _by_password(api, username)
    saved_logins.save(address, token)
    print(f"Logged in to {address} as {plain(token.username)}, until {plain(token.expires_at.astimezone())}.")
    if address != os.environ.get("RAYFLOW_URL"):
        print(f"Commands and Client() go there with: export RAYFLOW_URL={address}")
    for name in filter(os.environ.get, ("RAYFLOW_TOKEN", "RAYFLOW_PASSWORD")):
        echo(f"Warning: for as long as {name} is set, it is used in place of this login.", err=True)


def logout(server: Server = None, url: ServerOption = None) -> None:
    """Revoke and forget the token that `rayflow login` has kept for a server."""
    from rayflow.client import saved_logins
    from rayflow.client.rest import Client

    address = server or url or settings().api_url
    if (token := saved_logins.find(address)) is None:
        print(f"There is no login to {address}.")
        return
    saved_logins.forget(address)
    try:
        with suppress(UnauthorizedError), Client(address, token=token.access_token) as api:
            api.request(object, "POST", "/api/v2/auth/logout")
    except RayflowError as error:
        raise RayflowError(f"The token is forgotten here, but was not revoked. Its id is {token.id}. {error}") from None
    print(f"Logged out of {address}.")


def _by_password(api: "Client", username: str | None) -> NewToken:
    username = username or os.environ.get("RAYFLOW_USERNAME") or prompt("User name", err=True)
    password = os.environ.get("RAYFLOW_PASSWORD") or prompt("Password", hide_input=True, err=True)
    return api.request(NewToken, "POST", "/auth/token", {"username": username, "password": password})


def _by_sign_on(api: "Client", page: str, *, may_open: bool) -> NewToken:
    import webbrowser

    from rayflow.client.failures import UnreachableError

    secret, deadline = secrets.token_urlsafe(32), time.monotonic() + PATIENCE_SECONDS
    echo(f"In a browser on any machine, open {plain(page)}\nand type the code {code_for(secret)}", err=True)
    if may_open and _has_screen() and page.startswith(("http://", "https://")):
        webbrowser.open(page)
    while time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        with suppress(UnreachableError):
            if reply := api.request(dict[str, NewToken], "POST", "/auth/token/command", {"secret": secret}):
                return reply["token"]
    raise RayflowError(f"Nobody has confirmed the code in {PATIENCE_SECONDS // 60} minutes")


def _has_screen() -> bool:
    """Without one, Python would start a text browser in this terminal."""
    has_display = sys.platform == "darwin" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
    return has_display and "SSH_CONNECTION" not in os.environ
