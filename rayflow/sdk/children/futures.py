"""The future of a child task."""

import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any, NoReturn, Protocol

from rayflow.model.dag_spec import instance_name
from rayflow.model.protocol.children import ChildEnd, ChildPlace
from rayflow.model.states import TaskState
from rayflow.sdk.child_keys import ChildKeys
from rayflow.sdk.exceptions import ChildTaskError
from rayflow.sdk.placeholders import NOTSET


class Parent(Protocol):
    """What a future needs of the attempt that submitted it."""

    keys: ChildKeys

    def wait_on(self, event: threading.Event, timeout: float | None) -> bool:
        """Wait for an event that news of a child sets."""

    def note_interest(self) -> None:
        """Note that the task has asked after an unfinished child without waiting for it."""

    def note_callback(self, key: str) -> None: ...

    def call_back(self, callbacks: Callable[[], None]) -> None: ...

    def cancel(self, key: str) -> None: ...

    def value_of(self, place: ChildPlace, text: str | None) -> Any: ...

    def metrics_of(self, place: ChildPlace) -> dict[str, dict[int, float | None]]: ...


class ChildFuture(futures.Future[Any]):
    """A child task instance, as its parent sees it. `concurrent.futures.wait` and `as_completed` take it."""

    def __init__(self, parent: Parent, key: str, name: str) -> None:
        super().__init__()
        self._waiters = _Waiters(parent)
        self._parent, self._key, self._name = parent, key, name
        self._place: ChildPlace | None = None
        self._is_placed = threading.Event()
        self._value: Any = NOTSET
        # A failure that the parent has not looked at fails the parent.
        self.was_seen = False

    def __repr__(self) -> str:
        place = self._place
        return f"<ChildFuture {instance_name(place.task_id, place.map_index) if place else self._name}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a child task's future stays in its parent. Pass on or save its result() instead")

    @property
    def task_id(self) -> str:
        return self._placed().task_id

    @property
    def map_index(self) -> int:
        return self._placed().map_index

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the child, and return its value. Raises `ChildTaskError`, `CancelledError` or `TimeoutError`."""
        if error := self.exception(timeout):
            raise error
        if self._value is NOTSET:
            self._value = self._parent.value_of(self._placed(), super().result())
        return self._value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if futures.wait([self], timeout).not_done:
            raise TimeoutError(f"{self!r} has not ended after {timeout:g} s. It goes on.")
        self._note_seen()
        if self.cancelled():
            raise futures.CancelledError(f"{self!r} was cancelled or skipped")
        return super().exception()

    def done(self) -> bool:
        if not (is_done := super().done()):
            self._parent.note_interest()
        return is_done

    def cancel(self) -> bool:
        """Stop the child, even if it is running. False if it has already succeeded or failed."""
        self._note_seen()
        if self._cancel():
            self._parent.cancel(self._key)
        return self.cancelled()

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        super().add_done_callback(fn)
        self._parent.note_callback(self._key)

    def metrics(self) -> dict[str, dict[int, float | None]]:
        """Return what the child has logged so far: by name, its values by step. A point takes up to a second."""
        self.done()
        return self._parent.metrics_of(self._placed())

    def on_placed(self, place: ChildPlace) -> None:
        self._place = place
        self._is_placed.set()

    def on_ended(self, end: ChildEnd) -> None:
        with suppress(futures.InvalidStateError):  # It was cancelled meanwhile.
            if end.state is TaskState.SUCCESS:
                self.set_result(end.value)
            elif end.state is not TaskState.FAILED:
                self._cancel()
            elif place := self._place:
                name = instance_name(place.task_id, place.map_index)
                self.set_exception(ChildTaskError(f"The child task {name} failed: {end.reason}"))
            else:
                self.set_exception(ChildTaskError(f"The child task {self._name} was not started. {end.reason}"))
        self._is_placed.set()

    def _invoke_callbacks(self) -> None:
        # Not on the thread that brings the news, since a callback may wait for another child.
        if vars(self)["_done_callbacks"]:
            self._parent.call_back(super()._invoke_callbacks)  # type: ignore[misc]

    def _cancel(self) -> bool:
        """Mark it cancelled and wake whoever waits for it. False if it had ended."""
        if self.cancelled() or not super().cancel():
            return False
        with suppress(RuntimeError):  # Another thread has done so.
            self.set_running_or_notify_cancel()
        return True

    def _note_seen(self) -> None:
        self.was_seen = True
        self._parent.keys.note_taken(self._key)

    def _placed(self) -> ChildPlace:
        self._is_placed.wait()
        if self._place is None:
            raise super().exception() or futures.CancelledError()
        return self._place


class _Waiters(list[Any]):
    """A future's list of the calls of `wait` and `as_completed` on it, which have no public way to be noticed."""

    def __init__(self, parent: Parent) -> None:
        self._parent = parent

    def append(self, waiter: Any) -> None:
        if not isinstance(waiter.event, _NoticedEvent):
            waiter.event = _NoticedEvent(self._parent)
        super().append(waiter)


class _NoticedEvent:
    """An event whose parent knows while the task is waiting for it."""

    def __init__(self, parent: Parent) -> None:
        self._parent, self._event = parent, threading.Event()
        self.set, self.clear = self._event.set, self._event.clear

    def wait(self, timeout: float | None = None) -> bool:
        return self._parent.wait_on(self._event, timeout)
