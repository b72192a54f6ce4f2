"""Batches of several attempts, and news that comes out of order."""

from rayflow.model.dag_spec import FixedLength
from rayflow.model.protocol.cluster import NodeInfo
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD, succeed


def start_a_batch_whose_third_is_held(scheduler):
    scheduler.executor.nodes[:] = [NodeInfo("node", {"CPU": 1})]
    scheduler.restart()
    scheduler.executor.attempt_seconds = 0
    scheduler.leader._admission.durations.observe("d", "a", 0)
    scheduler.behaviour["a"] = lambda attempt: HOLD if attempt.name == "a[2]" else succeed(attempt.order.map_index)
    scheduler.deploy("d", task("a", expansion=FixedLength(6)))
    run = scheduler.launch("d")
    while not scheduler.held():
        scheduler.step()
    (held,) = scheduler.held()
    assert len(held.worker.batch) == 6
    return run, held


def tries(scheduler):
    return sorted((row.map_index, row.try_number, row.state) for row in scheduler.rows("attempt"))


def test_a_slow_attempt_holds_up_neither_the_outcomes_before_it_nor_the_attempts_behind_it(scheduler):
    run, held = start_a_batch_whose_third_is_held(scheduler)
    scheduler.settle()
    assert scheduler.states(run) == {f"a[{index}]": "running" if index == 2 else "success" for index in range(6)}
    assert [attempt.worker is held.worker for attempt in scheduler.executor.started] == [True] * 3 + [False] * 3
    scheduler.end("a[2]")
    assert tries(scheduler) == [(index, 1, "success") for index in range(6)]


def test_a_worker_that_dies_within_a_batch_costs_only_the_attempt_that_it_was_running(scheduler):
    _, held = start_a_batch_whose_third_is_held(scheduler)
    held.worker.is_alive = False
    scheduler.settle()
    assert tries(scheduler) == [(index, 1, "failed" if index == 2 else "success") for index in range(6)]


def test_a_new_leader_takes_over_the_middle_of_a_batch(scheduler):
    start_a_batch_whose_third_is_held(scheduler)
    scheduler.restart()
    scheduler.settle()
    scheduler.end("a[2]")
    assert tries(scheduler) == [(index, 1, "success") for index in range(6)]
    assert sorted(scheduler.started()) == [f"a[{index}]" for index in range(6)]


def test_a_late_answer_about_one_batch_says_nothing_of_the_workers_next(scheduler):
    scheduler.behaviour |= {"a": HOLD, "b": HOLD}
    scheduler.deploy("d", task("a"), task("b", "a"))
    run, scheduler.executor.late_answers = scheduler.launch("d"), []
    scheduler.settle()
    (first,) = scheduler.held()
    assert scheduler.executor.late_answers
    first.end(succeed())
    scheduler.step()
    assert [attempt.worker for attempt in scheduler.held()] == [first.worker]
    scheduler.executor.deliver_late_answers()
    scheduler.handle_events()
    assert scheduler.batches.in_flight[first.worker.spec.id].running is None
    scheduler.settle()
    assert scheduler.states(run) == {"a": "success", "b": "running"}
