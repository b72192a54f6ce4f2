"""`rayflow usage`."""

from enum import StrEnum
from typing import Annotated

from typer import Option

from rayflow.cli.options import Format, Output, Url, client, read_date
from rayflow.cli.output import Columns, show


class By(StrEnum):
    DAG = "dag"
    OWNER = "owner"
    POOL = "pool"
    TEAM = "team"
    USER = "user"
    DAY = "day"


def usage(
    by: Annotated[By, Option(help="What to total by. Days are in UTC.")] = By.DAG,
    start_date: Annotated[str | None, Option("--start-date", "-s", help="By default, 30 days before the end.")] = None,
    end_date: Annotated[str | None, Option("--end-date", "-e", help="By default, now.")] = None,
    output: Output = Format.TABLE,
    url: Url = None,
) -> None:
    """Total the GPU-hours that attempts held, and those in which the GPUs were idle."""
    columns: Columns = {
        by.value: lambda total: total.name,
        "gpu_hours": lambda total: f"{total.gpu_hours:,.2f}",
        "attempts": lambda total: total.attempts,
        "gpu_utilization": lambda total: None if total.gpu_utilization is None else f"{total.gpu_utilization:.0%}",
        "idle_gpu_hours": lambda total: None if total.idle_gpu_hours is None else f"{total.idle_gpu_hours:,.2f}",
    }
    totals = client(url).usage(by.value, read_date(start_date), read_date(end_date))
    show(totals, output, columns, if_empty="No attempt held a GPU in that time.")
