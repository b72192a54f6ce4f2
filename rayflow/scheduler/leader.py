"""The scheduler that holds the lease. One pass: take what is waiting, step the core, commit, and then act."""

import itertools
import math
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import closing
from datetime import UTC, datetime
from functools import partial

from rayflow.core.cluster.batches import Report
from rayflow.core.queueing.admission import Admission, Dispatch
from rayflow.core.runs import attempts
from rayflow.executors import Executor
from rayflow.model.protocol.cluster import SchedulingClass
from rayflow.model.protocol.tokens import attempt_token
from rayflow.model.protocol.work import AttemptEvent, Outcome, Progress, Revoked
from rayflow.model.rows import RunRow
from rayflow.operations.secrets import data_keys
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.scheduler.error_boundary import RunErrorBoundary
from rayflow.scheduler.events import Inbox, Woken
from rayflow.scheduler.rpc.handler import RpcHandler
from rayflow.scheduler.runs import saving
from rayflow.scheduler.runs.large_steps import LargeSteps
from rayflow.scheduler.runs.live_runs import LiveRuns
from rayflow.scheduler.runs.steps import Step, with_writes
from rayflow.scheduler.workers import dispatching, recent_use
from rayflow.scheduler.workers.manager import WorkerManager
from rayflow.scheduler.workers.parents import Parents
from rayflow.scheduler.workers.unschedulable import Obstacles
from rayflow.settings import Settings
from rayflow.store.coordination import heartbeats, lease, outbox
from rayflow.store.db import dialects
from rayflow.store.db.database import OUTAGES, Connection, Database, LockedError
from rayflow.store.db.installation import get_installation
from rayflow.store.runs import live

# How soon a rotation's new key comes into use.
DATA_KEY_SECONDS = 60
# A commit skips the runs that are locked. This is for any other row that it meets a lock on.
LOCK_SECONDS = 0.1
# How long a run that needs such a row is left out. Each try costs every other run `LOCK_SECONDS`.
BLOCKED_SECONDS = 1
MOST_TRIES = 100


