"""A task as a node of its DAG: what operators and mapped operators have in common."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any, Self

from rayflow.model.dag_spec import Marker
from rayflow.model.resources import ExecutionPolicy
from rayflow.model.states import TriggerRule
from rayflow.sdk.definitions import definition_context
from rayflow.sdk.definitions.edges import Linkable, Linkables, link, linkables
from rayflow.sdk.definitions.expansion import Expansion
from rayflow.sdk.definitions.options import (
    ATTRIBUTES,
    CONVERTERS,
    OPTIONS,
    Hook,
    TaskOptions,
    WeightRule,
    check_id,
    converted,
)
from rayflow.sdk.definitions.params import ParamsDict
from rayflow.sdk.definitions.resources import DEFAULT_POLICY, NO_RESOURCES, read_request
from rayflow.sdk.definitions.setup_teardown import SetupBlock
from rayflow.sdk.definitions.xcom_arg import TaskOutput, outputs_in
from rayflow.sdk.exceptions import AirflowException
from rayflow.sdk.runtime import running
from rayflow.sdk.unsupported import refuse_unsupported
from rayflow.settings import settings

if TYPE_CHECKING:
    from rayflow.sdk.definitions.dag import DAG
    from rayflow.sdk.definitions.task_group import TaskGroup


def group_to_join(arguments: Mapping[str, Any]) -> "TaskGroup | None":
    """Return the group that a task with these arguments joins."""
    if group := arguments.get("task_group"):
        return group  # type: ignore[no-any-return]
    if dag := arguments.get("dag"):
        return definition_context.current_group(dag)
    return definition_context.groups[-1] if definition_context.groups else None


def defaults_for(arguments: Mapping[str, Any]) -> dict[str, Any]:
    group = group_to_join(arguments)
    return (group.inherited_args() if group else {}) | (arguments.get("default_args") or {})


def _is_running(dag: "DAG") -> bool:
    """Return whether this process is running an attempt of the DAG.

    An operator that an attempt makes, to call its `execute`, must not change the graph that the next one sees.
    """
    return bool(running) and running[-1].dag is dag


class Task(TaskOptions, Linkable):
    template_fields: Sequence[str] = ()
    template_ext: Sequence[str] = ()
    custom_operator_name: str | None = None
    operator_extra_links: Any = ()
    task_group: "TaskGroup | None" = None
    is_setup = False
    is_teardown = False
    on_failure_fail_dagrun = False
    # In a DAG with such a task, each attempt notes which keys it reads of the run's conf, for `refuse_injection`.
    runs_shell = False

    _resource_request = NO_RESOURCES
    _policy: ExecutionPolicy = DEFAULT_POLICY
    # Unless the author said what the task lends, its code tells.
    _lends_as_told = False
    _expansion: Expansion | None = None
    # The keys of this task's values that some task expands over.
    _expanded_keys: frozenset[str] = frozenset()
    _retry_queues: tuple[str, ...] = ()
    _own_params: Mapping[str, Any] = {}
    _run_conf: Callable[[], Mapping[str, Any]] | None = None
    _pre_execute_hook: Hook | None = None
    _post_execute_hook: Hook | None = None

    def _take_common_arguments(self, task_id: str, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        """Take the common arguments, and join the DAG if there is one."""
        self.task_id = check_id("task id", task_id)
        self.upstream_task_ids: set[str] = set()
        self.downstream_task_ids: set[str] = set()
        self.inlets, self.outlets, self.executor_config = [], [], {}
        self._defined_at = definition_context.author_location()
        owner = f"Task {task_id!r}"
        core = settings().core
        if core.default_task_retries:
            self.retries = core.default_task_retries
        self.retry_delay = timedelta(seconds=core.default_task_retry_delay)

        given = {name: value for name, value in defaults.items() if name in OPTIONS} | dict(options)
        refuse_unsupported(owner, given)
        for name, value in given.items():
            if value is not None and name in ATTRIBUTES:
                setattr(self, name, converted(owner, name, CONVERTERS[name], value) if name in CONVERTERS else value)
        if given:
            try:
                self._resource_request, self._policy, self._lends_as_told = read_request(options, defaults)
            except ValueError as error:
                raise ValueError(f"{owner}: {error}") from None
        if given.get("pre_execute") or given.get("post_execute"):
            self._pre_execute_hook, self._post_execute_hook = given.get("pre_execute"), given.get("post_execute")
        if "params" in given:
            self._own_params = ParamsDict(defaults.get("params")).declared | ParamsDict(options.get("params")).declared
        if group := group_to_join(options):
            if _is_running(group.dag):
                self.task_group = group
            else:
                group.add(self)
                # A subclass of DAG may have its own, which Airflow calls for every task.
                group.dag.add_task(self)

    @property
    def task_type(self) -> str:
        return type(self).__name__

    @property
    def operator_name(self) -> str:
        return self.custom_operator_name or self.task_type

    @property
    def dag(self) -> "DAG":
        if self.task_group is None:
            raise AirflowException(f"Task {self.task_id!r} is in no DAG. Make it inside `with DAG(...)`, or pass dag=")
        return self.task_group.dag

    @dag.setter
    def dag(self, dag: "DAG") -> None:
        dag.add_task(self)

    def has_dag(self) -> bool:
        return self.task_group is not None

    def get_dag(self) -> "DAG | None":
        return self.dag if self.task_group else None

    # Airflow's own attribute, which a few providers read.
    _dag = cached_property(get_dag)

    @property
    def dag_id(self) -> str:
        return self.dag.dag_id if self.task_group else f"adhoc_{self.owner}"

    @property
    def node_id(self) -> str:
        return self.task_id

    # Not a plain property, so that an operator may have a `label` of its own.
    @cached_property
    def label(self) -> str:
        prefix = self.task_group.child_id("") if self.task_group else ""
        return self.task_display_name or self.task_id.removeprefix(prefix)

    @property
    def is_mapped(self) -> bool:
        return self._expansion is not None

    @cached_property
    def params(self) -> ParamsDict:
        """The DAG's params, then the task's own, then the conf of the run once there is one."""
        params = ParamsDict({**(self.dag.params.declared if self.task_group else {}), **self._own_params})
        params.update(self._run_conf() if self._run_conf else {})
        return params

    @property
    def output(self) -> TaskOutput:
        return TaskOutput(self)

    @property
    def roots(self) -> Sequence["Task"]:
        return (self,)

    @property
    def leaves(self) -> Sequence["Task"]:
        return (self,)

    @property
    def upstream_list(self) -> list["Task"]:
        return self.get_direct_relatives(upstream=True)

    @property
    def downstream_list(self) -> list["Task"]:
        return self.get_direct_relatives(upstream=False)

    def get_direct_relative_ids(self, upstream: bool = False) -> set[str]:
        return self.upstream_task_ids if upstream else self.downstream_task_ids

    def get_direct_relatives(self, upstream: bool = False) -> list["Task"]:
        return [self.dag.task_dict[task_id] for task_id in sorted(self.get_direct_relative_ids(upstream))]

    def get_flat_relative_ids(self, upstream: bool = False, depth: int | None = None) -> set[str]:
        found: set[str] = set()
        frontier = self.get_direct_relative_ids(upstream)
        for _ in count() if depth is None else range(depth):
            if not frontier:
                break
            found |= frontier
            tasks = self.dag.task_dict
            frontier = {other for near in frontier for other in tasks[near].get_direct_relative_ids(upstream)} - found
        return found

    def get_flat_relatives(self, upstream: bool = False, depth: int | None = None) -> list["Task"]:
        return [self.dag.task_dict[task_id] for task_id in sorted(self.get_flat_relative_ids(upstream, depth))]

    def get_closest_mapped_task_group(self) -> "TaskGroup | None":
        return self.task_group and self.task_group.mapped_group

    def get_needs_expansion(self) -> bool:
        return self.is_mapped or self.get_closest_mapped_task_group() is not None

    @property
    def priority_weight_total(self) -> int:
        is_absolute = self.weight_rule not in (WeightRule.UPSTREAM, WeightRule.DOWNSTREAM)
        relatives = [] if is_absolute else self.get_flat_relatives(upstream=self.weight_rule == WeightRule.UPSTREAM)
        return self.priority_weight + sum(task.priority_weight for task in relatives)

    @cached_property
    def extra_links(self) -> list[str]:
        return sorted(link.name for link in self.operator_extra_links)

    def get_inlet_defs(self) -> list[Any]:
        return self.inlets

    def get_outlet_defs(self) -> list[Any]:
        return self.outlets

    def add_inlets(self, inlets: Iterable[Any]) -> None:
        self.inlets += inlets

    def add_outlets(self, outlets: Iterable[Any]) -> None:
        self.outlets += outlets

    def as_setup(self) -> Self:
        if self.is_teardown:
            raise ValueError(f"Task {self.task_id!r} is a teardown, so it cannot also be a setup")
        self.is_setup = True
        return self

    def as_teardown(self, *, setups: Linkables = (), on_failure_fail_dagrun: bool | None = None) -> Self:
        if self.is_setup:
            raise ValueError(f"Task {self.task_id!r} is a setup, so it cannot also be a teardown")
        self.is_teardown = True
        self.trigger_rule = TriggerRule.ALL_DONE_SETUP_SUCCESS
        if on_failure_fail_dagrun is not None:
            self.on_failure_fail_dagrun = on_failure_fail_dagrun
        for setup in linkables(setups or ()):
            link([task.as_setup() for task in setup.leaves], self)
        return self

    def __enter__(self) -> SetupBlock:
        return SetupBlock([self]).__enter__()

    def __exit__(self, *error: object) -> None:
        definition_context.setups[-1].__exit__()

    def __repr__(self) -> str:
        return f"<Task({self.task_type}): {getattr(self, 'task_id', '?')}>"

    def _add_upstream(self, upstream: "Task", label: str | None = None) -> None:
        dag = self.get_dag() or upstream.dag
        if _is_running(dag):
            return
        for task in (self, upstream):
            if task.get_dag() is not dag:
                dag.add_task(task)
        self.upstream_task_ids.add(upstream.task_id)
        upstream.downstream_task_ids.add(self.task_id)
        if label is not None:
            dag.edge_labels[upstream.task_id, self.task_id] = label

    @property
    def inherits_from_empty_operator(self) -> bool:
        return self._does_nothing()

    def _does_nothing(self) -> bool:
        return False

    def _own_code(self) -> tuple[Any, ...]:
        """Return the functions and classes that an attempt starts from."""
        raise NotImplementedError

    def _pokes(self) -> bool:
        raise NotImplementedError

    @property
    def _split_keys(self) -> frozenset[str]:
        """The keys of its values whose items other tasks are mapped over. A mapped task has instances instead."""
        is_split = self._expanded_keys and not (self._expansion or (self.task_group and self.task_group.mapped_group))
        return self._expanded_keys if is_split else frozenset()

    def _assigned_users(self) -> tuple[str, ...]:
        raise NotImplementedError

    def _marker(self) -> Marker | None:
        return None

    def _templated_values(self) -> list[Any]:
        raise NotImplementedError

    def _outputs_read(self) -> Iterator[TaskOutput]:
        yield from outputs_in(self._templated_values())
        if self._expansion:
            yield from self._expansion.outputs()

    def _follow_inputs(self) -> None:
        """Put the task downstream of those whose outputs it is given."""
        for output in self._outputs_read():
            self._add_upstream(output.operator)

    def _map_over(self, expansion: Expansion) -> None:
        if self.task_group and (group := self.task_group.mapped_group):
            raise NotImplementedError(
                f"Task {self.task_id!r} cannot be mapped, since its group {group.group_id!r} is mapped already"
            )
        self._expansion = expansion
        self._follow_inputs()
