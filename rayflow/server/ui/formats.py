"""Times, amounts, Markdown, code and values, as people read them."""

import json
from collections.abc import Callable
from datetime import UTC, datetime
from importlib.util import decode_source
from typing import Any

from rayflow.model.phrases import counted
from rayflow.model.value_tags import STORED_PATH, TAG
from rayflow.operations.xcoms import values
from rayflow.operations.xcoms.files import as_stored_path, shown
from rayflow.server.ui import current_request
from rayflow.server.ui.markup import code_lines, docs, markdown

LONGEST_SHOWN = 20_000
OPAQUE = ("stored", "stored_json", "pickle")


def clock(moment: datetime, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return moment.astimezone(current_request.zone()).strftime(pattern)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 1:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.{2 if seconds < 10 else 3}g} s"
    (big, big_name), (small, small_name) = next(
        pair
        for pair in (((86400, "d"), (3600, "h")), ((3600, "h"), (60, "min")), ((60, "min"), (1, "s")))
        if seconds >= pair[0][0]
    )
    rest = int(seconds % big // small)
    whole = f"{int(seconds // big)} {big_name}"
    return f"{whole} {rest} {small_name}" if rest else whole


def elapsed(row: Any) -> float | None:
    """The seconds that a run, a task instance or an attempt took or, if it has not ended, has taken so far."""
    return ((row.end_date or datetime.now(UTC)) - row.start_date).total_seconds() if row.start_date else None


def relative(moment: datetime) -> str:
    seconds = (moment - datetime.now(UTC)).total_seconds()
    if abs(seconds) < 60:
        return "in under a minute" if seconds > 1 else "just now"
    rough = " ".join(duration(abs(seconds)).split()[:2])
    return f"in {rough}" if seconds > 0 else f"{rough} ago"


def size(count: float | None) -> str:
    if count is None:
        return ""
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{number(count / 1024**power, 3)} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e12 else f"{value:.{digits}g}"


def cell(value: Any) -> str:
    """Format a param, a metric or a cell of a table."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def param(value: Any) -> str:
    """Format a param, so that 1.0 does not pass for 1."""
    text = cell(value)
    return f"{text}.0" if isinstance(value, float) and text.removeprefix("-").isdigit() and value.is_integer() else text


def shortened(text: str, most: int) -> str:
    """Shorten a text by leaving out its middle, since names tend to differ at their ends."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"


def source_text(content: bytes) -> str | None:
    """Decode a file, or return None if it is not text."""
    try:
        return decode_source(content)
    except (SyntaxError, ValueError):
        return None


def pretty(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
    cut = f"\n… and {len(text) - LONGEST_SHOWN:,} more characters" if len(text) > LONGEST_SHOWN else ""
    # JSON can hold a lone surrogate, which a page cannot.
    return text[:LONGEST_SHOWN].encode(errors="backslashreplace").decode() + cut


def stored_value(stored: str, key: str | None = None) -> str:
    """Format an XCom. What only Python can read is described by its type and shape."""
    text = values.shown(key, stored)
    try:
        return pretty(json.loads(text, object_hook=_described))
    except (RecursionError, ValueError):
        return pretty(text)


def _described(flat: dict[str, Any]) -> Any:
    if TAG not in flat:
        return flat
    if flat[TAG] == "dict":
        named = {key if isinstance(key, str) else json.dumps(key): item for key, item in flat["value"]}
        # The keys 1 and "1" would read the same.
        return named if len(named) == len(flat["value"]) else flat["value"]
    if flat[TAG] == STORED_PATH and (stored := as_stored_path(flat["value"])):
        return f"<{stored.name}{'/' if stored.is_folder else ''}, {size(stored.bytes)}>"
    if flat[TAG] not in OPAQUE:
        return flat["value"]
    shape = " \N{MULTIPLICATION SIGN} ".join(f"{length:,}" for length in flat.get("shape", ()))
    return f"<{', '.join(filter(None, (flat.get('type'), shape, flat.get('dtype'), size(flat.get('bytes')))))}>"


FILTERS: dict[str, Callable[..., Any]] = {
    one.__name__: one
    for one in (
        *(clock, duration, elapsed, relative, size, number, cell, param, counted),
        *(shortened, markdown, docs, code_lines, pretty, shown),
    )
}
