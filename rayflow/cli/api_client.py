"""A client for a command: of a running server, or of the same application mounted in this process."""

import asyncio
import atexit
import gc
from functools import cache, partial
from typing import Any

import httpx

from rayflow.client.credentials import log_in_to
from rayflow.client.rest import Client
from rayflow.model.access import ADMIN, Role, User
from rayflow.settings import settings


class MountedApp(httpx.BaseTransport):
    """A transport that calls an application in this process, which httpx can do only for asynchronous clients."""

    def __init__(self, transport: httpx.ASGITransport) -> None:
        self._transport = transport

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        async def exchange() -> httpx.Response:
            response = await self._transport.handle_async_request(request)
            return httpx.Response(response.status_code, headers=response.headers, content=await response.aread())

        return asyncio.run(exchange())


def connect(url: str | None) -> Client:
    return Client(url, **log_in_to(url)) if url else _to_database()


def _to_database() -> Client:
    # Nearly all that a command allocates is modules, which last until it exits, so looking for garbage is wasted.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    from rayflow.operations.transactions import open_database
    from rayflow.server.api import route_modules_for
    from rayflow.server.app import create_app
    from rayflow.server.services import Services

    app_with = cache(partial(create_app, Services(settings(), open_database(settings()))))

    # Whoever can open the database can do anything already, so there is no login.
    async def as_admin(scope: Any, receive: Any, send: Any) -> None:
        app = app_with(route_modules_for(scope["method"], scope["path"]))
        await app(scope | {"user": ADMIN, "auth": User(ADMIN, Role.ADMIN, may_submit=True)}, receive, send)

    return Client("http://rayflow", transport=MountedApp(httpx.ASGITransport(as_admin, client=("cli", 0))))
