"""Files of Variables and Connections, for the import commands and for `dag.test()`."""

from pathlib import Path
from typing import Any, NamedTuple

from rayflow.model.api.file_formats import FileFormat
from rayflow.model.errors import InvalidError
from rayflow.model.protocol.work import ConnectionRecord
from rayflow.sdk.exceptions import AirflowException
from rayflow.sdk.secrets.connections import Connection
from rayflow.sdk.secrets.entry_files import as_text, read_entries

# Exports have them, and they are no part of a connection as tasks get it.
IGNORED_FIELDS = ("id", "conn_id", "team_name")
FIELDS = frozenset({*ConnectionRecord.__struct_fields__, "uri", "extra_dejson", *IGNORED_FIELDS})


class VariableEntry(NamedTuple):
    value: str
    description: str | None = None
    team_name: str | None = None


def read_variables(file: Path, default: FileFormat) -> dict[str, VariableEntry]:
    return {key: _variable(entry) for key, entry in read_entries(file, default).items()}


def read_connections(file: Path, default: FileFormat) -> dict[str, ConnectionRecord]:
    return {record.conn_id: record for record, _ in read_connections_with_teams(file, default)}


def read_connections_with_teams(file: Path, default: FileFormat) -> list[tuple[ConnectionRecord, str | None]]:
    entries = read_entries(file, default).items()
    return [(to_connection(conn_id, entry), _text_in(entry, "team_name")) for conn_id, entry in entries]


def to_connection(conn_id: str, entry: Any) -> ConnectionRecord:
    """Make a connection from a URI, or from its fields as a dict or as JSON."""
    if isinstance(entry, dict):
        if strays := entry.keys() - FIELDS:
            # Not named, since `{password:secret}` in YAML is one such key.
            known = ", ".join(sorted(FIELDS.difference(IGNORED_FIELDS)))
            raise InvalidError(f"The connection {conn_id!r} has {len(strays)} field(s) other than: {known}")
        given = {name: value for name, value in entry.items() if name not in IGNORED_FIELDS and value is not None}
        entry = {name.removesuffix("_dejson"): as_text(value) for name, value in given.items()}
    text = as_text(entry)
    if not (text.lstrip().startswith("{") or "://" in text):
        raise InvalidError(f"The URI of {conn_id!r} must look like postgres://user:password@host:5432/schema")
    try:
        return Connection.from_text(conn_id, text).as_record()
    except AirflowException as error:
        raise InvalidError(str(error)) from None


def _variable(entry: Any) -> VariableEntry:
    if not (isinstance(entry, dict) and entry.keys() - {"team_name"} == {"value", "description"}):
        return VariableEntry(as_text(entry))
    return VariableEntry(as_text(entry["value"]), _text_in(entry, "description"), _text_in(entry, "team_name"))


def _text_in(entry: Any, field: str) -> str | None:
    return as_text(entry[field]) if isinstance(entry, dict) and entry.get(field) is not None else None
