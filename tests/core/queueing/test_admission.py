"""Admission by itself, over a real placement whose workers start at once."""

import itertools

import pytest

from rayflow.core.changes import Changes
from rayflow.core.cluster.placement import Placement
from rayflow.core.cluster.registry import LARGEST_BATCH
from rayflow.core.queueing.admission import Admission
from rayflow.core.queueing.limits import PoolSize
from rayflow.core.queueing.ready_queue import by_ready_queue
from rayflow.core.runs import advance, callbacks, instances
from rayflow.model.dag_spec import DEFAULT_POOL, FixedLength
from rayflow.model.protocol.callbacks import DagCallback
from rayflow.model.protocol.cluster import NodeInfo, SchedulingClass, WorkerReady
from rayflow.model.resources import ResourceRequest
from rayflow.model.states import RunState
from tests.core.harness import NOW, dag, new_run, task

PLAIN = SchedulingClass("ray")
GPU = ResourceRequest(num_gpus=1)


class Queue:
    def __init__(self, cpus=4, parallelism=0, **pools):
        self.placement = Placement(map(str, itertools.count()))
        self.placement.set_nodes("ray", [NodeInfo("node", {"CPU": cpus, "GPU": 2})])
        self.admission = Admission(self.placement, ["ray"], parallelism)
        self.set_pools(**pools)
        self._ids = itertools.count(1)
        self.changes = Changes(NOW, callbacks.placeholder_ids())

    def set_pools(self, **slots):
        sizes = {name: size if isinstance(size, PoolSize) else PoolSize(size) for name, size in slots.items()}
        self.admission.limits.set_pools({DEFAULT_POOL: PoolSize(-1)} | sizes)

    def add(self, dag_id, *tasks, **header):
        run = new_run(dag(dag_id, *tasks, **header), next(self._ids))
        advance.start(run, self.changes)
        advance.settle(run, self.changes)
        self.enqueue(run)
        return run

    def enqueue(self, run):
        self.admission.add(run, by_ready_queue(run, self.changes.ready))
        self.changes.ready.clear()

    def admit(self):
        """One pass, after the workers that its demand calls for have started."""
        dispatches = self.admission.admit(lambda run: self.changes, self._ids, 0)
        for worker in self.placement.plan(self.admission.demand(0), 0).start:
            worker.ready = WorkerReady()
            if not worker.is_starting:
                self.placement.set_idle(worker.members[0], 0, is_new=True)
        return dispatches + self.admission.admit(lambda run: self.changes, self._ids, 0)

    def finish(self, dispatch):
        for attempt in dispatch.attempts:
            self.admission.release(dispatch.run.row.id, attempt.lead_id)
        self.placement.set_idle(dispatch.worker, 0)

    def drain(self):
        """The DAG of each dispatch in turn, where each ends before the next pass."""
        order = []
        while dispatches := self.admit():
            for dispatch in dispatches:
                order.append(dispatch.run.row.dag_id)
                self.finish(dispatch)
        return order


def mapped(task_id, count, **fields):
    return task(task_id, expansion=FixedLength(count), **fields)


def names(dispatches):
    return [attempt.task_id for dispatch in dispatches for attempt in dispatch.attempts]


def test_nothing_is_queued_without_a_free_worker_and_the_rest_is_demand():
    queue = Queue()
    run = queue.add("d", mapped("a", 3), task("g", request=GPU))
    assert queue.admission.admit(lambda run: queue.changes, itertools.count(), 0) == []
    assert dict(queue.admission.demand(0)) == {PLAIN: 3, SchedulingClass("ray", GPU): 1}
    assert {instance.state for instance in run.instances()} == {"scheduled"}


def test_a_long_queue_for_gpus_is_left_out_of_some_passes_and_other_work_is_not():
    queue = Queue()

    def started_at(now):
        queue.placement.begin_pass(now)
        queue.admission.admit(lambda run: queue.changes, itertools.count(), now)
        return queue.placement.plan(queue.admission.demand(now), now).start

    sizes = [ResourceRequest(num_gpus=0.6 + number / 100) for number in range(30)]
    run = queue.add("sweep", *(task(f"t{number}", request=size) for number, size in enumerate(sizes)))
    first, _ = started_at(0)
    queue.placement.remove(first)
    queue.add("other", task("glue"))
    assert [worker.sched_class for worker in started_at(0.01)] == [PLAIN]
    assert len(queue.placement.last_plan.unmet) == 28
    # What has gone from the queue meanwhile gets no worker.
    queue.admission.forget(run.row.id)
    queue.add("late", task("fit", request=GPU))
    assert started_at(0.02) == []
    assert [worker.sched_class.request for worker in started_at(queue.placement.rests_until)] == [GPU]


def test_demand_leaves_out_what_a_pool_would_not_let_start():
    queue = Queue(small=2)
    queue.add("d", mapped("a", 5, pool="small"), mapped("b", 5, pool="small"))
    queue.admission.admit(lambda run: queue.changes, itertools.count(), 0)
    assert queue.admission.demand(0) == [(PLAIN, 2)]


