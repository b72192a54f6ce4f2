"""Telling the kernel's out-of-memory kill from any other SIGKILL."""

import math
import re
import time
from pathlib import Path

RECENT_SECONDS = 3
# A container's own count if it has one, since the machine's takes in its neighbours' kills.
COUNTERS = (Path("/sys/fs/cgroup/memory.events"), Path("/proc/vmstat"))


class OomKills:
    def __init__(self) -> None:
        self._file = next((file for file in COUNTERS if file.exists()), None)
        self._count, self._risen_at = self._read(), -math.inf
        self._read_at = time.monotonic()

    def is_recent(self) -> bool:
        """The kernel says only how many it has killed, so this has to be asked often."""
        if self.has_risen():
            self._risen_at = time.monotonic()
        return time.monotonic() - self._risen_at < RECENT_SECONDS

    def has_risen(self) -> bool:
        """Since it was last asked."""
        before, self._count = self._count, self._read()
        self._read_at = time.monotonic()
        return self._count != before

    def forget_earlier(self) -> None:
        """Cheap enough to call before every attempt."""
        if time.monotonic() - self._read_at > RECENT_SECONDS:
            self.has_risen()

    def _read(self) -> str | None:
        found = re.search(r"^oom_kill (\d+)", self._file.read_text(), re.MULTILINE) if self._file else None
        return found[1] if found else None
