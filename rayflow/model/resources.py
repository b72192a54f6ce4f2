"""What a task asks of the cluster, and how its attempts are looked after. Memory is in bytes, and times in seconds."""

import json
import math
import re
from collections.abc import Container
from typing import Any, Literal

from rayflow.model.spec import Spec

Pairs = tuple[tuple[str, str], ...]
# Ray's own precision. Whole numbers keep rounding errors from adding up.
UNIT = 10_000
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(i?))?B?", re.IGNORECASE)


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
    # Several are in order of preference. One is never in a tuple, so that equal requests compare equal.
    accelerator_type: str | tuple[str, ...] | None = None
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
    # On each of its GPUs.
    gpu_memory: int = 0

    @property
    def processes(self) -> int:
        return self.num_workers or 1

    @property
    def amounts(self) -> dict[str, float]:
        """How much it needs of each resource, by Ray's names. Of GPUs that is the least, whatever the card."""
        gpus = self.num_gpus or (1 / UNIT if self.gpu_memory else 0)
        all_amounts = {"CPU": self.num_cpus, "GPU": gpus, "memory": self.memory, **dict(self.resources)}
        return {name: amount for name, amount in all_amounts.items() if amount}

    @property
    def uses_gpus(self) -> bool:
        return bool(self.num_gpus or self.gpu_memory)

    @property
    def shares_a_gpu(self) -> bool:
        """Whether it may get only a part of a device."""
        return self.uses_gpus and self.num_gpus < 1

    def gpus_on(self, card_memory: int | None) -> float:
        """How many GPUs it takes if each has this much memory. A card that is too small or unknown is taken whole."""
        if not self.gpu_memory:
            return self.num_gpus
        share = min(math.ceil(self.gpu_memory * UNIT / card_memory) / UNIT, 1) if card_memory else 1
        return max(self.num_gpus, share)

    @property
    def accelerator_types(self) -> tuple[str, ...]:
        """In order of preference. With none, it takes any."""
        return (self.accelerator_type,) if isinstance(self.accelerator_type, str) else self.accelerator_type or ()

    @property
    def shares_cores(self) -> bool:
        """Whether it reserves nothing to compute with, so that it needs a node with CPUs and counts against none."""
        return not (self.num_cpus or self.uses_gpus or self.resources)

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

    def describe(self, names: Container[str]) -> str:
        """What it asks for of some resources."""
        parts = {name: describe_amount(name, amount) for name, amount in self.amounts.items() if name in names}
        if self.gpu_memory and "GPU" in parts:
            size = describe_size(self.gpu_memory)
            parts["GPU"] = f"{parts['GPU']} with {size}" if self.num_gpus else f"{size} of GPU memory"
        each = ", ".join(parts.values()) or "a process"
        return f"{each} for each of {self.num_workers} ranks" if self.num_workers else each

    def __str__(self) -> str:
        return self.describe(self.amounts)


def read_size(text: str) -> int | None:
    """The bytes in a size such as `512MiB` or `4GB`. None if it is not one."""
    if not (size := _SIZE.fullmatch(text.strip())):
        return None
    number, prefix, binary = size.groups()
    found = float(number) * (1024 if binary else 1000) ** " KMGT".index((prefix or " ").upper())
    return int(found) if math.isfinite(found) else None


def describe_amount(name: str, amount: float) -> str:
    return f"{describe_size(amount)} of memory" if name == "memory" else f"{amount:g} {name}"


def describe_size(size: float) -> str:
    gib = size / 2**30
    return f"{gib:.3g} GiB" if gib < 100 else f"{gib:,.0f} GiB"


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
