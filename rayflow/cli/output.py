"""Printing replies."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from operator import attrgetter
from typing import Any

import msgspec
import typer

from rayflow.cli.options import Format
from rayflow.model.errors import RayflowError

# The names of attributes, which may be dotted, or headings with what to show under each.
Columns = Sequence[str] | Mapping[str, Callable[[Any], object]]


def show(items: Sequence[object], output: Format, columns: Columns, *, if_empty: str = "") -> None:
    """Print items as JSON with every field, or as a table of the named columns that never shortens a value."""
    if output is Format.JSON:
        print(msgspec.json.format(msgspec.json.encode(items)).decode())
    elif not items:
        print(if_empty)
    else:
        print(table(items, columns))


def table(items: Sequence[object], columns: Columns) -> str:
    from rich.cells import cell_len

    readers = columns.values() if isinstance(columns, Mapping) else [attrgetter(column) for column in columns]
    headings = [column if isinstance(columns, Mapping) else column.rpartition(".")[2] for column in columns]
    rows = [headings, *([plain(read(item)) for read in readers] for item in items)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    padded = ((cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in padded)


def say(text: str, output: Format) -> None:
    """Print words for people, and keep them out of a script's JSON."""
    typer.echo(text, err=output is Format.JSON)


def confirm(question: str) -> None:
    """End the command unless the answer is yes. It may come from a pipe."""
    try:
        is_agreed = typer.confirm(question, err=True)
    except typer.Abort:
        raise RayflowError("There was no answer, so nothing was changed. To go ahead without one, add --yes.") from None
    if not is_agreed:
        raise RayflowError("Nothing was changed.")


def plain(value: object) -> str:
    if isinstance(value, datetime):
        return value.isoformat(timespec="seconds")
    if value is None:
        return ""
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    # A line break would break the row, and an escape character could drive the terminal.
    return "".join(character if character.isprintable() else " " for character in text)
