"""Triggers: the code that waits in a triggerer while its task is deferred, and how it gets there and back."""

import inspect
import logging
from collections.abc import AsyncIterator, Hashable
from contextlib import aclosing
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, ClassVar

from rayflow.model.deferral import Fired, TriggerSpec
from rayflow.model.states import TaskState
from rayflow.sdk.code_analysis import keyword_parameters
from rayflow.sdk.logs import LoggingMixin
from rayflow.sdk.secrets import masking
from rayflow.sdk.tracebacks import describe, summarize
from rayflow.sdk.values.encoding import decode, encode
from rayflow.stable_names import load, stable_name
from rayflow.storage.files import Storage

log = logging.getLogger("rayflow.trigger")

# Among a trigger's arguments: the secrets that they hold, which the triggerer has no other way to know.
SECRETS_KEY = "__secrets__"
# Of a trigger's arguments, and of its event. Both are kept in rows that the scheduler holds in memory.
LARGEST_TEXT = 16 * 2**20


class TriggerEvent:
    """What a trigger yields. The task resumes with `payload` as its `event` argument."""

    # Set in the events that end the task, with no method of its to call.
    task_instance_state: ClassVar[TaskState | None] = None
    xcoms: dict[str, Any] | None = None

    def __init__(self, payload: Any = None) -> None:
        self.payload = payload

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}<{self.payload!r}>"


class BaseTaskEndEvent(TriggerEvent):
    def __init__(self, *, xcoms: dict[str, Any] | None = None) -> None:
        super().__init__(self.task_instance_state)
        self.xcoms = xcoms


class TaskSuccessEvent(BaseTaskEndEvent):
    task_instance_state = TaskState.SUCCESS


class TaskFailedEvent(BaseTaskEndEvent):
    task_instance_state = TaskState.FAILED


class TaskSkippedEvent(BaseTaskEndEvent):
    task_instance_state = TaskState.SKIPPED


@dataclass
class StartTriggerArgs:
    """What an operator with `start_from_trigger` defers to, in place of calling `execute`."""

    trigger_cls: str
    next_method: str
    trigger_kwargs: dict[str, Any] | None = None
    next_kwargs: dict[str, Any] | None = None
    timeout: timedelta | None = None


class BaseTrigger(LoggingMixin):
    """Waits for something on behalf of a deferred task.

    Subclass it and write `run`, an async generator that yields a `TriggerEvent` and never blocks.
    """

    # In a triggerer: the `dag_id`, `task_id`, `run_id`, `map_index` and `try_number` of the task that waits.
    task_instance: Any = None
    trigger_id: int | None = None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__()

    def serialize(self) -> tuple[str, dict[str, Any]]:
        """Return the class's import path, and the arguments that make the trigger again. By default, its attributes."""
        return self._serialize_as(type(self))

    def _serialize_as(self, kind: type) -> tuple[str, dict[str, Any]]:
        if lost := [name for name in _argument_names(kind) if not hasattr(self, name)]:
            raise TypeError(f"{kind.__name__} must keep its argument {lost[0]!r} as an attribute, or define serialize")
        return classpath_of(kind), {name: getattr(self, name) for name in _argument_names(kind)}

    def run(self) -> AsyncIterator[TriggerEvent]:
        raise NotImplementedError(f"{type(self).__name__} has no run method")

    async def cleanup(self) -> None:
        """Runs whenever the trigger stops, also when it only moves to another triggerer."""

    async def on_kill(self) -> None:
        """Stop whatever the task started elsewhere. Runs when someone clears or marks the deferred task."""


class BaseEventTrigger(BaseTrigger):
    """A trigger that can watch an asset, since each of its events is news."""

    def shared_stream_key(self) -> Hashable | None:
        """Return the key by which Airflow lets triggers share a stream. Here each opens its own."""
        return None

    @classmethod
    def open_shared_stream(cls, kwargs: dict[str, Any]) -> AsyncIterator[Any]:
        raise NotImplementedError(f"{cls.__name__} has no open_shared_stream method")

    def filter_shared_stream(self, shared_stream: AsyncIterator[Any]) -> AsyncIterator[TriggerEvent]:
        raise NotImplementedError(f"{type(self).__name__} has no filter_shared_stream method")


@cache
def _argument_names(kind: type) -> list[str]:
    return [parameter.name for parameter in keyword_parameters(kind)]


def classpath_of(kind: type) -> str:
    return ".".join(stable_name(kind.__module__, kind.__name__))


def sized(what: str, text: str) -> str:
    if len(text) > LARGEST_TEXT:
        raise ValueError(f"{what} would take {len(text) / 2**20:.0f} MiB, and the limit is {LARGEST_TEXT >> 20} MiB")
    return text


def pack_trigger(trigger: BaseTrigger, *, with_secrets: bool = True) -> TriggerSpec:
    if not isinstance(trigger, BaseTrigger):
        raise TypeError(f"A trigger must be an instance of a subclass of BaseTrigger, not {trigger!r:.80}")
    classpath, kwargs = trigger.serialize()
    kind = type(trigger)
    if classpath.rpartition(".")[2] == kind.__name__:
        if kind.__qualname__ != kind.__name__:
            raise TypeError(f"The triggerer cannot import {kind.__qualname__}. Define it at the top level of a file")
        # Wherever the author thinks that the class is, this is where it was found.
        classpath = classpath_of(kind)
    text = sized(f"The arguments of {kind.__name__}", encode(kwargs))
    if with_secrets and (
        held := [secret for secret in masking.known if encode(secret)[1:-1] in text or "values/" in text]
    ):
        text = encode({**kwargs, SECRETS_KEY: held})
    return TriggerSpec(classpath, text)


def trigger_class(classpath: str) -> Any:
    module, _, name = classpath.rpartition(".")
    return load(module, name)


def unpack_trigger(spec: TriggerSpec, storage: Storage | None = None) -> BaseTrigger:
    kind, kwargs = trigger_class(spec.classpath), decode(spec.kwargs, storage)
    masking.mask_secret(kwargs.pop(SECRETS_KEY, ()))
    masking.mask_secret(kwargs)
    return kind(**kwargs)  # type: ignore[no-any-return]


def events_of(trigger: BaseTrigger) -> aclosing[Any]:
    if isinstance(trigger, BaseEventTrigger) and type(trigger).run is BaseTrigger.run:
        events = trigger.filter_shared_stream(trigger.open_shared_stream(trigger.serialize()[1]))
    else:
        events = trigger.run()
    if inspect.iscoroutine(events):
        events.close()
    if not inspect.isasyncgen(events):
        raise TypeError(f"{type(trigger).__name__}.run must be an `async def` that yields a TriggerEvent")
    return aclosing(events)


def checked_event(event: object) -> TriggerEvent:
    if not isinstance(event, TriggerEvent):
        raise TypeError(f"A trigger must yield a TriggerEvent, not {event!r:.80}")
    return event


async def first_event(trigger: BaseTrigger) -> Fired:
    """Run a task's trigger until it fires or fails."""
    try:
        async with events_of(trigger) as events:
            async for event in events:
                state = checked_event(event).task_instance_state
                text = encode([state.value, event.xcoms] if state else [None, event.payload])
                return Fired(event=sized("The trigger's event", text))
        return Fired(error=f"{type(trigger).__name__} ended without yielding an event")
    except (Exception, SystemExit) as error:
        return trigger_failure(error)


def trigger_failure(error: BaseException) -> Fired:
    log.error("%s", describe(error))
    return Fired(error=summarize(error))
