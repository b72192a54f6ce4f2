"""The pages that ask for a password or a command line's code, and the way to an identity provider and back."""

import re

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from rayflow.model.errors import RayflowError
from rayflow.model.login_codes import checked_code
from rayflow.server.app import status_of
from rayflow.server.auth import sign_on_flow
from rayflow.server.auth.paths import CALLBACK, COMMAND_PAGE, LOGIN_PAGE, SIGN_ON
from rayflow.server.auth.sessions import begin_session, require_own_origin
from rayflow.server.auth.sign_on_flow import Trip
from rayflow.server.inputs import Body
from rayflow.server.proxy import public_path
from rayflow.server.services import Services, ServicesDep
from rayflow.server.ui import links
from rayflow.server.ui.rendering import fragment

router = APIRouter()

# Browsers take two slashes, or a backslash, for the start of another host. A longer one would not fit a cookie.
OWN_PAGE = re.compile(r"/(?!/)[!-\[\]-~]{0,2000}")


class CommandCode(Body):
    code: str


@router.get(LOGIN_PAGE)
def login_page(services: ServicesDep, http: Request, next: str | None = None) -> Response:
    return _login_form(services, http, next)


@router.get(SIGN_ON)
def begin_sign_on(services: ServicesDep, http: Request, next: str = "") -> Response:
    home, response = public_path("/"), Response(status_code=303, headers={"Cache-Control": "no-store"})
    trip = Trip(next if OWN_PAGE.fullmatch(next) and next.startswith(home) else home)
    try:
        response.headers["Location"] = sign_on_flow.begin(services, http, response, trip)
    except RayflowError as error:
        return _login_form(services, http, trip.page, error)
    return response


@router.get(CALLBACK)
def finish_sign_on(services: ServicesDep, http: Request) -> Response:
    try:
        trip, token = sign_on_flow.finish(services, http)
    except RayflowError as error:
        return _login_form(services, http, None, error)
    if trip.code:
        response: Response = fragment(http, "login-command.html", confirmed=token.username)
    else:
        response = RedirectResponse(trip.page, 303)
    sign_on_flow.forget(response)
    begin_session(http, response, token.access_token, int(services.settings.api_auth.jwt_expiration_time))
    return response


@router.get(COMMAND_PAGE)
def command_page(http: Request) -> Response:
    return fragment(http, "login-command.html", confirmed=None)


@router.post(COMMAND_PAGE)
def confirm_command(services: ServicesDep, http: Request, response: Response, body: CommandCode) -> dict[str, str]:
    """The code has to be typed, or one click on a stranger's link would log that stranger in.

    The user signs in again even with a session, so that the claims are fresh and a stolen token cannot renew itself.
    """
    require_own_origin(http)
    return {"url": sign_on_flow.begin(services, http, response, Trip("", checked_code(body.code)))}


def _login_form(services: Services, http: Request, wanted: str | None, error: RayflowError | None = None) -> Response:
    settings = services.settings
    # At the address that the provider sends the browser back to, or its cookie would not come along.
    sign_on = settings.oidc.issuer and f"{settings.public_url}{SIGN_ON}{links.query(next=wanted)}"
    return fragment(http, "login.html", status_of(error) if error else 200, sign_on=sign_on, problem=error)
