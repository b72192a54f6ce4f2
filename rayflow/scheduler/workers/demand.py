"""Meeting the demand for workers: starting those that are missing, and saying why some cannot be had."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from rayflow.core.cluster.fair_share import HeadOf
from rayflow.core.cluster.placement import Placement
from rayflow.core.cluster.plan import Plan
from rayflow.core.cluster.workers import NodeState
from rayflow.executors import Executor
from rayflow.model.protocol.cluster import SchedulingClass
from rayflow.model.states import Cause
from rayflow.scheduler.events import Failure
from rayflow.scheduler.quota_reasons import too_large
from rayflow.scheduler.workers.autoscaling import Autoscaling

log = logging.getLogger(__name__)

RETRY_START_SECONDS = 2
MOST_DEATHS = 3


class Obstacle(NamedTuple):
    """Why no worker can be had for a scheduling class."""

    reason: str
    # Waiting will not remove it, so the tasks fail.
    is_final: bool = False


class Demand:
    """Passes the demand on to placement, holding back for a while what has just failed to start."""

    def __init__(self, executors: Mapping[str, Executor], placement: Placement, autoscaling: Autoscaling) -> None:
        self._executors = executors
        self._placement = placement
        self._autoscaling = autoscaling
        self._start_failures: dict[SchedulingClass, tuple[float, Obstacle]] = {}
        # In how many rounds in a row a worker of that scheduling class has died as it started.
        self._deaths = Counter[SchedulingClass]()

    def plan(
        self, waiting: list[tuple[SchedulingClass, int]], head_of: HeadOf, now: float
    ) -> tuple[Plan, dict[SchedulingClass, Obstacle]]:
        obstacles, wanted = {}, []
        for sched_class, count in waiting:
            if sched_class.executor not in self._executors:
                obstacles[sched_class] = Obstacle(
                    f"Its executor, {sched_class.executor}, is not in [core] executor.", is_final=True
                )
                continue
            retry_at, failure = self._start_failures.get(sched_class, (0, None))
            if retry_at <= now:
                wanted.append((sched_class, count))
            if failure and (retry_at > now or not failure.is_final):
                obstacles[sched_class] = failure
        plan = self._placement.plan(wanted, now, head_of)
        self._autoscaling.follow(plan, now)
        for sched_class, reason in plan.impossible.items():
            if outlook := self._autoscaling.outlook(sched_class):
                obstacles[sched_class] = Obstacle(f"{reason} {outlook.text}", outlook.is_final)
            else:
                obstacles[sched_class] = Obstacle(reason)
        for sched_class, over in plan.over_quota.items():
            if over.is_alone:
                # Lifting the limit is of no use if no node could hold it either.
                reasons = plan.impossible.get(sched_class), too_large(sched_class, over.limit)
                obstacles[sched_class] = Obstacle(" ".join(filter(None, reasons)))
        return plan, obstacles

    def on_started(self, sched_class: SchedulingClass, node: NodeState) -> None:
        node.is_suspect = False
        self._start_failures.pop(sched_class, None)
        del self._deaths[sched_class]

    def on_start_failed(self, sched_class: SchedulingClass, node: NodeState, failure: Failure, now: float) -> None:
        reason = f"A worker could not be started on {node.info.name}: {failure.error}"
        retry_at, _ = self._start_failures.get(sched_class, (0, None))
        is_new_round = retry_at <= now
        if is_new_round and not node.is_suspect:
            log.warning(reason)
        # A worker that keeps dying as it starts is a node's fault, unless the task brings an environment of its own.
        if is_new_round and failure.cause is Cause.WORKER_DIED and sched_class.request.runtime_env:
            self._deaths[sched_class] += 1
        is_final = failure.cause is Cause.EXCEPTION or self._deaths[sched_class] >= MOST_DEATHS
        node.is_suspect = not is_final
        self._start_failures[sched_class] = (now + RETRY_START_SECONDS, Obstacle(reason, is_final))
