"""Exchanging a password, or the secret of a login that someone has confirmed, for a token."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fastapi import APIRouter, Request, Response

from rayflow.model.access import LoginMethods, NewToken
from rayflow.operations.auth import accounts, sign_on
from rayflow.server.auth.paths import COMMAND_PAGE
from rayflow.server.auth.permissions import address_of
from rayflow.server.auth.sessions import begin_session, require_own_origin
from rayflow.server.inputs import Body, Text
from rayflow.server.services import ServicesDep

router = APIRouter(tags=["Login"])
# Hashing takes much memory and time on purpose, so a flood of logins gets one thread and no more.
_hashing = ThreadPoolExecutor(1, "login")


class Credentials(Body):
    username: Text
    password: str


class CommandSecret(Body):
    secret: str


@router.post("/auth/token", status_code=201)
async def create_token(
    services: ServicesDep, http: Request, response: Response, body: Credentials, session: bool = False
) -> NewToken:
    """With `session`, a browser also gets the token as a cookie that scripts cannot read."""
    if session:
        require_own_origin(http)
    limits = services.settings.api_auth
    log_in = partial(accounts.log_in, services.database, limits, body.username, body.password, address_of(http))
    token = await asyncio.get_running_loop().run_in_executor(_hashing, log_in)
    if session:
        begin_session(http, response, token.access_token, int(limits.jwt_expiration_time))
    return token


@router.get("/auth/token/methods", include_in_schema=False)
async def get_login_methods(services: ServicesDep) -> LoginMethods:
    settings = services.settings
    return LoginMethods(settings.public_url + COMMAND_PAGE if settings.oidc.issuer else None)


@router.post("/auth/token/command", include_in_schema=False)
def collect_token(services: ServicesDep, body: CommandSecret) -> dict[str, NewToken]:
    """For `rayflow login`, which asks until the reply has a `token`."""
    token = sign_on.collect_token(services.database, services.settings, body.secret)
    return {"token": token} if token else {}
