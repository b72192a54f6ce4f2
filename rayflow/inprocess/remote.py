"""The world of a task that is debugged: a server's run for reading, and a scratch folder for all that it writes."""

import json
import logging
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

import msgspec

from rayflow.client.rest import Client, run_path
from rayflow.client.runs import _ServersValues
from rayflow.inprocess.sandbox import Sandbox
from rayflow.model.api import rest
from rayflow.model.errors import ForbiddenError, InvalidError, NotFoundError
from rayflow.model.masking import MASK
from rayflow.model.protocol.task_queries import RunFilter, SeenInstance
from rayflow.model.protocol.work import ConnectionRecord, InstanceSummary, RunRequest, RunSummary
from rayflow.model.states import RunState, RunType
from rayflow.storage.sealed_values import SealingStorage

log = logging.getLogger("rayflow.test")


class RemoteSandbox(Sandbox):
    """Sends the server nothing but GET requests."""

    def __init__(self, client: Client, *, is_local: bool) -> None:
        """With `is_local`, Variables and Connections come whole from this machine's installation."""
        super().__init__({}, {}, _not_triggered, reads_installation=is_local)
        self._client, self._is_local = client, is_local
        self.storage = _OverServer(self.storage, _ServersValues(client))

    def get_variable(self, key: str) -> str | None:
        if self._is_local or key in self._variables:
            return super().get_variable(key)
        try:
            value = self._client.variable(key).value
        except NotFoundError:
            return None
        except ForbiddenError:
            value = MASK
        if value and MASK in value:
            raise _withheld(f"Variable {key!r}", f"RAYFLOW_VAR_{key.upper()}")
        return value

    def get_variable_with_origin(self, key: str) -> tuple[str, str | None] | None:
        if self._is_local or key in self._variables:
            return super().get_variable_with_origin(key)
        return None if (value := self.get_variable(key)) is None else (value, None)

    def get_connection(self, conn_id: str) -> ConnectionRecord | None:
        if self._is_local:
            return super().get_connection(conn_id)
        withheld = _withheld(f"Connection {conn_id!r}", f"RAYFLOW_CONN_{conn_id.upper()}")
        try:
            found = self._client.connection(conn_id)
        except NotFoundError:
            return None
        except ForbiddenError:
            raise withheld from None
        fields = {name: getattr(found, name) for name in ConnectionRecord.__struct_fields__[1:]}
        if any(MASK in str(value) for value in fields.values()):
            raise withheld
        return ConnectionRecord(conn_id, **fields)

    def pull(self, dag_id: str, run_id: str, task_id: str | None, key: str, map_index: int | None) -> Mapping[int, str]:
        try:
            if task_id is None or not key:
                if (latest := self._latest_entry(dag_id, run_id, task_id, key)) is None:
                    return {}
                task_id, key, map_index = latest.task_id, latest.key, latest.map_index
            path = run_path(dag_id, run_id, "taskInstances", task_id, "values")
            values = self._client.request(rest.StoredValues, "GET", path, query={"key": key, "reveal": True}).values
        except NotFoundError:
            return {}
        return {index: text for index, text in values.items() if map_index in (None, index)}

    def _latest_entry(self, dag_id: str, run_id: str, task_id: str | None, key: str) -> rest.XCom | None:
        path = run_path(dag_id, run_id, "taskInstances", task_id or "~", "xcomEntries")
        query = {"order_by": "-timestamp"} | ({"xcom_key": key} if key else {})
        return next(self._client.all_of(rest.XCom, path, "xcom_entries", query), None)

    def pull_prior(self, dag_id: str, run_id: str, task_id: str, key: str) -> Mapping[int, str]:
        for run in self._runs_up_to(dag_id, run_id):
            if values := self.pull(dag_id, run.run_id, task_id, key, None):
                return values
        return {}

    def previous_run(self, dag_id: str, run_id: str, state: str | None) -> RunSummary | None:
        return next((run for run in self._runs_up_to(dag_id, run_id)[1:] if state in (None, run.state)), None)

    def _runs_up_to(self, dag_id: str, run_id: str) -> list[RunSummary]:
        """Return a run and those before it, the latest first."""
        runs = sorted(self._client.runs(dag_id), key=lambda run: run.logical_date or run.run_after, reverse=True)
        position = next((at for at, run in enumerate(runs) if run.dag_run_id == run_id), len(runs))
        # Other teams may have submitted under the same id.
        return [_summary(run) for run in runs[position:] if run.team in (None, runs[position].team)]

    def find_runs(self, wanted: RunFilter) -> list[RunSummary]:
        def is_wanted(run: RunSummary) -> bool:
            lists = (wanted.run_ids, wanted.logical_dates, wanted.states, wanted.run_types)
            values = (run.run_id, run.logical_date, run.state, run.run_type)
            is_listed = all(listed is None or value in listed for listed, value in zip(lists, values, strict=True))
            return is_listed and (wanted.earliest or _date(run)) <= _date(run) <= (wanted.latest or _date(run))

        found = sorted(filter(is_wanted, map(_summary, self._client.runs(wanted.dag_id or "~"))), key=_date)
        return found[-1:] if wanted.only_latest else found

    def get_run_conf(self, dag_id: str, run_id: str) -> str:
        return json.dumps(self._client.request(rest.DagRun, "GET", run_path(dag_id, run_id)).conf)

    def task_instances(self, dag_id: str, run_id: str) -> list[InstanceSummary]:
        return [
            InstanceSummary(one.task_id, one.map_index, one.state, one.try_number, one.start_date, one.end_date)
            for one in self._client.task_instances(dag_id, run_id)
        ]

    def find_instances(self, wanted: RunFilter, task_ids: list[str] | None, group_id: str | None) -> list[SeenInstance]:
        def is_wanted(task_id: str) -> bool:
            is_member = group_id is not None and task_id.startswith(f"{group_id}.")
            return is_member or task_id in (task_ids or ()) or not (task_ids or group_id)

        return [
            SeenInstance(run.run_id, one.task_id, one.map_index, one.state)
            for run in self.find_runs(wanted)
            for one in self.task_instances(run.dag_id, run.run_id)
            if is_wanted(one.task_id)
        ]

    def reset_run(self, request: RunRequest) -> RunSummary:
        return _not_triggered(request)


