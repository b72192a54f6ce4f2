"""What every request passes before a route sees it: authentication, flow control, and checks of its body."""

import logging
import re
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar
from urllib.parse import urlencode

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rayflow.operations.auth import audit
from rayflow.operations.auth.accounts import user_of
from rayflow.operations.transactions import LOCK_SECONDS, OUTAGES, LockedError, is_timeout
from rayflow.server.auth.paths import LOGIN_PAGE, LOGIN_PATHS
from rayflow.server.auth.permissions import SAFE_METHODS, address_of
from rayflow.server.auth.sessions import token_of, unauthorized
from rayflow.server.proxy import public_path
from rayflow.server.services import Services
from rayflow.server.shared_lookups import SharedLookups
from rayflow.server.transport.bodies import check_json
from rayflow.server.transport.exchange import SMALL_BYTES, Capacity, Exchange, ReplyAbortedError, current
from rayflow.server.transport.flow_control import FlowKey, busy

log = logging.getLogger(__name__)

T = TypeVar("T")

STATIC, EXECUTION, HEALTH = "/static/", "/execution/", "/api/v2/monitor/health"
# Airflow's client sends no token for the health and the version.
OPEN_PATHS = (*LOGIN_PATHS, HEALTH, "/api/v2/version")
OPEN_BODY_BYTES = 16 << 10
LONGEST_FLOW = 1000
LONG_ROW_BYTES = 6 << 20
# For each statement that only reads.
READ_SECONDS = 30
# These read a zip themselves, once the sender is known to have the right.
_UPLOAD = re.compile(r"PUT /api/v2/bundles/[^/]+|POST /api/v2/snapshots")


