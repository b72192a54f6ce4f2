"""`@task` and its variants, which make a function into a factory of tasks."""

import copy
import inspect
import re
from collections.abc import Callable, Mapping
from functools import cached_property, partial, update_wrapper
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Self, get_origin, is_typeddict, overload

from rayflow.operators.python import BranchPythonOperator, PythonOperator, ShortCircuitOperator
from rayflow.sdk.bases.operator import BaseOperator
from rayflow.sdk.bases.task_function import BaseTaskFunction
from rayflow.sdk.context.task_context import CONTEXT_NAMES, Context
from rayflow.sdk.definitions.abstract_operator import group_to_join
from rayflow.sdk.definitions.expansion import Expansion, KeywordSets, Product
from rayflow.sdk.definitions.task_arguments import COMMON_PARAMETERS, KEYWORD, show_parameters
from rayflow.sdk.definitions.xcom_arg import TaskOutput
from rayflow.sdk.exceptions import AirflowSkipException
from rayflow.sdk.logs import attempt_log
from rayflow.sdk.parameters import parameters_of
from rayflow.sdk.providers import task_decorator
from rayflow.sdk.runtime import running

if TYPE_CHECKING:
    from rayflow.sdk.children.futures import ChildFuture

Function = Callable[..., Any]
_DICT_ANNOTATION = re.compile(r"(\w+\.)*(dict|Dict|Mapping|MutableMapping|OrderedDict|defaultdict)(\[.*\])?")


class DecoratedOperator(PythonOperator):
    """The task of a decorated function."""

    custom_operator_name = "@task"

    def determine_kwargs(self, context: Context) -> dict[str, Any]:
        names, positional, _ = parameters_of(self.python_callable)
        found = {**super().determine_kwargs(context), **self.op_kwargs}
        for name in CONTEXT_NAMES.intersection(names[min(len(self.op_args), positional) :]).difference(found):
            # Such as `ds` in a run that has no logical date.
            if inspect.signature(self.python_callable).parameters[name].default is inspect.Parameter.empty:
                found[name] = None
        return found


class DecoratedBranch(DecoratedOperator, BranchPythonOperator):
    custom_operator_name = "@task.branch"


class DecoratedShortCircuit(DecoratedOperator, ShortCircuitOperator):
    custom_operator_name = "@task.short_circuit"


def _returns_dict(function: Function) -> bool:
    annotation = getattr(function, "__annotations__", {}).get("return")
    if isinstance(annotation, str):
        # Not evaluated, since it may name what is imported only for type checkers.
        if _DICT_ANNOTATION.fullmatch(annotation):
            return True
        annotation = getattr(inspect.unwrap(function), "__globals__", {}).get(annotation)
    kind = get_origin(annotation) or annotation
    return is_typeddict(kind) or (isinstance(kind, type) and issubclass(kind, Mapping))


