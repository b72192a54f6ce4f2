"""What attempts have used."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from datetime import UTC, datetime, time, timedelta
from typing import Any, NamedTuple
from urllib.parse import quote

from rayflow.model.api.usage import Attempt, GpuTotal, Grouping
from rayflow.model.errors import InvalidError
from rayflow.model.rows import GpuUsageRow, user_in
from rayflow.operations.lookups import find_instance
from rayflow.operations.specs import SpecReader
from rayflow.store.coordination import heartbeats
from rayflow.store.db.database import Connection
from rayflow.store.db.paging import Record
from rayflow.store.runs import attempts

USUAL_SPAN = timedelta(days=30)
NO_TEAM, NO_USER = "(no team)", "(no user)"


def list_attempts(conn: Connection, dag_id: str, run_id: str, task_id: str, map_index: int) -> list[Attempt]:
    found, now = [], _last_known(conn)
    for row in attempts.attempts_in_full(
        conn, find_instance(conn, dag_id, run_id, task_id, map_index).run, task_id, map_index
    ):
        duration = max(((row.end_date or now) - row.start_date).total_seconds(), 0) if row.start_date else None
        derived = {"id": str(row.id), "duration": duration, "was_cached": bool(row.was_cached)}
        derived["code_url"] = f"/api/v2/dags/{quote(dag_id)}/snapshots/{row.snapshot_id}"
        derived["devices"] = [int(device) for device in row.devices.split(",")] if row.devices else []
        values: dict[str, Any] = (
            row._asdict() | derived | {"gpu_seconds": row.gpus and duration and row.gpus * duration}
        )
        found.append(Attempt(**{field.name: values[field.name] for field in fields(Attempt)}))
    return found


class Timeline(NamedTuple):
    # When the run started or, if an attempt was queued before that, as after a clear, when that was.
    origin: datetime
    # By task id, oldest first: when each attempt was queued, started and ended.
    spans: dict[str, list[Record]]


def timeline_of(conn: Connection, run: Record) -> Timeline:
    rows = attempts.attempt_spans(conn, run.id)
    spans = defaultdict(list)
    for row in rows:
        spans[row.task_id].append(row)
    return Timeline(min([run.start_date or run.queued_at, *(row.queued_at for row in rows)]), dict(spans))


def gpu_totals(conn: Connection, by: Grouping, since: datetime | None, until: datetime | None) -> list[GpuTotal]:
    """Total the GPU-hours within a span, which by default is the last 30 days. An attempt counts for its part within
    it.
    """
    now, until = _last_known(conn), until or datetime.now(UTC)
    since = since or until - USUAL_SPAN
    if since > until:
        raise InvalidError(f"The start date {since.isoformat()} is after the end date {until.isoformat()}")
    totals, measured, busy = dict[str, GpuTotal](), defaultdict[str, float](float), defaultdict[str, float](float)
    for row in (
        *_charged(conn, attempts.gpu_attempts(conn, since, until)),
        *attempts.kept_gpu_usage(conn, since, until),
    ):
        start, end = max(row.start_date, since), min(row.end_date or now, until)
        names = {"dag": row.dag_id, "owner": row.owner, "pool": row.pool}
        names |= {"team": row.team or NO_TEAM, "user": row.user or NO_USER}
        for name, span in _by_day(start, end) if by == "day" else [(names[by], end - start)]:
            total, hours = totals.setdefault(name, GpuTotal(name)), row.gpus * max(span / timedelta(hours=1), 0)
            total.gpu_hours += hours
            total.attempts += 1
            if row.gpu_utilization is not None and hours:
                measured[name] += hours
                busy[name] += hours * row.gpu_utilization
                total.gpu_utilization = busy[name] / measured[name]
                total.idle_gpu_hours = measured[name] - busy[name]
    return sorted(totals.values(), key=lambda total: total.name if by == "day" else -total.gpu_hours)


def keep_gpu_usage(conn: Connection, run_ids: Sequence[int]) -> None:
    """Copy the GPU use of runs that are about to be deleted into a table that outlasts them."""
    attempts.keep_gpu_usage(conn, list(_charged(conn, attempts.gpu_attempts_of(conn, run_ids))))


def _charged(conn: Connection, rows: Iterable[Record]) -> Iterator[GpuUsageRow]:
    specs = SpecReader(conn)
    for row in rows:
        task = specs.task(row.version_id, row.task_id, row.run)
        yield GpuUsageRow(
            attempt=row.id,
            dag_id=row.dag_id,
            owner=task.owner,
            pool=task.pool,
            gpus=row.gpus,
            start_date=row.start_date,
            end_date=row.end_date,
            gpu_utilization=row.gpu_utilization,
            team=row.team,
            user=user_in(row.triggered_by),
        )


def _last_known(conn: Connection) -> datetime:
    """Return until when unfinished attempts are known to have run. With no scheduler, they may have died long ago."""
    now = datetime.now(UTC)
    heard = heartbeats.latest(conn).get("scheduler", now)
    return heard if now - heard > heartbeats.LONGEST_SILENCE else now


def _by_day(start: datetime, end: datetime) -> Iterator[tuple[str, timedelta]]:
    while start < end:
        midnight = datetime.combine(start.date() + timedelta(days=1), time(), UTC)
        yield start.date().isoformat(), min(midnight, end) - start
        start = midnight
