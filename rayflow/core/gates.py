"""The limits on how much may be in flight, and which of them each task is under."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

from rayflow.core.run import Run
from rayflow.model.dag import TaskSpec

if TYPE_CHECKING:
    from rayflow.core.admission import Entry


class PoolSize(NamedTuple):
    # -1 is unlimited.
    slots: int
    include_deferred: bool = False
    counts_gpus: bool = False


@dataclass(eq=False)
class Gate:
    name: str
    capacity: float
    used: float = 0
    # Whether a task keeps its slots while it is deferred.
    counts_deferred: bool = False
    counts_gpus: bool = False
    # Why it lets nothing through, if it is not a limit that can fill up.
    why_shut: str | None = None
    parked: list["Entry"] = field(default_factory=list)
    # Lanes that need more than its whole capacity, kept apart so that they hold up no others.
    oversized: list["Entry"] = field(default_factory=list)

    @property
    def room(self) -> float:
        return round(self.capacity - self.used, 4)  # Fractions of GPUs do not add up exactly.


# The slots that an attempt takes at each gate.
Tolls = dict[Gate, float]


def missing_pool(name: str) -> str:
    return f"Its pool {name!r} does not exist. Create it: rayflow pools set {name} SLOTS DESCRIPTION"


class Gates:
    def __init__(self, parallelism: int) -> None:
        self._everything = Gate("[core] parallelism", parallelism or math.inf)
        self._pools: dict[str, Gate] = {}
        self._paused: dict[str, Gate] = {}
        self._limits: WeakValueDictionary[Hashable, Gate] = WeakValueDictionary()
        # What waited at a gate whose capacity has changed since.
        self.set_free: list[Entry] = []

    def set_pools(self, sizes: Mapping[str, PoolSize]) -> set[str]:
        """A pool that does not exist has no slots. Return the pools that now count their tasks differently."""
        recounted = set()
        for name in sizes.keys() | self._pools.keys():
            gate, size = self._pool(name), sizes.get(name, PoolSize(0))
            if (gate.counts_deferred, gate.counts_gpus) != size[1:]:
                recounted.add(name)
            _, gate.counts_deferred, gate.counts_gpus = size
            gate.why_shut = None if name in sizes else missing_pool(name)
            self._resize(gate, math.inf if size.slots == -1 else size.slots)
        return recounted

    def set_paused(self, dag_id: str, is_paused: bool) -> None:
        self._resize(self._pause_gate(dag_id), 0 if is_paused else math.inf)

    def tolls(self, run: Run, task: TaskSpec) -> Tolls:
        header, run_id = run.graph.header, run.row.id
        tolls: Tolls = {self._everything: 1}
        pool = self._pool(task.pool)
        if slots := task.request.num_gpus * task.request.processes if pool.counts_gpus else task.pool_slots:
            tolls[pool] = slots
        # A backfill is asked for by name and has a switch of its own.
        if run.row.backfill_id is None:
            tolls[self._pause_gate(header.dag_id)] = 1
        limits: dict[tuple[str, Hashable], int | None] = {
            ("max_active_tasks", header.dag_id if header.airflow_version == 2 else run_id): header.max_active_tasks,
            ("max_active_tis_per_dag", (header.dag_id, task.task_id)): task.max_active_tis_per_dag,
            ("max_active_tis_per_dagrun", (run_id, task.task_id)): task.max_active_tis_per_dagrun,
        }
        for key, capacity in limits.items():
            if capacity is not None:
                gate = self._limits.setdefault(key, Gate(key[0], capacity))
                self._resize(gate, capacity)
                tolls[gate] = 1
        return tolls

    def _pool(self, name: str) -> Gate:
        if name not in self._pools:
            self._pools[name] = Gate(f"the pool {name!r}", 0, why_shut=missing_pool(name))
        return self._pools[name]

    def _pause_gate(self, dag_id: str) -> Gate:
        if dag_id not in self._paused:
            self._paused[dag_id] = Gate("the DAG", math.inf, why_shut=f"The DAG {dag_id!r} is paused.")
        return self._paused[dag_id]

    def _resize(self, gate: Gate, capacity: float) -> None:
        if capacity != gate.capacity:
            gate.capacity = capacity
            self.set_free += (*gate.parked, *gate.oversized)
            gate.parked, gate.oversized = [], []