class RequestMiddleware:
    """Authenticates each request, gets it a slot, and turns outages into replies.

    Every path needs a token unless it is listed as open, so a new route cannot forget to ask for one.
    """

    def __init__(self, app: ASGIApp, services: Services) -> None:
        self._app = app
        self._services = services
        self._capacity = Capacity()
        self._lookups = SharedLookups(threads=2)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = None
        try:
            client = await self._handling_outages(partial(self._identify, Request(scope)))
            if "\0" in scope["path"] or b"%00" in scope["query_string"]:
                raise HTTPException(422, "A URL cannot contain a NUL character")
            if (scope["method"], scope["path"]) == ("GET", HEALTH):
                await self._app(scope, receive, send)
                return
            is_read, flow = scope["method"] in SAFE_METHODS, _flow_of(client, scope)
            is_repeatable = is_read or scope["path"].startswith(EXECUTION)
            exchange = Exchange(self._capacity, flow, send, is_read=is_read, is_repeatable=is_repeatable)
            current.set(exchange)
            await self._read_and_serve(exchange, Request(scope, receive))
            if exchange.longest_text > LONG_ROW_BYTES:
                await run_in_threadpool(self._services.database.close_idle_connections)
            await exchange.finish()
        except* (HTTPException, ReplyAbortedError) as errors:
            # A reply that has begun can only break off.
            if not (exchange and exchange.has_replied):
                error = errors.exceptions[0]
                refusal = error if isinstance(error, HTTPException) else busy("Too many large replies are unread")
                await _reply_to(Request(scope), refusal)(scope, receive, send)
        except* ClientDisconnect:
            pass
        finally:
            if exchange:
                exchange.close()

    async def _identify(self, http: Request) -> str:
        """Put the user in the scope, and return the client whose share of the server the request counts against."""
        scope, database = http.scope, self._services.database
        # Only the program that the application is mounted in can have named the user already.
        if scope.setdefault("auth", None) is not None or _is_open(scope):
            return f"address {address_of(http)}"
        token = token_of(http)
        if scope["path"].startswith(EXECUTION):
            scope["user"] = self._services.task_tokens.holder(token)
            if scope["user"] is not None:
                # However many attempts a DAG has, they are one client.
                return f"DAG {await self._lookups.call(self._services.task_tokens.dag_of, scope['user'].id)}"
        elif user := await self._lookups.call(user_of, database, token):
            scope["auth"], scope["user"] = user, user.username
            return f"user {user.username}"
        raise unauthorized("The token is not valid here, has expired or was revoked")

    async def _read_and_serve(self, exchange: Exchange, http: Request) -> None:
        serve = partial(self._serve, exchange, http)
        if _UPLOAD.fullmatch(f"{http.method} {http.scope['path']}"):
            await exchange.wait_for_slot()
            await self._handling_outages(partial(serve, None), may_repeat=False)
            return
        if _is_open(http.scope):
            limit, set_by = OPEN_BODY_BYTES, "this route"
        else:
            limit, set_by = self._services.settings.api.max_body_mib << 20, "[api] max_body_mib"
        async with exchange.body(http, limit, set_by) as file:
            body = file.read().removeprefix(BOM_UTF8)
        if body:
            if len(body) > SMALL_BYTES:
                await run_in_threadpool(check_json, body)
            else:
                check_json(body)
            # `curl -d` labels its body as a form.
            MutableHeaders(scope=http.scope)["content-type"] = "application/json"
        await self._handling_outages(partial(serve, body))

    async def _serve(self, exchange: Exchange, http: Request, body: bytes | None) -> None:
        """Run the route and audit it. If `body` is None, the route reads the body itself."""
        if exchange.has_replied:  # A stream has lost the database, and cannot begin again.
            raise ReplyAbortedError
        unread: list[Message] = [] if body is None else [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await http.receive()

        async def audit_and_send(message: Message) -> None:
            if entry.is_due and message["type"] == "http.response.start" and message["status"] < 400:
                await run_in_threadpool(self._record_alone)
            await exchange.send(message)

        with audit.auditing() as entry:
            await self._app({**http.scope, "body": body or b""}, replay, audit_and_send)

    def _record_alone(self) -> None:
        """Commit the audit entry of a request that succeeded and found nothing to write, in an empty transaction."""
        with self._services.database.write():
            pass

    async def _handling_outages(self, step: Callable[[], Awaitable[T]], *, may_repeat: bool = True) -> T:
        try:
            return await step()
        except LockedError:
            detail = f"Someone else has had a lock on it for {LOCK_SECONDS} s, so nothing was changed. Try again."
            raise HTTPException(503, detail, {"Retry-After": "1"}) from None
        except OUTAGES as error:
            if is_timeout(error):
                raise HTTPException(400, f"A query took more than {READ_SECONDS} s. Narrow it with filters.") from None
            # After a restart of the database, the first statement on a pooled connection finds it dead.
            if may_repeat and error.connection_invalidated and error.statement:
                return await self._handling_outages(step, may_repeat=False)
            log.warning("The database is unavailable: %s", str(error.orig).strip().partition("\n")[0])
            raise HTTPException(503, "The database is unavailable. Try again shortly.", {"Retry-After": "1"}) from None


def _is_open(scope: Scope) -> bool:
    return scope["path"] in OPEN_PATHS or bool(scope["path"].startswith(STATIC))


def _flow_of(client: str, scope: Scope) -> FlowKey:
    """Work out a request's flow. A path alternates between a kind of thing and a name, and the first name is the
    subject.
    """
    parts = scope["path"][:LONGEST_FLOW].removeprefix("/api/v2").removeprefix("/execution").split("/")[1:]
    return FlowKey(client, " ".join([scope["method"], *parts[::2]]), "".join(parts[1:2]))


def wants_page(http: Request) -> bool:
    is_for_programs = http.scope["path"].startswith(("/api/", EXECUTION))
    return http.method == "GET" and not is_for_programs and "text/html" in http.headers.get("accept", "")


def _reply_to(http: Request, refusal: HTTPException) -> Response:
    if refusal.status_code == 401 and wants_page(http):
        wanted = public_path("").encode() + http.scope["raw_path"]
        if query := http.scope["query_string"]:
            wanted += b"?" + query
        return RedirectResponse(f"{public_path(LOGIN_PAGE)}?{urlencode({'next': wanted})}", 303)
    return JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
