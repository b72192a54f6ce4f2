"""`rayflow dags`."""

import sys
from collections.abc import Iterator
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer, echo

from rayflow.cli.options import (
    Conf,
    DagId,
    Format,
    LogicalDate,
    Note,
    Output,
    Priority,
    RunName,
    Tags,
    Url,
    Yes,
    client,
    find_run,
    read_conf,
    read_date,
)
from rayflow.cli.output import confirm, say, show, table
from rayflow.cli.workflows import backfills, inspection, local_runs, tasks
from rayflow.model.api.rest_backfills import UnpausePreview
from rayflow.model.phrases import counted
from rayflow.model.states import RunState, RunType

app = Typer(help="List, trigger, pause and backfill DAGs.", no_args_is_help=True)
app.command("backfill")(backfills.create_and_watch)
app.command("clear")(tasks.clear)
app.command("show")(inspection.show_dag)
app.command("details")(inspection.details)
app.command("state")(inspection.dag_state)
app.command("delete")(inspection.delete_dag)
app.command("test")(local_runs.test_dag)

RUN_COLUMNS = ("dag_id", "dag_run_id", "state", "logical_date", "start_date", "end_date")
COMING_COLUMNS = ("data_interval_start", "data_interval_end", "run_after")


class RunMark(StrEnum):
    SUCCESS = "success"
    FAILED = "failed"
    QUEUED = "queued"


class ComingField(StrEnum):
    LOGICAL_DATE = "logical_date"
    START = "data_interval.start"
    END = "data_interval.end"
    RUN_AFTER = "run_after"


@app.command("list")
def list_dags(output: Output = Format.TABLE, url: Url = None) -> None:
    """List the DAGs that the DAG processor has found."""
    api = client(url)
    columns = ("dag_id", "relative_fileloc", "timetable_summary", "is_paused", "next_dagrun_run_after", "bundle_name")
    hint = "No DAGs yet. They appear once `rayflow standalone` or `rayflow dag-processor` has read the DAG folder."
    show(api.dags(), output, columns, if_empty=hint)
    if errors := api.import_errors():
        echo(f"{len(errors)} file(s) did not load. See: rayflow dags list-import-errors", err=True)


@app.command()
def check(
    path: Annotated[Path, Argument(help="A DAG folder or one DAG file.", exists=True)],
    timeout: Annotated[float | None, Option(help="Seconds that each file may take to load.", min=0)] = None,
) -> None:
    """Say for each file whether it loads and, for each DAG, when it would run. It needs no server."""
    from rayflow.cli.workflows.check import check_files

    if not check_files(path, timeout):
        raise Exit(1)


@app.command("list-import-errors")
def list_import_errors(output: Output = Format.TABLE, url: Url = None) -> None:
    """Show each file that did not load, and why. Exits with 1 if there is any."""
    errors = client(url).import_errors()
    if output is Format.TABLE and errors:
        print("\n\n".join(f"== {error.filename}\n{error.stack_trace.rstrip()}" for error in errors))
    else:
        show(errors, output, (), if_empty="No import errors.")
    raise Exit(1 if errors else 0)


