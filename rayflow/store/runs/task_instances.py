"""Reading task instances and their tries."""

from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, cast

from sqlalchemy import Connection, Text, and_, func, literal, null, select

from rayflow.core.changes import InstanceKey
from rayflow.model.access import Reach
from rayflow.model.api.selection import Selection
from rayflow.model.protocol.task_queries import RunFilter, SeenInstance
from rayflow.model.states import TaskState
from rayflow.store.db.database import Database
from rayflow.store.db.dialects import CHUNK, among, chunks
from rayflow.store.db.paging import Fields, Page, Record, fetch_page, pages_by_key, seconds_between
from rayflow.store.db.schema import (
    attempt,
    child_instance,
    child_task,
    dag,
    dag_run,
    dag_version,
    task_instance,
    trigger,
)
from rayflow.store.definitions.versions import VERSION_COLUMNS
from rayflow.store.runs.dag_runs import matching

instance, run = task_instance.c, dag_run.c

_WITH_RUN = task_instance.join(dag_run, run.id == instance.run).join(dag_version, dag_version.c.id == run.version_id)
_SHARED = (
    *(run[name] for name in ("dag_id", "run_id", "logical_date", "run_after", "version_id", "team")),
    *(instance[name] for name in ("run", "task_id", "map_index", "max_tries", "map_label", "reason", "note")),
    instance.was_stopped,
    *child_instance.c["parent_task_id", "parent_map_index"],
    *(attempt.c[name] for name in ("queued_at", "host", "executor", "cause", "error", "rendered", "cache_reason")),
    *(trigger.c[name].label(f"trigger_{name}") for name in ("id", "classpath", "created_at", "owner")),
    *VERSION_COLUMNS,
)
_AS_CHILD = and_(*(child_instance.c[name] == instance[name] for name in ("run", "task_id", "map_index")))
_ITS_WAIT = trigger.c.id == attempt.c.id
# What a try has of its own, and an instance has of its latest.
_PROGRESS = ("state", "try_number", "start_date", "end_date")
_INSTANCES = select(*_SHARED, *(instance[name] for name in _PROGRESS)).select_from(
    _WITH_RUN.outerjoin(attempt, attempt.c.id == instance.attempt_id)
    .outerjoin(trigger, _ITS_WAIT)
    .outerjoin(child_instance, _AS_CHILD)
)
_FIELDS: Fields = {
    "dag_id": run.dag_id,
    "run_id": run.run_id,
    "logical_date": run.logical_date,
    "run_after": run.run_after,
    "id": instance.run,
    "dag_run_id": run.run_id,
    "duration": seconds_between(instance.start_date, instance.end_date),
    "executor": attempt.c.executor,
    "version_number": dag_version.c.number,
    "task_and_label": instance.task_id + " " + func.coalesce(instance.map_label, ""),
    "version_and_task": run.version_id.cast(Text) + "/" + instance.task_id,
    **{name: child_instance.c[name] for name in ("parent_task_id", "parent_map_index")},
    **{name: instance[name] for name in ("task_id", "map_index", *_PROGRESS)},
}


def list_instances(conn: Connection, selection: Selection) -> Page:
    return fetch_page(conn, _INSTANCES, selection, _FIELDS, list(task_instance.primary_key), whole=task_instance)


def get_instance(conn: Connection, run_row: int, task_id: str, map_index: int) -> Record | None:
    query = _INSTANCES.where(instance.run == run_row, instance.task_id == task_id, instance.map_index == map_index)
    return conn.execute(query).first()


def instances_of(database: Database, run_row: int) -> Iterator[Sequence[Record]]:
    key = instance.task_id, instance.map_index
    return pages_by_key(database, select(*key, *instance[_PROGRESS]).where(instance.run == run_row), key)


def attempts_of(conn: Connection, run_row: int, task_id: str, map_index: int, rank: int = 0) -> Sequence[Record]:
    """Return a task instance as each of its attempts had it, oldest first. Attempts that ran only callbacks are left
    out.
    """
    belongs = (attempt.c.run == instance.run) & (attempt.c.task_id == instance.task_id)
    shared = (dag_version.c.id.label("version_id") if one is run.version_id else one for one in _SHARED)
    query = (
        select(attempt.c.id, *shared, *(attempt.c[name] for name in _PROGRESS))
        .select_from(task_instance.join(dag_run, run.id == instance.run))
        .join(attempt, belongs & (attempt.c.map_index == instance.map_index))
        .join(dag_version, dag_version.c.id == attempt.c.version_id)
        .outerjoin(trigger, _ITS_WAIT)
        .outerjoin(child_instance, _AS_CHILD)
        .where(instance.run == run_row, instance.task_id == task_id, instance.map_index == map_index)
        .where(attempt.c.callback.is_(None), func.coalesce(attempt.c.rank, 0) == rank)
    )
    return conn.execute(query.order_by(attempt.c.try_number, attempt.c.id)).all()


def is_awaited(conn: Connection, own: Record, attempt_id: int) -> bool:
    """Whether an attempt, as `unfinished_attempt` gave it, is still the one that its task instance waits for.

    It stays so until the transaction ends. Locking the run for that would have the scheduler read it all again.
    """
    query = select(instance.state).filter_by(**own._asdict(), attempt_id=attempt_id).with_for_update(read=True)
    return conn.scalar(query) in (TaskState.QUEUED, TaskState.RUNNING)


