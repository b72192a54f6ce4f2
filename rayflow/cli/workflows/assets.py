"""`rayflow assets`."""

import json
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, Typer, echo

from rayflow.cli.options import Format, Output, Priority, Url, client, read_conf
from rayflow.cli.output import plain, show
from rayflow.model.api.rest_assets import Asset
from rayflow.model.errors import ConflictError, InvalidError, NotFoundError

if TYPE_CHECKING:
    from rayflow.client.rest import Client

app = Typer(help="Look at assets, post their events, and run what makes them.", no_args_is_help=True)

Name = Annotated[str | None, Option("--name", help="The asset's name.")]
Uri = Annotated[str | None, Option("--uri", help="The asset's URI.")]
COLUMNS: dict[str, Any] = {
    "name": lambda asset: asset.name,
    "uri": lambda asset: asset.uri,
    "group": lambda asset: asset.group,
    "produced_by": lambda asset: [f"{link.dag_id}.{link.task_id}" for link in asset.producing_tasks],
    "schedules": lambda asset: [link.dag_id for link in asset.scheduled_dags],
    "last_event": lambda asset: asset.last_asset_event and asset.last_asset_event.timestamp,
}
DETAILS = COLUMNS | {
    "read_by": lambda asset: [f"{link.dag_id}.{link.task_id}" for link in asset.consuming_tasks],
    "aliases": lambda asset: [alias.name for alias in asset.aliases],
    "watchers": lambda asset: [watcher.name for watcher in asset.watchers],
    "extra": lambda asset: json.dumps(asset.extra, ensure_ascii=False),
}
EVENT_COLUMNS: dict[str, Any] = {
    "timestamp": lambda event: event.timestamp,
    "name": lambda event: event.name,
    "source": lambda event: event.source_dag_id and f"{event.source_dag_id}.{event.source_task_id}",
    "started": lambda event: [run.dag_id for run in event.created_dagruns],
    "extra": lambda event: json.dumps(event.extra, ensure_ascii=False),
}


@app.command("list")
def list_assets(
    alias: Annotated[bool, Option("--alias", help="List the aliases instead.")] = False,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """List the assets that DAGs refer to."""
    if alias:
        show(client(url).asset_aliases(), output, ("name", "group"), if_empty="No aliases.")
    else:
        show(client(url).assets(), output, COLUMNS, if_empty="No assets.")


@app.command()
def details(name: Name = None, uri: Uri = None, output: Output = Format.TABLE, url: Url = None) -> None:
    """Show an asset, and what uses it."""
    asset = _find(client(url), name, uri)
    if output is Format.JSON:
        show([asset], output, ())
    else:
        print("\n".join(f"{heading:<12} {plain(read(asset))}".rstrip() for heading, read in DETAILS.items()))


@app.command()
def events(
    name: Name = None,
    uri: Uri = None,
    limit: Annotated[int, Option(min=1, help="Only this many of the newest.")] = 50,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """List the events of one asset or of all, newest first."""
    api = client(url)
    found = api.asset_events(_find(api, name, uri).id if name or uri else None)
    show(list(islice(found, limit)), output, EVENT_COLUMNS, if_empty="No events.")


@app.command("create-event")
def create_event(
    name: Name = None,
    uri: Uri = None,
    extra: Annotated[str | None, Option(metavar="JSON", help="The event's extra, as a JSON object.")] = None,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Say that an asset has been updated."""
    values, api = read_conf(extra, "--extra"), client(url)
    show([api.post_asset_event(_find(api, name, uri).id, values)], output, EVENT_COLUMNS)


@app.command()
def materialize(
    name: Name = None, uri: Uri = None, priority: Priority = 0, output: Output = Format.TABLE, url: Url = None
) -> None:
    """Queue a run of the DAG that makes an asset."""
    api = client(url)
    run = api.materialize(_find(api, name, uri).id, priority=priority)
    show([run], output, ("dag_id", "dag_run_id", "state"))
    if api.dag(run.dag_id).is_paused:
        echo(f"The DAG is paused, so the run waits for: rayflow dags unpause {run.dag_id}", err=True)


def _find(api: "Client", name: str | None, uri: str | None) -> Asset:
    if not (name or uri):
        raise InvalidError("Name the asset with --name or --uri")
    if not (found := api.assets(name=name, uri=uri, only_active=False)):
        raise NotFoundError(f"There is no asset {' at '.join(map(repr, filter(None, [name, uri])))}")
    if len(found) > 1:
        raise ConflictError(f"Several assets have that URI, so add --name: {', '.join(one.name for one in found)}")
    return found[0]
