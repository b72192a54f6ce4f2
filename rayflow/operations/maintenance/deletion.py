"""Deleting runs and DAGs."""

from collections.abc import Sequence

from rayflow.model.bundles import DEPLOYED, SUBMITTED, split_key
from rayflow.model.errors import ConflictError
from rayflow.operations.lookups import find_dag, find_run
from rayflow.operations.monitoring import usage
from rayflow.store import retention
from rayflow.store.coordination import heartbeats
from rayflow.store.db import dialects
from rayflow.store.db.database import Connection
from rayflow.store.definitions import dag_files, dags


def delete_run(conn: Connection, dag_id: str, run_id: str) -> None:
    find_run(conn, dag_id, run_id)
    _delete_runs(conn, dag_id, run_id)


def delete_dag(conn: Connection, dag_id: str) -> None:
    # Its history goes first, since every parse and submission waits for the next lock.
    _delete_runs(conn, dag_id, None)
    heartbeats.lock(conn, "dag_processor")
    file = find_dag(conn, dag_id).file
    # This locks its row, so that the scheduler makes no run meanwhile.
    dags.set_paused(conn, dag_id, True)
    _delete_runs(conn, dag_id, None)
    retention.delete_dag(conn, dag_id)
    if split_key(file)[0] in (SUBMITTED, DEPLOYED):
        dag_files.remove_files(conn, [file])


def _delete_runs(conn: Connection, dag_id: str, run_id: str | None) -> None:
    ids = retention.lock_runs(conn, dag_id, run_id)
    if running := retention.running_run(conn, dag_id, run_id):
        raise ConflictError(f"The run {running!r} of {dag_id!r} is running. Mark it failed first, or let it end.")
    delete_ended_runs(conn, ids)


def delete_ended_runs(conn: Connection, ids: Sequence[int]) -> None:
    """Delete runs that are locked and have nothing running, with all their rows."""
    usage.keep_gpu_usage(conn, ids)
    origins = retention.reused_runs(conn, ids)
    retention.delete_runs(conn, ids)
    _delete_remains(conn, ids)
    # Of a run that was deleted before, what only these still showed.
    _delete_remains(conn, retention.claim_remains(conn, len(origins), origins))


def _delete_remains(conn: Connection, ids: Sequence[int]) -> None:
    for some in dialects.chunks(ids):
        while not retention.delete_remains(conn, some, dialects.LARGEST_WRITE):
            pass
