"""Reading DAG runs."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, Connection, bindparam, func, or_, select

from rayflow.model.access import Reach
from rayflow.model.api.selection import Selection
from rayflow.model.dag_spec import DeadlineSpec
from rayflow.model.protocol.task_queries import RunFilter
from rayflow.model.protocol.work import RunSummary
from rayflow.model.rows import RunRow
from rayflow.model.states import RunState
from rayflow.store.db.database import Database
from rayflow.store.db.dialects import among
from rayflow.store.db.paging import Fields, Page, Record, fetch_page, pages_by_key, seconds_between, seen
from rayflow.store.db.schema import RUN_SUMMARY_COLUMNS, dag, dag_run, dag_version
from rayflow.store.definitions import commits
from rayflow.store.definitions.versions import VERSION_COLUMNS

run = dag_run.c
# Where a run stands among its DAG's others. A manual run may have no logical date.
RUN_DATE = func.coalesce(run.logical_date, run.run_after)
IS_UNFINISHED = run.end_date.is_(None)

_RUNS = select(dag_run, *VERSION_COLUMNS, *commits.RUN_COLUMNS).join_from(
    dag_run, dag_version, dag_version.c.id == run.version_id
)
_ONE_RUN = _RUNS.where(run.dag_id == bindparam("dag_id"), run.run_id == bindparam("run_id"))
_FIELDS: Fields = {
    "id": run.id,
    "dag_id": run.dag_id,
    "run_id": run.run_id,
    "dag_run_id": run.run_id,
    "state": run.state,
    "team": run.team,
    "priority": run.priority,
    "backfill": run.backfill_id,
    "run_type": run.run_type,
    "logical_date": run.logical_date,
    "run_after": run.run_after,
    "queued_at": run.queued_at,
    "start_date": run.start_date,
    "end_date": run.end_date,
    "duration": seconds_between(run.start_date, run.end_date),
    "dag_version": dag_version.c.number,
    "bundle_version": run.snapshot_id,
    "triggering_user_name": func.replace(run.triggered_by, "rest_api:", ""),
}
_RECENT = (
    select(*run["id", "run_id", "run_type", "state", "version_id", "run_after", "start_date", "end_date"])
    .where(run.dag_id == bindparam("dag_id"))
    .order_by(run.run_after.desc(), run.id.desc())
    .limit(bindparam("limit"))
    .offset(bindparam("offset"))
)


def get_run(conn: Connection, dag_id: str, run_id: str) -> Record | None:
    return conn.execute(_ONE_RUN, {"dag_id": dag_id, "run_id": run_id}).first()


def team_of(conn: Connection, id: int) -> Record | None:
    return conn.execute(select(run.team).where(run.id == id)).first()


def env_of(conn: Connection, id: int) -> str | None:
    env: str | None = conn.scalar(select(run.env).where(run.id == id))
    return env


def run_at(conn: Connection, dag_id: str, logical_date: datetime) -> Record | None:
    return conn.execute(_RUNS.where(run.dag_id == dag_id, run.logical_date == logical_date)).first()


def made_by(conn: Connection, dag_id: str, triggered_by: str, run_id: str | None, run_after: datetime) -> Record | None:
    """Find the run that a trigger request has made, by its run id or, with none, by when it was due."""
    is_the_one = run.run_id == run_id if run_id else run.run_after == run_after
    return conn.execute(_RUNS.where(run.dag_id == dag_id, run.triggered_by == triggered_by, is_the_one)).first()


def list_runs(conn: Connection, selection: Selection) -> Page:
    return fetch_page(conn, _RUNS, selection, _FIELDS, [run.id])


def in_history_of(team: str | None) -> ColumnElement[bool]:
    """Choose a DAG's runs that count as earlier ones for a team: its own, and those from before the DAG had a team."""
    return seen(run.team, Reach(team))


def previous_run(conn: Connection, current: Record, state: RunState | None) -> Record | None:
    query = _RUNS.where(run.dag_id == current.dag_id, (current.logical_date or current.run_after) > RUN_DATE)
    query = query.where(in_history_of(current.team))
    if state:
        query = query.where(run.state == state)
    return conn.execute(query.order_by(RUN_DATE.desc()).limit(1)).first()


def finished_among(conn: Connection, runs: Collection[int]) -> list[int]:
    return list(
        conn.scalars(select(run.id).where(run.id.in_(runs), run.state.in_([RunState.SUCCESS, RunState.FAILED])))
    )


def rows_between(conn: Connection, dag_id: str, start: datetime | None, end: datetime | None) -> list[RunRow]:
    query = select(dag_run).where(run.dag_id == dag_id)
    if start:
        query = query.where(start <= RUN_DATE)
    if end:
        query = query.where(end >= RUN_DATE)
    return [RunRow(**row._asdict()) for row in conn.execute(query)]


def dates_from(conn: Connection, dag_id: str, start: datetime) -> set[datetime]:
    return set(conn.scalars(select(run.logical_date).where(run.dag_id == dag_id, run.logical_date >= start)))


