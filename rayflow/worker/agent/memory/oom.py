"""Telling the kernel's out-of-memory kill from any other SIGKILL."""

import math
import time

from rayflow.worker.agent.memory.limits import NodeMemory

RECENT_SECONDS = 3


class OomKills:
    def __init__(self, memory: NodeMemory) -> None:
        self._read = memory.count_kills
        self._count, self._risen_at = self._read(), -math.inf
        self._read_at = time.monotonic()

    def is_recent(self) -> bool:
        """Whether there has just been a kill. The kernel gives only a count, so this has to be asked often."""
        if self.has_risen():
            self._risen_at = time.monotonic()
        return time.monotonic() - self._risen_at < RECENT_SECONDS

    def has_risen(self) -> bool:
        """Whether there has been a kill since it was last asked."""
        before, self._count = self._count, self._read()
        self._read_at = time.monotonic()
        return self._count != before

    def forget_earlier(self) -> None:
        """Leave the kills so far out of `has_risen`. It is cheap enough to call before every attempt."""
        if time.monotonic() - self._read_at > RECENT_SECONDS:
            self.has_risen()
