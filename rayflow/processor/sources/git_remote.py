"""Giving git a repository's URL and credentials, so that they are on no command line and reach no other server."""

from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from rayflow.model.errors import InvalidError

LOGIN, PASSWORD = "RAYFLOW_GIT_LOGIN", "RAYFLOW_GIT_PASSWORD"
# Not `http.extraHeader`, which git goes on sending after a redirect to another host. The shell's printf is no process.
HELPER = f"""!f() {{ test "$1" != get || printf 'username=%s\\npassword=%s\\n' "${LOGIN}" "${PASSWORD}"; }}; f"""


class Remote(NamedTuple):
    url: str
    # For git, before its command.
    options: tuple[str, ...] = ()
    variables: dict[str, str] = {}  # noqa: RUF012
    # What no message may show.
    secret: str = ""


def remote_for(url: str, login: str | None, password: str | None) -> Remote:
    """Credentials in the URL come before the others."""
    if not url.lower().startswith(("http://", "https://")):
        return Remote(url)
    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018 - A password with a slash in it ends up here.
    except ValueError:
        raise InvalidError("its URL is malformed. If it has a password, percent-encode that.") from None
    named, host = unquote(parts.username or ""), parts.netloc.rpartition("@")[2]
    url, password = parts._replace(netloc=host).geturl(), unquote(parts.password or "") or password
    if not (named or password):
        return Remote(url)
    # The empty helper drops the user's own, which might save the password in a file.
    options = ("-c", "credential.helper=", "-c", f"credential.{parts.scheme}://{host}.helper={HELPER}")
    # A name without a password is a token, as GitHub takes it.
    return Remote(url, options, {LOGIN: named or login or "git", PASSWORD: password or ""}, password or named)
