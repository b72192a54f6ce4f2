"""Sending what an attempt reports in bulk to the API server, in the background and with back-pressure."""

import threading
from collections.abc import Callable, Hashable
from itertools import islice
from typing import Generic, TypeVar

from rayflow.model.errors import RayflowError

T = TypeVar("T")

SEND_SECONDS = 1
# A task that is this many batches ahead of the server waits for it.
MOST_BATCHES = 10


class SendBuffer(Generic[T]):
    """Sends one attempt's items in batches. An item replaces any that has the same key and is still unsent."""

    def __init__(self, send: Callable[[list[T]], None], batch_size: int) -> None:
        self._send, self._batch_size = send, batch_size
        self._unsent: dict[Hashable, T] = {}
        # Why the last batch did not arrive: the attempt is over, or the server has been down for long.
        self._failure: RayflowError | None = None
        self._is_closed = self._is_awaited = False
        self._changed = threading.Condition()
        self._sender = threading.Thread(target=self._keep_sending, name="sender", daemon=True)
        self._sender.start()

    def put(self, key: Hashable, item: T) -> None:
        """Add an item, waiting while the buffer is full. Raises a `RayflowError` if waiting would not help."""
        with self._changed:
            if len(self._unsent) >= MOST_BATCHES * self._batch_size:
                self.drain_to(MOST_BATCHES * self._batch_size - 1)
            self._unsent[key] = item
            if len(self._unsent) == self._batch_size:
                self._changed.notify_all()

    def unsent(self) -> list[T]:
        with self._changed:
            return list(self._unsent.values())

    def drain_to(self, most: int) -> None:
        """Wait until no more than this many are unsent. Raises a `RayflowError` if waiting would not help."""
        with self._changed:
            while len(self._unsent) > most:
                if self._failure or not self._sender.is_alive():
                    raise self._failure or RayflowError("Only the attempt's own process can send them, not a fork")
                self._is_awaited = True
                self._changed.notify_all()
                self._changed.wait(SEND_SECONDS)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _keep_sending(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(self._is_due, SEND_SECONDS)
                if self._is_closed:
                    return
                batch, self._is_awaited = list(islice(self._unsent.items(), self._batch_size)), False
            if batch:
                self._deliver(batch)

    def _is_due(self) -> bool:
        is_pressing = self._is_awaited or len(self._unsent) >= self._batch_size
        return self._is_closed or (is_pressing and not self._failure)

    def _deliver(self, batch: list[tuple[Hashable, T]]) -> None:
        try:
            self._send([item for _, item in batch])
            failure = None
        except RayflowError as error:
            failure, batch = error, []
        with self._changed:
            self._failure = failure
            for key, item in batch:
                if self._unsent[key] is item:
                    del self._unsent[key]
            self._changed.notify_all()
