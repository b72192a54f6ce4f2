"""Files of Variables and Connections, for the import commands and for `dag.test()`."""

from pathlib import Path
from typing import Any, NamedTuple

from rayflow.model.api.file_formats import FileFormat
from rayflow.model.errors import InvalidError
from rayflow.model.protocol.work import ConnectionRecord
from rayflow.sdk.exceptions import AirflowException
from rayflow.sdk.secrets.connections import Connection
from rayflow.sdk.secrets.entry_files import as_text, read_entries

# Airflow's exports have them.
IGNORED_FIELDS = ("id", "conn_id", "team_name")
FIELDS = frozenset({*ConnectionRecord.__struct_fields__, "uri", "extra_dejson", *IGNORED_FIELDS})


class VariableEntry(NamedTuple):
    value: str
    description: str | None = None


def read_variables(file: Path, default: FileFormat) -> dict[str, VariableEntry]:
    return {key: _variable(entry) for key, entry in read_entries(file, default).items()}


def read_connections(file: Path, default: FileFormat) -> dict[str, ConnectionRecord]:
    return {conn_id: to_connection(conn_id, entry) for conn_id, entry in read_entries(file, default).items()}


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
    if not (isinstance(entry, dict) and entry.keys() == {"value", "description"}):
        return VariableEntry(as_text(entry))
    description = entry["description"]
    return VariableEntry(as_text(entry["value"]), None if description is None else as_text(description))
