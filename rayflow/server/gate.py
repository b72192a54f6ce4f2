"""What every request passes before a route sees it: who sent it, then whether its body is sane."""

import logging
import re
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import urlencode

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rayflow.model.tokens import attempt_of
from rayflow.operations import audit
from rayflow.operations.accounts import user_of
from rayflow.server.rights import SAFE_METHODS
from rayflow.server.services import Services
from rayflow.store.database import OUTAGES

log = logging.getLogger(__name__)

LOGIN_PAGE, STATIC = "/login", "/static/"
# Airflow's client sends no token for the health and the version.
OPEN_PATHS = ("/auth/token", "/api/v2/monitor/health", "/api/v2/version", LOGIN_PAGE)
OPEN_BODY_BYTES = 16 << 10
DEEPEST_JSON = 64
SESSION_COOKIE = "rayflow_session"
# These read a zip themselves, once the sender is known to have the right.
_UPLOAD = re.compile(r"PUT /api/v2/bundles/[^/]+|POST /api/v2/snapshots")


def unauthorized(detail: str) -> HTTPException:
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


class Gate:
    """It is closed by default, so a new route cannot forget to ask for a token."""

    def __init__(self, app: ASGIApp, services: Services) -> None:
        self._app = app
        self._services = services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            is_open = scope["path"] in OPEN_PATHS or scope["path"].startswith(STATIC)
            # Only the program that the application is mounted in can have named the user already.
            if scope.setdefault("auth", None) is None and not is_open:
                await self._through_outage(partial(self._identify, Request(scope)))
            if "\0" in scope["path"] or b"%00" in scope["query_string"]:
                raise HTTPException(422, "A URL cannot contain a NUL character")
            if _UPLOAD.fullmatch(f"{scope['method']} {scope['path']}"):
                await self._through_outage(partial(self._serve, scope, None, receive, send), may_repeat=False)
                return
            usual = self._services.settings.api.max_body_mib << 20, "[api] max_body_mib"
            limit = (OPEN_BODY_BYTES, "this route") if is_open else usual
            body = (await read_body(Request(scope, receive), *limit)).removeprefix(BOM_UTF8)
            if body:
                check_json(body)
                # `curl -d` labels its body as a form.
                MutableHeaders(scope=scope)["content-type"] = "application/json"
            await self._through_outage(partial(self._serve, scope, body, receive, send))
        except HTTPException as refusal:
            await _reply_to(Request(scope), refusal)(scope, receive, send)
        except ClientDisconnect:
            return

    async def _identify(self, http: Request) -> None:
        scope, token = http.scope, token_of(http)
        if scope["path"].startswith("/execution/"):
            scope["user"] = attempt_of(self._services.signing_key, token)
        else:
            scope["auth"] = user = await run_in_threadpool(user_of, self._services.database, token)
            scope["user"] = user and user.username
        if scope["user"] is None:
            raise unauthorized("The token is not valid here, has expired or was revoked")

    async def _serve(self, scope: Scope, body: bytes | None, receive: Receive, send: Send) -> None:
        """With no body, the route reads it."""
        unread: list[Message] = [] if body is None else [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def audit_and_send(message: Message) -> None:
            if entry.is_due and message["type"] == "http.response.start" and message["status"] < 400:
                await run_in_threadpool(self._record_alone)
            await send(message)

        with audit.auditing() as entry:
            await self._app({**scope, "body": body or b""}, replay, audit_and_send)

    def _record_alone(self) -> None:
        """For a request that succeeded and found nothing to write. The empty transaction carries its entry."""
        with self._services.database.write():
            pass

    async def _through_outage(self, step: Callable[[], Awaitable[None]], *, may_repeat: bool = True) -> None:
        try:
            await step()
        except OUTAGES as error:
            # After a restart of the database, the first statement on a pooled connection finds it dead.
            if may_repeat and error.connection_invalidated and error.statement:
                await self._through_outage(step, may_repeat=False)
                return
            log.warning("The database is unavailable: %s", str(error.orig).strip().partition("\n")[0])
            raise HTTPException(503, "The database is unavailable. Try again shortly.", {"Retry-After": "1"}) from None


def wants_page(http: Request) -> bool:
    is_for_programs = http.scope["path"].startswith(("/api/", "/execution/"))
    return http.method == "GET" and not is_for_programs and "text/html" in http.headers.get("accept", "")


def _reply_to(http: Request, refusal: HTTPException) -> Response:
    if refusal.status_code == 401 and wants_page(http):
        wanted = http.scope["raw_path"] + b"?" * bool(query := http.scope["query_string"]) + query
        return RedirectResponse(f"{LOGIN_PAGE}?{urlencode({'next': wanted})}", 303)
    return JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)


def token_of(http: Request) -> str:
    scheme, _, token = http.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token
    if SESSION_COOKIE not in http.cookies:
        raise unauthorized("Send the header 'Authorization: Bearer TOKEN', with a token from POST /auth/token")
    if http.method not in SAFE_METHODS:
        require_own_origin(http)
    return http.cookies[SESSION_COOKIE]


def require_own_origin(http: Request) -> None:
    """A browser adds its cookies to what any page asks for, even one on another port of this host."""
    if "sec-fetch-site" in http.headers:
        is_own = http.headers["sec-fetch-site"] == "same-origin"
    else:  # Behind a proxy that ends TLS, the scheme that the browser used is unknown.
        is_own = http.headers.get("origin", "").partition("://")[2] == http.headers.get("host")
    if not is_own:
        raise HTTPException(403, "A browser's session can change things only from Rayflow's own pages")


async def read_body(request: Request, limit: int, setting: str) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise HTTPException(413, f"The request's body is larger than the {limit:,} bytes that {setting} allows")
    return bytes(body)


def check_json(body: bytes) -> None:
    """Stricter than the parser behind it, which lets NaN, infinities and lone surrogates through."""
    too_deep = HTTPException(422, f"The body is nested more than {DEEPEST_JSON} levels deep")
    try:
        level: list[Any] = [msgspec.json.decode(body)]
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise HTTPException(422, f"The body is not valid JSON: {error}") from None
    for _ in range(DEEPEST_JSON + 1):
        containers = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        if not (level := [child for children in containers for child in children]):
            return
    raise too_deep
