"""`rayflow db import-airflow`."""

import gc
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

from rayflow.cli.options import Yes
from rayflow.cli.output import confirm, plain
from rayflow.model.phrases import counted
from rayflow.settings import settings

if TYPE_CHECKING:
    from rayflow.airflow_import.report import Report

NOUNS = (
    *("run", "changed run", "task instance", "XCom", "log"),
    *("Variable", "Connection", "pool", "asset", "asset event", "asset state"),
)
# How often progress is shown where each line stays, as in a file.
LINE_SECONDS = 5


def import_airflow(
    url: Annotated[str, Argument(metavar="URL", help="Airflow's database, as in its sql_alchemy_conn.")],
    logs: Annotated[
        Path | None,
        Option(metavar="FOLDER", envvar="AIRFLOW__LOGGING__BASE_LOG_FOLDER", help="Airflow's folder of task logs."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Count, compare the DAGs, and change nothing.")] = False,
    airflow_is_running: Annotated[
        bool, Option("--airflow-is-running", help="For a copy of its database, in which no heartbeat shows that.")
    ] = False,
    yes: Yes = False,
) -> None:
    """Carry an Airflow's history, secrets and pause states over. Its key comes from AIRFLOW__CORE__FERNET_KEY."""
    from rayflow.airflow_import.main import AirflowImport

    # It makes millions of tuples and hardly a cycle, so looking for those at the usual pace is wasted.
    gc.set_threshold(100_000)
    job = AirflowImport(settings(), url, logs, ProgressLine(), is_running=airflow_is_running)
    if dry_run or not yes:
        report = job.preview(compare=dry_run)
        print(f"From {report.airflow}, this would import {_amounts(report)}.", *_findings(report), sep="\n")
        if dry_run:
            print(*_differences(report), "\nNothing was changed.", sep="\n")
            return
        confirm("\nImport?")
    report = job.run()
    print(f"From {report.airflow}, imported {_amounts(report)}.", *_findings(report), sep="\n")


class ProgressLine:
    """Shows progress on standard error: in one line on a terminal, and otherwise now and then."""

    def __init__(self) -> None:
        self._next_at = 0.0

    def __call__(self, text: str, is_over: bool) -> None:
        if sys.stderr.isatty():
            echo(f"\r\x1b[K{text}", err=True, nl=is_over)
        elif is_over or time.monotonic() >= self._next_at:
            self._next_at = time.monotonic() + LINE_SECONDS
            echo(text, err=True)


def _amounts(report: "Report") -> str:
    return ", ".join(counted(report.taken[noun], noun) for noun in NOUNS if report.taken[noun]) or "nothing new"


def _findings(report: "Report") -> Iterator[str]:
    from rayflow.airflow_import.report import Finding

    for finding in filter(report.findings.__contains__, Finding):
        cases = report.findings[finding]
        yield f"\n{finding}"
        yield from (f"  {plain(name)}" for name in cases.names)
        if more := cases.count - len(cases.names):
            yield f"  and {more:,} more"


def _differences(report: "Report") -> Iterator[str]:
    outcome = (
        f"{counted(len(report.differences), 'DAG')} with differences:" if report.differences else "no differences."
    )
    yield f"\nCompared {counted(report.compared, 'DAG')} with what Airflow stored, and found {outcome}"
    for dag_id, lines in report.differences.items():
        yield f"  {plain(dag_id)}"
        yield from (f"    {plain(line)}" for line in lines)
