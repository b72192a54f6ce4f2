"""Which workers a waiting request may make go, on what ground, and what that would cost."""

from collections.abc import Collection, Iterable, Iterator
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from rayflow.core.cluster.capacity import UNIT, units_of
from rayflow.core.cluster.quotas import Ask
from rayflow.core.cluster.registry import WorkerRegistry
from rayflow.core.cluster.reservations import Reservations
from rayflow.core.cluster.team_usage import Gpus
from rayflow.core.cluster.workers import NodeState, Worker
from rayflow.model.protocol.cluster import SchedulingClass

# What it costs to start an attempt again, though it has lost no work.
RESTART_SECONDS = 10


class Scene(NamedTuple):
    """What a plan works on."""

    registry: WorkerRegistry
    reservations: Reservations
    now: float
    grace_seconds: float


class Ground(IntEnum):
    """Why a worker may be made to go. Those on an earlier ground go first."""

    IDLE = 0
    PREEMPTED_ALREADY = 1
    # It costs the most to bring back.
    IDLE_REPLICA = 2
    FILLS_GAP = 3
    BORROWS = 4
    # It borrows only a part of what it holds, so its team drops below its share.
    BORROWS_IN_PART = 5
    LOWER_PRIORITY = 6
    # It is within its team's share, and smaller than the request, so it goes only if it can go on elsewhere.
    CAN_MOVE = 7


class Reach(Enum):
    """Which workers a search may make go. A wider one is tried only where the one before has found nothing."""

    UNUSED = auto()
    # Also its team's less urgent work and, for as much as the team is owed as things are, what others borrow.
    EITHER = auto()
    # Also what others borrow, for as much as the team is owed once its less urgent work has gone.
    BOTH = auto()
    # Only its team's less urgent work, whose place it takes on a node that is held for another team's borrowing.
    IN_PLACE = auto()
    # As `EITHER`, and also the work that can move.
    MOVING = auto()

    @classmethod
    def worth_trying(cls, registry: WorkerRegistry, sched_class: SchedulingClass) -> Iterator["Reach"]:
        quotas, tenant = registry.quotas, sched_class.tenant
        if registry.preempted or any(registry.idle.values()):
            yield cls.UNUSED
        if not registry.preemptible:
            return
        yield cls.EITHER
        team, priority = tenant.team, tenant.priority
        if quotas.teams and any(
            one.tenant.team == team and one.tenant.priority < priority for one in registry.preemptible
        ):
            yield from (cls.BOTH, cls.IN_PLACE)
        elif quotas.teams and (registry.gap_fillers or any(registry.idle.values())):
            yield cls.BOTH
        if any(quotas.is_owed(tenant.team, ask) for ask in registry.asks_of(sched_class).values()):
            yield cls.MOVING


class Cost(NamedTuple):
    ground: Ground
    # How many lower priorities its team has among the candidates.
    seniority: int = 0
    seconds: float = 0


