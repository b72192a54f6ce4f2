"""Sending batches to workers, and following each until all its attempts are accounted for."""

import itertools
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Container, Mapping
from datetime import UTC, datetime
from functools import partial
from weakref import WeakValueDictionary

import msgspec

from rayflow.core.cluster.batches import POLL_SECONDS, InFlightBatch, LastProgress, Pending, Report
from rayflow.core.cluster.capacity import Capacity
from rayflow.core.cluster.placement import Placement
from rayflow.core.cluster.workers import NodeKey, NodeState, Worker
from rayflow.executors import EMPTY_BATCH, Executor
from rayflow.model.errors import WorkerError
from rayflow.model.protocol.children import RESPONSE_MARK, ChildRequest, ChildResponse
from rayflow.model.protocol.cluster import AgentReply, AgentRequest, NodeInfo, Reply, WorkerReady
from rayflow.model.protocol.work import Assignment
from rayflow.scheduler.events import AgentCall, BatchId, BatchReturned, Failure, Inbox
from rayflow.scheduler.workers.node_agents import NodeAgents
from rayflow.settings import Settings

# Sent again at once, attempts whose file is being loaded would take every turn at the workers from other DAGs.
HANDED_BACK_SECONDS = 1
# The pause after a round, for each batch. It keeps a large cluster's rounds to a small share of the leader's time.
REST_SECONDS = 20e-6

decode_reply = msgspec.msgpack.Decoder(Reply).decode
decode_child_request = msgspec.msgpack.Decoder(ChildRequest).decode


