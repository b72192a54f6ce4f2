"""The leader's workers: starting them, sending them batches, and following each batch until it is accounted for.

Executors answer on their own threads, which only post the answers to the leader's inbox.
"""

import itertools
import logging
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Mapping
from concurrent.futures import Future
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

import msgspec

from rayflow.core.cluster.batches import LOOK_SECONDS, InFlightBatch, Pending, Pulse, Report
from rayflow.core.cluster.capacity import Capacity
from rayflow.core.cluster.placement import Placement, Plan
from rayflow.core.cluster.workers import NodeState, Worker
from rayflow.executors import EMPTY_BATCH, Executor
from rayflow.model.errors import WorkerError
from rayflow.model.protocol.cluster import (
    AgentReply,
    AgentRequest,
    NodeInfo,
    Reply,
    SchedulingClass,
    WorkerReady,
    WorkerSpec,
)
from rayflow.model.protocol.work import Assignment
from rayflow.scheduler.workers.demand import Demand, Obstacle
from rayflow.settings import Settings

log = logging.getLogger(__name__)

T = TypeVar("T")
NodeKey = tuple[str, str]

SURVEY_SECONDS = 1
SWEEP_SECONDS = 30
START_SECONDS = 30
SILENT_SECONDS = 10
UNWATCHED_SECONDS = 10
# For how long a GPU that another user of Ray was found to hold is not tried again.
WITHHELD_SECONDS = 15
# Sent again at once, attempts whose file is being loaded would take every turn at the workers from other DAGs.
HANDED_BACK_SECONDS = 1
# The pause after a round, for each call. It keeps the rounds of a large cluster to a small share of the leader's time.
REST_SECONDS = 20e-6

decode_reply = msgspec.msgpack.Decoder(Reply).decode


