"""Quick reads that must not wait for the threads of routes."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class SharedLookups:
    """Runs lookups in threads of its own.

    Calls that are alike share one that has not begun, so a flood of them costs little and no answer is stale.
    """

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "lookup")
        self._not_started: dict[Hashable, Future[Any]] = {}

    async def call(self, look_up: Callable[..., T], *arguments: Hashable) -> T:
        key = look_up, arguments

        def begin(answer: Future[T]) -> None:
            del self._not_started[key]
            try:
                answer.set_result(look_up(*arguments))
            except Exception as error:
                answer.set_exception(error)

        fresh: Future[T] = Future()
        if (answer := self._not_started.setdefault(key, fresh)) is fresh:
            # So that one caller who gives up cannot cancel it for all.
            fresh.set_running_or_notify_cancel()
            self._threads.submit(begin, fresh)
        found: T = await asyncio.wrap_future(answer)
        return found
