"""Demand as Ray work that waits for a new node: a task for each worker, and a placement group for each gang.

The autoscaler meets as many of these as it can, and Ray forgets them when their driver ends. `request_resources` would
be met whole or not at all, would outlive its driver, and has one slot for the cluster, which Ray Data writes too.

A placeholder names the nodes that it must not go to, since Ray takes for free what a task shares or lends.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import ray

from rayflow.executors.ray.node_kinds import NODE_ID_LABEL, NodeKind, none_of

# No node has it. Its value tells whose a request is when the autoscaler reports that it cannot be met.
NAME_LABEL = "rayflow/demand"


class Placeholder(NamedTuple):
    kind: NodeKind
    full_nodes: frozenset[str]
    # For a gang.
    ranks: int = 0
    strategy: str = "PACK"

    @property
    def name(self) -> str:
        text = repr((self.kind, sorted(self.full_nodes), self.ranks, self.strategy))
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @property
    def selector(self) -> dict[str, str]:
        return dict(self.kind.selector) | {
            NODE_ID_LABEL: none_of(self.full_nodes or ["none"]),
            NAME_LABEL: f"!{self.name}",
        }


def names_in(request: Any) -> Iterator[str]:
    """The name of the placeholder behind one of the autoscaler's `ResourceRequest`s, if there is one."""
    for selector in request.label_selectors:
        for constraint in selector.label_constraints:
            if constraint.label_key == NAME_LABEL:
                yield from constraint.label_values


def rayflow_demand() -> None:
    """It runs only if it reaches a new node before it is withdrawn."""


class Placeholders:
    def __init__(self) -> None:
        self._task = ray.remote(max_retries=0)(rayflow_demand)
        # Object refs, or placement groups.
        self._waiting: dict[Placeholder, list[Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def set(self, wanted: Mapping[Placeholder, int]) -> Counter[Placeholder]:
        """Have so many of each wait, and no others. Return those that Ray refuses, as for a malformed label."""
        # Those that go are withdrawn first, so that no demand is ever shown twice.
        for placeholder, waiting in list(self._waiting.items()):
            waiting[:] = _still_waiting(placeholder, waiting)
            while len(waiting) > wanted.get(placeholder, 0):
                (ray.util.remove_placement_group if placeholder.ranks else ray.cancel)(waiting.pop())
            if not waiting:
                del self._waiting[placeholder]
        refused = Counter[Placeholder]()
        for placeholder, count in wanted.items():
            if missing := count - len(self._waiting.get(placeholder, ())):
                try:
                    added = self._submit(placeholder, missing)
                except ValueError:
                    refused[placeholder] = count
                else:
                    self._waiting.setdefault(placeholder, []).extend(added)
        return refused

    def _submit(self, placeholder: Placeholder, count: int) -> list[Any]:
        bundle, selector = dict(placeholder.kind.bundle), placeholder.selector
        if ranks := placeholder.ranks:
            return [
                ray.util.placement_group(
                    [bundle] * ranks, placeholder.strategy, bundle_label_selector=[selector] * ranks
                )
                for _ in range(count)
            ]
        cpus, gpus, memory = (bundle.pop(name, 0) for name in ("CPU", "GPU", "memory"))
        amounts = {"num_cpus": cpus, "num_gpus": gpus, "memory": int(memory) or None, "resources": bundle}
        task = self._task.options(**amounts, label_selector=selector, enable_task_events=False)
        return [task.remote() for _ in range(count)]


def _still_waiting(placeholder: Placeholder, waiting: list[Any]) -> list[Any]:
    if not placeholder.ranks:
        return ray.wait(waiting, num_returns=len(waiting), timeout=0, fetch_local=False)[1]
    placed = [group for group in waiting if ray.util.placement_group_table(group)["state"] != "PENDING"]
    for group in placed:
        ray.util.remove_placement_group(group)
    return [group for group in waiting if group not in placed]
