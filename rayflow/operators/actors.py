"""`@actor`: a class whose instances stay loaded in warm replicas, and whose methods are tasks."""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from types import MethodType
from typing import Any, overload

from rayflow.model.resources import Replicas
from rayflow.operators.decorators import DecoratedOperator, TaskFunction
from rayflow.sdk.cache.history import History, Remembered, SharesHistory
from rayflow.sdk.context.task_context import Context
from rayflow.sdk.definitions.expansion import GroupArgument
from rayflow.sdk.definitions.resources import seconds
from rayflow.sdk.definitions.task_copies import own_copy
from rayflow.sdk.definitions.templating import Renderer, has_markers, strings_in
from rayflow.sdk.definitions.xcom_arg import outputs_in, resolvables_in
from rayflow.sdk.files.local_copies import building_instance
from rayflow.sdk.values.encoding import encode_whole

# By the key of its replicas: what an instance was built from, and the instance.
_loaded: dict[str, tuple[object, Any]] = {}
# By that key too: the class, and what its calls have read.
_histories: dict[str, tuple[type, History]] = {}


@dataclass(frozen=True)
class ActorClass:
    """A class under `@actor`. Calling it builds nothing yet, and gives the actor whose methods make tasks."""

    cls: type
    replicas: int
    idle_timeout: float
    options: Mapping[str, Any]

    def __call__(self, *args: Any, **kwargs: Any) -> "Actor":
        try:
            inspect.signature(self.cls).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"The actor {self.cls.__name__}(): {error}") from None
        return Actor(self, args, kwargs)

    def override(self, **options: Any) -> "ActorClass":
        """Return the same class, with other options."""
        settings = {"replicas": self.replicas, "idle_timeout": self.idle_timeout, **self.options, **options}
        overridden: ActorClass = actor(self.cls, **settings)
        return overridden


class Actor:
    def __init__(self, of: ActorClass, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._of, self._arguments = of, (args, kwargs)
        outputs, unknowns = list(outputs_in(self._arguments)), list(resolvables_in(self._arguments))
        self._has_outputs = bool(outputs)
        self._varies_by_run = bool(unknowns) or any(map(has_markers, strings_in(self._arguments)))
        self._varies_by_index = any(isinstance(one, GroupArgument) for one in unknowns) or any(
            output.operator.task_group and output.operator.task_group.mapped_group for output in outputs
        )
        given = [output.ref for output in outputs] if outputs or self._varies_by_index else encode_whole((args, kwargs))
        identity = (of.cls.__module__, of.cls.__qualname__, given)
        self._key = f"{of.cls.__name__}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}"

    def __deepcopy__(self, memo: object) -> "Actor":
        return self

    def __getattr__(self, name: str) -> TaskFunction:
        if name.startswith("_"):  # Pickle asks for such names before the actor has its class.
            raise AttributeError(f"An actor has no public method {name!r}")
        if not inspect.isfunction(method := inspect.getattr_static(self._of.cls, name, None)):
            raise AttributeError(f"The actor {self._of.cls.__name__} has no public method {name!r}")
        replicas = Replicas(self._key, self._of.replicas, self._of.idle_timeout)
        return TaskFunction(MethodType(method, self), ActorMethod, {**self._of.options, "replicas": replicas})

    def _methods(self) -> list[Callable[..., Any]]:
        """Return the functions that can be called as tasks."""
        members = inspect.getmembers_static(self._of.cls, inspect.isfunction)
        return [method for name, method in members if not name.startswith("_")]

    def _instance(self, task: "ActorMethod", context: Context) -> Any:
        # Each `dag.test()` has its own runtime, and with it its own values and files.
        source = self._of.cls, context.dag_run.runtime, self._source(task, context)
        if self._key not in _loaded or _loaded[self._key][0] != source:
            _loaded.pop(self._key, None)  # First, so that two models are never in memory together.
            with building_instance(self._key):
                args, kwargs = self._rendered(task, context)
                _loaded[self._key] = source, self._of.cls(*args, **kwargs)
        return _loaded[self._key][1]

    def _source(self, task: "ActorMethod", context: Context) -> object:
        """Return something that differs whenever the constructor's arguments do."""
        if not self._has_outputs:
            return self._varies_by_run and encode_whole(self._rendered(task, context))
        # What tasks returned may be large, so it is not loaded just to be compared.
        run, group = context.dag_run.info, task.task_group and task.task_group.mapped_group
        return run.id, run.clear_number, id(self), context.ti.map_index if group and self._varies_by_index else None

    def _rendered(self, task: "ActorMethod", context: Context) -> Any:
        return Renderer(task, context).render(own_copy(self._arguments))


class ActorMethod(DecoratedOperator, SharesHistory):
    custom_operator_name = "@actor"

    @property
    def _actor(self) -> Actor:
        found: Actor = self.python_callable.__self__  # type: ignore[attr-defined]
        return found

    def _templated_values(self) -> list[Any]:
        return [*super()._templated_values(), self._actor._arguments]

    def _own_code(self) -> tuple[Any, ...]:
        return (self._actor._of.cls,)

    def _cache_key_parts(self, context: Context) -> dict[str, Any]:
        code = self._actor._of.cls, self.python_callable.__name__, type(self)
        source = context.dag_run.runtime, self._actor._source(self, context)
        built_from = Remembered(source, partial(self._actor._rendered, self, context))
        return super()._cache_key_parts(context) | {"its code": code, "what its actor is built from": built_from}

    def _history(self) -> History:
        key, cls = self._actor._key, self._actor._of.cls
        if key not in _histories or _histories[key][0] is not cls:
            _histories[key] = cls, History()
        return _histories[key][1]

    def execute(self, context: Context) -> Any:
        is_recorded = self._policy.cache or context.dag_run.info.is_resumable
        with nullcontext() if is_recorded else self._history().unrecorded_call():
            self.python_callable = getattr(self._actor._instance(self, context), self.python_callable.__name__)
            return super().execute(context)


@overload
def actor(cls: type, /, **options: Any) -> ActorClass: ...
@overload
def actor(**options: Any) -> Callable[[type], ActorClass]: ...
def actor(
    cls: type | None = None, /, *, replicas: int = 1, idle_timeout: float | timedelta = 60, **options: Any
) -> Any:
    """Make a class into an actor, whose methods are tasks that run in warm replicas.

    The other options are those of `@task`, and each replica holds the request for as long as it lives.
    """
    if cls is None:
        return partial(actor, replicas=replicas, idle_timeout=idle_timeout, **options)
    if not isinstance(cls, type):
        raise TypeError(f"@actor goes on a class, not on {cls!r}. For a function, use @task")
    if type(replicas) is not int or replicas < 1:
        raise ValueError(f"The actor {cls.__name__}: replicas must be a whole number, 1 or more, not {replicas!r}")
    try:
        return ActorClass(cls, replicas, seconds(idle_timeout), options)
    except ValueError as wanted:
        raise ValueError(f"The actor {cls.__name__}: idle_timeout must be {wanted}, not {idle_timeout!r}") from None
