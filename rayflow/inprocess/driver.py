"""`dag.test()`: taking a run to its end in this process."""

import itertools
import logging
import os
import re
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from rayflow.bundles.loading.dagbag import DagBag
from rayflow.bundles.loading.local_folders import FolderScope
from rayflow.core.changes import Changes
from rayflow.core.cluster.workers import Worker
from rayflow.core.runs import children, instances, orders
from rayflow.core.runs.child_news import ChildNews
from rayflow.core.runs.graph import Graph
from rayflow.core.runs.run import Run
from rayflow.core.sequential import SequentialRun
from rayflow.inprocess.sandbox import Sandbox
from rayflow.inprocess.waits import InlineTriggers
from rayflow.model.dag_spec import DagHeader, DagSpec, instance_name
from rayflow.model.deferral import Fired
from rayflow.model.errors import NotFoundError, RayflowError
from rayflow.model.masking import Masker
from rayflow.model.protocol.children import ChildRequest, ChildResponse
from rayflow.model.protocol.cluster import SchedulingClass, WorkerReady
from rayflow.model.protocol.planning import PlannedRun, TimetableQuery
from rayflow.model.protocol.ports import LOOPBACK, listen_on
from rayflow.model.protocol.work import Assignment, ConnectionRecord, Order, Outcome, RunInfo, RunRequest, RunSummary
from rayflow.model.rows import InstanceRow, RunRow
from rayflow.model.states import FINISHED, TaskState
from rayflow.operations.runs import triggering
from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.context.dag_run import DagRun
from rayflow.sdk.definitions import definition_context
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.execution.task_runner import run_attempt
from rayflow.sdk.logs import attempt_log_to
from rayflow.sdk.runtime import current_runtime, use_runtime
from rayflow.sdk.secrets.in_memory import InMemoryRuntime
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
    mark_success_pattern: str | re.Pattern[str] | None = None,
) -> DagRun:
    if isinstance(outer := current_runtime(), InMemoryRuntime):
        variables = {**outer.variables, **variables}
    session = Session(dag, variables, connections)
    if mark_success_pattern:
        session.marked = {(dag.dag_id, name) for name in dag.task_dict if re.fullmatch(mark_success_pattern, name)}
    with ExitStack() as stack:
        stack.callback(use_runtime, use_runtime(session.sandbox))
        stack.enter_context(logging_to_the_terminal(session.sandbox.masker))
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
        # The tasks that succeed without being run, each after its DAG's id.
        self.marked: Collection[tuple[str, str]] = ()
        self._folder = dag.folder
        self._dags: dict[str, tuple[DAG, DagSpec]] = {}
        self._add(dag)

    def run(self, request: RunRequest) -> Run:
        dag, spec = self._dags[request.dag_id]

        def ask(header: DagHeader, query: TimetableQuery) -> list[PlannedRun]:
            with dag._code:
                return Planner(header, dag.timetable).answer(query)

        row = triggering.trigger_run(
            self.sandbox.database, request, "test", date_by_default=True, run_type=None, ask=ask
        )
        with self.sandbox.database.read() as conn:
            (run,) = live.load_runs(conn, [(row, Graph(spec, settings().core.max_map_length), ())])
        with dag._code, InlineTriggers() as triggers:
            steps = SequentialRun(run, self.attempt_ids, datetime.now(UTC))
            Driver(self.sandbox, dag, steps, triggers, self.marked).drive()
        log.info("The run %s of %s has ended: %s", row.run_id, row.dag_id, row.state)
        return run

    def _add(self, dag: DAG) -> None:
        # A script's DAG has no code around it, and the installation's backends are to be importable all the same.
        if settings().class_paths and isinstance(dag._code, nullcontext):
            dag._code = FolderScope(settings().bundle_folders["dags"])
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
        with definition_context.fresh_context(None):
            row = self.run(request).row
        return msgspec.convert(row, RunSummary, from_attributes=True)


