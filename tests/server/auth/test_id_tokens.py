"""What a provider that errs or lies can send, from a stand-in on loopback that is reached over TLS."""

import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from joserfc import jwt
from joserfc.jwk import ECKey, OctKey

from rayflow.client.tls import TlsError
from rayflow.model.errors import UnauthorizedError, UnavailableError
from rayflow.operations.auth.claims import needed_claims
from rayflow.server.auth import oidc
from rayflow.settings import Oidc
from tests.nginx import issue_certificate

KEY, FORGED = (ECKey.generate_key("P-256", {"kid": "one"}) for _ in range(2))
SHARED = OctKey.generate_key(256, {"kid": "shared"})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(self.server.replies[self.path]).encode())

    def do_POST(self):
        self.do_GET()


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    folder, context = tmp_path_factory.mktemp("provider"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.authority, server.url = issue_certificate(folder), f"https://127.0.0.1:{server.server_port}"
        context.load_cert_chain(folder / "server.pem", folder / "server.key")
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def sign_in(provider, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(provider.authority))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def claims_after(key=KEY, keys=None, user=None, **changes):
        url, now = provider.url, int(time.time())
        claims = {"iss": url, "aud": "rayflow", "sub": "1", "nonce": "once", "iat": now, "exp": now + 60} | changes
        token = jwt.encode({"alg": "HS256" if key is SHARED else "ES256", "kid": key.kid}, claims, key)
        paths = {"authorization_endpoint": "", "token_endpoint": "/token", "jwks_uri": "/keys"}
        paths |= {"issuer": "", "userinfo_endpoint": "/user"}
        provider.replies = {
            "/.well-known/openid-configuration": {name: url + path for name, path in paths.items()},
            "/token": {"id_token": token, "access_token": "any"},
            "/keys": {"keys": keys or [KEY.as_dict(private=False), SHARED.as_dict()]},
            "/user": user or {"sub": "1", "email": "ann@example.com"},
        }
        rules = Oidc(url, "rayflow", viewers=["*"], username_claim="email")
        return oidc.verified_claims(rules, "/callback", "code", "once", "verifier", needed_claims(rules))

    return claims_after


@pytest.mark.parametrize(
    "given",
    [
        {"aud": ["rayflow", "other"], "azp": "rayflow"},
        {"keys": [{"kty": "of the future", "kid": "two"}, {"kty": "RSA"}, KEY.as_dict(private=False)]},
    ],
)
def test_a_valid_token_is_completed_from_the_user_information(sign_in, given):
    assert sign_in(**given)["email"] == "ann@example.com"


@pytest.mark.parametrize(
    "given",
    [
        {"iss": "https://127.0.0.1:1"},
        {"aud": "other"},
        {"aud": "not rayflow"},
        {"aud": ["rayflow", "other"], "azp": "other"},
        {"exp": 1},
        {"exp": None},
        {"nonce": None},
        {"sub": ""},
        {"sub": ["1"], "user": {"sub": ["1"]}},
        {"at_hash": 5},
        {"key": FORGED},
        {"key": SHARED},
        {"keys": ["one"]},
        {"keys": 5},
        {"user": {"sub": "2", "email": "bo@example.com"}},
    ],
    ids=lambda given: "-".join(given),
)
def test_any_other_is_refused(sign_in, given):
    with pytest.raises((UnauthorizedError, UnavailableError), match="provider"):
        sign_in(**given)


def test_an_address_in_the_token_is_unverified_if_the_user_information_says_so(sign_in):
    claims = sign_in(email="ann@example.com", groups=[], user={"sub": "1", "email_verified": False})
    assert claims["email_verified"] is False


def test_a_provider_with_an_unknown_certificate_is_refused(sign_in, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(issue_certificate(tmp_path)))
    with pytest.raises(TlsError, match="is not trusted"):
        sign_in()
