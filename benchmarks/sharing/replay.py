"""One replay: the real admission and placement, with simulated time and simulated tasks."""

import heapq
import itertools
from collections import Counter, deque
from dataclasses import dataclass, field
from datetime import timedelta

from benchmarks.gpu_trace import Pod
from rayflow.core.changes import Changes
from rayflow.core.cluster.placement import Placement
from rayflow.core.cluster.workers import Unsaved
from rayflow.core.queueing.admission import Admission
from rayflow.core.queueing.limits import PoolSize
from rayflow.core.queueing.ready_queue import by_ready_queue
from rayflow.core.runs import advance, attempts, callbacks
from rayflow.model.dag_spec import DEFAULT_POOL
from rayflow.model.protocol.cluster import WorkerReady
from rayflow.model.protocol.work import Outcome
from rayflow.model.resources import ExecutionPolicy
from rayflow.model.states import Cause, TaskState
from rayflow.settings import Scheduler
from tests.core.harness import NOW, dag, new_run, task

# A task saves this often and never looks at `is_draining`, and takes this long to load its checkpoint.
SAVE_SECONDS, RESTART_SECONDS = 600, 30
GRACE_SECONDS = Scheduler().preemption_grace_period


@dataclass(eq=False)
class Job:
    """A task of the trace, and what became of it."""

    pod: Pod
    team: str
    is_preemptible: bool
    saved: float = 0
    waited: float = 0
    waiting_since: float | None = None
    preemptions: int = 0
    # Each span in which it held its GPUs to some purpose.
    useful: list[tuple[float, float]] = field(default_factory=list)
    lost_seconds: float = 0

    @property
    def seconds(self):
        return self.pod.deleted_at - self.pod.scheduled_at


@dataclass(eq=False)
class Running:
    job: Job
    dispatch: object
    since: float
    # When it has loaded its checkpoint, and begins to work.
    works_from: float

    @property
    def ends_at(self):
        return self.works_from + self.job.seconds - self.job.saved

    def last_save(self, now):
        return self.works_from + max(now - self.works_from, 0) // SAVE_SECONDS * SAVE_SECONDS


