"""Ending the attempt that fills a node's memory, just before Ray's monitor would act.

That monitor kills workers until their own memory adds up to what it wants freed. Attempts are not in their workers'
processes, so it would kill every worker of the node for the sake of one attempt.
"""

import os
import time
from contextlib import suppress

import psutil
from ray._common.utils import get_system_memory
from ray._private.utils import get_used_memory

from rayflow.worker import children
from rayflow.worker.folders import HostFolder, NodeFolder
from rayflow.worker.journal import read_journal

RAYS_THRESHOLD = 0.95
# Of the node's memory: how far below Ray's threshold this acts, and the least that an attempt must hold to be blamed.
MARGIN = 0.02
CALM_SECONDS, ALERT_SECONDS = 0.25, 0.03
FREEING_SECONDS = 5


class MemoryGuard:
    def __init__(self, node: NodeFolder) -> None:
        self._node = node
        # A container's, if Ray is in one.
        self._total = get_system_memory()
        self._limit = (float(os.environ.get("RAY_memory_usage_threshold", RAYS_THRESHOLD)) - MARGIN) * self._total  # noqa: SIM112

    def tend(self) -> float:
        """Return how long to wait before the next look."""
        if (room := self._limit - get_used_memory()) > 0:
            return ALERT_SECONDS if room < 5 * MARGIN * self._total else CALM_SECONDS
        sizes = {folder: _memory_of(folder) for folder in self._node.all_hosts()}
        if sizes and sizes[largest := max(sizes, key=sizes.__getitem__)] > MARGIN * self._total:
            _kill_for_memory(largest)
        return CALM_SECONDS


def _memory_of(folder: HostFolder) -> int:
    """Of its running attempt and all that that has started."""
    with suppress(psutil.Error, FileNotFoundError):
        for process in read_journal(folder).processes()[-1:]:
            return sum(one.memory_info().rss for one in (process, *process.children(recursive=True)))
    return 0


def _kill_for_memory(folder: HostFolder) -> None:
    """Return once its memory is free, or another attempt would be blamed for it too."""
    reading = read_journal(folder)
    if reading.running:
        folder.killed_for_memory.write_text(str(reading.running.attempt_id))
        for process in reading.processes()[-1:]:
            children.kill_tree(process)
        deadline = time.monotonic() + FREEING_SECONDS
        while time.monotonic() < deadline and read_journal(folder).running:
            time.sleep(ALERT_SECONDS)
