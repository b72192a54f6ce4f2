"""Exchanging a password for a token."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fastapi import APIRouter, Request, Response

from rayflow.model.access import NewToken
from rayflow.operations.auth import accounts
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
