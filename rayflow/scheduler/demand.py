"""What the leader's hosts are wanted for: starting the hosts that are missing, and showing an autoscaler the rest."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from rayflow.core.hosts import Site
from rayflow.core.placement import Placement, Plan
from rayflow.executors import Executor
from rayflow.model.cluster import Shape
from rayflow.model.errors import HostError
from rayflow.model.states import Cause

log = logging.getLogger(__name__)

RETRY_START_SECONDS = 2
MOST_DEATHS = 3


class Obstacle(NamedTuple):
    reason: str
    # Waiting will not remove it, so the tasks fail.
    is_final: bool = False


class Demand:
    def __init__(self, executors: Mapping[str, Executor], placement: Placement) -> None:
        self._executors = executors
        self._placement = placement
        self._start_failures: dict[Shape, tuple[float, Obstacle]] = {}
        # In how many rounds in a row a worker of that shape has died as it started.
        self._deaths = Counter[Shape]()
        self._unmet: dict[Shape, int] = {}
        self._shown: dict[str, list[Shape]] = {}

    def plan(self, waiting: list[tuple[Shape, int]], now: float) -> tuple[Plan, dict[Shape, Obstacle]]:
        obstacles, wanted = {}, []
        for shape, count in waiting:
            if shape.executor not in self._executors:
                obstacles[shape] = Obstacle(
                    f"Its executor, {shape.executor}, is not in [core] executor.", is_final=True
                )
                continue
            retry_at, failure = self._start_failures.get(shape, (0, None))
            if retry_at <= now:
                wanted.append((shape, count))
            if failure and (retry_at > now or not failure.is_final):
                obstacles[shape] = failure
        plan = self._placement.plan(wanted, now)
        self._unmet = plan.unmet
        return plan, obstacles | {shape: Obstacle(reason) for shape, reason in plan.impossible.items()}

    def on_started(self, shape: Shape, site: Site) -> None:
        site.is_suspect = False
        self._start_failures.pop(shape, None)
        del self._deaths[shape]

    def on_start_failed(self, shape: Shape, site: Site, error: HostError, now: float) -> None:
        reason = f"A worker could not be started on {site.machine.name}: {error}"
        if not (site.is_suspect or self._start_failures.get(shape, (0, None))[0] > now):
            log.warning(reason)
        # A worker that keeps dying as it starts is a node's fault, unless the task brings an environment of its own.
        if error.cause is Cause.WORKER_DIED and shape.request.runtime_env:
            self._deaths[shape] += self._start_failures.get(shape, (0, None))[0] <= now
        is_final = error.cause is Cause.EXCEPTION or self._deaths[shape] >= MOST_DEATHS
        site.is_suspect = not is_final
        self._start_failures[shape] = (now + RETRY_START_SECONDS, Obstacle(reason, is_final))

    def show(self) -> None:
        for name, executor in self._executors.items():
            unmet = ((shape, count * shape.request.processes) for shape, count in self._unmet.items())
            wanted = [shape for shape, count in unmet if shape.executor == name for _ in range(count)]
            if wanted:
                sites = (site for (owner, _), site in self._placement.sites.items() if owner == name)
                wanted += (host.shape for site in sites for host in site.hosts if host.shape.request.amounts)
            if wanted != self._shown.get(name, []):
                self._shown[name] = wanted
                executor.show_demand(wanted)
