"""The routes of the REST API, as methods."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from typing import Any, Literal, Self, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from rayflow.client import tls
from rayflow.client.failures import UnreachableError, error_of
from rayflow.model.access import User
from rayflow.model.api import rest
from rayflow.model.api.rest_assets import Asset, AssetAlias, AssetEvent
from rayflow.model.api.rest_backfills import Backfill, BackfillPreview, ComingRun, ComingRuns, UnpausePreview
from rayflow.model.api.rest_teams import TeamInfo
from rayflow.model.api.usage import GpuTotal
from rayflow.model.bundles import Bundle, SnapshotLimits
from rayflow.model.dag_spec import UNMAPPED
from rayflow.model.errors import ConflictError, InvalidError, RayflowError
from rayflow.model.protocol.work import ConnectionRecord
from rayflow.model.states import RunState

T = TypeVar("T")

PAGE_SIZE = 1000
TIMEOUT = httpx.Timeout(120, connect=10)
BUSY_SECONDS = 300


class _Instances(msgspec.Struct):
    task_instances: list[rest.ChangedInstance]


class Client:
    """Calls the REST API.

    Give a token, or a user name and password. A refusal raises the matching `RayflowError`.
    """

    def __init__(
        self,
        url: str,
        *,
        username: str = "admin",
        password: str | None = None,
        token: str | None = None,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        try:
            # A proxy from the environment would see the password.
            self._http = httpx.Client(
                base_url=url, transport=transport, verify=tls.context_for(url), timeout=TIMEOUT, trust_env=False
            )
        except httpx.InvalidURL as error:
            raise InvalidError(f"{url!r} is not a URL: {error}") from None
        if self._http.base_url.scheme not in ("http", "https"):
            raise InvalidError("The server's URL must begin with http:// or https://")
        if token is None and password is not None:
            login = {"username": username, "password": password}
            token = self.request(dict[str, Any], "POST", "/auth/token", login)["access_token"]
        if token := (token or "").strip():
            # httpx would put a header that it cannot send into its error.
            if not (token.isascii() and token.isprintable()):
                raise InvalidError("The token has characters that no token has. Copy it again.")
            self._http.headers["authorization"] = f"Bearer {token}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def users(self) -> list[User]:
        return list(self.all_of(User, path_of("users"), "users"))

    def add_user(
        self, username: str, password: str, role: str = "viewer", *, may_submit: bool = False, team: str | None = None
    ) -> User:
        body = {"username": username, "password": password, "role": role, "may_submit": may_submit, **_given(team=team)}
        return self.request(User, "POST", path_of("users"), body)

    def edit_user(self, username: str, **changes: Any) -> User:
        """Change a user. `team=None` takes them out of their team, and any other None changes nothing."""
        return self.request(User, "PATCH", path_of("users", username), changes)

    def teams(self) -> list[TeamInfo]:
        return list(self.all_of(TeamInfo, path_of("teams"), "teams"))

    def set_team(self, name: str, accelerator_type: str | None = None, **quota: float | None) -> TeamInfo:
        """Create a team, or change its `gpus`, `max_gpus` or `weight`. `max_gpus=None` lifts the ceiling."""
        return self.request(TeamInfo, "PUT", path_of("teams", name), {"accelerator_type": accelerator_type, **quota})

    def delete_team(self, name: str, accelerator_type: str | None = None) -> None:
        """Delete a team or, with a type, only its terms for that type."""
        self.request(object, "DELETE", path_of("teams", name), query=_given(accelerator_type=accelerator_type))

    def delete(self, *path: str) -> None:
        """Delete what is at a path, as in `delete("dags", dag_id)` or `delete("users", name)`."""
        self.request(object, "DELETE", path_of(*path))

    def upload(self, name: str, archive: bytes, airflow_version: int | None = None, *, replace: bool = False) -> Bundle:
        """Upload a zip as a bundle. Taking the place of another user's bundle needs `replace`."""
        query = _given(airflow_version=airflow_version, replace=replace or None)
        return self.request(Bundle, "PUT", path_of("bundles", name), archive, query)

    def snapshot_limits(self) -> SnapshotLimits:
        return self.request(SnapshotLimits, "GET", path_of("snapshots", "limits"))

    def create_all(self, subject: str, entities: Sequence[Mapping[str, Any]], on_existence: str) -> list[str]:
        """Create variables, connections or pools, all or none. Return the names of those that were written."""
        body = {"actions": [{"action": "create", "entities": entities, "action_on_existence": on_existence}]}
        return self.request(dict[str, dict[str, list[str]]], "PATCH", path_of(subject), body)["create"]["success"]

    def tasks(self, dag_id: str) -> list[rest.Task]:
        return msgspec.convert(
            self.request(dict[str, Any], "GET", path_of("dags", dag_id, "tasks"))["tasks"], list[rest.Task]
        )

    def dags(self) -> list[rest.Dag]:
        return list(self.all_of(rest.Dag, path_of("dags"), "dags"))

    def dag(self, dag_id: str) -> rest.Dag:
        return self.request(rest.Dag, "GET", path_of("dags", dag_id))

    def set_paused(self, dag_id: str, is_paused: bool) -> rest.Dag:
        return self.request(rest.Dag, "PATCH", path_of("dags", dag_id), {"is_paused": is_paused})

    def unpause_preview(self, dag_id: str) -> UnpausePreview:
        return self.request(UnpausePreview, "GET", path_of("dags", dag_id, "unpausePreview"))

    def next_runs(self, dag_id: str, count: int = 1) -> list[ComingRun]:
        return self.request(ComingRuns, "GET", path_of("dags", dag_id, "nextRuns"), query={"limit": count}).next_runs

    def is_healthy(self, component: str) -> bool:
        health = self.request(dict[str, dict[str, str | None]], "GET", path_of("monitor", "health"))
        return health[component]["status"] == "healthy"

    def import_errors(self) -> list[rest.ImportProblem]:
        return list(self.all_of(rest.ImportProblem, path_of("importErrors"), "import_errors"))

    def create_run(
        self,
        dag_id: str,
        *,
        conf: Mapping[str, Any] | None = None,
        run_id: str | None = None,
        logical_date: datetime | None = None,
        tags: Sequence[str] = (),
        priority: int = 0,
    ) -> rest.DagRun:
        body = run_request(conf, run_id, logical_date, tags, priority)
        return self.request(rest.DagRun, "POST", path_of("dags", dag_id, "dagRuns"), body)

    def runs(self, dag_id: str = "~", states: Sequence[RunState] = (), **filters: Any) -> Iterator[rest.DagRun]:
        """Yield runs, the newest first."""
        query = {"state": [state.value for state in states], "order_by": "-run_after", **_given(**filters)}
        return self.all_of(rest.DagRun, path_of("dags", dag_id, "dagRuns"), "dag_runs", query)

    def run(self, dag_id: str, run_id: str) -> rest.DagRun:
        return self.request(rest.DagRun, "GET", run_path(dag_id, run_id))

    def run_at(self, dag_id: str, logical_date: datetime) -> rest.DagRun | None:
        query = dict.fromkeys(("logical_date_gte", "logical_date_lte"), logical_date.isoformat())
        return next(self.all_of(rest.DagRun, path_of("dags", dag_id, "dagRuns"), "dag_runs", query), None)

    def mark_run(self, dag_id: str, run_id: str, state: str, note: str | None = None) -> rest.DagRun:
        return self.request(rest.DagRun, "PATCH", run_path(dag_id, run_id), _given(state=state, note=note))

    def task_instances(self, dag_id: str, run_id: str, task_id: str | None = None) -> list[rest.TaskInstance]:
        path = run_path(dag_id, run_id, "taskInstances")
        return list(self.all_of(rest.TaskInstance, path, "task_instances", _given(task_id=task_id)))

    def clear(self, dag_id: str, **body: Any) -> list[rest.ChangedInstance]:
        """Clear task instances.

        The arguments are the fields of `clearTaskInstances`, so by default it is a dry run over failed tasks.
        """
        return self.request(
            _Instances, "POST", path_of("dags", dag_id, "clearTaskInstances"), _given(**body)
        ).task_instances

    def mark(
        self,
        dag_id: str,
        run_id: str,
        task_id: str,
        map_index: int | None = None,
        *,
        dry_run: bool = False,
        **body: Any,
    ) -> list[rest.ChangedInstance]:
        path = run_path(dag_id, run_id, "taskInstances", task_id)
        if dry_run:
            path += "/dry_run"
        return self.request(_Instances, "PATCH", path, _given(**body), _given(map_index=map_index)).task_instances

    def why(self, dag_id: str, run_id: str, task_id: str, map_index: int = UNMAPPED) -> list[rest.Dependency]:
        path = run_path(dag_id, run_id, "taskInstances", task_id, str(map_index), "dependencies")
        return self.request(dict[str, list[rest.Dependency]], "GET", path)["dependencies"]

    def backfills(self, dag_id: str | None = None) -> list[Backfill]:
        """List backfills, the newest first."""
        return list(self.all_of(Backfill, path_of("backfills"), "backfills", _given(dag_id=dag_id, order_by="-id")))

    def backfill(self, backfill_id: int) -> Backfill:
        return self.request(Backfill, "GET", path_of("backfills", str(backfill_id)))

    def create_backfill(self, **body: Any) -> Backfill:
        return self.request(Backfill, "POST", path_of("backfills"), _given(**body))

    def preview_backfill(self, **body: Any) -> BackfillPreview:
        return self.request(BackfillPreview, "POST", path_of("backfills", "dry_run"), _given(**body))

    def control_backfill(self, backfill_id: int, action: Literal["pause", "unpause", "cancel"]) -> Backfill:
        return self.request(Backfill, "PUT", path_of("backfills", str(backfill_id), action))

    def assets(self, *, name: str | None = None, uri: str | None = None, only_active: bool = True) -> list[Asset]:
        return list(
            self.all_of(Asset, path_of("assets"), "assets", _given(name=name, uri=uri, only_active=only_active))
        )

    def asset_aliases(self) -> list[AssetAlias]:
        return list(self.all_of(AssetAlias, path_of("assets", "aliases"), "asset_aliases"))

    def asset_events(self, asset_id: int | None = None) -> Iterator[AssetEvent]:
        """Yield asset events, the newest first."""
        return self.all_of(
            AssetEvent, path_of("assets", "events"), "asset_events", _given(asset_id=asset_id, order_by="-id")
        )

    def post_asset_event(self, asset_id: int, extra: Mapping[str, Any] | None = None) -> AssetEvent:
        return self.request(AssetEvent, "POST", path_of("assets", "events"), _given(asset_id=asset_id, extra=extra))

    def materialize(self, asset_id: int, *, priority: int = 0) -> rest.DagRun:
        body = {"priority": priority} if priority else None
        return self.request(rest.DagRun, "POST", path_of("assets", str(asset_id), "materialize"), body)

    def questions(self, dag_id: str = "~", *, only_open: bool = True) -> list[rest.Question]:
        query = {"state": "awaiting_input", "response_received": False} if only_open else {}
        return list(self.all_of(rest.Question, run_path(dag_id, "~", "hitlDetails"), "hitl_details", query))

    def question(self, dag_id: str, run_id: str, task_id: str, map_index: int = UNMAPPED) -> rest.Question:
        path = run_path(dag_id, run_id, "taskInstances", task_id, str(map_index), "hitlDetails")
        return self.request(rest.Question, "GET", path)

    def answer(self, question: rest.Question, options: Sequence[str], params: Mapping[str, Any]) -> rest.Answer:
        """Answer a question. Raises `ConflictError` if the task has asked another since."""
        asker = question.task_instance
        names = (asker.dag_id, asker.dag_run_id, asker.task_id, asker.map_index)
        return self.answer_task(names, options, params, question.question_id)

    def answer_task(
        self,
        names: tuple[str, str, str, int],
        options: Sequence[str],
        params: Mapping[str, Any],
        question_id: str | None,
    ) -> rest.Answer:
        """Answer a task's question. `names` are the DAG id, run id, task id and map index."""
        dag_id, run_id, task_id, map_index = names
        path = run_path(dag_id, run_id, "taskInstances", task_id, str(map_index), "hitlDetails")
        body = {"chosen_options": list(options), "params_input": params, "question_id": question_id}
        return self.request(rest.Answer, "PATCH", path, body)

    def usage(self, by: str = "dag", start: datetime | None = None, end: datetime | None = None) -> list[GpuTotal]:
        query = _given(by=by, start_date=start, end_date=end)
        return self.request(dict[str, list[GpuTotal]], "GET", path_of("usage"), query=query)["totals"]

    def pools(self) -> list[rest.Pool]:
        return list(self.all_of(rest.Pool, path_of("pools"), "pools"))

    def pool(self, name: str) -> rest.Pool:
        return self.request(rest.Pool, "GET", path_of("pools", name))

    def set_pool(self, name: str, slots: int, **options: Any) -> rest.Pool:
        """Create or change a pool. In one that exists, an option that is None stays as it is."""
        body = _given(slots=slots, **options)
        try:
            return self.request(rest.Pool, "POST", path_of("pools"), body | {"name": name})
        except ConflictError:
            return self.request(rest.Pool, "PATCH", path_of("pools", name), body)

    def variables(self) -> list[rest.Variable]:
        return list(self.all_of(rest.Variable, path_of("variables"), "variables"))

    def variable(self, key: str) -> rest.Variable:
        return self.request(rest.Variable, "GET", path_of("variables", key))

    def set_variable(self, key: str, value: str, description: str | None = None, **team: str | None) -> rest.Variable:
        """Create or change a Variable. `team_name` gives it to a team, or with None to no team."""
        body = {"key": key, "value": value, **_given(description=description), **team}
        try:
            return self.request(rest.Variable, "POST", path_of("variables"), body)
        except ConflictError:
            return self.request(
                rest.Variable, "PATCH", path_of("variables", key), body, {"update_mask": list(body)[1:]}
            )

    def connections(self) -> list[rest.Connection]:
        return list(self.all_of(rest.Connection, path_of("connections"), "connections"))

    def connection(self, conn_id: str) -> rest.Connection:
        return self.request(rest.Connection, "GET", path_of("connections", conn_id))

    def add_connection(self, record: ConnectionRecord, team_name: str | None = None) -> rest.Connection:
        body = msgspec.structs.asdict(record) | _given(team_name=team_name)
        body["connection_id"] = body.pop("conn_id")
        return self.request(rest.Connection, "POST", path_of("connections"), body)

    def all_of(self, kind: type[T], path: str, key: str, query: Mapping[str, Any] | None = None) -> Iterator[T]:
        offset = 0
        while True:
            paging = {"limit": PAGE_SIZE, "offset": offset}
            page = self.request(dict[str, Any], "GET", path, query={**(query or {}), **paging})
            yield from (msgspec.convert(item, kind) for item in page[key])
            offset += len(page[key])
            if not page[key] or offset >= page["total_entries"]:
                return

    def request(
        self, kind: type[T], method: str, path: str, body: object = None, query: Mapping[str, Any] | None = None
    ) -> T:
        """Call any route. A body of bytes is sent as it is."""
        with self._reply(method, path, body, query) as response:
            response.read()
        try:
            return msgspec.json.decode(response.content or b"null", type=kind)
        except msgspec.DecodeError as error:
            raise RayflowError(f"{self._http.base_url} does not answer as a Rayflow server does: {error}") from None

    def chunks(self, path: str, query: Mapping[str, Any] | None = None) -> Iterator[bytes]:
        with self._reply("GET", path, None, query) as response:
            yield from response.iter_bytes()

    def lines(self, path: str, query: Mapping[str, Any]) -> Iterator[Any]:
        with self._reply("GET", path, None, query) as response:
            yield from map(msgspec.json.decode, response.iter_lines())

    @contextmanager
    def _reply(self, method: str, path: str, body: object, query: Mapping[str, Any] | None) -> Iterator[httpx.Response]:
        content = body if body is None or isinstance(body, bytes) else to_json(body)
        headers = {} if content is body else {"content-type": "application/json"}
        request = self._http.build_request(method, path, params=query, content=content, headers=headers)
        try:
            with closing(self._send(request)) as response:
                if not response.is_success:
                    raise error_of(response.status_code, response.read(), response.headers.get("location"))
                yield response
        except httpx.TransportError as error:
            tls.raise_if_refused(str(self._http.base_url), error)
            raise UnreachableError(f"Cannot reach the API server at {self._http.base_url}: {error}") from None

    def _send(self, request: httpx.Request) -> httpx.Response:
        """Send a request, and again if a busy server has turned it away, which has changed nothing."""
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            response = self._http.send(request, stream=True)
            pause = response.headers.get("retry-after", "")
            if response.status_code != 429 or not pause.isdecimal() or time.monotonic() + int(pause) > deadline:
                return response
            response.close()
            time.sleep(int(pause))