def count_live(conn: Connection, states: Sequence[TaskState]) -> Sequence[Record]:
    """Count task instances by version, task id, state and a child task's run, over the runs that have not ended.

    Each row ends in the GPUs of their latest attempts.
    """
    groups = (run.version_id, instance.task_id, instance.state, child_task.c.run)
    query = select(*groups, func.count(), func.sum(attempt.c.gpus))
    query = query.join_from(dag_run, task_instance, run.id == instance.run)
    query = query.outerjoin(attempt, attempt.c.id == instance.attempt_id)
    query = query.outerjoin(child_task, (child_task.c.run == run.id) & (child_task.c.task_id == instance.task_id))
    return conn.execute(query.where(run.end_date.is_(None), instance.state.in_(states)).group_by(*groups)).all()


def rendered_fields(conn: Connection, run_row: int, task_id: str) -> list[str]:
    """Return the rendered fields of the latest attempt of each of a task's instances."""
    query = select(attempt.c.rendered).join_from(task_instance, attempt, attempt.c.id == instance.attempt_id)
    return list(filter(None, conn.scalars(query.where(instance.run == run_row, instance.task_id == task_id))))


def instances_at(conn: Connection, keys: Sequence[InstanceKey]) -> list[Record]:
    """Return task instances in the order of their keys. In a preview, some may have no row yet."""
    indexes = {key[2] for key in keys}
    # Postgres may take a list of indexes for a filter, and would then read the whole map for each part of it.
    in_range = _INSTANCES.where(instance.map_index.between(min(indexes, default=0), max(indexes, default=0)))
    queries = (in_range.where(instance.run.in_(some)) for some in chunks(list({key[0] for key in keys})))
    wanted = ((instance.task_id, {key[1] for key in keys}), (instance.map_index, indexes))
    narrowed = (query.where(*(column.in_(some) for column, some in wanted if len(some) < CHUNK)) for query in queries)
    found = {(row.run, row.task_id, row.map_index): row for query in narrowed for row in conn.execute(query)}
    new = [key for key in keys if key not in found]
    found.update(zip(new, _instances_to_be(conn, new), strict=True))
    return [found[key] for key in keys]


def _instances_to_be(conn: Connection, keys: Sequence[InstanceKey]) -> list[Record]:
    """Stand-ins for instances that moving their runs to the DAG's latest version would add."""
    known: dict[str, Any] = {
        "run": run.id,
        "version_id": dag.c.version_id,
        "try_number": literal(0),
        "max_tries": literal(0),
    }
    known |= {
        column.name: column
        for column in (*run["dag_id", "run_id", "logical_date", "run_after", "team"], *VERSION_COLUMNS)
    }
    names = _INSTANCES.selected_columns.keys()
    query = select(*(known.get(name, null()).label(name) for name in names))
    query = query.select_from(dag_run.join(dag).join(dag_version, dag_version.c.id == dag.c.version_id))
    ids = chunks(list({key[0] for key in keys}))
    runs = {row.run: row._asdict() for some in ids for row in conn.execute(query.where(run.id.in_(some)))}
    made = (SimpleNamespace(**runs[row] | {"task_id": task_id, "map_index": index}) for row, task_id, index in keys)
    return cast(list[Record], list(made))


def state_pages(
    database: Database, wanted: RunFilter, reach: Reach, task_ids: Collection[str] | None
) -> Iterator[list[SeenInstance]]:
    """Yield the states of the task instances that a task asks for, in pages."""
    key = instance.run, instance.task_id, instance.map_index
    query = select(run.run_id, *key, instance.state)
    query = query.join_from(dag_run, task_instance, instance.run == run.id).where(*matching(wanted, reach))
    queries = [query] if task_ids is None else [query.where(instance.task_id.in_(some)) for some in chunks([*task_ids])]
    for query in queries:
        for rows in pages_by_key(database, query, key):
            yield [SeenInstance(run_id, *rest) for run_id, _, *rest in rows]


def task_counts(conn: Connection, run_row: int, task_ids: Collection[str] | None = None) -> Sequence[Record]:
    """Count a run's instances by task id and state. Each row ends in a sum of try numbers, which a retry changes."""
    query = select(instance.task_id, instance.state, func.count(), func.sum(instance.try_number))
    if task_ids is not None:
        query = query.where(among(conn, instance.task_id, task_ids))
    return conn.execute(query.where(instance.run == run_row).group_by(instance.task_id, instance.state)).all()


def count_live_by_dag(conn: Connection) -> Sequence[Record]:
    query = select(run.dag_id, instance.state, func.count()).join_from(dag_run, task_instance, run.id == instance.run)
    return conn.execute(query.where(run.end_date.is_(None)).group_by(run.dag_id, instance.state)).all()


def first_failure(conn: Connection, run_row: int) -> Record | None:
    """Return the task id and map index of the first instance of a run that failed. Child tasks fail no run."""
    children = select(child_task.c.task_id).where(child_task.c.run == run_row)
    query = select(instance.task_id, instance.map_index).where(
        instance.run == run_row, instance.state == TaskState.FAILED, instance.task_id.not_in(children)
    )
    return conn.execute(query.order_by(instance.end_date.nulls_last()).limit(1)).first()


def last_reason(conn: Connection, run_row: int) -> str | None:
    """Return the reason of the instance that ended last, among those of a run that have one."""
    query = select(instance.reason).where(instance.run == run_row, instance.reason.is_not(None))
    reason: str | None = conn.scalar(query.order_by(instance.end_date.desc().nulls_last()).limit(1))
    return reason


def state_counts(conn: Connection, run: int) -> Sequence[Record]:
    """Count a run's instances by task id and state. Each row ends in one of their reasons."""
    groups = (task_instance.c.task_id, task_instance.c.state)
    query = select(*groups, func.count(), func.max(task_instance.c.reason)).where(task_instance.c.run == run)
    return conn.execute(query.group_by(*groups)).all()
