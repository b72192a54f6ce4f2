"""Asking Ray's autoscaler for nodes, and reading from its reports whether they will come."""

import math
import time
from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

from ray.autoscaler.v2.utils import is_autoscaler_v2

from rayflow.executors.ray import nodes
from rayflow.executors.ray.node_kinds import NodeKinds, ranks_shown
from rayflow.executors.ray.placeholders import Placeholder, Placeholders, names_in
from rayflow.model.protocol.cluster import NodeInfo, Outlook, SchedulingClass, Shortage

# Of all scheduling classes together, and at least for each. The rest is shown as these get their nodes.
MOST_PROCESSES, FEWEST_PROCESSES = 1000, 16
MOST_GANGS = 16
# Demand is surely known to the autoscaler once it has stood through all of a round, and so in parts of three.
ROUNDS = 3
SILENT_SECONDS = FAILURE_SECONDS = 60
PODS_START_SECONDS, JOINING_SECONDS = 600, 5

ASKED = Outlook("Ray's autoscaler has been asked for a node.")
COMING = Outlook("A node is coming: Ray's autoscaler is adding one.")
NONE_CAN = Outlook("No node is coming: Ray's autoscaler has no node type for it, or may add no more.")
SILENT = Outlook("Ray's autoscaler does not answer. See monitor.log and monitor.err among the head's logs.")
NO_GROUP = "No worker group that could hold it has that label. On Kubernetes, an image needs a worker group of its own."


def last_report() -> Any:
    """The `AutoscalingState` of the autoscaler's last round. None if the cluster has none that reports."""
    if not is_autoscaler_v2():
        return None
    return nodes.cluster_status().autoscaling_state


def round_of(report: Any) -> int:
    """A number that is higher in each round."""
    return int(report.last_seen_cluster_resource_state_version)


def refused_types(report: Any) -> set[str]:
    """The node types that the autoscaler has lately failed to launch. Its reports leave out why."""
    recent = (one for one in report.failed_instance_requests if one.failed_ts > time.time() - FAILURE_SECONDS)
    return {one.ray_node_type_name for one in recent}


def describe_refusal(node_types: Iterable[str]) -> str:
    names = " or ".join(sorted(node_types))
    return f"Ray's autoscaler could not get a node of the type {names}. It says why in monitor.log on the head."


class Autoscaler:
    def __init__(self) -> None:
        self._kinds, self._placeholders = NodeKinds(), Placeholders()
        self._live: frozenset[str] = frozenset()
        self._round, self._round_began = 0, time.monotonic()
        # For each of the last rounds, the fewest of each placeholder that waited during it.
        self._shown: deque[Counter[Placeholder]] = deque([Counter()], ROUNDS)
        self._now_shown, self._refused = Counter[Placeholder](), Counter[Placeholder]()
        self._outlooks: dict[SchedulingClass, Outlook] = {}
        # When a node was last seen to be on its way.
        self._grew_at = -math.inf
        # When each node type last failed to launch.
        self._failures: dict[str, float] = {}

    def hand_over(self, found: list[NodeInfo]) -> list[NodeInfo]:
        """Return the nodes that the scheduler may use. A new one is left out once, while placeholders get off it."""
        before, self._live = self._live, frozenset(node.id for node in found)
        for node in found:
            if node.id not in before:
                self._kinds.learn(node)
        if self._live <= before or not self._placeholders:
            return found
        self._set(Counter())
        return [node for node in found if node.id in before]

    def learn_cards(self, found: list[NodeInfo]) -> None:
        self._kinds.cards.learn(found)

    def show(self, shortages: list[Shortage], known: frozenset[str]) -> dict[SchedulingClass, Outlook]:
        """Show what the `known` nodes have no room for. It waits while there are others, which may have."""
        if not (shortages and self._live <= known):
            self._set(Counter())
            self._outlooks = self._outlooks if shortages else {}
            return self._outlooks
        report = last_report()
        unmet = self._read(report) if report else Counter[str]()
        seen = Counter(self._shown[0]) if len(self._shown) == ROUNDS else Counter[Placeholder]()
        for shown in self._shown:
            seen &= shown
        most, wanted, outlooks = max(MOST_PROCESSES // len(shortages), FEWEST_PROCESSES), Counter[Placeholder](), {}
        for shortage in shortages:
            sched_class, request = shortage.sched_class, shortage.sched_class.request
            count = min(shortage.count, max(most // request.processes, 1), MOST_GANGS if request.num_workers else most)
            outlook = NONE_CAN
            # What one kind of node cannot meet is asked of the next.
            for kind in self._kinds.suited_to(sched_class):
                one = Placeholder(
                    kind, known - shortage.nodes_with_room, ranks_shown(request), request.placement_strategy
                )
                wanted[one] += count
                left = unmet[one.name] + self._refused[one]
                if left < seen[one]:
                    outlook = self._coming(report)
                elif seen[one] < count and outlook is NONE_CAN:
                    outlook = self._outlooks.get(sched_class, ASKED)
                if not (count := min(count, left)):
                    break
            if self._lacks_group(request.image) and (outlook is NONE_CAN or not report):
                outlooks[sched_class] = self._without_group(has_autoscaler=bool(report))
            elif report:
                outlooks[sched_class] = SILENT if time.monotonic() - self._round_began > SILENT_SECONDS else outlook
        self._set(wanted)
        self._outlooks = outlooks
        return outlooks

    def _lacks_group(self, image: str | None) -> bool:
        return image is not None and nodes.is_on_kubernetes() and not self._kinds.has_seen(image)

    def _without_group(self, *, has_autoscaler: bool) -> Outlook:
        """The group may be there after all, with pods that are starting for other tasks or for a new head."""
        if not has_autoscaler:
            return Outlook(NO_GROUP, is_final=time.monotonic() - self._round_began > PODS_START_SECONDS)
        return Outlook(NO_GROUP, is_final=True) if time.monotonic() - self._grew_at > JOINING_SECONDS else ASKED

    def _set(self, wanted: Counter[Placeholder]) -> None:
        self._refused = self._placeholders.set(wanted)
        self._shown[-1] &= wanted
        self._now_shown = wanted

    def _read(self, report: Any) -> Counter[str]:
        """Note a new round, and return how many of each placeholder the autoscaler could not meet, by name."""
        if round_of(report) != self._round:
            self._round, self._round_began = round_of(report), time.monotonic()
            self._shown.append(Counter(self._now_shown))
        if report.pending_instances or report.pending_instance_requests:
            self._grew_at = time.monotonic()
        gangs = (
            gang.bundle_selectors[0].resource_requests[0]
            for gang in report.infeasible_gang_resource_requests
            if gang.bundle_selectors
        )
        return Counter(name for request in (*report.infeasible_resource_requests, *gangs) for name in names_in(request))

    def _coming(self, report: Any) -> Outlook:
        # A failure is reported only until the next try.
        self._failures |= dict.fromkeys(refused_types(report), time.monotonic())
        refused = [name for name, at in self._failures.items() if time.monotonic() - at < FAILURE_SECONDS]
        requested = {one.ray_node_type_name for one in report.pending_instance_requests}
        has_hope = report.pending_instances or requested.difference(refused)
        return Outlook(describe_refusal(refused)) if refused and not has_hope else COMING
