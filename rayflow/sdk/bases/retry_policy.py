"""Retry policies: whether, and when, a task is tried again, by what went wrong."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum
from pkgutil import resolve_name
from typing import Any, Self

from rayflow.sdk.definitions.options import as_list


class RetryAction(Enum):
    """What a retry policy can decide. No action gives a task more tries than its `retries`."""

    RETRY = "retry"
    FAIL = "fail"
    DEFAULT = "default"


@dataclass(frozen=True)
class RetryDecision:
    action: RetryAction = RetryAction.DEFAULT
    retry_delay: timedelta | None = None
    reason: str | None = None

    @classmethod
    def fail(cls, reason: str | None = None) -> Self:
        return cls(RetryAction.FAIL, None, reason)

    @classmethod
    def retry(cls, delay: timedelta | None = None, reason: str | None = None) -> Self:
        return cls(RetryAction.RETRY, delay, reason)

    @classmethod
    def default(cls) -> Self:
        return cls()


class RetryPolicy:
    """Decides whether a failed task is retried. Subclass it and write `evaluate`."""

    def evaluate(self, exception: BaseException, try_number: int, max_tries: int, context: Any = None) -> RetryDecision:
        raise NotImplementedError(f"{type(self).__name__} has no evaluate method")


@dataclass
class RetryRule:
    """Gives the action for some exceptions. `exception` is a class, its import path, or a list of those."""

    exception: Any
    action: RetryAction = RetryAction.RETRY
    retry_delay: timedelta | None = None
    reason: str | None = None
    match_subclasses: bool = True

    def __post_init__(self) -> None:
        for one in as_list(self.exception):
            if not ("." in one if isinstance(one, str) else isinstance(one, type) and issubclass(one, BaseException)):
                raise ValueError(f"A retry rule takes an exception class or its dotted import path, not {one!r:.80}")

    def matches(self, exception: BaseException) -> bool:
        kinds = type(exception).__mro__ if self.match_subclasses else (type(exception),)
        return any(_resolved(one) in kinds for one in as_list(self.exception))


def _resolved(exception: Any) -> Any:
    try:
        return resolve_name(exception) if isinstance(exception, str) else exception
    except (ImportError, AttributeError):  # What is not installed cannot have been raised.
        return None


@dataclass
class ExceptionRetryPolicy(RetryPolicy):
    """Decides by the first of its rules that matches the exception."""

    rules: Sequence[RetryRule]
    default: RetryAction = RetryAction.DEFAULT

    def evaluate(self, exception: BaseException, try_number: int, max_tries: int, context: Any = None) -> RetryDecision:
        rule = next((rule for rule in self.rules if rule.matches(exception)), None)
        return RetryDecision(rule.action, rule.retry_delay, rule.reason) if rule else RetryDecision(self.default)
