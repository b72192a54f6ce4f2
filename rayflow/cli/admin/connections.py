"""`rayflow connections`."""

from typing import Annotated

from msgspec.structs import replace
from typer import Option, Typer

from rayflow.cli.admin import import_export
from rayflow.cli.options import Format, Output, Team, Url, client
from rayflow.cli.output import show
from rayflow.model.errors import InvalidError
from rayflow.model.protocol.work import ConnectionRecord

app = Typer(help="Keep Connections.", no_args_is_help=True)
app.command("import")(import_export.import_connections)
app.command("export")(import_export.export_connections)

COLUMNS = ("connection_id", "conn_type", "host", "port", "schema", "login", "password", "extra", "team_name")


@app.command("list")
def list_connections(output: Output = Format.TABLE, url: Url = None) -> None:
    """List the stored Connections, with secrets masked."""
    show(client(url).connections(), output, COLUMNS, if_empty="No connections.")


@app.command()
def get(conn_id: str, output: Output = Format.TABLE, url: Url = None) -> None:
    """Show a Connection, with secrets masked."""
    show([client(url).connection(conn_id)], output, COLUMNS)


@app.command()
def add(
    conn_id: str,
    whole: Annotated[str | None, Option("--conn-uri", "--conn-json", help="All of it, as a URI or as JSON.")] = None,
    conn_type: str | None = None,
    conn_host: str | None = None,
    conn_port: int | None = None,
    conn_schema: str | None = None,
    conn_login: str | None = None,
    conn_password: str | None = None,
    conn_extra: Annotated[str | None, Option(help="A JSON object.")] = None,
    conn_description: str | None = None,
    team: Team = None,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Create a Connection. Single fields override what the URI or JSON gives."""
    from rayflow.sdk.secrets.secret_files import to_connection

    fields = {
        "conn_type": conn_type,
        "host": conn_host,
        "port": conn_port,
        "schema": conn_schema,
        "login": conn_login,
        "password": conn_password,
        "extra": conn_extra,
        "description": conn_description,
    }
    base = to_connection(conn_id, whole) if whole else ConnectionRecord(conn_id)
    record = replace(base, **{name: value for name, value in fields.items() if value is not None})
    if not record.conn_type:
        raise InvalidError("A connection needs a type. Give --conn-type, --conn-uri or --conn-json.")
    show([client(url).add_connection(record, team)], output, COLUMNS)


@app.command()
def delete(conn_id: str, url: Url = None) -> None:
    """Delete a Connection."""
    client(url).delete("connections", conn_id)
