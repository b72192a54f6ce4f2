"""`BaseOperator`, which every kind of task subclasses, and the mapped form of one."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import wraps
from types import MethodType
from typing import TYPE_CHECKING, Any, NoReturn, Self, Unpack

from rayflow.model.dag_spec import RETURN_KEY
from rayflow.sdk.code_analysis import keyword_parameters, mentions, uses_arguments
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.definitions.abstract_operator import Task, defaults_for
from rayflow.sdk.definitions.expansion import Expansion, KeywordSets, Product
from rayflow.sdk.definitions.options import OPTIONS, RENAMED, refuse_unknown
from rayflow.sdk.definitions.resources import REQUEST_OPTIONS
from rayflow.sdk.definitions.task_arguments import COMMON_PARAMETERS, TaskArguments, show_parameters
from rayflow.sdk.definitions.templating import Renderer, Templater
from rayflow.sdk.exceptions import (
    AirflowException,
    AirflowTaskTimeout,
    TaskDeferralError,
    TaskDeferralTimeout,
    TaskDeferred,
)
from rayflow.sdk.logs import LoggingMixin
from rayflow.sdk.triggers import BaseTrigger, StartTriggerArgs

if TYPE_CHECKING:
    from jinja2 import Environment

GROUP_ARGUMENTS = frozenset({"dag", "task_group", "default_args"})
# `provide_context` is from Airflow 1. The context is always provided.
COMMON = OPTIONS | GROUP_ARGUMENTS | {"task_id", "provide_context"}
# What `resume_execution` is given, in Airflow's words, when a wait has ended without an event.
FAIL, TRIGGER_TIMEOUT, EXECUTION_TIMEOUT = "__fail__", "Trigger timeout", "Execution timeout"


def _argument_names(init: Callable[..., None]) -> list[str]:
    """Return the names of a constructor's arguments, without `self`."""
    return [parameter.name for parameter in keyword_parameters(MethodType(init, object))]


def _rename(kwargs: dict[str, Any], known: frozenset[str]) -> None:
    for old in RENAMED.keys() & kwargs.keys():
        if old not in known and (RENAMED[old] in known or RENAMED[old] in COMMON):
            kwargs.setdefault(RENAMED[old], kwargs.pop(old))


