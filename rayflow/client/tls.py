"""Whose certificates the clients of both APIs trust, and telling a refused certificate from an outage."""

import os
import ssl
from pathlib import Path

from rayflow.model.errors import InvalidError, RayflowError
from rayflow.settings import settings

VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
# These, and the other subclasses of SSLError, come when a proxy restarts. The rest would be the same at the next try.
BROKEN_OFF = (
    "UNEXPECTED_EOF_WHILE_READING",
    "DECRYPTION_FAILED_OR_BAD_RECORD_MAC",
    "TLSV1_ALERT_INTERNAL_ERROR",
)


class TlsError(RayflowError):
    """The server is up, but no trusted connection to it can be made. Waiting does not help."""


def context_for(url: str) -> ssl.SSLContext:
    """Trust the system's authorities, or those that OpenSSL's variables name, and those of `[api] ssl_ca_file`."""
    if not url.lower().startswith("https:"):
        # Loading the certificates takes longer than most tasks do, and plain HTTP has no use for them.
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context = ssl.create_default_context()
    if not any(map(os.environ.get, VARIABLES)):
        import certifi  # A slim image, or a Python that was built elsewhere, finds no authorities of the system.

        context.load_verify_locations(certifi.where())
    if file := settings().api.ssl_ca_file:
        try:
            context.load_verify_locations(Path(file).expanduser())
        except OSError as error:
            raise InvalidError(f"Cannot read the certificates in {file}, which is [api] ssl_ca_file: {error}") from None
    return context


def raise_if_refused(url: str, error: BaseException) -> None:
    """Raise a `TlsError` if that is what lies behind an error of httpx."""
    cause: BaseException | None = error
    # No further than the socket's own error, beyond which lies whatever the caller was handling.
    while cause and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        raise TlsError(f"The certificate of {url} is not trusted: {cause.verify_message}. {_advice()}") from None
    if type(cause) is ssl.SSLError and getattr(cause, "reason", None) not in BROKEN_OFF:
        raise TlsError(f"TLS with {url} failed: {cause}. If that port serves plain HTTP, write http://.") from None


def _advice() -> str:
    for name in VARIABLES:
        if (paths := os.environ.get(name)) and not any(Path(one).exists() for one in paths.split(os.pathsep)):
            return f"{name} names {paths}, which is not on this machine."
    return "If it is from a private authority, name that one's certificate in [api] ssl_ca_file or SSL_CERT_FILE."
