"""Loading runs for the core, and saving what it changed."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from itertools import chain
from typing import Any, TypeVar

from sqlalchemy import Connection, Table, case, delete, func, select, tuple_, update

from rayflow.core.changes import Changes
from rayflow.core.graph import Graph
from rayflow.core.run import Run
from rayflow.core.values import LARGEST_KEPT
from rayflow.model.rows import AttemptRow, InstanceRow, RunRow
from rayflow.model.states import FINISHED, RunState, TaskState
from rayflow.store import asset_events, dialects, lease, signals, xcoms
from rayflow.store.dialects import chunks
from rayflow.store.schema import attempt, dag_run, metric, question, task_instance, trigger, xcom

T = TypeVar("T")


class StaleRunsError(Exception):
    """Someone else has changed or deleted a run since it was loaded."""


def highest_attempt_id(conn: Connection) -> int:
    return conn.scalar(select(func.max(attempt.c.id))) or 0


def live_run_ids(conn: Connection) -> list[int]:
    """Runs that have not ended, or that still have a deadline ahead, or an attempt or a callback out."""
    unfinished = select(dag_run.c.id).where(dag_run.c.end_date.is_(None))
    with_deadline = select(dag_run.c.id).where(dag_run.c.deadline_at.is_not(None))
    return list(
        conn.scalars(unfinished.union(with_deadline, select(attempt.c.run).where(attempt.c.end_date.is_(None))))
    )


def run_rows(conn: Connection, ids: Collection[int], *, lock: bool = False) -> list[RunRow]:
    query = select(dag_run).order_by(dag_run.c.id)
    query = query.with_for_update(key_share=True) if lock else query
    found = (conn.execute(query.where(dag_run.c.id.in_(some))) for some in chunks(sorted(ids)))
    return [RunRow(**row._asdict()) for row in chain.from_iterable(found)]


def unfinished_attempts(conn: Connection, run_ids: Sequence[int]) -> dict[int, list[AttemptRow]]:
    return _by_run(conn, attempt, AttemptRow, run_ids, attempt.c.end_date.is_(None))


def instance_rows(conn: Connection, run_ids: Sequence[int]) -> dict[int, list[InstanceRow]]:
    return _by_run(conn, task_instance, InstanceRow, run_ids)


def load_runs(conn: Connection, wanted: Sequence[tuple[RunRow, Graph, Sequence[AttemptRow]]]) -> list[Run]:
    instances = instance_rows(conn, [row.id for row, _, _ in wanted])
    runs = [Run(row, graph, instances[row.id], attempts) for row, graph, attempts in wanted]
    for run in runs:
        if any(instance.attempt_id for instance in instances[run.row.id]):
            _load_values(conn, run)
    return runs


def _by_run(conn: Connection, table: Table, row_type: type[T], ids: Sequence[int], *where: Any) -> dict[int, list[T]]:
    rows = defaultdict(list)
    for some in chunks(ids):
        query = select(table).where(table.c.run.in_(some), *where).order_by(*table.primary_key)
        for row in conn.execute(query):
            rows[row.run].append(row_type(*row))
    return rows


def _load_values(conn: Connection, run: Run) -> None:
    needed = [(task_id, key) for task_id, node in run.nodes.items() for key in node.values]
    small_data = case((func.length(xcom.c.data) <= LARGEST_KEPT, xcom.c.data))
    query = select(xcom.c.task_id, xcom.c.key, xcom.c.map_index, small_data, xcom.c.length).where(xcoms.IS_CURRENT)
    for some in chunks(needed):
        wanted = (xcom.c.task_id.in_({task_id for task_id, _ in some}), xcom.c.key.in_({key for _, key in some}))
        for task_id, key, index, data, length in conn.execute(query.where(xcom.c.run == run.row.id, *wanted)):
            if (kept := run.nodes[task_id].values.get(key)) is not None:
                kept.keep(index, data, length)


def guard(conn: Connection, generation: int, revisions: Mapping[int, int]) -> None:
    """Lock the lease and the runs, and make sure that they are as the leader knows them."""
    if dialects.lock_runs(conn, generation, list(revisions)) != revisions:
        lease.renew(conn, generation)
        raise StaleRunsError


def save(conn: Connection, changes: Changes) -> None:
    for table, keys in ((task_instance, changes.deleted_instances), (xcom, changes.deleted_values)):
        for some in chunks(keys):
            # The first condition lets SQLite use the index.
            of_runs = table.c.run.in_({key[0] for key in some})
            conn.execute(
                delete(table).where(of_runs, tuple_(table.c.run, table.c.task_id, table.c.map_index).in_(some))
            )
    for table, all_ids in ((attempt, changes.deleted_attempts), (trigger, list(changes.deleted_triggers))):
        for ids in chunks(all_ids):
            conn.execute(delete(table).where(table.c.id.in_(ids)))
    dialects.upsert(
        conn,
        (dag_run, list(changes.runs.values())),
        (task_instance, list(changes.instances.values())),
        (attempt, list(changes.attempts.values())),
        (xcom, [row for rows in changes.values.values() for row in rows.values()]),
        (trigger, list(changes.triggers.values())),
        (question, changes.questions),
        (metric, changes.metrics),
    )
    if changes.asset_updates:
        asset_events.record(conn, changes.asset_updates, changes.now)
    if changes.triggers or changes.deleted_triggers:
        dialects.notify(conn, signals.TRIGGERS_CHANNEL)
    if any(run.end_date for run in changes.runs.values()):
        dialects.notify(conn, signals.RUNS_CHANNEL)


def abandon(conn: Connection, run_id: int, reason: str, now: datetime) -> None:
    """Fail a run without the core. The next leader ends whatever hosts its attempts have."""
    ended = {"state": RunState.FAILED, "end_date": now, "deadline_at": None, "revision": dag_run.c.revision + 1}
    conn.execute(update(dag_run).where(dag_run.c.id == run_id).values(ended))
    is_unfinished = task_instance.c.state.is_(None) | task_instance.c.state.not_in(FINISHED)
    failed = {"state": TaskState.FAILED, "end_date": now}
    conn.execute(
        update(task_instance)
        .where(task_instance.c.run == run_id, is_unfinished)
        .values(failed | {"reason": reason, "due_at": None})
    )
    conn.execute(
        update(attempt).where(attempt.c.run == run_id, attempt.c.end_date.is_(None)).values(failed | {"error": reason})
    )
    conn.execute(delete(trigger).where(trigger.c.run == run_id))
    dialects.notify(conn, signals.RUNS_CHANNEL)
