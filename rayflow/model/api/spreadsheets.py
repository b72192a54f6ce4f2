"""Writing rows as CSV that is safe to open in a spreadsheet."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

# A spreadsheet would take a text that starts with one of these for a formula.
FORMULA_STARTS = ("=", "+", "-", "@")


def csv_lines(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    for row in chain([columns], rows):
        csv.writer(line := io.StringIO()).writerow(map(_cell, row))
        yield line.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and (value.lstrip().startswith(FORMULA_STARTS) or value[:1] in ("\t", "\r"))
    return f"'{value}" if is_formula else value
