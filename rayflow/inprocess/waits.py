"""The triggers of a test run. They take turns with its tasks, on a loop that runs only while no task can."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from rayflow.model.deferral import Fired, TriggerSpec
from rayflow.model.rows import InstanceRow
from rayflow.sdk.triggers import first_event, trigger_failure, unpack_trigger


async def _run(spec: TriggerSpec) -> Fired:
    try:
        trigger = unpack_trigger(spec)
    except Exception as error:
        return trigger_failure(error)
    try:
        return await first_event(trigger)
    finally:
        await asyncio.gather(trigger.cleanup(), return_exceptions=True)


class InlineTriggers:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._waits: dict[int, tuple[InstanceRow, asyncio.Task[Fired]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._run_loop(asyncio.wait(tasks))
        self._loop.close()

    def __bool__(self) -> bool:
        return bool(self._waits)

    def start(self, instance: InstanceRow, wait: int, spec: TriggerSpec) -> None:
        self._waits[wait] = instance, self._loop.create_task(_run(spec))

    def cancel(self, wait: int) -> None:
        if wait in self._waits:
            self._waits.pop(wait)[1].cancel()

    def wait(self, seconds: float | None) -> list[tuple[InstanceRow, int, Fired]]:
        """Run the triggers until one has fired or the time is up, and return those that have."""
        if tasks := [task for _, task in self._waits.values()]:
            self._run_loop(asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED))
        else:
            time.sleep(max(seconds or 0, 0))
        return [(instance, wait, task.result()) for wait, (instance, task) in self._waits.items() if task.done()]

    def _run_loop(self, coroutine: Any) -> None:
        if asyncio._get_running_loop() is None:
            self._loop.run_until_complete(coroutine)
        else:
            # A notebook's own loop is running in this thread.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(self._loop.run_until_complete, coroutine).result()
