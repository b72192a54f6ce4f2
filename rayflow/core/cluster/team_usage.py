"""How many GPUs each team's and each user's workers hold, in the units of `capacity`."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from rayflow.core.cluster.capacity import UNIT
from rayflow.core.cluster.workers import NodeState, Worker

# None stands for the work of no team, and for GPUs of no known type.
TeamName = str | None
GpuType = str | None
Gpus = Counter[GpuType]

# GPU time counts half as much towards a team's recent use after this long.
HALF_LIFE_SECONDS = 3600


class Held(NamedTuple):
    """A team's GPUs by type."""

    in_all: Gpus
    # Less those of workers that are being preempted.
    staying: Gpus
    # Of those, the ones that cannot be.
    firm: Gpus


class TeamUsage:
    def __init__(self) -> None:
        self.held: dict[TeamName, Held] = defaultdict(lambda: Held(Gpus(), Gpus(), Gpus()))
        self.by_user = Counter[tuple[TeamName, str | None]]()
        # A moving average of what each team has held.
        self.recent: dict[TeamName, dict[GpuType, float]] = defaultdict(dict)
        self._averaged_at: float | None = None
        # A team's workers on each node, and what they were last counted as.
        self._workers: dict[TeamName, dict[NodeState, set[Worker]]] = defaultdict(dict)
        self._counted: dict[tuple[TeamName, NodeState], tuple[GpuType, tuple[int, ...]]] = {}
        self._leaving: set[Worker] = set()
        # For what follows from these numbers. It is emptied whenever they change.
        self.cache: dict[Hashable, Any] = {}

    def add(self, worker: Worker, node: NodeState) -> None:
        if worker.gpus:
            tenant = worker.sched_class.tenant
            self._workers[tenant.team].setdefault(node, set()).add(worker)
            self.by_user[tenant.team, tenant.user] += round(worker.gpus * UNIT)
            self._recount(tenant.team, node)

    def remove(self, worker: Worker, node: NodeState) -> None:
        self._leaving.discard(worker)
        if worker.gpus:
            tenant = worker.sched_class.tenant
            self._workers[tenant.team][node].remove(worker)
            self.by_user[tenant.team, tenant.user] -= round(worker.gpus * UNIT)
            self._recount(tenant.team, node)

    def set_leaving(self, worker: Worker, node: NodeState, is_leaving: bool) -> None:
        if is_leaving:
            self._leaving.add(worker)
        else:
            self._leaving.discard(worker)
        if worker.gpus:
            self._recount(worker.sched_class.tenant.team, node)

    def workers_of(self, team: TeamName) -> Iterator[Worker]:
        return (worker for workers in self._workers[team].values() for worker in workers)

    def held_since(self, team: TeamName, moment: float) -> tuple[Gpus, Gpus]:
        """The GPUs of a team's attempts that had begun by then, in all and those that cannot be preempted."""
        in_all, firm = Gpus(), Gpus()
        for node, workers in self._workers[team].items():
            older = [worker for worker in workers if worker.since <= moment]
            in_all[node.gpu_type] += _units(older)
            firm[node.gpu_type] += _units(one for one in older if not one.sched_class.tenant.is_preemptible)
        return in_all, firm

    def average(self, now: float) -> None:
        """Move the averages on, as though what is held now had been held since the last call."""
        self.cache.clear()
        since, self._averaged_at = self._averaged_at, now
        kept = 0.5 ** ((now - since) / HALF_LIFE_SECONDS) if since is not None else 1
        for team in self.held.keys() | self.recent.keys():
            recent, held = self.recent[team], self.held[team].in_all
            for kind in recent.keys() | held.keys():
                recent[kind] = kept * recent.get(kind, 0) + (1 - kept) * held[kind]

    def remember(self, team: TeamName, kind: GpuType, gpus: float, began_ago: float, ended_ago: float) -> None:
        """Add GPUs that were held before this leader's time to the averages."""
        part = 0.5 ** (ended_ago / HALF_LIFE_SECONDS) - 0.5 ** (began_ago / HALF_LIFE_SECONDS)
        self.recent[team][kind] = self.recent[team].get(kind, 0) + part * gpus * UNIT

    def _recount(self, team: TeamName, node: NodeState) -> None:
        self.cache.clear()
        held, workers = self.held[team], self._workers[team][node]
        if counted := self._counted.pop((team, node), None):
            for gpus, units in zip(held, counted[1], strict=True):
                gpus[counted[0]] -= units
        if not workers:
            del self._workers[team][node]
            return
        staying = workers - self._leaving
        firm = [worker for worker in staying if not worker.sched_class.tenant.is_preemptible]
        counts = _units(workers), _units(staying), _units(firm)
        self._counted[team, node] = node.gpu_type, counts
        for gpus, units in zip(held, counts, strict=True):
            gpus[node.gpu_type] += units


def _units(workers: Iterable[Worker]) -> int:
    """A device that a parent has lent to its child task counts once."""
    load: dict[int, int] = {}
    for worker in workers:
        for device in worker.devices:
            load[device] = min(load.get(device, 0) + worker.share, UNIT)
    return sum(load.values())
