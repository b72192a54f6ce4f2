"""Finding the results that a run can take over from another."""

import secrets
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Engine,
    Executable,
    Select,
    Table,
    Text,
    bindparam,
    cast,
    delete,
    func,
    select,
    update,
)

from rayflow.model.protocol.work import Pushed
from rayflow.model.states import FINISHED, RunState, TaskState
from rayflow.store.db import dialects
from rayflow.store.db.paging import Record
from rayflow.store.db.schema import (
    asset_queue,
    attempt,
    connection,
    dag_run,
    installation,
    kept_state,
    task_instance,
    trigger,
    triggerer,
    variable,
    xcom,
)

run, instance, own = dag_run.c, task_instance.c, attempt.c
MOST_CANDIDATES = 50

_RUNS = select(*run["id", "dag_id", "run_id", "run_after", "resumed_from"])
_ITS_INSTANCE = (instance.run == own.run) & (instance.task_id == own.task_id) & (instance.map_index == own.map_index)
# Only a person's mark, or the end of a run, leaves a reason with a success.
_WAS_COMPUTED = (instance.state == TaskState.SUCCESS) & instance.reason.is_(None)


def _equal(table: Table, *names: str) -> list[ColumnElement[bool]]:
    return [table.c[name] == bindparam(name) for name in names]


def _results_query() -> Select[*tuple[Any, ...]]:
    claims = select(kept_state.c.value).where(*_equal(kept_state, "owner"), kept_state.c.key == cast(own.id, Text))
    # Not a join, for which Postgres may read all the task's instances.
    computed_by = select(instance.attempt_id).where(_ITS_INSTANCE, _WAS_COMPUTED).scalar_subquery()
    found = (
        select(*own["id", "map_index", "reused"], claims.scalar_subquery().label("holder"))
        .where(*_equal(attempt, "resume_key"), own.id == computed_by)
        .subquery()
    )
    query = select(found).where(found.c.holder.is_(None) | (found.c.holder == bindparam("holder")))
    return query.order_by(found.c.holder.is_(None), found.c.map_index).limit(MOST_CANDIDATES)


# Each task instance of a resumed run makes these, and building one takes longer than running it.
_KEY = ("run", "task_id", "map_index")
_RUN = _RUNS.where(*_equal(dag_run, "id"))
_RESUMED = _RUNS.where(*_equal(dag_run, "dag_id", "run_id"), run.id < bindparam("before"))
_INSTANCE = (
    select(*instance["state", "reason", "clears"], *own["id", "map_index", "reused", "resume_key", "resume_record"])
    .add_columns(_WAS_COMPUTED.label("was_computed"))
    .join_from(task_instance, attempt, own.id == instance.attempt_id, isouter=True)
    .where(*_equal(task_instance, *_KEY))
)
_RESULTS = _results_query()
_ANY_RESULT = select(own.id).where(*_equal(attempt, "resume_key")).limit(1)
_HOLDER = select(kept_state.c.value).where(*_equal(kept_state, "owner", "key"))
_RECORDS = (
    select(own.resume_record)
    .where(*_equal(attempt, *_KEY), own.id - func.coalesce(own.rank, 0) == bindparam("lead"))
    .order_by(own.id)
)
_VALUES = select(*xcom.c["key", "data", "length"]).where(*_equal(xcom, *_KEY))


def run_by_id(conn: Connection, id: int) -> Record | None:
    return conn.execute(_RUN, {"id": id}).first()


def resumed_by(conn: Connection, later: Record) -> Record | None:
    """Return the run that another resumes. A newer one that has since taken its id is not that."""
    return conn.execute(_RESUMED, {"dag_id": later.dag_id, "run_id": later.resumed_from, "before": later.id}).first()


def other_dag_with(conn: Connection, run_id: str) -> str | None:
    dag_id: str | None = conn.scalar(select(run.dag_id).where(run.run_id == run_id).limit(1))
    return dag_id


def instance_with_record(conn: Connection, run_row: int, task_id: str, map_index: int) -> Record | None:
    return conn.execute(_INSTANCE, {"run": run_row, "task_id": task_id, "map_index": map_index}).first()


