"""The client of the Task Execution API: how a task, which has no database, reaches the store."""

import os
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TypeVar, overload

import msgspec

from rayflow.client.failures import error_of
from rayflow.model.assets import AssetRef, AssetSpec
from rayflow.model.envelopes import DataKey
from rayflow.model.errors import InvalidError, RayflowError
from rayflow.model.protocol.resume import EarlierRun
from rayflow.model.protocol.task_queries import DagOutline, EventFilter, RunFilter, SeenEvent, SeenInstance, StateOwner
from rayflow.model.protocol.work import ConnectionRecord, InstanceSummary, Metric, Pushed, RunRequest, RunSummary
from rayflow.storage.outages import OutagePolicy

if TYPE_CHECKING:
    import httpx

T = TypeVar("T")

# Marks a request whose earlier copy may have been carried out.
REPEAT_HEADER = "rayflow-repeat"
OUTAGE_STATUSES = (502, 503, 504)
BUSY = 429
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 2
TIMEOUTS = {"connect": 10, "read": 120, "write": 120, "pool": 120}


class _Outage(Exception):
    """The server is down or busy, so the request may succeed later."""


class ExecutionApi:
    """Calls the Task Execution API, from any thread. A call waits out an outage of up to `outage_seconds`."""

    def __init__(self, base_url: str, outage_seconds: float = 900) -> None:
        self.token = ""
        self._base_url = base_url.rstrip("/")
        self._outages = OutagePolicy(
            f"the API server at {self._base_url}",
            lambda error: isinstance(error, _Outage),
            outage_seconds,
            FIRST_PAUSE,
            LONGEST_PAUSE,
        )
        self._transports: dict[int, httpx.HTTPTransport] = {}

    def disconnect(self) -> None:
        """Close the connections. The next call connects again."""
        while self._transports:
            self._transports.popitem()[1].close()

    def log_metrics(self, batch: list[Metric]) -> None:
        self._call(Any, "log_metrics", batch=batch)

    def push_values(self, values: list[Pushed]) -> None:
        self._call(Any, "push_values", values=values)

    def next_metric_steps(self, earlier_id: int | None) -> dict[str, int]:
        return self._call(dict[str, int], "next_metric_steps", earlier_id=earlier_id)

    def child_metrics(
        self, dag_id: str, run_id: str, task_id: str, map_index: int
    ) -> dict[str, dict[int, float | None]]:
        place = {"dag_id": dag_id, "run_id": run_id, "task_id": task_id, "map_index": map_index}
        return self._call(dict[str, dict[int, float | None]], "child_metrics", **place)

    def get_variable(self, key: str) -> str | None:
        value: str | None = self._call(str | None, "get_variable", key=key)
        return value

    def get_variable_with_origin(self, key: str) -> tuple[str, str | None] | None:
        found: tuple[str, str | None] | None
        found = self._call(tuple[str, str | None] | None, "get_variable_with_origin", key=key)
        return found

    def set_variable(self, key: str, value: str, description: str | None, origin: str | None = None) -> None:
        self._call(Any, "set_variable", key=key, value=value, description=description, origin=origin)

    def get_data_key(self, name: str | None) -> DataKey:
        return self._call(DataKey, "get_data_key", name=name)

    def delete_variable(self, key: str) -> None:
        self._call(Any, "delete_variable", key=key)

    def get_connection(self, conn_id: str) -> ConnectionRecord | None:
        record: ConnectionRecord | None = self._call(ConnectionRecord | None, "get_connection", conn_id=conn_id)
        return record

    def get_run_environment(self, run: int) -> dict[str, str]:
        return self._call(dict[str, str], "get_run_environment", run=run)

    def pull(self, dag_id: str, run_id: str, task_id: str | None, key: str, map_index: int | None) -> Mapping[int, str]:
        values: dict[int, str] = self._call(
            dict[int, str], "pull", dag_id=dag_id, run_id=run_id, task_id=task_id, key=key, map_index=map_index
        )
        return values

    def pull_prior(self, dag_id: str, run_id: str, task_id: str, key: str) -> Mapping[int, str]:
        values: dict[int, str] = self._call(
            dict[int, str], "pull_prior", dag_id=dag_id, run_id=run_id, task_id=task_id, key=key
        )
        return values

    def trigger_run(self, request: RunRequest) -> RunSummary:
        # This settles the default run id, so that a repeat of the request cannot make a second run.
        settled = msgspec.structs.replace(request, run_after=request.run_after or datetime.now(UTC))
        run: RunSummary = self._call(RunSummary, "trigger_run", request=settled)
        return run

    def get_run(self, dag_id: str, run_id: str) -> RunSummary | None:
        run: RunSummary | None = self._call(RunSummary | None, "get_run", dag_id=dag_id, run_id=run_id)
        return run

    def get_run_conf(self, dag_id: str, run_id: str) -> str:
        return self._call(str, "get_run_conf", dag_id=dag_id, run_id=run_id)

    def previous_run(self, dag_id: str, run_id: str, state: str | None) -> RunSummary | None:
        run: RunSummary | None = self._call(
            RunSummary | None, "previous_run", dag_id=dag_id, run_id=run_id, state=state
        )
        return run

    def task_instances(self, dag_id: str, run_id: str) -> list[InstanceSummary]:
        found: list[InstanceSummary] = self._call(list[InstanceSummary], "task_instances", dag_id=dag_id, run_id=run_id)
        return found

    def reset_run(self, request: RunRequest) -> RunSummary:
        return self._call(RunSummary, "reset_run", request=request)

    def find_runs(self, wanted: RunFilter) -> list[RunSummary]:
        return self._call(list[RunSummary], "find_runs", wanted=wanted)

    def find_instances(self, wanted: RunFilter, task_ids: list[str] | None, group_id: str | None) -> list[SeenInstance]:
        return self._call(list[SeenInstance], "find_instances", wanted=wanted, task_ids=task_ids, group_id=group_id)

    def outline_dag(self, dag_id: str) -> DagOutline | None:
        outline: DagOutline | None = self._call(DagOutline | None, "outline_dag", dag_id=dag_id)
        return outline

    def earlier_runs(self, key: str) -> list[EarlierRun]:
        return self._call(list[EarlierRun], "earlier_runs", key=key)

    def first_computed(self, task_ids: list[str]) -> str | None:
        task_id: str | None = self._call(str | None, "first_computed", task_ids=task_ids)
        return task_id

    def claim_checkpoint(self, saved_by: int) -> bool:
        return self._call(bool, "claim_checkpoint", saved_by=saved_by)

    def count_reschedules(self) -> int:
        return self._call(int, "count_reschedules")

    def close_question(self) -> str | None:
        answer: str | None = self._call(str | None, "close_question")
        return answer

    def find_asset(self, ref: AssetRef) -> AssetSpec | None:
        asset: AssetSpec | None = self._call(AssetSpec | None, "find_asset", ref=ref)
        return asset

    def asset_events(self, wanted: EventFilter) -> list[SeenEvent]:
        return self._call(list[SeenEvent], "asset_events", wanted=wanted)

    def triggering_events(self, run: int) -> list[SeenEvent]:
        return self._call(list[SeenEvent], "triggering_events", run=run)

    def get_state(self, owner: StateOwner, key: str) -> str | None:
        value: str | None = self._call(str | None, "get_state", owner=owner, key=key)
        return value

    def set_state(self, owner: StateOwner, key: str, value: str, expires_at: datetime | None) -> None:
        self._call(Any, "set_state", owner=owner, key=key, value=value, expires_at=expires_at)

    def delete_state(self, owner: StateOwner, key: str | None) -> None:
        self._call(Any, "delete_state", owner=owner, key=key)

    @overload
    def _call(self, reply_type: type[T], method: str, /, **arguments: object) -> T: ...
    @overload
    def _call(self, reply_type: object, method: str, /, **arguments: object) -> Any: ...
    def _call(self, reply_type: Any, method: str, /, **arguments: object) -> Any:
        import httpx  # Slow to import, and most attempts make no call.

        from rayflow.client import tls

        try:
            body = msgspec.json.encode(arguments, enc_hook=_plain)
        except (TypeError, ValueError) as error:
            raise InvalidError(f"Invalid argument to {method}: {error}") from None
        url = f"{self._base_url}/{method}"
        headers = {"authorization": f"Bearer {self.token}".strip(), "content-type": "application/json"}

        def send() -> bytes:
            try:
                request = httpx.Request("POST", url, content=body, headers=headers, extensions={"timeout": TIMEOUTS})
                headers[REPEAT_HEADER] = "1"  # For any later try.
                response = self._transport().handle_request(request)
                content = response.read()
            except (httpx.InvalidURL, httpx.UnsupportedProtocol):
                raise InvalidError(f"[core] execution_api_server_url is not an HTTP URL: {self._base_url}") from None
            except httpx.TransportError as error:
                tls.raise_if_refused(self._base_url, error)
                raise _Outage(error) from None
            if response.is_success:
                return content
            refusal = error_of(response.status_code, content, response.headers.get("location"))
            if response.status_code in (*OUTAGE_STATUSES, BUSY):
                raise _Outage(refusal)
            raise refusal

        try:
            return msgspec.json.decode(self._outages.call(send), type=reply_type)
        except _Outage as outage:
            seconds = self._outages.seconds
            raise RayflowError(f"The API server at {self._base_url} was down for {seconds:g} s: {outage}") from None
        except msgspec.DecodeError as error:  # Such as a proxy's own login page.
            raise RayflowError(f"{self._base_url} does not answer as a Rayflow server does: {error}") from None

    def _transport(self) -> "httpx.HTTPTransport":
        """Return this process's HTTP transport.

        A bare transport reads no proxy variables and logs nothing. A task's forks each get their own.
        """
        import httpx

        from rayflow.client import tls

        if (pid := os.getpid()) not in self._transports:
            self._transports.setdefault(pid, httpx.HTTPTransport(verify=tls.context_for(self._base_url)))
        return self._transports[pid]


def _plain(value: object) -> object:
    """Make subclasses of the built-in types, such as pendulum's dates, fit for JSON."""
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, str):
        return "".join(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")
