"""Waiting out an outage of a service that a task depends on."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")


class OutagePolicy(NamedTuple):
    # What the log calls it.
    service: str
    is_outage: Callable[[BaseException], bool]
    # How long to go on trying, and the first and the longest pause between tries.
    seconds: float
    first_pause: float
    longest_pause: float

    def call(self, action: Callable[[], T]) -> T:
        """Call `action` until it gives something other than an outage, or the time is up."""
        try:
            return action()
        except Exception as error:
            if not (self.seconds and self.is_outage(error)):
                raise
            log.warning("Waiting for %s: %s", self.service, str(error) or type(error).__name__)
        time.sleep(self.first_pause)
        # Only now, so that the usual call pays nothing for it.
        from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_exponential

        retrying = Retrying(
            retry=retry_if_exception(lambda error: isinstance(error, Exception) and self.is_outage(error)),
            wait=wait_exponential(2 * self.first_pause, max=self.longest_pause),
            stop=stop_after_delay(self.seconds),
            reraise=True,
        )
        return retrying(action)
