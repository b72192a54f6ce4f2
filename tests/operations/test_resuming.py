"""What it costs the database to find one task instance's result in a wide map of an earlier run."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from sqlalchemy import insert, text, update

from rayflow.model.protocol.resume import stored_key
from rayflow.model.states import TaskState
from rayflow.operations.runs import resuming
from rayflow.store.db import schema
from tests.core.harness import task
from tests.scheduler.harness import DAY_1, Scheduler

WIDTH, ASKER, INDEX = 2000, 1, 1500
ROWS_READ = text("SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FROM pg_stat_xact_user_tables")


def add_map(conn, run, task_id, keys):
    """The attempt at each index has the index as its record."""
    first = 1000 + (conn.scalar(text("SELECT max(id) FROM attempt")) or 0)
    instances, attempts = [], []
    for index, key in enumerate(keys):
        both = {"run": run, "task_id": task_id, "map_index": index, "state": TaskState.SUCCESS, "try_number": 1}
        instances.append(both | {"attempt_id": first + index, "max_tries": 0, "clears": 0, "reruns": 0})
        own = {"id": first + index, "resume_key": stored_key(run, task_id, key), "resume_record": str(index)}
        attempts.append(both | own | {"snapshot_id": "", "queued_at": DAY_1, "end_date": DAY_1})
    conn.execute(insert(schema.task_instance), instances)
    conn.execute(insert(schema.attempt), attempts)


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
@pytest.mark.parametrize("has_old_statistics", [False, True])
def test_an_instance_reads_a_few_rows_however_wide_its_map_is(database, tmp_path, has_old_statistics):
    scheduler = Scheduler(database, tmp_path, None)
    scheduler.deploy("d", task("a"))
    unrelated, earlier, later = (scheduler.launch("d", run_id=name) for name in ("unrelated", "earlier", "later"))
    scheduler.close()
    distinct = [f"item {index}" for index in range(WIDTH)]
    with database.write() as conn:
        add_map(conn, unrelated.id, "distinct", distinct)
        if has_old_statistics:
            conn.execute(text("ANALYZE"))
        add_map(conn, earlier.id, "distinct", distinct)
        add_map(conn, earlier.id, "equal", ["item"] * WIDTH)
        conn.execute(update(schema.dag_run).filter_by(id=later.id).values(resumed_from="earlier"))
        asker = {"id": ASKER, "run": later.id, "task_id": "", "map_index": INDEX, "try_number": 1}
        conn.execute(insert(schema.attempt).values(**asker, state=TaskState.RUNNING, snapshot_id="", queued_at=DAY_1))
        # Postgres counts the rows that one transaction reads.
        within = SimpleNamespace(read=lambda: nullcontext(conn), write=lambda: nullcontext(conn))
        for task_id, key, records in [
            ("distinct", f"item {INDEX}", [str(INDEX)]),
            ("distinct", "item 1900", ["1900"]),
            ("distinct", "a changed task", None),
            ("equal", "item", [str(INDEX)]),
        ]:
            conn.execute(update(schema.attempt).filter_by(id=ASKER).values(task_id=task_id))
            before = conn.scalar(ROWS_READ)
            (found,) = resuming.earlier_runs(within, ASKER, key)
            assert (found.result and found.result.records) == records
            assert conn.scalar(ROWS_READ) - before < 30, key
