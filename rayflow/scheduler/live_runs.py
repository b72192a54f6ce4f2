"""The runs that the leader holds in memory, and what it knows of their DAGs, pools and backfills."""

import heapq
import itertools
from collections.abc import Collection
from datetime import datetime
from functools import lru_cache

from rayflow.core import advance, deadlines
from rayflow.core.admission import Admission
from rayflow.core.changes import Changes
from rayflow.core.graph import Graph
from rayflow.core.run import Run
from rayflow.core.turns import Turns
from rayflow.model.rows import InstanceRow, RunRow
from rayflow.model.states import LIVE, SUSPENDED, RunState
from rayflow.scheduler.calendar import Calendar
from rayflow.scheduler.faults import Blaming
from rayflow.scheduler.past import PastWatch
from rayflow.settings import Settings
from rayflow.store import calendar, live, signals, versions, waits
from rayflow.store.database import Connection, Database
from rayflow.store.signals import Subject

CACHED_GRAPHS = 256
FEW_TIMERS = 1000


class LiveRuns:
    def __init__(self, settings: Settings, database: Database, admission: Admission) -> None:
        self._settings = settings
        self._database = database
        self._admission = admission
        self._turns = Turns()
        self._past = PastWatch()
        self.calendar = Calendar(settings.scheduler, self._turns)
        self._graph = lru_cache(CACHED_GRAPHS)(self._read_graph)
        self._rows: dict[int, RunRow] = {}
        # Runs that are running or have attempts out. Any other is only a row.
        self.loaded: dict[int, Run] = {}
        # The runs that this pass has changed in memory, and those to read again in the next.
        self.touched: dict[int, Run] = {}
        self.to_reload: set[int] = set()
        self._timers: list[tuple[datetime, int, int, InstanceRow | None]] = []
        self._timer_order = itertools.count()
        self._most_timers = FEW_TIMERS

    def load_all(self, reader: Connection, changes: Changes) -> None:
        self._admission.gates.set_pools(calendar.pool_sizes(reader))
        self._update_dags(reader, None)
        self.to_reload.update(live.live_run_ids(reader))
        self._reload(reader, changes)

    def hear(self, reader: Connection, heard: signals.Pending, changes: Changes) -> None:
        keys = heard.keys
        if keys[Subject.POOL]:
            self._update_pools(reader)
        if keys[Subject.DAG]:
            self._update_dags(reader, keys[Subject.DAG])
        if keys[Subject.BACKFILL]:
            self._update_backfills(reader, set(map(int, keys[Subject.BACKFILL])))
        self.calendar.note_events(keys[Subject.ASSET])
        self.to_reload.update(map(int, keys[Subject.RUN]))
        self._reload(reader, changes)
        for wait, fired in waits.fired(reader, set(map(int, keys[Subject.TRIGGER]))):
            instance = (run := self.touch(wait.run)) and run.instance(wait.task_id, wait.map_index)
            if run and instance and instance.state in SUSPENDED and instance.attempt_id == wait.id:
                advance.on_fired(run, instance, fired, changes)

    def touch(self, run_id: int) -> Run | None:
        if run := self.loaded.get(run_id):
            self.touched[run_id] = run
        return run

    def track(self, row: RunRow, now: datetime) -> None:
        self._rows[row.id] = row
        self._turns.track(row, now)
        self._set_deadline_timer(row)

    def next_wake(self, now: datetime) -> datetime | None:
        if self.to_reload or self._past.to_check:
            return now
        moments = (
            self._timers[0][0] if self._timers else None,
            self._turns.next_wake(now),
            self.calendar.next_wake(now),
        )
        return min(filter(None, moments), default=None)

    def advance(self, changes: Changes) -> None:
        """Take every run as far as it can go."""
        while self._timers and self._timers[0][0] <= changes.now:
            _, _, run_id, instance = heapq.heappop(self._timers)
            with Blaming(run_id):
                self._on_timer(run_id, instance, changes)
        looked_at = {self._rows[run_id].dag_id for run_id, _ in self._past.to_check if run_id in self._rows}
        if self._past.to_check:
            self.touched.update((run.row.id, run) for run in self._past.check(self._database, self.loaded))
        self._settle(changes)
        self._start_runs(changes)
        if self._make_way(looked_at.union(run.row.dag_id for run in self.touched.values()), changes):
            self._start_runs(changes)

    def on_committed(self, changes: Changes) -> None:
        for moment, run_id, instance in changes.timers:
            heapq.heappush(self._timers, (moment, next(self._timer_order), run_id, instance))
        self._past.to_check.update(changes.past_questions)
        for run_id, run in self.touched.items():
            self._past.on_committed(run)
            if run.row.state is not RunState.RUNNING and not run.attempts:
                self._unload(run_id)
                if run.row.end_date and not run.row.deadline_at:
                    del self._rows[run_id]
        self.touched.clear()
        if len(self._timers) > self._most_timers:
            self._drop_timers_of_ended_runs()

    def on_stale(self) -> None:
        """The commit was refused, so what this pass did in memory is void."""
        for run_id in self.touched:
            self._drop(run_id)
        self.to_reload.update(self.touched)
        self.touched.clear()

    def _on_timer(self, run_id: int, instance: InstanceRow | None, changes: Changes) -> None:
        row = self._rows.get(run_id)
        if row and row.deadline_at and row.deadline_at <= changes.now:
            self._load([row])
            deadlines.on_timer(self.loaded[run_id], changes)
            self._set_deadline_timer(row)
        if run := self.touch(run_id):
            advance.on_timer(run, instance, changes)

    def _drop_timers_of_ended_runs(self) -> None:
        """A time limit of a week would otherwise keep a week's task instances in memory."""
        self._timers = [timer for timer in self._timers if timer[2] in self._rows]
        heapq.heapify(self._timers)
        self._most_timers = 2 * len(self._timers) + FEW_TIMERS

    def _set_deadline_timer(self, row: RunRow) -> None:
        if row.deadline_at:
            heapq.heappush(self._timers, (row.deadline_at, next(self._timer_order), row.id, None))

    def _settle(self, changes: Changes) -> None:
        for run in self.touched.values():
            with Blaming(run.row.id):
                advance.settle(run, changes)
            if run.row.end_date:
                self._free_turn(run.row)

    def _start_runs(self, changes: Changes) -> None:
        while rows := list(self._turns.take_startable(changes.now)):
            self._load(rows)
            for row in rows:
                with Blaming(row.id):
                    advance.start(self.loaded[row.id], changes)
            self._settle(changes)

    def _make_way(self, dag_ids: Collection[str], changes: Changes) -> bool:
        """A run that can only wait for an earlier one must not hold the turn that the earlier one needs."""
        has_made_way = False
        for run_id, previous in self._past.waiting_in(dag_ids):
            run = self.loaded.get(run_id)
            is_in_the_way = run and run.row.state is RunState.RUNNING and self._turns.is_waiting_with(previous, run.row)
            if run and is_in_the_way and advance.is_stalled(run):
                self.touch(run_id)
                advance.requeue(run, changes)
                self._turns.track(run.row, changes.now)
                has_made_way = True
        return has_made_way

    def _load(self, rows: Collection[RunRow]) -> None:
        if wanted := [(row, self._graph_of(row), ()) for row in rows if row.id not in self.loaded]:
            with self._database.read() as reader:
                self.loaded.update((run.row.id, run) for run in live.load_runs(reader, wanted))
        for row in rows:
            self.touch(row.id)

    def _reload(self, reader: Connection, changes: Changes) -> None:
        found = {row.id: row for row in live.run_rows(reader, self.to_reload)}
        for run_id in self.to_reload - found.keys():
            changes.stops += self.loaded[run_id].attempts.values() if run_id in self.loaded else ()
            self._drop(run_id)
            self._past.on_deleted(run_id)
        self.to_reload.clear()
        rows = [r for r in found.values() if r.id not in self._rows or r.revision != self._rows[r.id].revision]
        if unknown := {row.dag_id for row in rows if not self.calendar.knows(row.dag_id)}:
            self._update_dags(reader, unknown)
        if backfills := {row.backfill_id for row in rows if row.backfill_id and not self._turns.knows(row.backfill_id)}:
            self._update_backfills(reader, backfills)
        out = live.unfinished_attempts(reader, [row.id for row in rows])
        wanted = []
        for row in rows:
            self._drop(row.id)
            self._past.on_changed_by_hand(row.dag_id)
            if row.state in LIVE or row.deadline_at or out[row.id]:
                self.track(row, changes.now)
            if row.state is RunState.RUNNING or out[row.id]:
                wanted.append((row, self._graph_of(row), out[row.id]))
        for run in live.load_runs(reader, wanted):
            self.loaded[run.row.id] = self.touched[run.row.id] = run
            with Blaming(run.row.id):
                self._admission.hold(run)
                advance.resume(run, changes)

    def _update_pools(self, reader: Connection) -> None:
        """A task's slots are worked out when it joins the queue, so a change in how they count reloads its run."""
        if recounted := self._admission.gates.set_pools(calendar.pool_sizes(reader)):
            for run_id, run in list(self.loaded.items()):
                if any(node.spec.pool in recounted for node in run.nodes.values()):
                    self._drop(run_id)
                    self.to_reload.add(run_id)

    def _update_dags(self, reader: Connection, dag_ids: Collection[str] | None) -> None:
        entries = calendar.entries(reader, dag_ids)
        self.calendar.update(entries)
        for dag_id, entry in entries.items():
            self._admission.gates.set_paused(dag_id, entry.is_paused)
            self._turns.set_limit(dag_id, 0 if entry.is_paused else entry.header.max_active_runs)

    def _update_backfills(self, reader: Connection, ids: Collection[int]) -> None:
        for row in calendar.backfill_limits(reader, ids):
            self._turns.set_limit(row.id, 0 if row.is_paused else row.max_active_runs, is_backwards=row.run_backwards)

    def _free_turn(self, row: RunRow) -> None:
        self._turns.forget(row)
        self.calendar.look_at(row.dag_id)

    def _drop(self, run_id: int) -> None:
        if row := self._rows.pop(run_id, None):
            self._free_turn(row)
        self._unload(run_id)

    def _unload(self, run_id: int) -> None:
        if run := self.loaded.pop(run_id, None):
            self._admission.forget(run)

    def _graph_of(self, row: RunRow) -> Graph:
        with Blaming(row.id):
            return self._graph(row.version_id)

    def _read_graph(self, version_id: int) -> Graph:
        with self._database.read() as reader:
            return Graph(versions.get_spec(reader, version_id), self._settings.core.max_map_length)