@pytest.mark.parametrize(
    ("options", "fields", "header"),
    [
        ({"parallelism": 2}, {}, {}),
        ({"small": 2}, {"pool": "small"}, {}),
        ({"small": 5}, {"pool": "small", "pool_slots": 2}, {}),
        ({}, {"max_active_tis_per_dag": 2}, {}),
        ({}, {"max_active_tis_per_dagrun": 2}, {}),
        ({}, {}, {"max_active_tasks": 2}),
    ],
)
def test_each_limit_holds_and_a_release_lets_one_more_through(options, fields, header):
    queue = Queue(**options)
    queue.add("d", mapped("a", 4, **fields), **header)
    first, _ = queue.admit()
    assert queue.admit() == []
    queue.finish(first)
    assert len(queue.admit()) == 1


def test_a_task_that_is_larger_than_its_pool_holds_up_no_other_and_starts_once_the_pool_grows():
    queue = Queue(small=1)
    queue.add("d", task("large", pool="small", pool_slots=3, priority_weight=9), mapped("a", 2, pool="small"))
    assert queue.drain() == ["d", "d"]
    queue.set_pools(small=3)
    assert names(queue.admit()) == ["large"]


def test_a_task_that_waits_for_several_slots_is_not_overtaken_at_its_pool():
    queue = Queue(small=2)
    queue.add("d", mapped("a", 4, pool="small"))
    first, second = queue.admit()
    queue.add("urgent", task("both", pool="small", pool_slots=2, priority_weight=9))
    assert queue.admit() == []
    queue.finish(first)
    assert queue.admit() == []
    queue.finish(second)
    assert names(queue.admit()) == ["both"]


def test_withdrawing_such_a_task_frees_those_behind_it():
    queue = Queue(small=2)
    queue.add("d", mapped("a", 4, pool="small"))
    first, _ = queue.admit()
    urgent = queue.add("urgent", task("both", pool="small", pool_slots=2, priority_weight=9))
    queue.admit()
    queue.finish(first)
    assert queue.admit() == []
    queue.admission.withdraw(urgent.row.id)
    assert names(queue.admit()) == ["a"]


def test_a_higher_priority_goes_first_and_equal_ones_take_turns():
    queue = Queue(parallelism=1)
    queue.add("wide", mapped("a", 4))
    queue.add("narrow", mapped("a", 2))
    queue.add("urgent", mapped("a", 2, priority_weight=5))
    assert queue.drain() == ["urgent", "urgent", "wide", "narrow", "wide", "narrow", "wide", "wide"]


def test_the_dags_of_one_file_get_one_turn_between_them():
    queue = Queue(parallelism=1)
    for number in range(4):
        queue.add(f"made_{number}", task("a"), file="generator.py")
    queue.add("other", mapped("a", 2))
    assert queue.drain() == ["made_0", "other", "made_1", "other", "made_2", "made_3"]


def test_only_a_task_that_is_known_to_be_quick_shares_a_batch():
    queue = Queue(cpus=1)
    queue.add("d", mapped("a", 1000))
    (alone,) = queue.admit()
    queue.finish(alone)
    queue.admission.durations.observe("d", "a", 0)
    together = queue.admit()[0]
    assert (len(alone.attempts), len(together.attempts)) == (1, LARGEST_BATCH)


def test_a_gang_has_an_attempt_for_each_rank_and_takes_its_slots_once():
    queue = Queue(small=2)
    gang = task("gang", pool="small", priority_weight=2, request=ResourceRequest(num_gpus=1, num_workers=2))
    queue.add("d", gang, mapped("a", 2, pool="small"))
    dispatches = {dispatch.attempts[0].task_id: dispatch for dispatch in queue.admit()}
    assert sorted(names(dispatches.values())) == ["a", "gang", "gang"]
    first, second = dispatches["gang"].attempts
    assert (first.rank, second.rank, second.lead_id) == (0, 1, first.id)


def test_a_pool_of_gpus_counts_fractions():
    queue = Queue(cards=PoolSize(1, counts_gpus=True))
    queue.add("d", mapped("a", 4, pool="cards", request=ResourceRequest(num_gpus=0.3)))
    assert len(queue.admit()) == 3


def test_a_paused_dags_callback_runs_while_its_tasks_wait():
    queue = Queue()
    queue.admission.limits.set_paused("d", True)
    run = queue.add("d", task("a"))
    callbacks.order(run, DagCallback(RunState.FAILED, "timed_out"), queue.changes)
    queue.enqueue(run)
    assert [attempt.callback for dispatch in queue.admit() for attempt in dispatch.attempts] == ["dag_failure"]
    queue.admission.limits.set_paused("d", False)
    assert names(queue.admit()) == ["a"]


def test_an_instance_that_was_stopped_while_it_waited_is_passed_over():
    queue = Queue()
    run = queue.add("d", mapped("a", 2))
    instances.stop(run, run.instance("a", 0), "It was stopped.", queue.changes)
    assert [attempt.map_index for dispatch in queue.admit() for attempt in dispatch.attempts] == [1]
