"""The leader's workers: starting and ending them as placement plans, and handling each event from the cluster."""

import itertools
import math
import time
from collections.abc import Container, Mapping
from functools import partial
from typing import assert_never

import msgspec

from rayflow.core.cluster.fair_share import HeadOf, no_head
from rayflow.core.cluster.placement import Placement
from rayflow.core.cluster.plan import Plan
from rayflow.core.cluster.workers import NodeState, Worker
from rayflow.executors import Executor
from rayflow.model.protocol.cluster import SchedulingClass, WorkerReady, WorkerSpec
from rayflow.scheduler.events import (
    AgentAnswered,
    BatchReturned,
    ClusterEvent,
    Failure,
    Inbox,
    NodesListed,
    WorkersEnded,
    WorkerStarted,
)
from rayflow.scheduler.workers.autoscaling import Autoscaling
from rayflow.scheduler.workers.batch_tracker import BatchTracker
from rayflow.scheduler.workers.demand import Demand, Obstacle
from rayflow.scheduler.workers.node_agents import NodeAgents
from rayflow.settings import Settings

SURVEY_SECONDS = 1
START_SECONDS = 30
# For how long a GPU that another user of Ray was found to hold is not tried again.
WITHHELD_SECONDS = 15


class WorkerManager:
    """Keeps the cluster's workers in step with placement.

    Executors answer on their own threads, which only post events to the inbox. All else is on the leader's thread.
    `term` has to be higher than that of any leader before.
    """

    def __init__(self, executors: Mapping[str, Executor], settings: Settings, term: int, inbox: Inbox) -> None:
        self._executors = executors
        self._term = term
        self._inbox = inbox
        worker_ids = (f"worker-{term:x}-{number}" for number in itertools.count())
        self.placement = Placement(worker_ids, settings.scheduler.preemption_grace_period)
        for name, executor in executors.items():
            self.placement.set_nodes(name, executor.list_nodes().result())
        self.agents = NodeAgents(executors, self.placement.nodes, term, inbox)
        self.batches = BatchTracker(executors, settings, self.placement, self.agents, inbox, self._on_batch_closed)
        self.autoscaling = Autoscaling(executors, self.placement)
        self._demand = Demand(executors, self.placement, self.autoscaling)
        self._to_start: list[Worker] = []
        self._starting: dict[str, Worker] = {}
        # Idle, but with reports that the pass will not commit.
        self._withheld: set[Worker] = set()
        self._next_survey = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self.batches.in_flight or self.batches.reports)

    def handle(self, event: ClusterEvent, now: float) -> None:
        match event:
            case BatchReturned():
                self.batches.on_returned(event, now)
            case AgentAnswered():
                self.batches.on_polled(event.call, self.agents.on_answer(event, now), now)
            case WorkerStarted():
                self._on_started(event, now)
            case WorkersEnded():
                self.agents.on_workers_ended(event)
            case NodesListed():
                self._on_nodes_listed(event)
            case _:
                assert_never(event)

    def tick(self, now: float) -> None:
        """Do what is due by now."""
        self.placement.begin_pass(now)
        self.batches.tick(now)
        if now >= self._next_survey:
            self._next_survey = now + SURVEY_SECONDS
            self._survey(now)
        self.agents.sweep(now)

    def seconds_to_next_tick(self) -> float:
        next_plan = self.placement.rests_until if self.placement.is_resting else math.inf
        return min(self.batches.next_tick(), self._next_survey, next_plan) - time.monotonic()

    def plan(
        self, waiting: list[tuple[SchedulingClass, int]], head_of: HeadOf = no_head
    ) -> dict[SchedulingClass, Obstacle]:
        """Decide which workers to start and end. Return what stands in the way of some of the demand."""
        plan, obstacles = self._demand.plan(waiting, head_of, time.monotonic())
        self.follow(plan)
        return obstacles

    def follow(self, plan: Plan) -> None:
        self._to_start += plan.start
        for worker in plan.end:
            self._end(worker)
        for worker in plan.preempt:
            self.batches.deliver_notice(worker)

    def after_commit(self) -> None:
        """End and start the workers that the pass has decided on."""
        self.agents.release(with_reports={report.worker.id for report in self.batches.reports})
        planned, self._to_start = self._to_start, []
        for worker in planned:
            # Whatever had its GPUs before must be gone first.
            if worker.devices and self.agents.is_releasing(worker.node_key):
                self._to_start.append(worker)
            else:
                self._start(worker)

    def set_idle(self, worker: Worker, *, is_new: bool = False) -> None:
        if not self.placement.set_idle(worker, time.monotonic(), is_new=is_new):
            self._end_unused(worker)

    def withhold(self, run_ids: Container[int]) -> None:
        """Keep batches from the workers that have reports of these runs, and free those that no longer have any."""
        workers = {report.worker for report in self.batches.reports if report.run_id in run_ids} if run_ids else set()
        for worker in self._withheld - workers:
            self._withheld.remove(worker)
            if self.placement.node_of(worker):
                self.set_idle(worker)
        for worker in filter(self.placement.is_idle, workers):
            self.placement.set_busy(worker)
            worker.is_blocked = True
            self._withheld.add(worker)

    def end_idle_workers(self) -> None:
        for node in self.placement.nodes.values():
            for worker in [worker for worker in node.workers if worker.id not in self.batches.in_flight]:
                self._end(worker)
        self._to_start.clear()
        self.after_commit()

    def _start(self, worker: Worker) -> None:
        if (node := self.placement.node_of(worker)) is None:
            return
        if worker.devices:  # The node's agent leases them.
            node.agent_needed_at = time.monotonic()
        self._starting[worker.id] = worker
        spec = WorkerSpec(worker.id, worker.sched_class, self._term, worker.devices, bool(worker.lenders), worker.gpus)
        ready = self._executors[worker.sched_class.executor].start_worker(worker.node_id, spec)
        self._inbox.post_when_done(ready, partial(WorkerStarted, worker.id))

    def _end(self, worker: Worker) -> None:
        self._starting.pop(worker.id, None)
        self.placement.remove(worker)
        self.agents.release_later(worker.node_key, worker.id)

    def _end_unused(self, worker: Worker) -> None:
        """End a worker with the rest of its gang, but for the ranks that have been given their attempts."""
        for member in worker.members:
            if member.id not in self.batches.in_flight:
                self._end(member)

    def _end_idle_on(self, node: NodeState) -> None:
        for worker in list(node.workers):
            if worker in node.workers and self.placement.is_idle(worker.members[0]):
                self._end_unused(worker)

    def _on_batch_closed(self, worker: Worker, is_reusable: bool) -> None:
        # Before its task is dispatched again, which would use up its reruns here within a second.
        if (node := self.placement.node_of(worker)) and node.is_draining:
            self._end_idle_on(node)
        if is_reusable and not worker.sched_class.is_single_use:
            self.set_idle(worker)
        else:
            self._end(worker)

    def _on_started(self, event: WorkerStarted, now: float) -> None:
        worker = self._starting.pop(event.worker_id, None)
        if worker is None or (node := self.placement.node_of(worker)) is None:
            return
        ready = _decode_ready(event.result)
        if isinstance(ready, Failure):
            self._demand.on_start_failed(worker.sched_class, node, ready, now)
            self._end_unused(worker)
            return
        worker.ready = ready
        if ready.taken_devices:
            self._end_unused(worker)
            node.free.withhold(ready.taken_devices, until=now + WITHHELD_SECONDS)
        elif not worker.is_starting:
            self._demand.on_started(worker.sched_class, node)
            self.set_idle(worker.members[0], is_new=True)

    def _on_nodes_listed(self, event: NodesListed) -> None:
        if isinstance(event.result, Failure):
            return
        for worker in self.placement.set_nodes(event.executor, event.result):
            self.batches.on_node_lost(worker)
            self._end_unused(worker)

    def _survey(self, now: float) -> None:
        """Ask for the list of nodes, and end the workers that are stuck in starting or idle on a closing node."""
        for name, executor in self._executors.items():
            self._inbox.post_when_done(executor.list_nodes(), partial(NodesListed, name))
        self.agents.check(now)
        for node in self.placement.nodes.values():
            node.free.stop_withholding(now)
            if not node.is_open:
                self._end_idle_on(node)
            for worker in list(node.workers):
                if worker in node.workers and _is_stuck(worker, now):
                    self._end_unused(worker)


def _decode_ready(result: bytes | Failure) -> WorkerReady | Failure:
    if isinstance(result, Failure):
        return result
    ready = msgspec.msgpack.decode(result, type=WorkerReady)
    return Failure(ready.problem) if ready.problem else ready


def _is_stuck(worker: Worker, now: float) -> bool:
    """Whether it is so slow to start that others may hold what it waits for. Building an environment has no limit."""
    return worker.is_starting and now - worker.since > START_SECONDS and not worker.sched_class.request.runtime_env
