"""Reading the attempts that params, metrics and artifacts are shown from.

No large tables are joined here. Just after a sweep their statistics are stale, and a join may take quadratic time.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, func, select

from rayflow.core.changes import InstanceKey
from rayflow.model.states import TaskState
from rayflow.store.db import dialects
from rayflow.store.db.paging import Record
from rayflow.store.db.schema import attempt, child_instance, curve, dag_run, dag_version, task_instance
from rayflow.store.definitions import commits

own, instance = attempt.c, task_instance.c
_KEY = ("run", "task_id", "map_index")


class Instance(NamedTuple):
    state: TaskState | None
    map_label: str | None
    checkpoints_after: int | None
    start_date: datetime | None
    end_date: datetime | None


class Attempt(NamedTuple):
    run: int
    task_id: str
    map_index: int
    id: int
    rank: int | None
    try_number: int
    state: TaskState
    reused: int | None
    instance: Instance

    @property
    def key(self) -> InstanceKey:
        return self.run, self.task_id, self.map_index


# In place of one that has been deleted, as with its run.
GONE = Instance(TaskState.REMOVED, None, None, None, None)


def attempts_of(conn: Connection, run: int, task_id: str, map_index: int | None) -> list[Attempt]:
    """Return a task's attempts, those of one instance together and the oldest first."""

    def conditions(columns: Any) -> list[ColumnElement[bool]]:
        of_task = [columns.run == run, columns.task_id == task_id]
        return of_task if map_index is None else [*of_task, columns.map_index == map_index]

    return [one for one in _attempts(conn, conditions) if one.instance is not GONE]


def attempts_at(conn: Connection, keys: Collection[InstanceKey]) -> list[Attempt]:
    """Return the attempts of some hundreds of task instances, those of one together and the oldest first."""
    if not (wanted := set(keys)):
        return []
    return [one for one in _attempts(conn, lambda columns: _covering(columns, wanted)) if one.key in wanted]


def _covering(columns: Any, keys: Collection[InstanceKey]) -> list[ColumnElement[bool]]:
    """Return conditions that these keys meet, as does any other mix of their parts."""
    return [columns[name].in_(set(values)) for name, values in zip(_KEY, zip(*keys, strict=True), strict=True)]


def _attempts(conn: Connection, conditions: Callable[[Any], list[ColumnElement[bool]]]) -> list[Attempt]:
    rows = conn.execute(select(*own[Attempt._fields[:-1]]).where(*conditions(own), own.callback.is_(None))).all()
    found = conn.execute(select(*instance[*_KEY, *Instance._fields]).where(*conditions(instance)))
    instances = {row[: len(_KEY)]: Instance(*row[len(_KEY) :]) for row in found}
    return [Attempt._make((*row, instances.get(row[: len(_KEY)], GONE))) for row in sorted(map(tuple, rows))]


def parents_at(conn: Connection, keys: Collection[InstanceKey]) -> dict[InstanceKey, tuple[str, int]]:
    """Return the task id and the map index of the parent of each child task among some hundreds of task instances."""
    # A child's id begins with its parent's and a dot.
    if not (wanted := [key for key in keys if "." in key[1]]):
        return {}
    query = select(*child_instance.c[*_KEY, "parent_task_id", "parent_map_index"])
    rows = conn.execute(query.where(*_covering(child_instance.c, wanted)))
    return {row[: len(_KEY)]: row[len(_KEY) :] for row in rows}


def attempts_beside(conn: Connection, attempt_ids: Sequence[int]) -> Iterator[Attempt]:
    """Yield all the attempts of the task instances that have these. Their run may have been deleted."""
    for some in dialects.chunks(attempt_ids, 250):
        yield from attempts_at(conn, [row[:] for row in conn.execute(select(*own[_KEY]).where(own.id.in_(some)))])


def map_indexes(conn: Connection, run: int, task_id: str) -> Sequence[int]:
    query = select(instance.map_index).where(instance.run == run, instance.task_id == task_id, instance.map_index >= 0)
    is_present = instance.state.is_distinct_from(TaskState.REMOVED)
    return conn.scalars(query.where(is_present).order_by(instance.map_index)).all()


def instances_with_metrics(
    conn: Connection, runs: Sequence[int], task_ids: Collection[str], most: int
) -> list[InstanceKey]:
    """Return the task instances that may have metrics, in order but for the newest run first."""
    origin, beside = attempt.alias("origin").c, attempt.alias("beside").c
    # Most hits are of tasks that log nothing. That is plain if their origin was its instance's only attempt.
    attempts = select(func.count()).where(*(beside[name] == origin[name] for name in _KEY)).correlate(origin.id.table)
    is_involved = origin.reused.is_not(None) | _has_curve(origin.id) | (attempts.scalar_subquery() > 1)
    of_origin = select(is_involved).where(origin.id == own.reused).scalar_subquery()
    query = select(*own[_KEY]).where(own.run.in_(runs), _has_curve(own.id) | (own.reused.is_not(None) & of_origin))
    if task_ids:
        query = query.where(own.task_id.in_(task_ids))
    found = conn.execute(query.distinct().order_by(own.run.desc(), own.task_id, own.map_index).limit(most))
    return [row[:] for row in found]


def _has_curve(attempt_id: ColumnElement[int]) -> ColumnElement[bool]:
    return select(func.min(curve.c.name)).where(curve.c.attempt == attempt_id).scalar_subquery().is_not(None)


def records_of(conn: Connection, attempt_ids: Sequence[int]) -> Iterator[Record]:
    query = select(own.id, own.records).where(own.records.is_not(None))
    for some in dialects.chunks(attempt_ids):
        yield from conn.execute(query.where(own.id.in_(some)))


def runs_of(conn: Connection, dag_id: str, run_ids: Collection[str]) -> Sequence[Record]:
    """Return what it takes to choose among a DAG's runs, or those that are named, the newest first."""
    query = select(*dag_run.c["id", "run_id", "tags", "triggered_by", "team"]).where(dag_run.c.dag_id == dag_id)
    if run_ids:
        query = query.where(dialects.among(conn, dag_run.c.run_id, run_ids))
    return conn.execute(query.order_by(dag_run.c.id.desc())).all()


def described_runs(conn: Connection, runs: Collection[int]) -> Iterator[Record]:
    """Yield runs with their conf, their DAG's header and the state of the checkout that their code came from."""
    query = select(
        *dag_run.c["id", "run_id", "tags", "triggered_by", "conf"], dag_version.c.header, *commits.RUN_COLUMNS
    ).join_from(dag_run, dag_version, dag_version.c.id == dag_run.c.version_id)
    for some in dialects.chunks(list(runs), 100):
        yield from conn.execute(query.where(dag_run.c.id.in_(some)))
