"""Errors whose message is meant for the user as it stands. Each interface shows them without a traceback."""

from rayflow.model.states import Cause


class RayflowError(Exception):
    pass


class InvalidError(RayflowError):
    """The input is wrong."""


class NotFoundError(RayflowError):
    """The thing that was named does not exist."""


class ConflictError(RayflowError):
    """The request clashes with what exists."""


class UnauthorizedError(RayflowError):
    """The password or the token is wrong."""


class ForbiddenError(RayflowError):
    """The caller is known, and may not do this."""


class TooManyError(RayflowError):
    """Too many tries in too short a time."""


class TooLargeError(InvalidError):
    """The input is past a stated limit."""


class UnavailableError(RayflowError):
    """Something that it needs is down, so the same request may succeed later."""


class WorkerError(RayflowError):
    """A worker could not be started or reached.

    With a cause, the worker is known to be dead. For one that never started, trying again would not help.
    """

    def __init__(self, message: str, cause: Cause | None = None) -> None:
        super().__init__(message)
        self.cause = cause


# How each travels over HTTP. Any other is a 400.
STATUSES: dict[type[RayflowError], int] = {
    UnauthorizedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    TooLargeError: 413,
    TooManyError: 429,
}
