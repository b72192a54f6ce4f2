"""Creating each DAG's runs: when its timetable says so, and when the assets that it waits for have been updated."""

import heapq
import logging
import secrets
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta

import msgspec

from rayflow.core import budget
from rayflow.core.queueing.round_robin import RoundRobin
from rayflow.core.queueing.run_queue import RunQueues
from rayflow.model.protocol.planning import NextRuns, PlannedRun, ProcessorRequest
from rayflow.model.rows import RunHead, RunRow
from rayflow.model.run_ids import default_run_id
from rayflow.model.states import RunType
from rayflow.settings import Scheduler
from rayflow.store.assets import asset_queue
from rayflow.store.coordination import component_rpc, outbox
from rayflow.store.db import dialects
from rayflow.store.db.database import Connection, LockedError
from rayflow.store.definitions import schedules, versions
from rayflow.store.runs import new_runs
from rayflow.timetables.planner import Planner

log = logging.getLogger(__name__)

# Without catch-up, a custom timetable is asked again about a run that is later than this.
TRUSTED_FOR = timedelta(minutes=1)
# How long to wait for a lock that someone else has on a DAG's rows, and when to try that DAG again.
LOCK_SECONDS = 0.005
LOCKED_FOR = timedelta(seconds=0.5)


class RunCreator:
    """Keeps track of which DAGs are due for a run, and creates those runs a few at a time."""

    def __init__(self, settings: Scheduler, run_queues: RunQueues) -> None:
        self._settings = settings
        self._run_queues = run_queues
        self._entries: dict[str, schedules.Entry] = {}
        self._timers: list[tuple[datetime, str]] = []
        self._wakes_at: dict[str, datetime] = {}
        # The DAGs to look at, by file. A long catch-up takes turns with the others, and so do a file's many DAGs.
        self._may_create = RoundRobin[str]()
        self._due: dict[str, None] = {}
        self._has_events: set[str] = set()
        self._unsaved: set[str] = set()
        self._out_of_forecast: set[str] = set()
        # The DAGs whose next run has too many events for a pass, and so is made in a large step.
        self.with_many_events: dict[str, schedules.Entry] = {}

    def knows(self, dag_id: str) -> bool:
        return dag_id in self._entries

    def update(self, entries: Mapping[str, schedules.Entry]) -> None:
        for dag_id, entry in entries.items():
            self._entries[dag_id] = entry
            if (planned := _plan(entry) if self._settings.use_job_schedule else None) != entry.next:
                entry.next = planned
                self._unsaved.add(dag_id)
            self._check_forecast(entry)
        self.note_events(entries)

    def remove(self, dag_id: str) -> None:
        for by_dag in (self._entries, self._wakes_at, self._due):
            by_dag.pop(dag_id, None)
        for dag_ids in (self._has_events, self._unsaved, self._out_of_forecast):
            dag_ids.discard(dag_id)

    def note_events(self, dag_ids: Iterable[str]) -> None:
        for dag_id in filter(self.knows, dag_ids):
            if self._entries[dag_id].header.schedule.assets:
                self._has_events.add(dag_id)
            self.look_at(dag_id)

    def on_events_taken(self, dag_id: str, now: datetime) -> None:
        """Look at a DAG again after its large step, which may have met a lock. More events may have come too."""
        del self.with_many_events[dag_id]
        if self.knows(dag_id):
            self._has_events.add(dag_id)
            heapq.heappush(self._timers, (now + LOCKED_FOR, dag_id))

    def look_at(self, dag_id: str) -> None:
        if self.knows(dag_id):
            self._may_create.add(self._entries[dag_id].header.file, dag_id)

    def next_wake(self, now: datetime) -> datetime | None:
        if self._may_create or self._due or self._out_of_forecast:
            return now
        return self._timers[0][0] if self._timers else None

    def has_writes(self, now: datetime) -> bool:
        while self._timers and self._timers[0][0] <= now:
            dag_id = heapq.heappop(self._timers)[1]
            self._wakes_at.pop(dag_id, None)
            self.look_at(dag_id)
        for _ in range(budget.ROWS):
            if not self._may_create or len(self._due) == self._settings.max_dagruns_to_create_per_loop:
                break
            dag_id = self._may_create.pop()
            if self.knows(dag_id) and (self._wants_run(self._entries[dag_id], now) or dag_id in self._unsaved):
                self._due[dag_id] = None
        return bool(self._due or self._out_of_forecast)

    def create_due_runs(self, conn: Connection, now: datetime) -> list[RunHead]:
        """Create one run for each DAG that `has_writes` found due. If the commit fails, this object is of no use."""
        while self._out_of_forecast:
            component_rpc.post(
                conn, "processor", msgspec.json.encode(ProcessorRequest(self._out_of_forecast.pop())).decode()
            )
        due, self._due, created = self._due, {}, list[RunHead]()
        with dialects.brief_lock_waits(conn, LOCK_SECONDS):
            stop_at = time.perf_counter() + budget.CREATION_SECONDS
            for position, dag_id in enumerate(due):
                if sum(head.size for head in created) > budget.ROWS or (position and time.perf_counter() > stop_at):
                    self._due[dag_id] = None
                elif row := self._write_unless_locked(conn, self._entries[dag_id], now):
                    created.append(RunHead.of(row, len(versions.get_spec(conn, row.version_id).tasks)))
        return created

    def _write_unless_locked(self, conn: Connection, entry: schedules.Entry, now: datetime) -> RunRow | None:
        dag_id, last, planned = entry.header.dag_id, entry.last, entry.next
        has_events, row, may_want_more = dag_id in self._has_events, None, False
        try:
            with conn.begin_nested():
                if self._wants_run(entry, now) and (snapshot_id := schedules.snapshot_for_new_runs(conn, entry)):
                    row = (
                        self._create_for_events(conn, entry, now)
                        if has_events
                        else self._create_for_time(conn, entry, snapshot_id, now)
                    )
                    may_want_more = True
                if dag_id in self._unsaved:
                    schedules.save(conn, entry)
        except LockedError:
            entry.last, entry.next = last, planned
            if has_events:
                self._has_events.add(dag_id)
            heapq.heappush(self._timers, (now + LOCKED_FOR, dag_id))
            return None
        self._unsaved.discard(dag_id)
        if may_want_more:
            self.look_at(dag_id)
        return row

    def _check_forecast(self, entry: schedules.Entry) -> None:
        is_needed = entry.header.schedule.timetable.is_custom and self._settings.use_job_schedule and not entry.is_stale
        if is_needed and _foreseen(entry) is None:
            self._out_of_forecast.add(entry.header.dag_id)

    def _wants_run(self, entry: schedules.Entry, now: datetime) -> bool:
        dag_id = entry.header.dag_id
        if entry.is_paused or entry.is_stale or self._run_queues.active(dag_id) >= entry.header.max_active_runs:
            return False
        if dag_id in self.with_many_events or entry.header.undecided:
            return False
        if dag_id in self._has_events or (entry.next and entry.next.run_after <= now):
            return True
        if entry.next and entry.next.run_after != self._wakes_at.get(dag_id):
            self._wakes_at[dag_id] = entry.next.run_after
            heapq.heappush(self._timers, (entry.next.run_after, dag_id))
        return False

    def _create_for_time(
        self, conn: Connection, entry: schedules.Entry, snapshot_id: str, now: datetime
    ) -> RunRow | None:
        due = _take_due(entry, now)
        self._unsaved.add(entry.header.dag_id)
        self._check_forecast(entry)
        pattern = RunRow(
            dag_id=entry.header.dag_id,
            run_id="",
            run_type=RunType.SCHEDULED,
            version_id=entry.version_id,
            snapshot_id=snapshot_id,
            run_after=now,
            queued_at=now,
            triggered_by="timetable",
            team=entry.team,
        )
        # A person may have made a run for that logical date already, which then stands for it.
        made = new_runs.insert_planned(conn, pattern, [due] if due else [], versions.get_spec(conn, entry.version_id))
        outbox.send(conn, outbox.Subject.RUN, [row.id for row in made])
        return made[0] if made else None

    def _create_for_events(self, conn: Connection, entry: schedules.Entry, now: datetime) -> RunRow | None:
        self._has_events.remove(dag_id := entry.header.dag_id)
        if not _has_enough_events(conn, entry):
            return None
        if len(asset_queue.event_ids(conn, dag_id, most=budget.ROWS + 1)) > budget.ROWS:
            self.with_many_events[dag_id] = entry
            return None
        return create_for_events(conn, entry, now)


