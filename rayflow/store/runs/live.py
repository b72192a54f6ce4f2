"""Loading live runs into the core's objects, and saving what the core has changed."""

import sys
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import chain
from typing import Any

from sqlalchemy import Connection, Engine, Executable, bindparam, case, delete, func, literal, select, tuple_, update

from rayflow.core import budget
from rayflow.core.changes import Changes
from rayflow.core.runs.graph import Graph
from rayflow.core.runs.kept_values import LARGEST_KEPT, MOST_KEPT
from rayflow.core.runs.run import Run
from rayflow.model.rows import CHARACTERS_IN_A_ROW, AttemptRow, InstanceRow, RunHead, RunRow
from rayflow.model.states import FINISHED, RunState, TaskState
from rayflow.store.assets import asset_events
from rayflow.store.coordination import lease, outbox
from rayflow.store.db import dialects
from rayflow.store.db.dialects import chunks
from rayflow.store.db.schema import (
    attempt,
    child_instance,
    child_task,
    dag_run,
    question,
    task_instance,
    trigger,
    xcom,
)
from rayflow.store.runs import children, metrics, xcoms

ROWS_IN_A_PAGE = 10_000


def highest_attempt_id(conn: Connection) -> int:
    return conn.scalar(select(func.max(attempt.c.id))) or 0


def live_run_ids(conn: Connection) -> list[int]:
    """Return the runs that have not ended, or that still have a deadline ahead, or an attempt or a callback out."""
    unfinished = select(dag_run.c.id).where(dag_run.c.end_date.is_(None))
    with_deadline = select(dag_run.c.id).where(dag_run.c.deadline_at.is_not(None))
    return list(
        conn.scalars(unfinished.union(with_deadline, select(attempt.c.run).where(attempt.c.end_date.is_(None))))
    )


def run_rows(conn: Connection, ids: Collection[int], *, lock: bool = False) -> list[RunRow]:
    query = select(dag_run).order_by(dag_run.c.id)
    if lock:
        query = query.with_for_update(key_share=True)
    found = (conn.execute(query.where(dag_run.c.id.in_(some))) for some in chunks(sorted(ids)))
    return [RunRow(**row._asdict()) for row in chain.from_iterable(found)]


def run_heads(conn: Connection, ids: Collection[int]) -> dict[int, RunHead]:
    query = _heads_query(conn.engine)
    found = (conn.execute(query, {"ids": some, "most": budget.ROWS + 1}) for some in chunks(sorted(ids)))
    return {row.id: RunHead(*row) for row in chain.from_iterable(found)}


@lru_cache(4)
def _heads_query(engine: Engine) -> Executable:
    run = dag_run.c
    own = select(literal(1)).where(task_instance.c.run == run.id).correlate(dag_run)
    # In the index's order. Once one run has most of the rows, Postgres may otherwise scan the table for each.
    some = own.order_by(*task_instance.primary_key).limit(bindparam("most"))
    instances = select(func.count()).select_from(some.subquery()).scalar_subquery()
    size = instances + dialects.size_of(engine, run.conf) // CHARACTERS_IN_A_ROW
    has_attempts = select(attempt.c.id).where(attempt.c.run == run.id, attempt.c.end_date.is_(None)).exists()
    plain = (run[name] for name in RunHead.__struct_fields__ if name in run)
    return select(*plain, size, has_attempts).where(run.id.in_(bindparam("ids", expanding=True)))


def revisions(conn: Connection, ids: Sequence[int], *, lock: bool = False) -> dict[int, int]:
    """Return runs' revisions by id. With `lock`, lock them, and leave out those that someone else has locked."""
    query = select(dag_run.c.id, dag_run.c.revision)
    if lock:
        query = query.with_for_update(key_share=True, skip_locked=True)
    return {id: revision for some in chunks(ids) for id, revision in conn.execute(query.where(dag_run.c.id.in_(some)))}


def locked_runs(conn: Connection, ids: Sequence[int]) -> set[int]:
    return set(revisions(conn, list(set(ids) - revisions(conn, ids, lock=True).keys())))


def unfinished_attempts(conn: Connection, run_ids: Sequence[int]) -> dict[int, list[AttemptRow]]:
    rows = defaultdict(list)
    for some in chunks(run_ids):
        query = select(attempt).where(attempt.c.run.in_(some), attempt.c.end_date.is_(None)).order_by(attempt.c.id)
        for row in conn.execute(query):
            rows[row.run].append(AttemptRow(*row))
    return rows


def instance_rows(conn: Connection, run_ids: Sequence[int]) -> dict[int, list[InstanceRow]]:
    rows, key = defaultdict(list), tuple_(*task_instance.primary_key)
    query = select(task_instance).order_by(*task_instance.primary_key).limit(ROWS_IN_A_PAGE)
    for some in chunks(sorted(run_ids)):
        page = conn.execute(query.where(task_instance.c.run.in_(some))).all()
        while page:
            for run_id, task_id, *fields in page:
                rows[run_id].append(InstanceRow(run_id, sys.intern(task_id), *fields))
            if len(page) < ROWS_IN_A_PAGE:
                break
            # As a filter: beside an index condition on the run, the comparison of keys would not be one.
            later = key > tuple_(*page[-1][:3]), (task_instance.c.run + 0).in_(some), task_instance.c.run <= some[-1]
            page = conn.execute(query.where(*later)).all()
    return rows


