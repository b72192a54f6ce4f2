"""The worker manager by itself, driven by the events in its inbox."""

import logging
from concurrent.futures import Future

import msgspec

from rayflow.core.cluster.batches import Pending
from rayflow.core.cluster.workers import NodeKey
from rayflow.core.runs.orders import run_info
from rayflow.model.protocol.cluster import AgentReply, SchedulingClass
from rayflow.model.protocol.work import Assignment, Order
from rayflow.scheduler.events import AgentAnswered, AgentCall, ClusterEvent, Inbox
from rayflow.scheduler.workers.manager import WorkerManager
from rayflow.settings import load_settings
from rayflow.worker.folders import WorkerFolder
from tests.core.harness import dag, new_run
from tests.scheduler.fake_executor import FakeExecutor, fail, succeed

PLAIN, TERM = SchedulingClass("fake"), 7


class SilentExecutor(FakeExecutor):
    def start_worker(self, node, spec):
        return Future()

    def call_worker(self, node, worker_id, batch):
        return Future()


def new_manager(executor, tmp_path):
    inbox = Inbox()
    return WorkerManager({"fake": executor}, load_settings({"RAYFLOW_HOME": str(tmp_path)}), TERM, inbox), inbox


def run_two_attempts(manager, handle_events):
    manager.plan([(PLAIN, 1)])
    manager.after_commit()
    handle_events()
    worker, _ = manager.placement.take(PLAIN, 1, 1)
    info = run_info(new_run(dag("d")))
    batch = [Assignment(info, name, [], [Order(number, -1, 1, 0)]) for number, name in ((1, "good"), (2, "bad"))]
    manager.batches.send(worker, batch, dict.fromkeys((1, 2), Pending(1)), 1)
    handle_events()
    return [report.event for report in manager.batches.reports], manager.placement.is_idle(worker)


def test_stored_events_replay_to_the_same_reports_and_their_log_shows_no_values(tmp_path, caplog):
    executor, stored = FakeExecutor(), []
    executor.behaviour |= {"good": succeed("hunter2"), "bad": fail()}
    live, inbox = new_manager(executor, tmp_path)

    def record():
        stored.append(msgspec.msgpack.encode(events := list(inbox.take(0))))
        for event in events:
            live.handle(event, 0)

    with caplog.at_level(logging.DEBUG, "rayflow.scheduler.events"):
        outcomes, is_idle = run_two_attempts(live, record)
    assert ([outcome.state for outcome in outcomes], is_idle) == (["success", "failed"], True)
    assert "BatchReturned" in caplog.text and "hunter2" not in caplog.text

    again, _ = new_manager(SilentExecutor(), tmp_path)

    def replay():
        for event in msgspec.msgpack.decode(stored.pop(0), type=list[ClusterEvent]):
            again.handle(event, 0)

    assert run_two_attempts(again, replay) == (outcomes, True)


def test_only_the_workers_of_earlier_leaders_are_ended_as_orphans(tmp_path):
    executor = FakeExecutor()
    (workers := tmp_path / "node").mkdir()
    for name, term in {"earlier": TERM - 1, "own": TERM, "later": TERM + 1}.items():
        WorkerFolder(workers / name).create(term)
    WorkerFolder(workers / "later").create(TERM - 1)  # Whoever comes second changes nothing.
    (workers / "left_by_an_old_release").mkdir()
    terms = {path.name: WorkerFolder(path).read_term() for path in workers.iterdir()}
    executor.workers |= terms
    manager, _ = new_manager(executor, tmp_path)
    answer = msgspec.msgpack.encode(AgentReply([], terms, False))
    manager.handle(AgentAnswered(AgentCall(NodeKey("fake", "node"), "sweep"), answer), 0)
    manager.after_commit()
    assert executor.workers.keys() == {"own", "later"}
    assert list(tmp_path.iterdir()) == [workers]
