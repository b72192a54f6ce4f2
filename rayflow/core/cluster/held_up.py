"""Moving the workers that wait in Ray for what the cluster's other users hold."""

from rayflow.core.cluster.plan import Draft
from rayflow.core.cluster.workers import NodeState, Worker
from rayflow.model.protocol.cluster import SchedulingClass

# A worker that was placed behind other users' work, and has not started within this, counts as having no room.
BEHIND_OTHERS_SECONDS = 5
SLOW_SECONDS = 20


def is_held_up(worker: Worker, now: float) -> bool:
    """Whether a worker, or a rank of its gang, seems to wait in Ray for what other users hold."""
    is_behind = any(member.is_behind_others and member.ready is None for member in worker.members)
    return is_behind and now - worker.since > BEHIND_OTHERS_SECONDS


def move_held_up(draft: Draft, sched_class: SchedulingClass) -> None:
    """Start the workers that wait behind other users' work on nodes that are free. The rest count as unmet."""
    registry, now = draft.scene.registry, draft.scene.now
    starting = [worker for worker in registry.starting(sched_class) if now > worker.since]
    # The others may have come since the node was last read. Building an environment takes this long by itself.
    if not sched_class.request.runtime_env:
        for first in (first for first in starting if now - first.since > SLOW_SECONDS):
            for worker, node in registry.ranks_of(first):
                worker.is_behind_others |= node.would_keep_waiting(sched_class)
    held_up = [worker for worker in starting if is_held_up(worker, now)]
    while held_up and _move(draft, held_up[-1]):
        held_up.pop()
    if held_up:
        draft.plan.unmet[sched_class] = draft.plan.unmet.get(sched_class, 0) + len(held_up)


def _move(draft: Draft, worker: Worker) -> bool:
    registry, sched_class = draft.scene.registry, worker.sched_class
    ranks = registry.ranks_of(worker)
    # It counts against its team already, on the types that it has.
    kinds, allowed = {node.gpu_type for _, node in ranks}, draft.allowed(sched_class)

    def is_free(node: NodeState) -> bool:
        may_use = allowed(node) or (node.is_open and kinds == {node.gpu_type})
        is_reserved = draft.scene.reservations.holder_against(sched_class, node)
        return may_use and not (is_reserved or node.taken_by_others(sched_class))

    if place := next(registry.selector.places(sched_class, is_free), None):
        draft.end(worker)
        draft.start(sched_class, place)
    return bool(place)
