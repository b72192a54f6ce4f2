"""Backfills. One is unfinished for as long as any run that counts against it is."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, case, func, insert, select, update

from rayflow.model.api.selection import Selection
from rayflow.model.states import RunState
from rayflow.store.coordination import outbox
from rayflow.store.db import dialects
from rayflow.store.db.paging import Fields, Page, Record, fetch_page
from rayflow.store.db.schema import backfill, backfill_run, dag, dag_run, dag_version

run, date = dag_run.c, backfill_run.c

_BACKFILLS = select(backfill, dag.c.version_id, dag.c.team).join(dag)
_FIELDS: Fields = {name: backfill.c[name] for name in ("id", "dag_id", "from_date", "to_date", "created_at")}


def lock_dag(conn: Connection, dag_id: str) -> None:
    """Lock a DAG against other backfills, by the row of its first version.

    The DAG's own row would do, but its scheduled runs would wait for that one.
    """
    first_version = select(dag_version.c.id).where(dag_version.c.dag_id == dag_id).order_by(dag_version.c.id).limit(1)
    conn.execute(first_version.with_for_update(key_share=True))


def add(conn: Connection, values: Mapping[str, Any]) -> int:
    backfill_id: int = conn.execute(insert(backfill).returning(backfill.c.id), values).scalar_one()
    return backfill_id


def add_dates(conn: Connection, backfill_id: int, runs: Mapping[datetime, int], left: Mapping[datetime, str]) -> None:
    statement = insert(backfill_run).values(backfill_id=backfill_id)
    for some in dialects.chunks([*runs, *left]):
        conn.execute(
            statement, [{"logical_date": at, "run": runs.get(at), "left_because": left.get(at)} for at in some]
        )


def save_outcomes(conn: Connection, run_ids: Sequence[int]) -> None:
    """Have earlier backfills remember how these runs ended, before they run again."""
    statement = update(backfill_run).where(date.run == run.id, date.ended_as.is_(None))
    for some in dialects.chunks(run_ids):
        conn.execute(statement.where(run.id.in_(some)).values(ended_as=run.state, ended_at=run.end_date))


def set_conf(conn: Connection, run_ids: Sequence[int], conf: str) -> None:
    for some in dialects.chunks(run_ids):
        conn.execute(update(dag_run).where(run.id.in_(some)).values(conf=conf))


def get(conn: Connection, backfill_id: int) -> Record | None:
    return conn.execute(_BACKFILLS.where(backfill.c.id == backfill_id)).first()


def page(conn: Connection, selection: Selection) -> Page:
    return fetch_page(conn, _BACKFILLS, selection, _FIELDS, [backfill.c.id])


def unfinished_of(conn: Connection, dag_id: str) -> int | None:
    query = select(run.backfill_id).where(run.dag_id == dag_id, run.end_date.is_(None), run.backfill_id.is_not(None))
    found: int | None = conn.scalar(query.limit(1))
    return found


def change(conn: Connection, backfill_id: int, **values: Any) -> None:
    conn.execute(update(backfill).where(backfill.c.id == backfill_id).values(values))
    outbox.send(conn, outbox.Subject.BACKFILL, [backfill_id])


def tally(conn: Connection, backfill_id: int) -> Sequence[Record]:
    """Count a backfill's dates by `left_because`, and by their runs' `state` and `backfill_id`."""
    groups = (date.left_because, func.coalesce(date.ended_as, run.state).label("state"), run.backfill_id)
    own_ending = func.coalesce(date.ended_at, case((run.backfill_id == date.backfill_id, run.end_date)))
    query = select(*groups, func.count().label("dates"), func.max(own_ending).label("ended_at"))
    query = query.outerjoin_from(backfill_run, dag_run, run.id == date.run).where(date.backfill_id == backfill_id)
    return conn.execute(query.group_by(*groups)).all()


def earliest_unfinished(conn: Connection, row: Record) -> int | None:
    query = select(run.id).where(run.dag_id == row.dag_id, run.end_date.is_(None), run.backfill_id == row.id)
    found: int | None = conn.scalar(query.order_by(run.logical_date).limit(1))
    return found


def fail_queued_runs(conn: Connection, row: Record, note: str, now: datetime) -> None:
    """Fail a backfill's queued runs. Their tasks keep their states, so that nothing takes the dates for done."""
    queued = (run.dag_id == row.dag_id, run.end_date.is_(None), run.backfill_id == row.id, run.state == RunState.QUEUED)
    # In the order in which an edit locks them.
    locked = select(run.id).where(*queued).order_by(run.id).with_for_update(key_share=True)
    ending = {"state": RunState.FAILED, "end_date": now, "deadlines": None, "deadline_at": None}
    statement = update(dag_run).where(run.id.in_(locked))
    statement = statement.values(**ending, revision=run.revision + 1, note=func.coalesce(run.note, note))
    outbox.send(conn, outbox.Subject.RUN, conn.scalars(statement.returning(run.id)).all())
    dialects.notify(conn, outbox.RUNS_CHANNEL)


def backfill_limits(conn: Connection, ids: Collection[int]) -> Sequence[Record]:
    columns = backfill.c["id", "max_active_runs", "is_paused", "run_backwards"]
    return conn.execute(select(*columns).where(backfill.c.id.in_(ids))).all()
