"""Parents and their children under the real admission and placement, on random clusters with random requests."""

import itertools
import random

import pytest

from rayflow.core.changes import Changes
from rayflow.core.cluster.placement import RESERVING_IDLE_SECONDS, Placement
from rayflow.core.queueing.admission import Admission
from rayflow.core.queueing.limits import PoolSize
from rayflow.core.queueing.ready_queue import by_ready_queue
from rayflow.core.runs import advance, attempts, callbacks, children
from rayflow.model.dag_spec import DEFAULT_POOL, FixedLength
from rayflow.model.protocol.children import ChildCall, ChildRequest, NewChild
from rayflow.model.protocol.cluster import NodeInfo, WorkerReady
from rayflow.model.protocol.work import Outcome
from rayflow.model.resources import ResourceRequest
from rayflow.model.states import FINISHED, RunState, TaskState
from tests.core.harness import NOW, dag, new_run, task


class Cluster:
    """An attempt runs until the test has it wait for children, or end."""

    def __init__(self, nodes=1, parallelism=0):
        self.placement = Placement(map(str, itertools.count()))
        self.placement.set_nodes("ray", [NodeInfo(str(number), {"CPU": 2, "GPU": 2}) for number in range(nodes)])
        self.admission = Admission(self.placement, ["ray"], parallelism)
        self.admission.limits.set_pools({DEFAULT_POOL: PoolSize(-1), "a": PoolSize(2), "b": PoolSize(2)})
        self.changes, self.ids = Changes(NOW, callbacks.placeholder_ids()), itertools.count(1)
        self.in_flight, self.waiting, self.now = [], [], 0

    def add(self, *tasks, **header):
        number = next(self.ids)
        advance.start(run := new_run(dag(f"d{number}", *tasks, **header), number), self.changes)
        self._settle(run)
        return run

    def _settle(self, run):
        advance.settle(run, self.changes)
        self.admission.add(run, by_ready_queue(run, self.changes.ready))
        self.changes.ready.clear()

    def admit(self):
        """Start all that can start, and return what is running and not waiting."""
        for _ in range(100):
            dispatches = self.admission.admit(lambda run: self.changes, self.ids, 0)
            self.in_flight += dispatches
            started = self.placement.plan(self.admission.demand(0), self.now).start
            for worker in started:
                worker.ready = WorkerReady()
            for worker in started:
                if worker is worker.members[0]:
                    self.placement.set_idle(worker, self.now, is_new=True)
            if not (dispatches or started):
                return [one for one in self.in_flight if one not in self.waiting]
        pytest.fail("Workers are started and ended without end")

    def admit_later(self):
        """A gang's workers that are left unused make room only as they time out."""
        self.now += RESERVING_IDLE_SECONDS + 1
        self.placement.plan([], self.now)
        return self.admit()

    def wait_for(self, dispatch, *specs):
        new = [NewChild(str(number), number, ChildCall("", "")) for number in range(len(specs))]
        request = ChildRequest(0, list(specs), new)
        assert not children.submit(dispatch.run, instance_of(dispatch), request, self.changes)
        self.waiting.append(dispatch)
        self.lend(dispatch, True)
        self._settle(dispatch.run)

    def lend(self, dispatch, is_waiting):
        self.admission.lend(dispatch.run.row.id, dispatch.attempts[0].lead_id, is_waiting)
        for worker in dispatch.worker.members:
            self.placement.set_waiting(worker, dispatch.run.family_of(instance_of(dispatch)) if is_waiting else None)

    def end(self, dispatch):
        self.in_flight.remove(dispatch)
        for attempt in dispatch.attempts:
            attempts.on_event(dispatch.run, Outcome(attempt.id, TaskState.SUCCESS), self.changes)
        self.admission.release(dispatch.run.row.id, dispatch.attempts[0].lead_id)
        first = dispatch.worker
        if first.gang or first.has_lent or not self.placement.set_idle(first, self.now):
            for worker in first.members:
                self.placement.remove(worker)
        self._settle(dispatch.run)
        for parent in list(self.waiting):
            if all(child.state in FINISHED for child in parent.run.children_of(instance_of(parent))):
                self.waiting.remove(parent)
                self.lend(parent, False)


def instance_of(dispatch):
    return dispatch.run.instance(dispatch.attempts[0].task_id, dispatch.attempts[0].map_index)


def names(dispatches):
    return sorted(one.attempts[0].task_id for one in dispatches)


def random_task(name, dice, nodes, **fields):
    gang = {"num_workers": 2} if nodes > 1 and dice.random() < 0.15 else {}
    request = ResourceRequest(num_cpus=dice.choice([0, 1, 1, 2]), num_gpus=dice.choice([0, 0, 0.5, 1, 2]), **gang)
    pool = {"pool": dice.choice([DEFAULT_POOL, "a", "b"]), "pool_slots": dice.choice([1, 1, 2])}
    return task(name, request=request, priority_weight=dice.choice([1, 1, 5]), **pool, **fields)


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 700), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_whatever_parents_hold_and_children_need_every_run_ends(seeds):
    for seed in seeds:
        dice = random.Random(seed)
        cluster = Cluster(nodes := dice.choice([1, 1, 2]), parallelism=dice.choice([0, 0, 1, 3]))
        runs = [
            cluster.add(
                random_task("p", dice, nodes, expansion=FixedLength(dice.randint(1, 3))),
                max_active_tasks=dice.choice([None, 1, 2]),
            )
            for _ in range(dice.randint(1, 3))
        ]
        while active := cluster.admit() or cluster.admit_later():
            dispatch = dice.choice(active)
            instance = instance_of(dispatch)
            if not dispatch.run.children_of(instance) and dice.random() < 0.9 - 0.3 * instance.task_id.count("."):
                cluster.wait_for(dispatch, *(random_task("c", dice, nodes) for _ in range(dice.randint(1, 3))))
            else:
                cluster.end(dispatch)
        assert [run.row.state for run in runs] == [RunState.SUCCESS] * len(runs), seed


@pytest.mark.parametrize("held", [{"request": ResourceRequest(num_gpus=2)}, {"pool": "a", "pool_slots": 2}])
def test_what_a_parent_holds_goes_only_to_children_one_at_a_time_and_only_while_it_waits(held):
    cluster = Cluster()
    cluster.add(task("parent", **held))
    (parent,) = cluster.admit()
    cluster.add(task("stranger", priority_weight=9, **held))
    cluster.wait_for(parent, task("child", **held), task("child", **held))
    (first,) = cluster.admit()
    assert names([first]) == ["parent.child"]
    cluster.lend(parent, False)
    cluster.end(first)
    assert cluster.admit() == []
    cluster.lend(parent, True)
    (second,) = cluster.admit()
    cluster.end(second)
    assert cluster.admit() == [parent]
    cluster.end(parent)
    assert names(cluster.admit()) == ["stranger"]


def test_a_gpu_is_not_lent_to_another_family_while_its_own_can_go_on():
    cluster, gpus, cpu = Cluster(), ResourceRequest(num_gpus=2), ResourceRequest(num_cpus=1)
    cluster.add(task("holder", request=gpus), task("other", request=cpu))
    holder, other = sorted(cluster.admit(), key=lambda one: one.attempts[0].task_id)
    cluster.wait_for(holder, task("child", request=cpu))
    cluster.wait_for(other, task("child", request=gpus))
    assert names(cluster.admit()) == ["holder.child"]
