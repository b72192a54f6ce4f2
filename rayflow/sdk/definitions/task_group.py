"""Task groups, as `with` blocks and as decorated functions, mapped or not."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import update_wrapper
from graphlib import TopologicalSorter
from typing import TYPE_CHECKING, Any, Self, overload

from rayflow.sdk.definitions import definition_context
from rayflow.sdk.definitions.abstract_operator import Task
from rayflow.sdk.definitions.edges import Label, Linkable
from rayflow.sdk.definitions.expansion import Expansion, GroupArgument, KeywordSets, Product
from rayflow.sdk.definitions.options import check_id
from rayflow.sdk.definitions.resources import is_name
from rayflow.sdk.exceptions import AirflowException

if TYPE_CHECKING:
    from rayflow.sdk.definitions.dag import DAG


class TaskGroup(Linkable):
    """A group of tasks in a DAG.

    Its id prefixes those of its tasks, and an edge to or from it reaches its first or last tasks.
    """

    def __init__(
        self,
        group_id: str | None,
        prefix_group_id: bool = True,
        parent_group: "TaskGroup | None" = None,
        dag: "DAG | None" = None,
        default_args: dict[str, Any] | None = None,
        tooltip: str = "",
        ui_color: str = "CornflowerBlue",
        ui_fgcolor: str = "#000",
        add_suffix_on_collision: bool = False,
        group_display_name: str = "",
        doc_md: str | None = None,
    ) -> None:
        dag = dag or (parent_group.dag if parent_group else definition_context.current_dag())
        if dag is None:
            raise AirflowException(f"Task group {group_id!r} is in no DAG. Make it inside one, or pass dag=")
        self.dag: DAG = dag
        self.prefix_group_id = prefix_group_id
        self.default_args = dict(default_args or {})
        self.tooltip, self.doc_md, self.group_display_name = tooltip, doc_md, group_display_name
        self.ui_color, self.ui_fgcolor = ui_color, ui_fgcolor
        self.children: dict[str, Task | TaskGroup] = {}
        self.group_id: str | None = None
        self.parent_group: TaskGroup | None = None
        # This group or the one around it that is mapped, and what it expands over.
        self.mapped_group: TaskGroup | None = None
        self.expansion: Expansion | None = None
        self._upstream: list[Linkable] = []
        if group_id is None:
            return
        self.parent_group = parent = parent_group or definition_context.current_group(dag)
        self.mapped_group = parent.mapped_group
        if add_suffix_on_collision and dag.airflow_version == 2:
            # Airflow 2 looks for a namesake at the top level, wherever the group is.
            group_id = dag.unused_id(group_id)
        # An id that is no part of any task's may be any text, as in Airflow.
        is_free = not prefix_group_id and is_name(group_id) and 0 < len(group_id) <= 250
        self.group_id = parent.child_id(group_id if is_free else check_id("group id", group_id))
        if add_suffix_on_collision:
            self.group_id = dag.unused_id(self.group_id, counting_on_from=group_id)
        dag.claim_id(self.group_id)
        dag.task_group_dict[self.group_id] = parent.children[self.group_id] = self

    def __enter__(self) -> Self:
        definition_context.groups.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        definition_context.groups.pop()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<TaskGroup: {self.group_id}>"

    def __getitem__(self, label: str) -> "Task | TaskGroup":
        return self.children[self.child_id(label)]

    get_child_by_label = __getitem__

    @property
    def node_id(self) -> str | None:
        return self.group_id

    @property
    def dag_id(self) -> str:
        return self.dag.dag_id

    @property
    def task_group(self) -> "TaskGroup | None":
        return self.parent_group

    @property
    def is_root(self) -> bool:
        return self.parent_group is None

    @property
    def label(self) -> str | None:
        prefix = self.parent_group.child_id("") if self.parent_group else ""
        return self.group_display_name or (self.group_id and self.group_id.removeprefix(prefix))

    @property
    def upstream_task_ids(self) -> set[str]:
        return self._relatives_outside(upstream=True)

    @property
    def downstream_task_ids(self) -> set[str]:
        return self._relatives_outside(upstream=False)

    # Airflow's own, which OpenLineage reads.
    _group_id = property(lambda self: self.group_id and self.group_id.rpartition(".")[2])
    upstream_join_id = property(lambda self: f"{self.group_id}.upstream_join_id")
    downstream_join_id = property(lambda self: f"{self.group_id}.downstream_join_id")

    upstream_list = property(lambda self: [self.dag.task_dict[name] for name in sorted(self.upstream_task_ids)])
    downstream_list = property(lambda self: [self.dag.task_dict[name] for name in sorted(self.downstream_task_ids)])

    @property
    def upstream_group_ids(self) -> set[str | None]:
        """The groups that were joined to this one as a whole."""
        return {one.group_id for one in self._upstream if isinstance(one, TaskGroup)}

    @property
    def downstream_group_ids(self) -> set[str | None]:
        return {name for name, group in self.dag.task_group_dict.items() if self in group._upstream}

    @property
    def used_group_ids(self) -> set[str | None]:
        """Every id that is taken in the DAG, also by a task."""
        return {None, *self.dag.task_dict, *self.dag.task_group_dict}

    def get_direct_relative_ids(self, upstream: bool = False) -> set[str]:
        return self._relatives_outside(upstream=upstream)

    def get_direct_relatives(self, upstream: bool = False) -> list[Task]:
        return [self.dag.task_dict[name] for name in sorted(self._relatives_outside(upstream=upstream))]

    def topological_sort(self) -> "list[Task | TaskGroup]":
        """Return its children, each after those that it depends on."""
        tasks_of = {name: list(one) if isinstance(one, TaskGroup) else [one] for name, one in self.children.items()}
        holder = {task.task_id: name for name, tasks in tasks_of.items() for task in tasks}
        sorter = TopologicalSorter[str](dict.fromkeys(self.children, ()))
        for name, tasks in tasks_of.items():
            before = {holder[other] for task in tasks for other in task.upstream_task_ids if other in holder}
            sorter.add(name, *sorted(before - {name}))
        return [self.children[name] for name in sorter.static_order()]

    def has_dag(self) -> bool:
        return True

    def get_dag(self) -> "DAG":
        return self.dag

    def get_task_group_dict(self) -> dict[str, "TaskGroup"]:
        """Return this group and those within it, by id."""
        found = {self.group_id: self} if self.group_id else {}
        for child in self.children.values():
            found |= child.get_task_group_dict() if isinstance(child, TaskGroup) else {}
        return found

    def _relatives_outside(self, *, upstream: bool) -> set[str]:
        return {other for task in self for other in task.get_direct_relative_ids(upstream)} - {t.task_id for t in self}

    def unused_child_id(self, label: str) -> str:
        wanted = self.child_id(label)
        return self.dag.unused_id(wanted)[len(wanted) - len(label) :]

    def child_id(self, label: str) -> str:
        return f"{self.group_id}.{label}" if self.group_id and self.prefix_group_id else label

    def inherited_args(self) -> dict[str, Any]:
        return (self.parent_group.inherited_args() if self.parent_group else self.dag.default_args) | self.default_args

    def add(self, task: Linkable) -> Linkable:
        for member in task.roots:
            if member.task_group is self:
                continue
            if member.task_group is None:
                member.task_id = check_id("task id", self.child_id(member.task_id))
                self.dag.register(member)
            elif member.dag is self.dag and member.task_group.group_id is None:
                del member.task_group.children[member.task_id]
            else:
                raise AirflowException(f"Task {member.task_id!r} is in another DAG or task group already")
            member.task_group = self
            self.children[member.task_id] = member
        return task

    def iter_tasks(self) -> Iterator[Task]:
        for child in self.children.values():
            if isinstance(child, TaskGroup):
                yield from child.iter_tasks()
            else:
                yield child

    __iter__ = iter_tasks

    def has_task(self, task: Task) -> bool:
        return task in self.iter_tasks()

    @property
    def roots(self) -> Sequence[Task]:
        inside = {task.task_id: task for task in self}
        return [task for task in inside.values() if inside.keys().isdisjoint(task.upstream_task_ids)]

    @property
    def leaves(self) -> Sequence[Task]:
        """The last tasks of its work, without teardowns. But for Airflow 2, an empty group passes edges through."""
        inside = {task.task_id: task for task in self}
        if not inside and self.dag.airflow_version != 2:
            return [leaf for upstream in self._upstream for leaf in upstream.leaves]
        found = [task for task in inside.values() if inside.keys().isdisjoint(task.downstream_task_ids)]
        seen = set(found)
        for task in found:
            if task.is_teardown:
                before = [t for t in task.upstream_list if t.task_id in inside and not t.is_setup and t not in seen]
                seen.update(before)
                found += before
        work = {task_id for task_id, task in inside.items() if not task.is_teardown}
        # A teardown may also read from early tasks, which more work follows.
        return [task for task in found if task.task_id in work and work.isdisjoint(task.downstream_task_ids)]

    def get_roots(self) -> Iterator[Task]:
        return iter(self.roots)

    def get_leaves(self) -> Iterator[Task]:
        return iter(self.leaves)

    def _come_after(self, upstream: Linkable, label: Label | None) -> None:
        self._upstream.append(upstream)
        super()._come_after(upstream, label)


class GroupFunction:
    """A `@task_group` function. Each call makes a group of the tasks that the function makes."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any], fixed: dict[str, Any]) -> None:
        update_wrapper(self, function, updated=())
        self.function = function
        self._options = options
        self._fixed = fixed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._fill(self._new_group(), *args, **kwargs)

    def override(self, **options: Any) -> "GroupFunction":
        return GroupFunction(self.function, self._options | options, self._fixed)

    def partial(self, **kwargs: Any) -> "GroupFunction":
        return GroupFunction(self.function, self._options, self._fixed | kwargs)

    def expand(self, **mapped: Any) -> Any:
        return self._expand(Product(mapped, self._fixed), list(mapped))

    def expand_kwargs(self, kwargs: Any) -> Any:
        parameters = inspect.signature(self.function).parameters
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values()):
            raise TypeError("A group that takes * or ** arguments cannot use expand_kwargs(): name each argument")
        return self._expand(KeywordSets(kwargs, self._fixed), [name for name in parameters if name not in self._fixed])

    def _new_group(self) -> TaskGroup:
        inferred: dict[str, Any] = {"group_id": self.function.__name__, "tooltip": inspect.getdoc(self.function) or ""}
        inferred["add_suffix_on_collision"] = True
        return TaskGroup(**inferred | self._options)

    def _fill(self, group: TaskGroup, /, *args: Any, **kwargs: Any) -> Any:
        with group:
            result = self.function(*args, **self._fixed, **kwargs)
        return group if result is None else result

    def _expand(self, expansion: Expansion, names: list[str]) -> Any:
        group = self._new_group()
        if outer := group.mapped_group:
            raise NotImplementedError(f"Group {group.group_id!r} cannot be mapped, since {outer.group_id!r} is already")
        group.mapped_group, group.expansion = group, expansion
        defaults = {name: p.default for name, p in inspect.signature(self.function).parameters.items()}
        result = self._fill(group, **{name: GroupArgument(expansion, name, defaults.get(name)) for name in names})
        group.set_upstream(list(expansion.outputs()))
        return result


@overload
def task_group(group_id: Callable[..., Any]) -> GroupFunction: ...
@overload
def task_group(group_id: str | None = None, **options: Any) -> Callable[[Callable[..., Any]], GroupFunction]: ...
def task_group(group_id: Any = None, **options: Any) -> Any:
    """Make a function into a task group. It takes the arguments of `TaskGroup`."""
    if callable(group_id):
        return GroupFunction(group_id, options, {})
    return lambda function: GroupFunction(function, options | ({"group_id": group_id} if group_id else {}), {})
