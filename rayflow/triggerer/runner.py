"""A runner: the process in which triggers share one event loop. It ends when its supervisor does."""

import asyncio
import gc
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from rayflow.bundles.loading.code_scope import CodeScope
from rayflow.bundles.snapshots.checkouts import materialize
from rayflow.client.execution_api import ExecutionApi
from rayflow.model.deferral import Fired
from rayflow.model.errors import UnavailableError
from rayflow.model.masking import Masker, Redactor
from rayflow.sdk.definitions.assets import extra_as_json
from rayflow.sdk.runtime import use_runtime
from rayflow.sdk.tracebacks import describe
from rayflow.sdk.triggers import BaseTrigger, checked_event, events_of, first_event, trigger_failure, unpack_trigger
from rayflow.storage.files import Storage
from rayflow.storage.sealed_values import SealingStorage
from rayflow.storage.sealing import Keyring
from rayflow.triggerer.blocking_time import BlockingTime
from rayflow.triggerer.messages import Cancel, Command, Ended, Job, LoopHolder, Ready, Report, Setup, WatcherEvent
from rayflow.triggerer.output import JobOutput, Output, current_output
from rayflow.worker.folders import make_private, own_folder, scratch_folder
from rayflow.worker.reporting.output import storable

log = logging.getLogger("rayflow.trigger")

BLOCKING_SECONDS = 0.5
SLOW_STEP_SECONDS = 0.02
IMPORT_SECONDS = 10
HOOK_SECONDS = 30
EXIT_SECONDS = 2
THREADS = 32
# Between two rounds of a watcher: the least, and the most after failures.
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0


class TriggerRuntime(ExecutionApi):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.config.api_url)
        self.token = setup.token
        self.masker = Masker()
        # Not called `storage`, or big events would go there in place of their rows.
        self.values = SealingStorage(setup.config.storage_url, Keyring(self.get_data_key), lambda: self.masker)

    def hide(self, secret: str) -> None:
        self.masker.add(secret)

    async def to_envelope(self, text: str) -> str:
        """Seal an event that holds a secret. That may wait for the API server, so it is done in a thread."""
        if Redactor(self.masker).json(text) is text:
            return text
        return await asyncio.to_thread(self.values.to_envelope, text)


class Timed(Coroutine[Any, Any, Any]):
    """A coroutine each of whose steps is taken through `step`."""

    def __init__(self, coroutine: Any, step: Callable[..., Any]) -> None:
        self._coroutine, self._step = coroutine, step

    def send(self, value: Any) -> Any:
        return self._step(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Any:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)


