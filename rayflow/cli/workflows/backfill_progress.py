"""Following a backfill to its end."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from typer import echo

from rayflow.cli.options import Format
from rayflow.cli.output import say, show
from rayflow.model.api.rest_backfills import Backfill, LeftAlone
from rayflow.model.errors import NotFoundError, RayflowError
from rayflow.model.phrases import counted

if TYPE_CHECKING:
    from rayflow.client.rest import Client

SHORTEST_PAUSE, LONGEST_PAUSE = 0.05, 1
# Off a terminal there is no bar, and a line is written this often while something changes.
LINE_SECONDS = 10
LONGEST_OUTAGE = 300
INTERRUPTED = 130


def left_alone_in_words(left: LeftAlone) -> str:
    kinds = {"succeeded": left.success, "failed": left.failed, "not finished": left.unfinished}
    if not (parts := [f"{number:,} {kind}" for kind, number in kinds.items() if number]):
        return ""
    hint = " To rerun finished ones, set --reprocess-behavior." if left.success or left.failed else ""
    return f" It leaves alone {counted(sum(kinds.values()), 'existing run')}: {', '.join(parts)}.{hint}"


def follow(api: "Client", backfill: Backfill, output: Format) -> int:
    """Show a backfill's progress until it ends, and return the exit status: 0 only if every date is known to have
    succeeded.
    """
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console, number = Console(stderr=True), backfill.id
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
    written, write_at = "", time.monotonic() + LINE_SECONDS
    try:
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("")
            for backfill in _states(api, backfill):  # noqa: B020
                progress, words = backfill.progress, _in_words(backfill)
                ended = progress.success + progress.failed + progress.cleared
                bar.update(task, total=sum(vars(progress).values()), completed=ended, description=words)
                if not console.is_terminal and words != written and time.monotonic() >= write_at:
                    echo(written := words, err=True)
                    write_at = time.monotonic() + LINE_SECONDS
    except KeyboardInterrupt:
        echo(f"The backfill goes on. To stop it: rayflow backfill cancel {number}", err=True)
        return INTERRUPTED
    if output is Format.JSON:
        show([backfill], output, ())
    if backfill.blocked_by:
        ending = "is blocked"
    else:
        ending = "was cancelled" if backfill.cancelled_at else "has ended"
    say(f"Backfill {number} {ending}: {_in_words(backfill)}. {backfill.blocked_by or ''}".rstrip(), output)
    progress, left = backfill.progress, backfill.left_alone
    if progress.failed and not backfill.cancelled_at:
        say(f"See: rayflow dags list-runs {backfill.dag_id} --state failed", output)
    return int(progress.success != sum(vars(progress).values()) or bool(left.failed or left.unfinished))


def _states(api: "Client", backfill: Backfill) -> Iterator[Backfill]:
    """Poll a backfill and yield its states, until it ends or cannot go on without a person."""
    pause, heard_at = SHORTEST_PAUSE, time.monotonic()
    if not (backfill.completed_at or api.is_healthy("scheduler")):
        echo("No scheduler is running, so the backfill waits. Start one: rayflow standalone", err=True)
    yield backfill
    while not (backfill.completed_at or backfill.blocked_by):
        time.sleep(pause := min(pause * 1.1, LONGEST_PAUSE))
        try:
            backfill, heard_at = api.backfill(backfill.id), time.monotonic()
        except RayflowError as error:
            # A backfill outlasts a restart of the server or the database, and so should its follower.
            if isinstance(error, NotFoundError) or time.monotonic() - heard_at > LONGEST_OUTAGE:
                raise
        yield backfill


def _in_words(backfill: Backfill) -> str:
    progress, left = backfill.progress, backfill.left_alone
    counts = {
        "succeeded": progress.success,
        "failed": progress.failed,
        "running": progress.running,
        "paused" if backfill.is_paused else "queued": progress.queued,
        "cleared by hand": progress.cleared,
        "left failed": left.failed,
        "left unfinished": left.unfinished,
    }
    return ", ".join(f"{number:,} {state}" for state, number in counts.items() if number) or "nothing to run"
