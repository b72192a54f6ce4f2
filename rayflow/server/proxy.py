"""Serving behind a reverse proxy, under the path of `[api] base_url`, whether or not the proxy strips that path."""

from contextvars import ContextVar
from urllib.parse import quote

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rayflow.model.errors import InvalidError

# How the server's own paths begin.
OWN_PATHS = (
    "/api/v2",
    "/approvals",
    "/assets",
    "/audit",
    "/auth/token",
    "/cluster",
    "/connections",
    "/dags",
    "/dialogs",
    "/execution",
    "/login",
    "/metrics",
    "/openapi.json",
    "/pools",
    "/static",
    "/variables",
)

_prefix: ContextVar[str] = ContextVar("prefix", default="")


def public_path(path: str) -> str:
    """Return the path at which a browser finds one of the server's own."""
    return _prefix.get() + path


class ProxyMiddleware:
    """Takes the prefix off a request that has it, so that all behind this sees only the server's own paths.

    It sets no `root_path`. The router would strip that once more, and so choose another route than was authenticated.
    """

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._prefix and _is_within(scope["path"], self._prefix):
            path = scope["path"].removeprefix(self._prefix) or "/"
            # Counted in segments, since a client may have escaped any letter of the prefix.
            raw_path = b"/" + b"/".join(scope["raw_path"].split(b"/")[self._prefix.count("/") + 1 :])
            scope = {**scope, "path": path, "raw_path": raw_path}

        async def send_for_proxy(message: Message) -> None:
            if message["type"] == "http.response.start" and "content-length" not in MutableHeaders(scope=message):
                # Nginx would hold back a stream's lines until it had a buffer full.
                MutableHeaders(scope=message)["x-accel-buffering"] = "no"
            await send(message)

        token = _prefix.set(self._prefix)
        try:
            await self._app(scope, receive, send_for_proxy)
        finally:
            _prefix.reset(token)


def check_prefix(prefix: str) -> None:
    """Refuse a prefix with which it cannot be told whether the proxy has stripped it."""
    for own in OWN_PATHS:
        if prefix and (_is_within(own, prefix) or _is_within(prefix, own)):
            raise InvalidError(
                f"The path of [api] base_url cannot be {prefix}, since Rayflow has a path {own} of its own. "
                "Choose another, such as /rayflow."
            )


def without_last_slash(scope: Scope) -> str | None:
    """Return where to redirect a path that ends in a slash, which no route but the root does."""
    path, query = scope["path"].rstrip("/"), scope["query_string"].decode("latin-1")
    if path == scope["path"] or not any(_is_within(path, own) for own in OWN_PATHS):
        return None
    return public_path(quote(path)) + (f"?{query}" if query else "")


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")
