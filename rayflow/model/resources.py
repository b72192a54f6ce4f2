"""What a task asks of the cluster, and how its attempts are looked after. Memory is in bytes, and times in seconds."""

import json
from typing import Any, Literal

from rayflow.model.spec import Spec

Pairs = tuple[tuple[str, str], ...]


class Replicas(Spec, frozen=True):
    """The warm processes of an `@actor` class. Tasks with the same key, from the same code, share them."""

    key: str
    count: int = 1
    idle_timeout: float = 60


class ResourceRequest(Spec, frozen=True, cache_hash=True):
    """What each process of an attempt needs."""

    num_cpus: float = 0
    num_gpus: float = 0
    memory: int = 0
    resources: tuple[tuple[str, float], ...] = ()
    accelerator_type: str | None = None
    label_selector: Pairs = ()
    # As JSON.
    runtime_env: str | None = None
    isolated: bool = False
    # What is counted for the task but left free in Ray, for the Ray work that the task starts.
    lend: Literal["nothing", "cpus", "all"] = "nothing"
    # A gang's size, and Ray's name for how its ranks are placed. 0 for a task that is not a gang.
    num_workers: int = 0
    placement_strategy: Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"] = "PACK"
    replicas: Replicas | None = None

    @property
    def processes(self) -> int:
        return self.num_workers or 1

    @property
    def amounts(self) -> dict[str, float]:
        """How much it needs of each resource, by Ray's names."""
        all_amounts = {"CPU": self.num_cpus, "GPU": self.num_gpus, "memory": self.memory, **dict(self.resources)}
        return {name: amount for name, amount in all_amounts.items() if amount}

    @property
    def uses_gpus(self) -> bool:
        return bool(self.num_gpus)

    @property
    def shares_cores(self) -> bool:
        """Whether it reserves nothing to compute with, so that it needs a node with CPUs and counts against none."""
        return not (self.num_cpus or self.num_gpus or self.resources)

    @property
    def may_span_nodes(self) -> bool:
        return bool(self.num_workers) and self.placement_strategy != "STRICT_PACK"

    def read_runtime_env(self) -> dict[str, Any]:
        runtime_env: dict[str, Any] = json.loads(self.runtime_env or "{}")
        return runtime_env

    @property
    def image(self) -> str | None:
        runtime_env = self.read_runtime_env()
        image: str | None = runtime_env.get("image_uri") or runtime_env.get("container", {}).get("image")
        return image

    def competes_with(self, other: "ResourceRequest") -> bool:
        return not self.amounts.keys().isdisjoint(other.amounts)

    def __str__(self) -> str:
        each = ", ".join(describe_amount(*pair) for pair in self.amounts.items()) or "a process"
        return f"{each} for each of {self.num_workers} ranks" if self.num_workers else each


def describe_amount(name: str, amount: float) -> str:
    if name != "memory":
        return f"{amount:g} {name}"
    gib = amount / 2**30
    return f"{gib:.3g} GiB of memory" if gib < 100 else f"{gib:,.0f} GiB of memory"


class ExecutionPolicy(Spec, frozen=True):
    """A task's options for infrastructure retries, time limits, caching and checkpoints."""

    # After an out-of-memory kill, its request is doubled up to this.
    max_memory: int = 0
    # How often lost nodes and preemptions may make it run again without costing a retry.
    max_reruns: int = 10
    queue_timeout: float | None = None
    progress_timeout: float | None = None
    cache: bool = False
    cache_version: str = ""
    keep_checkpoints: int = 3
    # Whether more urgent work may take its resources. Unless its author says, it is so if it names `checkpoint`.
    preemptible: bool | None = None
