"""Which workers' attempts only wait for their child tasks, and so let those use what they hold."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from rayflow.core.cluster import matching
from rayflow.core.cluster.capacity import UNIT, Capacity
from rayflow.core.cluster.workers import NodeState, Worker
from rayflow.model.resources import ResourceRequest


class Lenders:
    """The workers of parents that wait, by family: a task instance of the DAG with all its descendants."""

    def __init__(self) -> None:
        self._families: dict[Worker, str] = {}
        self._by_family: dict[str | None, set[Worker]] = {}

    def __len__(self) -> int:
        return len(self._families)

    def add(self, worker: Worker, family: str) -> None:
        self._families[worker] = family
        self._by_family.setdefault(family, set()).add(worker)

    def discard(self, worker: Worker) -> None:
        if family := self._families.pop(worker, None):
            self._by_family[family].remove(worker)
            if not self._by_family[family]:
                del self._by_family[family]

    def of(self, families: Collection[str | None]) -> list[Worker]:
        return [worker for family in families for worker in self._by_family.get(family, ())]

    def is_waiting(self, worker: Worker) -> bool:
        return worker in self._families

    def may_work(self, worker: Worker) -> bool:
        """Whether all that a worker has borrowed is lent at the moment."""
        return all(lender in self._families for lender in worker.lenders)

    def leave_no_room(self, request: ResourceRequest, nodes: list[NodeState], family: str | None) -> bool:
        """Whether the request would not fit even if all but other families' waiting parents ended."""

        def room_on(node: NodeState) -> int:
            left = Capacity(node.info)
            for worker in node.workers:
                if self._families.get(worker, family) != family:
                    left.take(worker.sched_class.request, worker.devices)
            return left.fits(request, request.processes)

        room = map(room_on, nodes)
        return not (matching.ranks_per_node(request, list(room)) if request.num_workers else any(room))


@contextmanager
def counted_as_free(lenders: Mapping[Worker, NodeState]) -> Iterator[None]:
    for worker, node in lenders.items():
        node.free.give_back(worker.sched_class.request, worker.devices)
    try:
        yield
    finally:
        for worker, node in lenders.items():
            node.free.take(worker.sched_class.request, worker.devices)


def on_lent_devices(gpus: float, workers: Collection[Worker], lenders: Collection[Worker]) -> tuple[int, ...]:
    """Devices for a borrower among those that lenders hold, given a node's workers. None if those are too few."""
    load, lent = Counter[int](), set[int]()
    for worker in workers:
        if worker in lenders:
            lent.update(worker.devices)
        else:
            load.update(dict.fromkeys(worker.devices, worker.share))
    free = sorted(device for device in lent if load[device] + min(round(gpus * UNIT), UNIT) <= UNIT)
    return tuple(free[: math.ceil(gpus)]) if len(free) >= math.ceil(gpus) else ()
