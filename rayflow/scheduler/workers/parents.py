"""Serving the attempts that have child tasks: applying their requests, and responding once that is committed."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, field

from rayflow.core.cluster.batches import InFlightBatch
from rayflow.core.cluster.placement import Placement
from rayflow.core.queueing.admission import Admission
from rayflow.core.runs.child_news import ChildNews, finished_children
from rayflow.core.runs.run import Run
from rayflow.model.protocol.children import ChildRequest, ChildResponse
from rayflow.model.rows import AttemptRow
from rayflow.scheduler.error_boundary import RunErrorBoundary
from rayflow.scheduler.runs.live_runs import LiveRuns
from rayflow.scheduler.workers.batch_tracker import BatchTracker

# A worker does not notice that its attempt has died or is to stop until it has its response.
LONGEST_PATIENCE = 1
FORGOTTEN = ChildResponse(is_forgotten=True)


@dataclass(eq=False)
class Parent:
    """An attempt that has made a request. Each rank of a gang is one."""

    attempt: AttemptRow
    batch: InFlightBatch
    news: ChildNews
    is_waiting: bool = False


@dataclass
class ParentsInRun:
    run: Run
    # By the task id and the map index of their instance, and then by the attempt's id.
    by_instance: dict[tuple[str, int], dict[int, Parent]] = field(default_factory=lambda: defaultdict(dict))


class Parents:
    """None of this is stored. When a run leaves memory its parents are forgotten, and say again what they wait for."""

    def __init__(self, runs: LiveRuns, admission: Admission, placement: Placement, batches: BatchTracker) -> None:
        self._runs, self._admission, self._placement, self._batches = runs, admission, placement, batches
        self._in_runs: dict[int, ParentsInRun] = {}
        # Those whose request has been applied, each with when to respond at the latest.
        self._due: dict[Parent, float] = {}
        self._next_due = math.inf
        # Those that this pass has news for, or a request from.
        self._touched: set[Parent] = set()

    def seconds_to_next_response(self) -> float:
        return self._next_due - time.monotonic()

    def apply_requests(self) -> None:
        """Apply the requests that have come. That of a run which is not in memory waits."""
        self._forget_unloaded()
        for batch, request in list(self._batches.child_requests.items()):
            pending = batch.pending.get(request.attempt_id)
            if pending and pending.run_id in self._runs.unavailable and not batch.is_ending:
                continue
            del self._batches.child_requests[batch]
            if not (pending and self._apply(pending.run_id, batch, request)):
                self._batches.respond(batch, FORGOTTEN)

    def _apply(self, run_id: int, batch: InFlightBatch, request: ChildRequest) -> bool:
        step = self._runs.step_of(run_id)
        attempt = step and step.run.attempts.get(request.attempt_id)
        if not (step and attempt and not attempt.callback and (instance := step.run.instance_of(attempt))):
            return False
        in_run = self._in_runs.setdefault(run_id, ParentsInRun(step.run))
        ranks = in_run.by_instance[attempt.task_id, attempt.map_index]
        if attempt.id not in ranks:
            if request.unfinished is None:
                return False
            ranks[attempt.id] = Parent(attempt, batch, ChildNews(step.run, instance))
        parent = ranks[attempt.id]
        with RunErrorBoundary(run_id):
            parent.news.apply(request, step.changes)
        parent.is_waiting = request.is_waiting
        self._due[parent] = due = time.monotonic() + min(request.patience, LONGEST_PATIENCE)
        self._next_due = min(self._next_due, due)
        self._touched.add(parent)
        return True

    def note_changes(self) -> None:
        """Note the children that have ended in this pass, and who lends what it holds. It goes before admission."""
        for run_id in self._in_runs.keys() & self._runs.steps.keys():
            step, by_instance = self._runs.steps[run_id], self._in_runs[run_id].by_instance
            for child, instance in finished_children(step.run, step.changes):
                for parent in by_instance.get((instance.task_id, instance.map_index), {}).values():
                    parent.news.note(child, step.changes)
                    self._touched.add(parent)
        for parent in self._touched:
            # It is about to go on, so its slots are its own again before the next child can take them.
            parent.is_waiting &= not parent.news.response.ends
            self._lend(parent)

    def on_attempt_ended(self, attempt: AttemptRow) -> None:
        if in_run := self._in_runs.get(attempt.run):
            place = attempt.task_id, attempt.map_index
            if parent := in_run.by_instance.get(place, {}).pop(attempt.id, None):
                self._forget(parent)
            if not in_run.by_instance.get(place, True):
                del in_run.by_instance[place]
            if not in_run.by_instance:
                del self._in_runs[attempt.run]

    def respond(self) -> None:
        """Respond to those who have news, or have waited long enough. It goes after the commit."""
        self._forget_unloaded()
        now = time.monotonic()
        ready = [parent for parent in self._touched if parent in self._due and parent.news.response.ends]
        self._touched.clear()
        if now >= self._next_due:
            ready += (parent for parent, due in self._due.items() if due <= now)
        for parent in dict.fromkeys(ready):
            del self._due[parent]
            self._batches.respond(parent.batch, parent.news.take_response())
        if now >= self._next_due or not self._due:
            self._next_due = min(self._due.values(), default=math.inf)

    def _lend(self, parent: Parent) -> None:
        run, instance = parent.news.run, parent.news.parent
        ranks = self._in_runs[run.row.id].by_instance[instance.task_id, instance.map_index].values()
        is_waiting = any(rank.is_waiting for rank in ranks)
        self._admission.lend(run.row.id, parent.attempt.lead_id, is_waiting)
        for attempt in run.attempts_of(instance):
            if batch := self._batches.in_flight.get(attempt.worker or ""):
                self._placement.set_waiting(batch.worker, run.family_of(instance) if is_waiting else None)

    def _forget_unloaded(self) -> None:
        for run_id, in_run in list(self._in_runs.items()):
            if self._runs.loaded.get(run_id) is not in_run.run:
                del self._in_runs[run_id]
                for ranks in in_run.by_instance.values():
                    for parent in ranks.values():
                        self._forget(parent)

    def _forget(self, parent: Parent) -> None:
        self._touched.discard(parent)
        self._admission.lend(parent.attempt.run, parent.attempt.lead_id, False)
        self._placement.set_waiting(parent.batch.worker, None)
        if self._due.pop(parent, None) is not None:
            self._batches.respond(parent.batch, FORGOTTEN)
