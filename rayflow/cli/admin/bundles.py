"""`rayflow bundles`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from rayflow.cli.options import Format, Output, Url, client
from rayflow.cli.output import show
from rayflow.model.bundles import Bundle
from rayflow.settings import project_folders, settings

app = Typer(help="List and upload bundles of DAG code.", no_args_is_help=True)

Name = Annotated[str, Argument(metavar="NAME")]


@app.command("list")
def list_bundles(output: Output = Format.TABLE, url: Url = None) -> None:
    """List the bundles."""
    show(
        client(url).request(dict[str, list[Bundle]], "GET", "/api/v2/bundles")["bundles"],
        output,
        ("name", "kind", "team"),
    )


@app.command()
def upload(
    name: Name,
    path: Annotated[Path, Argument(metavar="PATH", help="A project, a DAG folder or a zip.", exists=True)],
    airflow_version: Annotated[int | None, Option(min=2, max=3, help="The release that its files are for.")] = None,
    replace: Annotated[bool, Option("--replace", help="Even if another user uploaded it.")] = False,
    url: Url = None,
) -> None:
    """Create a bundle, or replace its code."""
    from rayflow.bundles.snapshots.archives import whole_listing, zipped

    dags = path.absolute() / "dags" if (path / "dags").is_dir() else path.resolve()
    folders = project_folders(dags) if dags.name == "dags" else {"dags": dags}
    archive = zipped(whole_listing(settings(), folders)) if path.is_dir() else path.read_bytes()
    client(url).upload(name, archive, airflow_version, replace=replace)
    print(f"Uploaded {name}. For files that do not load, see: rayflow dags list-import-errors")


@app.command()
def delete(name: Name, url: Url = None) -> None:
    """Delete an uploaded bundle. Its DAGs keep their history."""
    client(url).delete("bundles", name)
