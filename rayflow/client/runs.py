"""A run, as the Python client holds it."""

import io
import sys
import tempfile
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import IO, Any, Self

from rayflow.bundles.loading.code_scope import CodeScope
from rayflow.bundles.snapshots.archives import extract
from rayflow.client import inputs, resuming
from rayflow.client.failures import RunFailedError, TaskFailedError, UnreachableError
from rayflow.client.progress import Display, describe
from rayflow.client.records import RunRecords
from rayflow.client.rest import Client, path_of, run_path
from rayflow.model.api import rest
from rayflow.model.dag_spec import RETURN_KEY, UNMAPPED, instance_name
from rayflow.model.errors import NotFoundError
from rayflow.model.protocol.resume import ResumeReport
from rayflow.model.states import FINISHED, LIVE, RunState, TaskState
from rayflow.sdk.values.encoding import decode
from rayflow.storage.files import Storage
from rayflow.storage.packs import stream_of

REFRESH_SECONDS = 0.25
# A run outlives a restart of the server, so a wait for it does too.
OUTAGE_SECONDS = 120
CANCELLED = "It was cancelled."
_TRACEBACK = "Traceback (most recent call last):"
_UNFAILED = (TaskState.SUCCESS, TaskState.SKIPPED, TaskState.REMOVED)
_decoding = threading.Lock()


