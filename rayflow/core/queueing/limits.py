"""The limits on how much may be in flight, and which of them each task is under."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

from rayflow.core.runs.run import Run
from rayflow.model.dag_spec import TaskSpec


class PoolSize(NamedTuple):
    # -1 is unlimited.
    slots: int
    include_deferred: bool = False
    counts_gpus: bool = False


# A pool that does not exist has no slots.
NO_POOL = PoolSize(0)


@dataclass(eq=False)
class ConcurrencyLimit:
    """A number of slots: a pool's, or those that a setting such as `max_active_tasks` allows."""

    name: str
    capacity: float
    used: float = 0
    # Of those, the slots of parents that wait. Child tasks may use them meanwhile.
    lent: float = 0
    # Whether a task keeps its slots while it is deferred.
    counts_deferred: bool = False
    counts_gpus: bool = False
    # Why it lets nothing through, if it is not a limit that can fill up.
    why_closed: str | None = None

    @property
    def room(self) -> float:
        return round(self.capacity - self.used, 4)  # Fractions of GPUs do not add up exactly.


# The slots that an attempt takes at each limit.
SlotCosts = dict[ConcurrencyLimit, float]


def with_gpus(costs: SlotCosts, gpus: float) -> SlotCosts:
    """The same costs, but that a pool which counts GPUs is charged this many."""
    return {limit: gpus if limit.counts_gpus else slots for limit, slots in costs.items()}


def missing_pool(name: str) -> str:
    return f"Its pool {name!r} does not exist. Create it: rayflow pools set {name} SLOTS DESCRIPTION"


class ConcurrencyLimits:
    """Knows which limits each task is under, and how large they are."""

    def __init__(self, parallelism: int) -> None:
        self._everything = ConcurrencyLimit("[core] parallelism", parallelism or math.inf)
        self._pool_sizes: Mapping[str, PoolSize] = {}
        self._paused_dags: set[str] = set()
        # A limit lasts for as long as a ready queue or an attempt is under it.
        self._pools: WeakValueDictionary[str, ConcurrencyLimit] = WeakValueDictionary()
        self._paused: WeakValueDictionary[str, ConcurrencyLimit] = WeakValueDictionary()
        self._limits: WeakValueDictionary[Hashable, ConcurrencyLimit] = WeakValueDictionary()
        self._resized: set[ConcurrencyLimit] = set()

    def set_pools(self, sizes: Mapping[str, PoolSize]) -> set[str]:
        """Take the sizes of all pools, and return the pools that now count their tasks differently."""
        before, self._pool_sizes = self._pool_sizes, sizes
        for name, limit in list(self._pools.items()):
            self._fit_to_pool(limit, name)
        names = sizes.keys() | before.keys()
        return {name for name in names if before.get(name, NO_POOL)[1:] != sizes.get(name, NO_POOL)[1:]}

    def set_paused(self, dag_id: str, is_paused: bool) -> None:
        if is_paused:
            self._paused_dags.add(dag_id)
        else:
            self._paused_dags.discard(dag_id)
        if limit := self._paused.get(dag_id):
            self._resize(limit, 0 if is_paused else math.inf)

    def counts_deferred(self, pool: str) -> bool:
        return self._pool_sizes.get(pool, NO_POOL).include_deferred

    def take_resized(self) -> set[ConcurrencyLimit]:
        """The limits whose capacity has changed since the last call."""
        resized, self._resized = self._resized, set()
        return resized

    def costs(self, run: Run, task: TaskSpec) -> SlotCosts:
        header, run_id = run.graph.header, run.row.id
        costs: SlotCosts = {self._everything: 1}
        pool = self._pool(task.pool)
        slots = task.request.gpus_on(None) * task.request.processes if pool.counts_gpus else task.pool_slots
        if slots:
            costs[pool] = slots
        # A backfill is asked for by name and has a switch of its own.
        if run.row.backfill_id is None:
            costs[self._pause_limit(header.dag_id)] = 1
        limits: dict[tuple[str, Hashable], int | None] = {
            ("max_active_tasks", header.dag_id if header.airflow_version == 2 else run_id): header.max_active_tasks,
            ("max_active_tis_per_dag", (header.dag_id, task.task_id)): task.max_active_tis_per_dag,
            ("max_active_tis_per_dagrun", (run_id, task.task_id)): task.max_active_tis_per_dagrun,
        }
        for key, capacity in limits.items():
            if capacity is not None:
                limit = self._limits.get(key) or self._limits.setdefault(key, ConcurrencyLimit(key[0], capacity))
                self._resize(limit, capacity)
                costs[limit] = 1
        return costs

    def _pool(self, name: str) -> ConcurrencyLimit:
        if (limit := self._pools.get(name)) is None:
            limit = self._pools[name] = ConcurrencyLimit(f"the pool {name!r}", 0)
            self._fit_to_pool(limit, name)
        return limit

    def _fit_to_pool(self, limit: ConcurrencyLimit, name: str) -> None:
        slots, limit.counts_deferred, limit.counts_gpus = self._pool_sizes.get(name, NO_POOL)
        limit.why_closed = None if name in self._pool_sizes else missing_pool(name)
        self._resize(limit, math.inf if slots == -1 else slots)

    def _pause_limit(self, dag_id: str) -> ConcurrencyLimit:
        if (limit := self._paused.get(dag_id)) is None:
            capacity = 0 if dag_id in self._paused_dags else math.inf
            limit = self._paused[dag_id] = ConcurrencyLimit(
                "the DAG", capacity, why_closed=f"The DAG {dag_id!r} is paused."
            )
        return limit

    def _resize(self, limit: ConcurrencyLimit, capacity: float) -> None:
        if capacity != limit.capacity:
            limit.capacity = capacity
            self._resized.add(limit)
