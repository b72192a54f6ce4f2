"""The base of secrets backends, and those that come with Airflow itself."""

import json
from inspect import signature
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from rayflow.sdk.exceptions import AirflowException
from rayflow.sdk.logs import LoggingMixin
from rayflow.sdk.runtime import current_runtime
from rayflow.sdk.secrets import backend_lookup
from rayflow.sdk.secrets.connections import Connection
from rayflow.sdk.secrets.variables import from_environment


class BaseSecretsBackend:
    """A place that has Connections, Variables and settings. Each method returns None for what it does not have."""

    @staticmethod
    def build_path(path_prefix: str, secret_id: str, sep: str = "/") -> str:
        return f"{path_prefix}{sep}{secret_id}"

    def get_conn_value(self, conn_id: str, team_name: str | None = None) -> str | None:
        """Return a connection as a URI or as JSON."""
        return self.get_conn_uri(conn_id)

    def get_conn_uri(self, conn_id: str) -> str | None:
        """The name that `get_conn_value` had before Airflow 2.3."""
        return None

    def deserialize_connection(self, conn_id: str, value: str) -> Connection:
        return Connection.from_text(conn_id, value.strip())

    def get_connection(self, conn_id: str, team_name: str | None = None) -> Connection | None:
        value = self.get_conn_value(conn_id)
        return self.deserialize_connection(conn_id, value) if value else None

    def get_connections(self, conn_id: str) -> list[Connection]:
        return [found] if (found := self.get_connection(conn_id)) else []

    def get_variable(self, key: str, team_name: str | None = None) -> Any:
        return None

    def get_config(self, key: str) -> str | None:
        return None


class EnvironmentVariablesBackend(BaseSecretsBackend):
    def get_conn_value(self, conn_id: str, team_name: str | None = None) -> str | None:
        return from_environment("CONN", conn_id)

    def get_variable(self, key: str, team_name: str | None = None) -> str | None:
        return from_environment("VAR", key)


class MetastoreBackend(BaseSecretsBackend):
    """Rayflow's own store. To name it as the backend puts it before the environment."""

    def get_connection(self, conn_id: str, team_name: str | None = None) -> Connection | None:
        record = (runtime := current_runtime()) and runtime.get_connection(conn_id)
        return Connection(**asdict(record)) if record else None

    def get_variable(self, key: str, team_name: str | None = None) -> str | None:
        return runtime.get_variable(key) if (runtime := current_runtime()) else None


class LocalFilesystemBackend(BaseSecretsBackend, LoggingMixin):
    """Reads JSON, YAML or `.env` files, anew for each lookup."""

    def __init__(
        self,
        variables_file_path: str | None = None,
        connections_file_path: str | None = None,
        configs_file_path: str | None = None,
    ) -> None:
        super().__init__()
        self.variables_file = variables_file_path
        self.connections_file = connections_file_path
        self.configs_file = configs_file_path

    def get_variable(self, key: str, team_name: str | None = None) -> Any:
        return load_variables(self.variables_file).get(key)

    def get_connection(self, conn_id: str, team_name: str | None = None) -> Connection | None:
        entry = load_variables(self.connections_file).get(conn_id)
        return None if entry is None else _connection(conn_id, entry)

    def get_config(self, key: str) -> Any:
        return load_variables(self.configs_file).get(key)

    def check_files(self) -> None:
        """Raise if a lookup could."""
        load_variables(self.variables_file)
        load_connections_dict(self.connections_file)
        load_variables(self.configs_file)


def get_custom_secret_backend(worker_mode: bool = False) -> BaseSecretsBackend | None:
    backends = [one for one in backend_lookup.configured() if worker_mode or one.section == "secrets"]
    return backends[0].instance() if backends else None


def ensure_secrets_loaded() -> list[BaseSecretsBackend]:
    """Return every source of secrets, in the order in which they are searched."""
    backends = [one.instance() for one in backend_lookup.configured()]
    return [*backends[:1], EnvironmentVariablesBackend(), *backends[1:], MetastoreBackend()]


def load_connections_dict(file_path: str | None) -> dict[str, Connection]:
    return {conn_id: _connection(conn_id, entry) for conn_id, entry in load_variables(file_path).items()}


def _connection(conn_id: str, entry: Any) -> Connection:
    if isinstance(entry, list) and len(entry) == 1:
        entry = entry[0]
    if isinstance(entry, dict):
        fields = {"extra" if name == "extra_dejson" else name: value for name, value in entry.items()}
        if unknown := sorted(map(str, fields.keys() - signature(Connection).parameters.keys())):
            raise AirflowException(
                f"The connection {conn_id!r} has fields that no connection has: {', '.join(unknown)}"
            )
        entry = json.dumps(fields, default=str)
    elif str(entry).lstrip().startswith(("'", '"')):
        raise AirflowException(f"The connection {conn_id!r} is in quotes, which count as part of it. Remove them")
    return Connection.from_text(conn_id, str(entry))


def load_variables(file_path: str | None) -> dict[str, Any]:
    """Read a file as Airflow's backend does, which leaves quotes in a `.env` file's values. No error quotes one."""
    if not file_path:
        return {}
    path = Path(file_path)
    parse = {"json": _json, "yaml": _yaml, "yml": _yaml, "env": _env}.get(path.name.rpartition(".")[2].lower())
    if parse is None:
        raise AirflowException(f"The name of {path} must end in .json, .yaml, .yml or .env")
    try:
        text = path.read_text(encoding="utf-8-sig")
        entries = parse(text) if text.strip() else {}
    except OSError as error:
        raise AirflowException(f"Cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise AirflowException(f"{path} is not UTF-8 text") from None
    except _BadLine as error:
        raise AirflowException(f"{path} is malformed at line {error}") from None
    if not isinstance(entries, dict):
        raise AirflowException(f"{path} must map names to values")
    return {str(name): value for name, value in entries.items()}


class _BadLine(Exception):
    pass


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise _BadLine(error.lineno) from None


def _yaml(text: str) -> Any:
    import yaml

    try:
        return yaml.safe_load(text) or {}
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        raise _BadLine(mark.line + 1 if mark else 1) from None


def _env(text: str) -> dict[str, str]:
    entries = {}
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            name, equals, value = line.partition("=")
            if not (equals and name.strip()):
                raise _BadLine(number)
            entries[name.strip()] = value
    return entries
