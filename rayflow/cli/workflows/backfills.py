"""`rayflow backfill`, and `rayflow dags backfill`, which is Airflow 2's way to say the same."""

from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer, echo

from rayflow.cli.options import DagId, DryRun, Format, Latest, Output, Url, Yes, client, read_conf, read_date
from rayflow.cli.output import say, show
from rayflow.cli.workflows.backfill_progress import follow, left_alone_in_words
from rayflow.model.api.rest_backfills import Backfill
from rayflow.model.errors import InvalidError
from rayflow.model.phrases import counted

app = Typer(help="Run a DAG over a range of past dates.", no_args_is_help=True)


class Reprocess(StrEnum):
    NONE = "none"
    FAILED = "failed"
    COMPLETED = "completed"


BackfillId = Annotated[int, Argument(metavar="ID", min=1)]
FromDate = Annotated[str, Option("--from-date", "--start-date", "-s", metavar="DATE", help="The first logical date.")]
TO_DATE = Option("--to-date", "--end-date", "-e", metavar="DATE", help="The last. A day means its midnight.")
RunConf = Annotated[str | None, Option("--dag-run-conf", "--conf", "-c", metavar="JSON", help="Each run's conf.")]
Backwards = Annotated[bool, Option("--run-backwards", "-B", help="The latest date first.")]
MostActive = Annotated[int, Option("--max-active-runs", min=1, help="Runs at a time, apart from the DAG's own limit.")]
Behavior = Annotated[
    Reprocess, Option("--reprocess-behavior", help="Which finished runs in the range to clear and run again.")
]
Wait = Annotated[bool, Option("--wait/--no-wait", help="Follow it to its end, and exit with 1 unless all succeed.")]


def _state(backfill: Backfill) -> str:
    if backfill.cancelled_at:
        return "cancelled"
    if backfill.completed_at:
        return "failed" if backfill.progress.failed else "success"
    if backfill.is_paused:
        return "paused"
    return "blocked" if backfill.blocked_by else "running"


COLUMNS: dict[str, Any] = {
    **{name: lambda one, name=name: getattr(one, name) for name in ("id", "dag_id", "from_date", "to_date")},
    "state": _state,
    **{name: lambda one, name=name: getattr(one.progress, name) for name in ("queued", "running", "success", "failed")},
}


@app.command()
def create(
    dag_id: Annotated[str, Option("--dag-id", metavar="DAG_ID")],
    from_date: FromDate,
    to_date: Annotated[str, TO_DATE],
    conf: RunConf = None,
    reprocess: Behavior = Reprocess.NONE,
    max_active_runs: MostActive = 10,
    backwards: Backwards = False,
    latest: Latest = None,
    dry_run: DryRun = False,
    wait: Wait = False,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Start a backfill. It runs even if the DAG is paused."""
    body = {
        "dag_id": dag_id,
        "from_date": read_date(from_date),
        "to_date": read_date(to_date),
        "dag_run_conf": None if conf is None else read_conf(conf, "The conf"),
        "reprocess_behavior": reprocess,
        "max_active_runs": max_active_runs,
        "run_backwards": backwards,
        "run_on_latest_version": latest,
    }
    api = client(url)
    if dry_run:
        preview = api.preview_backfill(**body)
        show(preview.backfills, output, ("logical_date", "data_interval_end", "is_rerun"), if_empty="Nothing to run.")
        say(f"It would have {counted(preview.total_entries, 'run')}.{left_alone_in_words(preview.left_alone)}", output)
        return
    backfill = api.create_backfill(**body)
    runs = counted(sum(vars(backfill.progress).values()), "run")
    say(f"Backfill {backfill.id} of {dag_id} has {runs}.{left_alone_in_words(backfill.left_alone)}", output)
    if wait:
        raise Exit(follow(api, backfill, output))
    show([backfill], output, COLUMNS)
    if not backfill.completed_at:
        echo(f"To follow it: rayflow backfill watch {backfill.id}", err=True)


def create_and_watch(
    dag_id: DagId,
    from_date: FromDate,
    to_date: Annotated[str | None, TO_DATE] = None,
    conf: RunConf = None,
    reprocess: Behavior = Reprocess.NONE,
    rerun_failed: Annotated[bool, Option("--rerun-failed-tasks", help="Reprocess failed runs.")] = False,
    reset: Annotated[bool, Option("--reset-dagruns", help="Reprocess all finished runs.")] = False,
    max_active_runs: MostActive = 10,
    backwards: Backwards = False,
    latest: Latest = None,
    dry_run: DryRun = False,
    wait: Wait = True,
    yes: Yes = False,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Start a backfill and follow it to its end. It never asks first."""
    if (reset or rerun_failed) and reprocess is not Reprocess.NONE:
        raise InvalidError("--reprocess-behavior cannot be given with --reset-dagruns or --rerun-failed-tasks")
    if reset:
        reprocess = Reprocess.COMPLETED
    elif rerun_failed:
        reprocess = Reprocess.FAILED
    dates = (from_date, to_date or from_date)
    create(dag_id, *dates, conf, reprocess, max_active_runs, backwards, latest, dry_run, wait, output, url)


@app.command("list")
def list_backfills(
    dag_id: Annotated[str | None, Option("--dag-id", help="Every DAG if left out.")] = None,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """List backfills, newest first."""
    show(client(url).backfills(dag_id), output, COLUMNS, if_empty="No backfills.")


@app.command()
def watch(backfill_id: BackfillId, output: Output = Format.TABLE, url: Url = None) -> None:
    """Follow a backfill to its end. Exits with 1 unless all its dates have succeeded."""
    api = client(url)
    raise Exit(follow(api, api.backfill(backfill_id), output))


@app.command()
def pause(backfill_id: BackfillId, output: Output = Format.TABLE, url: Url = None) -> None:
    """Start no more of its runs. Those that are running go on."""
    show([client(url).control_backfill(backfill_id, "pause")], output, COLUMNS)


@app.command()
def unpause(backfill_id: BackfillId, output: Output = Format.TABLE, url: Url = None) -> None:
    """Let it start runs again."""
    show([client(url).control_backfill(backfill_id, "unpause")], output, COLUMNS)


@app.command()
def cancel(backfill_id: BackfillId, output: Output = Format.TABLE, url: Url = None) -> None:
    """Fail its runs that have not started. Those that are running go on."""
    show([client(url).control_backfill(backfill_id, "cancel")], output, COLUMNS)
