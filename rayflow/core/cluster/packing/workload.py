"""What the GPU workers that were placed lately asked for. It stands for the requests that will come."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from rayflow.core.cluster.capacity import UNIT, Need

# After this many workers, a request counts for half.
HALF_LIFE = 1000
# Sizes are rounded and faded ones are forgotten, so that there is a bound on how many are kept.
STEPS_PER_DOUBLING = 16
SHARE_STEP = UNIT // 100
FORGOTTEN = 0.001

Weights = dict[float, float]


def _weights() -> Weights:
    return defaultdict(float)


@dataclass(slots=True)
class Workload:
    """The requests that one type of node suits, by size. Each weighs as much as the GPUs that it asked for."""

    # In units, for each unit of a GPU.
    cpus: Weights = field(default_factory=_weights)
    memory: Weights = field(default_factory=_weights)
    # How much of each device, rounded down.
    shares: Weights = field(default_factory=_weights)
    # How many whole devices on one node.
    widths: Weights = field(default_factory=_weights)
    # The weight of the requests that these nodes do not suit.
    elsewhere: float = 0
    # How many requests have come since the last `fade`, and before it.
    news: int = 0
    _known: int = 0

    def add(self, need: Need, width: int) -> None:
        gpus = need.devices * need.share
        weight = gpus / UNIT
        self.cpus[_rounded(need.cpus / gpus)] += weight
        self.memory[_rounded(need.memory / gpus)] += weight
        self.shares[max(need.share // SHARE_STEP * SHARE_STEP, 1)] += weight
        self.widths[width] += weight
        self.news += 1

    def add_elsewhere(self, need: Need) -> None:
        self.elsewhere += need.devices * need.share / UNIT
        self.news += 1

    @property
    def has_news(self) -> bool:
        """Whether enough has come since the last `fade` to change the picture."""
        return self.news > min(self._known, HALF_LIFE) // 8

    def fade(self) -> None:
        factor = 0.5 ** (self.news / HALF_LIFE)
        self._known, self.news = self._known + self.news, 0
        self.elsewhere *= factor
        for weights in (self.cpus, self.memory, self.shares, self.widths):
            for size, weight in list(weights.items()):
                if weight < FORGOTTEN:
                    del weights[size]
                else:
                    weights[size] = weight * factor


def _rounded(ratio: float) -> float:
    return 2 ** (round(math.log2(ratio) * STEPS_PER_DOUBLING) / STEPS_PER_DOUBLING) if ratio else 0
