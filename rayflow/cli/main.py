"""The `rayflow` command. Each subcommand imports what it needs, so that none pays for the others."""

import logging
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer, echo
from typer.core import TyperGroup

from rayflow.cli.admin import (
    bundles,
    config,
    connections,
    db_clean,
    doctor,
    import_airflow,
    login,
    maintenance,
    pools,
    teams,
    usage,
    users,
    variables,
)
from rayflow.cli.airflow_setup import review_at_start
from rayflow.cli.options import Conf, LogicalDate, read_conf, read_date
from rayflow.cli.workflows import approvals, assets, backfills, dags, local_runs, runs, tasks
from rayflow.model.errors import RayflowError
from rayflow.settings import settings
from rayflow.settings.unused import likely_typos
from rayflow.version import __version__

COMPONENTS = "Components"


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for position, argument in enumerate(args, 1):
            if argument.encode(errors="replace").decode() != argument:
                echo(f"Error: Argument {position} is not UTF-8 text", err=True)
                raise Exit(1)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except RayflowError as error:
            echo(f"Error: {error}", err=True)
            raise Exit(1) from None


# Typer's own tracebacks can show local variables, and so secrets.
app = Typer(cls=Commands, no_args_is_help=True, pretty_exceptions_enable=False)
db = Typer(help="Look after the database.", no_args_is_help=True)
app.add_typer(dags.app, name="dags")
app.add_typer(runs.app, name="runs")
app.add_typer(tasks.app, name="tasks")
app.add_typer(backfills.app, name="backfill")
app.add_typer(assets.app, name="assets")
app.add_typer(approvals.app, name="approvals")
app.add_typer(pools.app, name="pools")
app.add_typer(variables.app, name="variables")
app.add_typer(connections.app, name="connections")
app.add_typer(db, name="db")
app.add_typer(bundles.app, name="bundles")
app.add_typer(teams.app, name="teams")
app.add_typer(users.app, name="users")
app.add_typer(users.tokens, name="tokens")
app.add_typer(config.app, name="config")
app.command()(login.login)
app.command()(login.logout)
app.command()(users.audit)
app.command()(usage.usage)
app.command()(doctor.doctor)
db.command()(db_clean.clean)
db.command()(import_airflow.import_airflow)


@app.callback()
def set_up_logging() -> None:
    """Apache Airflow's model, running on Ray."""
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(levelname)s %(name)s: %(message)s", datefmt="%F %T")
    logging.getLogger("rayflow").setLevel(logging.INFO)
    for typo in likely_typos():
        echo(f"Warning: {typo}", err=True)


@app.command()
def standalone() -> None:
    """Run every component on this machine."""
    from rayflow.standalone.main import main

    review_at_start(settings().bundle_folders["dags"])
    main(settings())


@app.command(cls=local_runs.RunCommand)
def run(
    file: Annotated[Path, Argument(metavar="FILE", help="A DAG file.")],
    dag_id: Annotated[str | None, Argument(metavar="[DAG_ID]", help="Needed if the file has several DAGs.")] = None,
    conf: Conf = None,
    logical_date: LogicalDate = None,
    project: Annotated[
        Path | None, Option(metavar="FOLDER", help="What to ship, if not the file's own project.")
    ] = None,
    no_project: Annotated[bool, Option("--no-project", help="Ship only the file's folder.")] = False,
    resume: local_runs.Resume = None,
) -> None:
    """Run a DAG once, to its end, with no server to start. Exits with 1 if the run fails."""
    from rayflow.standalone.single_run import run_file
    from rayflow.standalone.snapshot import folder_with_extensions

    values, date = None if conf is None else read_conf(conf), read_date(logical_date)
    review_at_start(folder_with_extensions(settings(), file))
    raise Exit(run_file(settings(), file, dag_id, values, date, False if no_project else project, resume))


@app.command(rich_help_panel=COMPONENTS)
def scheduler() -> None:
    """Create runs when they are due, and dispatch their tasks."""
    from rayflow.scheduler.main import main

    review_at_start(None)
    main(settings())


@app.command(rich_help_panel=COMPONENTS)
def dag_processor() -> None:
    """Keep the stored DAGs in step with the DAG folder."""
    from rayflow.processor.main import main

    review_at_start(settings().bundle_folders["dags"])
    main(settings())


@app.command(rich_help_panel=COMPONENTS)
def triggerer() -> None:
    """Run the triggers of deferred tasks, and the watchers of assets."""
    from rayflow.triggerer.main import main

    review_at_start(None)
    main(settings())


@app.command(rich_help_panel=COMPONENTS)
def api_server() -> None:
    """Serve the REST API and the Task Execution API."""
    from rayflow.server.main import main

    review_at_start(None)
    main(settings())


@app.command()
def version() -> None:
    """Print Rayflow's version."""
    print(__version__)


db.command()(maintenance.copy)
app.command()(maintenance.rotate_fernet_key)
app.command()(maintenance.rotate_signing_key)


@db.command()
def migrate() -> None:
    """Create the tables, or bring them up to date."""
    from rayflow.operations.transactions import open_database

    print(f"{open_database(settings(), migrate=True).engine.url} is up to date")
