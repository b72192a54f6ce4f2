"""Telling an outage of a store from an error that waiting will not mend.

The stores' clients are optional packages, so their errors are known by name and by shape.
"""

import errno
import socket
from collections.abc import Callable, Iterator
from typing import TypeVar

from rayflow.model.errors import UnavailableError
from rayflow.storage.outages import OutagePolicy

T = TypeVar("T")

FIRST_PAUSE, LONGEST_PAUSE = 0.2, 5
ATTEMPT_OUTAGE_SECONDS = 900
OUTAGE_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
# Besides those of a network, these are what a mounted folder gives while its server is down.
OUTAGE_ERRNOS = frozenset(
    {errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, errno.EIO, errno.ENOTCONN, errno.ESTALE}
)
# By package, the classes that mean that a reply did not come, or came in part.
LOST_REPLIES = {
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
    "azure": {"ServiceRequestError", "ServiceResponseError", "IncompleteReadError"},
    "botocore": {"ConnectionError", "HTTPClientError", "IncompleteReadError", "ResponseParserError"},
    "google": {"TransportError"},
    # gcsfs reports a 502 as one of these.
    "requests": {"ConnectionError", "Timeout", "ChunkedEncodingError"},
}


def wait_out(service: str, seconds: float, action: Callable[[], T]) -> T:
    """Call `action` until the store answers. Once the time is up, raise the same error whatever the store."""
    try:
        return OutagePolicy(service, is_outage, seconds, FIRST_PAUSE, LONGEST_PAUSE).call(action)
    except Exception as error:
        if is_outage(error):
            raise UnavailableError(f"Cannot reach {service}: {str(error) or type(error).__name__}") from error
        raise


def is_outage(error: BaseException) -> bool:
    if isinstance(error, UnavailableError) or any("CERTIFICATE_VERIFY_FAILED" in str(one) for one in _causes(error)):
        return False
    if any(map(_is_lost_reply, _causes(error))):
        return True
    # The status goes first, since s3fs turns every one that it does not know into EIO.
    if status := http_status(error):
        return status in OUTAGE_STATUSES
    return any(isinstance(one, OSError) and one.errno in OUTAGE_ERRNOS for one in _causes(error))


def http_status(error: BaseException) -> int | None:
    for one in _causes(error):
        reply = getattr(one, "response", None)
        of_s3 = reply.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(reply, dict) else None
        for status in (of_s3, getattr(one, "status_code", None), getattr(one, "status", None)):
            if isinstance(status, int):
                return status
        if str(status := getattr(one, "code", None)).isdecimal() and status:
            return int(status)
    return None


def _is_lost_reply(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | TimeoutError | socket.gaierror):
        return True
    return any(kind.__name__ in LOST_REPLIES.get(kind.__module__.partition(".")[0], ()) for kind in type(error).__mro__)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and its causes. Its context is left out: that may be whatever the caller was handling."""
    while error is not None:
        yield error
        error = error.__cause__
