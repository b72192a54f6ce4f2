"""Deciding which workers to start, to keep and to end. Times are seconds on any steady clock."""

import itertools
import math
from collections.abc import Iterable, Iterator

from rayflow.core.cluster.capacity import units_of
from rayflow.core.cluster.fair_share import HeadOf, Want, is_larger, no_head, place_in_team, standing_of
from rayflow.core.cluster.plan import Draft, Plan
from rayflow.core.cluster.planning import Planner
from rayflow.core.cluster.preemption.victims import Scene
from rayflow.core.cluster.quotas import BORROWING
from rayflow.core.cluster.registry import WorkerRegistry
from rayflow.core.cluster.reservations import Reservations
from rayflow.core.cluster.workers import NodeState, Worker
from rayflow.model.protocol.cluster import SchedulingClass

WARM_WORKERS = 2
IDLE_SECONDS = 60
RESERVING_IDLE_SECONDS = 3
# How long a scheduling class keeps its place once it is served. A shorter turn would go on starting workers.
TURN_SECONDS = 3
# How soon a plan notices what only time has changed.
REPLAN_SECONDS = 0.5
# After a plan for more requests than this, the next waits so long for each, or they would slow every pass.
MANY_REQUESTS, REST_SECONDS, LONGEST_REST = 20, 0.002, 1

Demand = Iterable[tuple[SchedulingClass, int]]