def running_beside(conn: Connection, row: RunRow, *, is_by_team: bool) -> list[str]:
    """The ids of the running runs that count against the same limit."""
    same_line = (run.dag_id == row.dag_id, run.backfill_id.is_not_distinct_from(row.backfill_id))
    query = select(run.run_id).where(*same_line, run.end_date.is_(None), run.state == RunState.RUNNING)
    if is_by_team:
        query = query.where(run.team.is_not_distinct_from(row.team))
    return list(conn.scalars(query.order_by(RUN_DATE)))


def count_by_state(conn: Connection, dag_ids: Collection[str]) -> Sequence[Record]:
    """Count the runs of some DAGs or, with no ids, of all. Each row is a DAG id, its header, a state and a count."""
    version = dag_version.c
    query = select(dag.c.dag_id, version.header, run.state, func.count(run.id))
    query = query.select_from(
        dag.join(dag_version, version.id == dag.c.version_id).outerjoin(dag_run, run.dag_id == dag.c.dag_id)
    )
    query = query.group_by(dag.c.dag_id, version.id, run.state).order_by(dag.c.dag_id)
    return conn.execute(query.where(dag.c.dag_id.in_(dag_ids)) if dag_ids else query).all()


def last_run_row(conn: Connection) -> int:
    return conn.scalar(select(func.max(run.id))) or 0


def live_new_or_known(conn: Connection, dag_id: str | None, after: int, known: Collection[int]) -> Sequence[Record]:
    """Return the runs that have not ended, whose row id is above `after`, or that are in `known`."""
    wanted = or_(run.end_date.is_(None), run.id > after, among(conn, run.id, known))
    query = select(*run["id", "dag_id", "run_id", "state", "revision"]).where(wanted)
    return conn.execute(query.where(run.dag_id == dag_id) if dag_id else query).all()


def count_live(conn: Connection) -> Sequence[Record]:
    query = select(run.dag_id, run.state, func.count()).where(run.end_date.is_(None))
    return conn.execute(query.group_by(run.dag_id, run.state)).all()


def last_end_dates(conn: Connection, since: datetime) -> Sequence[Record]:
    """Return, for each DAG and state, when a run last ended in it."""
    is_recent: ColumnElement[bool] = run.end_date > since
    query = select(run.dag_id, run.state, func.max(run.end_date)).where(is_recent)
    return conn.execute(query.group_by(run.dag_id, run.state)).all()


def recent_runs(conn: Connection, dag_id: str, limit: int, offset: int = 0) -> Sequence[Record]:
    """Return a few columns of a DAG's latest runs, newest first."""
    return conn.execute(_RECENT, {"dag_id": dag_id, "limit": limit, "offset": offset}).all()


def have_all_failed(conn: Connection, dag_id: str, count: int) -> bool:
    """Whether the DAG's latest finished runs are that many failures."""
    query = select(run.state).where(run.dag_id == dag_id, run.end_date.is_not(None))
    return conn.scalars(query.order_by(RUN_DATE.desc()).limit(count)).all() == [RunState.FAILED] * count


def average_runtime(conn: Connection, dag_id: str, deadline: DeadlineSpec) -> timedelta | None:
    query = select(run.start_date, run.end_date).where(run.dag_id == dag_id, run.state == RunState.SUCCESS)
    latest = query.where(run.start_date.is_not(None)).order_by(run.run_after.desc()).limit(deadline.max_runs)
    spans = [end - start for start, end in conn.execute(latest)]
    return sum(spans, timedelta()) / len(spans) if len(spans) >= max(deadline.min_runs, 1) else None


def matching(wanted: RunFilter, reach: Reach) -> list[ColumnElement[bool]]:
    lists = (
        (run.logical_date, wanted.logical_dates),
        (run.run_id, wanted.run_ids),
        (run.state, wanted.states),
        (run.run_type, wanted.run_types),
    )
    conditions = [seen(run.team, reach), *(column.in_(values) for column, values in lists if values is not None)]
    if wanted.dag_id is not None:
        conditions.append(run.dag_id == wanted.dag_id)
    if wanted.earliest:
        conditions.append(wanted.earliest <= RUN_DATE)
    if wanted.latest:
        conditions.append(wanted.latest >= RUN_DATE)
    if wanted.only_latest:
        latest = select(run.id).where(*conditions).order_by(RUN_DATE.desc()).limit(1).correlate(None)
        return [run.id == latest.scalar_subquery()]
    return conditions


def summary_pages(database: Database, wanted: RunFilter, reach: Reach) -> Iterator[list[RunSummary]]:
    """Yield the runs that a task asks for, in pages."""
    for rows in pages_by_key(database, select(*RUN_SUMMARY_COLUMNS).where(*matching(wanted, reach)), [run.id]):
        yield [RunSummary(*row) for row in rows]


def conf_of(conn: Connection, run_row: int) -> str:
    return conn.scalar(select(run.conf).where(run.id == run_row)) or "{}"


def version_ids(conn: Connection, wanted: RunFilter, reach: Reach) -> Sequence[int]:
    return conn.scalars(select(run.version_id).where(*matching(wanted, reach)).distinct()).all()


def of_another_team(conn: Connection, dag_id: str, team: str | None, *conditions: ColumnElement[bool]) -> Record | None:
    """Return the id and the team of one of a DAG's runs that is not this team's."""
    query = select(run.run_id, run.team).where(run.dag_id == dag_id, run.team.is_distinct_from(team), *conditions)
    return conn.execute(query.limit(1)).first()
