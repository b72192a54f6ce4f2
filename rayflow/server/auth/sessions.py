"""Finding the token of a request: in its header or, for a browser, in its session cookie."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from rayflow.server.auth.permissions import SAFE_METHODS
from rayflow.server.proxy import public_path
from rayflow.settings import settings

DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def unauthorized(detail: str) -> HTTPException:
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


def token_of(http: Request) -> str:
    scheme, _, token = http.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token
    if _cookie_name() not in http.cookies:
        raise unauthorized("Send the header 'Authorization: Bearer TOKEN', with a token from POST /auth/token")
    if http.method not in SAFE_METHODS:
        require_own_origin(http)
    return http.cookies[_cookie_name()]


def begin_session(http: Request, response: Response, token: str, seconds: int) -> None:
    response.set_cookie(_cookie_name(), token, seconds, path=_cookie_path(), secure=is_over_https(http), httponly=True)


def is_over_https(http: Request) -> bool:
    """The browser's own word holds even behind a proxy that does not pass on the scheme, or is not trusted to.

    It gives none with a GET, and those that set a cookie are sent to `[api] base_url`.
    """
    origin = settings().api.origin if http.method in SAFE_METHODS else http.headers.get("origin", "")
    return http.url.scheme == "https" or origin.startswith("https://")


def end_session(response: Response) -> None:
    response.delete_cookie(_cookie_name(), path=_cookie_path())


def _cookie_name() -> str:
    """Name it after the prefix, since a browser also sends the cookie of an installation at the host's root."""
    return "rayflow_session" + public_path("").replace("/", "_")


def _cookie_path() -> str:
    return public_path("") or "/"


def require_own_origin(http: Request) -> None:
    """Refuse a request that does not come from one of Rayflow's own pages.

    A browser adds its cookies to what any page asks for, even one on another port of this host.
    """
    if "sec-fetch-site" in http.headers:
        is_own = http.headers["sec-fetch-site"] == "same-origin"
    else:
        scheme, _, host = http.headers.get("origin", "").partition("://")
        # A proxy hides the scheme that the browser used, and may send a Host of its own.
        public = settings().api.origin.removesuffix(DEFAULT_PORTS.get(scheme, ""))
        is_own = bool(host) and (host == http.headers.get("host") or f"{scheme}://{host}" == public)
    if not is_own:
        raise HTTPException(403, "A browser's session can change things only from Rayflow's own pages")
