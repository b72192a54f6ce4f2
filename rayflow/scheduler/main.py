"""The scheduler process: stand by, lead, and lead again after an outage."""

import gc
import logging
import signal
import sys
import threading
from datetime import UTC, datetime

from rayflow.executors import Executor, open_executors
from rayflow.model.errors import UnavailableError
from rayflow.model.protocol.cluster import NodeConfig
from rayflow.scheduler.election import lease_seconds, wait_for_lease
from rayflow.scheduler.error_boundary import RunFaultError
from rayflow.scheduler.leader import Leader
from rayflow.scheduler.retention import applying_retention
from rayflow.settings import Settings
from rayflow.storage.files import Storage
from rayflow.store.coordination import lease, outbox
from rayflow.store.db import dialects
from rayflow.store.db.database import OUTAGES, open_database
from rayflow.store.db.installation import get_installation
from rayflow.store.runs import live

log = logging.getLogger(__name__)

RECONNECT_SECONDS = 0.5
# A pass waits this long for the thread of large steps, after each of its waits for the database.
SWITCH_SECONDS = 0.001


class Scheduler:
    """Holds the executors, and makes a `Leader` each time that it wins the lease."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._database = open_database(settings)
        self._stopping = threading.Event()
        self._leader: Leader | None = None
        self._executors: dict[str, Executor] = {}
        # Known only of a scheduler that stops while it leads.
        self._is_idle = False

    def run(self) -> None:
        self._handle_signals()
        self._database.watch(outbox.SCHEDULER_CHANNEL, self._wake)
        is_connected = True
        while not self._stopping.is_set():
            try:
                # A standby too, so that taking over costs it no time.
                if not self._executors:
                    self._open_executors()
                if generation := wait_for_lease(self._database, self._settings, self._stopping):
                    is_connected = True
                    self._lead(generation)
            except lease.LeaseLostError:
                log.warning("Another scheduler has taken over")
            except OUTAGES as error:
                if is_connected:
                    log.warning("Lost the database, and will keep trying. Running tasks go on. %s", error.orig)
                is_connected = False
                self._stopping.wait(RECONNECT_SECONDS)
            except UnavailableError as error:
                if is_connected:
                    log.warning("%s. The scheduler will keep trying.", error)
                is_connected = False
                self._stopping.wait(RECONNECT_SECONDS)
            self._leader = None
        for executor in self._executors.values():
            executor.close(is_idle=self._is_idle)

    def _lead(self, generation: int) -> None:
        with self._database.engine.connect() as conn:
            # The leader's short limits must not go back to the pool with it.
            conn.detach()
            with conn.begin():
                dialects.limit_idle_transactions(conn, lease_seconds(self._settings))
            leader = self._leader = Leader(self._settings, self._database, conn, self._executors, generation)
            log.info("Leading, with %s", " and ".join(self._executors))
            try:
                with applying_retention(self._settings):
                    leader.lead(self._stopping.is_set)
            except RunFaultError as fault:
                log.exception("Failing run number %d, and restarting without it", fault.run_id)
                with self._database.write() as own:
                    lease.renew(own, generation)
                    live.abandon(own, fault.run_id, str(fault), datetime.now(UTC))
                return
            leader.manager.end_idle_workers()
            self._is_idle = leader.manager.is_idle
            # Before a standby can take over and start workers of its own.
            if self._is_idle:
                for executor in self._executors.values():
                    executor.end_all()
            with conn.begin():
                lease.give_up(conn, generation)

    def _open_executors(self) -> None:
        with self._database.read() as conn:
            name = get_installation(conn).name
        config = NodeConfig(name, self._settings.storage_url, self._settings.execution_api_url)
        if self._settings.ray.address:
            Storage(config.storage_url).write(config.storage_marker, [b""])
        self._executors = open_executors(self._settings, config)
        # Full collections would otherwise walk every imported module, in the middle of a pass.
        gc.freeze()

    def _handle_signals(self) -> None:
        def stop(*_: object) -> None:
            self._stopping.set()
            self._wake()

        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGINT, stop)

    def _wake(self) -> None:
        if leader := self._leader:
            leader.wake()


def main(settings: Settings) -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
    Scheduler(settings).run()