class Leader:
    """Schedules all runs, in passes, for as long as it holds the lease.

    All that it holds is a cache of the rows and the journals. After any error, a new one takes its place.
    """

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
        self._secrets_store = SecretsStore(database, settings)
        self._read_data_key()
        with database.read() as reader:
            self._token_for = partial(attempt_token, get_installation(reader).signing_key)
            self._next_attempt_id = max(live.highest_attempt_id(reader) + 1, time.time_ns() // 1000)
        self._inbox = Inbox()
        # Attempt ids rise from each leader to the next, so the first of them serves as its term.
        self.manager = WorkerManager(executors, settings, self._next_attempt_id, self._inbox)
        self._batches = self.manager.batches
        own_urls = (executor.dashboard_url for executor in executors.values())
        dashboard_url = settings.ray.dashboard_url or next(filter(None, own_urls), None)
        self._default_executor = next(iter(executors))
        self._admission = Admission(self.manager.placement, list(executors), settings.core.slots)
        self._large_steps = LargeSteps(database, self._secrets_store, generation, self.wake)
        self._runs = LiveRuns(settings, database, self._admission, self.manager.placement.quotas, self._large_steps)
        self._parents = Parents(self._runs, self._admission, self.manager.placement, self._batches)
        self._obstacles = Obstacles(self._admission, self._runs)
        self._rpc = RpcHandler(
            database, self._runs, self._admission, self.manager, self._default_executor, dashboard_url
        )
        # By DAG: the runs that large steps are making from their assets' events.
        self._creating: dict[str, Future[RunRow | None]] = {}
        self._has_messages = True
        self._next_renewal = 0.0
        with conn.begin():
            dialects.limit_lock_waits(conn, LOCK_SECONDS)

    def wake(self) -> None:
        """Have the next pass read the outbox. It is safe to call from any thread, and from a signal handler."""
        self._inbox.post(Woken())

    def lead(self, should_stop: Callable[[], bool]) -> None:
        with closing(self._large_steps):
            self._take_over()
            while not should_stop():
                self._pass()
                self._wait()
            self._batches.revoke_handed_back(due_by=math.inf)
            self._pass()

    def _take_over(self) -> None:
        now = self._begin_pass()
        with self._database.read() as reader:
            self._runs.load_all(reader)
            recent_use.recall(reader, self.manager.placement, now)
            last_heard = heartbeats.latest(reader).get("scheduler", now)
        dispatching.adopt_all(self._batches, self._runs.loaded.values(), last_heard)
        self.manager.follow(self.manager.placement.warm_up(SchedulingClass(self._default_executor), time.monotonic()))
        self._schedule(now, outbox.Pending())

    def _wait(self) -> None:
        self._handle_events(timeout=max(self._seconds_to_next_pass(), 0))

    def _handle_events(self, timeout: float) -> None:
        for event in self._inbox.take(timeout):
            if isinstance(event, Woken):
                self._has_messages = True
            else:
                self.manager.handle(event, time.monotonic())

    def _seconds_to_next_pass(self) -> float:
        if self._has_messages or self._has_work_left():
            return 0
        now, renewal = datetime.now(UTC), self._next_renewal - time.monotonic()
        seconds = min(
            self.manager.seconds_to_next_tick(),
            self._rpc.seconds_to_next_round(),
            self._parents.seconds_to_next_response(),
            renewal,
        )
        moment = self._runs.next_wake(now)
        return min(seconds, (moment - now).total_seconds()) if moment else seconds

    def _has_work_left(self) -> bool:
        return bool(self._obstacles.to_write) or any(
            one.run_id not in self._runs.unavailable for one in self._batches.reports
        )

    def _begin_pass(self) -> datetime:
        self._runs.begin_pass(now := datetime.now(UTC))
        return now

    def _pass(self) -> None:
        now, messages = self._begin_pass(), outbox.Pending()
        if self._has_messages:
            with self._database.read() as reader:
                messages = outbox.pending(reader)
            self._has_messages = messages.has_more
            if messages.keys[outbox.Subject.RPC]:
                self._rpc.is_asked = True
        self._take_created_runs()
        self._runs.on_messages(messages)
        self._schedule(now, messages)

    def _schedule(self, now: datetime, messages: outbox.Pending) -> None:
        runs, manager = self._runs, self.manager
        self._create_runs(now)
        if time.monotonic() > self._data_key_read_at + DATA_KEY_SECONDS:
            self._read_data_key()
        manager.tick(time.monotonic())
        # A report that is applied twice changes nothing, so it is kept until a pass has committed its run.
        unapplied = {report.run_id for report in self._batches.reports if report.run_id in runs.unavailable}
        for report in self._batches.reports:
            if step := runs.step_of(report.run_id):
                with RunErrorBoundary(report.run_id):
                    self._apply(report.event, step)
        self._parents.apply_requests()
        self._obstacles.write_reasons()
        runs.advance()
        self._parents.note_changes()
        manager.withhold(self._with_unsaved_reports(unapplied))
        dispatches = self._admit(now)
        self._obstacles.note(manager.plan(self._admission.demand(now.timestamp()), self._admission.head_of))
        self._commit(messages)
        self._act(dispatches, self._with_unsaved_reports(unapplied))
        self._rpc.answer_some()

    def _admit(self, now: datetime) -> list[Dispatch]:
        # Ids follow the clock, so they keep rising even after the database is restored from a backup.
        attempt_ids = itertools.count(max(self._next_attempt_id, time.time_ns() // 1000))
        dispatches = self._admission.admit(self._runs.changes_of, attempt_ids, now.timestamp())
        self._next_attempt_id = next(attempt_ids)
        return dispatches

    def _with_unsaved_reports(self, unapplied: set[int]) -> set[int]:
        """The runs whose reports this pass does not commit."""
        if not (unavailable := self._runs.unavailable):
            return unapplied
        return unapplied.union(report.run_id for report in self._batches.reports if report.run_id in unavailable)

    def _read_data_key(self) -> None:
        self._data_keys = data_keys.current(self._database, self._secrets_store)
        self._data_key_read_at = time.monotonic()

    def _create_runs(self, now: datetime) -> None:
        """Create the runs that are due, in a transaction that also renews the lease."""
        creator = self._runs.run_creator
        if not (creator.has_writes(now) or time.monotonic() >= self._next_renewal):
            return
        with self._conn.begin():
            # It cannot be tried again, and nobody holds the lease's row for long.
            dialects.limit_lock_waits(self._conn, dialects.LOCK_SECONDS, only_this_one=True)
            lease.renew(self._conn, self._generation)
            heartbeats.beat(self._conn, "scheduler", now)
            created = creator.create_due_runs(self._conn, now)
        self._next_renewal = time.monotonic() + self._settings.scheduler.scheduler_heartbeat_sec
        for head in created:
            self._runs.track(head)
        for dag_id in creator.with_many_events.keys() - self._creating.keys():
            self._creating[dag_id] = self._large_steps.create_for_events(creator.with_many_events[dag_id])

    def _take_created_runs(self) -> None:
        for dag_id in [dag_id for dag_id, creation in self._creating.items() if creation.done()]:
            row = self._creating.pop(dag_id).result()
            self._runs.run_creator.on_events_taken(dag_id, datetime.now(UTC))
            # At once, so that it counts against max_active_runs.
            if row:
                self._runs.changed_by_others.add(row.id)

    def _apply(self, event: AttemptEvent, step: Step) -> None:
        """Apply an event to its run, and free the slots of an attempt that is over."""
        run, changes = step.run, step.changes
        if (attempt := run.attempts.get(event.attempt_id)) is None:
            return
        step.reports += 1
        attempts.on_event(run, event, changes)
        if isinstance(event, Progress):
            return
        if isinstance(event, Outcome) and event.started_at and attempt.end_date:
            seconds = (attempt.end_date - event.started_at).total_seconds()
            self._admission.durations.observe(run.row.dag_id, attempt.task_id, seconds)
        self._parents.on_attempt_ended(attempt)
        if attempt.rank is None or not run.is_in_flight(attempt.lead_id):
            self._admission.release(run.row.id, attempt.lead_id)
        if attempt.lead_id in changes.triggers:
            self._admission.hold_deferred(run, run.task_runs[attempt.task_id].instances[attempt.map_index])

    def _commit(self, messages: outbox.Pending) -> None:
        """Write the pass's steps in one transaction, leaving out the runs that someone else has changed or locked."""
        steps = self._runs.steps
        for step in steps.values():
            saving.seal_triggers(self._secrets_store, step)
        for tries in itertools.count(1):
            try:
                self._try_to_commit(messages)
                return
            except LockedError:
                if tries == MOST_TRIES:
                    raise
                self._runs.discard_steps(saving.find_blocked(self._conn, with_writes(steps.values())), BLOCKED_SECONDS)
            except (*OUTAGES, lease.LeaseLostError):
                raise
            except Exception:
                saving.find_blocked(self._conn, with_writes(steps.values()))
                raise

    def _try_to_commit(self, messages: outbox.Pending) -> None:
        steps = self._runs.steps
        revisions = {step.run.row.id: step.run.row.revision for step in with_writes(steps.values())}
        if not (revisions or messages.ids):
            return
        with self._conn.begin():
            if refused := live.guard(self._conn, self._generation, revisions):
                self._runs.discard_steps(refused, 0)
            saving.save(self._conn, with_writes(steps.values()))
            outbox.acknowledge(self._conn, messages)

    def _act(self, dispatches: list[Dispatch], with_unsaved_reports: Collection[int]) -> None:
        """Carry out what the commit has made safe: send batches, start and end workers, and stop attempts."""
        runs, manager, batches = self._runs, self.manager, self._batches
        batches.drop_saved_reports(with_unsaved_reports)
        # A new batch would wipe the journal, which has the only other copy of a report.
        blocked, sent = {report.worker for report in self._batches.reports}, []
        for dispatch in dispatches:
            run_id = dispatch.run.row.id
            if run_id in runs.unavailable:
                for attempt in dispatch.attempts:
                    self._admission.release(run_id, attempt.lead_id)
            elif dispatch.worker in blocked:
                batches.reports += (
                    Report(run_id, Revoked(attempt.id), dispatch.worker) for attempt in dispatch.attempts
                )
            else:
                sent.append(dispatch)
        dispatching.send_all(batches, sent, self._token_for, self._data_keys)
        self._parents.respond()
        for unused in {dispatch.worker for dispatch in dispatches} - {dispatch.worker for dispatch in sent}:
            manager.set_idle(unused)
        manager.after_commit()
        runs.on_committed()
        while runs.to_stop:
            attempt = runs.to_stop.pop()
            if attempt.worker:
                batches.stop(attempt.worker, attempt.id)
        if runs.deleted:
            batches.stop_runs(runs.deleted)
            runs.deleted.clear()