class BatchTracker:
    """Turns workers' replies and node agents' answers into `reports`.

    It calls `on_closed` with each worker whose batch is over, and whether that worker can take another.
    """

    def __init__(
        self,
        executors: Mapping[str, Executor],
        settings: Settings,
        placement: Placement,
        agents: NodeAgents,
        inbox: Inbox,
        on_closed: Callable[[Worker, bool], None],
    ) -> None:
        self._executors = executors
        self._settings = settings
        self._placement = placement
        self._agents = agents
        self._inbox = inbox
        self._on_closed = on_closed
        # They are kept until they are committed.
        self.reports: list[Report] = []
        # By worker.
        self.in_flight: dict[str, InFlightBatch] = {}
        # Each of these batches waits for `respond`.
        self.child_requests: dict[InFlightBatch, ChildRequest] = {}
        self._numbers = itertools.count()
        # Batches that are over but for the attempts that their workers handed back, each with when to revoke those.
        self._handed_back: deque[tuple[float, InFlightBatch]] = deque()
        self._progress_of_gangs: WeakValueDictionary[int, LastProgress] = WeakValueDictionary()
        self._next_round = self._rests_until = 0.0
        self._last_round = time.monotonic()

    def send(self, worker: Worker, assignments: list[Assignment], pending: dict[int, Pending], lead_id: int) -> None:
        batch = self._new_batch(worker, pending, lead_id, datetime.now(UTC), is_adopted=False)
        self._call(batch, msgspec.msgpack.encode(assignments))

    def adopt(self, worker: Worker, pending: dict[int, Pending], lead_id: int, seen_at: datetime) -> None:
        """Take over attempts that an earlier leader dispatched."""
        worker.ready, worker.is_blocked = WorkerReady(), True
        batch = self._new_batch(worker, pending, lead_id, seen_at, is_adopted=True)
        if worker.node_key in self._placement.nodes:
            self._placement.add(worker)
            self._call(batch, EMPTY_BATCH)
        else:
            batch.on_node_lost("The worker's node was gone when the scheduler started.")

    def respond(self, batch: InFlightBatch, response: ChildResponse) -> None:
        """Respond to a request about child tasks. The worker's reply is the next one, or else that of the batch."""
        if self.in_flight.get(batch.worker.id) is batch:
            self._call(batch, RESPONSE_MARK + msgspec.msgpack.encode(response))

    def stop(self, worker_id: str, attempt_id: int) -> None:
        if (batch := self.in_flight.get(worker_id)) and attempt_id in batch.pending:
            batch.request_stop(attempt_id, time.monotonic())
            self._plan_round(batch)

    def deliver_notice(self, worker: Worker) -> None:
        """Have a preempted worker's node told at once. A batch that has yet to be sent is soon polled anyway."""
        if batch := self.in_flight.get(worker.id):
            batch.polling.next_at = 0
            self._plan_round(batch)

    def stop_runs(self, run_ids: Container[int]) -> None:
        for worker_id, batch in self.in_flight.items():
            for attempt_id, pending in batch.pending.items():
                if pending.run_id in run_ids:
                    self.stop(worker_id, attempt_id)

    def drop_saved_reports(self, with_unsaved: Container[int]) -> None:
        self.reports[:] = [report for report in self.reports if report.run_id in with_unsaved]

    def on_returned(self, event: BatchReturned, now: float) -> None:
        if (batch := self._current(event.batch)) is None:
            return
        if isinstance(event.result, Failure):
            batch.on_failure(WorkerError(event.result.error, event.result.cause), now)
        elif (reply := decode_reply(event.result)).child_request is not None:
            self._on_child_request(batch, reply.child_request)
        elif batch.is_adopted:
            # The batch that the earlier leader sent is over, and the journal has all its outcomes.
            batch.polling.next_at = now
        else:
            batch.node.has_notice |= reply.is_draining
            for outcome in reply.outcomes:
                batch.on_outcome(outcome, now)
            if not batch.terminated:
                self._close_with(batch, reply, now)
        self._plan_round(batch)

    def _on_child_request(self, batch: InFlightBatch, encoded: bytes) -> None:
        try:
            self.child_requests[batch] = decode_child_request(encoded)
        except msgspec.DecodeError as error:
            self.respond(batch, ChildResponse(problem=f"The scheduler cannot read the request: {error}"))

    def on_polled(self, call: AgentCall, reply: AgentReply | None, now: float) -> None:
        wall_time = datetime.now(UTC)
        for position, batch_id in enumerate(call.batches):
            if batch := self._current(batch_id):
                batch.polling.is_awaiting_answer = False
                if reply:
                    status = reply.statuses[position]
                    if status.notice:  # It may be an earlier leader's.
                        self._placement.preempt(batch.worker, status.notice.text)
                    if status.progress:
                        self._placement.note_change(batch.worker)
                    batch.on_status(status, now, wall_time)
                    self._close_if_settled(batch)
                self._plan_round(batch)

    def on_node_lost(self, worker: Worker) -> None:
        if batch := self.in_flight.pop(worker.id, None):
            batch.on_node_lost(f"The worker's node, {batch.node.info.name}, was lost.")

    def tick(self, now: float) -> None:
        self.revoke_handed_back(due_by=now)
        if now >= self._next_round:
            self._make_round(now)

    def next_tick(self) -> float:
        return min(self._next_round, self._handed_back[0][0]) if self._handed_back else self._next_round

    def revoke_handed_back(self, due_by: float) -> None:
        while self._handed_back and self._handed_back[0][0] <= due_by:
            _, batch = self._handed_back.popleft()
            for attempt_id in list(batch.pending):
                batch.revoke(attempt_id)

    def _new_batch(
        self, worker: Worker, pending: dict[int, Pending], lead_id: int, seen_at: datetime, *, is_adopted: bool
    ) -> InFlightBatch:
        now = time.monotonic()
        last_progress = LastProgress(None if is_adopted else now)
        if worker.sched_class.request.num_workers:
            last_progress = self._progress_of_gangs.setdefault(lead_id, last_progress)
        if (node := self._placement.nodes.get(worker.node_key)) is None:
            gone = NodeInfo(worker.node_id, {})
            node = NodeState(gone, Capacity(gone))
        return InFlightBatch(
            number=next(self._numbers),
            worker=worker,
            node=node,
            pending=pending,
            settings=self._settings,
            reports=self.reports,
            last_progress=last_progress,
            began=now,
            seen_at=seen_at,
            is_adopted=is_adopted,
        )

    def _call(self, batch: InFlightBatch, payload: bytes) -> None:
        worker = batch.worker
        self.in_flight[worker.id] = batch
        self._plan_round(batch)
        reply = self._executors[worker.sched_class.executor].call_worker(worker.node_id, worker.id, payload)
        self._inbox.post_when_done(reply, partial(BatchReturned, BatchId(worker.id, batch.number)))

    def _current(self, batch_id: BatchId) -> InFlightBatch | None:
        batch = self.in_flight.get(batch_id.worker_id)
        return batch if batch and batch.number == batch_id.number else None

    def _make_round(self, now: float) -> None:
        """Check every batch's deadlines, and poll the node agents about those that are due."""
        # Workers are not to blame for the time in which this process did not ask after them.
        stall = max(now - self._last_round - 2 * POLL_SECONDS, 0)
        self._last_round = now
        next_poll = now + POLL_SECONDS if self.in_flight else math.inf
        due: dict[NodeKey, list[InFlightBatch]] = defaultdict(list)
        for batch in list(self.in_flight.values()):
            if stall:
                batch.last_heartbeat = min(batch.last_heartbeat + stall, now)
            batch.check_deadlines(now)
            if self._close_if_settled(batch) or batch.polling.is_awaiting_answer:
                continue
            if batch.polling.next_at <= now:
                due[batch.worker.node_key].append(batch)
            elif batch.polling.next_at < next_poll:
                next_poll = batch.polling.next_at
        self._rests_until = now + min(len(self.in_flight) * REST_SECONDS, POLL_SECONDS)
        self._next_round = max(next_poll, self._rests_until)
        for key, batches in due.items():
            call = AgentCall(key, "poll", tuple(BatchId(batch.worker.id, batch.number) for batch in batches))
            self._agents.ask(call, AgentRequest([batch.poll(now) for batch in batches]))

    def _plan_round(self, batch: InFlightBatch) -> None:
        """Bring the next round forward for a batch. To be called whenever its next poll may have come nearer."""
        self._next_round = min(self._next_round, max(batch.polling.next_at, self._rests_until))

    def _close_with(self, batch: InFlightBatch, reply: Reply, now: float) -> None:
        handed_back = set(reply.handed_back)
        for attempt_id in [one for one in batch.pending if one not in handed_back]:
            batch.revoke(attempt_id)
        if batch.pending:
            self._handed_back.append((now + HANDED_BACK_SECONDS, batch))
        del self.in_flight[batch.worker.id]
        self._on_closed(batch.worker, reply.is_reusable and not batch.spoils_worker)

    def _close_if_settled(self, batch: InFlightBatch) -> bool:
        """Close a batch that is accounted for, if its worker is to end anyway and its reply no longer matters."""
        if batch.pending or not batch.spoils_worker:
            return False
        del self.in_flight[batch.worker.id]
        self._on_closed(batch.worker, False)
        return True
