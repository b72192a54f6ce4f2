"""`rayflow runs`."""

import sys
from enum import StrEnum
from functools import partial
from typing import Annotated, Any

from typer import Option, Typer

from rayflow.cli.options import DagId, Format, Url, client
from rayflow.cli.output import plain, show

app = Typer(help="Compare runs by their params and metrics.", no_args_is_help=True)


class Layout(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"


def _repeatable(flag: str, metavar: str, text: str) -> Any:
    return Option(flag, metavar=metavar, help=f"{text} May be repeated.")


@app.command()
def compare(
    dag_id: DagId,
    runs: Annotated[list[str] | None, _repeatable("--run", "RUN_ID", "Only this run.")] = None,
    tasks: Annotated[list[str] | None, _repeatable("--task", "TASK_ID", "Only this task.")] = None,
    tags: Annotated[list[str] | None, _repeatable("--tag", "TAG", "Only runs that have this tag.")] = None,
    user: Annotated[str | None, Option("--user", help="Only the runs that this user started.")] = None,
    where: Annotated[list[str] | None, _repeatable("--where", "CONDITION", "Such as 'loss < 0.3'.")] = None,
    sort: Annotated[list[str] | None, _repeatable("--sort", "COLUMN", "Such as loss, or -accuracy.")] = None,
    limit: Annotated[int | None, Option("--limit", min=1, help="Only so many rows, after sorting.")] = None,
    details: Annotated[bool, Option("--details", help="Add the state, duration, git commit and more.")] = False,
    output: Annotated[Layout, Option("--output", "-o", help="A table for people, or CSV or JSON.")] = Layout.TABLE,
    as_csv: Annotated[bool, Option("--csv", help="The same as --output csv.")] = False,
    url: Url = None,
) -> None:
    """List the task instances that have metrics, with their params and the last value of each metric."""
    from rayflow.client.comparing import fetch_comparison
    from rayflow.model.api.spreadsheets import csv_lines

    filters = {"run_id": runs, "task_id": tasks, "tag": tags, "user": user, "where": where, "order_by": sort}
    found = fetch_comparison(client(url), dag_id, limit, **filters)
    columns, rows = found.columns(details=details), found.rows(details=details)
    if as_csv or output is Layout.CSV:
        sys.stdout.writelines(csv_lines(columns, (list(map(row.get, columns)) for row in rows)))
    else:
        readers = {plain(column): partial(_cell, column) for column in columns}
        show(rows, Format(output), readers, if_empty="No task instance with metrics matches.")


def _cell(column: str, row: dict[str, Any]) -> object:
    value = row.get(column)
    return f"{value:.6g}" if isinstance(value, float) else value
