"""Running attempts of one snapshot's code in this process, on its main thread."""

import logging
import os
import re
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import UTC, datetime
from types import FrameType

from msgspec.structs import replace

from rayflow.bundles.layout import is_installed
from rayflow.bundles.loading.code_scope import CodeScope
from rayflow.bundles.loading.extensions import apply_extensions
from rayflow.model.errors import InvalidError, NotFoundError
from rayflow.model.protocol.work import Assignment, Order, Outcome, RunInfo
from rayflow.model.states import Cause, TaskState
from rayflow.sdk.cache.tracing.load_recording import recording_load
from rayflow.sdk.definitions.dag import DAG
from rayflow.sdk.exceptions import TaskTerminated
from rayflow.sdk.execution.task_runner import run_attempt
from rayflow.sdk.logs import attempt_log as log
from rayflow.worker.process import missing_files
from rayflow.worker.process.runtime import WorkerRuntime
from rayflow.worker.reporting.output import Capture, flush_streams, storable
from rayflow.worker.reporting.usage import Meter

LONGEST_ERROR = 2000


class NotBegun(BaseException):
    """Raised between the file's loading and the task, when the attempt has to move to another process."""


class CaptureHandler(logging.Handler):
    """Writes to the attempt's log, wherever the task has pointed its streams."""

    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._capture = capture
        self.setFormatter(logging.root.handlers[0].formatter)

    def emit(self, record: logging.LogRecord) -> None:
        flush_streams()
        with suppress(OSError):  # A full disk must not change the outcome.
            self._capture.write(storable(self.format(record)) + "\n")


class Attempts:
    def __init__(self, scope: CodeScope, runtime: WorkerRuntime) -> None:
        self.scope = scope
        self.files: dict[str, dict[str, DAG]] = {}
        self.was_told_to_stop = False
        self._runtime = runtime
        self._meter = Meter()
        self._under_policies: set[str] = set()
        self._is_interruptible = False

    def on_sigterm(self, number: int, frame: FrameType | None) -> None:
        self.was_told_to_stop = True
        self._stop_if_told()

    def load(self, file: str, wanted: tuple[str, str | None] | None = None) -> dict[str, DAG]:
        if file not in self.files:
            self.files[file] = self.scope.load(file, wanted)
        return self.files[file]

    def run(
        self, assignment: Assignment, order: Order, started: float, after_loading: Callable[[], None] | None
    ) -> Outcome:
        """Run one attempt, and return its outcome without the log."""
        runtime, pid = self._runtime, os.getpid()
        runtime.begin(assignment, order)
        self._meter.begin()
        outcome = self._execute(assignment, order, after_loading)
        if os.getpid() != pid:
            os._exit(outcome.state is TaskState.FAILED)  # The task forked, and its child has come this far.
        outcome.usage = self._meter.read()
        runtime.end(outcome)
        outcome.rendered, outcome.map_label = runtime.rendered, runtime.map_label
        outcome.inputs = runtime.inputs
        outcome.error = outcome.error and storable(runtime.masker.mask(outcome.error)[:LONGEST_ERROR])
        if outcome.error and missing_files.is_about_a_working_folder(outcome.error):
            log.error(missing_files.ADVICE)
            outcome.error += f"\n{missing_files.ADVICE}"
        outcome.cache_reason = outcome.cache_reason and runtime.masker.mask(outcome.cache_reason)[:LONGEST_ERROR]
        outcome.started_at = datetime.fromtimestamp(started, UTC)
        return outcome

    def _execute(self, assignment: Assignment, order: Order, after_loading: Callable[[], None] | None) -> Outcome:
        try:
            try:
                self._is_interruptible = True
                self._stop_if_told()
                with self._recording_load(assignment.run, order):
                    # Only a fork, which is what has an `after_loading`, serves one attempt alone.
                    dag = self._find_dag(assignment, is_alone=after_loading is not None)
                if after_loading:
                    after_loading()
                if assignment.run.extensions.policies:
                    self._apply_policies(dag, assignment.run)
                else:
                    apply_extensions(dag, assignment.run.extensions)
                outcome = run_attempt(dag, assignment.task_id, assignment.run, order, self._runtime)
            finally:
                self._is_interruptible = False
            self._runtime.store_result(outcome)
            return outcome
        except NotBegun:
            raise
        except BaseException as error:
            # The code did not load, or its result cannot be stored, so none of its callbacks has run for this.
            summary = "".join(traceback.format_exception_only(error)).strip()
            log.error(summary, exc_info=not isinstance(error, InvalidError))
            cause = Cause.STOPPED if isinstance(error, TaskTerminated) else Cause.EXCEPTION
            return Outcome(order.attempt_id, TaskState.FAILED, cause=cause, error=summary, notified=False)

    def _recording_load(self, run: RunInfo, order: Order) -> AbstractContextManager[None]:
        """Record what the file reads as it loads, if a result that is reused may depend on that."""
        is_recorded = order.cache or (run.is_resumable and not order.callback)
        return recording_load(self._runtime) if is_recorded and run.file not in self.files else nullcontext()

    def _find_dag(self, assignment: Assignment, *, is_alone: bool) -> DAG:
        run = assignment.run
        wanted = (run.dag_id, assignment.task_id) if is_alone else None
        if (dag := self.load(run.file, wanted).get(run.dag_id)) is None:
            raise NotFoundError(f"{run.file} did not define the DAG {run.dag_id!r} when this worker loaded it")
        return dag

    def _apply_policies(self, dag: DAG, run: RunInfo) -> None:
        """Let the policies change the DAG as they did where it was parsed. No shared process gets this far."""
        if dag.dag_id in self._under_policies:
            return
        self._under_policies.add(dag.dag_id)
        present = tuple(one for one in run.extensions.policies if is_installed(re.split("[. ]", one)[0]))
        for source in sorted({*run.extensions.policies} - {*present}):
            log.warning("The policy %s is not installed here, so only what it did to scheduling holds", source)
        with self.scope.importing(self.scope.root / run.file):
            apply_extensions(dag, replace(run.extensions, policies=present))

    def _stop_if_told(self) -> None:
        if self.was_told_to_stop and self._is_interruptible:
            self._is_interruptible = False  # A second signal must not cut `on_kill` short.
            raise TaskTerminated("The task was told to stop")