class WorkerManager:
    def __init__(
        self,
        executors: Mapping[str, Executor],
        settings: Settings,
        term: int,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        """`term` is higher than that of any leader before, and goes into the names of this one's workers."""
        self._executors = executors
        self._settings = settings
        self._term = term
        self._post = post
        self.placement = Placement(f"worker-{term:x}-{number}" for number in itertools.count())
        # Both are kept until they are committed, since an ended worker's journal is the only other copy of its reports.
        self.reports: list[Report] = []
        self._to_release: dict[NodeKey, list[str]] = defaultdict(list)
        # Idle, but with reports that the pass will not commit.
        self._withheld: set[Worker] = set()
        self._to_start: list[Worker] = []
        # How many releases each node has yet to confirm.
        self._releasing = Counter[NodeKey]()
        self._calls: dict[str, InFlightBatch] = {}
        # Calls that are over but for the attempts that their workers handed back, each with when to revoke those.
        self._handed_back: deque[tuple[float, InFlightBatch]] = deque()
        self._demand = Demand(executors, self.placement)
        self._pulses: WeakValueDictionary[int, Pulse] = WeakValueDictionary()
        self._next_survey = self._next_sweep = self._next_round = self._rests_until = 0.0
        self._began = self._last_round = time.monotonic()
        for name, executor in executors.items():
            self.placement.set_machines(name, executor.machines().result())

    @property
    def is_idle(self) -> bool:
        return not (self._calls or self.reports)

    def adopt(self, worker: Worker, pending: dict[int, Pending], lead_id: int, seen_at: datetime) -> None:
        """Take over attempts that an earlier leader dispatched."""
        worker.ready, worker.is_parked = WorkerReady(), True
        call = self._new_call(worker, pending, lead_id, is_adopted=True)
        call.seen_at = seen_at
        if self.placement.site_of(worker) is None:
            call.on_node_lost("The worker's node was gone when the scheduler started.")
            return
        self.placement.add(worker)
        self._send(call, EMPTY_BATCH)

    def dispatch(self, worker: Worker, batch: list[Assignment], pending: dict[int, Pending], lead_id: int) -> None:
        self._send(self._new_call(worker, pending, lead_id), msgspec.msgpack.encode(batch))

    def _new_call(
        self, worker: Worker, pending: dict[int, Pending], lead_id: int, *, is_adopted: bool = False
    ) -> InFlightBatch:
        now, nowhere = time.monotonic(), NodeInfo(worker.node, {})
        # An adopted attempt may have been quiet for long, which its node agent will say.
        pulse = Pulse(-math.inf if is_adopted else now)
        pulse = self._pulses.setdefault(lead_id, pulse) if worker.sched_class.request.num_workers else pulse
        site = self.placement.site_of(worker) or NodeState(nowhere, Capacity(nowhere))
        return InFlightBatch(
            worker, site, pending, self._settings, self.reports, pulse, now, datetime.now(UTC), is_adopted
        )

    def set_idle(self, worker: Worker, *, is_new: bool = False) -> None:
        if not self.placement.set_idle(worker, time.monotonic(), is_new=is_new):
            self._end_unused(worker)

    def stop(self, worker_id: str | None, attempt_id: int) -> None:
        if (call := self._calls.get(worker_id or "")) and attempt_id in call.pending:
            call.request_stop(attempt_id, time.monotonic())
            self._expect(call)

    def stop_runs(self, run_ids: Container[int]) -> None:
        for worker_id, call in self._calls.items():
            for attempt_id, pending in call.pending.items():
                if pending.run_id in run_ids:
                    self.stop(worker_id, attempt_id)

    def withhold(self, run_ids: Container[int]) -> None:
        """Give no batch to the workers that have reports of these runs, and free those that no longer have any."""
        workers = {report.worker for report in self.reports if report.run_id in run_ids} if run_ids else set()
        for worker in self._withheld - workers:
            self._withheld.remove(worker)
            if (site := self.placement.site_of(worker)) and worker in site.workers:
                self.set_idle(worker)
        for worker in filter(self.placement.is_idle, workers):
            self.placement.set_busy(worker)
            worker.is_parked = True
            self._withheld.add(worker)

    def drop_saved_reports(self, with_unsaved: Container[int]) -> None:
        self.reports[:] = [report for report in self.reports if report.run_id in with_unsaved]

    def plan(self, waiting: list[tuple[SchedulingClass, int]]) -> dict[SchedulingClass, Obstacle]:
        """Decide which workers to start and end. Return what stands in the way of some of the demand."""
        plan, obstacles = self._demand.plan(waiting, time.monotonic())
        self.follow(plan)
        return obstacles

    def follow(self, plan: Plan) -> None:
        self._to_start += plan.start
        for worker in plan.end:
            self._end(worker)

    def ask_for_packages(self, node: NodeKey, names: list[str]) -> None:
        """The answer goes to the node's `packages`."""
        site = self.placement.sites[node]
        if not site.is_asked_for_packages and (answer := self._ask(node, AgentRequest(packages=names), [])):
            site.is_asked_for_packages = True
            self._when_done(answer, lambda _: setattr(site, "is_asked_for_packages", False))

    def after_commit(self) -> None:
        ended, self._to_release = self._to_release, defaultdict(list)
        with_reports = {report.worker.id for report in self.reports}
        for node, worker_ids in ended.items():
            if kept := with_reports.intersection(worker_ids):
                self._to_release[node] += kept
                worker_ids = [worker_id for worker_id in worker_ids if worker_id not in kept]
            if not worker_ids:
                continue
            *_, last = map(self._executors[node[0]].end_worker, worker_ids)
            self._releasing[node] += 1
            # In this order, or Ray would report each worker as having crashed.
            self._when_done(last, partial(self._release, node, worker_ids))
        starting, self._to_start = self._to_start, []
        for worker in starting:
            # Whatever had its GPUs before must be gone first.
            node = worker.sched_class.executor, worker.node
            if worker.devices and (self._releasing[node] or node in self._to_release):
                self._to_start.append(worker)
            elif (site := self.placement.site_of(worker)) and worker in site.workers:
                site.watched_at = time.monotonic() if worker.devices else site.watched_at
                spec = WorkerSpec(worker.id, worker.sched_class, worker.devices)
                self._when_done(
                    self._executor(worker).start_worker(worker.node, spec), partial(self._on_started, worker)
                )

    def tick(self) -> None:
        """Do what is due by now."""
        now = time.monotonic()
        self.revoke_handed_back(now)
        if now >= self._next_round:
            self._make_round(now)
        if now >= self._next_survey:
            self._next_survey = now + SURVEY_SECONDS
            self._survey(now)
        if now >= self._next_sweep:
            self._next_sweep = now + min(now - self._began + 2, SWEEP_SECONDS)
            for node, site in self.placement.sites.items():
                if site.workers or (site.sweeps_owed > 0 and (site.machine.cpus or site.machine.gpus)):
                    site.sweeps_owed -= 1
                    self._ask(node, AgentRequest(list_workers=True), [])

    def revoke_handed_back(self, due_by: float) -> None:
        while self._handed_back and self._handed_back[0][0] <= due_by:
            call = self._handed_back.popleft()[1]
            for attempt_id in list(call.pending):
                call.report(attempt_id, None)

    def seconds_to_next_tick(self) -> float:
        next_revocation = self._handed_back[0][0] if self._handed_back else math.inf
        return min(self._next_round, self._next_survey, next_revocation) - time.monotonic()

    def end_idle_workers(self) -> None:
        for site in self.placement.sites.values():
            for worker in [worker for worker in site.workers if worker.id not in self._calls]:
                self._end(worker)
        self._to_start.clear()
        self.after_commit()

    def _make_round(self, now: float) -> None:
        """Check every call's deadlines, and ask the node agents about the calls whose turn has come."""
        # Workers are not to blame for the time in which this process did not ask after them.
        stall = max(now - self._last_round - 2 * LOOK_SECONDS, 0)
        self._last_round, next_look = now, now + LOOK_SECONDS if self._calls else math.inf
        due: dict[NodeKey, list[InFlightBatch]] = defaultdict(list)
        for call in list(self._calls.values()):
            if stall:
                call.last_beat = min(call.last_beat + stall, now)
            call.check_deadlines(now)
            if self._close_if_settled(call) or call.is_being_asked_about:
                continue
            if call.next_look <= now:
                due[call.worker.sched_class.executor, call.worker.node].append(call)
            elif call.next_look < next_look:
                next_look = call.next_look
        self._rests_until = now + min(len(self._calls) * REST_SECONDS, LOOK_SECONDS)
        self._next_round = max(next_look, self._rests_until)
        for node, calls in due.items():
            self._ask(node, AgentRequest([call.inquiry(now) for call in calls]), calls)

    def _expect(self, call: InFlightBatch) -> None:
        """To be called whenever a call's next look may have come nearer."""
        self._next_round = min(self._next_round, max(call.next_look, self._rests_until))

    def _executor(self, worker: Worker) -> Executor:
        return self._executors[worker.sched_class.executor]

    def _when_done(self, future: Future[T], handle: Callable[[Future[T]], None]) -> None:
        future.add_done_callback(lambda done: self._post(partial(handle, done)))

    def _send(self, call: InFlightBatch, batch: bytes) -> None:
        worker = call.worker
        self._calls[worker.id] = call
        self._expect(call)
        self._when_done(
            self._executor(worker).call_worker(worker.node, worker.id, batch), partial(self._on_reply, call)
        )

    def _ask(self, node: NodeKey, request: AgentRequest, calls: list[InFlightBatch]) -> Future[bytes] | None:
        if (site := self.placement.sites.get(node)) is None:
            return None
        site.watched_at = time.monotonic()
        site.asked_at = site.asked_at or site.watched_at
        answer = self._executors[node[0]].ask_agent(node[1], msgspec.msgpack.encode(request))
        self._when_done(answer, partial(self._on_answer, node, calls))
        return answer

    def _release(self, node: NodeKey, worker_ids: list[str], _: Future[None]) -> None:
        answer = self._ask(node, AgentRequest(release=worker_ids), [])
        if answer:
            self._when_done(answer, lambda _: self._on_released(node))
        else:
            self._on_released(node)

    def _on_released(self, node: NodeKey) -> None:
        self._releasing -= Counter([node])

    def _end(self, worker: Worker) -> None:
        self._calls.pop(worker.id, None)
        self.placement.remove(worker)
        self._to_release[worker.sched_class.executor, worker.node].append(worker.id)

    def _end_unused(self, worker: Worker) -> None:
        """A gang that has not been given its attempts is of no use without any one of its workers."""
        for member in worker.members:
            if member.id not in self._calls:
                self._end(member)

    def _close_if_settled(self, call: InFlightBatch) -> bool:
        if is_settled := call.spoils_worker and not call.pending:
            self._end(call.worker)
        return is_settled

    def _on_started(self, worker: Worker, started: Future[bytes]) -> None:
        if (site := self.placement.site_of(worker)) is None or worker not in site.workers:
            return
        error = started.exception()
        worker.ready = None if error else msgspec.msgpack.decode(started.result(), type=WorkerReady)
        if worker.ready and worker.ready.problem:
            error = WorkerError(worker.ready.problem)
        if isinstance(error, WorkerError):
            self._demand.on_start_failed(worker.sched_class, site, error, time.monotonic())
            self._end_unused(worker)
            return
        if worker.ready and worker.ready.taken_devices:
            self._end_unused(worker)
            site.free.withhold(worker.ready.taken_devices, until=time.monotonic() + WITHHELD_SECONDS)
        elif not worker.is_starting:
            self._demand.on_started(worker.sched_class, site)
            self.set_idle(worker.members[0], is_new=True)

    def _on_reply(self, call: InFlightBatch, replied: Future[bytes]) -> None:
        if self._calls.get(call.worker.id) is not call:
            return
        now = time.monotonic()
        if isinstance(error := replied.exception(), WorkerError):
            call.on_failure(error, now)
        elif call.is_adopted:
            call.next_look = 0
        else:
            reply = decode_reply(replied.result())
            for outcome in reply.outcomes:
                call.on_outcome(outcome, now)
            if not call.last_words:
                self._close(call, reply.is_reusable, set(reply.handed_back))
        self._expect(call)

    def _close(self, call: InFlightBatch, is_reusable: bool, handed_back: set[int]) -> None:
        for attempt_id in [one for one in call.pending if one not in handed_back]:
            call.report(attempt_id, None)
        if call.pending:
            self._handed_back.append((time.monotonic() + HANDED_BACK_SECONDS, call))
        del self._calls[call.worker.id]
        if is_reusable and not (call.spoils_worker or call.worker.sched_class.is_single_use):
            self.set_idle(call.worker)
        else:
            self._end(call.worker)

    def _on_answer(self, node: NodeKey, calls: list[InFlightBatch], answered: Future[bytes]) -> None:
        for call in calls:
            call.is_being_asked_about = False
            self._expect(call)
        site, error = self.placement.sites.get(node), answered.exception()
        if site is None:
            return
        if error and not site.is_silent:
            log.warning("The node agent of %s does not answer: %s", site.machine.name, error)
        site.is_silent, site.asked_at = error is not None, None
        if error:
            return
        reply = msgspec.msgpack.decode(answered.result(), type=AgentReply)
        site.is_short_of_memory = reply.is_short_of_memory
        site.packages |= {name: (is_there, time.monotonic()) for name, is_there in reply.packages.items()}
        for call, status in zip(calls, reply.statuses, strict=True):
            if self._calls.get(call.worker.id) is call:
                call.on_status(status, time.monotonic())
                self._close_if_settled(call)
                self._expect(call)
        for worker_id in reply.workers:
            # Never a later leader's: this one may have been replaced without knowing it yet.
            if int(worker_id.split("-")[1], 16) < self._term and worker_id not in self._calls:
                self._to_release[node].append(worker_id)

    def _survey(self, now: float) -> None:
        self._demand.show()
        for name, executor in self._executors.items():
            self._when_done(executor.machines(), partial(self._on_machines, name))
        for node, site in self.placement.sites.items():
            site.free.stop_withholding(now)
            if site.asked_at and now - site.asked_at > SILENT_SECONDS:
                site.is_silent = True
            elif site.is_silent and not site.asked_at:
                self._ask(node, AgentRequest(), [])
            if site.watched_at and not (site.workers or site.asked_at) and now - site.watched_at > UNWATCHED_SECONDS:
                site.watched_at = None
                self._executors[node[0]].end_agent(node[1])
            for worker in list(site.workers):
                # Others may hold what it waits for. Building an environment takes as long as it takes.
                is_stuck = (
                    worker.is_starting
                    and now - worker.since > START_SECONDS
                    and not worker.sched_class.request.runtime_env
                )
                if worker in site.workers and (is_stuck or (not site.is_open and self.placement.is_idle(worker))):
                    self._end_unused(worker)

    def _on_machines(self, executor: str, found: Future[list[NodeInfo]]) -> None:
        for worker in () if found.exception() else self.placement.set_machines(executor, found.result()):
            if call := self._calls.pop(worker.id, None):
                call.on_node_lost(f"The worker's node, {call.site.machine.name}, was lost.")
            self._end_unused(worker)
