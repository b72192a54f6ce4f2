"""Applying `[retention] days`, for as long as this scheduler leads.

It has a process of its own, since listing a large storage would take the leader's memory and its turns at the GIL.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

from rayflow.model.errors import RayflowError
from rayflow.model.phrases import counted
from rayflow.settings import Settings
from rayflow.store.db.database import OUTAGES, Database

log = logging.getLogger(__name__)

ROUND_SECONDS = 10
RESTART_SECONDS = 60
# A sweep reads all records and lists all files. One follows each deletion of runs, or else comes after this long.
SWEEP_SECONDS = 3600
# However large the installation, sweeps take at most a hundredth of the time, or are a day apart.
RESTS_FOR_EACH_SWEEP, LONGEST_REST = 100, 24 * 3600
# No history is older, and a date much further back could not be written.
MOST_DAYS = 365_000


class Retention:
    def __init__(self, database: Database, settings: Settings, days: float) -> None:
        # Only here, so that the scheduler itself does not load them.
        from rayflow.operations.maintenance.history import HistoryCleaner

        self._database, self._settings, self._period = database, settings, timedelta(days=min(days, MOST_DAYS))
        self._cleaner = HistoryCleaner(database)
        self._sweep_due_at = self._rests_until = time.monotonic()
        self._unswept_runs = 0

    def apply(self) -> None:
        """Delete the runs that have become old and, if it is time, the records and files that nothing uses."""
        before = datetime.now(UTC) - self._period
        self._unswept_runs += self._cleaner.delete_runs(before)
        began = time.monotonic()
        if began < self._rests_until or not (self._unswept_runs or began >= self._sweep_due_at):
            return
        try:
            self._sweep(before)
        finally:
            ended = time.monotonic()
            self._rests_until = ended + min(RESTS_FOR_EACH_SWEEP * (ended - began), LONGEST_REST)
            self._sweep_due_at, self._unswept_runs = ended + SWEEP_SECONDS, 0

    def _sweep(self, before: datetime) -> None:
        from rayflow.operations.maintenance.storage_gc import StorageCollector

        records = sum(self._cleaner.delete_records(before).values())
        collected = StorageCollector(self._database, self._settings, dry_run=False).collect(cache_before=None)
        counts = {"run": self._unswept_runs, "record": records, "file": sum(one.files for one in collected)}
        if any(counts.values()):
            log.info("Deleted %s", ", ".join(counted(count, noun) for noun, count in counts.items()))


@contextmanager
def applying_retention(settings: Settings) -> Iterator[None]:
    """Keep the process running within the block, if retention is configured."""
    if settings.retention.days is None:
        yield
        return
    # The process ends once nobody holds the other end of this pipe, so also if the scheduler is killed.
    theirs, ours = os.pipe()
    is_over = threading.Event()

    def keep_running() -> None:
        # Its own session keeps Ctrl-C from reaching it.
        command = [sys.executable, "-P", "-m", __name__, str(theirs)]
        while not is_over.is_set():
            ended = subprocess.run(command, input=pickle.dumps(settings), pass_fds=[theirs], start_new_session=True)
            if not is_over.is_set():
                log.warning("The process for retention ended with status %d, and will be restarted", ended.returncode)
            is_over.wait(RESTART_SECONDS)
        os.close(theirs)

    threading.Thread(target=keep_running, name="retention", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
        os.close(ours)


def _end_with_scheduler(pipe: int) -> None:
    os.read(pipe, 1)
    # Not at once, so that it withdraws its notice of removal.
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _main(pipe: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    threading.Thread(target=_end_with_scheduler, args=[pipe], daemon=True).start()
    logging.basicConfig(format="%(asctime)s %(levelname)s rayflow.retention: %(message)s", datefmt="%F %T")
    log.setLevel(logging.INFO)
    settings = pickle.load(sys.stdin.buffer)
    retention = Retention(Database(settings.database_url), settings, settings.retention.days)
    while True:
        try:
            # The scheduler reports these itself.
            with suppress(*OUTAGES):
                retention.apply()
        except RayflowError as error:
            log.warning("%s", error)
        except Exception:
            log.exception("Cannot delete old history")
        time.sleep(ROUND_SECONDS)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
