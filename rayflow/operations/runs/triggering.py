"""Triggering runs, by hand or from a task."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import msgspec

from rayflow.model.access import Reach
from rayflow.model.bundles import SUBMITTED, split_key
from rayflow.model.dag_spec import DagHeader, DagSpec
from rayflow.model.errors import ConflictError, InvalidError, NotFoundError, RayflowError
from rayflow.model.protocol.planning import ManualRun, PlannedRun, Span, TimetableQuery
from rayflow.model.protocol.work import RunRequest
from rayflow.model.records import checked_tags
from rayflow.model.rows import RunRow
from rayflow.model.run_ids import checked_run_id, default_run_id
from rayflow.model.states import RunType
from rayflow.operations.auth import audit
from rayflow.operations.auth.ownership import require_team_of_dag
from rayflow.operations.checks.params import check_conf
from rayflow.operations.checks.text import check_text
from rayflow.operations.lookups import missing_dag
from rayflow.operations.planning import plan
from rayflow.operations.secrets import confs
from rayflow.operations.secrets.cipher import Cipher
from rayflow.store.db.database import Connection, Database
from rayflow.store.definitions import dags, versions
from rayflow.store.runs import dag_runs
from rayflow.store.runs.new_runs import create_run
from rayflow.timetables.planner import Planner

RESERVED_PREFIXES = tuple(f"{kind}__" for kind in (RunType.SCHEDULED, RunType.BACKFILL_JOB, RunType.ASSET_TRIGGERED))
YEARS = range(1000, 9999)
PRIORITIES = range(-(2**31), 2**31)

AskTimetable = Callable[[DagHeader, TimetableQuery], list[PlannedRun]]


class Code(NamedTuple):
    """What new runs of a DAG are made from."""

    spec: DagSpec
    version_id: int
    snapshot_id: str
    team: str | None


class UnplannedError(RayflowError):
    """The run needs an answer from a custom timetable, which no transaction should wait for."""

    def __init__(self, header: DagHeader, query: ManualRun) -> None:
        super().__init__(f"The DAG {header.dag_id!r} has a custom timetable, so its run needs a data interval")
        self.header, self.query = header, query


def in_utc(moment: datetime) -> datetime:
    """Convert a date that someone gave to UTC, and check that both databases and every zone can hold it."""
    if moment.tzinfo is None:
        raise InvalidError(f"The date {moment.isoformat()} needs a time zone, such as Z or +01:00")
    if moment.year not in YEARS:
        raise InvalidError(f"The date {moment.isoformat()} is outside the years {YEARS[0]} to {YEARS[-1]}")
    return moment.astimezone(UTC)


def code_for(
    conn: Connection, dag_id: str, run_type: RunType | None, reach: Reach | None = None, user: str | None = None
) -> Code:
    """Return what a new run of a DAG is made from, or say why it can have none.

    A `run_type` of None is a test, which any DAG allows. Of a DAG that is only submitted, a user gets their own code,
    or else their team's.
    """
    found = dags.launchable(conn, dag_id) or missing_dag(conn, dag_id)
    if found.is_stale or found.snapshot_id is None:
        refusal = f"The DAG {dag_id!r} starts no new runs, since its file {found.file}"
        if found.error:
            raise InvalidError(f"{refusal} has an import error")
        raise NotFoundError(f"{refusal} no longer defines it" if found.snapshot_id else f"{refusal} is gone")
    own = None
    if reach and split_key(found.file)[0] == SUBMITTED:
        own = versions.latest_submission(conn, dag_id, reach.team, user)
        if own is None and not reach.owns(found.team):
            own = versions.latest_submission(conn, dag_id, reach.team)
    version_id, snapshot_id, team = own or (found.version_id, found.snapshot_id, found.team)
    if reach:
        require_team_of_dag(reach, dag_id, team)
    spec = versions.get_spec(conn, version_id)
    if run_type and spec.header.undecided:
        raise InvalidError(spec.header.undecided)
    if run_type and (allowed := spec.header.allowed_run_types) is not None and run_type not in allowed:
        raise InvalidError(f"The DAG {dag_id!r} allows no {run_type} runs. Its allowed_run_types: {', '.join(allowed)}")
    return Code(spec, version_id, snapshot_id, team)


def trigger_run(
    database: Database,
    request: RunRequest,
    triggered_by: str,
    *,
    date_by_default: bool = False,
    run_type: RunType | None = RunType.MANUAL,
    ask: AskTimetable | None = None,
    code: Code | None = None,
    cipher: Cipher | None = None,
    resumed_from: str | None = None,
) -> RunRow:
    """Check a conf and queue a run in a transaction of its own, for any timetable.

    The processor evaluates a custom timetable, unless `ask` does.
    """
    if code is None:
        with database.read() as conn:
            code = code_for(conn, request.dag_id, run_type)
    # It may take a while, and on SQLite a transaction holds up every other.
    check_conf(code.spec.header.params, request.conf)
    insert = partial(
        insert_run, triggered_by=triggered_by, code=code, run_type=run_type, cipher=cipher, resumed_from=resumed_from
    )
    try:
        with database.write() as conn:
            return insert(conn, request, date_by_default=date_by_default)
    except UnplannedError as error:
        header, query = error.header, error.query
    (planned,) = (ask or partial(plan, database))(header, query)
    request = msgspec.structs.replace(request, run_after=query.run_after, logical_date=query.logical_date)
    with database.write() as conn:
        return insert(conn, request, planned=planned)


def insert_run(
    conn: Connection,
    request: RunRequest,
    triggered_by: str,
    code: Code,
    *,
    date_by_default: bool = False,
    run_type: RunType | None = RunType.MANUAL,
    planned: PlannedRun | None = None,
    env: str | None = None,
    cipher: Cipher | None = None,
    resumed_from: str | None = None,
) -> RunRow:
    """Queue a run by hand, whose conf has been checked. With no `run_type`, it is a manual run that tests the DAG.

    With `date_by_default`, a request with no logical date gets the present, except in an Airflow 3 DAG.
    Other DAGs are written to expect one.
    """
    spec, version_id, snapshot_id, team = code
    if request.priority not in PRIORITIES:
        raise InvalidError(f"A run's priority must be a whole number from {PRIORITIES[0]} to {PRIORITIES[-1]}")
    check_text("A note", request.note)
    if request.run_id and checked_run_id(request.run_id).startswith(RESERVED_PREFIXES):
        raise InvalidError(f"The run id {request.run_id!r} has a prefix that is reserved for runs that Rayflow creates")
    now, run_type = datetime.now(UTC), run_type or RunType.MANUAL
    run_after = in_utc(request.run_after or now)
    logical_date = request.logical_date and in_utc(request.logical_date)
    if date_by_default and spec.header.airflow_version != 3:
        logical_date = logical_date or run_after
    named_as = RunType.MANUAL if run_type is RunType.OPERATOR_TRIGGERED else run_type
    query = ManualRun(named_as, run_after, logical_date, _given_interval(request, logical_date))
    planned = planned or _plan_here(spec.header, query, is_named=bool(request.run_id))
    start, end = planned.interval if logical_date else (None, None)
    run = RunRow(
        dag_id=request.dag_id,
        run_id=request.run_id or planned.run_id or default_run_id(named_as, run_after),
        run_type=run_type,
        version_id=version_id,
        snapshot_id=snapshot_id,
        conf=confs.to_stored(conn, cipher, spec.header.params, request.conf, request.secrets),
        logical_date=logical_date,
        data_interval_start=start,
        data_interval_end=end,
        run_after=run_after,
        queued_at=now,
        triggered_by=triggered_by,
        note=request.note,
        env=env,
        tags=msgspec.json.encode(checked_tags(request.tags)).decode() if request.tags else None,
        resumed_from=resumed_from,
        team=team,
        priority=request.priority,
    )
    if not create_run(conn, run, spec):
        rival = logical_date and dag_runs.run_at(conn, run.dag_id, logical_date)
        if rival and rival.run_id != run.run_id:
            raise ConflictError(f"The DAG {run.dag_id!r} already has the run {rival.run_id!r} at that logical date")
        raise ConflictError(f"The DAG {run.dag_id!r} already has a run with the id {run.run_id!r}")
    audit.note(dag_id=run.dag_id, dag_run_id=run.run_id)
    if request.conf:
        audit.note(conf=confs.shown(run.conf))
    return run


def _plan_here(header: DagHeader, query: ManualRun, *, is_named: bool) -> PlannedRun:
    timetable, needs_interval = header.schedule.timetable, query.logical_date and not query.interval
    if not (needs_interval or (timetable.names_runs and not is_named)):
        return PlannedRun(query.interval or (query.run_after, query.run_after), query.run_after)
    if timetable.is_custom:
        raise UnplannedError(header, query)
    return Planner(header).answer(query)[0]


def _given_interval(request: RunRequest, logical_date: datetime | None) -> Span | None:
    start, end = request.data_interval_start, request.data_interval_end
    if start is None and end is None:
        return None
    if not (start and end and logical_date):
        raise InvalidError("A data interval needs data_interval_start, data_interval_end and a logical_date")
    if in_utc(start) > in_utc(end):
        raise InvalidError("data_interval_start is after data_interval_end")
    return in_utc(start), in_utc(end)
