"""Dependencies: `>>`, `<<`, edge labels and the helpers that join many tasks."""

from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

if TYPE_CHECKING:
    from rayflow.sdk.definitions.abstract_operator import Task

Linkables: TypeAlias = "Linkable | Iterable[Linkable]"
Other = TypeVar("Other", bound=Linkables)


class Linkable:
    """Whatever can stand on either side of `>>`: a task, its output, a group or a label."""

    @property
    def roots(self) -> Sequence["Task"]:
        """The tasks that an incoming edge reaches."""
        raise NotImplementedError

    @property
    def leaves(self) -> Sequence["Task"]:
        """The tasks that an outgoing edge starts from."""
        raise NotImplementedError

    def set_downstream(self, task_or_task_list: Linkables, edge_modifier: "Label | None" = None) -> None:
        link(self, task_or_task_list, edge_modifier)

    def set_upstream(self, task_or_task_list: Linkables, edge_modifier: "Label | None" = None) -> None:
        link(task_or_task_list, self, edge_modifier)

    def __rshift__(self, other: Other) -> Other:
        link(self, other)
        return other

    def __lshift__(self, other: Other) -> Other:
        link(other, self)
        return other

    def __rrshift__(self, other: Linkables) -> Self:
        link(other, self)
        return self

    def __rlshift__(self, other: Linkables) -> Self:
        link(self, other)
        return self

    def _come_after(self, upstream: "Linkable", label: "Label | None") -> None:
        roots = self.roots
        for leaf in upstream.leaves:
            for root in roots:
                root._add_upstream(leaf, label.label if label else None)


class Label(Linkable):
    """Names the edges that pass through it: `check >> Label("no errors") >> save`."""

    def __init__(self, label: str) -> None:
        self.label = label
        self._upstream: list[Linkable] = []
        self._downstream: list[Linkable] = []

    def _joined_for(self, side: list[Linkable]) -> list[Linkable]:
        """Return what to join for the side that was given first.

        Where a label's ends are in different groups, Airflow takes that side's whole group.
        """
        groups = set(filter(None, map(_group_around, (*self._upstream, *self._downstream))))
        if len(groups) < 2 or not any(group.dag.airflow_version for group in groups):
            return side
        return [group if (group := _group_around(end)) and not group.is_root else end for end in side]


def _group_around(end: Linkable) -> Any:
    """An output counts as its task."""
    return getattr(end, "task_group", None) or getattr(getattr(end, "operator", None), "task_group", None)


def link(upstream: Linkables, downstream: Linkables, label: Label | None = None) -> None:
    afters = linkables(downstream)
    for before in linkables(upstream):
        for after in afters:
            if isinstance(after, Label):
                after._upstream.append(before)
                link(before, after._joined_for(after._downstream), after)
            elif isinstance(before, Label):
                before._downstream.append(after)
                link(before._joined_for(before._upstream), after, before)
            else:
                after._come_after(before, label)


def linkables(side: Any) -> Sequence[Linkable]:
    if isinstance(side, Linkable):
        return (side,)
    if isinstance(side, Iterable) and not isinstance(side, str):
        return [item for part in side for item in linkables(part)]
    hint = ". Call it first, to make a task of it" if callable(side) else ""
    raise TypeError(f"A dependency needs a task, a task's output or a task group, not {side!r}{hint}")


def chain(*tasks: Linkables) -> None:
    """Join each element to the next. Two lists side by side are joined pair by pair."""
    for before, after in pairwise(tasks):
        if not (isinstance(before, Collection) and isinstance(after, Collection)):
            link(before, after)
        elif len(before) == len(after):
            for pair in zip(before, after, strict=True):
                link(*pair)
        else:
            raise ValueError(
                f"chain joins neighbouring lists pair by pair, and these have {len(before)} and {len(after)} items. "
                "Use chain_linear to join every item to every other"
            )


def chain_linear(*elements: Linkables) -> None:
    """Join every task of each element to every task of the next."""
    for before, after in pairwise(filter(None, map(linkables, elements))):
        link(before, after)


def cross_downstream(from_tasks: Linkables, to_tasks: Linkables) -> None:
    link(from_tasks, to_tasks)