class Replay:
    """For first come, first served, `window` is how many of the oldest waiting tasks may start if they fit.

    Then the core is offered a task only once it fits, so that its own order and reservations play no part.
    """

    def __init__(self, nodes, teams, jobs, window=None):
        self._nodes, self._teams, self._window = {node.id: node for node in nodes}, teams, window
        self._placement = Placement(map(str, itertools.count()), GRACE_SECONDS)
        self._placement.set_nodes("ray", nodes)
        self._placement.quotas.set_teams(teams)
        self._admission = Admission(self._placement, ["ray"], 0)
        self._admission.limits.set_pools({DEFAULT_POOL: PoolSize(-1)})
        self._ids, self._events, self._now = itertools.count(1), [], 0.0
        self._jobs, self._running, self._unoffered = {}, {}, deque()
        for job in jobs:
            self._at(job.pod.created_at, self._arrive, job)

    def run(self):
        while self._events:
            self._now, _, action, subject = heapq.heappop(self._events)
            self._changes = Changes(NOW + timedelta(seconds=self._now), callbacks.placeholder_ids())
            if action(subject) is not False:
                self._schedule()
                self._check()
        if self._jobs or self._unoffered:
            raise RuntimeError(f"{len(self._jobs) + len(self._unoffered)} tasks never started")

    def _at(self, moment, action, subject):
        heapq.heappush(self._events, (moment, next(self._ids), action, subject))

    def _arrive(self, job):
        job.waiting_since = self._now
        self._unoffered.append(job)

    def _offer(self, job):
        policy = ExecutionPolicy(preemptible=job.is_preemptible)
        run = new_run(dag("trace", task("pod", request=job.pod.request, policy=policy)), next(self._ids))
        run.row.team = job.team if self._teams else None
        self._jobs[run.row.id] = job
        advance.start(run, self._changes)
        self._enqueue(run)

    def _enqueue(self, run):
        advance.settle(run, self._changes)
        self._admission.add(run, by_ready_queue(run, self._changes.ready))
        self._changes.ready.clear()

    def _schedule(self):
        """Make passes until one changes nothing. A plan may act on what the one before has reserved."""
        for worker, running in self._running.items():
            worker.unsaved = Unsaved(running.last_save(self._now), has_checkpoint=True, interval=SAVE_SECONDS)
        had_change = True
        while had_change:
            self._admit()
            if offered := self._to_offer():
                for job in offered:
                    self._unoffered.remove(job)
                    self._offer(job)
                self._admit()
            before = {node: node.reservation.holder for node in self._placement.reservations.nodes}
            plan = self._placement.plan(self._admission.demand(self._now), self._now, self._admission.head_of)
            for worker in plan.start:
                worker.ready = WorkerReady()
                self._placement.set_idle(worker, self._now, is_new=True)
            for worker in plan.preempt:
                running = self._running[worker]
                self._at(
                    min(running.last_save(self._now) + SAVE_SECONDS, self._now + GRACE_SECONDS), self._stop, running
                )
            held = {node: node.reservation.holder for node in self._placement.reservations.nodes}
            had_change = bool(plan.start or held != before)

    def _to_offer(self):
        if self._window is None:
            return list(self._unoffered)
        nodes = self._placement.nodes.values()
        oldest = itertools.islice(self._unoffered, self._window)
        return list(
            itertools.islice((job for job in oldest if any(node.free.fits(job.pod.request) for node in nodes)), 1)
        )

    def _admit(self):
        for dispatch in self._admission.admit(lambda run: self._changes, self._ids, self._now):
            self._begin(dispatch)

    def _begin(self, dispatch):
        job = self._jobs[dispatch.run.row.id]
        job.waited += self._now - job.waiting_since
        running = Running(job, dispatch, self._now, self._now + (RESTART_SECONDS if job.preemptions else 0))
        self._running[dispatch.worker] = running
        self._at(running.ends_at, self._finish, running)

    def _finish(self, running):
        if self._running.get(running.dispatch.worker) is not running:
            return False
        self._end(running, self._now, state=TaskState.SUCCESS)
        self._admission.forget(running.dispatch.run.row.id)
        del self._jobs[running.dispatch.run.row.id]
        return True

    def _stop(self, running):
        if self._running.get(running.dispatch.worker) is not running:
            return False
        running.job.preemptions += 1
        running.job.waiting_since = self._now
        # A save that falls on this very moment counts.
        saved_at = min(running.last_save(self._now + 1e-6), self._now)
        self._end(running, saved_at, state=TaskState.FAILED, cause=Cause.PREEMPTED, gave_way=True)
        return True

    def _end(self, running, saved_at, **outcome):
        job, dispatch = running.job, running.dispatch
        gained = max(saved_at - running.works_from, 0)
        job.saved += gained
        job.useful.append((running.works_from, running.works_from + gained))
        job.lost_seconds += self._now - running.since - gained
        del self._running[dispatch.worker]
        (attempt,) = dispatch.attempts
        attempts.on_event(dispatch.run, Outcome(attempt.id, **outcome), self._changes)
        self._admission.release(dispatch.run.row.id, attempt.id)
        self._enqueue(dispatch.run)
        if self._window or not self._placement.set_idle(dispatch.worker, self._now):
            self._placement.remove(dispatch.worker)

    def _check(self):
        """From the trace's own requests, and not from placement's counts."""
        load, of_team = Counter(), Counter()
        for worker, running in self._running.items():
            request, node = running.job.pod.request, self._nodes[worker.node_id]
            load[node.id, "CPU"] += request.num_cpus / node.cpus
            load[node.id, "memory"] += request.memory / node.resources["memory"]
            for device in worker.devices:
                load[node.id, device] += min(request.num_gpus, 1)
            of_team[running.job.team] += request.num_gpus
        if max(load.values(), default=0) > 1.00001:
            raise RuntimeError(f"Overdrawn: {load.most_common(1)}")
        for team in self._teams:
            if team.quota.max_gpus is not None and of_team[team.name] > team.quota.max_gpus + 0.00001:
                raise RuntimeError(f"The team {team.name} has passed its ceiling")
