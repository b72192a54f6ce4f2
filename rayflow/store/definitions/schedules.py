"""Where each DAG stands in its schedule: its last and next run, and its custom timetable's forecast."""

from collections.abc import Collection, Mapping

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, bindparam, select, update

from rayflow.model.dag_spec import DagHeader
from rayflow.model.protocol.planning import Forecast, PlannedRun, Span
from rayflow.store.coordination import outbox
from rayflow.store.db.schema import dag, dag_file, dag_version
from rayflow.store.definitions.dags import CURRENT_SNAPSHOT


class Entry(Struct):
    """A DAG, with all that is needed to create its runs on time."""

    header: DagHeader
    version_id: int
    is_paused: bool
    is_stale: bool
    last: Span | None
    next: PlannedRun | None
    forecast: Forecast | None
    team: str | None = None
    file: str = ""


def entries(conn: Connection, dag_ids: Collection[str] | None) -> dict[str, Entry]:
    query = select(dag, dag_version.c.header).join(dag_version, dag_version.c.id == dag.c.version_id)
    return {
        row.dag_id: Entry(
            msgspec.json.decode(row.header, type=DagHeader),
            row.version_id,
            row.is_paused,
            row.is_stale,
            row.last_interval_start and (row.last_interval_start, row.last_interval_end),
            row.next_run_after and PlannedRun((row.next_interval_start, row.next_interval_end), row.next_run_after),
            msgspec.json.decode(row.forecast or "null", type=Forecast | None),
            row.team,
            row.file,
        )
        for row in conn.execute(query if dag_ids is None else query.where(dag.c.dag_id.in_(dag_ids)))
    }


# An import moves a DAG on in its schedule, and the scheduler may not have heard of that yet.
_IS_NOT_AHEAD = (
    dag.c.last_interval_start.is_(None)
    | (dag.c.last_interval_start <= bindparam("start"))
    | (dag.c.last_interval_end <= bindparam("end"))
)
# Built once, since building them takes longer than running them.
_SNAPSHOT_FOR_NEW_RUNS = (
    select(CURRENT_SNAPSHOT)
    .join_from(dag, dag_file, dag.c.file == dag_file.c.file)
    .join(dag_version, dag_version.c.id == dag.c.version_id)
    .where(dag.c.dag_id == bindparam("id"), dag.c.version_id == bindparam("version"), ~dag.c.is_paused, ~dag.c.is_stale)
    .where(dag.c.team.is_not_distinct_from(bindparam("owner")))
    .where(_IS_NOT_AHEAD)
    .with_for_update(of=dag, key_share=True)
)
_SAVE = update(dag).where(dag.c.dag_id == bindparam("id"), _IS_NOT_AHEAD)


def snapshot_for_new_runs(conn: Connection, entry: Entry) -> str | None:
    """Lock a DAG and return the snapshot that its new runs get.

    Return None if it has changed or may not start runs. The outbox then has a row that says so.
    """
    start, end = entry.last or (None, None)
    wanted = {"id": entry.header.dag_id, "version": entry.version_id, "owner": entry.team, "start": start, "end": end}
    snapshot_id: str | None = conn.scalar(_SNAPSHOT_FOR_NEW_RUNS, wanted)
    return snapshot_id


def save(conn: Connection, entry: Entry) -> None:
    last_start, last_end = entry.last or (None, None)
    next_start, next_end = entry.next.interval if entry.next else (None, None)
    values = {
        "id": entry.header.dag_id,
        "start": last_start,
        "end": last_end,
        "last_interval_start": last_start,
        "last_interval_end": last_end,
        "next_interval_start": next_start,
        "next_interval_end": next_end,
        "next_run_after": entry.next and entry.next.run_after,
    }
    conn.execute(_SAVE, values)


def move_on(conn: Connection, lasts: Mapping[str, Span]) -> None:
    """Have DAGs' schedules go on after intervals that ran elsewhere, unless they are that far already."""
    is_behind = dag.c.last_interval_start.is_(None) | (dag.c.last_interval_start < bindparam("start"))
    statement = update(dag).where(dag.c.dag_id == bindparam("id"), is_behind)
    statement = statement.values(last_interval_start=bindparam("start"), last_interval_end=bindparam("end"))
    statement = statement.values(next_interval_start=None, next_interval_end=None, next_run_after=None)
    if lasts:
        conn.execute(statement, [{"id": dag_id, "start": start, "end": end} for dag_id, (start, end) in lasts.items()])
    outbox.send(conn, outbox.Subject.DAG, lasts)


def last_interval(conn: Connection, dag_id: str) -> Span | None:
    row = conn.execute(select(dag.c.last_interval_start, dag.c.last_interval_end).where(dag.c.dag_id == dag_id)).first()
    return (row.last_interval_start, row.last_interval_end) if row and row.last_interval_start else None


def save_forecast(conn: Connection, dag_id: str, forecast: Forecast) -> None:
    conn.execute(update(dag).where(dag.c.dag_id == dag_id).values(forecast=msgspec.json.encode(forecast).decode()))
    outbox.send(conn, outbox.Subject.DAG, [dag_id])