class Driver:
    """Runs a run's attempts and triggers in this process, and saves its rows to the scratch database."""

    def __init__(
        self,
        sandbox: Sandbox,
        dag: DAG,
        steps: SequentialRun,
        triggers: InlineTriggers,
        marked: Collection[tuple[str, str]] = (),
    ) -> None:
        self._marked = marked
        self._sandbox, self._dag, self._steps, self._triggers = sandbox, dag, steps, triggers
        self._run = steps.run

    def drive(self) -> None:
        while True:
            assignment = self._steps.start_next(datetime.now(UTC))
            self._save()
            if assignment:
                self._attempt(assignment)
            elif self._run.row.end_date:
                return
            else:
                self._wait()

    def _save(self) -> None:
        changes = self._steps.take_changes()
        for trigger_id in changes.deleted_triggers:
            self._triggers.cancel(trigger_id)
        changes.triggers.clear()  # Their arguments may hold credentials, and no triggerer will read them.
        self._write(changes)

    def _write(self, changes: Changes) -> None:
        with self._sandbox.database.write() as conn:
            live.save(conn, changes)

    def _wait(self) -> None:
        moment = self._steps.timers.next_moment
        if moment is None and not self._triggers:
            raise RayflowError(f"The run of {self._dag.dag_id} can go no further")
        seconds = (moment - datetime.now(UTC)).total_seconds() if moment else None
        for instance, trigger_id, fired in self._triggers.wait(seconds):
            instances.on_fired(self._run, instance, trigger_id, fired, self._steps.changes)

    def _attempt(self, assignment: Assignment) -> None:
        task_id, (order,) = assignment.task_id, assignment.orders
        attempt = self._run.attempts[order.attempt_id]
        name = attempt.callback or instance_name(attempt.task_id, attempt.map_index)
        log.info("Running %s", name)
        is_gang = bool(task_id and self._run.task_runs[task_id].spec.request.num_workers)
        if (self._dag.dag_id, task_id) in self._marked:
            outcome = Outcome(order.attempt_id, TaskState.SUCCESS)
        else:
            outcome = self._execute(task_id, assignment.run, order, self._run.instance_of(attempt), is_gang=is_gang)
        if (outcome.error or "").startswith(("KeyboardInterrupt", "BdbQuit")):
            raise KeyboardInterrupt
        log.info("%s: %s", name, outcome.state)
        self._record(self._run.instance_of(attempt), outcome)

    def _execute(
        self, task_id: str | None, info: RunInfo, order: Order, instance: InstanceRow | None, *, is_gang: bool
    ) -> Outcome:
        """Run an attempt, which may be within another: that of its parent, or of the task that triggered its run."""
        sandbox = self._sandbox
        outer = sandbox.attempt_id, sandbox.pushed, sandbox.run_children
        sandbox.attempt_id, sandbox.pushed = order.attempt_id, []
        if instance:
            sandbox.run_children = partial(self._run_children, ChildNews(self._run, instance), threading.Lock())
        try:
            with _restoring_the_environment():
                if is_gang:
                    os.environ.update(_variables_of_a_lone_rank(order.attempt_id))
                outcome = run_attempt(self._dag, task_id, info, order, sandbox)
            outcome.values = (*sandbox.pushed, *outcome.values)
            return outcome
        finally:
            sandbox.attempt_id, sandbox.pushed, sandbox.run_children = outer

    def _run_children(self, news: ChildNews, lock: threading.Lock, request: ChildRequest) -> ChildResponse:
        """Run the children that a task submits to their ends, before it goes on."""
        with lock:
            news.apply(request, self._steps.changes)
            submitted = [children.find(self._run, news.parent, new.key) for new in request.submit]
            for child in filter(None, submitted):
                while child.state not in FINISHED:
                    assignment = self._steps.start_next(datetime.now(UTC), news.parent)
                    self._save()
                    if assignment:
                        self._attempt(assignment)
                    elif child.state not in FINISHED:
                        self._wait()
                news.note(child, self._steps.changes)
            return news.take_response()

    def _record(self, instance: InstanceRow | None, outcome: Outcome) -> None:
        now = datetime.now(UTC)
        if outcome.state is TaskState.FAILED:
            outcome.due_at = now
        self._steps.on_outcome(outcome, now)
        if not (instance and outcome.deferral):
            return
        if outcome.deferral.trigger:
            self._triggers.start(instance, outcome.attempt_id, outcome.deferral.trigger)
        else:
            log.warning("Nobody can answer in a test, so the question is treated as out of time")
            instances.on_fired(self._run, instance, outcome.attempt_id, Fired(timed_out=True), self._steps.changes)


class LoneDriver(Driver):
    """Runs one attempt by itself. Its children belong to a run that exists only in memory, and has no other task."""

    def __init__(self, sandbox: Sandbox, dag: DAG, task_id: str, info: RunInfo, triggers: InlineTriggers) -> None:
        with definition_context.fresh_context(None), DAG(dag.dag_id) as stand_in:
            BaseOperator(task_id)
        now, graph = datetime.now(UTC), Graph(serialize_dag(stand_in, info.file), settings().core.max_map_length)
        row = RunRow(
            run_type=info.run_type,
            version_id=0,
            run_after=now,
            queued_at=now,
            id=info.id,
            dag_id=dag.dag_id,
            run_id=info.run_id,
            snapshot_id=info.snapshot_id,
        )
        self._instance, self._info = InstanceRow(info.id, task_id), info
        # Far from the ids of any run that the task triggers.
        steps = SequentialRun(Run(row, graph, [self._instance]), itertools.count(2**40), now)
        steps.start_next(now)
        super().__init__(sandbox, dag, steps, triggers)

    def run(self, order: Order) -> Outcome:
        is_gang = bool(self._dag.get_task(self._instance.task_id)._resource_request.num_workers)
        return self._execute(self._instance.task_id, self._info, order, self._instance, is_gang=is_gang)

    def _attempt(self, assignment: Assignment) -> None:
        super()._attempt(replace(assignment, run=self._info))

    def _write(self, changes: Changes) -> None:
        """Write nothing."""


def run_alone(sandbox: Sandbox, dag: DAG, task_id: str, info: RunInfo, order: Order) -> Outcome:
    with InlineTriggers() as triggers:
        return LoneDriver(sandbox, dag, task_id, info, triggers).run(order)


def _variables_of_a_lone_rank(gang_id: int) -> dict[str, str]:
    """What `torchrun` would set for a gang of one, since a debugger can follow only one process."""
    worker = Worker("test", SchedulingClass("test"), "this process")
    with listen_on(LOOPBACK, 0) as spare:
        worker.gang, worker.ready = [worker], WorkerReady(address=LOOPBACK, port=spare.getsockname()[1])
    return {name: value for name, value in orders.rank_of(worker, gang_id).environment.items() if value}


@contextmanager
def _restoring_the_environment() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


class MaskingFormatter(logging.Formatter):
    def __init__(self, masker: Masker) -> None:
        super().__init__("[%(asctime)s] %(levelname)s - %(message)s", "%T")
        self._masker = masker

    def format(self, record: logging.LogRecord) -> str:
        return self._masker.mask(super().format(record))


@contextmanager
def logging_to_the_terminal(masker: Masker) -> Iterator[None]:
    """Show tasks' logs, masked. A program that has set up logging keeps its own handlers."""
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
