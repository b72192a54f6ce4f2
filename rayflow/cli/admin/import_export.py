"""Import and export of Variables, Connections and pools, in the files that Airflow reads and writes."""

import json
import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from rayflow.cli.options import Url, client
from rayflow.model.access import UNLIMITED
from rayflow.model.api.file_formats import FileFormat, format_of
from rayflow.model.api.selection import Condition, Selection
from rayflow.model.errors import InvalidError
from rayflow.model.phrases import counted
from rayflow.settings import settings

if TYPE_CHECKING:
    from rayflow.operations.secrets.secrets_store import SecretsStore

File = Annotated[Path, Argument(metavar="FILE", help="JSON, YAML or .env.", exists=True, dir_okay=False)]
Target = Annotated[Path, Argument(metavar="FILE", help="- is standard output.", dir_okay=False, allow_dash=True)]
IntoTeam = Annotated[
    str | None, Option("--team", metavar="NAME", help="Give all to this team, whatever the file says.")
]
OfTeam = Annotated[str | None, Option("--team", metavar="NAME", help="Only this team's.")]


class OnExisting(StrEnum):
    OVERWRITE = "overwrite"
    FAIL = "fail"
    SKIP = "skip"


class Spelling(StrEnum):
    URI = "uri"
    JSON = "json"


def import_variables(
    file: File,
    on_existing: Annotated[OnExisting, Option("--action-on-existing-key", "-a")] = OnExisting.OVERWRITE,
    team: IntoTeam = None,
    url: Url = None,
) -> None:
    """Import Variables from a file, all or none."""
    from rayflow.sdk.secrets.secret_files import read_variables

    entries = read_variables(file, FileFormat.JSON)
    _import(url, "variables", {key: {"key": key, **one._asdict()} for key, one in entries.items()}, on_existing, team)


def import_connections(
    file: File,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace those that exist.")] = False,
    team: IntoTeam = None,
    url: Url = None,
) -> None:
    """Import Connections from a file, all or none."""
    from msgspec.structs import asdict

    from rayflow.sdk.secrets.secret_files import read_connections_with_teams

    entities = {}
    for record, team_name in read_connections_with_teams(file, FileFormat.JSON):
        fields = asdict(record)
        conn_id = fields.pop("conn_id")
        if not fields["conn_type"]:
            raise InvalidError(f"The connection {conn_id!r} in {file} needs a conn_type")
        entities[conn_id] = {"connection_id": conn_id, "team_name": team_name, **fields}
    _import(url, "connections", entities, OnExisting.OVERWRITE if overwrite else OnExisting.SKIP, team)


def import_pools(file: File, url: Url = None) -> None:
    """Import pools from a file, all or none."""
    from rayflow.sdk.secrets.entry_files import as_text, read_entries

    entities = {}
    for name, entry in read_entries(file, FileFormat.JSON).items():
        fields = entry if isinstance(entry, dict) else {"slots": entry}
        # The server reads a number or a boolean from its text.
        entities[name] = {key: None if one is None else as_text(one) for key, one in fields.items()} | {"name": name}
    _import(url, "pools", entities, OnExisting.OVERWRITE)


def export_variables(file: Target, team: OfTeam = None) -> None:
    """Write all Variables to a JSON file, secrets included. It needs the database itself."""
    secrets_store, entries = _secrets_store(team), {}
    for shown in secrets_store.list_variables(_of_team(team))[0]:
        value = secrets_store.get_variable(shown.key)
        fields = {"value": value, "description": shown.description} | _team_field(shown.team_name)
        entries[shown.key] = fields if shown.description or shown.team_name else value
    _write(file, json.dumps(entries, indent=4, ensure_ascii=False), counted(len(entries), "variable"))


def export_connections(
    file: Target,
    file_format: Annotated[FileFormat | None, Option("--file-format", "--format", help="Else by the ending.")] = None,
    spelling: Annotated[Spelling, Option("--serialization-format", help="In an env file.")] = Spelling.URI,
    team: OfTeam = None,
) -> None:
    """Write all Connections to a file, secrets included. It needs the database itself."""
    import yaml
    from msgspec.structs import asdict

    from rayflow.sdk.secrets.connections import Connection
    from rayflow.sdk.secrets.entry_files import env_line

    secrets_store, file_format = _secrets_store(team), file_format or format_of(file, FileFormat.JSON)
    teams = {one.connection_id: one.team_name for one in secrets_store.list_connections(_of_team(team))[0]}
    records = filter(None, map(secrets_store.get_connection, teams))
    entries = {fields.pop("conn_id"): fields for fields in map(asdict, records)}
    if file_format is FileFormat.ENV:
        if team is None and any(teams.values()):
            raise InvalidError(
                "An env file cannot say which team a connection is of. Use JSON or YAML, or give --team."
            )
        spell = Connection.get_uri if spelling is Spelling.URI else Connection.as_json
        text = "\n".join(env_line(name, spell(Connection(name, **fields))) for name, fields in entries.items())
    else:
        entries = {name: fields | _team_field(teams[name]) for name, fields in entries.items()}
        text = yaml.safe_dump(entries) if file_format is FileFormat.YAML else json.dumps(entries, indent=2)
    _write(file, text, counted(len(entries), "connection"))


def export_pools(file: Target, url: Url = None) -> None:
    """Write all pools to a JSON file."""
    fields = ("slots", "description", "include_deferred", "counts_gpus")
    entries = {pool.name: {name: getattr(pool, name) for name in fields} for pool in client(url).pools()}
    _write(file, json.dumps(entries, indent=4, ensure_ascii=False), counted(len(entries), "pool"))


def _import(
    url: str | None, subject: str, entities: dict[str, dict[str, Any]], on_existing: OnExisting, team: str | None = None
) -> None:
    written = client(url).create_all(subject, [one | _team_field(team) for one in entities.values()], on_existing)
    print(f"Imported {counted(len(written), subject[:-1])}.")
    if skipped := sorted(entities.keys() - set(written)):
        print(f"Left as they were, since they exist: {', '.join(skipped)}")


def _team_field(team: str | None) -> dict[str, str]:
    return {} if team is None else {"team_name": team}


def _of_team(team: str | None) -> Selection:
    return Selection() if team is None else Selection([Condition("team", "is", team)])


def _secrets_store(team: str | None) -> "SecretsStore":
    from rayflow.operations.secrets.secrets_store import SecretsStore
    from rayflow.operations.teams import show_team
    from rayflow.operations.transactions import open_database

    if os.environ.get("RAYFLOW_URL"):
        raise InvalidError("A server never gives out secrets. Unset RAYFLOW_URL, and run this where the database is.")
    database = open_database(settings())
    # A misspelt team would give an empty file, and no sign that it is wrong.
    with database.read() as conn:
        if team is not None:
            show_team(conn, team)
    return SecretsStore(database, settings(), UNLIMITED)


def _write(file: Path, text: str, what: str) -> None:
    if str(file) == "-":
        print(text)
        return
    try:
        file.touch(mode=0o600)
        file.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise InvalidError(f"Cannot write {file}: {error.strerror}") from None
    print(f"Exported {what} to {file}.")