class Run(RunRecords):
    """Follows a run: its state, its results and its logs."""

    def __init__(self, client: Client, run: rest.DagRun, modules: Mapping[str, ModuleType] | None = None) -> None:
        """`modules` has this process's own classes, under the names that workers know them by."""
        self.dag_id, self.run_id = run.dag_id, run.dag_run_id
        self._client, self._modules, self._resumed_from = client, modules or {}, run.resumed_from

    def __repr__(self) -> str:
        return f"<Run {self.dag_id} {self.run_id}>"

    @property
    def state(self) -> RunState:
        return self.info().state

    def info(self) -> rest.DagRun:
        return self._client.run(self.dag_id, self.run_id)

    def task_instances(self, task_id: str | None = None) -> list[rest.TaskInstance]:
        return self._client.task_instances(self.dag_id, self.run_id, task_id)

    def cancel(self) -> None:
        """Stop its tasks and fail it. A run that has ended is left alone."""
        if self.state in LIVE:
            self._client.mark_run(self.dag_id, self.run_id, RunState.FAILED, CANCELLED)

    def wait(self, timeout: float | None = None, *, progress: bool | None = None) -> Self:
        """Wait until the run has ended.

        Raises `RunFailedError` or `TimeoutError`. Progress shows by default in a terminal or a notebook.
        """
        state = self._await_end(timeout, progress)
        if self._resumed_from and (Display().is_watched if progress is None else progress):
            print(self.resume_report(), file=sys.stderr)
        if state is RunState.FAILED:
            raise self._failure()
        return self

    def resume_report(self) -> ResumeReport:
        """Say which task instances were taken over from the run that this one resumes, and why others were not."""
        return resuming.report(self.run_id, self._resumed_from, self.task_instances())

    def result(self, task_id: str, key: str = RETURN_KEY, *, timeout: float | None = None) -> Any:
        """Return the task's value, once the run has ended. For a mapped task, a list. Its files are copied to this
        machine.

        A secret in it is masked, unless the user may read secrets.
        """
        state = self._await_end(timeout, None)
        path = self._path("taskInstances", task_id, "values")
        stored = self._client.request(rest.StoredValues, "GET", path, query={"key": key, "reveal": True})
        # A run can succeed though one of its tasks has failed.
        is_in_doubt = state is RunState.FAILED or stored.is_mapped or not stored.values
        if is_in_doubt and any(one.state not in _UNFAILED or one.was_stopped for one in self.task_instances(task_id)):
            raise self._failure(task_id)
        if key != RETURN_KEY and not stored.values:
            raise NotFoundError(f"The task {task_id!r} pushed nothing under the key {key!r}")
        values = self._decode(stored.values.values(), stored.snapshot_id)
        return values if stored.is_mapped else next(iter(values), None)

    def inputs(self, task_id: str, map_index: int | None = None) -> Any:
        """Return the arguments that the task's latest attempt got, by name. For a mapped task with no index, a list.

        It waits for the run to end if the task has yet to get them. Files and secrets come as in `result`.
        """
        wait = partial(self._await_end, None, None)
        return inputs.Inputs(self._client, self.dag_id, self.run_id, task_id).read(map_index, wait, self._decode)

    def logs(
        self,
        task_id: str | None = None,
        *,
        map_index: int = UNMAPPED,
        try_number: int | None = None,
        follow: bool = False,
    ) -> Iterator[str]:
        """Yield the lines of a task's latest try or, with `follow`, of each try until it ends. With no task, of them
        all.
        """
        tokens: dict[tuple[str, int, int], str | None] = {}
        while True:
            is_live = follow and self.state in LIVE
            found = self.task_instances(task_id)
            if task_id and not found:
                raise NotFoundError(f"There is no task {task_id!r} in run {self.run_id!r}")
            found = [one for one in found if map_index in (UNMAPPED, one.map_index)]
            for one in sorted((one for one in found if one.start_date), key=lambda one: one.start_date or 0):
                prefix = "" if task_id and len(found) == 1 else f"{instance_name(one.task_id, one.map_index)} | "
                for number in (
                    [try_number] if try_number else range(1 if follow else one.try_number, one.try_number + 1)
                ):
                    yield from (prefix + line for line in self._new_lines(one, number, tokens))
            if not is_live or (task_id and all(one.state in FINISHED for one in found)):
                return
            time.sleep(REFRESH_SECONDS)

    def _new_lines(
        self, instance: rest.TaskInstance, number: int, tokens: dict[tuple[str, int, int], str | None]
    ) -> Iterator[str]:
        """Yield the unread lines of a try's log. Its token is None once all of it has been read."""
        key = (instance.task_id, instance.map_index, number)
        path = self._path("taskInstances", instance.task_id, "logs", str(number))
        while (token := tokens.get(key, "0-0")) is not None:
            log = self._client.request(rest.Log, "GET", path, query={"map_index": instance.map_index, "token": token})
            yield from (line.event for line in log.content)
            # A sensor's try goes on in further attempts.
            is_over = number < instance.try_number or instance.state in FINISHED
            tokens[key] = log.continuation_token or (None if is_over else log.resume_token)
            if not log.content or not log.continuation_token:
                return

    def _path(self, *parts: str) -> str:
        return run_path(self.dag_id, self.run_id, *parts)

    def _await_end(self, timeout: float | None, progress: bool | None) -> RunState:
        display, began = Display(), time.monotonic()
        shows = display.is_watched if progress is None else progress
        query, heard = {"interval": REFRESH_SECONDS if shows or timeout is not None else 10}, began
        try:
            while True:
                try:
                    for report in self._client.lines(self._path("wait"), query):
                        state, heard = RunState(report["state"]), time.monotonic()
                        if state not in LIVE:
                            return state
                        if timeout is not None and heard - began >= timeout:
                            raise TimeoutError(f"{self!r} is still {state} after {timeout:g} s. It goes on.")
                        if shows and heard - began > REFRESH_SECONDS:
                            tasks = self._client.request(dict[str, dict[str, int]], "GET", self._path("taskCounts"))
                            display.show(describe(self.dag_id, state, tasks, heard - began))
                except UnreachableError:
                    if time.monotonic() - heard > (OUTAGE_SECONDS if timeout is None else began + timeout - heard):
                        raise
                    time.sleep(REFRESH_SECONDS)
        finally:
            display.close()

    def _failure(self, task_id: str | None = None) -> RunFailedError:
        """Return the error of the named task, or else of the first that failed by itself."""
        query = {"state": "failed", "order_by": "end_date"}
        failed = list(self._client.all_of(rest.TaskInstance, self._path("taskInstances"), "task_instances", query))
        if (note := self.info().note) == CANCELLED or not failed:
            return RunFailedError(
                f"{self!r} {'failed' if self.state is RunState.FAILED else 'was stopped'}. {note or ''}".strip()
            )
        culprit = min(failed, key=lambda one: (one.task_id != task_id, one.parent_task_id is not None))
        log = "\n".join(self._new_lines(culprit, culprit.try_number, {})) if culprit.start_date else ""
        return TaskFailedError(culprit, log[log.rfind(_TRACEBACK) :] if _TRACEBACK in log else "")

    def _decode(self, texts: Collection[str], snapshot_id: str) -> list[Any]:
        storage = _ServersValues(self._client)
        with _decoding:
            try:
                sys.modules.update(self._modules)
                return [decode(text, storage) for text in texts]
            except ModuleNotFoundError:
                # The value is of a class from the run's own code, which this process has not seen.
                with self._code(snapshot_id):
                    return [decode(text, storage) for text in texts]
            finally:
                for name in self._modules:
                    sys.modules.pop(name, None)

    @contextmanager
    def _code(self, snapshot_id: str) -> Iterator[None]:
        with tempfile.TemporaryDirectory(prefix="rayflow-code-") as root:
            limits = self._client.snapshot_limits()
            extract(io.BytesIO(b"".join(self._client.chunks(path_of("snapshots", snapshot_id)))), Path(root), limits)
            with CodeScope(Path(root)) as scope, scope.importing(Path(root)):
                yield


class _ServersValues(Storage):
    """Big values and the parts of stored files, read through the API."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def open(self, name: str) -> IO[bytes]:
        return stream_of(self._chunks(name))

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        return b"".join(self._chunks(name))[start:end]

    def local_path(self, name: str) -> None:
        return None

    def _chunks(self, name: str) -> Iterator[bytes]:
        return self._client.chunks(path_of(*name.split("/")), {"reveal": True})
