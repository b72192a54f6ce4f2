"""All that other threads can tell the leader. Each event is plain data, so it can be logged, stored and replayed."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Literal, TypeVar

from msgspec import Struct

from rayflow.core.cluster.workers import NodeKey
from rayflow.model.errors import WorkerError
from rayflow.model.protocol.cluster import NodeInfo
from rayflow.model.states import Cause

log = logging.getLogger(__name__)

T = TypeVar("T")


class Failure(Struct, frozen=True):
    """What a `WorkerError` says."""

    error: str
    cause: Cause | None = None


class BatchId(Struct, frozen=True):
    worker_id: str
    # A late answer about an earlier batch of the same worker has a lower one.
    number: int


class AgentCall(Struct, frozen=True):
    """A request to a node agent, as far as its answer needs to know."""

    node: NodeKey
    purpose: Literal["poll", "release", "sweep", "packages", "ping"]
    # Of a poll, in the order of its queries.
    batches: tuple[BatchId, ...] = ()


class Event(Struct, frozen=True, tag=True):
    def __str__(self) -> str:
        """Describe it without its payload, which may hold users' values."""
        values = ((name, getattr(self, name)) for name in self.__struct_fields__)
        shown = (f"{name}={f'{len(value)} bytes' if isinstance(value, bytes) else value}" for name, value in values)
        return " ".join([type(self).__name__, *shown])


class Woken(Event, frozen=True):
    """The outbox may have new rows, a large step has ended, or the process is to stop."""


class NodesListed(Event, frozen=True):
    executor: str
    result: list[NodeInfo] | Failure


class WorkerStarted(Event, frozen=True):
    worker_id: str
    # An encoded `WorkerReady`.
    result: bytes | Failure


class BatchReturned(Event, frozen=True):
    batch: BatchId
    # An encoded `Reply`.
    result: bytes | Failure


class WorkersEnded(Event, frozen=True):
    """The executor has let go of them, and their node agent is yet to end their processes."""

    node: NodeKey
    worker_ids: list[str]


class AgentAnswered(Event, frozen=True):
    call: AgentCall
    # An encoded `AgentReply`.
    result: bytes | Failure


ClusterEvent = NodesListed | WorkerStarted | BatchReturned | WorkersEnded | AgentAnswered


class Inbox:
    """Carries events from any thread to the leader's."""

    def __init__(self) -> None:
        self._events: SimpleQueue[Woken | ClusterEvent] = SimpleQueue()

    def post(self, event: Woken | ClusterEvent) -> None:
        self._events.put(event)

    def post_when_done(self, future: Future[T], event: Callable[[T | Failure], ClusterEvent]) -> None:
        """Post the event that is made of an executor's answer."""
        future.add_done_callback(lambda done: self._events.put(event(_result_of(done))))

    def take(self, timeout: float) -> Iterator[Woken | ClusterEvent]:
        """Wait for an event, and then yield events until none is left."""
        with suppress(Empty):
            event = self._events.get(timeout=timeout)
            while True:
                log.debug("%s", event)
                yield event
                event = self._events.get_nowait()


def _result_of(done: Future[T]) -> T | Failure:
    if (error := done.exception()) is None:
        return done.result()
    return Failure(str(error), error.cause if isinstance(error, WorkerError) else None)
