"""Describing what each team holds, borrows and waits for."""

from collections import Counter
from collections.abc import Iterable

from rayflow.core.cluster.capacity import UNIT
from rayflow.core.cluster.registry import WorkerRegistry
from rayflow.core.cluster.team_usage import TeamName
from rayflow.core.queueing.ready_queue import ReadyQueue
from rayflow.model.api.cluster_view import TeamUse
from rayflow.model.states import TaskState


def view(registry: WorkerRegistry, ready_queues: Iterable[ReadyQueue]) -> list[TeamUse]:
    """Every team, by name, and last the work of no team if there is any beside them."""
    quotas, tasks, gpus = registry.quotas, Counter[TeamName](), dict[TeamName, float]()
    for ready_queue in (one for one in ready_queues if one.sched_class.request.uses_gpus):
        request, team = ready_queue.sched_class.request, ready_queue.run.row.team
        count = sum(item.state is TaskState.SCHEDULED for item in ready_queue.items)
        # A request for GPU memory is another share of each type of card.
        each = min((ask.units / UNIT for ask in registry.asks_of(ready_queue.sched_class).values()), default=0)
        tasks[team] += count
        gpus[team] = gpus.get(team, 0) + count * (each or request.num_gpus * request.processes)
    active = {team for team, held in quotas.usage.held.items() if held.in_all.total()} | tasks.keys()
    uses = []
    for team in sorted(quotas.teams.keys() | active, key=lambda name: (name is None, name)) if quotas.teams else ():
        held = quotas.usage.held[team].in_all
        by_type = {kind: units / UNIT for kind, units in held.items() if kind and units}
        borrowed = quotas.borrowed(team, held) / UNIT
        uses.append(TeamUse(team, held.total() / UNIT, by_type, borrowed, tasks[team], round(gpus.get(team, 0), 4)))
    return uses
