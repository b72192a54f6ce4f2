"""What has been imported from an Airflow, and the rows that an import reads and changes one by one."""

import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct
from sqlalchemy import Connection, bindparam, delete, func, select, tuple_, update

from rayflow.store.coordination import outbox
from rayflow.store.db import bulk, dialects
from rayflow.store.db.database import Database
from rayflow.store.db.dialects import among, chunks
from rayflow.store.db.keyed_table import KeyedTable
from rayflow.store.db.paging import Record
from rayflow.store.db.schema import (
    asset_event,
    asset_link,
    asset_queue,
    attempt,
    dag,
    dag_run,
    dag_version,
    imported_dag,
    imported_entry,
    imported_event,
    imported_run,
)

run, known_run, known_event = dag_run.c, imported_run.c, imported_event.c
dags, entries = KeyedTable(imported_dag), KeyedTable(imported_entry)

# How the digest of an imported version begins.
IMPORTED = "imported:"
# The scheduler's attempt ids count microseconds since 1970, so those below this are free.
ATTEMPTS_BELOW = 10**15
# Logs are kept in folders by id, and this puts 10,000 into each.
ATTEMPT_STEP = 10**6


class ImportedDag(Struct):
    dag_id: str
    has_moved: bool
    warning: str | None


def save_dags(conn: Connection, records: Sequence[ImportedDag]) -> None:
    dialects.upsert(conn, (imported_dag, records))


def dag_states(conn: Connection, dag_ids: Collection[str], *, lock: bool = False) -> dict[str, Record]:
    """Return those of the DAGs that exist. `has_moved` is None for one that has never been imported."""
    query = select(*dag.c["dag_id", "is_paused", "is_stale", "team", "last_interval_start"], imported_dag.c.has_moved)
    query = query.outerjoin_from(dag, imported_dag).where(among(conn, dag.c.dag_id, dag_ids)).order_by(dag.c.dag_id)
    if lock:
        query = query.with_for_update(of=dag, key_share=True)
    return {row.dag_id: row for row in conn.execute(query)}


def note_unpaused(conn: Connection, dag_id: str) -> None:
    conn.execute(update(imported_dag).where(imported_dag.c.dag_id == dag_id).values(has_moved=True, warning=None))


def give_runs_to(conn: Connection, dag_id: str, team: str) -> None:
    """Give a DAG's team the runs that were imported before its file had been read."""
    own = select(known_run.run_row).where(known_run.dag_id == dag_id)
    conn.execute(update(dag_run).where(run.dag_id == dag_id, run.id.in_(own), run.team.is_(None)).values(team=team))


def version_with(conn: Connection, dag_id: str, digest: str) -> int | None:
    found: int | None = conn.scalar(select(dag_version.c.id).filter_by(dag_id=dag_id, digest=digest))
    return found


def set_version(conn: Connection, dag_id: str, version_id: int) -> None:
    """Give a DAG that has no code here the version that it is shown with."""
    has_code = select(dag_version.c.id).where(
        dag_version.c.dag_id == dag_id, ~dag_version.c.digest.startswith(IMPORTED)
    )
    conn.execute(update(dag).where(dag.c.dag_id == dag_id, ~has_code.exists()).values(version_id=version_id))


def dags_with_history(conn: Connection) -> set[str]:
    """Return the DAGs that have runs here, or have had some imported."""
    has_runs, had_runs = (select(own.dag_id).where(own.dag_id == dag.c.dag_id).exists() for own in (run, known_run))
    return set(conn.scalars(select(dag.c.dag_id).where(has_runs | had_runs)))


def known_runs(conn: Connection, dag_id: str, run_ids: Collection[str]) -> dict[str, Record]:
    """Return the runs that have been imported before, by their ids in Airflow. `end_date` is None if they are gone."""
    query = select(imported_run, bulk.stamp(conn, run.end_date).label("end_date"))
    query = query.outerjoin(dag_run, run.id == known_run.run_row)
    query = query.where(known_run.dag_id == dag_id, among(conn, known_run.run_id, run_ids))
    return {row.run_id: row for row in conn.execute(query)}


