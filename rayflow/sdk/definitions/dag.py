"""`DAG` and `@dag`."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from datetime import datetime, timedelta, tzinfo
from functools import cached_property, partial, wraps
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Never, ParamSpec, Self, TypeVar, cast, overload

from rayflow.model.bundles import BundleOptions
from rayflow.model.dag_spec import Extensions
from rayflow.model.states import RunType
from rayflow.sdk import dag_extensions, timezone
from rayflow.sdk.definitions import definition_context
from rayflow.sdk.definitions.abstract_operator import Task
from rayflow.sdk.definitions.assets import BaseAsset, split_schedule
from rayflow.sdk.definitions.dag_history import DagHistory
from rayflow.sdk.definitions.edges import Linkables, linkables
from rayflow.sdk.definitions.options import (
    Callbacks,
    as_list,
    check_id,
    converted,
    duration,
    refuse_unknown,
    whole_number,
)
from rayflow.sdk.definitions.params import DagParam, Param, ParamsDict
from rayflow.sdk.definitions.task_group import TaskGroup
from rayflow.sdk.exceptions import (
    AirflowDagCycleException,
    AirflowException,
    DuplicateTaskIdFound,
    TaskNotFound,
)
from rayflow.sdk.logs import LoggingMixin
from rayflow.sdk.placeholders import NOTSET
from rayflow.sdk.unsupported import refuse_unsupported
from rayflow.settings import settings

if TYPE_CHECKING:
    from jinja2 import Environment

    from rayflow.timetables import Timetable

Other = TypeVar("Other", bound=Linkables)
Arguments = ParamSpec("Arguments")
Factory = Callable[..., Any]

AIRFLOW_MAX_ACTIVE_TASKS = 16
DAILY = timedelta(days=1)
_NUMBERED = re.compile(r"(.+)__(\d+)")


def _run_types(value: Any) -> tuple[RunType, ...]:
    if unknown := [kind for kind in as_list(value) if kind not in list(RunType)]:
        raise ValueError(f"must be among {', '.join(RunType)}, not {unknown[0]!r}")
    return tuple(sorted(map(RunType, as_list(value))))


class DAG(DagHistory, LoggingMixin):
    """Tasks, the dependencies between them, and when they run. The arguments are Airflow's."""

    # The Airflow release that the class was imported as, if any.
    imported_as: ClassVar[Literal[2, 3] | None] = None
    # Why its release is only a guess.
    _undecided: str | None = None
    _extensions = Extensions()
    # Its own start date, or else that of its default_args.
    _given_start: datetime | None = None

    def __init__(
        self,
        dag_id: str,
        description: str | None = None,
        schedule: Any = NOTSET,
        *,
        start_date: datetime | None = None,
        end_date: datetime | None = None,
        catchup: bool | None = None,
        default_args: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        max_active_runs: int | None = None,
        max_active_tasks: int | None = None,
        dagrun_timeout: timedelta | None = None,
        deadline: Any = None,
        max_consecutive_failed_dag_runs: int = 0,
        allowed_run_types: str | Iterable[str] | None = None,
        rerun_with_latest_version: bool | None = None,
        fail_fast: bool = False,
        on_success_callback: Callbacks = None,
        on_failure_callback: Callbacks = None,
        template_searchpath: str | Iterable[str] | None = None,
        template_undefined: type | None = None,
        user_defined_macros: Mapping[str, Any] | None = None,
        user_defined_filters: Mapping[str, Any] | None = None,
        jinja_environment_kwargs: Mapping[str, Any] | None = None,
        render_template_as_native_obj: bool = False,
        is_paused_upon_creation: bool | None = None,
        tags: Collection[str] | None = None,
        doc_md: str | None = None,
        dag_display_name: str | None = None,
        owner_links: Mapping[str, str] | None = None,
        auto_register: bool = True,
        access_control: Mapping[str, Any] | None = None,
        sla_miss_callback: Callbacks = None,
        disable_bundle_versioning: bool = False,
        **unknown: Never,
    ) -> None:
        owner = f"DAG {dag_id!r}"
        if unknown:
            refuse_unknown("DAG", unknown, inspect.signature(DAG).parameters)
        self.access_control, self.sla_miss_callback = access_control, sla_miss_callback
        self.disable_bundle_versioning = disable_bundle_versioning
        refuse_unsupported(owner, vars(self))
        if isinstance(catchup, str):
            raise TypeError(f"{owner}: catchup must be True or False, not the text {catchup!r}")
        if isinstance(tags, str):
            raise TypeError(f"{owner}: tags must be a list of strings, such as [{tags!r}]")

        self.dag_id = check_id("DAG id", dag_id)
        self._defined_at = definition_context.author_location()
        self.fileloc = str(definition_context.loading.file) if definition_context.loading else self._defined_at[0]
        source = definition_context.loading or definition_context.ambient
        self.import_paths = source.import_paths if source else ()
        self._code = definition_context.loading.code if definition_context.loading else nullcontext()
        self.airflow_version = self._expected_airflow_version(source)
        self.default_args = dict(default_args or {})
        self.params = ParamsDict(params)
        self.params.update(self.default_args.pop("params", None) or {})

        # In Airflow 2 a date in default_args is only the tasks' default, so a task may have an earlier one.
        # One that is given as text becomes the DAG's too.
        default_start = self.default_args.get("start_date")
        is_for_tasks = self.airflow_version == 2 and not start_date and not isinstance(default_start, str)
        start_date = start_date or default_start
        self._zone = getattr(converted(owner, "start_date", timezone.as_moment, start_date), "tzinfo", None)
        self._given_start = self._in_utc(owner, "start_date", start_date)
        is_naive = isinstance(start_date, datetime) and not start_date.tzinfo
        if self.airflow_version == 2 and is_naive and isinstance(default_start, datetime):
            # There a date without a zone leaves the DAG's zone to that of default_args.
            self._zone = default_start.tzinfo or self._zone
        self.start_date: datetime | None = None if is_for_tasks else self._given_start
        self.end_date: datetime | None = self._in_utc(owner, "end_date", end_date)
        # In Airflow 2 a DAG that names no schedule is daily, once it or one of its tasks has a start date.
        self._names_schedule = schedule is not NOTSET
        self._daily_by_default = schedule is NOTSET and self.airflow_version == 2
        if schedule is NOTSET or (isinstance(schedule, list) and not schedule):
            schedule = DAILY if self._daily_by_default and start_date else None
        self.schedule = schedule
        self._asked_for_catchup = bool(catchup)
        by_default = settings().scheduler.catchup_by_default
        self._knows_catchup = catchup is not None or by_default is not None
        by_default = self.airflow_version != 3 if by_default is None else by_default
        self.catchup = by_default if catchup is None else bool(catchup)

        core = settings().core
        default_tasks = core.max_active_tasks_per_dag or (AIRFLOW_MAX_ACTIVE_TASKS if self.airflow_version else None)
        self.max_active_runs = core.max_active_runs_per_dag if max_active_runs is None else max_active_runs
        self.max_active_tasks = default_tasks if max_active_tasks is None else max_active_tasks
        for name in ("max_active_runs", "max_active_tasks"):
            setattr(self, name, converted(owner, name, whole_number(0), getattr(self, name)))
        self.dagrun_timeout: timedelta | None = converted(owner, "dagrun_timeout", duration, dagrun_timeout)
        self.deadline = as_list(deadline)
        most_failures = converted(
            owner, "max_consecutive_failed_dag_runs", whole_number(0), max_consecutive_failed_dag_runs
        )
        self.max_consecutive_failed_dag_runs: int = most_failures or 0
        self.allowed_run_types = converted(owner, "allowed_run_types", _run_types, allowed_run_types or None)
        self.rerun_with_latest_version = rerun_with_latest_version
        self.fail_fast = fail_fast
        self.on_success_callback = on_success_callback
        self.on_failure_callback = on_failure_callback

        self.template_searchpath = [str(path) for path in as_list(template_searchpath)]
        self.template_undefined = template_undefined
        self.user_defined_macros = user_defined_macros
        self.user_defined_filters = user_defined_filters
        self.jinja_environment_kwargs = jinja_environment_kwargs
        self.render_template_as_native_obj = render_template_as_native_obj
        self.environments: dict[str, Environment] = {}

        self.description = description
        self.is_paused_upon_creation = is_paused_upon_creation
        self.tags = list(tags or ()) if self.airflow_version == 2 else set(tags or ())
        self.doc_md = doc_md
        self.dag_display_name = dag_display_name or dag_id
        self.owner_links = dict(owner_links or {})
        self.auto_register = auto_register

        self.task_dict: dict[str, Task] = {}
        self.task_group_dict: dict[str, TaskGroup] = {}
        self.edge_labels: dict[tuple[str, str], str] = {}
        self._last_numbers: dict[str, int] = {}
        self.task_group = TaskGroup(None, dag=self)

    def _expected_airflow_version(self, source: definition_context.Loading | None) -> Literal[2, 3] | None:
        marked = any(
            frame.f_globals.get(definition_context.AIRFLOW_3_MARK) for frame in definition_context.author_frames()
        )
        if not (by_imports := 3 if marked else self.imported_as):
            return None
        options = source.reading() if source else BundleOptions()
        decided = options.airflow_exceptions.get(self.dag_id) or options.airflow_version
        if not (decided := decided or settings().core.airflow_version):
            self._undecided = options.undecided
        return decided or by_imports

    def _why_undecided(self) -> str | None:
        """Say why it must start no runs, if its dates would differ in the Airflow release that it may be for."""
        if self._undecided is None:
            return None
        from rayflow.timetables import OnceTimetable, to_spec

        has_start = bool(self._given_start or self.start_date or any(task.start_date for task in self.tasks))
        is_periodic = self.timetable.can_be_scheduled and not isinstance(self.timetable, OnceTimetable)
        if not self._names_schedule:
            difference = has_start and "runs it daily and Airflow 3 only when triggered"
        elif to_spec(self._timetable_in(2)) != to_spec(self._timetable_in(3)):
            difference = "dates each run one interval earlier than Airflow 3"
        else:
            difference = has_start and is_periodic and not self._knows_catchup and "catches up and Airflow 3 does not"
        if not difference:
            return None
        return (
            f"The DAG {self.dag_id!r} starts no runs until it is known which Airflow its folder is for, "
            f"since Airflow 2 {difference}. {self._undecided}."
        )

    def _in_utc(self, owner: str, name: str, value: Any) -> datetime | None:
        # Airflow reads a datetime without a zone in the default one, and not in the DAG's.
        zone = None if self.airflow_version and isinstance(value, datetime) else self._zone
        moment = converted(owner, name, partial(timezone.as_moment, tz=zone), value)
        return None if moment is None else timezone.convert_to_utc(moment)

    def __enter__(self) -> Self:
        self.task_group.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self.task_group.__exit__()
        if definition_context.loading and self.auto_register:
            definition_context.loading.register(self)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<DAG: {self.dag_id}>"

    def __rshift__(self, tasks: Other) -> Other:
        """Add tasks, as Airflow 1 did."""
        self.add_tasks(task for item in linkables(tasks) for task in item.roots)
        return tasks

    @property
    def timezone(self) -> tzinfo:
        return self._zone or timezone.default_timezone()

    @cached_property
    def timetable(self) -> "Timetable":
        """The timetable of its schedule. It is built at first use, since a worker seldom needs it."""
        return self._timetable_in(self.airflow_version)

    def _timetable_in(self, airflow_version: int | None) -> "Timetable":
        from rayflow.timetables import NullTimetable, from_schedule
        from rayflow.timetables.ticks import NoMatchingDate

        cron, delta = (
            airflow_version != 3 if chosen is None else chosen
            for chosen in (
                settings().scheduler.create_cron_data_intervals,
                settings().scheduler.create_delta_data_intervals,
            )
        )
        by_time = split_schedule(self.schedule)[0]
        try:
            return from_schedule(by_time, self.timezone, cron_data_intervals=cron, delta_data_intervals=delta)
        except NoMatchingDate:
            if not airflow_version:
                raise
            # Airflow loads such a DAG and never schedules it, which some count on.
            return NullTimetable()

    @property
    def asset_condition(self) -> BaseAsset | None:
        return split_schedule(self.schedule)[1]

    @property
    def folder(self) -> str:
        return str(Path(self.fileloc).parent)

    @property
    def relative_fileloc(self) -> str:
        return self.fileloc.removeprefix(f"{self.import_paths[0]}/") if self.import_paths else self.fileloc

    @property
    def tasks(self) -> list[Task]:
        return list(self.task_dict.values())

    @property
    def task_ids(self) -> list[str]:
        return list(self.task_dict)

    @property
    def roots(self) -> list[Task]:
        return [task for task in self.tasks if not task.upstream_task_ids]

    @property
    def leaves(self) -> list[Task]:
        return [task for task in self.tasks if not task.downstream_task_ids]

    @property
    def owner(self) -> str:
        return ", ".join(sorted({task.owner for task in self.tasks}))

    @property
    def safe_dag_id(self) -> str:
        return self.dag_id.replace(".", "__dot__")

    @property
    def task(self) -> Any:
        """`@dag.task`, for tasks that are made outside a `with` block."""
        return dag_extensions.task_decorator(self)

    @property
    def teardowns(self) -> list[Task]:
        return [task for task in self.tasks if task.is_teardown]

    def has_task(self, task_id: str) -> bool:
        return task_id in self.task_dict

    @property
    def edge_info(self) -> dict[str, dict[str, dict[str, str]]]:
        """The labels of edges, by upstream and then by downstream task."""
        found: dict[str, dict[str, dict[str, str]]] = {}
        for (upstream, downstream), label in self.edge_labels.items():
            found.setdefault(upstream, {})[downstream] = {"label": label}
        return found

    def get_edge_info(self, upstream_task_id: str, downstream_task_id: str) -> dict[str, str]:
        label = self.edge_labels.get((upstream_task_id, downstream_task_id))
        return {} if label is None else {"label": label}

    def set_edge_info(self, upstream_task_id: str, downstream_task_id: str, info: Mapping[str, str]) -> None:
        self.edge_labels[upstream_task_id, downstream_task_id] = info["label"]

    def has_task_group(self, task_group_id: str) -> bool:
        return task_group_id in self.task_group_dict

    def get_task(self, task_id: str) -> Task:
        if task_id not in self.task_dict:
            raise TaskNotFound(f"DAG {self.dag_id!r} has no task {task_id!r}")
        return self.task_dict[task_id]

    def _owner_of(self, task_id: str) -> Task:
        """Return the task that has this id, or that this child task descends from."""
        name = task_id
        while name and name not in self.task_dict:
            name = name.rpartition(".")[0]
        if not name:
            raise TaskNotFound(f"The DAG {self.dag_id!r} no longer has the task that submitted {task_id!r}")
        return self.task_dict[name]

    def add_task(self, task: Task) -> None:
        if task.get_dag() is None:
            definition_context.current_group(self).add(task)
        elif task.dag is not self:
            raise AirflowException(f"Task {task.task_id!r} is in DAG {task.dag_id!r}, so it cannot join {self!r} too")

    def add_tasks(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            self.add_task(task)

    def set_dependency(self, upstream_task_id: str, downstream_task_id: str) -> None:
        self.get_task(upstream_task_id).set_downstream(self.get_task(downstream_task_id))

    def param(self, name: str, default: Any = NOTSET) -> DagParam:
        if default is not NOTSET:
            self.params[name] = default
        elif name not in self.params:
            self.params[name] = Param()
        return DagParam(name)

    def get_template_env(self, *, force_sandboxed: bool = False) -> "Environment":
        from rayflow.sdk.definitions.jinja import new_environment

        return new_environment(self, "native" if self.render_template_as_native_obj and not force_sandboxed else "text")

    def topological_sort(self) -> list[Task]:
        """Return the tasks: upstream tasks first, in an order that depends on nothing but the file."""
        sorter = TopologicalSorter(dict.fromkeys(self.task_dict, ()))
        for task_id, task in self.task_dict.items():
            sorter.add(task_id, *sorted(task.upstream_task_ids))
        try:
            return [self.task_dict[task_id] for task_id in sorter.static_order()]
        except CycleError as error:
            cycle = error.args[1]
            shown = cycle if len(cycle) < 12 else [*cycle[:5], "...", *cycle[-5:]]
            failure = AirflowDagCycleException(f"DAG {self.dag_id!r} has a cycle: {' >> '.join(shown)}")
            raise definition_context.with_location(failure, self.task_dict[cycle[0]]._defined_at) from None

    def check_cycle(self) -> None:
        self.topological_sort()

    def test(
        self,
        logical_date: datetime | None = NOTSET,
        run_conf: dict[str, Any] | None = None,
        conn_file_path: str | None = None,
        variable_file_path: str | None = None,
        *,
        execution_date: datetime | None = None,
        mark_success_pattern: str | re.Pattern[str] | None = None,
    ) -> Any:
        """Run the DAG once in this process, where a debugger can follow it, and return the finished run."""
        from rayflow.model.api.file_formats import FileFormat
        from rayflow.sdk.secrets.secret_files import read_connections, read_variables

        if logical_date is NOTSET:
            logical_date = execution_date or timezone.utcnow()
        variables = read_variables(Path(variable_file_path), FileFormat.ENV) if variable_file_path else {}
        with self._code, definition_context.fresh_context(definition_context.loading):
            return dag_extensions.run_test(
                self,
                logical_date=logical_date and timezone.convert_to_utc(logical_date),
                conf=run_conf or {},
                mark_success_pattern=mark_success_pattern,
                variables={key: entry.value for key, entry in variables.items()},
                connections=read_connections(Path(conn_file_path), FileFormat.ENV) if conn_file_path else {},
            )

    def register(self, task: Task) -> None:
        """Add a task, for the group that it joins."""
        self.claim_id(task.task_id)
        self.task_dict[task.task_id] = task
        owner = f"Task {task.task_id!r}"
        for name, narrower in (("start_date", max), ("end_date", min)):
            own = self._in_utc(owner, name, getattr(task, name)) if name in vars(task) else None
            if dates := [date for date in (own, getattr(self, name)) if date]:
                setattr(task, name, narrower(dates))
        if self._daily_by_default and task.start_date:
            self.schedule = self.schedule or DAILY
        if definition_context.setups:
            definition_context.setups[-1].add_task(task)

    def claim_id(self, node_id: str) -> None:
        """Take an id, or raise if a task or a group has it."""
        if node_id in self.task_dict or node_id in self.task_group_dict:
            raise DuplicateTaskIdFound(f"DAG {self.dag_id!r} already has a task or group with the id {node_id!r}")
        if "__" in node_id and (numbered := _NUMBERED.fullmatch(node_id)):
            self._last_numbers[numbered[1]] = max(int(numbered[2]), self._last_numbers.get(numbered[1], 0))

    def unused_id(self, wanted: str, counting_on_from: str = "") -> str:
        """Return the wanted id, with a number if it is taken.

        The second `load` is `load__1`. Airflow numbers a nested group after its namesakes at the top level too.
        """
        if wanted not in self.task_dict and wanted not in self.task_group_dict:
            return wanted
        stem = numbered[1] if (numbered := _NUMBERED.fullmatch(wanted)) else wanted
        return f"{stem}__{max(self._last_numbers.get(name, 0) for name in (stem, counting_on_from)) + 1}"

    @classmethod
    def decorator(cls, dag_id: Any = "", *args: Any, **options: Any) -> Any:
        """`@dag`: calling the function makes the DAG, and the function's arguments become its params."""
        if callable(dag_id):
            return cls.decorator("", *args, **options)(dag_id)

        def decorate(function: Callable[..., Any]) -> Callable[..., DAG]:
            @wraps(function)
            def make(*call_args: Any, **call_kwargs: Any) -> DAG:
                arguments = inspect.signature(function).bind(*call_args, **call_kwargs)
                arguments.apply_defaults()
                keywords = {}
                with cls(dag_id or function.__name__, *args, **options) as made:
                    made.doc_md = made.doc_md or function.__doc__
                    for name, parameter in arguments.signature.parameters.items():
                        value = arguments.arguments[name]
                        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                            arguments.arguments[name] = made.param(name, value)
                        elif made.airflow_version:
                            # Airflow makes a param of `*args` and `**kwargs` too, and hands both over as keywords.
                            whole = made.param(name, list(value) if isinstance(value, tuple) else value)
                            keywords[name] = whole
                            del arguments.arguments[name]
                    function(*arguments.args, **arguments.kwargs, **keywords)
                return made

            return make

        return decorate


class DagDecorator(Generic[Arguments]):
    """`@dag`, which takes the arguments of a DAG class and shows them in its signature."""

    def __init__(self, dag_class: Callable[Arguments, DAG]) -> None:
        self._dag_class = cast(type[DAG], dag_class)

    @overload
    def __call__(self, function: Factory, /) -> Callable[..., DAG]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(
        self, *args: Arguments.args, **options: Arguments.kwargs
    ) -> Callable[[Factory], Callable[..., DAG]]: ...
    @overload
    def __call__(self, **options: Any) -> Callable[[Factory], Callable[..., DAG]]: ...
    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._dag_class.decorator(*args, **options)

    @property
    def __signature__(self) -> inspect.Signature:
        dag_id, *rest = inspect.signature(self._dag_class).parameters.values()
        return inspect.Signature([dag_id.replace(default=""), *rest])


dag = DagDecorator(DAG)
