"""Tasks that wait without a worker. Arguments and events are text that only the SDK decodes."""

from datetime import datetime

from msgspec import Struct

from rayflow.model.spec import Spec


class TriggerSpec(Spec, frozen=True):
    classpath: str
    kwargs: str


class Fired(Struct, frozen=True):
    """How a wait ended: with an event, with the trigger's own failure, or by running out of time."""

    event: str | None = None
    error: str | None = None
    timed_out: bool = False


class Resumption(Struct, frozen=True):
    """Where a task goes on."""

    method: str
    kwargs: str
    fired: Fired | None = None
    # A person's answer is plain JSON, and must never be decoded as the SDK's own text is.
    is_question: bool = False
    # When the task's `execution_timeout` began to count, if it goes on counting meanwhile.
    timed_from: datetime | None = None


class Deferral(Struct, frozen=True):
    """What a task waits for: a trigger, or else a person, whose question is a JSON object."""

    resumption: Resumption
    trigger: TriggerSpec | None = None
    question: str | None = None
