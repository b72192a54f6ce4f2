"""The world of a test run: a scratch database, with the installation behind it for reading."""

import logging
import secrets
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rayflow.model.access import UNLIMITED
from rayflow.model.assets import AssetRef, AssetSpec
from rayflow.model.dag_spec import DagSpec
from rayflow.model.envelopes import DataKey
from rayflow.model.masking import Masker
from rayflow.model.protocol.children import ChildRequest, ChildResponse
from rayflow.model.protocol.task_queries import DagOutline, EventFilter, RunFilter, SeenEvent, SeenInstance
from rayflow.model.protocol.work import (
    ConnectionRecord,
    CurveEnd,
    InstanceSummary,
    Metric,
    Pushed,
    RunRequest,
    RunSummary,
)
from rayflow.model.records import Records
from rayflow.operations.secrets.secrets_store import SecretsStore
from rayflow.operations.task_requests import TaskRequests
from rayflow.sdk.runtime import WorkingFolder, running
from rayflow.settings import settings
from rayflow.storage.files import Storage
from rayflow.storage.sealed_values import SealingStorage
from rayflow.storage.sealing import NAME_BYTES, Keyring
from rayflow.storage.spills import unspilled
from rayflow.store.db.database import existing_database, scratch_database
from rayflow.store.definitions import dag_files, dags, versions

log = logging.getLogger("rayflow.test")

SNAPSHOT_ID = "test"