class TaskFunction(BaseTaskFunction):
    """A decorated function. Calling it adds a task to the DAG, and gives that task's output."""

    def __init__(self, function: Function, operator_class: type[BaseOperator], options: dict[str, Any]) -> None:
        if not callable(function) or isinstance(function, TaskFunction):
            raise TypeError(f"@task goes on a plain function, not on {function!r}. To name the task, pass task_id=")
        update_wrapper(self, function, updated=())
        self.function = function
        self.operator_class = operator_class
        self.kwargs = options
        self._fixed: dict[str, Any] = {}
        self._finish: Callable[[BaseOperator], object] | None = None

    def __repr__(self) -> str:
        return f"<@task {getattr(self.function, '__name__', self.function)}>"

    def __call__(self, *args: Any, **kwargs: Any) -> TaskOutput:
        kwargs = self._fixed | kwargs
        self._check_arguments(args, kwargs, complete=True)
        operator = self._new_task(args, kwargs)
        if running and not operator.has_dag():
            attempt_log.warning("Calling %r inside a task runs nothing. Use its submit() or its function.", self)
        return operator.output

    def submit(self, /, *args: Any, **kwargs: Any) -> "ChildFuture":
        """Inside a running task: start a child task instance that calls the function, and return its future."""
        from rayflow.sdk.children.parent import submit

        if issubclass(self.operator_class, BranchPythonOperator | ShortCircuitOperator):
            raise TypeError(f"{self!r} cannot be submitted, since a child task has no tasks after it to skip")
        kwargs = self._fixed | kwargs
        self._check_arguments(args, kwargs, complete=True)
        return submit(self, args, kwargs)

    def override(self, **options: Any) -> Self:
        """Return the same function, with other task options."""
        return self._changed(kwargs=self.kwargs | options)

    def partial(self, **kwargs: Any) -> Self:
        """Fix the arguments that all the instances of a mapped task share."""
        self._check_arguments((), kwargs, complete=False)
        return self._changed(_fixed=self._fixed | kwargs)

    def expand(self, **mapped: Any) -> TaskOutput:
        """Map the task, with one instance for each combination of the given lists."""
        expansion = Product(mapped, self._fixed)
        self._check_arguments((), self._fixed | mapped, complete=True)
        return self._expand(expansion)

    def expand_kwargs(self, kwargs: Any, *, strict: bool = True) -> TaskOutput:
        """Map the task, with one instance for each dict of arguments."""
        return self._expand(KeywordSets(kwargs, self._fixed if strict else ()))

    def _changed(self, **attributes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(attributes)
        return changed

    def _expand(self, expansion: Expansion) -> TaskOutput:
        operator = self._new_task((), dict(self._fixed))
        operator._map_over(expansion)
        return operator.output

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def _check_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, complete: bool) -> None:
        names, positional, _ = parameters_of(self.function)
        unfilled = names[min(len(args), positional) :]
        if len(args) <= positional and kwargs.keys() == set(unfilled):
            return
        from_context = dict.fromkeys(CONTEXT_NAMES.intersection(unfilled))
        try:
            (self._signature.bind if complete else self._signature.bind_partial)(*args, **from_context | kwargs)
        except TypeError as error:
            raise TypeError(f"The task {self.function.__name__}(): {error}") from None

    def _new_task(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BaseOperator:
        options = dict(self.kwargs)
        task_id = options.pop("task_id", None) or self.function.__name__
        if group := group_to_join(options):
            task_id = group.unused_child_id(task_id)
        if options.get("multiple_outputs") is None and _returns_dict(self.function):
            options["multiple_outputs"] = True
        operator = self.operator_class(
            task_id=task_id, python_callable=self.function, op_args=args, op_kwargs=kwargs, **options
        )
        operator.doc_md = operator.doc_md or operator.doc or self.function.__doc__
        if self._finish:
            self._finish(operator)
        return operator


def task_decorator_factory(
    python_callable: Function | None = None, *, decorated_operator_class: type[BaseOperator], **options: Any
) -> Any:
    if python_callable is None:
        return partial(TaskFunction, operator_class=decorated_operator_class, options=options)
    return TaskFunction(python_callable, decorated_operator_class, options)


# Imported when they are used.
VARIANTS = {
    "python": "decorators:DecoratedOperator",
    "branch": "decorators:DecoratedBranch",
    "short_circuit": "decorators:DecoratedShortCircuit",
    "bash": "bash:DecoratedBash",
    "sensor": "sensors.basic:DecoratedSensor",
    "virtualenv": "virtualenv:DecoratedVirtualenv",
    "branch_virtualenv": "virtualenv:DecoratedBranchVirtualenv",
    "external_python": "virtualenv:DecoratedExternalPython",
    "branch_external_python": "virtualenv:DecoratedBranchExternalPython",
}
# Which provider package has each of the best-known others.
PROVIDED = {
    "docker": "docker",
    "kubernetes": "cncf-kubernetes",
    "kubernetes_cmd": "cncf-kubernetes",
    "pyspark": "apache-spark",
    "sftp_sensor": "sftp",
    "snowpark": "snowflake",
    "sql": "common-sql",
}


class TaskDecorator:
    """`@task`, with `@task.branch`, `@task.bash` and the rest as its attributes."""

    def __init__(self, operator_class: type[BaseOperator] = DecoratedOperator, **options: Any) -> None:
        self._operator_class = operator_class
        self._options = options

    @overload
    def __call__(self, python_callable: Function, **options: Any) -> TaskFunction: ...
    @overload
    def __call__(self, **options: Any) -> Callable[[Function], TaskFunction]: ...
    def __call__(self, python_callable: Function | None = None, **options: Any) -> Any:
        options = self._options | options
        return task_decorator_factory(python_callable, decorated_operator_class=self._operator_class, **options)

    def __getattr__(self, name: str) -> Any:
        if name in VARIANTS:
            return TaskDecorator(resolve_name(f"rayflow.operators.{VARIANTS[name]}"), **self._options)
        if not name.startswith("_") and (provided := task_decorator(name)):
            return partial(provided, **self._options)
        if name in PROVIDED:
            raise AttributeError(f"For @task.{name}, install the package apache-airflow-providers-{PROVIDED[name]}")
        raise AttributeError(
            f"Neither Rayflow nor an installed provider has @task.{name}. "
            f"Rayflow has {', '.join(VARIANTS)}, run_if and skip_if"
        )

    @staticmethod
    def skip_if(condition: Function, skip_message: str | None = None) -> Callable[[TaskFunction], TaskFunction]:
        """Skip the task when `condition(context)` is true. It goes above `@task`."""

        def decorate(function: TaskFunction) -> TaskFunction:
            if not isinstance(function, TaskFunction):
                raise TypeError("@task.run_if and @task.skip_if go above @task")
            earlier = function.kwargs.get("pre_execute")

            def check(context: Context) -> None:
                if earlier:
                    earlier(context)
                if condition(context):
                    raise AirflowSkipException(skip_message or "its condition rules it out")

            return function.override(pre_execute=check)

        return decorate

    @staticmethod
    def run_if(condition: Function, skip_message: str | None = None) -> Callable[[TaskFunction], TaskFunction]:
        """Skip the task unless `condition(context)` is true. It goes above `@task`."""
        return TaskDecorator.skip_if(lambda context: not condition(context), skip_message)


show_parameters(TaskDecorator.__call__, [inspect.Parameter("task_id", KEYWORD, default=None), *COMMON_PARAMETERS])
task = TaskDecorator()


def _finishing(function: Function, finish: Callable[[BaseOperator], object]) -> TaskFunction:
    if hasattr(function, "expand") and not isinstance(function, TaskFunction):
        raise TypeError("A task group cannot be a setup or a teardown")
    return (function if isinstance(function, TaskFunction) else task(function))._changed(_finish=finish)


def setup(function: Function) -> TaskFunction:
    return _finishing(function, BaseOperator.as_setup)


def teardown(function: Function | None = None, *, on_failure_fail_dagrun: bool = False) -> Any:
    if function is None:
        return partial(teardown, on_failure_fail_dagrun=on_failure_fail_dagrun)
    return _finishing(function, partial(BaseOperator.as_teardown, on_failure_fail_dagrun=on_failure_fail_dagrun))
