"""An executor whose workers and node agents follow the protocol, but run no code and do only what a test says."""

import json
from collections import deque
from concurrent.futures import Future
from datetime import UTC, datetime, timedelta

import msgspec

from rayflow.model.dag_spec import instance_name
from rayflow.model.protocol.cluster import AgentReply, AgentRequest, NodeInfo, Notice, Reply, WorkerReady, WorkerStatus
from rayflow.model.protocol.work import Assignment, Outcome, Progress, Pushed
from rayflow.model.states import Cause, TaskState

HOLD = object()


def succeed(value=None, **fields):
    values = (
        ()
        if value is None
        else (Pushed("return_value", json.dumps(value), len(value) if isinstance(value, list) else None),)
    )
    return {"state": TaskState.SUCCESS, "values": values} | fields


def fail(**fields):
    return {"state": TaskState.FAILED, "cause": Cause.EXCEPTION, "error": "it failed"} | fields


def done(result):
    future = Future()
    future.set_result(result)
    return future


class Attempt:
    def __init__(self, assignment, order, worker):
        self.run, self.task_id, self.order, self.worker = assignment.run, assignment.task_id, order, worker
        self.id, self.inputs = order.attempt_id, assignment.inputs
        self.name = self.task_id and instance_name(self.task_id, order.map_index)
        self.outcome = None

    def end(self, fields):
        """Its worker then goes on with the rest of the batch."""
        self.record(fields)
        self.worker.work()

    def save(self):
        """As `checkpoint.save` does."""
        if self.worker.notice and not (self.order.rank and self.order.rank.rank):
            self.end(fail(cause=Cause.PREEMPTED, notified=False))

    def record(self, fields):
        now = datetime.now(UTC)
        times = {"started_at": now - timedelta(seconds=self.worker.executor.attempt_seconds), "ended_at": now}
        self.outcome = self.worker.journal[self.id] = Outcome(self.id, **times | fields)


class FakeWorker:
    """Runs a batch's attempts one after another, up to the first that is held or revoked."""

    def __init__(self, executor, node, spec):
        self.executor, self.node, self.spec = executor, node, spec
        self.is_alive, self.fencing_token = True, 0
        self.batch, self.unstarted, self.attempt = [], deque(), None
        self.journal, self.replies = {}, []
        self.suspicion, self.saves = None, executor.saves
        self.notice = self.noticed_at = None

    @property
    def running(self):
        return self.attempt if self.attempt and not self.attempt.outcome else None

    def take(self, assignments):
        """An empty batch only waits for the one before it."""
        self.replies.append(reply := Future())
        if assignments:
            assert not self.running
            self.batch = [Attempt(one, order, self) for one in assignments for order in one.orders]
            self.unstarted = deque(self.batch)
        self.work()
        return reply

    def work(self):
        while self.is_alive and not self.running and self.unstarted and self.unstarted[0].id > self.fencing_token:
            self.attempt = self.unstarted.popleft()
            if (fields := self.executor.start(self.attempt)) is not HOLD:
                self.attempt.record(fields)
        if self.is_alive and not self.running:
            self.reply(Reply([attempt.outcome for attempt in self.batch if attempt.outcome], True))

    def reply(self, reply):
        replies, self.replies = self.replies, []
        for future in replies:
            future.set_result(msgspec.msgpack.encode(reply))

    def return_unstarted(self, handed_back=()):
        """Answer as though none of the batch had started."""
        self.attempt, self.batch, self.unstarted = None, [], deque()
        self.reply(Reply([], True, list(handed_back)))

    def inspect(self, query):
        """What its node agent would say."""
        wanted, status = query.attempt_ids, WorkerStatus(query.worker, self.is_alive, is_sleeping=True)
        running = self.running if self.running and self.running.id in wanted else None
        status.suspicion = self.suspicion if running else None
        if query.notice and not self.notice:
            self.notice, self.noticed_at = query.notice, datetime.now(UTC)
        status.notice = self.notice and Notice(self.notice, (datetime.now(UTC) - self.noticed_at).total_seconds())
        status.saves = self.saves
        if wanted and (running or query.revoke or query.stop or query.notice or not self.is_alive):
            self.fencing_token = max(self.fencing_token, *wanted)
            status.revoked = [one for one in wanted if one not in self.journal and not (running and one == running.id)]
            if running and status.revoked:
                self.executor.partial_revocations += 1
        if running and not self.is_alive:
            status.exit, status.interrupted = "it was killed", Outcome(running.id, TaskState.FAILED)
        elif running and running.id in query.stop and self.executor.obeys_stops:
            running.end(fail(cause=Cause.STOPPED))
        elif running and (query.known_size != status.journal_size or query.stop or status.revoked):
            status.progress = Progress(running.id, datetime.now(UTC))
        status.outcomes = [self.journal[one] for one in wanted if one in self.journal]
        return status


class FakeExecutor:
    """`behaviour` maps a task id to the fields of its outcome, to HOLD, or to a function of the attempt."""

    dashboard_url = None

    def __init__(self):
        self.nodes = [NodeInfo("node", {"CPU": 4, "GPU": 2, "memory": 2**34})]
        self.behaviour, self.workers, self.started, self.shortages = {}, {}, [], []
        self.obeys_stops, self.of_callbacks = True, succeed()
        # What attempts say that they took. At a second, each gets a batch of its own.
        self.attempt_seconds = 1
        self.partial_revocations = 0
        # What new workers say of their attempts' checkpoints.
        self.saves = None
        # While this is a list, node agents' answers wait in it.
        self.late_answers = None

    def start(self, attempt):
        self.started.append(attempt)
        planned = self.of_callbacks if attempt.order.callback else self.behaviour.get(attempt.task_id, succeed())
        return planned(attempt) if callable(planned) else planned

    def deliver_late_answers(self):
        late, self.late_answers = self.late_answers or [], None
        for future, answer in late:
            future.set_result(answer)

    def list_nodes(self):
        return done(list(self.nodes))

    def start_worker(self, node, spec):
        self.workers[spec.id] = FakeWorker(self, node, spec)
        return done(msgspec.msgpack.encode(WorkerReady(address="127.0.0.1")))

    def call_worker(self, node, worker_id, batch):
        return self.workers[worker_id].take(msgspec.msgpack.decode(batch, type=list[Assignment]))

    def end_worker(self, worker_id):
        self.workers.pop(worker_id, None)
        return done(None)

    def ask_agent(self, node, request):
        queries = msgspec.msgpack.decode(request, type=AgentRequest).queries
        answer = msgspec.msgpack.encode(AgentReply(list(map(self._inspect, queries)), {}, False))
        if self.late_answers is None:
            return done(answer)
        self.late_answers.append((future := Future(), answer))
        return future

    def _inspect(self, query):
        worker = self.workers.get(query.worker)
        return worker.inspect(query) if worker else WorkerStatus(query.worker, is_alive=False)

    def show_demand(self, shortages, nodes):
        self.shortages = shortages
        return done({})

    def end_agent(self, node):
        pass