class Sandbox(TaskRequests):
    """The runtime of a test run's tasks. Nothing that they do through it reaches the installation."""

    installation = "test"
    runs_children_inline = True

    def __init__(
        self,
        variables: Mapping[str, str],
        connections: Mapping[str, ConnectionRecord],
        run_other: Callable[[RunRequest], RunSummary],
        *,
        reads_installation: bool = True,
    ) -> None:
        folder = tempfile.mkdtemp(prefix="rayflow-test-")
        # The finished run goes on reading from it.
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        database = scratch_database(f"{folder}/rayflow.db")
        super().__init__(database, SecretsStore(database, settings()), 0)
        installed = existing_database(settings()) if reads_installation else None
        self._installation = (
            TaskRequests(installed, SecretsStore(installed, settings(), UNLIMITED), 0) if installed else None
        )
        self._variables: dict[str, str | None] = dict(variables)
        self._connections = connections
        self._run_other = run_other
        self._dag_ids: set[str] = set()
        self._origins: dict[str, str | None] = {}
        self._data_key = DataKey(secrets.token_hex(NAME_BYTES // 2), secrets.token_bytes(32))
        self.storage = SealingStorage(folder, Keyring(self.get_data_key), lambda: self.masker)
        self.run_environment: Mapping[str, str] = {}
        self._working_folder = WorkingFolder(Path.cwd())
        self.masker = Masker()
        self.pushed: list[Pushed] = []
        # Set by whoever runs an attempt.
        self.run_children: Callable[[ChildRequest], ChildResponse] | None = None
        # Of child tasks, whose parents may ask for them.
        self._curves: dict[tuple[str, str, str, int], dict[str, dict[int, float | None]]] = defaultdict(dict)

    def register(self, spec: DagSpec) -> None:
        dag_id, file, now = spec.header.dag_id, spec.header.file, datetime.now(UTC)
        self._dag_ids.add(dag_id)
        with self.database.write() as conn:
            dags.add_dag(conn, dag_id, file, is_paused=False)
            dags.activate(conn, dag_id, file, versions.add_version(conn, spec, 1, "", SNAPSHOT_ID, now))
            dag_files.record_file(conn, file, SNAPSHOT_ID, None, self._dag_ids, now)

    def _home_of(self, dag_id: str | None) -> Any:
        return self._installation if self._installation and dag_id not in self._dag_ids else super()

    def get_variable(self, key: str) -> str | None:
        if key in self._variables or self._installation is None:
            return self._variables.get(key)
        return self._installation.get_variable(key)

    def get_variable_with_origin(self, key: str) -> tuple[str, str | None] | None:
        if key in self._variables or self._installation is None:
            return None if (value := self._variables.get(key)) is None else (value, self._origins.get(key))
        return self._installation.get_variable_with_origin(key)

    def set_variable(self, key: str, value: str, description: str | None, origin: str | None = None) -> None:
        self._variables[key], self._origins[key] = value, origin

    def get_data_key(self, name: str | None) -> DataKey:
        """Give a key of the sandbox's own, since there may be no installation, and a test must not make one."""
        is_own = name in (None, self._data_key.name)
        return self._installation.get_data_key(name) if self._installation and not is_own else self._data_key

    def delete_variable(self, key: str) -> None:
        self._variables[key] = None

    def get_connection(self, conn_id: str) -> ConnectionRecord | None:
        if conn_id in self._connections or self._installation is None:
            return self._connections.get(conn_id)
        return self._installation.get_connection(conn_id)

    def hide(self, secret: str) -> None:
        self.masker.add(secret)

    def working_folder(self) -> WorkingFolder:
        return self._working_folder

    def snapshot_files(self) -> Mapping[str, str]:
        return {}

    def scratch_folder(self) -> Path:
        return Path(self.storage.url)

    def cache_folder(self) -> Path:
        return Path(self.storage.url, "files")

    def show_progress(self) -> None:
        """Do nothing, since nothing watches for progress."""

    def log_metric(self, metric: Metric) -> None:
        log.info("%s = %s%s", metric.name, metric.value, f" at step {metric.step}" if metric.step >= 0 else "")
        if (ti := running[-1].context.ti).order.call:
            curve = self._curves[ti.dag_id, ti.run_id, ti.task_id, ti.map_index].setdefault(metric.name, {})
            curve[metric.step if metric.step >= 0 else next(reversed(curve), -1) + 1] = metric.value

    def request_children(self, request: ChildRequest) -> ChildResponse:
        assert self.run_children is not None
        return self.run_children(request)

    def child_metrics(
        self, dag_id: str, run_id: str, task_id: str, map_index: int
    ) -> dict[str, dict[int, float | None]]:
        return self._curves[dag_id, run_id, task_id, map_index]

    def report_records(self, new: Records) -> None:
        for name, value in new.params.items():
            log.info("Param %s = %r", name, value)
        for name, artifact in new.artifacts.items():
            log.info("Artifact %s: %s of %s bytes", name, artifact.kind, f"{artifact.size:,}")

    def curve_end(self) -> None:
        """Give nothing, since metrics are only printed."""

    def continue_curves(self, attempt_id: int, end: CurveEnd) -> None:
        log.info("Going on from a checkpoint")

    def is_draining(self) -> bool:
        return False

    def preemption_notice(self) -> None:
        """Give none, since no other work runs here."""

    def has_grace_ended(self) -> bool:
        return False

    def end_grace(self) -> None:
        """Do nothing, since there is no notice."""

    def note_checkpoint(self, interval: float | None) -> None:
        """Do nothing, since only preemption asks."""

    def push(self, value: Pushed) -> None:
        self.pushed.append(value)

    def report_rendered(self, fields: Mapping[str, Any], map_label: str | None) -> None:
        """Do nothing, since there is no page to show the fields on."""

    def report_inputs(self, inputs: str) -> None:
        """Do nothing, since no client can ask for them."""

    def trigger_run(self, request: RunRequest) -> RunSummary:
        return self._run_other(request)

    def pull(self, dag_id: str, run_id: str, task_id: str | None, key: str, map_index: int | None) -> Mapping[int, str]:
        values: Mapping[int, str] = self._home_of(dag_id).pull(dag_id, run_id, task_id, key, map_index)
        if self._home_of(dag_id) is not self._installation:
            return values
        storage = Storage(settings().storage_url)
        return {index: unspilled(storage, text) for index, text in values.items()}

    def find_runs(self, wanted: RunFilter) -> list[RunSummary]:
        return list(self._home_of(wanted.dag_id).find_runs(wanted))

    def get_run_conf(self, dag_id: str, run_id: str) -> str:
        return str(self._home_of(dag_id).get_run_conf(dag_id, run_id))

    def task_instances(self, dag_id: str, run_id: str) -> list[InstanceSummary]:
        return list(self._home_of(dag_id).task_instances(dag_id, run_id))

    def find_instances(self, wanted: RunFilter, task_ids: list[str] | None, group_id: str | None) -> list[SeenInstance]:
        return list(self._home_of(wanted.dag_id).find_instances(wanted, task_ids, group_id))

    def outline_dag(self, dag_id: str) -> DagOutline | None:
        outline: DagOutline | None = self._home_of(dag_id).outline_dag(dag_id)
        return outline

    def find_asset(self, ref: AssetRef) -> AssetSpec | None:
        return super().find_asset(ref) or (self._installation.find_asset(ref) if self._installation else None)

    def asset_events(self, wanted: EventFilter) -> list[SeenEvent]:
        earlier = self._installation.asset_events(wanted) if self._installation else []
        events = sorted([*earlier, *super().asset_events(wanted)], key=lambda e: e.at, reverse=not wanted.ascending)
        return events[: wanted.limit]