def results_under(conn: Connection, resume_key: str, asker: Record) -> Sequence[Record]:
    """Return the attempts that gave a task's instances their results under a key, and that no other has claimed.

    The asker's own claim comes first.
    """
    of_asker = {"owner": _claims_of(asker.run), "holder": str(asker.map_index)}
    return conn.execute(_RESULTS, {"resume_key": resume_key, **of_asker}).all()


def has_result_under(conn: Connection, resume_key: str) -> bool:
    return conn.scalar(_ANY_RESULT, {"resume_key": resume_key}) is not None


def claim(conn: Connection, asker: Record, subject: str) -> bool:
    """Give something of an earlier run to one task instance of a run. Return whether that is the asker."""
    name, holder = {"owner": _claims_of(asker.run), "key": subject}, str(asker.map_index)
    is_new = conn.execute(_claiming(conn.engine), {**name, "value": holder, "run": asker.run}).rowcount == 1
    return is_new or bool(conn.scalar(_HOLDER, name) == holder)


@lru_cache(4)
def _claiming(engine: Engine) -> Executable:
    statement: Executable = dialects.insert(engine, kept_state).on_conflict_do_nothing()
    return statement.execution_options(preserve_rowcount=True)


def _claims_of(run_row: int) -> str:
    """The owner of a run's claims among the state stores, which go with their run."""
    return f"claims of {run_row}"


def records_of(conn: Connection, run_row: int, task_id: str, lead: Record) -> Sequence[str | None]:
    """Return the records of an attempt or, for a gang, of all its ranks."""
    same = {"run": run_row, "task_id": task_id, "map_index": lead.map_index, "lead": lead.id}
    return conn.scalars(_RECORDS, same).all()


def values_of(conn: Connection, run_row: int, task_id: str, map_index: int) -> list[Pushed]:
    return [Pushed(*row) for row in conn.execute(_VALUES, {"run": run_row, "task_id": task_id, "map_index": map_index})]


def cut_off_instance(conn: Connection, attempt_id: int) -> Record | None:
    """Return an attempt's task instance, unless that has since been cleared or has computed its result."""
    query = select(*instance["run", "task_id", "map_index"]).join_from(attempt, task_instance, _ITS_INSTANCE)
    is_since_clear = instance.checkpoints_after.is_(None) | (instance.checkpoints_after < own.id)
    is_unfinished = instance.state.is_(None) | ~_WAS_COMPUTED
    return conn.execute(query.where(own.id == attempt_id, is_since_clear, is_unfinished)).first()


def first_computed(conn: Connection, run_row: int, task_ids: Sequence[str]) -> str | None:
    """Return one of these tasks that has had an attempt in the run which reused no result."""
    query = select(own.task_id).where(own.run == run_row, dialects.among(conn, own.task_id, task_ids))
    has_run = (own.callback.is_(None), own.end_date.is_not(None), own.was_cached.is_(None))
    task_id: str | None = conn.scalar(query.where(*has_run).limit(1))
    return task_id


def reasons(conn: Connection, run_row: int) -> Sequence[Record]:
    """Return each task instance's task id, index and `cache_reason`, in the order in which they ran."""
    query = select(instance.task_id, instance.map_index, own.cache_reason)
    query = query.join_from(task_instance, attempt, own.id == instance.attempt_id).where(instance.run == run_row)
    return conn.execute(query.order_by(own.id)).all()


def make_copy_its_own(conn: Connection, now: datetime) -> None:
    """Turn a copy of a stopped installation's database into a new installation, with only the history of that one."""
    conn.execute(update(installation).values(name=secrets.token_hex(6), leader=None))
    for table in (trigger, triggerer, asset_queue, variable, connection):
        conn.execute(delete(table))
    conn.execute(update(attempt).where(own.end_date.is_(None)).values(state=TaskState.FAILED, end_date=now))
    cut_off = update(task_instance).where(instance.state.not_in(FINISHED))
    conn.execute(cut_off.values(state=TaskState.FAILED, end_date=now, due_at=None))
    conn.execute(update(dag_run).where(run.end_date.is_(None)).values(state=RunState.FAILED, end_date=now))
    # A run that resumes one of them may be given the same logical date.
    conn.execute(update(dag_run).values(deadline_at=None, logical_date=None))
