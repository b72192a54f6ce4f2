"""An attempt's ways to an earlier result: the run that its own run resumes, and then the cache."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rayflow.model.protocol.work import Outcome, Pushed, Reused
from rayflow.model.states import TaskState
from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.bases.sensor import BaseSensorOperator
from rayflow.sdk.cache.miss_reasons import Parts
from rayflow.sdk.cache.proved import ProvedTracker, SharedProcess
from rayflow.sdk.cache.records import Record
from rayflow.sdk.cache.resumed_checkpoints import CheckpointRecorder
from rayflow.sdk.cache.state.fingerprints import Uncacheable
from rayflow.sdk.cache.take_over import TakeOver, not_taken_over
from rayflow.sdk.cache.task_cache import TaskCache
from rayflow.sdk.cache.tracker import Tracker, history_of
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.logs import attempt_log as log
from rayflow.settings import settings

LONGEST_REASON = 1000
# Rayflow's other operators decide by their run's dates, the clock or a person, which no key has.
DECIDING_MODULES = frozenset({"rayflow.operators.approvals", "rayflow.operators.external_task"})
DECIDING_CLASSES = frozenset({"LatestOnlyOperator", "_TimeBranch"})


class Reuse:
    """Looks for a result that a task can reuse and, failing that, records the one that it computes.

    Recording never fails a task that has not asked for the cache. What goes wrong only keeps it from being taken over.
    """

    def __init__(self, task: BaseOperator, context: Context) -> None:
        """Work out the key of a task whose fields have been rendered."""
        self._task, self._context, self._run = task, context, context.dag_run.info
        self._tracker: Tracker | ProvedTracker | None = None
        self._cache: TaskCache | None = None
        self._checkpoints: CheckpointRecorder | None = None
        self._record: Record | None = None
        self._resume_reason = self._cache_reason = ""
        # Why its result can be taken over by no other run.
        self._refusal = _why_it_always_runs(task)
        if self._refusal and not task._policy.cache:
            return
        try:
            if settings().core.has_xcom_backend:
                raise Uncacheable("[core] xcom_backend keeps its values, where they may change or go")
            shared = SharedProcess.current
            self._tracker = (shared and shared.track(task, context)) or Tracker(task, context)
        except Uncacheable as error:
            self._refusal = str(error)
        except Exception as error:
            if task._policy.cache:
                raise
            self._refusal = f"working out its key raised {type(error).__name__}"
        if task._policy.cache and isinstance(self._tracker, Tracker):
            self._cache = TaskCache(self._tracker, context)
        elif task._policy.cache:
            self._cache_reason = f"Not cached, because {self._refusal}."

    def find(self) -> Reused | None:
        if self._run.resumed_from and (reused := self._take_over()):
            return reused
        if self._cache and (reused := self._cache.find()):
            self._record = Record.of(self._parts(), self._cache.reads, reused.values, reused.skip)
            return reused
        return None

    def _take_over(self) -> Reused | None:
        if self._refusal or self._tracker is None:
            self._resume_reason = not_taken_over(f"{self._refusal}.")
            return None
        take_over = TakeOver(self._tracker, self._context, self._parts())
        reused = take_over.find()
        self._resume_reason, self._record = take_over.reason, take_over.record
        return reused

    def log_reasons(self) -> None:
        if self._resume_reason:
            log.info("%s", _printable(self._resume_reason))
        if reason := self._reason_of_cache():
            log.info("Cache: %s", _printable(reason))

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record what the task's own code reads."""
        if (tracker := self._tracker) is None:
            with history_of(self._task).unrecorded_call():
                yield
        elif isinstance(tracker, Tracker):
            self._checkpoints = CheckpointRecorder(tracker, self._context)
            with tracker.recording(), self._checkpoints.observing():
                yield
        else:
            with tracker.recording():
                yield

    def keep(self, values: Iterable[Pushed]) -> None:
        """Keep what the task has computed."""
        values, resumption = tuple(values), self._context.ti.order.resumption
        if resumption:
            self._refusal = "a person answered it" if resumption.is_question else "it waited for a trigger"
        # What a person has answered holds for this run alone.
        if self._cache and not (resumption and resumption.is_question):
            self._cache.keep(values)
        if self._run.is_resumable and self._tracker and not self._refusal:
            try:
                self._record = self._new_record(self._tracker, values)
            except Uncacheable as error:
                self._refusal = str(error)
            except Exception as error:
                self._refusal = f"recording its result raised {type(error).__name__}"

    def _new_record(self, tracker: Tracker | ProvedTracker, values: tuple[Pushed, ...]) -> Record:
        reads = tracker.reads(values)
        if any(one.is_tied_to_run for one in reads):
            raise Uncacheable("it read its run or added to it")
        if self._checkpoints:
            reads += self._checkpoints.inherited_reads()
        record = Record.of(self._parts(), reads, values, self._context.ti.skipped)
        if isinstance(tracker, Tracker):
            record.reads += tracker.files_left()
            record.unseen_source = _printable(tracker.unseen_source())
        return record

    def add_to(self, outcome: Outcome) -> None:
        """Say in the outcome why a result was or was not reused, and what a resume needs to know of this one."""
        outcome.cache_reason = _printable(f"{self._resume_reason} {self._reason_of_cache()}".strip()) or None
        if not (self._run.is_resumable and outcome.state is TaskState.SUCCESS):
            return
        runtime = self._context.dag_run.runtime
        record = self._record
        if self._refusal or record is None:
            record = Record(_printable(runtime.storage.masker().mask(self._refusal)))
        try:
            outcome.resume_record = record.to_text(runtime.storage, self._run.id, outcome.attempt_id)
        except Exception as error:  # Each kind of store has errors of its own.
            log.warning("A resume cannot take this result over, since its record was not stored: %s", error)
        else:
            outcome.resume_key = self._tracker.key.name if self._tracker and record is self._record else None

    def _reason_of_cache(self) -> str:
        return self._cache.reason if self._cache else self._cache_reason

    def _parts(self) -> Parts:
        assert self._tracker is not None
        return Parts.of(self._tracker.key, self._tracker.read_at_import())


def _why_it_always_runs(task: BaseOperator) -> str:
    if task.is_setup or task.is_teardown:
        return "setups and teardowns run in every run"
    if isinstance(task, BaseSensorOperator):
        return "what a sensor found may no longer hold"
    for base in type(task).__mro__:
        if base.__module__ in DECIDING_MODULES or base.__name__ in DECIDING_CLASSES:
            return "it decides by its run, the clock or a person's answer"
    return ""


def _printable(reason: str) -> str:
    text = reason[:LONGEST_REASON]
    return text if text.isprintable() else "".join(letter if letter.isprintable() else "?" for letter in text)