@app.command("list-runs")
def list_runs(
    dag_id: Annotated[str | None, Argument(metavar="[DAG_ID]", help="Every DAG if left out.")] = None,
    dag_option: Annotated[str | None, Option("--dag-id", "-d", help="The same as DAG_ID.")] = None,
    state: Annotated[list[RunState] | None, Option(help="Only runs in this state.")] = None,
    start_date: Annotated[str | None, Option("--start-date", "-s", help="The first logical date.")] = None,
    end_date: Annotated[str | None, Option("--end-date", "-e", help="The last logical date.")] = None,
    no_backfill: Annotated[bool, Option("--no-backfill", help="Leave out the runs of backfills.")] = False,
    limit: Annotated[int | None, Option(min=1, help="Only this many of the newest.")] = None,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """List runs, newest first."""
    kinds = [kind.value for kind in RunType if kind is not RunType.BACKFILL_JOB] if no_backfill else None
    dates = {"logical_date_gte": read_date(start_date), "logical_date_lte": read_date(end_date)}
    runs = client(url).runs(dag_id or dag_option or "~", state or (), run_type=kinds, **dates)
    show(list(islice(runs, limit)), output, RUN_COLUMNS, if_empty="No runs.")


@app.command()
def trigger(
    dag_id: DagId,
    conf: Conf = None,
    run_id: Annotated[str | None, Option("--run-id", "-r", help="Made from the time if left out.")] = None,
    logical_date: LogicalDate = None,
    tags: Tags = None,
    priority: Priority = 0,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Queue a run."""
    values, date = read_conf(conf), read_date(logical_date)
    api = client(url)
    run = api.create_run(dag_id, conf=values, run_id=run_id, logical_date=date, tags=tags or (), priority=priority)
    show([run], output, RUN_COLUMNS[:4])
    if api.dag(dag_id).is_paused:
        echo(f"The DAG is paused, so the run waits for: rayflow dags unpause {dag_id}", err=True)


@app.command()
def mark(
    dag_id: DagId, run: RunName, state: RunMark, note: Note = None, output: Output = Format.TABLE, url: Url = None
) -> None:
    """Give a run a state. Its running tasks are stopped and get that state, and those that wait are skipped."""
    api = client(url)
    show([api.mark_run(dag_id, find_run(api, dag_id, run).dag_run_id, state, note)], output, RUN_COLUMNS[:4])


@app.command("next-execution")
def next_execution(
    dag_id: DagId,
    number: Annotated[int, Option("--num-executions", "-n", min=1, max=1000, help="How many runs to show.")] = 1,
    as_table: Annotated[bool, Option("--table", help="Show each run's interval, and when it is due.")] = False,
    field: Annotated[ComingField, Option(help="The date to print.")] = ComingField.LOGICAL_DATE,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Print the logical date of the next scheduled run, or None."""
    api = client(url)
    runs = api.next_runs(dag_id, number)
    if as_table or output is Format.JSON:
        show(runs, output, COMING_COLUMNS, if_empty="No further runs.")
    else:
        print("\n".join(getattr(run, field.replace(".", "_")).isoformat() for run in runs) or None)
    if api.dag(dag_id).is_paused:
        echo(f"The DAG is paused, so it gets no runs before: rayflow dags unpause {dag_id}", err=True)


@app.command()
def pause(dag_id: DagId, yes: Yes = False, output: Output = Format.TABLE, url: Url = None) -> None:
    """Stop a DAG from starting runs and tasks. It never asks first."""
    show([client(url).set_paused(dag_id, True)], output, ("dag_id", "is_paused"))


@app.command()
def unpause(dag_id: DagId, yes: Yes = False, output: Output = Format.TABLE, url: Url = None) -> None:
    """Let a DAG start runs and tasks. It says first which runs that creates, and asks on a terminal."""
    api = client(url)
    if api.dag(dag_id).is_paused:
        preview = api.unpause_preview(dag_id)
        say("\n".join(_consequences(dag_id, preview)), output)
        if (preview.due_count or preview.warning) and not yes and sys.stdin.isatty():
            confirm("Unpause it?")
    show([api.set_paused(dag_id, False)], output, ("dag_id", "is_paused"))


def _consequences(dag_id: str, preview: UnpausePreview) -> Iterator[str]:
    runs = counted(preview.due_count, "scheduled run")
    if preview.is_count_cut:
        runs = f"more than {runs}"
    if preview.due_count > 1:
        reason = " It catches up from its start date or its last run." if preview.catchup else ""
        yield f"Unpausing {dag_id} creates {runs}, at most {preview.max_active_runs} at a time.{reason}"
    else:
        yield f"Unpausing {dag_id} creates {runs if preview.due_count else 'no scheduled run'} now."
    if preview.first_due:
        is_whole = preview.due_count == len(preview.first_due)
        last = [preview.last_due] if preview.last_due and not is_whole else []
        lines = table([*preview.first_due, *last], COMING_COLUMNS).splitlines()
        if preview.is_count_cut or preview.due_count > len(preview.first_due) + 1:
            lines.insert(len(preview.first_due) + 1, "...")
        yield from lines
    if preview.next_run:
        yield f"The next is due at {preview.next_run.run_after.isoformat()}."
    if preview.is_stale:
        yield "Its file is gone or does not load, so it gets no new runs until that is fixed."
    if preview.starts_asset_run:
        yield "The asset events that are queued for it start a run."
    if preview.unfinished_runs:
        yield f"It has {counted(preview.unfinished_runs, 'unfinished run')}, which will go on."
    if preview.backfill_id:
        yield f"Backfill {preview.backfill_id} will go on."
    if preview.warning:
        yield f"Warning: {preview.warning}"