def _has_enough_events(conn: Connection, entry: schedules.Entry) -> bool:
    condition = entry.header.schedule.assets
    return condition is not None and asset_queue.has_enough_queued(conn, entry.header.dag_id, condition)


def create_for_events(conn: Connection, entry: schedules.Entry, now: datetime) -> RunRow | None:
    dag_id = entry.header.dag_id
    if not (_has_enough_events(conn, entry) and (events := asset_queue.event_ids(conn, dag_id))):
        return None
    if (snapshot_id := schedules.snapshot_for_new_runs(conn, entry)) is None:
        return None
    row = RunRow(
        dag_id=dag_id,
        run_id=f"{default_run_id(RunType.ASSET_TRIGGERED, now)}_{secrets.token_hex(4)}",
        run_type=RunType.ASSET_TRIGGERED,
        version_id=entry.version_id,
        snapshot_id=snapshot_id,
        run_after=now,
        queued_at=now,
        triggered_by="asset",
        team=entry.team,
    )
    new_runs.create_run(conn, row, versions.get_spec(conn, entry.version_id))
    asset_queue.consume(conn, dag_id, row.id, events)
    return row


def _take_due(entry: schedules.Entry, now: datetime) -> PlannedRun | None:
    """The run that is due, with the entry moved on to the one after."""
    schedule = entry.header.schedule
    due = entry.next if schedule.catchup else _plan(entry)
    # Without catch-up, a run that has had to wait gives way to a later one only if that is due by now.
    if not (schedule.timetable.is_custom or (due and due.run_after <= now)):
        due = entry.next
    if due:
        entry.last = due.interval
    entry.next = _plan(entry)
    return due


def _plan(entry: schedules.Entry) -> PlannedRun | None:
    if entry.header.undecided:
        return None
    if entry.header.schedule.timetable.is_custom:
        return next(iter(_foreseen(entry) or ()), None)
    try:
        return next(iter(Planner(entry.header).answer(NextRuns(entry.last, 1))), None)
    except Exception:
        log.exception("Cannot work out the next run of %s", entry.header.dag_id)
        return None


def _foreseen(entry: schedules.Entry) -> list[PlannedRun] | None:
    """What is left of a custom timetable's forecast. None if it takes a new one to know."""
    if entry.forecast is None or (remaining := entry.forecast.after(entry.last)) is None:
        return None
    is_outdated = remaining and max(remaining[0].run_after, entry.forecast.made_at) < datetime.now(UTC) - TRUSTED_FOR
    return None if is_outdated and not entry.header.schedule.catchup else remaining
