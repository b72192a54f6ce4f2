"""A browser's trip to the identity provider and back. What it needs on its return is in an encrypted cookie."""

import hmac
import secrets
import time
from contextlib import suppress

import msgspec
from fastapi import Request, Response
from msgspec import Struct, field

from rayflow.model.access import NewToken
from rayflow.model.errors import ConflictError, NotFoundError, UnauthorizedError
from rayflow.operations.auth import claims, sign_on
from rayflow.server.auth.paths import CALLBACK
from rayflow.server.auth.permissions import address_of
from rayflow.server.auth.sessions import is_over_https
from rayflow.server.proxy import public_path
from rayflow.server.services import Services

COOKIE = "rayflow_sign_on"
SECONDS = 600


def _random() -> str:
    return secrets.token_urlsafe(32)


class Trip(Struct, array_like=True):
    # The page to show afterwards, and the code of the command line that is to be logged in.
    page: str
    code: str | None = None
    state: str = field(default_factory=_random)
    nonce: str = field(default_factory=_random)
    verifier: str = field(default_factory=_random)
    began: float = field(default_factory=time.time)


def begin(services: Services, http: Request, response: Response, trip: Trip) -> str:
    """Give the browser its cookie, and return where to send it."""
    _require_provider(services)
    from rayflow.server.auth import oidc  # Slow to import, and most servers have no provider.

    url = oidc.authorization_url(services.settings.oidc, _callback(services), trip.state, trip.nonce, trip.verifier)
    sealed = services.secrets_store.encrypt(msgspec.json.encode(trip).decode())
    response.set_cookie(COOKIE, sealed, SECONDS, path=public_path(CALLBACK), secure=is_over_https(http), httponly=True)
    return url


def finish(services: Services, http: Request) -> tuple[Trip, NewToken]:
    """Check what the provider has sent the browser back with, and log its user in."""
    _require_provider(services)
    from rayflow.server.auth import oidc

    trip, rules, answer = _trip_of(services, http), services.settings.oidc, http.query_params
    if "code" not in answer:
        why = answer.get("error_description") or answer.get("error") or "it gave no reason"
        raise UnauthorizedError(f"The identity provider did not sign you in: {why[:300]}")
    needed = claims.needed_claims(rules)
    found = oidc.verified_claims(rules, _callback(services), answer["code"], trip.nonce, trip.verifier, needed)
    return trip, sign_on.log_in(services.database, services.settings, found, address_of(http), trip.code)


def forget(response: Response) -> None:
    response.delete_cookie(COOKIE, path=public_path(CALLBACK))


def _trip_of(services: Services, http: Request) -> Trip:
    """Return the trip that this browser began. Another's would log the user in as someone else."""
    with suppress(ConflictError, ValueError, msgspec.DecodeError):
        trip = msgspec.json.decode(services.secrets_store.decrypt(http.cookies.get(COOKIE, "")), type=Trip)
        is_same = hmac.compare_digest(trip.state.encode(), http.query_params.get("state", "").encode())
        if is_same and time.time() - trip.began < SECONDS:
            return trip
    raise UnauthorizedError("This sign-in was not begun in this browser, or has taken too long. Try again.")


def _callback(services: Services) -> str:
    return services.settings.public_url + CALLBACK


def _require_provider(services: Services) -> None:
    if not services.settings.oidc.issuer:
        raise NotFoundError("This server has no single sign-on. It is set up under [oidc].")
