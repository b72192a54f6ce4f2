"""The scheduler that holds the lease. One pass: take what is waiting, step the core, commit, and then act."""

import itertools
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from queue import Empty, SimpleQueue

import msgspec

from rayflow.core import advance, attempts
from rayflow.core.admission import Admission, Dispatch, Lane
from rayflow.core.changes import Changes
from rayflow.core.run import Run
from rayflow.executors import Executor
from rayflow.model.cluster import PackageNeed, Shape
from rayflow.model.rows import InstanceRow
from rayflow.model.states import RunState, TaskState
from rayflow.model.tokens import attempt_token
from rayflow.model.work import Progress
from rayflow.operations import data_keys
from rayflow.operations.cluster import CLUSTER_QUESTION
from rayflow.operations.packages import PACKAGES_QUESTION
from rayflow.operations.runs import set_paused
from rayflow.operations.vault import Vault
from rayflow.scheduler import dispatching, packages, viewing
from rayflow.scheduler.calls import Report
from rayflow.scheduler.demand import Obstacle
from rayflow.scheduler.faults import Blaming, blame_unsaved
from rayflow.scheduler.fleet import Fleet
from rayflow.scheduler.live_runs import LiveRuns
from rayflow.scheduler.pending_reasons import PendingReasons
from rayflow.settings import Settings
from rayflow.store import heartbeats, inquiries, lease, live, past, signals
from rayflow.store.database import OUTAGES, Connection, Database
from rayflow.store.installation import get_installation

log = logging.getLogger(__name__)

# How soon a rotation's new key comes into use.
DATA_KEY_SECONDS = 60


