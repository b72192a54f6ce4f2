"""Taking a run to its end with the scheduler's own steps, one attempt at a time."""

import heapq
import itertools
import logging
import os
import socket
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rayflow.bundles.loading.dagbag import DagBag
from rayflow.core.changes import Changes
from rayflow.core.cluster import orders
from rayflow.core.cluster.workers import Worker
from rayflow.core.runs import advance, attempts
from rayflow.core.runs.graph import Graph
from rayflow.core.runs.run import Run
from rayflow.inprocess.sandbox import Sandbox
from rayflow.inprocess.waits import InlineTriggers
from rayflow.model.dag_spec import UNMAPPED, DagHeader, DagSpec
from rayflow.model.errors import NotFoundError, RayflowError
from rayflow.model.masking import Masker
from rayflow.model.protocol.cluster import SchedulingClass, WorkerReady
from rayflow.model.protocol.deferral import Fired
from rayflow.model.protocol.planning import PlannedRun, Query
from rayflow.model.protocol.work import ConnectionRecord, Outcome, Progress, RunRequest, RunSummary
from rayflow.model.rows import AttemptRow, InstanceRow
from rayflow.model.states import SUSPENDED, TaskState
from rayflow.operations.runs import triggering
from rayflow.sdk.context.dag_run import DagRun
from rayflow.sdk.definitions import definition_context
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.execution.task_runner import run_attempt
from rayflow.sdk.logs import attempt_log_to
from rayflow.sdk.runtime import use_runtime
from rayflow.sdk.serialization import serialize_dag
from rayflow.settings import settings
from rayflow.store.runs import live
from rayflow.timetables.planner import Planner

log = logging.getLogger("rayflow.test")


def run_dag(
    dag: DAG,
    *,
    logical_date: datetime | None,
    conf: dict[str, Any],
    variables: Mapping[str, str],
    connections: Mapping[str, ConnectionRecord],
) -> DagRun:
    session = Session(dag, variables, connections)
    with ExitStack() as stack:
        stack.callback(use_runtime, use_runtime(session.sandbox))
        stack.enter_context(_logging_to_the_terminal(session.sandbox.masker))
        date = logical_date and datetime.fromisoformat(logical_date.isoformat())
        run = session.run(RunRequest(dag.dag_id, logical_date=date, conf=conf))
    finished = DagRun(dag, orders.run_info(run), session.sandbox)
    finished.state, finished.end_date = run.row.state, run.row.end_date
    return finished


class Session:
    """The DAG under test, and any that its tasks trigger."""

    # Set while the DAG folder is read, since a file may call `test` at its top level.
    is_searching = False

    def __init__(self, dag: DAG, variables: Mapping[str, str], connections: Mapping[str, ConnectionRecord]) -> None:
        if Session.is_searching:
            raise RayflowError("Put the call of test() under `if __name__ == '__main__':`")
        self.sandbox = Sandbox(variables, connections, self._run_other)
        self.attempt_ids = itertools.count(1)
        self._folder = dag.folder
        self._dags: dict[str, tuple[DAG, DagSpec]] = {}
        self._add(dag)

    def run(self, request: RunRequest) -> Run:
        dag, spec = self._dags[request.dag_id]

        def ask(header: DagHeader, query: Query) -> list[PlannedRun]:
            with dag._code:
                return Planner(header, dag.timetable).answer(query)

        row = triggering.launch(self.sandbox.database, request, "test", date_by_default=True, run_type=None, ask=ask)
        with self.sandbox.database.read() as conn:
            (run,) = live.load_runs(conn, [(row, Graph(spec, settings().core.max_map_length), ())])
        with dag._code, InlineTriggers() as triggers:
            Driver(self, dag, run, triggers).drive()
        log.info("The run %s of %s has ended: %s", row.run_id, row.dag_id, row.state)
        return run

    def _add(self, dag: DAG) -> None:
        spec = serialize_dag(dag, Path(dag.fileloc).name)
        self.sandbox.register(spec)
        self._dags[dag.dag_id] = dag, spec

    def _run_other(self, request: RunRequest) -> RunSummary:
        if request.dag_id not in self._dags:
            Session.is_searching = True
            try:
                dag = DagBag(self._folder).get_dag(request.dag_id)
            finally:
                Session.is_searching = False
            if dag is None:
                raise NotFoundError(f"There is no DAG {request.dag_id!r} in {self._folder}")
            self._add(dag)
        caller = self.sandbox.attempt_id, self.sandbox.pushed
        with definition_context.afresh(None):
            row = self.run(request).row
        self.sandbox.attempt_id, self.sandbox.pushed = caller
        return RunSummary(row.run_id, row.state, row.logical_date)


