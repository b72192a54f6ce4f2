"""Finding the token of a request: in its header or, for a browser, in its session cookie."""

from starlette.exceptions import HTTPException
from starlette.requests import Request

from rayflow.server.auth.permissions import SAFE_METHODS

SESSION_COOKIE = "rayflow_session"


def unauthorized(detail: str) -> HTTPException:
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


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
    """Refuse a request that does not come from one of Rayflow's own pages.

    A browser adds its cookies to what any page asks for, even one on another port of this host.
    """
    if "sec-fetch-site" in http.headers:
        is_own = http.headers["sec-fetch-site"] == "same-origin"
    else:  # Behind a proxy that ends TLS, the scheme that the browser used is unknown.
        is_own = http.headers.get("origin", "").partition("://")[2] == http.headers.get("host")
    if not is_own:
        raise HTTPException(403, "A browser's session can change things only from Rayflow's own pages")
