"""`rayflow variables`."""

import json
from typing import Annotated

from typer import Option, Typer

from rayflow.cli.admin import import_export
from rayflow.cli.options import Format, NoTeam, Output, Team, Url, client, read_team
from rayflow.cli.output import show
from rayflow.model.access import UNLIMITED
from rayflow.model.errors import NotFoundError
from rayflow.settings import settings

app = Typer(help="Keep Variables.", no_args_is_help=True)
app.command("import")(import_export.import_variables)
app.command("export")(import_export.export_variables)


@app.command("list")
def list_variables(output: Output = Format.TABLE, url: Url = None) -> None:
    """List the stored Variables, with secrets masked."""
    show(client(url).variables(), output, ("key", "value", "description", "team_name"), if_empty="No variables.")


@app.command()
def get(
    key: str,
    default: Annotated[str | None, Option("--default", "-d", help="What to print if there is none.")] = None,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Print a Variable's value. A server masks secrets, so they show only without --url."""
    try:
        value = client(url).variable(key).value if url else _stored_value(key)
    except NotFoundError:
        if default is None:
            raise
        value = default
    print(json.dumps(value) if output is Format.JSON else value)


@app.command("set")
def set_variable(
    key: str,
    value: str,
    description: str | None = None,
    as_json: Annotated[bool, Option("--json", "-j", help="Store the value as a JSON string.")] = False,
    team: Team = None,
    no_team: NoTeam = False,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Create or change a Variable."""
    moved = read_team("team_name", team, no_team)
    variable = client(url).set_variable(key, json.dumps(value) if as_json else value, description, **moved)
    show([variable], output, ("key", "value", "team_name"))


@app.command()
def delete(key: str, url: Url = None) -> None:
    """Delete a Variable."""
    client(url).delete("variables", key)


def _stored_value(key: str) -> str:
    from rayflow.operations.lookups import missing
    from rayflow.operations.secrets.secrets_store import SecretsStore
    from rayflow.operations.transactions import open_database

    value = SecretsStore(open_database(settings()), settings(), UNLIMITED).get_variable(key)
    return missing("variable", key) if value is None else value
