"""Talking to an OpenID Connect provider: the authorization code flow, with PKCE.

Authlib makes the messages and checks the ID token. They are sent by httpx, with the authorities that Rayflow trusts.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import Any, TypeVar

import httpx
import msgspec
from authlib.oauth2.auth import ClientAuth
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri, prepare_token_request
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from authlib.oidc.core import CodeIDToken
from cachetools.func import ttl_cache
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet, import_key
from joserfc.jws import JWSRegistry
from msgspec import Struct

from rayflow.client import tls
from rayflow.model.errors import UnauthorizedError, UnavailableError
from rayflow.operations.auth.claims import Claims, claim
from rayflow.settings import Oidc, is_private_url

T = TypeVar("T")

TIMEOUT_SECONDS = 10
METADATA_SECONDS = 300
CLOCK_SKEW_SECONDS = 60
# Not those with a shared secret, nor "none".
ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)] + ["EdDSA", "Ed25519"]


class Metadata(Struct):
    issuer: str
    authorization_endpoint: str
    token_endpoint: str
    jwks_uri: str
    userinfo_endpoint: str | None = None
    token_endpoint_auth_methods_supported: tuple[str, ...] = ("client_secret_basic",)


class Tokens(Struct):
    id_token: str
    access_token: str


class PublishedKeys(Struct):
    keys: list[dict[str, Any]]


def authorization_url(rules: Oidc, redirect_uri: str, state: str, nonce: str, verifier: str) -> str:
    challenge = {"code_challenge": create_s256_code_challenge(verifier), "code_challenge_method": "S256"}
    endpoint, scopes = _metadata(rules.issuer).authorization_endpoint, rules.scopes
    return str(
        prepare_grant_uri(endpoint, rules.client_id, "code", redirect_uri, scopes, state, nonce=nonce, **challenge)
    )


def verified_claims(
    rules: Oidc, redirect_uri: str, code: str, nonce: str, verifier: str, needed: Collection[str]
) -> Claims:
    """Redeem a code. Many providers leave some of the `needed` claims out of the ID token, and give them on request."""
    metadata = _metadata(rules.issuer)
    tokens = _redeem(rules, metadata, redirect_uri, code, verifier)
    claims = _of_id_token(rules, metadata, tokens, nonce)
    if not metadata.userinfo_endpoint or all(claim(claims, name) is not None for name in needed):
        return claims
    bearer = {"Authorization": f"Bearer {tokens.access_token}"}
    more = _call(dict[str, Any], "GET", metadata.userinfo_endpoint, headers=bearer)
    if more.get("sub") != claims["sub"]:
        raise UnauthorizedError("The identity provider's user information is of another person than its ID token")
    return more | claims


def _redeem(rules: Oidc, metadata: Metadata, redirect_uri: str, code: str, verifier: str) -> Tokens:
    if rules.client_secret is None:
        method = "none"
    elif "client_secret_basic" in metadata.token_endpoint_auth_methods_supported:
        method = "client_secret_basic"
    else:
        method = "client_secret_post"
    body = prepare_token_request("authorization_code", "", redirect_uri, code=code, code_verifier=verifier)
    headers = {"Content-Type": "application/x-www-form-urlencoded", "Accept": "application/json"}
    client = ClientAuth(rules.client_id, rules.client_secret, method)
    url, signed, body = client.prepare("POST", metadata.token_endpoint, headers, body)
    return _call(Tokens, "POST", url, headers=dict(signed), content=body)


def _of_id_token(rules: Oidc, metadata: Metadata, tokens: Tokens, nonce: str) -> dict[str, Any]:
    # Fetched for each login, so that a key counts from when the provider adds it until it withdraws it.
    keys = _usable(_call(PublishedKeys, "GET", metadata.jwks_uri))
    expected: Any = {
        "iss": {"essential": True, "value": metadata.issuer},
        "aud": {"essential": True, "value": rules.client_id},
        "sub": {"essential": True},
    }
    given = {"nonce": nonce, "client_id": rules.client_id, "access_token": tokens.access_token}
    try:
        registry = JWSRegistry(algorithms=ALGORITHMS, strict_check_header=False)
        token = jwt.decode(tokens.id_token, keys, registry=registry)
        CodeIDToken(token.claims, token.header, expected, given).validate(leeway=CLOCK_SKEW_SECONDS)
    except (JoseError, KeyError, TypeError, ValueError) as error:
        raise UnauthorizedError(f"The identity provider's ID token is not valid: {error}") from None
    return dict(token.claims)


def _usable(published: PublishedKeys) -> KeySet:
    """Leave out the keys that cannot be read, as RFC 7517 asks, so that one of them does not stop every login."""
    keys = []
    for one in published.keys:
        with suppress(JoseError, KeyError, TypeError, ValueError):
            keys.append(import_key(one))
    return KeySet(keys)


@ttl_cache(1, METADATA_SECONDS)
def _metadata(issuer: str) -> Metadata:
    found = _call(Metadata, "GET", f"{issuer.rstrip('/')}/.well-known/openid-configuration")
    if found.issuer.rstrip("/") != issuer.rstrip("/"):
        raise UnavailableError(f"[oidc] issuer is {issuer}, but the provider there calls itself {found.issuer}")
    return found


def _call(shape: type[T], method: str, url: str, **request: Any) -> T:
    if not is_private_url(url):
        raise UnavailableError(f"The identity provider names {url}, which is neither HTTPS nor on this machine")
    try:
        # A proxy from the environment may be the only way out, and learns nothing of what goes over HTTPS.
        with httpx.Client(verify=tls.context_for(url), trust_env=url.startswith("https:")) as http:
            reply = http.request(method, url, timeout=TIMEOUT_SECONDS, **request)
    except (httpx.TransportError, httpx.InvalidURL) as error:
        tls.raise_if_refused(url, error)
        raise UnavailableError(f"Cannot reach the identity provider at {url}: {error}") from None
    if not reply.is_success:
        kind = UnauthorizedError if reply.is_client_error else UnavailableError
        raise kind(f"The identity provider answered {url} with HTTP {reply.status_code}: {reply.text[:200]}")
    try:
        return msgspec.json.decode(reply.content, type=shape)
    except msgspec.DecodeError as error:
        raise UnavailableError(f"{url} does not answer as an OpenID Connect provider does: {error}") from None
