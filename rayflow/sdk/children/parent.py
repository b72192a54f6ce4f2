"""An attempt's dealings with the scheduler about its child tasks."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rayflow.model.dag_spec import RETURN_KEY, TaskSpec
from rayflow.model.protocol.children import (
    MOST_IN_A_REQUEST,
    ChildCall,
    ChildEnd,
    ChildPlace,
    ChildRequest,
    ChildResponse,
    NewChild,
)
from rayflow.model.states import TaskState
from rayflow.sdk import read_notes
from rayflow.sdk.bases.task_function import BaseTaskFunction
from rayflow.sdk.children.calls import CallWriter
from rayflow.sdk.children.futures import ChildFuture
from rayflow.sdk.runtime import RunningAttempt, current_attempt
from rayflow.sdk.values.encoding import decode

# How often a parent that is busy with its own work asks after its children.
POLL_SECONDS = 0.25
# Nothing can be sent while the scheduler keeps a request. So that is brief at first, and longer as all stays quiet.
LEAST_PATIENCE, MOST_PATIENCE = 0.01, 1.0

_creating = threading.Lock()


def submit(function: BaseTaskFunction, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ChildFuture:
    attempt = current_attempt()
    if attempt is None or attempt.order.callback or attempt.pid != os.getpid():
        raise RuntimeError(
            "submit() works only in the process of a running task. To add a task to a DAG, call its function."
        )
    with _creating:
        parent: Parent = attempt.parent or Parent(attempt)
        attempt.parent = parent
    return parent.submit(function, args, kwargs)


class Parent:
    """Submits one attempt's children, and settles their futures. A thread makes its requests, one at a time."""

    def __init__(self, attempt: RunningAttempt) -> None:
        self._runtime, self._attempt_id, self._ti = attempt.runtime, attempt.order.attempt_id, attempt.context.ti
        self._sealer = attempt.context.dag_run.sealer
        self._writer = CallWriter(attempt.dag, self._ti.task_id, attempt.runtime, self._sealer)
        self._writing = threading.Lock()
        self.keys = attempt.child_keys
        self._changed = threading.Condition()
        self._unsent: deque[tuple[str, TaskSpec, ChildCall]] = deque()
        self._to_cancel: deque[str] = deque()
        # By key, until the scheduler has said how they ended.
        self._unfinished: dict[str, ChildFuture] = {}
        self._with_callbacks: set[str] = set()
        self._callback_threads: deque[threading.Thread] = deque()
        self._failed: list[ChildFuture] = []
        self._awaited: list[threading.Event] = []
        # It has asked after an unfinished child since one last ended, which is how a loop that polls waits.
        self._is_interested = False
        self._requested_at = 0.0
        self._active_at = time.monotonic()
        self._is_known = self._is_closed = self._was_waiting = False
        self._all_ended = threading.Event()
        if not attempt.runtime.runs_children_inline:
            threading.Thread(target=self._keep_requesting, name="children", daemon=True).start()

    def submit(self, function: BaseTaskFunction, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ChildFuture:
        # The cache cannot tell what its children read, so its result holds for this run alone.
        read_notes.note(read_notes.Kind.RUN, "")
        with self._writing:
            spec, call, digest = self._writer.describe(function, args, kwargs)
            key = self.keys.next_for(digest)
        with self._changed:
            if self._is_closed:
                raise RuntimeError("The task has returned, so it can no longer submit children")
            future = self._unfinished[key] = ChildFuture(self, key, spec.task_id)
            self._unsent.append((key, spec, call))
            self._all_ended.clear()
            self._note_activity()
        if self._runtime.runs_children_inline:
            self._exchange(self._next_request())
        return future

    def join(self) -> None:
        """Wait for the children and callbacks that are left, and raise a failure that the task has not looked at."""
        while self._unfinished or self._callback_threads:
            if self._unfinished:
                self.wait_on(self._all_ended, None)
            while self._callback_threads:
                self._callback_threads.popleft().join()
        for future in self._failed:
            if not future.was_seen:
                future.result()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def wait_on(self, event: threading.Event, timeout: float | None) -> bool:
        with self._changed:
            self._awaited.append(event)
            self._changed.notify()
        try:
            if not (is_set := event.wait(timeout)):
                self.note_interest()
            return is_set
        finally:
            with self._changed:
                self._awaited.remove(event)

    def note_interest(self) -> None:
        with self._changed:
            self._is_interested = True
            self._changed.notify()

    def note_callback(self, key: str) -> None:
        with self._changed:
            if key in self._unfinished:
                self._with_callbacks.add(key)
                self.note_interest()

    def call_back(self, callbacks: Callable[[], None]) -> None:
        (thread := threading.Thread(target=callbacks, name="child's callbacks", daemon=True)).start()
        self._callback_threads.append(thread)

    def cancel(self, key: str) -> None:
        with self._changed:
            self._to_cancel.append(key)
            self._note_activity()

    def value_of(self, place: ChildPlace, text: str | None) -> Any:
        if text is None:
            found = self._ti.fetch(place.task_id, RETURN_KEY, place.map_index)
            return decode(found.get(place.map_index, "null"))
        return decode(self._sealer.unseal(text))

    def metrics_of(self, place: ChildPlace) -> dict[str, dict[int, float | None]]:
        return self._runtime.child_metrics(self._ti.dag_id, self._ti.run_id, place.task_id, place.map_index)

    def _note_activity(self) -> None:
        self._active_at = time.monotonic()
        self._changed.notify()

    def _keep_requesting(self) -> None:
        try:
            while True:
                with self._changed:
                    while not (self._is_closed or self._is_request_due()):
                        self._changed.wait(POLL_SECONDS if self._unfinished else None)
                    if self._is_closed:
                        return
                    request = self._next_request()
                self._exchange(request)
        except Exception as error:
            with self._changed:
                self._is_closed = True
            self._settle(_all_failed(list(self._unfinished), f"Its parent could not reach the scheduler: {error!r}"))

    def _is_request_due(self) -> bool:
        if self._unsent or self._to_cancel:
            return True
        is_polling = time.monotonic() - self._requested_at >= POLL_SECONDS
        return bool(self._unfinished) and (is_polling or self._was_waiting or self._is_waiting())

    def _is_blocked(self) -> bool:
        return not all(event.is_set() for event in self._awaited)

    def _is_waiting(self) -> bool:
        return self._is_blocked() or self._is_interested

    def _next_request(self) -> ChildRequest:
        request = ChildRequest(self._attempt_id)
        now = self._requested_at = time.monotonic()
        for key, spec, call in _take(self._unsent):
            if spec not in request.tasks:
                request.tasks.append(spec)
            request.submit.append(NewChild(key, request.tasks.index(spec), call))
        # A child has to be submitted before it can be cancelled.
        request.cancel = [] if self._unsent else _take(self._to_cancel)
        request.is_waiting = self._was_waiting = self._is_waiting()
        if request.is_waiting and not (self._unsent or self._to_cancel):
            longest = MOST_PATIENCE if self._is_blocked() else POLL_SECONDS
            request.patience = min(max(now - self._active_at, LEAST_PATIENCE), longest)
        return request

    def _exchange(self, request: ChildRequest) -> None:
        while True:
            if not self._is_known:
                with self._changed:
                    request.unfinished = list(self._unfinished.keys() - {new.key for new in request.submit})
            response = self._runtime.request_children(request)
            if self._is_closed or not response.is_forgotten:
                break
            if not self._is_known:  # It is being stopped.
                time.sleep(POLL_SECONDS)
            self._is_known = False
        self._is_known = True
        if response.problem:
            self._is_known = False
            response = _all_failed([new.key for new in request.submit], response.problem)
        self._settle(response)

    def _settle(self, response: ChildResponse) -> None:
        for place in response.places:
            if future := self._unfinished.get(place.key):
                future.on_placed(place)
        for end in response.ends:
            if future := self._unfinished.get(end.key):
                if end.state is TaskState.FAILED:
                    self._failed.append(future)
                future.on_ended(end)
        if not response.ends:
            return
        with self._changed:
            for end in response.ends:
                self._unfinished.pop(end.key, None)
                self._with_callbacks.discard(end.key)
            # The scheduler takes it to be going on, until it says otherwise.
            self._active_at, self._was_waiting = time.monotonic(), False
            # There is no telling how it waits for what its callbacks do.
            self._is_interested = bool(self._with_callbacks)
            if not self._unfinished:
                self._all_ended.set()


def _take(queue: deque[Any]) -> list[Any]:
    return [queue.popleft() for _ in range(min(len(queue), MOST_IN_A_REQUEST))]


def _all_failed(keys: list[str], reason: str) -> ChildResponse:
    return ChildResponse(ends=[ChildEnd(key, TaskState.FAILED, reason) for key in keys])