def load_runs(conn: Connection, wanted: Sequence[tuple[RunRow, Graph, Sequence[AttemptRow]]]) -> list[Run]:
    instances = instance_rows(conn, [row.id for row, _, _ in wanted])
    runs = [with_children(conn, row, graph, instances[row.id], attempts) for row, graph, attempts in wanted]
    for run in runs:
        load_values(conn, run)
    return runs


def with_children(
    conn: Connection, row: RunRow, graph: Graph, instances: Sequence[InstanceRow], attempts: Sequence[AttemptRow]
) -> Run:
    """Put a run together from its rows, and read its child tasks if it may have any."""
    if all(instance.task_id in graph.tasks for instance in instances):
        return Run(row, graph, instances, attempts)
    graph = graph.with_children(children.tasks_of(conn, [row.id]).get(row.id, ()))
    return Run(row, graph, instances, attempts, children.rows_of(conn, row.id))


def load_values(conn: Connection, run: Run) -> None:
    """Load the XComs that a run's tasks are known to need. Data is loaded only up to the size that a run keeps."""
    if not any(instance.attempt_id for instance in run.instances()):
        return
    needed = [(task_id, key) for task_id, node in run.task_runs.items() for key in node.values]
    size = dialects.size_of(conn, xcom.c.data)
    so_far = func.sum(case((size <= LARGEST_KEPT, size), else_=0)).over(rows=(None, 0))
    small_data = case(((size <= LARGEST_KEPT) & (so_far <= MOST_KEPT), xcom.c.data))
    query = select(xcom.c.task_id, xcom.c.key, xcom.c.map_index, small_data, xcom.c.length).where(xcoms.IS_CURRENT)
    for some in chunks(needed):
        wanted = (xcom.c.task_id.in_({task_id for task_id, _ in some}), xcom.c.key.in_({key for _, key in some}))
        for task_id, key, index, data, length in conn.execute(query.where(xcom.c.run == run.row.id, *wanted)):
            if (kept := run.task_runs[task_id].values.get(key)) is not None:
                kept.keep(index, data, length)


def guard(conn: Connection, generation: int, revisions: Mapping[int, int]) -> list[int]:
    """Lock the lease and the runs. Return those that are not as the leader knows them, or that others have locked."""
    found = dialects.lock_runs(conn, generation, list(revisions)) if revisions else {}
    if not found:
        lease.renew(conn, generation)
    return [run_id for run_id, revision in revisions.items() if found.get(run_id) != revision]


def save(conn: Connection, changes: Changes) -> None:
    dialects.delete_of_instances(conn, task_instance, changes.deleted_instances)
    instances = list(changes.instances.values())
    if changes.deleted_values:
        # Their instances go first, to wait for any attempt that is storing values through the API server.
        dialects.upsert(conn, (task_instance, instances))
        dialects.delete_of_instances(conn, xcom, changes.deleted_values)
        instances = []
    for table, all_ids in ((attempt, changes.deleted_attempts), (trigger, list(changes.deleted_triggers))):
        for ids in chunks(all_ids):
            conn.execute(delete(table).where(table.c.id.in_(ids)))
    dialects.upsert(
        conn,
        (dag_run, list(changes.runs.values())),
        (task_instance, instances),
        (attempt, list(changes.attempts.values())),
        (xcom, [row for rows in changes.values.values() for row in rows.values()]),
        (trigger, list(changes.triggers.values())),
        (child_task, list(changes.child_tasks.values())),
        (child_instance, list(changes.children.values())),
        (question, changes.questions),
    )
    metrics.save_rows(conn, changes.metrics)
    if changes.asset_updates:
        asset_events.record(conn, changes.asset_updates, changes.now)
    if changes.triggers or changes.deleted_triggers:
        dialects.notify(conn, outbox.TRIGGERS_CHANNEL)
    if any(run.end_date for run in changes.runs.values()):
        dialects.notify(conn, outbox.RUNS_CHANNEL)


def change_runs(conn: Connection, ids: Sequence[int], **values: Any) -> None:
    """Set columns in which the core has no part. This locks the runs, and has the scheduler read them again."""
    for some in chunks(ids):
        conn.execute(update(dag_run).where(dag_run.c.id.in_(some)).values(**values, revision=dag_run.c.revision + 1))
    outbox.send(conn, outbox.Subject.RUN, ids)


def abandon(conn: Connection, run_id: int, reason: str, now: datetime) -> None:
    """Fail a run without the core. The next leader ends whatever workers its attempts have."""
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
    dialects.notify(conn, outbox.RUNS_CHANNEL)