class Placement(WorkerRegistry):
    """Makes the plans, and between them says which workers may go on. The caller starts and ends them."""

    def __init__(self, worker_ids: Iterator[str], grace_seconds: float = 0) -> None:
        super().__init__(worker_ids)
        self.grace_seconds = grace_seconds
        self.reservations = Reservations(self)
        self.last_plan = Plan()
        # Of the last plan, for GPUs.
        self._wants: dict[SchedulingClass, Want] = {}
        # What the last whole plan depended on, how many in a row have had the same, and when it was made.
        self._inputs: object = None
        self._plans_of_inputs, self._planned_at = 0, 0.0
        # Whether this pass leaves out the requests that reserve something, and until when passes do.
        self.is_resting, self.rests_until = False, -math.inf

    def begin_pass(self, now: float) -> None:
        self.is_resting = now < self.rests_until

    def plan(self, demand: Demand, now: float, head_of: HeadOf = no_head) -> Plan:
        """Start, end and preempt workers for the attempts that wait for one, given in the order of their turns."""
        demand = list(demand)
        if not self.is_resting and (requests := sum(1 for one, _ in demand if units_of(one.request))) > MANY_REQUESTS:
            self.rests_until = now + min(requests * REST_SECONDS, LONGEST_REST)
        if is_repeat := self.is_resting or self._is_repeat(demand, now):
            demand, plan = [pair for pair in demand if not units_of(pair[0].request)], self.last_plan.what_still_holds()
        else:
            if self.quotas.teams:
                self.quotas.usage.average(now)
            self.reservations.renew()
            plan = Plan(pauses={one: until for one, until in self.last_plan.pauses.items() if until > now})
        draft = Draft(Scene(self, self.reservations, now, self.grace_seconds), plan)
        if wants := [Want(one, count, head_of(one)) for one, count in demand]:
            Planner(draft).meet(wants, self.last_plan.claims)
        for worker in self._overdue(now):
            draft.end(worker)
        if not is_repeat:
            self._wants = {want.sched_class: want for want in wants if want.sched_class.request.uses_gpus}
        self.last_plan = plan
        return plan

    def _is_repeat(self, demand: Demand, now: float) -> bool:
        """Whether the requests that reserve something would fare as before. Then other DAGs' passes need not pay for
        a long queue. It takes two plans to tell, since one may act on what the one before has reserved.
        """
        if not (waiting := [pair for pair in demand if units_of(pair[0].request)]):
            self._inputs = None
            return False
        idle = [worker for one, workers in self.idle.items() if workers and units_of(one.request) for worker in workers]
        inputs = self.changes, self.quotas.teams, waiting, idle
        if inputs != self._inputs:
            self._inputs, self._plans_of_inputs = inputs, 0
        if self._plans_of_inputs >= 2 and now < self._planned_at + REPLAN_SECONDS:
            return True
        self._plans_of_inputs, self._planned_at = self._plans_of_inputs + 1, now
        return False

    def warm_up(self, sched_class: SchedulingClass, now: float) -> Plan:
        """Start the workers that make the first attempts as quick as later ones."""
        return self.plan([(sched_class, WARM_WORKERS)], now)

    def set_idle(self, worker: Worker, now: float, *, is_new: bool = False) -> bool:
        """Offer a worker for a batch. False if it has to end: its node is going, or others are to have its room."""
        node = self.node_of(worker)
        if node is None or node.is_draining or worker.notice or not (is_new or self._may_go_on(worker, node, now)):
            return False
        worker.is_blocked, worker.since, worker.unsaved, worker.ends_by = False, now, None, None
        self.idle[worker.sched_class][worker] = None
        if worker.gpus:
            self.reservations.had_a_worker.add(worker.sched_class)
        return True

    def _may_go_on(self, worker: Worker, node: NodeState, now: float) -> bool:
        sched_class = worker.sched_class
        if worker.fills_gap:
            return False
        if not (worker.gpus and (self._wants or self.quotas.teams)):
            return not node.reserved_against(sched_class)
        # As things would be if it had ended.
        self.discharge(worker, node)
        try:
            ask = self.asks_of(sched_class).get(node.gpu_type)
            if ask and self.quotas.limit_now(sched_class.tenant, ask):
                return False
            rivals = {one for one, want in self._wants.items() if self._could_follow(want, worker, node)}
            has_had_turn = worker.started_at is None or now - worker.started_at > TURN_SECONDS
            holder = self.reservations.holder_against(sched_class, node)
            if holder and (holder not in rivals or (has_had_turn and is_larger(self, holder, sched_class))):
                return False
            return not any(self._goes_before(one, sched_class, has_had_turn) for one in rivals)
        finally:
            self.charge(worker, node)

    def _could_follow(self, want: Want, worker: Worker, node: NodeState) -> bool:
        """Whether it has a claim to a turn, and could start as soon as the worker has ended."""
        sched_class, plan = want.sched_class, self.last_plan
        ours, theirs = worker.sched_class.tenant, sched_class.tenant
        if sched_class == worker.sched_class or not want.is_stuck or sched_class in plan.impossible:
            return False
        # What waits only for its team's quota may go on any node.
        if ours.team == theirs.team and sched_class in plan.over_quota:
            return not all(self.quotas.limit_now(theirs, ask) for ask in self.asks_of(sched_class).values())
        if node.free.lacks(sched_class.request, sched_class.request.processes):
            return False
        # One user's requests take turns by holding nodes, unless all are held for others.
        is_alike = (ours.team, ours.user, ours.priority) == (theirs.team, theirs.user, theirs.priority)
        if is_alike and self.reservations.holds_a_node(sched_class):
            return False
        ask = self.asks_of(sched_class).get(node.gpu_type)
        return not (ask and self.quotas.limit_now(theirs, ask)) and node in self.nodes_for(sched_class)

    def _goes_before(self, rival: SchedulingClass, own: SchedulingClass, has_had_turn: bool) -> bool:
        """A share or a priority counts at once. Anything less waits for the end of a turn."""
        if rival.tenant.team != own.tenant.team and self.quotas.teams:
            theirs, ours = standing_of(self, rival), standing_of(self, own)
            return theirs <= ours if has_had_turn else theirs[0] < ours[0] == BORROWING
        first, second = (place_in_team(self, self._wants.get(one) or Want(one, 0)) for one in (rival, own))
        return first <= second if has_had_turn else first[:2] < second[:2]

    def _overdue(self, now: float) -> Iterator[Worker]:
        """Yield the workers that have been idle for long enough, each of which is to be ended before the next."""
        for sched_class, idle in list(self.idle.items()):
            request = sched_class.request
            timeout: float = RESERVING_IDLE_SECONDS if units_of(request) or request.num_workers else IDLE_SECONDS
            if request.replicas:
                timeout = request.replicas.idle_timeout
            overdue = list(itertools.takewhile(lambda worker: now - worker.since > timeout, idle))  # noqa: B023
            for worker in overdue:
                if not (sched_class.is_plain and len(idle) <= WARM_WORKERS and self._may_stay_warm(worker)):
                    yield worker

    def _may_stay_warm(self, worker: Worker) -> bool:
        """Whether an idle worker may stay. Not on a node that could otherwise be given back, as any with GPUs may."""
        node = self.node_of(worker)
        if node is None or worker.sched_class.is_spare:
            return False
        return node.info.serves_every_queue or not (node.info.gpus or node.info.is_removable)