def to_json(body: object) -> bytes:
    try:
        plain = msgspec.to_builtins(body, str_keys=True, enc_hook=_from_array)
        return json.dumps(plain, allow_nan=False, ensure_ascii=False).encode()  # msgspec would turn NaN into null.
    except (TypeError, ValueError) as error:
        raise InvalidError(f"The request cannot be sent as JSON: {error}") from None


def _from_array(value: Any) -> Any:
    """Convert NumPy's and PyTorch's numbers and arrays. Their times would come out as bare counts of nanoseconds."""
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    if hasattr(value, "tolist") and kind not in ("m", "M") and type(plain := value.tolist()) is not type(value):
        return plain
    raise TypeError(f"it has a {type(value).__name__}")


def run_request(
    conf: Mapping[str, Any] | None,
    run_id: str | None,
    logical_date: datetime | None,
    tags: Sequence[str] = (),
    priority: int = 0,
) -> dict[str, Any]:
    """Make the body that creates a run. Without the field `logical_date`, the server picks one."""
    return {
        "dag_run_id": run_id,
        "conf": None if conf is None else dict(conf),
        **_given(logical_date=logical_date, tags=listed(tags) or None, priority=None if priority == 0 else priority),
    }


def listed(names: Iterable[str] | None) -> list[str]:
    """Take one name as a list of one, and not as its letters."""
    return [names] if isinstance(names, str) else list(names or ())


def _given(**fields: Any) -> dict[str, Any]:
    return {
        name: one.isoformat() if isinstance(one, datetime) else one for name, one in fields.items() if one is not None
    }


def run_path(dag_id: str, run_id: str, *parts: str) -> str:
    return path_of("dags", dag_id, "dagRuns", run_id, *parts)


def path_of(*parts: str) -> str:
    for part in parts:
        if not isinstance(part, str):
            raise InvalidError(f"A name or an id must be a string, not {part!r:.200}")
    if not all(parts):
        raise InvalidError("A name cannot be empty")
    # Dots are escaped too, or a name such as .. would be read as a step up.
    return "/".join(["/api/v2", *(quote(part, safe="", errors="replace").replace(".", "%2E") for part in parts)])