class Leader:
    """All that it holds is a cache of the rows and the journals. After any error, a new one takes its place."""

    def __init__(
        self,
        settings: Settings,
        database: Database,
        conn: Connection,
        executors: Mapping[str, Executor],
        generation: int,
    ) -> None:
        self._settings = settings
        self._database = database
        self._conn = conn
        self._generation = generation
        self._vault = Vault(database, settings)
        self._read_data_key()
        with database.read() as reader:
            self._token_for = partial(attempt_token, get_installation(reader).signing_key)
            self._next_attempt_id = max(live.highest_attempt_id(reader) + 1, time.time_ns() // 1000)
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.fleet = Fleet(executors, settings, self._next_attempt_id, self._inbox.put)
        own_urls = (executor.dashboard_url for executor in executors.values())
        self._dashboard_url = settings.ray.dashboard_url or next(filter(None, own_urls), None)
        self._default_executor = next(iter(executors))
        self._admission = Admission(self.fleet.placement, list(executors), settings.core.slots)
        self._runs = LiveRuns(settings, database, self._admission)
        self._obstructed: dict[Lane, Obstacle] = {}
        self._has_signals = True
        self._next_renewal = 0.0
        # Admission has failed tasks in this pass, which their runs have yet to take in.
        self._has_refused = False

    def wake(self) -> None:
        """Safe to call from any thread, and from a signal handler."""
        self._inbox.put(partial(setattr, self, "_has_signals", True))

    def lead(self, should_stop: Callable[[], bool]) -> None:
        self._take_over()
        while not should_stop():
            self._pass()
            self._wait()
        self._pass()

    def _take_over(self) -> None:
        changes = self._new_changes()
        with self._database.read() as reader:
            self._runs.load_all(reader, changes)
            last_heard = heartbeats.latest(reader).get("scheduler", changes.now)
        dispatching.adopt_all(self.fleet, self._runs.loaded.values(), last_heard)
        self.fleet.follow(self.fleet.placement.warm_up(Shape(self._default_executor), time.monotonic()))
        # Not in the same pass as any signal, which could reload a run that these changes refer to.
        self._step(changes, signals.Pending())

    def _wait(self) -> None:
        now = datetime.now(UTC)
        seconds = min(self.fleet.seconds_to_next_tick(), self._next_renewal - time.monotonic())
        if moment := self._runs.next_wake(now):
            seconds = min(seconds, (moment - now).total_seconds())
        with suppress(Empty):
            self._inbox.get(timeout=0 if self._has_signals or self.fleet.reports else max(seconds, 0))()
            while True:
                self._inbox.get_nowait()()

    def _new_changes(self) -> Changes:
        # Ids follow the clock, so they keep rising even after the database is restored from a backup.
        return Changes(datetime.now(UTC), itertools.count(max(self._next_attempt_id, time.time_ns() // 1000)))

    def _pass(self) -> None:
        changes, heard = self._new_changes(), signals.Pending()
        if self._has_signals or self._runs.to_reload:
            with self._database.read() as reader:
                heard = signals.pending(reader)
                self._has_signals = len(heard.ids) == signals.MOST_AT_ONCE
                self._runs.hear(reader, heard, changes)
        self._step(changes, heard)

    def _step(self, changes: Changes, heard: signals.Pending) -> None:
        self._keep_calendar(changes)
        if time.monotonic() > self._data_key_read_at + DATA_KEY_SECONDS:
            self._read_data_key()
        self.fleet.tick()
        for report in self.fleet.reports:
            with Blaming(report.run_id):
                self._apply(report, changes)
        self._runs.advance(changes)
        dispatches = self._admit(changes)
        while self._has_refused:
            self._has_refused = False
            self._runs.advance(changes)
            dispatches += self._admit(changes)
        self._next_attempt_id = next(changes.attempt_ids)
        try:
            self._commit(changes, heard)
        except live.StaleRunsError:
            # Reports are kept and applied again to the reloaded runs.
            for host in {dispatch.host for dispatch in dispatches}:
                self.fleet.set_idle(host)
            self._runs.on_stale()
        except (*OUTAGES, lease.LeaseLostError):
            raise
        except Exception:
            blame_unsaved(self._conn, changes, self._runs.touched.values())
            raise
        else:
            self._act(changes, dispatches)
            self._runs.on_committed(changes)

    def _read_data_key(self) -> None:
        self._data_key, self._data_key_read_at = data_keys.fetch(self._database, self._vault, None), time.monotonic()

    def _keep_calendar(self, changes: Changes) -> None:
        """This transaction also renews the lease."""
        if self._runs.calendar.has_writes(changes.now) or time.monotonic() >= self._next_renewal:
            with self._conn.begin():
                lease.renew(self._conn, self._generation)
                heartbeats.beat(self._conn, "scheduler", changes.now)
                created = self._runs.calendar.create_due_runs(self._conn, changes.now)
            self._next_renewal = time.monotonic() + self._settings.scheduler.scheduler_heartbeat_sec
            for row in created:
                self._runs.track(row, changes.now)

    def _apply(self, report: Report, changes: Changes) -> None:
        run_id, attempt_id, news = report
        run = self._runs.touch(run_id)
        if run is None or (attempt := run.attempts.get(attempt_id)) is None:
            return
        if isinstance(news, Progress):
            attempts.on_progress(run, news, changes)
            return
        if news is None:
            attempts.on_revoked(run, attempt_id, changes)
        else:
            attempts.on_outcome(run, news, changes)
            if news.started_at and attempt.end_date:
                self._admission.observe(
                    run.row.dag_id, attempt.task_id, (attempt.end_date - news.started_at).total_seconds()
                )
        if attempt.rank is None or not any(other.lead_id == attempt.lead_id for other in run.attempts.values()):
            self._admission.release(run_id, attempt.lead_id)
        if attempt.lead_id in changes.triggers:
            self._admission.hold_deferred(run, run.nodes[attempt.task_id].instances[attempt.map_index])

    def _admit(self, changes: Changes) -> list[Dispatch]:
        for wait, run_id in changes.deleted_triggers.items():
            self._admission.release(run_id, wait)
        for item in changes.ready:
            self._admission.add(self._runs.loaded[item.run], item)
        changes.ready.clear()
        dispatches = self._admission.admit(changes)
        for dispatch in dispatches:
            self._runs.touch(dispatch.run.row.id)
        obstacles = self.fleet.plan(self._admission.demand())
        before = self._obstructed
        self._obstructed = {
            lane: one for shape, one in obstacles.items() for lane in self._admission.waiting_for(shape)
        }
        for lane in before.keys() - self._obstructed.keys():
            self._show_obstacle(lane, None, changes)
        for lane, obstacle in self._obstructed.items():
            self._show_obstacle(lane, obstacle, changes)
        return dispatches

    def _show_obstacle(self, lane: Lane, obstacle: Obstacle | None, changes: Changes) -> None:
        """None is for one that has gone."""
        run, reason = lane.run, obstacle.reason if obstacle else None
        is_final = bool(obstacle and obstacle.is_final)
        if not (lane.items and isinstance(last := lane.items[-1], InstanceRow)) or (
            last.reason == reason and not is_final
        ):
            return
        if reason and reason != run.nodes[last.task_id].obstacle:
            log.warning("%s of %s cannot start. %s", last.task_id, run.row.dag_id, reason)
        run.nodes[last.task_id].obstacle = reason
        self._runs.touch(run.row.id)
        # The last has to be one that gets the reason, or every pass would come this far.
        while lane.items[-1].state is not TaskState.SCHEDULED and len(lane.items) > 1:
            lane.items.pop()
        for instance in lane.items:
            if isinstance(instance, InstanceRow) and instance.state is TaskState.SCHEDULED:
                if reason and is_final:
                    advance.refuse(run, instance, reason, changes)
                    self._has_refused = True
                elif instance.reason != reason:
                    run.set_state(instance, TaskState.SCHEDULED, changes, reason)

    def _commit(self, changes: Changes, heard: signals.Pending) -> None:
        if not (changes.has_writes or heard.ids):
            return
        for trigger in changes.triggers.values():
            trigger.kwargs = trigger.kwargs and self._vault.encrypt(trigger.kwargs)
        with self._conn.begin():
            if revisions := {run_id: run.row.revision for run_id, run in self._runs.touched.items()}:
                live.guard(self._conn, self._generation, revisions)
            else:
                lease.renew(self._conn, self._generation)
            live.save(self._conn, changes)
            for run_id in changes.runs:
                self._pause_if_failing(self._runs.loaded[run_id])
            if heard.keys[signals.Subject.INQUIRY]:
                self._answer_inquiries()
            signals.acknowledge(self._conn, heard)

    def _pause_if_failing(self, run: Run) -> None:
        dag_id, most = run.row.dag_id, run.graph.header.max_consecutive_failed_dag_runs
        if most and run.row.state is RunState.FAILED and past.have_all_failed(self._conn, dag_id, most):
            log.warning("Pausing %s, since its last %d runs have failed", dag_id, most)
            set_paused(self._conn, dag_id, True)

    def _answer_inquiries(self) -> None:
        asked = inquiries.unanswered(self._conn, "scheduler")
        inquiries.answer(self._conn, {id: self._answer(question) for id, question in asked.items()})

    def _answer(self, question: str) -> str:
        runs = self._runs.loaded
        if question.startswith(PACKAGES_QUESTION):
            needs = msgspec.json.decode(question.removeprefix(PACKAGES_QUESTION), type=list[PackageNeed])
            return msgspec.json.encode(packages.answer(self.fleet, self._default_executor, needs)).decode()
        if question != CLUSTER_QUESTION:
            return PendingReasons(runs, self._admission, self.fleet.placement).explain(*msgspec.json.decode(question))
        return msgspec.json.encode(
            viewing.view(runs, self._admission, self.fleet.placement, self._dashboard_url)
        ).decode()

    def _act(self, changes: Changes, dispatches: list[Dispatch]) -> None:
        dispatching.send_all(self.fleet, dispatches, self._token_for, self._data_key)
        self.fleet.after_commit()
        for attempt in changes.stops:
            self.fleet.stop(attempt.host, attempt.id)
