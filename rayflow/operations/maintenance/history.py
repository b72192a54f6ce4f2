"""Deleting old history, for `db clean` and for retention."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

from rayflow.operations.lookups import find_dag
from rayflow.operations.monitoring import usage
from rayflow.store import retention
from rayflow.store.db import dialects
from rayflow.store.db.database import Connection, Database
from rayflow.store.definitions import commits

RUNS_IN_A_STEP = 100
# Fewer for records, since deleting one may cascade.
ROWS_IN_A_STEP, RECORDS_IN_A_STEP = 2000, 200
# On SQLite each step holds the only write lock, and whoever has waited long for that looks only every 0.1 s.
RESTS_FOR_EACH_STEP = 2


class HistoryCleaner:
    """Deletes in short transactions, whatever the size of a run, and rests after each so that others get their turn.

    It can be stopped at any moment, and several can work at once.
    """

    def __init__(self, database: Database, rest: Callable[[float], object] = time.sleep) -> None:
        self._database, self._rest = database, rest

    def count_runs(self, before: datetime, dag_ids: Collection[str] = ()) -> int:
        return sum(map(len, self._old_runs(before, dag_ids)))

    def delete_runs(self, before: datetime, dag_ids: Collection[str] = ()) -> int:
        """Delete the runs that ended before a date and that nothing needs, and return their number."""
        self.delete_remains()
        count = 0
        for found in self._old_runs(before, dag_ids):
            with self._step() as conn:
                # Someone may have cleared one since.
                ids = retention.deletable_runs(conn, found, before, datetime.now(UTC), lock=True)
                usage.keep_gpu_usage(conn, ids)
                retention.delete_runs(conn, ids)
            count += len(ids)
            self.delete_remains()
        return count

    def delete_remains(self) -> None:
        """Delete the task instances, attempts, values and metrics of the runs that are gone."""
        while True:
            # Reading takes no lock, and there is usually nothing.
            with self._database.read() as conn:
                if not retention.has_remains(conn):
                    return
            with self._step() as conn:
                if not (ids := retention.claim_remains(conn, RUNS_IN_A_STEP)):
                    return
                retention.delete_remains(conn, ids, ROWS_IN_A_STEP)

    def delete_records(self, before: datetime) -> dict[str, int]:
        """Delete old rows that belong to no run, and return their number by table."""
        counts = {}
        for records in retention.old_records(before):
            with self._database.read() as conn:
                ids = records.find(conn)
            counts[records.table.name] = 0
            for some in dialects.chunks(ids, RECORDS_IN_A_STEP):
                with self._step() as conn:
                    counts[records.table.name] += records.delete(conn, some)
        with self._step() as conn:
            commits.delete_unused(conn, before)
        counts["kept_state"], deleted = 0, ROWS_IN_A_STEP
        while deleted == ROWS_IN_A_STEP:
            with self._step() as conn:
                deleted = retention.delete_expired_state(conn, datetime.now(UTC), ROWS_IN_A_STEP)
            counts["kept_state"] += deleted
        return counts

    def _old_runs(self, before: datetime, dag_ids: Collection[str]) -> Iterator[Sequence[int]]:
        with self._database.read() as conn:
            for dag_id in dag_ids:
                find_dag(conn, dag_id)
        last = None
        while True:
            with self._database.read() as conn:
                if not (page := retention.ended_runs(conn, before, dag_ids, last, RUNS_IN_A_STEP)):
                    return
                ids = retention.deletable_runs(conn, [row.id for row in page], before, datetime.now(UTC))
            last = page[-1]
            if ids:
                yield ids

    @contextmanager
    def _step(self) -> Iterator[Connection]:
        began = time.monotonic()
        with self._database.write() as conn:
            yield conn
        self._rest(RESTS_FOR_EACH_STEP * (time.monotonic() - began))
