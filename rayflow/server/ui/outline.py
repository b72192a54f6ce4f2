"""A DAG's tasks within their groups, some of which are folded."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from rayflow.model.dag_spec import DagSpec, TaskSpec


@dataclass
class Item:
    """A task or a group."""

    id: str
    name: str
    depth: int
    task: TaskSpec | None
    members: list[str]
    is_folded: bool = False

    @property
    def key(self) -> str:
        return f"{'task' if self.task else 'group'}:{self.id}"

    @property
    def is_open(self) -> bool:
        return not (self.task or self.is_folded)


class Outline:
    def __init__(self, spec: DagSpec, folded: Collection[str]) -> None:
        self.children: dict[str | None, list[Item]] = defaultdict(list)
        # For each task, the open groups around it and then the item that stands for it.
        self.paths: dict[str, list[Item]] = {}
        self._groups = {group.group_id: group for group in spec.groups}
        self._made: dict[str, list[Item]] = {}
        self._folded = folded
        for task in spec.tasks:
            path = self._path_to(task.group_id)
            for group in path:
                group.members.append(task.task_id)
            if not (path and path[-1].is_folded):
                path = self._extended(path, task.task_id, task.display_name, task)
            self.paths[task.task_id] = path

    def items(self, within: str | None = None) -> Iterator[Item]:
        for item in self.children[within]:
            yield item
            if item.is_open:
                yield from self.items(item.key)

    def _path_to(self, group_id: str | None) -> list[Item]:
        if group_id is None:
            return []
        if group_id not in self._made:
            group = self._groups[group_id]
            path = self._path_to(group.parent_id)
            is_hidden = path and path[-1].is_folded
            self._made[group_id] = path if is_hidden else self._extended(path, group_id, group.display_name, None)
        return self._made[group_id]

    def _extended(self, path: list[Item], id: str, name: str | None, task: TaskSpec | None) -> list[Item]:
        parent = path[-1] if path else None
        name = name or (id.removeprefix(f"{parent.id}.") if parent else id)
        item = Item(id, name, len(path), task, [id] if task else [], not task and id in self._folded)
        self.children[parent.key if parent else None].append(item)
        return [*path, item]