class Driver:
    def __init__(self, session: Session, dag: DAG, run: Run, triggers: InlineTriggers) -> None:
        self._sandbox, self._dag, self._run, self._triggers = session.sandbox, dag, run, triggers
        self._changes = Changes(datetime.now(UTC), session.attempt_ids)
        self._ready: deque[InstanceRow | AttemptRow] = deque()
        # Sensors that sleep go last, since what they wait for may be another task's work.
        self._poking: deque[InstanceRow | AttemptRow] = deque()
        self._timers: list[tuple[datetime, int, InstanceRow | None]] = []
        self._order = itertools.count()

    def drive(self) -> None:
        run = self._run
        for node in run.task_runs.values():
            node.is_past_met = True
        advance.start(run, self._changes)
        while self._commit() or not run.row.end_date:
            if not (queue := self._ready or self._poking):
                self._wait()
            elif (item := queue.popleft()).state is TaskState.SCHEDULED:
                self._attempt(item)

    def _commit(self) -> bool:
        """Return whether anything is ready to run."""
        changes = self._changes
        changes.now = datetime.now(UTC)
        while self._timers and self._timers[0][0] <= changes.now:
            advance.on_timer(self._run, heapq.heappop(self._timers)[2], changes)
        advance.settle(self._run, changes)
        for wait in changes.deleted_triggers:
            self._triggers.cancel(wait)
        for item in changes.ready:
            pokes = isinstance(item, InstanceRow) and self._run.task_runs[item.task_id].spec.pokes
            (self._poking if pokes else self._ready).append(item)
        for moment, _, instance in changes.timers:
            heapq.heappush(self._timers, (moment, next(self._order), instance))
        self._save()
        return bool(self._ready or self._poking)

    def _save(self) -> None:
        self._changes.triggers.clear()  # Their arguments may hold credentials, and no triggerer will read them.
        with self._sandbox.database.write() as conn:
            live.save(conn, self._changes)
        self._changes = Changes(datetime.now(UTC), self._changes.attempt_ids)

    def _wait(self) -> None:
        seconds = (self._timers[0][0] - datetime.now(UTC)).total_seconds() if self._timers else None
        if seconds is None and not self._triggers:
            raise RayflowError(f"The run of {self._dag.dag_id} can go no further")
        for instance, wait, fired in self._triggers.wait(seconds):
            if instance.state in SUSPENDED and instance.attempt_id == wait:
                advance.on_fired(self._run, instance, fired, self._changes)

    def _attempt(self, item: InstanceRow | AttemptRow) -> None:
        run, sandbox = self._run, self._sandbox
        worker = Worker("test", SchedulingClass("test"), "this process")
        (attempt,) = attempts.queue(run, item, worker, self._changes)
        assignment = orders.assignment(run, [attempt], str)
        attempts.on_progress(run, Progress(attempt.id, datetime.now(UTC)), self._changes)
        self._save()
        name = attempt.callback or attempt.task_id + f"[{attempt.map_index}]" * (attempt.map_index != UNMAPPED)
        log.info("Running %s", name)
        sandbox.attempt_id, sandbox.pushed = attempt.id, []
        environment = dict(os.environ)
        if attempt.task_id and run.task_runs[attempt.task_id].spec.request.num_workers:
            # A gang of one, since a debugger can follow only one process.
            with socket.create_server(("127.0.0.1", 0)) as spare:
                worker.gang, worker.ready = [worker], WorkerReady(address="127.0.0.1", port=spare.getsockname()[1])
            os.environ.update({name: value for name, value in orders.rank_of(worker).environment.items() if value})
        assignment.orders[0].cache = "use"
        outcome = run_attempt(self._dag, attempt.task_id, assignment.run, assignment.orders[0], sandbox)
        for variable in os.environ.keys() - environment.keys():
            del os.environ[variable]
        os.environ.update(environment)
        if (outcome.error or "").startswith(("KeyboardInterrupt", "BdbQuit")):
            raise KeyboardInterrupt
        log.info("%s: %s", name, outcome.state)
        self._record(item, outcome)

    def _record(self, item: InstanceRow | AttemptRow, outcome: Outcome) -> None:
        outcome.values = (*self._sandbox.pushed, *outcome.values)
        self._changes.now = datetime.now(UTC)
        if outcome.state is TaskState.FAILED:
            outcome.due_at = self._changes.now
        attempts.on_outcome(self._run, outcome, self._changes)
        if outcome.deferral and isinstance(item, InstanceRow):
            if outcome.deferral.trigger:
                self._triggers.start(item, outcome.attempt_id, outcome.deferral.trigger)
            else:
                log.warning("Nobody can answer in a test, so the question is treated as out of time")
                advance.on_fired(self._run, item, Fired(timed_out=True), self._changes)


class MaskingFormatter(logging.Formatter):
    def __init__(self, masker: Masker) -> None:
        super().__init__("[%(asctime)s] %(levelname)s - %(message)s", "%T")
        self._masker = masker

    def format(self, record: logging.LogRecord) -> str:
        return self._masker.mask(super().format(record))


@contextmanager
def _logging_to_the_terminal(masker: Masker) -> Iterator[None]:
    """A program that has set up logging keeps its own handlers."""
    root, handler = logging.getLogger(), logging.StreamHandler()
    level = root.level
    handler.setFormatter(MaskingFormatter(masker))
    if is_own := not root.handlers:
        root.addHandler(handler)
    root.setLevel(min(level, logging.INFO))
    try:
        with attempt_log_to(handler) if is_own else nullcontext():
            yield
    finally:
        root.removeHandler(handler)
        root.setLevel(level)
