"""Ending the attempt that fills a node's memory, before Ray's monitor or the kernel would act.

Ray's monitor kills workers until their own memory adds up to what it wants freed. Attempts are not in their workers'
processes, so it would kill every worker of the node for the sake of one attempt. The kernel may kill a whole container.
"""

import math
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from rayflow.worker import children
from rayflow.worker.agent.memory import shares
from rayflow.worker.agent.memory.limits import MARGIN, Level, NodeMemory
from rayflow.worker.agent.memory.shares import Holding
from rayflow.worker.folders import NodeFolder, WorkerFolder
from rayflow.worker.journal import read_journal

# In bytes a second. The next look comes before a leak of this speed could use up the room.
FASTEST_LEAK = 8 * 2**30
SHORTEST_PAUSE, LONGEST_PAUSE = 0.005, 0.25
# What a leak takes while its attempt is found and killed counts as used already, up to this part of the memory.
REACTION_SECONDS, LARGEST_LEAD = 0.1, 0.05
# With less than this part of the memory left, others may kill first, so each attempt's holding is kept on record.
TIGHT, RECORDING_SECONDS = 0.1, 0.25
# With less than this part left, a node that dies is taken to have run out of memory.
NEARLY_FULL = 0.05
# The scheduler's news of a node may be this old when it dies, so both of those count what will be used by then.
FORESIGHT_SECONDS = 1.5
FREEING_SECONDS = 5
# Long enough for an evicted attempt's retries, which find the node full from their start.
RECENT_SECONDS = 600
LOW_POINT_STEP = 2**24


class Running(NamedTuple):
    folder: WorkerFolder
    process: psutil.Process
    started: float
    holding: Holding


class MemoryGuard:
    def __init__(self, node: NodeFolder, memory: NodeMemory) -> None:
        self._node, self._memory = node, memory
        self._last_look = time.monotonic(), memory.level().used
        self._next_record = self._rests_until = 0.0
        # For any time up to the first of each pair, the least memory that has been in use since.
        self._low_points: list[tuple[float, int]] = []
        # When the attempts were last measured, and what each held.
        self._last_survey: tuple[float, dict[int, int]] = 0, {}

    def tick(self) -> float:
        """Kill an attempt if memory is short, and return how long to wait before the next look."""
        level, now = self._memory.level(), time.monotonic()
        (then, used_then), self._last_look = self._last_look, (now, level.used)
        self._note_low_point(level.used)
        growth = max(level.used - used_then, 0) / max(now - then, SHORTEST_PAUSE)
        room = level.room - min(growth * REACTION_SECONDS, LARGEST_LEAD * level.total)
        if room <= 0 and now >= self._rests_until:
            self._relieve(level)
        elif level.room - growth * FORESIGHT_SECONDS < TIGHT * level.total and now >= self._next_record:
            self._survey(level)
        return min(max(room / FASTEST_LEAK, SHORTEST_PAUSE), LONGEST_PAUSE)

    def _relieve(self, level: Level) -> None:
        running = self._survey(level)
        # A bystander is not given up for a shortage that is only foreseen.
        worthwhile = int(MARGIN * level.total) if level.room <= 0 else level.total
        victim = shares.choose_victim([one.holding for one in running], worthwhile)
        for one in running:
            if one.holding is victim:
                _kill(one)
        if victim is None and level.room <= 0:
            # The shortage is someone else's and may last, so measuring must not take a whole core.
            self._rests_until = time.monotonic() + LONGEST_PAUSE

    def _survey(self, level: Level) -> list[Running]:
        began = time.monotonic()
        running = list(filter(None, map(_running_in, self._node.all_workers())))
        holdings = [one.holding for one in running]
        self._note_growth(holdings, level, began)
        others_use = max(level.used - sum(one.held for one in holdings), 0)
        # What others have taken lately does not shrink their shares.
        since = min((one.started for one in running), default=math.inf) - RECENT_SECONDS
        lowest = next((used for at, used in self._low_points if at >= since), level.used)
        shares.set_shares(holdings, level.limit - min(others_use, lowest), level.total)
        pause = max(RECORDING_SECONDS, 20 * (time.monotonic() - began))
        is_nearly_full = level.room - sum(one.growth for one in holdings) < NEARLY_FULL * level.total
        if is_nearly_full and (suspect := shares.choose_suspect(holdings)):
            suspect.suspect_until = time.time() + pause + FORESIGHT_SECONDS
        for one in running:
            with suppress(FileNotFoundError):
                shares.record_holding(one.folder, one.holding)
        self._next_record = time.monotonic() + pause
        return running

    def _note_growth(self, holdings: list[Holding], level: Level, now: float) -> None:
        (then, before), self._last_survey = self._last_survey, (now, {one.attempt_id: one.held for one in holdings})
        for one in holdings:
            pace = max(one.held - before.get(one.attempt_id, one.held), 0) / max(now - then, RECORDING_SECONDS)
            one.growth = min(int(pace * FORESIGHT_SECONDS), max(level.total - level.used, 0))

    def _note_low_point(self, used: int) -> None:
        """Record how little memory was in use, in steps so that the list stays short."""
        used -= used % LOW_POINT_STEP
        while self._low_points and self._low_points[-1][1] >= used:
            self._low_points.pop()
        self._low_points.append((time.time(), used))


def _running_in(folder: WorkerFolder) -> Running | None:
    with suppress(psutil.Error, OSError):
        journaled, identity = read_journal(folder), folder.read_identity()
        if identity and journaled.running and (processes := journaled.processes()):
            holding = Holding(journaled.running.attempt_id, shares.measure(processes), identity.memory_request)
            return Running(folder, processes[-1], journaled.running.started_at.timestamp(), holding)
    return None


def _kill(victim: Running) -> None:
    """Kill an attempt and wait until its memory is free, or another attempt would be blamed for it too."""

    def is_running() -> bool:
        running = read_journal(victim.folder).running
        return running is not None and running.attempt_id == victim.holding.attempt_id

    with suppress(FileNotFoundError):
        if not is_running():
            return
        victim.holding.is_victim = True
        shares.record_holding(victim.folder, victim.holding)
        killed, deadline = children.kill_tree(victim.process), time.monotonic() + FREEING_SECONDS
        while time.monotonic() < deadline and any(map(children.is_alive, killed)):
            time.sleep(SHORTEST_PAUSE)
