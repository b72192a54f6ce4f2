"""The runtime that DAG code gets during an attempt."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import msgspec
from cachetools import FIFOCache

from rayflow.bundles.layout import loads_a_pickle
from rayflow.bundles.snapshots.content_cache import ContentCache
from rayflow.client.execution_api import ExecutionApi
from rayflow.model.bundles import BundleOptions
from rayflow.model.envelopes import DataKey
from rayflow.model.errors import InvalidError
from rayflow.model.masking import Masker
from rayflow.model.protocol.children import ChildRequest, ChildResponse
from rayflow.model.protocol.work import Assignment, CurveEnd, Input, Metric, Order, Outcome, Pushed
from rayflow.model.records import Records
from rayflow.sdk.definitions.xcom_arg import split_ahead
from rayflow.sdk.runtime import WorkingFolder
from rayflow.sdk.secrets.masking import hide_all
from rayflow.storage.failures import ATTEMPT_OUTAGE_SECONDS
from rayflow.storage.files import Storage
from rayflow.storage.sealed_values import SealingStorage
from rayflow.storage.sealing import Keyring
from rayflow.worker import preemption
from rayflow.worker.folders import NodeFolder, WorkerFolder
from rayflow.worker.inputs import KEPT_INPUTS, InputKey, input_key
from rayflow.worker.journal import Entry, Journal
from rayflow.worker.messages import RunnerSpec
from rayflow.worker.reporting.metrics import MetricBuffer
from rayflow.worker.reporting.output import (
    record_secret,
    recorded_secrets,
    secrets_of_environment,
    secrets_of_run,
    storable,
)
from rayflow.worker.reporting.pushed import PushedValues
from rayflow.worker.reporting.records import describe_records
from rayflow.worker.reporting.rendered import describe_fields

LONGEST_LABEL = 250
MOST_ASSET_EVENTS = 10_000
ASSET_EVENT_BYTES = 4 << 20
# In JSON, unless its backslash is itself escaped.
NUL = re.compile(rb"(?<!\\)(\\\\)*\\u0000")


class WorkerRuntime(ExecutionApi):
    """Answers from the work order what it can, and asks the Task Execution API for the rest."""

    runs_children_inline = False

    def __init__(
        self, spec: RunnerSpec, node: NodeFolder, folder: WorkerFolder, journal: Journal, options: BundleOptions
    ) -> None:
        super().__init__(spec.config.api_url)
        self.installation = spec.config.name
        self._given_key: DataKey | None = None
        keyring = Keyring(self._data_key)
        self.storage = SealingStorage(spec.config.storage_url, keyring, self._all_secrets, ATTEMPT_OUTAGE_SECONDS)
        # For what is sealed already, if it has to be.
        self._plain_storage = Storage.for_attempts(spec.config.storage_url)
        # The attempts that it runs itself are proved to start no process and to read no variable.
        self._proving_pid = None if spec.mode == "replica" else os.getpid()
        self._of_environment = secrets_of_environment()
        self._has_load_read_secret = False
        self._recorded_bytes = 0
        self.run_environment: Mapping[str, str] = spec.run_environment
        self._of_run = secrets_of_run(spec.run_environment)
        self._alias, self._options = Path(spec.root), options
        self.note_working_folder()
        self._metrics: MetricBuffer | None = None
        self.masker = Masker()
        self._node, self._folder = node, folder
        self._journal = journal
        self._fetched = FIFOCache[InputKey, Mapping[int, str]](KEPT_INPUTS)

    def share_access(self, token: str) -> None:
        """Let new interpreters that the attempt starts use its token. In a variable, it would end up in logs."""
        # Written over, since a file that was truncated goes to disk as it is closed.
        file = os.open(self._folder.access, os.O_WRONLY | os.O_CREAT, 0o600)
        os.write(file, f"{self._base_url}\n{token}\n".encode())
        os.close(file)

    def keep_fetched(self, assignment: Assignment, inputs: list[Input]) -> None:
        """Hold large inputs ready, for this process and its forks."""
        self.token, self._given_key = assignment.orders[0].token, assignment.data_key
        for sent in inputs:
            values = self._fetched[input_key(assignment.run, sent)] = sent.values or {}
            with suppress(Exception):  # The attempt will try for itself, and report what goes wrong.
                split_ahead(values, self.storage)

    def begin(self, assignment: Assignment, order: Order) -> None:
        self.token = order.token
        self._assignment = assignment
        self._attempt_id = order.attempt_id
        self._may_have_waited = order.try_started_at is not None
        self._pushed = PushedValues(self._plain_storage, assignment.needed_keys, lambda: self._own_client().push_values)
        self.rendered: str | None = None
        self.inputs: str | None = None
        self.map_label: str | None = None
        self._records = Records()
        self.storage.held.clear()
        self._recorded_bytes = 0
        # A replica's, or those read as the file loaded. The file of an earlier attempt's is gone.
        for secret in self.masker.secrets:
            record_secret(self._folder, secret)
        for secret in self._of_run:
            self.hide(secret)
        if self._of_environment and (self._has_load_read_secret or os.getpid() != self._proving_pid):
            for secret in self._of_environment:
                self.hide(secret)

    @contextmanager
    def loading_for_all(self) -> Iterator[None]:
        """Note whether a shared load reads a secret from the environment, which its proved attempts then have too."""
        kind: Any = type(os.environ)
        read = kind.__getitem__

        def noting(environ: object, name: object) -> object:
            value = read(environ, name)
            self._has_load_read_secret |= any(secret in os.fsdecode(value) for secret in self._of_environment)
            return value

        kind.__getitem__ = noting
        try:
            yield
        finally:
            kind.__getitem__ = read

    def store_result(self, outcome: Outcome) -> None:
        """Make durable whatever is too large for the outcome to carry. Raises if that cannot be done."""
        _check_outcome(outcome)
        for value in outcome.values:
            self._pushed.add(value)
        self._pushed.flush()

    def end(self, outcome: Outcome) -> None:
        """Fill in the values, metrics and records that the outcome carries."""
        metrics, self._metrics = self._metrics, None
        self._pushed.close()
        outcome.values, outcome.metrics = tuple(self._pushed.carried.values()), metrics.close() if metrics else ()
        outcome.records = describe_records(self._records, self.masker)

    def _own_client(self) -> ExecutionApi:
        """A client with the attempt's token, for a thread that may still be sending when the next attempt begins."""
        api = ExecutionApi(self._base_url)
        api.token = self.token
        return api

    def _data_key(self, name: str | None) -> DataKey:
        given = self._given_key
        return given if given and name in (None, given.name) else self.get_data_key(name)

    def note_working_folder(self) -> None:
        """Find the working folder again. To be called when the copy of the snapshot has moved."""
        root, options = self._alias.resolve(), self._options
        paths = tuple(str(self._alias / folder) for folder in options.import_paths)
        self._working_folder = WorkingFolder(root / options.working_folder, root, self._alias, paths)

    def working_folder(self) -> WorkingFolder:
        return self._working_folder

    def snapshot_files(self) -> Mapping[str, str]:
        run = self._assignment.run
        manifest = ContentCache(self._plain_storage, self._node.contents).manifest(run.snapshot_id)
        files = {name: entry.digest for name, entry in manifest.items()}
        stem = run.file.removesuffix(".py")
        if f"{stem}.pickle" in files and loads_a_pickle(self._alias / run.file):
            return {name: digest for name, digest in files.items() if name.rpartition(".")[0] != stem}
        return files

    def scratch_folder(self) -> Path:
        self._folder.scratch.mkdir(exist_ok=True)
        return self._folder.scratch

    def cache_folder(self) -> Path:
        return self._node.files

    def is_draining(self) -> bool:
        return self._node.draining.exists() or self._folder.notice.exists()

    def preemption_notice(self) -> str | None:
        notice = preemption.read_notice(self._folder)
        return notice.text if notice else None

    def has_grace_ended(self) -> bool:
        return self._folder.notice.exists() and self._folder.cut_short.exists()

    def end_grace(self) -> None:
        self._folder.cut_short.touch()

    def note_checkpoint(self, interval: float | None) -> None:
        preemption.note_checkpoint(self._folder, interval)

    def show_progress(self) -> None:
        os.utime(self._folder.output)

    def log_metric(self, metric: Metric) -> None:
        self._metric_buffer().add(metric)
        self.show_progress()

    def report_records(self, new: Records) -> None:
        self._records.update(new)
        self._journal.append(Entry.RECORDED, self._attempt_id, msgspec.msgpack.encode(new))

    def curve_end(self) -> CurveEnd | None:
        end = self._metric_buffer().end()
        return end if end.next_steps or end.unsent else None

    def continue_curves(self, attempt_id: int, end: CurveEnd) -> None:
        self._metric_buffer().continue_from(attempt_id, end)

    def _metric_buffer(self) -> MetricBuffer:
        if self._metrics is None:
            api = self._own_client()
            self._metrics = MetricBuffer(api.log_metrics, api.next_metric_steps, self._may_have_waited)
        return self._metrics

    def request_children(self, request: ChildRequest) -> ChildResponse:
        if request.is_waiting:
            self.show_progress()
        # A connection for each, so that an earlier attempt of a replica can never be given a later one's response.
        with Client(str(self._folder.child_socket)) as worker:
            worker.send_bytes(msgspec.msgpack.encode(request))
            return msgspec.msgpack.decode(worker.recv_bytes(), type=ChildResponse)

    def hide(self, secret: str) -> None:
        if self.masker.add(secret):
            record_secret(self._folder, secret)

    def _all_secrets(self) -> Masker:
        """The attempt's masker, with the secrets that its child processes have read."""
        if os.getpid() != self._proving_pid:
            with suppress(FileNotFoundError):
                if (size := self._folder.secrets.stat().st_size) != self._recorded_bytes:
                    self._recorded_bytes = size
                    for secret in recorded_secrets(self._folder).secrets:
                        self.masker.add(secret)
        return self.masker

    def pull(self, dag_id: str, run_id: str, task_id: str | None, key: str, map_index: int | None) -> Mapping[int, str]:
        run = self._assignment.run
        for sent in self._assignment.inputs:
            if (sent.task_id, sent.key, run.run_id, run.dag_id) != (task_id, key, run_id, dag_id):
                continue
            values = self._values_of(sent)
            if map_index is not None and map_index in values:
                return {map_index: values[map_index]}
            if sent.complete:
                return values if map_index is None else {}
        return super().pull(dag_id, run_id, task_id, key, map_index)

    def _values_of(self, sent: Input) -> Mapping[int, str]:
        run = self._assignment.run
        if (key := input_key(run, sent)) in self._fetched:
            return self._fetched[key]
        if sent.values is not None:
            return sent.values
        values = self._fetched[key] = super().pull(run.dag_id, run.run_id, sent.task_id, sent.key, None)
        return values

    def push(self, value: Pushed) -> None:
        if carried := self._pushed.add(value):
            self._journal.append(Entry.PUSHED, self._attempt_id, msgspec.msgpack.encode(carried))

    def report_inputs(self, inputs: str) -> None:
        self.inputs = inputs
        self._journal.append(Entry.GIVEN, self._attempt_id, inputs.encode())

    def report_rendered(self, fields: Mapping[str, Any], map_label: str | None) -> None:
        self.rendered = describe_fields(fields, self.masker, found := set[str]())
        if found - self.masker.secrets:  # What a name gives away may be in another field too, and in the log.
            hide_all(found, self)
            self.rendered = describe_fields(fields, self.masker, found)
        self.map_label = map_label and storable(self.masker.mask(map_label)[:LONGEST_LABEL])
        record = msgspec.msgpack.encode((self.rendered, self.map_label, time.time()))
        self._journal.append(Entry.RENDERED, self._attempt_id, record)


def _check_outcome(outcome: Outcome) -> None:
    """Refuse here what the database would, or what is too large, since there it would hold up every other run."""
    if outcome.deferral or outcome.asset_updates or outcome.skip:
        try:
            text = msgspec.json.encode((outcome.deferral, outcome.asset_updates, outcome.skip))
        except (TypeError, ValueError) as error:
            raise InvalidError(f"The task's result cannot be stored: {error}") from None
        if NUL.search(text):
            raise InvalidError("The names of assets, triggers and tasks cannot contain a NUL character")
        events = outcome.asset_updates
        if len(events) > MOST_ASSET_EVENTS or len(msgspec.json.encode(events)) > ASSET_EVENT_BYTES:
            raise InvalidError(
                f"One attempt can record at most {MOST_ASSET_EVENTS:,} asset events, of {ASSET_EVENT_BYTES >> 20} MiB "
                "in all. Spread them over the instances of a mapped task, or make their extras smaller."
            )
