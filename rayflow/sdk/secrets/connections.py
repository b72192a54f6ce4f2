"""Connections, from a secrets backend, the environment (`AIRFLOW_CONN_*`) or the store, and the base of hooks."""

import json
from contextlib import suppress
from typing import Any, Self
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from msgspec.structs import asdict

from rayflow.model.protocol.work import ConnectionRecord
from rayflow.sdk import read_notes
from rayflow.sdk.exceptions import AirflowException, AirflowNotFoundException
from rayflow.sdk.logs import LoggingMixin
from rayflow.sdk.placeholders import NOTSET
from rayflow.sdk.providers import ProvidersManager, import_string
from rayflow.sdk.runtime import current_runtime
from rayflow.sdk.secrets import backend_lookup
from rayflow.sdk.secrets.masking import mask_secret
from rayflow.sdk.secrets.variables import Accessor, from_environment

# The query parameter that carries an extra which is not a flat dict of strings.
WHOLE_EXTRA = "__extra__"


def look_up(conn_id: str) -> str | ConnectionRecord | None:
    """Return a connection's text from the environment, or its record from a backend or the store."""
    runtime = current_runtime()
    answer = backend_lookup.look_up(
        "get_connection",
        conn_id,
        lambda: from_environment("CONN", conn_id) or None,
        lambda: runtime and runtime.get_connection(conn_id),
    )
    found: str | ConnectionRecord | None = answer.as_record() if isinstance(answer, Connection) else answer
    read_notes.note(read_notes.Kind.CONNECTION, conn_id, read_notes.state_of(found))
    return found


class Connection(LoggingMixin):
    def __init__(
        self,
        conn_id: str = "",
        conn_type: str | None = None,
        description: str | None = None,
        host: str | None = None,
        login: str | None = None,
        password: str | None = None,
        schema: str | None = None,
        port: int | str | None = None,
        extra: str | dict[str, Any] | None = None,
        uri: str | None = None,
    ) -> None:
        self.conn_id, self.description = conn_id, description
        self.conn_type, self.host, self.schema = conn_type, host, schema
        self.login, self.password = login, password
        self.port = int(port) if port else None
        self.extra = json.dumps(extra) if isinstance(extra, dict) else extra
        if uri:
            self._read_uri(uri)
        if self.conn_type:
            self.conn_type = "postgres" if self.conn_type == "postgresql" else self.conn_type.replace("-", "_")
        mask_secret(self.password)
        mask_secret({"extra": self.extra, "host": self.host, "schema": self.schema, "login": self.login})

    def __repr__(self) -> str:
        return self.conn_id

    @classmethod
    def get(cls, conn_id: str) -> Self:
        if found := look_up(conn_id):
            return (
                cls.from_text(conn_id, found) if isinstance(found, str) else cls(**asdict(found) | {"conn_id": conn_id})
            )
        places = backend_lookup.places_searched()
        raise AirflowNotFoundException(
            f"The connection {conn_id!r} is not defined, {places} or as AIRFLOW_CONN_{conn_id.upper()}"
        )

    get_connection_from_secrets = get

    @classmethod
    async def async_get(cls, conn_id: str) -> "Connection":
        return await BaseHook.aget_connection(conn_id)

    @classmethod
    def from_text(cls, conn_id: str, text: str) -> Self:
        """Make one from a URI or a JSON object."""
        try:
            return cls.from_json(text, conn_id) if text.lstrip().startswith("{") else cls(conn_id, uri=text)
        except (ValueError, TypeError):
            # The parser's own message may quote the password.
            raise AirflowException(
                f"The connection {conn_id!r} is neither a valid URI nor a JSON object of a connection's fields. "
                "In a URI, percent-encode any special characters of the password"
            ) from None

    @classmethod
    def from_json(cls, value: str, conn_id: str = "") -> Self:
        # A password or a login of digits is text. Only the extra has numbers.
        fields = json.loads(value, parse_int=str, parse_float=str)
        return cls(**fields | {"conn_id": conn_id, "extra": json.loads(value).get("extra")})

    @classmethod
    def from_uri(cls, uri: str, conn_id: str) -> Self:
        return cls(conn_id, uri=uri)

    def _read_uri(self, uri: str) -> None:
        self.conn_type, _, rest = uri.partition("://")
        # The host may have a scheme of its own, as in http://https://example.com.
        scheme, _, address = rest.partition("://") if "://" in rest.partition("?")[0] else ("", "", rest)
        parts = urlsplit(f"//{address}")
        host = parts.netloc.rpartition("@")[2]
        host = unquote(host.rpartition(":")[0] if parts.port is not None else host).strip("[]")
        self.host = f"{scheme}://{host}" if scheme else host
        self.port = parts.port
        self.login = parts.username and unquote(parts.username)
        self.password = parts.password and unquote(parts.password)
        self.schema = unquote(parts.path[1:])
        if query := dict(parse_qsl(parts.query, keep_blank_values=True)):
            self.extra = query.get(WHOLE_EXTRA) or json.dumps(query)

    def get_uri(self) -> str:
        scheme, _, host = (self.host or "").rpartition("://")
        login, password = quote(self.login or "", safe=""), quote(self.password or "", safe="")
        uri = f"{(self.conn_type or '').lower().replace('_', '-')}://"
        if scheme:
            uri += f"{scheme}://"
        if password:
            uri += f"{login}:{password}@"
        elif login:
            uri += f"{login}@"
        uri += quote(host, safe="")
        if self.port:
            uri += f":{self.port}"
        if self.schema:
            uri += f"/{quote(self.schema, safe='')}"
        if not self.extra:
            return uri
        extra = self.extra_dejson
        is_flat = extra and all(isinstance(value, str) for value in extra.values())
        return f"{uri}{'' if self.schema else '/'}?{urlencode(extra if is_flat else {WHOLE_EXTRA: self.extra})}"

    async def aget_uri(self) -> str:
        return self.get_uri()

    @property
    def extra_dejson(self) -> dict[str, Any]:
        with suppress(ValueError):
            return json.loads(self.extra or "{}")  # type: ignore[no-any-return]
        self.log.warning("The extra of the connection %r is not JSON", self.conn_id)
        return {}

    def get_extra_dejson(self) -> dict[str, Any]:
        return self.extra_dejson

    async def aextra_dejson(self) -> dict[str, Any]:
        return self.extra_dejson

    def get_hook(self, *, hook_params: dict[str, Any] | None = None) -> Any:
        """Return the hook that an installed provider package has for this type of connection."""
        hooks = ProvidersManager().hooks
        if (found := hooks.get(self.conn_type or "")) is None:
            raise AirflowException(
                f"The connection {self.conn_id!r} has the type {self.conn_type!r}, for which no provider package is "
                f"installed. There are hooks for {', '.join(sorted(hooks))}"
            )
        hook_class = import_string(found.hook_class_name)
        return hook_class(**{hook_class.conn_name_attr: self.conn_id, **(hook_params or {})})

    def get_password(self) -> str | None:
        return self.password

    def get_extra(self) -> str | None:
        return self.extra

    def set_password(self, value: str | None) -> None:
        mask_secret(value)
        self.password = value

    def set_extra(self, value: str | None) -> None:
        mask_secret({"extra": value})
        self.extra = value

    def test_connection(self) -> tuple[bool, str]:
        """Return whether its hook reaches the other system, and what the hook says or raises."""
        try:
            hook = self.get_hook()
            if not hasattr(hook, "test_connection"):
                return False, f"{type(hook).__name__} has no test_connection method"
            works, message = hook.test_connection()
        except Exception as error:
            return False, str(error)
        return works, message

    def to_dict(self, *, prune_empty: bool = False, validate: bool = True) -> dict[str, Any]:
        fields = asdict(self.as_record()) | {"extra": self.extra_dejson}
        return {name: value for name, value in fields.items() if not (prune_empty and value in (None, {}))}

    def as_record(self) -> ConnectionRecord:
        return ConnectionRecord(**{name: getattr(self, name) for name in ConnectionRecord.__struct_fields__})

    def as_json(self) -> str:
        fields = asdict(self.as_record()) | {"conn_id": None, "extra": self.extra_dejson}
        return json.dumps({name: value for name, value in fields.items() if value})


