"""`rayflow pools`."""

from typing import Annotated

from typer import Argument, BadParameter, Option, Typer

from rayflow.cli.admin import import_export
from rayflow.cli.options import Format, Output, Url, client
from rayflow.cli.output import show

app = Typer(help="Keep pools, which limit how many tasks run at once.", no_args_is_help=True)
app.command("import")(import_export.import_pools)
app.command("export")(import_export.export_pools)

Name = Annotated[str, Argument(metavar="NAME")]
COLUMNS = ("name", "slots", "occupied_slots", "scheduled_slots", "include_deferred", "counts_gpus", "description")


@app.command("list")
def list_pools(output: Output = Format.TABLE, url: Url = None) -> None:
    """List the pools, with the slots that tasks hold and wait for."""
    show(client(url).pools(), output, COLUMNS)


@app.command()
def get(name: Name, output: Output = Format.TABLE, url: Url = None) -> None:
    """Show a pool."""
    show([client(url).pool(name)], output, COLUMNS)


# Otherwise -1 would be read as an option.
@app.command("set", context_settings={"ignore_unknown_options": True})
def set_pool(
    name: Name,
    slots: Annotated[int, Argument(metavar="SLOTS", min=-1, help="-1 is unlimited.")],
    description: Annotated[str | None, Argument(metavar="[DESCRIPTION]")] = None,
    include_deferred: Annotated[
        bool | None, Option("--include-deferred/--no-include-deferred", help="Whether deferred tasks keep their slots.")
    ] = None,
    gpus: Annotated[bool | None, Option("--gpus/--no-gpus", help="Whether each GPU takes a slot.")] = None,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Create or change a pool."""
    if description and description.startswith("--"):
        raise BadParameter(f"No such option: {description}")
    pool = client(url).set_pool(
        name, slots, description=description, include_deferred=include_deferred, counts_gpus=gpus
    )
    show([pool], output, COLUMNS)


@app.command()
def delete(name: Name, url: Url = None) -> None:
    """Delete a pool. Tasks that name it wait until it exists again."""
    client(url).delete("pools", name)
