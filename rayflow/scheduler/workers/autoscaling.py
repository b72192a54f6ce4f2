"""Telling each executor what its cluster should grow for, and keeping its word on whether it will."""

import logging
from collections.abc import Mapping
from concurrent.futures import Future

from rayflow.core.cluster.growth import Growth
from rayflow.core.cluster.placement import Placement
from rayflow.core.cluster.plan import Plan
from rayflow.executors import Executor
from rayflow.model.protocol.cluster import Outlook, SchedulingClass

log = logging.getLogger(__name__)

SHOWING_SECONDS = 0.9


class Autoscaling:
    def __init__(self, executors: Mapping[str, Executor], placement: Placement) -> None:
        self._executors = executors
        self._placement = placement
        self._growth = Growth(placement)
        self._next_showing = 0.0
        # The last answer of each executor that may be showing some demand.
        self._answers: dict[str, Future[dict[SchedulingClass, Outlook]]] = {}
        self._outlooks: dict[str, dict[SchedulingClass, Outlook]] = {}

    def outlook(self, sched_class: SchedulingClass) -> Outlook | None:
        return self._outlooks.get(sched_class.executor, {}).get(sched_class)

    def follow(self, plan: Plan, now: float) -> None:
        """Show what a plan that was just made leaves unmet, about once a second."""
        if now < self._next_showing:
            return
        self._next_showing = now + SHOWING_SECONDS
        shortages = list(self._growth.shortages(plan, now))
        for name, executor in self._executors.items():
            if (last := self._answers.get(name)) and not last.done():
                continue
            own = [shortage for shortage in shortages if shortage.sched_class.executor == name]
            if last and (error := last.exception()):
                log.warning("Cannot show the autoscaler the demand: %s", error)
            elif last:
                self._outlooks[name] = last.result() if own else {}
            if own or last:
                nodes = frozenset(key.node_id for key in self._placement.nodes if key.executor == name)
                self._answers[name] = executor.show_demand(own, nodes)
            if not own:
                self._answers.pop(name, None)
