"""What a check has found."""

import time
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

# Heartbeats and the times of attempts are compared across machines.
MOST_SKEW_SECONDS = 5


class Finding(Struct, frozen=True):
    # A note is about something that could not be checked, or that may be meant.
    verdict: Literal["ok", "note", "problem"]
    subject: str
    # Unless it is ok, it says what to do.
    text: str


def clock_finding(subject: str, read_clock: Callable[[], float]) -> Finding:
    """Compare another machine's clock with this one's, allowing for the time that reading it takes."""
    before, theirs, after = time.time(), read_clock(), time.time()
    skew = max(theirs - after, before - theirs)
    if skew <= MOST_SKEW_SECONDS:
        return Finding("ok", subject, "It agrees with this machine's.")
    way = "ahead of" if theirs > after else "behind"
    return Finding("problem", subject, f"It is {skew:.0f} s {way} this machine's. Run NTP on both.")