class Victims:
    """The candidates for one scheduling class, each with its cost. A gang is one, by its first rank."""

    def __init__(self, scene: Scene, sched_class: SchedulingClass, reach: Reach, without: Collection[Worker]) -> None:
        self._scene, self._registry, self._quotas = scene, scene.registry, scene.registry.quotas
        self._sched_class, self._tenant, self._reach = sched_class, sched_class.tenant, reach
        self._asks, self._without = scene.registry.asks_of(sched_class), without
        self.costs = {} if reach is Reach.IN_PLACE else dict(self._unused())
        # What the team would keep without its work that has to give way to this.
        held = self._quotas.usage.held[self._tenant.team]
        self._rest, self._firm_rest = +held.staying, +held.firm
        self._subtract(one for one in self.costs if self.is_own(one) and self._registry.is_idle(one))
        if reach is not Reach.UNUSED:
            self._add_preemptible()

    def is_own(self, worker: Worker) -> bool:
        return worker.sched_class.tenant.team == self._tenant.team

    def could_keep_to_limits(self, ask: Ask) -> bool:
        return self._quotas.limit_on(self._tenant, ask, self._rest, self._firm_rest) is None

    def ground_now(self, worker: Worker, node: NodeState) -> Ground | None:
        """On what ground it may go, beside those that count as gone already. They may have used up its team's loan."""
        ground = Ground.PREEMPTED_ALREADY if worker.notice else self.costs[worker].ground
        if ground < Ground.FILLS_GAP or (self.is_own(worker) and ground is not Ground.CAN_MOVE):
            return ground
        ask = self._asks.get(node.gpu_type)
        if ground is not Ground.FILLS_GAP and not (ask and self._is_owed(ask)):
            return None
        # Work without GPUs is in no team's share.
        if ground is not Ground.CAN_MOVE and (not worker.gpus or self._reclaimable(worker, node) > 0):
            return ground
        return Ground.CAN_MOVE if self._may_move(worker, node) else None

    def _unused(self) -> Iterator[tuple[Worker, Cost]]:
        """The workers whose going costs no work. Of the idle, the one that has been so for longest goes first."""
        for other, workers in self._registry.idle.items():
            if workers and not other.request.num_workers:
                ground = Ground.IDLE_REPLICA if other.request.replicas else Ground.IDLE
                yield from ((worker, Cost(ground, round(worker.since))) for worker in self._competing(workers))
        yield from ((worker, Cost(Ground.PREEMPTED_ALREADY)) for worker in self._competing(self._registry.preempted))

    def _add_preemptible(self) -> None:
        own = self._grounds(of_own_team=True, is_owed=False)
        self._subtract(worker for worker, ground in own.items() if ground is not Ground.CAN_MOVE)
        is_owed = any(map(self._is_owed, self._asks.values()))
        grounds = own if self._reach is Reach.IN_PLACE else own | self._grounds(of_own_team=False, is_owed=is_owed)
        tenants = {worker.sched_class.tenant for worker in grounds}
        seniority = {
            one: len({other.priority for other in tenants if other.team == one.team and other.priority < one.priority})
            for one in tenants
        }
        for worker, ground in grounds.items():
            ranks = self._registry.ranks_of(worker)
            # It may have had notice from an earlier leader, and then nobody else need go.
            if any(node.is_open and one.started_at is None and one.unsaved is None for one, node in ranks):
                self.costs = {}
                return
            seconds = _seconds_at_stake(ranks[0][0], self._scene) * sum(member.gpus or 1 for member, _ in ranks)
            self.costs[worker] = Cost(ground, seniority[worker.sched_class.tenant], seconds)

    def _grounds(self, *, of_own_team: bool, is_owed: bool) -> dict[Worker, Ground]:
        workers: list[Worker] = []
        if self._scene.reservations.had_any_for(self._sched_class):
            workers += (one for one in self._registry.gap_fillers if self.is_own(one) == of_own_team)
        # A request with no claim, which is the usual one on a full cluster, looks at no worker.
        for other, of_class in self._registry.preemptible.items():
            is_less_urgent = of_own_team and other.tenant.priority < self._tenant.priority
            if (other.tenant.team == self._tenant.team) == of_own_team and (
                is_owed or is_less_urgent or self._reach is Reach.MOVING
            ):
                workers += of_class
        found = (
            (one, self._ground_of(one, is_owed=is_owed)) for one in self._competing(workers) if one not in self.costs
        )
        return {worker: ground for worker, ground in found if ground is not None}

    def _ground_of(self, worker: Worker, *, is_owed: bool) -> Ground | None:
        priority, is_own = worker.sched_class.tenant.priority, self.is_own(worker)
        if is_own and priority > self._tenant.priority:
            return None
        if self._scene.reservations.was_passed_by(self._sched_class, worker):
            return Ground.FILLS_GAP
        if is_own and priority < self._tenant.priority:
            return Ground.LOWER_PRIORITY
        if not (is_owed or self._reach is Reach.MOVING):
            return None
        _, node = self._registry.ranks_of(worker)[0]
        if is_owed and (reclaimable := self._reclaimable(worker, node)) >= _units(worker):
            return Ground.BORROWS
        if is_owed and reclaimable > 0:
            return Ground.BORROWS_IN_PART
        return Ground.CAN_MOVE if self._may_move(worker, node) else None

    def _competing(self, workers: Iterable[Worker]) -> Iterator[Worker]:
        needed = units_of(self._sched_class.request).keys()
        firsts = dict.fromkeys(
            one.members[0] for one in workers if not needed.isdisjoint(units_of(one.sched_class.request))
        )
        return (worker for worker in firsts if worker not in self._without)

    def _subtract(self, workers: Iterable[Worker]) -> None:
        for worker in workers:
            for member, node in self._registry.ranks_of(worker):
                gpus = Gpus({node.gpu_type: round(member.gpus * UNIT)})
                self._rest -= gpus
                if not member.sched_class.tenant.is_preemptible:
                    self._firm_rest -= gpus

    def _is_owed(self, ask: Ask) -> bool:
        if self._reach is Reach.BOTH:
            return self._quotas.is_within_share(self._tenant.team, ask, self._rest)
        return self._quotas.is_owed(self._tenant.team, ask)

    def _may_move(self, worker: Worker, node: NodeState) -> bool:
        """Only what is smaller moves, so that no two requests can move each other for ever."""
        ask = self._asks.get(node.gpu_type)
        return self._reach is Reach.MOVING and ask is not None and _units(worker) < ask.units

    def _reclaimable(self, worker: Worker, node: NodeState) -> int:
        return self._quotas.reclaimable(worker.sched_class.tenant.team, node.gpu_type, self._tenant.team)


def _units(worker: Worker) -> int:
    return round(worker.gpus * UNIT) * len(worker.members)


def _seconds_at_stake(worker: Worker, scene: Scene) -> float:
    """The work that preempting an attempt loses, plus how long its resources are waited for."""
    if (unsaved := worker.unsaved) is None:
        return 0
    age = scene.now - unsaved.since
    if not unsaved.has_checkpoint:
        return RESTART_SECONDS + age
    # One that is long overdue says nothing of when it will save.
    if unsaved.interval is not None and age < 2 * unsaved.interval and unsaved.interval - age < scene.grace_seconds:
        return RESTART_SECONDS + max(unsaved.interval - age, 0)
    return RESTART_SECONDS + age + 2 * scene.grace_seconds
