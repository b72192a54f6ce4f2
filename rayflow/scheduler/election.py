"""Standing by until the lease can be taken."""

import logging
import threading
import time

from rayflow.operations.liveness import is_dead, this_process
from rayflow.settings import Settings
from rayflow.store.coordination import lease
from rayflow.store.db.database import Database

log = logging.getLogger(__name__)

MISSED_BEATS = 4


def lease_seconds(settings: Settings) -> float:
    return MISSED_BEATS * settings.scheduler.scheduler_heartbeat_sec


def wait_for_lease(database: Database, settings: Settings, stopping: threading.Event) -> int | None:
    """Return the generation of the lease once it is ours, or None when told to stop."""
    me = this_process()
    seen, seen_since, has_said = None, 0.0, False
    while not stopping.is_set():
        with database.read() as conn:
            current = lease.read(conn)
        if current != seen:
            seen, seen_since = current, time.monotonic()
        if (
            current.leader in (None, me)
            or is_dead(current.leader)
            or time.monotonic() - seen_since > lease_seconds(settings)
        ):
            with database.write() as conn:
                if generation := lease.take(conn, current, me):
                    return generation
        if not has_said:
            log.info("Standing by, while %s leads", current.leader)
            has_said = True
        stopping.wait(min(settings.scheduler.scheduler_heartbeat_sec / 2, 0.5))
    return None
