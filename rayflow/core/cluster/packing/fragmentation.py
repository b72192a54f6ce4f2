"""How much of a node's free GPUs a workload is expected to leave idle. All amounts are in units."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from rayflow.core.cluster.capacity import UNIT
from rayflow.core.cluster.packing.workload import Weights, Workload

# The weight of each loss, beside 1 for a gap that no request fills.
# A node that runs out of CPUs or memory loses whole devices, and work without GPUs hastens that.
STRANDED = 2
# These count for little, since other requests can still use the GPUs.
TOO_SMALL_FOR_SOME = 0.2
TOO_FEW_FOR_SOME = 0.25
SCARCITY = 0.25


class Fragmentation:
    """The losses on one type of node, for a workload as it was at one moment."""

    def __init__(self, workload: Workload) -> None:
        self._cpus = _Shortfall(workload.cpus)
        self._memory = _Shortfall(workload.memory)
        self._widths, self._wider = _parts_above(workload.widths)
        self._shares, self._larger = _parts_above(workload.shares)
        counts = {share: weight / share for share, weight in workload.shares.items() if share < UNIT}
        self._fractions, self._larger_fractions = _parts_above(counts)
        suited = sum(workload.shares.values())
        # The cost of each unit taken here. Work that could go anywhere then leaves the types that others depend on.
        self.price = SCARCITY * suited / (suited + workload.elsewhere) if suited else 0

    def usable(self, free: int) -> float:
        """How much of what is free on a device will be taken, if the node has the CPUs and the memory.

        A gap is offered many requests, so it is taken to be filled if the median fraction fits.
        """
        if free == UNIT:
            return UNIT
        too_large = self._larger_fractions[bisect_right(self._fractions, free)]
        return free * min(2 * (1 - too_large), 1)

    def on_device(self, free: int) -> float:
        """The loss from a gap's being too small."""
        too_large = self._larger[bisect_right(self._shares, free)]
        return free - self.usable(free) + TOO_SMALL_FOR_SOME * free * too_large

    def among_devices(self, whole: int) -> float:
        """The loss from a node's having too few whole devices for a wide request."""
        return TOO_FEW_FOR_SOME * whole * UNIT * self._wider[bisect_right(self._widths, whole)]

    def stranded(self, usable: float, cpus: int, memory: int) -> float:
        """The loss from a node's CPUs or memory running out before its GPUs do."""
        if usable < 1:
            return 0
        return STRANDED * (self._cpus.of(usable, cpus) + self._memory.of(usable, memory))


class _Shortfall:
    """The mean, over requests, of the GPUs that are left once such requests have used up another resource."""

    def __init__(self, ratios: Weights) -> None:
        self._ratios, self._above = _parts_above(ratios)
        total = sum(ratios.values())
        self._gpus_per_unit = _sums_from([ratios[ratio] / total / ratio if ratio else 0 for ratio in self._ratios])

    def of(self, gpus: float, amount: int) -> float:
        # Only the requests that want more for each GPU than the node has leave any.
        first = bisect_right(self._ratios, amount / gpus)
        return gpus * self._above[first] - amount * self._gpus_per_unit[first]


def _parts_above(weights: Weights) -> tuple[list[float], list[float]]:
    """The sizes in order, and for each place among them the part of the weight that lies from there on."""
    sizes, total = sorted(weights), sum(weights.values())
    return sizes, _sums_from([weights[size] / total for size in sizes])


def _sums_from(values: Sequence[float]) -> list[float]:
    return list(accumulate(reversed(values), initial=0.0))[::-1]
