"""Saying what scheduled task instances wait for, which only the leader knows."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache, cached_property

from rayflow.core.cluster.capacity import units_of
from rayflow.core.cluster.held_up import is_held_up
from rayflow.core.cluster.placement import Placement
from rayflow.core.cluster.workers import NodeState, Worker
from rayflow.core.queueing.admission import Admission
from rayflow.core.queueing.limits import ConcurrencyLimit
from rayflow.core.queueing.ready_queue import ReadyQueue
from rayflow.core.runs.run import Run
from rayflow.model.dag_spec import instance_name
from rayflow.model.phrases import first_few
from rayflow.model.protocol.cluster import SchedulingClass
from rayflow.model.rows import AttemptRow, InstanceRow
from rayflow.model.states import TaskState
from rayflow.scheduler import quota_reasons
from rayflow.scheduler.rpc import queue_order
from rayflow.scheduler.workers.autoscaling import Autoscaling

MOST_NAMED = 3
ABOUT_TO_START = "It is about to start."


class PendingReasons:
    """Explains the queue as it is at one moment. It looks at all of it, so it is only for when a person asks."""

    def __init__(
        self, runs: Mapping[int, Run], admission: Admission, placement: Placement, autoscaling: Autoscaling
    ) -> None:
        self._runs = runs
        self._admission = admission
        self._placement = placement
        self._autoscaling = autoscaling
        self._short_of = cache(self._find_shortages)
        self._holding = cache(_by_attempt)
        self._size = cache(lambda ready_queue: sum(item.state is TaskState.SCHEDULED for item in ready_queue.items))

    @cached_property
    def ready_queues(self) -> list[ReadyQueue]:
        return queue_order.in_turns(self._admission.ready_queues())

    def explain(self, run_id: int, task_id: str, map_index: int) -> str:
        instance = self._runs[run_id].instance(task_id, map_index) if run_id in self._runs else None
        if instance is None or instance.state is not TaskState.SCHEDULED:
            return ABOUT_TO_START
        for ready_queue in self.ready_queues:
            if ready_queue.run.row.id == run_id and ready_queue.items[0].task_id == task_id:
                before = list(itertools.takewhile(lambda item: item is not instance, ready_queue.items))
                if len(before) < len(ready_queue.items):
                    return self.of_ready_queue(ready_queue, sum(item.state is TaskState.SCHEDULED for item in before))
        return ABOUT_TO_START

    def of_ready_queue(self, ready_queue: ReadyQueue, position: int = 0) -> str:
        limit = _decisive_limit(ready_queue)
        if limit and limit.why_closed:
            return limit.why_closed
        if limit and ready_queue.costs[limit] > limit.capacity:
            unit = "GPUs" if limit.counts_gpus else "slots"
            needed = ready_queue.costs[limit]
            return f"It needs {needed:g} of the {unit} of {limit.name}, which has only {limit.capacity:g}."
        earlier = list(itertools.takewhile(lambda other: other is not ready_queue, self.ready_queues))
        if limit:
            rivals = (other for other in earlier if _decisive_limit(other) is limit and _can_fit(other))
            return f"{self._at_limit(limit)} {_place(self._ahead(ready_queue, position, rivals))}"
        if obstacle := getattr(ready_queue.items[0], "reason", None):
            return str(obstacle)
        alike = self._ahead(
            ready_queue,
            position,
            (one for one in earlier if one.sched_class == ready_queue.sched_class and _is_movable(one)),
        )
        if alike < len(starting := self._starting(ready_queue.sched_class)):
            if all(is_held_up(worker, time.monotonic()) for worker in starting):
                reason = f"Its worker waits on {self._node_names(starting)} for what other users of Ray hold."
                return self._with_outlook(reason, ready_queue.sched_class)
            return f"Its worker is starting on {self._node_names(starting)}."
        if of_quota := self._of_quota(ready_queue.sched_class, alike - len(starting)):
            return of_quota
        sched_classes = self._admission.sched_classes_before(ready_queue.sched_class)
        others = (
            one
            for sched_class in sched_classes
            if self._compete(ready_queue.sched_class, sched_class)
            for one in self._admission.waiting_for(sched_class)
        )
        ahead = alike + self._ahead(ready_queue, 0, filter(_is_movable, others))
        reason = f"{self._for_worker(ready_queue.sched_class)} {_place(ahead)}"
        return self._with_outlook(reason, ready_queue.sched_class)

    def _with_outlook(self, reason: str, sched_class: SchedulingClass) -> str:
        outlook = self._autoscaling.outlook(sched_class)
        return f"{reason} {outlook.text}" if outlook else reason

    def _ahead(self, ready_queue: ReadyQueue, position: int, earlier: Iterable[ReadyQueue]) -> int:
        return queue_order.count_ahead(ready_queue, position, ((other, self._size(other)) for other in earlier))

    def _of_quota(self, sched_class: SchedulingClass, ahead: int) -> str | None:
        """The reason, if the request waits for preempted work to end, or is at one of its team's limits."""
        plan, placement = self._placement.last_plan, self._placement
        if ahead < plan.claims[sched_class] and plan.awaited[sched_class]:
            names = first_few(sorted(self._users(plan.awaited[sched_class])), MOST_NAMED)
            return f"It has preempted {names}, which may take up to {placement.grace_seconds:g} s to save a checkpoint."
        if over := plan.over_quota.get(sched_class):
            own = placement.quotas.usage.workers_of(sched_class.tenant.team)
            counted = (one for one in own if over.limit.is_ceiling or not one.sched_class.tenant.is_preemptible)
            return quota_reasons.at_limit(sched_class, over.limit, _held_by(self._users(counted)))
        return None

    def _at_limit(self, limit: ConcurrencyLimit) -> str:
        holders = [self._holder(*held) for held in self._admission.holders(limit)]
        taken = f"{round(limit.used, 4):g} of {limit.capacity:g} {'GPUs' if limit.counts_gpus else 'slots'}"
        return f"It waits for {limit.name}, where {taken} are taken{_held_by(holders)}."

    def _holder(self, run_id: int, attempt_id: int) -> str:
        if (run := self._runs.get(run_id)) is None:
            return "a run that is being changed"
        return _name(run, self._holding(run)[attempt_id])

    def _for_worker(self, sched_class: SchedulingClass) -> str:
        request = sched_class.request
        if request.replicas and self._has_all_replicas(sched_class):
            actor = request.replicas.key.rpartition("-")[0]
            busy = _held_by(self._users(self._placement.workers_of(sched_class)))
            return f"It waits for a replica of {actor}, which has at most {request.replicas.count}{busy}."
        nodes = self._placement.nodes_for(sched_class)
        if nodes and not any(node.is_open for node in nodes):
            return "Every node that could run it is draining or does not answer."
        if not (shortages := self._short_of(sched_class)):
            return "It waits for a worker to become free."
        short = frozenset[str]().union(*shortages.values())
        wanted = request.describe(short)
        holding = (
            worker
            for node, names in shortages.items()
            for worker in node.workers
            if names & units_of(worker.sched_class.request).keys()
        )
        holders = self._users(holding)
        if "GPU" in short and any(node.free.has_withheld for node in shortages):
            holders.add("other users of Ray")
        reason = f"It waits for {wanted} to be free{_held_by(holders)}."
        reserved = (self._placement.reservations.holder_against(sched_class, node) for node in shortages)
        if holder := next(filter(None, reserved), None):
            whose = _whose(holder.tenant.user, holder.tenant.team)
            reason += f" What is free is reserved for a more urgent request{whose}."
        return reason

    def _find_shortages(self, sched_class: SchedulingClass) -> dict[NodeState, frozenset[str]]:
        """On each node that suits it, what there is too little of for it."""
        if self._has_all_replicas(sched_class):
            return {}
        request, found = sched_class.request, {}
        for node in self._placement.nodes_for(sched_class):
            names = node.free.lacks(request, request.processes)
            if self._placement.reservations.holder_against(sched_class, node):
                names |= node.reserved_against(sched_class) or {"GPU"}
            if node.is_open and names:
                found[node] = names
        return found

    def _has_all_replicas(self, sched_class: SchedulingClass) -> bool:
        replicas = sched_class.request.replicas
        return bool(
            replicas and len(self._placement.workers_of(sched_class)) >= replicas.count * sched_class.request.processes
        )

    def _compete(self, one: SchedulingClass, other: SchedulingClass) -> bool:
        """Whether they wait on one node, and either is short there of something that the other takes too."""
        ours, theirs = self._short_of(one), self._short_of(other)
        shared = units_of(one.request).keys() & units_of(other.request).keys()
        return any(shared & (names | theirs[node]) for node, names in ours.items() if node in theirs)

    def _starting(self, sched_class: SchedulingClass) -> list[Worker]:
        return [
            worker
            for worker in self._placement.workers_of(sched_class)
            if worker.is_starting and worker is worker.members[0]
        ]

    def _node_names(self, workers: Iterable[Worker]) -> str:
        nodes = filter(None, map(self._placement.node_of, workers))
        return " or ".join(sorted({node.info.name or node.info.id for node in nodes})[:MOST_NAMED])

    def _users(self, workers: Iterable[Worker]) -> set[str]:
        names: set[str] = set()
        for worker in workers:
            names.update(
                self._running.get(worker.id) or [f"{'a starting' if worker.is_starting else 'an idle'} worker"]
            )
        return names

    @cached_property
    def _running(self) -> dict[str | None, list[str]]:
        """The names of the attempts in flight, by worker."""
        names = defaultdict(list)
        for run in self._runs.values():
            for attempt in run.attempts.values():
                names[attempt.worker].append(_name(run, attempt))
        return names