def _taking_default_args(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap an operator's `__init__` so that it takes its missing arguments from `default_args`.

    Each `__init__` fills in its own arguments only, since it may itself pass the others to its base.
    """
    names = _argument_names(init)
    # Airflow hands every constructor the merged default_args, and some read them. Ours have no use for them.
    gets_default_args = not init.__module__.startswith("rayflow.") and bool(inspect.getfullargspec(init).varkw)

    @wraps(init)
    def wrapper(self: "BaseOperator", *args: Any, **kwargs: Any) -> None:
        outer = self._pending_default_args
        defaults = outer or {}
        if outer is None or not GROUP_ARGUMENTS.isdisjoint(kwargs):
            defaults = defaults | defaults_for(kwargs)
            _rename(defaults, self._own_arguments)
        _rename(kwargs, self._own_arguments)
        self._pending_default_args = defaults
        if defaults:
            for name in names[len(args) :]:
                if name in defaults:
                    kwargs.setdefault(name, defaults[name])
        if gets_default_args:
            kwargs["default_args"] = defaults
        init(self, *args, **kwargs)
        if outer is None:
            del self._pending_default_args
            if "upstream_task_ids" not in vars(self):
                raise TypeError(f"{type(self).__name__}.__init__ must call super().__init__(**kwargs)")
            self._follow_inputs()

    return wrapper


_BOOKKEEPING = frozenset({"task_group", "upstream_task_ids", "downstream_task_ids"})
_GIVEN_CONTEXT = frozenset({"execute", "poke", "choose_branch", "determine_kwargs"})


class BaseOperator(Task, Templater, LoggingMixin):
    """The base of every operator.

    Subclass it and write `execute`. `TaskOptions` lists the arguments that every operator takes.
    """

    template_fields_renderers: Mapping[str, str] = {}
    shallow_copy_attrs: Sequence[str] = ()
    ui_color = "#fff"
    ui_fgcolor = "#000"
    start_from_trigger = False
    start_trigger_args: StartTriggerArgs | None = None
    # The arguments that the class and its bases add to the common ones.
    _own_arguments: frozenset[str] = frozenset()
    # Set only while the operator is being constructed.
    _pending_default_args: dict[str, Any] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._own_arguments = frozenset().union(*(getattr(base, "_own_arguments", ()) for base in cls.__bases__))
        for mixin in cls.__mro__:
            # Cosmos keeps most of its operators' arguments in classes that are no operators.
            is_mixin = not (issubclass(mixin, BaseOperator) or issubclass(BaseOperator, mixin))
            if is_mixin and inspect.isfunction(init := vars(mixin).get("__init__")):
                cls._own_arguments |= set(_argument_names(init)) - COMMON
        if "__init__" in vars(cls):
            cls._own_arguments |= set(_argument_names(cls.__init__))
            cls.__init__ = _taking_default_args(cls.__init__)  # type: ignore[method-assign]
            if cls.__module__.startswith("rayflow."):
                # Airflow's repeat the arguments of their bases, all but those of this one.
                bases = cls.__mro__[1 : cls.__mro__.index(BaseOperator)]
                inits = (MethodType(vars(base)["__init__"], object) for base in bases if "__init__" in vars(base))
                show_parameters(cls.__init__, (one for init in inits for one in keyword_parameters(init)))
        if isinstance(cls.template_fields, str):
            cls.template_fields = (cls.template_fields,)

    @_taking_default_args
    def __init__(self, task_id: str, **options: Unpack[TaskArguments]) -> None:
        own = self._own_arguments
        if unknown := options.keys() - COMMON:
            refuse_unknown(self.operator_name, unknown, COMMON | own)
        # An operator with a `memory` argument of its own means something else by it.
        defaults = {
            k: v for k, v in (self._pending_default_args or {}).items() if not (k in REQUEST_OPTIONS and k in own)
        }
        self._take_common_arguments(task_id, options, defaults)
        super().__init__()

    show_parameters(__init__, COMMON_PARAMETERS)

    @classmethod
    def partial(cls, **kwargs: Any) -> "PartialOperator":
        """Fix the arguments that all the instances of a mapped task share."""
        return PartialOperator(cls, kwargs)

    def execute(self, context: Context) -> Any:
        raise NotImplementedError(f"{self.task_type} has no execute method")

    def pre_execute(self, context: Context) -> None:
        """Runs just before `execute`."""

    def post_execute(self, context: Context, result: Any = None) -> None:
        """Runs after `execute` has returned."""

    def on_kill(self) -> None:
        """Stop whatever `execute` started elsewhere. Runs when the attempt times out or is stopped."""

    def prepare_template(self) -> None:
        """Runs before the template fields are rendered."""

    def resolve_template_files(self) -> None:
        """Replace each template field that names a file by the file's text."""
        environment = self.get_template_env()

        def text_of(value: Any) -> Any:
            if isinstance(value, str) and value.endswith(tuple(self.template_ext)) and environment.loader:
                return environment.loader.get_source(environment, value)[0]
            return list(map(text_of, value)) if isinstance(value, list) else value

        for name in self.template_fields:
            setattr(self, name, text_of(getattr(self, name)))
        self.prepare_template()

    def set_xcomargs_dependencies(self) -> None:
        self._follow_inputs()

    def defer(
        self,
        *,
        trigger: BaseTrigger,
        method_name: str,
        kwargs: dict[str, Any] | None = None,
        timeout: timedelta | float | None = None,
    ) -> NoReturn:
        """Give up the worker. When the trigger fires, a new copy of the operator goes on in the named method."""
        raise TaskDeferred(trigger=trigger, method_name=method_name, kwargs=kwargs, timeout=timeout)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        if next_method != FAIL:
            return getattr(self, next_method)(context, **next_kwargs or {})
        error = (next_kwargs or {}).get("error")
        if error == EXECUTION_TIMEOUT:
            raise AirflowTaskTimeout(self._timeout_message())
        if error == TRIGGER_TIMEOUT:
            raise TaskDeferralTimeout(f"The trigger of task {self.task_id!r} did not fire within its timeout")
        raise TaskDeferralError(f"The trigger of task {self.task_id!r} failed: {error}")

    def get_template_env(self, dag: Any = None) -> "Environment":
        return (dag or self.dag).get_template_env()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        for name, value in vars(self).items():
            vars(twin)[name] = copy.copy(value) if name in self.shallow_copy_attrs else copy.deepcopy(value, memo)
        return twin

    @staticmethod
    def xcom_push(context: Context, key: str, value: Any) -> None:
        context["ti"].xcom_push(key, value)

    @staticmethod
    def xcom_pull(
        context: Context, task_ids: Any = None, dag_id: str | None = None, key: str = RETURN_KEY, **kwargs: Any
    ) -> Any:
        return context["ti"].xcom_pull(task_ids, dag_id, key, **kwargs)

    @classmethod
    def _sleeps_in_worker(cls, arguments: Mapping[str, Any]) -> bool:
        """Whether, with these arguments, it mostly waits for what other tasks may have to do."""
        return False

    @classmethod
    def _users_assigned_by(cls, arguments: Mapping[str, Any]) -> tuple[str, ...]:
        """Return the only users who may answer what it asks, with these arguments."""
        return ()

    def _assigned_users(self) -> tuple[str, ...]:
        return self._users_assigned_by(vars(self))

    def _rendering_task(self, context: Mapping[str, Any]) -> Task:
        return self

    def _pokes(self) -> bool:
        return self._sleeps_in_worker(vars(self))

    def _own_code(self) -> tuple[Any, ...]:
        return (type(self),)

    def _cache_key_parts(self, context: Context) -> dict[str, Any]:
        """Return what its result depends on once its fields are rendered, each by its name in the reason for a miss."""
        bases = (base for base in type(self).__mro__ if not base.__module__.startswith("rayflow."))
        members = [(name, getattr(member, "fget", member)) for base in bases for name, member in vars(base).items()]
        methods = [(name, inspect.unwrap(member).__code__) for name, member in members if inspect.isfunction(member)]
        mentioned = frozenset[str]().union(*(mentions(code).names for _, code in methods))
        own = {
            f"its field {name}": value
            for name, value in vars(self).items()
            if name in self._own_arguments
            or name in self.template_fields
            or name in mentioned
            or not (name in COMMON or name in _BOOKKEEPING or name.startswith("_"))
        }
        reads_context = any(name in _GIVEN_CONTEXT and uses_arguments(code) for name, code in methods)
        return {"its code": type(self), **own, "its run": context if reads_context else None}

    def _given_key_parts(self, context: Context) -> dict[str, Any]:
        """Return those of its key's parts that may differ between its attempts."""
        return self._cache_key_parts(context)

    def _timeout_message(self) -> str:
        return f"Task {self.task_id!r} ran past its execution_timeout of {self.execution_timeout}"

    def _templated_values(self) -> list[Any]:
        return [getattr(self, name, None) for name in self.template_fields]

    def _bind_to_attempt(self, context: Context) -> "BaseOperator":
        """Turn an attempt's copy of the task into the operator that it executes."""
        # Mapping a decorated function varies only its arguments, so its task maps itself.
        if self._expansion:
            renderer = Renderer(self, context)
            mapped = {name: renderer.unwrap(value) for name, value in self._expansion.item(context).items()}
            vars(self)["op_kwargs"] = {**vars(self)["op_kwargs"], **mapped}
        return self


class PartialOperator:
    def __init__(self, operator_class: type[BaseOperator], kwargs: dict[str, Any]) -> None:
        self._operator_class = operator_class
        self._kwargs = kwargs

    def expand(self, **mapped: Any) -> "MappedOperator":
        """Map the task, with one instance for each combination of the given lists."""
        return MappedOperator(self._operator_class, self._kwargs, Product(mapped, self._kwargs))

    def expand_kwargs(self, kwargs: Any, *, strict: bool = True) -> "MappedOperator":
        """Map the task, with one instance for each dict of arguments."""
        return MappedOperator(self._operator_class, self._kwargs, KeywordSets(kwargs, self._kwargs if strict else ()))


class MappedOperator(Task):
    """Stands for operators that are constructed only when their attempt knows its arguments."""

    _expansion: Expansion

    def __init__(self, operator_class: type[BaseOperator], kwargs: dict[str, Any], expansion: Expansion) -> None:
        self.operator_class = operator_class
        self.template_fields = operator_class.template_fields
        self.template_ext = operator_class.template_ext or ()
        self.custom_operator_name = operator_class.custom_operator_name
        self.runs_shell = operator_class.runs_shell
        # Links that a property chooses depend on arguments that are not known yet.
        if not hasattr(operator_class.operator_extra_links, "__get__"):
            self.operator_extra_links = operator_class.operator_extra_links
        own = operator_class._own_arguments
        kwargs, defaults = dict(kwargs), defaults_for(kwargs)
        _rename(kwargs, own)
        _rename(defaults, own)
        if "task_id" not in kwargs:
            raise TypeError(f"{self.operator_name}.partial() needs a task_id")
        if unknown := {*kwargs, *expansion.names} - COMMON - own:
            refuse_unknown(self.operator_name, unknown, COMMON | own)
        if fixed := sorted(set(expansion.names) - own - {"params"}):
            raise AirflowException(f"{fixed[0]} is the same for all the instances of a task: give it to partial()")

        def common(arguments: dict[str, Any]) -> dict[str, Any]:
            return {k: v for k, v in arguments.items() if k in COMMON and not (k in REQUEST_OPTIONS and k in own)}

        self._take_common_arguments(kwargs["task_id"], common(kwargs), common(defaults))
        self.partial_kwargs = {name: value for name, value in kwargs.items() if name not in GROUP_ARGUMENTS}
        self._default_args = {name: value for name, value in defaults.items() if name in own}
        self._map_over(expansion)

    @property
    def task_type(self) -> str:
        return self.operator_class.__name__

    ui_color = property(lambda self: self.operator_class.ui_color)
    ui_fgcolor = property(lambda self: self.operator_class.ui_fgcolor)
    template_fields_renderers = property(lambda self: self.operator_class.template_fields_renderers)

    def _pokes(self) -> bool:
        return self.operator_class._sleeps_in_worker(self._default_args | self.partial_kwargs)

    def _assigned_users(self) -> tuple[str, ...]:
        return self.operator_class._users_assigned_by(self._default_args | self.partial_kwargs)

    def _own_code(self) -> tuple[Any, ...]:
        return self.operator_class, self.partial_kwargs.get("python_callable")

    def _templated_values(self) -> list[Any]:
        return [self.partial_kwargs.get(name) for name in self.template_fields]

    def _bind_to_attempt(self, context: Context) -> BaseOperator:
        renderer = Renderer(self, context)
        mapped = renderer.resolve(self._expansion.item(context))
        arguments = self.partial_kwargs | mapped
        operator = self.operator_class(**arguments, default_args=self._default_args)
        for name in operator.template_fields:
            # The constructor may have built a template around a value that came from a task.
            value = getattr(operator, name, None)
            if isinstance(value, str) and not any(value is argument for argument in arguments.values()):
                setattr(operator, name, renderer.shield(value))
        # What the author set on the mapped task, also after making it, holds for each instance.
        not_shared = {"operator_class", "partial_kwargs", "template_fields", "_default_args", "_expansion", *mapped}
        not_shared |= self.operator_class._own_arguments - {"task_id"} | {"template_ext"}
        if "params" in not_shared - mapped.keys():
            not_shared.add("_own_params")  # It decides what they mean: an approval's are the fields of its form.
        vars(operator).update({name: value for name, value in vars(self).items() if name not in not_shared})
        if "params" in mapped:
            operator.params.update(mapped["params"])
        return operator