class ConnectionAccessor(Accessor):
    def get(self, name: str, default: Any = NOTSET) -> Any:
        try:
            return Connection.get(name)
        except AirflowNotFoundException:
            if default is NOTSET:
                raise
            return default


class BaseHook(LoggingMixin):
    """The base of a client for another system, which takes its address and credentials from a connection."""

    def __init__(self, logger_name: str | None = None) -> None:
        super().__init__()
        self.logger_name = logger_name

    @classmethod
    def get_connection(cls, conn_id: str) -> Connection:
        return Connection.get(conn_id)

    @classmethod
    async def aget_connection(cls, conn_id: str) -> Connection:
        import asyncio

        return await asyncio.to_thread(cls.get_connection, conn_id)

    @classmethod
    def get_hook(cls, conn_id: str, hook_params: dict[str, Any] | None = None) -> Any:
        return cls.get_connection(conn_id).get_hook(hook_params=hook_params)

    @classmethod
    async def aget_hook(cls, conn_id: str, hook_params: dict[str, Any] | None = None) -> Any:
        return (await cls.aget_connection(conn_id)).get_hook(hook_params=hook_params)

    @classmethod
    def get_connections(cls, conn_id: str) -> list[Connection]:
        return [cls.get_connection(conn_id)]

    # Hooks add to what their bases give for Airflow's connection form.
    @classmethod
    def get_connection_form_widgets(cls) -> dict[str, Any]:
        return {}

    @classmethod
    def get_ui_field_behaviour(cls) -> dict[str, Any]:
        return {}

    def get_conn(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no get_conn method")
