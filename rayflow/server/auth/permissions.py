"""The right that each route needs, and what the audit log hears of it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from fastapi import Request

from rayflow.model.access import Action, Right
from rayflow.operations.auth import audit
from rayflow.server.auth.team_guard import Endpoint, guard

SAFE_METHODS = ("GET", "HEAD")
_rights: dict[object, Right] = {}
_queries: set[object] = set()
_previews: set[object] = set()


def needs(right: Right) -> Callable[[Endpoint], Endpoint]:
    """Declare the right that a route needs. Without this, a GET is for any user and all else for operators."""

    def mark(endpoint: Endpoint) -> Endpoint:
        _rights[endpoint] = right
        return endpoint

    return mark


def only_reads(endpoint: Endpoint) -> Endpoint:
    """Declare that a POST is a query, which any user may send and which is not audited."""
    _queries.add(endpoint)
    return endpoint


def previews_by_default(endpoint: Endpoint) -> Endpoint:
    """Declare that a route changes nothing, and so is not audited, unless its body turns `dry_run` off."""
    _previews.add(endpoint)
    return endpoint


def address_of(http: Request) -> str | None:
    return http.client.host if http.client else None


async def authorize(http: Request) -> None:
    """Check the user's right and team before a route's input is checked, and announce the action to the audit log.

    The action is recorded if the route commits a change.
    """
    if http.auth is None:  # The middleware lets only its open paths through without a user.
        return
    route = http.scope["route"]
    reads = http.method in SAFE_METHODS or route.endpoint in _queries
    http.auth.require(_rights.get(route.endpoint, Right.VIEW if reads else Right.OPERATE))
    await guard(http, reads=reads)
    if reads or route.path.endswith("/dry_run"):
        return
    body: dict[str, Any] = {}
    with suppress(msgspec.DecodeError):
        body = msgspec.json.decode(http.scope["body"], type=dict[str, Any])
    if not (route.endpoint in _previews and body.get("dry_run", True) is True):
        details = dict(http.query_params) | body | http.path_params
        audit.announce(Action(route.endpoint.__name__, http.user, address_of(http), details))