def _decisive_limit(ready_queue: ReadyQueue) -> ConcurrencyLimit | None:
    """The limit to name. One that it could never pass comes before one that is only full."""
    return (
        next((limit for limit, slots in ready_queue.costs.items() if slots > limit.capacity), None)
        or ready_queue.blocking_limit
    )


def _by_attempt(run: Run) -> dict[int | None, InstanceRow | AttemptRow]:
    """What may hold slots, by the id that they are held under: a deferred instance, or any rank of an attempt."""
    return {
        **{instance.attempt_id: instance for instance in run.unfinished_instances()},
        **{attempt.lead_id: attempt for attempt in run.attempts.values()},
    }


def _is_movable(ready_queue: ReadyQueue) -> bool:
    return bool(ready_queue.items) and not (ready_queue.blocking_limit or getattr(ready_queue.items[0], "reason", None))


def _can_fit(ready_queue: ReadyQueue) -> bool:
    return all(slots <= limit.capacity for limit, slots in ready_queue.costs.items())


def _place(ahead: int) -> str:
    return f"{ahead:,} more are ahead of it." if ahead else "It is next."


def _name(run: Run, row: InstanceRow | AttemptRow) -> str:
    name = f"{run.row.dag_id}.{instance_name(row.task_id, row.map_index)} ({run.row.run_id})"
    return name + _whose(run.row.user, run.row.team)


def _whose(user: str | None, team: str | None) -> str:
    if user and team:
        return f" of {user} in the team {team}"
    return f" of the team {team}" if team else f" of {user}" if user else ""


def _held_by(holders: Iterable[str]) -> str:
    names = sorted(holders)
    return f", held by {first_few(names, MOST_NAMED)}" if names else ""
