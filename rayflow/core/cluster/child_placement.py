"""Starting child tasks' workers on what their parents hold while they wait."""

import itertools

from rayflow.core.cluster.lending import counted_as_free, on_lent_devices
from rayflow.core.cluster.node_selection import Slot
from rayflow.core.cluster.plan import Draft
from rayflow.core.cluster.quotas import Ask
from rayflow.core.cluster.workers import NodeState, Worker
from rayflow.model.protocol.cluster import SchedulingClass


def borrow(draft: Draft, sched_class: SchedulingClass, lenders: list[Worker], most: int) -> int:
    """Start workers on what parents hold while they wait, and return how many.

    No reservation counts, since the request that it is for may well be waiting for those parents to end.
    """
    registry = draft.scene.registry
    lent = {worker: node for worker in lenders if (node := registry.node_of(worker))}
    if not lent:
        return 0
    allowed, nodes, count = draft.allowed(sched_class), set(lent.values()), 0
    with counted_as_free(lent):
        places = registry.selector.places(sched_class, lambda one: allowed(one) or (one in nodes and one.is_open))
        for place in itertools.islice(places, most):
            if not (slots := _within_quota(draft, sched_class, place, lenders)):
                break
            for worker in draft.start(sched_class, slots):
                worker.lenders = tuple(one for one in lenders if one.node_key == worker.node_key)
                worker.is_behind_others &= not worker.lenders
                for lender in worker.lenders:
                    lender.has_lent = True
            count += 1
    return count


def _within_quota(draft: Draft, sched_class: SchedulingClass, place: list[Slot], lenders: list[Worker]) -> list[Slot]:
    """The slots of a borrower, on lent devices where it can be. None if its team would pass a limit even so."""
    registry = draft.scene.registry
    if not registry.asks_of(sched_class):
        return place
    held, trials = registry.quotas.usage.held[sched_class.tenant.team], list[tuple[Worker, NodeState]]()
    before = held.in_all.copy(), held.firm.copy()
    for node, _ in place:
        others = [*node.workers, *(one for one, its_node in (*trials, *draft.placeholders) if its_node is node)]
        devices = on_lent_devices(node.free.gpus_for(sched_class.request), others, lenders)
        registry.charge(trial := Worker("", sched_class, node.info.id, devices), node)
        trials.append((trial, node))
    is_over = (held.in_all, held.firm) != before and any(
        registry.quotas.limit_now(sched_class.tenant, Ask(node.gpu_type, 0)) for node, _ in place
    )
    for trial, node in trials:
        registry.discharge(trial, node)
    return [] if is_over else [Slot(node, trial.devices) for trial, node in trials]


def break_deadlock(draft: Draft) -> None:
    """Where families can go on only with what each other's parents hold, let the most urgent borrow from them."""
    waiting = (one for one in (*draft.plan.unmet, *draft.plan.over_quota) if one not in draft.plan.impossible)
    stuck = [one for one in waiting if one.family and _is_stuck(draft, one)]
    lenders = draft.scene.registry.lenders.of({one.family for one in stuck})
    for sched_class in stuck:
        if borrow(draft, sched_class, lenders, 1):
            return


def _is_stuck(draft: Draft, sched_class: SchedulingClass) -> bool:
    registry, lenders, family = draft.scene.registry, draft.scene.registry.lenders, sched_class.family
    is_over_quota = sched_class in draft.plan.over_quota
    workers = registry.quotas.usage.workers_of(sched_class.tenant.team) if is_over_quota else ()
    if not all(
        registry.is_idle(one) or lenders.is_waiting(one) for one in (*workers, *registry.workers_of(sched_class))
    ):
        return False
    nodes = [node for node in registry.nodes_for(sched_class) if node.is_open]
    return bool(lenders.of({family})) and (is_over_quota or lenders.leave_no_room(sched_class.request, nodes, family))
