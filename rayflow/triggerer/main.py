"""The triggerer's own process: it sleeps until the database or a runner wakes it, or a heartbeat is due."""

import logging
import math
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from rayflow.settings import Settings
from rayflow.store.coordination import outbox
from rayflow.store.db.database import OUTAGES, open_database
from rayflow.triggerer.member import Member
from rayflow.triggerer.messages import Logged

log = logging.getLogger(__name__)

RECONNECT_SECONDS = 0.5
# How long log lines are gathered before a write, and the least time between two checks of the DAGs' watchers.
LOG_SECONDS = WATCHER_SECONDS = 0.5
# Between two checks for a trigger that blocks its runner.
BLOCK_SECONDS = 0.25
# After a step, the triggerer rests so many times as long, so that a stream of notifications cannot keep it busy.
REST = 3


@dataclass
class ThrottledStep:
    """A step of the loop that runs when it has been scheduled, and rests between two runs."""

    least_rest: float = 0
    due_at: float = 0
    rested_at: float = 0

    def schedule(self, within: float = 0) -> None:
        self.due_at = min(self.due_at, max(time.monotonic() + within, self.rested_at))

    def run_if_due(self, work: Callable[[], None]) -> None:
        if (started := time.monotonic()) >= self.due_at:
            work()
            ended = time.monotonic()
            self.due_at, self.rested_at = math.inf, ended + max(min(REST * (ended - started), 0.2), self.least_rest)


class Triggerer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._database = open_database(settings)
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._member: Member | None = None
        self._waits, self._watchers, self._logs = (
            ThrottledStep(),
            ThrottledStep(WATCHER_SECONDS),
            ThrottledStep(due_at=math.inf),
        )
        self._blocks = ThrottledStep(BLOCK_SECONDS)
        self._next_beat = 0.0
        self._is_stopping = False

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._inbox.put(lambda: setattr(self, "_is_stopping", True)))
        self._database.watch(outbox.TRIGGERS_CHANNEL, lambda: self._inbox.put(self._on_notice))
        is_connected = True
        while not self._is_stopping:
            try:
                self._pass()
                is_connected = True
                steps = (self._waits, self._watchers, self._logs, self._blocks)
                self._wait(min(self._next_beat, *(step.due_at for step in steps)))
            except OUTAGES as error:
                if is_connected:
                    log.warning("Lost the database, and will keep trying. Triggers go on. %s", error.orig)
                is_connected = False
                if self._member:
                    self._member.after_outage()
                time.sleep(RECONNECT_SECONDS)
                self._wait(0)
        with suppress(*OUTAGES):
            self._leave()

    def _on_notice(self) -> None:
        self._waits.schedule()
        self._watchers.schedule()

    def _pass(self) -> None:
        if self._member is None:
            self._member = Member(self._settings, self._database, self._inbox.put)
            log.info("Running triggers")
        member = self._member
        if time.monotonic() >= self._next_beat:
            if not member.beat():
                log.warning("This triggerer was silent for too long, and its waits have moved. Joining again.")
                self._leave()
                return
            self._next_beat = time.monotonic() + self._settings.triggerer.job_heartbeat_sec
            self._on_notice()
        if reports := member.pool.reports:
            self._logs.schedule(LOG_SECONDS if all(isinstance(one, Logged) for one in reports) else 0)
            self._logs.run_if_due(member.record)
        self._waits.run_if_due(member.follow_waits)
        self._watchers.run_if_due(member.follow_watchers)
        self._blocks.run_if_due(lambda: member.pool.unblock(self._settings.triggerer.triggerer_health_check_threshold))
        if member.pool.has_jobs:
            self._blocks.schedule()
        member.pool.flush()
        if reports:
            self._logs.schedule(LOG_SECONDS)

    def _wait(self, until: float) -> None:
        with suppress(Empty):
            self._inbox.get(timeout=max(until - time.monotonic(), 0))()
            # Only what is there now, since a trigger may never stop logging.
            for _ in range(self._inbox.qsize()):
                self._inbox.get_nowait()()

    def _leave(self) -> None:
        if member := self._member:
            member.pool.close()
            self._wait(0)
            member.record()
            member.leave()
            self._member = None


def main(settings: Settings) -> None:
    Triggerer(settings).run()