class _OverServer(SealingStorage):
    """Reads big values through the API, and writes only to a scratch folder."""

    def __init__(self, scratch: SealingStorage, server: _ServersValues) -> None:
        super().__init__(scratch.url, scratch.keyring, scratch.masker)
        self._server = server

    def _is_remote(self, name: str) -> bool:
        return name.startswith("values/") and not self.exists(name)

    def open(self, name: str) -> IO[bytes]:
        return self._server.open(name) if self._is_remote(name) else super().open(name)

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        return self._server.read(name, start, end) if self._is_remote(name) else super().read(name, start, end)

    def local_path(self, name: str) -> Path | None:
        return None if self._is_remote(name) else super().local_path(name)


def _not_triggered(request: RunRequest) -> RunSummary:
    log.warning("No run of %s is triggered while a task is debugged. It counts as a success.", request.dag_id)
    run_id, kind, now = request.run_id or "not_triggered", RunType.OPERATOR_TRIGGERED, datetime.now(UTC)
    return RunSummary(0, request.dag_id, run_id, kind, RunState.SUCCESS, now, logical_date=request.logical_date)


def _withheld(what: str, variable: str) -> InvalidError:
    return InvalidError(f"The server does not give out the secrets of the {what}. Set it here, as {variable}.")


def _summary(run: rest.DagRun) -> RunSummary:
    fields = {name: getattr(run, name) for name in RunSummary.__struct_fields__ if hasattr(run, name)}
    return msgspec.convert(fields | {"id": 0, "run_id": run.dag_run_id}, RunSummary)


def _date(run: RunSummary) -> datetime:
    return run.logical_date or run.run_after
