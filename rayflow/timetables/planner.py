"""Putting questions to a timetable, built-in or custom, and checking its answers."""

import inspect
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice, takewhile
from typing import Any

from rayflow.model.dag_spec import DagHeader
from rayflow.model.errors import InvalidError
from rayflow.model.protocol.planning import (
    BackfillRuns,
    Forecast,
    ManualRun,
    NextRuns,
    PlannedRun,
    Span,
    TimetableQuery,
)
from rayflow.model.run_ids import checked_run_id
from rayflow.model.states import RunType
from rayflow.timetables.base import BuiltInTimetable, DataInterval, TimeRestriction, Timetable
from rayflow.timetables.moments import as_pendulum, plain_utc
from rayflow.timetables.schedules import from_spec

# A forecast is made at every parse, so a long catch-up gets its runs a part at a time.
MOST_FORECAST = 500
FORECAST_SECONDS = 0.25


class Planner:
    """Answers questions about when a DAG's runs are due.

    A custom timetable has to be given, which only a process that has loaded the DAG's code can do.
    """

    def __init__(self, header: DagHeader, timetable: Timetable | None = None) -> None:
        self._header = header
        self._spec = header.schedule.timetable
        self._timetable = timetable or from_spec(self._spec)

    def answer(self, query: TimetableQuery) -> list[PlannedRun]:
        match query:
            case NextRuns():
                return list(islice(self._coming(query.last, query.until), query.most))
            case BackfillRuns():
                runs = self._series(None, TimeRestriction(query.earliest, query.latest, True), RunType.BACKFILL_JOB)
                due = takewhile(lambda run: run.run_after <= query.due_by and run.interval[0] <= query.latest, runs)
                # A custom timetable may pay no heed to the restriction.
                return list(islice((run for run in due if run.interval[1] >= query.earliest), query.most))
            case ManualRun():
                interval = query.interval or (self._manual_interval(query.logical_date) if query.logical_date else None)
                run_id = self._run_id(query.run_type, query.run_after, query.logical_date, interval)
                return [PlannedRun(interval or (query.run_after, query.run_after), query.run_after, run_id)]

    def forecast(self, last: Span | None) -> Forecast:
        now, stop_at, runs = datetime.now(UTC), time.monotonic() + FORECAST_SECONDS, []
        for run in self._coming(last, now):
            runs.append(run)
            if run.run_after > now or len(runs) == MOST_FORECAST or time.monotonic() > stop_at:
                return Forecast(last, runs, False, now)
        return Forecast(last, runs, True, now)

    def _coming(self, last: Span | None, until: datetime | None) -> Iterator[PlannedRun]:
        schedule = self._header.schedule
        restriction = TimeRestriction(schedule.start_date, schedule.end_date, schedule.catchup)
        for run in self._series(last, restriction, RunType.SCHEDULED):
            yield run
            # The next run of @continuous depends on when this one ends.
            if (until and run.run_after > until) or not (self._spec.is_custom or self._timetable.periodic):
                return

    def _series(self, last: Span | None, restriction: TimeRestriction, run_type: RunType) -> Iterator[PlannedRun]:
        while self._timetable.can_be_scheduled and (found := self._following(last, restriction)):
            last, run_after = found
            yield PlannedRun(last, run_after, self._run_id(run_type, run_after, last[0], last))

    def _following(self, last: Span | None, restriction: TimeRestriction) -> tuple[Span, datetime] | None:
        if isinstance(self._timetable, BuiltInTimetable) and not self._spec.is_custom:
            found = self._timetable.following(last and DataInterval(*last), restriction, datetime.now(UTC))
            return found and ((found.start, found.end), found.end)
        earliest, latest, catchup = restriction
        info = self._timetable.next_dagrun_info(
            last_automated_data_interval=_for_author(last),
            restriction=TimeRestriction(earliest and as_pendulum(earliest), latest and as_pendulum(latest), catchup),
        )
        if info is None:
            return None
        if not hasattr(info, "run_after") or info.partition_key is not None:
            raise self._fault("next_dagrun_info", f"{info!r:.200}, which is not a DagRunInfo without a partition")
        run_after, _ = self._span("next_dagrun_info", (info.run_after, info.run_after))
        interval = self._span("next_dagrun_info", info.data_interval or (run_after, run_after))
        if last and interval[0] <= last[0] and interval[1] <= last[1]:
            raise self._fault("next_dagrun_info", f"{_words(interval)}, which does not come after {_words(last)}")
        return interval, run_after

    def _manual_interval(self, date: datetime) -> Span:
        if isinstance(self._timetable, BuiltInTimetable) and not self._spec.is_custom:
            try:
                return self._timetable.manual_interval(plain_utc(date))
            except (OverflowError, ValueError):
                raise InvalidError(f"The schedule has no data interval for {date.isoformat()}") from None
        found = self._timetable.infer_manual_data_interval(run_after=as_pendulum(date))
        return self._span("infer_manual_data_interval", found)

    def _run_id(
        self, run_type: RunType, run_after: datetime, logical_date: datetime | None, interval: Span | None
    ) -> str | None:
        if not self._spec.names_runs:
            return None
        # Airflow 2 passes the logical date and Airflow 3 the time that the run is due.
        dates = {"logical_date": logical_date or run_after, "run_after": run_after}
        wanted = dates.keys() & inspect.signature(self._timetable.generate_run_id).parameters.keys()
        names = wanted or ["run_after" if self._header.airflow_version == 3 else "logical_date"]
        given = {name: as_pendulum(dates[name]) for name in names}
        return checked_run_id(
            self._timetable.generate_run_id(run_type=run_type, data_interval=_for_author(interval), **given)
        )

    def _span(self, method: str, pair: Any) -> Span:
        if not (isinstance(pair, tuple) and len(pair) == 2 and all(isinstance(end, datetime) for end in pair)):
            raise self._fault(method, f"{pair!r:.200} where two datetimes belong")
        start, end = map(plain_utc, pair)
        if start > end:
            raise self._fault(method, f"{_words((start, end))}, which ends before it starts")
        return start, end

    def _fault(self, method: str, what: str) -> InvalidError:
        return InvalidError(f"{self._spec.kind}.{method}, for the DAG {self._header.dag_id!r}, returned {what}")


def _for_author(span: Span | None) -> DataInterval | None:
    return span and DataInterval(*map(as_pendulum, span))


def _words(span: Span) -> str:
    return f"the interval from {span[0].isoformat()} to {span[1].isoformat()}"