class Runner:
    def __init__(self, link: Connection, loop_holder: LoopHolder) -> None:
        self._link, self._loop_holder = link, loop_holder
        self._setup = msgspec.msgpack.decode(link.recv_bytes(), type=Setup)
        self._sending = threading.RLock()
        self._runtime = TriggerRuntime(self._setup)
        use_runtime(self._runtime)
        self._output = Output(self._runtime.masker, self._send)
        self._code: ExitStack | None = None
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._blocking_time, self._step_began = BlockingTime(), 0.0
        self._killed: set[int] = set()
        self._unrecorded: dict[int, asyncio.Event] = {}
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(THREADS))
        self._loop.set_task_factory(lambda loop, coro, **kw: asyncio.Task(Timed(coro, self._step), loop=loop, **kw))

    def run(self) -> None:
        gc.freeze()
        self._send(Ready())
        threading.Thread(target=self._listen, daemon=True).start()
        self._loop.run_forever()

    def _listen(self) -> None:
        decode = msgspec.msgpack.Decoder(list[Command]).decode
        with suppress(EOFError, OSError):
            while True:
                self._loop.call_soon_threadsafe(self._apply, decode(self._link.recv_bytes()))
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(self._cancel_all(), self._loop).result(EXIT_SECONDS)
        # With whatever the triggers have started.
        os.killpg(0, signal.SIGKILL)

    def _send(self, report: Report) -> None:
        with self._sending, suppress(OSError):
            self._link.send_bytes(msgspec.msgpack.encode(report))

    def _apply(self, commands: list[Command]) -> None:
        for command in commands:
            if isinstance(command, Job):
                self._tasks[command.key] = self._loop.create_task(self._serve(command))
            elif isinstance(command, Cancel):
                # After its first step, which a job that came in the same batch has yet to take.
                self._loop.call_soon(self._cancel, command)
            elif recorded := self._unrecorded.pop(command.key, None):
                recorded.set()

    def _cancel(self, command: Cancel) -> None:
        if task := self._tasks.pop(command.key, None):
            if command.is_killed:
                self._killed.add(command.key)
            task.cancel()

    async def _cancel_all(self) -> None:
        tasks, self._tasks = list(self._tasks.values()), {}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _step(self, advance: Callable[..., Any], *arguments: Any) -> Any:
        job = current_output.get().job
        self._step_began = time.monotonic()
        if job:
            self._loop_holder.set(job.key, self._blocking_time.of(job))
        else:
            self._loop_holder.set(LoopHolder.NOBODY)
        try:
            return advance(*arguments)
        finally:
            seconds, output = time.monotonic() - self._step_began, current_output.get()
            self._loop_holder.set(LoopHolder.NOBODY)
            if output.job and seconds > SLOW_STEP_SECONDS:
                self._blocking_time.add(output.job, seconds)
            if output.job and seconds > max(BLOCKING_SECONDS, 2 * output.longest_block):
                output.longest_block = seconds
                message = (
                    f"The trigger {output.job} blocked the event loop, and all other triggers, for {seconds:.1f} s"
                )
                self._output.warn_in_own_log(message)
                log.warning("%s. Await in place of sleeping, and give slow calls to asyncio.to_thread.", message)

    async def _serve(self, job: Job) -> None:
        current_output.set(JobOutput(job))
        try:
            await (self._wait(job) if job.waiter else self._watch(job))
        finally:
            self._output.end_line()
            self._tasks.pop(job.key, None)
            self._killed.discard(job.key)

    async def _wait(self, job: Job) -> None:
        try:
            trigger = await self._make_patiently(job)
        except (Exception, SystemExit) as error:
            self._end(job, trigger_failure(error))
            return
        try:
            fired = await first_event(trigger)
            self._end(job, Fired(fired.event and await self._runtime.to_envelope(fired.event), fired.error))
        except BaseException as error:
            if job.key in self._tasks:  # Nobody cancelled it, so it raised this itself.
                self._end(job, trigger_failure(error))
        if job.key in self._killed:
            await _call_hook(trigger.on_kill)
        await _call_hook(trigger.cleanup)

    def _end(self, job: Job, fired: Fired) -> None:
        self._output.end_line()
        if self._tasks.pop(job.key, None):
            self._send(
                Ended(job.key, Fired(fired.event, fired.error and storable(self._runtime.masker.mask(fired.error))))
            )

    async def _watch(self, job: Job) -> None:
        """Run a watcher, and start it again whenever it ends or fails."""
        pause = FIRST_PAUSE
        while job.key in self._tasks:
            started = time.monotonic()
            try:
                await self._watch_once(job, self._make(job))
                pause = FIRST_PAUSE
            except (Exception, SystemExit) as error:
                pause = min(2 * pause, LONGEST_PAUSE)
                log.error("It failed, and will be started again:\n%s", describe(error))
            await asyncio.sleep(started + pause - time.monotonic())

    async def _watch_once(self, job: Job, trigger: BaseTrigger) -> None:
        try:
            async with events_of(trigger) as events:
                async for event in events:
                    payload = json.loads(json.dumps(checked_event(event).payload, default=str), parse_constant=str)
                    extra = extra_as_json("its event", {"from_trigger": True, "payload": payload})
                    message = WatcherEvent(job.key, await self._runtime.to_envelope(extra))
                    recorded = self._unrecorded[job.key] = asyncio.Event()
                    self._send(message)
                    await recorded.wait()
        finally:
            await _call_hook(trigger.cleanup)

    async def _make_patiently(self, job: Job) -> BaseTrigger:
        """Wait out an outage of the storage, which has the trigger's code and its big arguments."""
        pause = FIRST_PAUSE
        while True:
            try:
                return self._make(job)
            except UnavailableError as error:
                log.warning("%s. The trigger starts once that is back.", error)
            await asyncio.sleep(pause := min(2 * pause, LONGEST_PAUSE))

    def _make(self, job: Job) -> BaseTrigger:
        self._loop_holder.set(job.key, -IMPORT_SECONDS)
        self._code = self._code or self._load_code()
        trigger = unpack_trigger(job.trigger, self._runtime.values)
        trigger.task_instance, trigger.trigger_id = job.waiter, job.key
        # Importing its class happens once, and is not the trigger's fault.
        self._step_began = time.monotonic()
        self._loop_holder.set(job.key, self._blocking_time.of(job))
        return trigger

    def _load_code(self) -> ExitStack:
        config, snapshot_id = self._setup.config, self._setup.snapshot_id
        cache = own_folder(make_private(scratch_folder(config.name)) / "triggers")
        root = materialize(Storage(config.storage_url), snapshot_id, cache) if snapshot_id else cache / "none"
        code = ExitStack()
        code.enter_context(code.enter_context(CodeScope(root)).importing(root))
        return code


async def _call_hook(hook: Callable[[], Awaitable[None]]) -> None:
    try:
        async with asyncio.timeout(HOOK_SECONDS):
            await hook()
    except (Exception, SystemExit) as error:
        log.error("The trigger's %s failed:\n%s", hook.__name__, describe(error))


if __name__ == "__main__":
    descriptors = list(map(int, sys.argv[1:]))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    Runner(Connection(descriptors[0]), LoopHolder(descriptors[1])).run()