def runs_in_the_way(conn: Connection, dag_id: str, run_ids: Collection[str], dates: Sequence[str]) -> list[Record]:
    """Return a DAG's runs that have one of the ids or logical dates, and whether each is as an import left it."""
    is_untouched = ((run.revision == 0) & dag_version.c.digest.startswith(IMPORTED)).label("is_untouched")
    query = select(run.id, run.run_id, bulk.stamp(conn, run.logical_date).label("logical_date"), is_untouched)
    query = query.join_from(dag_run, dag_version).where(run.dag_id == dag_id)
    found = list(conn.execute(query.where(among(conn, run.run_id, run_ids))))
    for some in chunks(dates):
        found += conn.execute(query.where(run.logical_date.in_(map(bulk.from_stamp, some))))
    return found


def forget_runs(conn: Connection, dag_id: str, run_ids: Collection[str]) -> None:
    conn.execute(delete(imported_run).where(known_run.dag_id == dag_id, among(conn, known_run.run_id, run_ids)))


def recheck_live_runs(conn: Connection, dag_ids: Collection[str]) -> None:
    """Have the scheduler look at these DAGs' unfinished runs again, since each may have another previous run."""
    live = select(run.id).where(run.end_date.is_(None), among(conn, run.dag_id, dag_ids))
    outbox.send(conn, outbox.Subject.RUN, conn.scalars(live).all())


def first_attempt_id(conn: Connection) -> int:
    """Return where imported attempts go on. They begin at random, since installations may share a storage root."""
    last = conn.scalar(select(func.max(attempt.c.id)).where(attempt.c.id < ATTEMPTS_BELOW))
    return last + ATTEMPT_STEP if last else 1 + secrets.randbelow(ATTEMPTS_BELOW // 2)


def attempts_without_logs(database: Database, runs_at_once: int) -> Iterator[Sequence[Record]]:
    """Yield the imported attempts that have no log, each with what Airflow named its log after."""
    key = known_run.dag_id, known_run.run_id
    page = first = select(*key, known_run.run_row).order_by(*key).limit(runs_at_once)
    query = select(*attempt.c["id", "task_id", "map_index", "try_number"], *key, *run["logical_date", "run_after"])
    query = query.join_from(imported_run, dag_run, run.id == known_run.run_row).join(attempt, attempt.c.run == run.id)
    query = query.where(attempt.c.id < ATTEMPTS_BELOW, attempt.c.log == "")
    while True:
        with database.read() as conn:
            if not (runs := conn.execute(page).all()):
                return
            within = tuple_(*key).between(tuple_(*runs[0][:2]), tuple_(*runs[-1][:2]))
            found = conn.execute(query.where(within)).all()
        yield from chunks(found)
        page = first.where(tuple_(*key) > tuple_(*runs[-1][:2]))


def set_logs(conn: Connection, logs: Mapping[int, str | None]) -> None:
    """Give attempts their logs, or None for those that are in storage."""
    if logs:
        statement = update(attempt).where(attempt.c.id == bindparam("attempt")).values(log=bindparam("text"))
        conn.execute(statement, [{"attempt": id, "text": text} for id, text in logs.items()])


def known_events(conn: Connection, airflow_ids: Collection[int]) -> dict[tuple[int, str], int | None]:
    """Return the events that have been imported, by their id and stamp in Airflow. None is one that is gone."""
    is_it = (asset_event.c.id == known_event.event_row) & (asset_event.c.at == known_event.at)
    query = select(known_event.airflow_id, bulk.stamp(conn, known_event.at), asset_event.c.id)
    query = query.outerjoin_from(imported_event, asset_event, is_it)
    return {
        (id, at): own for id, at, own in conn.execute(query.where(among(conn, known_event.airflow_id, airflow_ids)))
    }


def awaited_keys(conn: Connection) -> Sequence[Record]:
    """Return the DAG id and the key of each asset that a DAG is scheduled on."""
    return conn.execute(select(*asset_link.c["dag_id", "key"]).where(asset_link.c.role == "schedule")).all()


def unqueue_imported(conn: Connection, dag_ids: Collection[str]) -> None:
    is_imported = asset_queue.c.event_id.in_(select(known_event.event_row))
    conn.execute(delete(asset_queue).where(among(conn, asset_queue.c.dag_id, dag_ids), is_imported))


def enqueue(conn: Connection, waiting: Collection[tuple[str, str, int]]) -> None:
    """Queue events, each given as the DAG's id, the key that it is awaited under and its own id."""
    if waiting:
        rows = [{"dag_id": dag_id, "key": key, "event_id": id} for dag_id, key, id in waiting]
        conn.execute(dialects.insert(conn, asset_queue).on_conflict_do_nothing(), rows)
        outbox.send(conn, outbox.Subject.ASSET, {dag_id for dag_id, _, _ in waiting})
